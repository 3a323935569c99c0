//! Publishing events and sending commands.

mod call;
mod courier;
mod outbox;

use std::{fmt, sync::Arc};

pub use call::{Outgoing, Publishing};
pub(crate) use courier::Courier;
use futures_util::future::BoxFuture;
pub(crate) use outbox::{Outbox, Parcel};
use serde::Serialize;

use crate::{
    BoxError, Broker, Envelope, Error, Exchange, Json, Magicbus, PublisherPattern, Route,
    RoutePattern, Serializer, Topology, broker::Sender, testing::Sent,
};

type Middleware = dyn Fn(Outgoing) -> BoxFuture<'static, Result<Outgoing, BoxError>> + Send + Sync;

/// Publishes to one route. Clones share it, and calls made at the same time are pipelined, in the
/// order in which they are first polled, or in which they leave middleware that waits.
///
/// ```no_run
/// # async fn example(broker: dispatcher_bus::Broker) -> Result<(), dispatcher_bus::Error> {
/// use serde_json::json;
///
/// let publisher = broker.publisher().await?;
/// publisher.publish("order.placed", &json!({"order": 7})).await?;
/// publisher.publish("day.closed", &()).message_id("2024-05-01").header("region", "eu").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Publisher(Arc<Inner>);

/// The options of a [`Publisher`].
#[must_use]
pub struct PublisherBuilder {
    route: String,
    pattern: Arc<dyn RoutePattern>,
    envelope: Box<dyn Envelope>,
    serializer: Box<dyn Serializer>,
    middleware: Vec<Box<Middleware>>,
}

struct Inner {
    options: PublisherBuilder,
    sender: Arc<Sender>,
    route: Route,
    sink: Sink,
}

enum Sink {
    Broker(Broker, Arc<Topology>),
    Offline(Sent),
}

impl Publisher {
    /// For another route, envelope or serializer than [`Broker::publisher`] has, or middleware.
    pub fn builder() -> PublisherBuilder {
        PublisherBuilder {
            route: "publish".to_owned(),
            pattern: Arc::new(PublisherPattern::new()),
            envelope: Box::new(Magicbus),
            serializer: Box::new(Json),
            middleware: Vec::new(),
        }
    }

    /// Publishes an event. Its name is its type and its routing key. For no data, pass `&()`.
    pub fn publish(&self, event: &str, data: &(impl Serialize + ?Sized)) -> Publishing {
        self.send(data).message_type(event).allow_unroutable()
    }

    /// Sends a command, with no type until it is given one by [`Publishing::message_type`].
    /// If no queue takes it, the call fails with [`Unroutable`](crate::ErrorKind::Unroutable).
    pub fn send(&self, message: &(impl Serialize + ?Sized)) -> Publishing {
        let json = serde_json::to_string(message).map_err(Error::invalid);
        Publishing::new(self.clone(), json.map(|json| Outgoing::new(self.0.sender.clone(), json)))
    }

    /// The route, for a [`Binder`](crate::Binder).
    pub fn route(&self) -> &Route {
        &self.0.route
    }

    async fn deliver(self, message: Outgoing) -> Result<(), Error> {
        let (Broker { core, .. }, topology) = match &self.0.sink {
            Sink::Broker(broker, topology) => (broker, topology),
            Sink::Offline(sent) => return sent.record(self.prepare(message).await?),
        };
        let _running = core.admit()?;
        core.publish(self.address(self.prepare(message).await?, topology)?).await
    }

    async fn prepare(&self, mut message: Outgoing) -> Result<Outgoing, Error> {
        let PublisherBuilder { envelope, serializer, middleware, .. } = &self.0.options;
        message.seal(&**envelope, &**serializer)?;
        for middleware in middleware {
            message = middleware(message).await.map_err(Error::middleware)?;
        }
        Ok(message)
    }

    fn address(&self, message: Outgoing, route: &Arc<Topology>) -> Result<Parcel, Error> {
        let mut parcel = Parcel {
            exchange: String::new(),
            routing_key: message.routing_key,
            mandatory: message.mandatory,
            properties: message.properties.write()?,
            body: self.0.options.serializer.serialize(message.json).map_err(Error::invalid)?,
            topology: route.clone(),
            has_queue: false,
        };
        match (&route.publish_to, &route.consume_from, message.fanout) {
            (None, Some(queue), _) => {
                parcel.routing_key.clone_from(queue);
                (parcel.mandatory, parcel.has_queue) = (true, true);
            }
            (_, _, Some(fanout)) => {
                parcel.topology = Topology::new().exchange(Exchange::new(&fanout, "fanout")).into();
                parcel.exchange = fanout;
            }
            (exchange, ..) => parcel.exchange = exchange.clone().unwrap_or_default(),
        }
        Ok(parcel)
    }
}

impl PublisherBuilder {
    /// The last part of the route's name, in place of `publish`.
    pub fn route(self, name: impl Into<String>) -> Self {
        Self { route: name.into(), ..self }
    }

    /// What to declare, in place of a [`PublisherPattern`]. A pattern with a queue and no
    /// exchange, such as a worker's, gets every message straight into that queue.
    pub fn pattern(self, pattern: impl RoutePattern) -> Self {
        Self { pattern: Arc::new(pattern), ..self }
    }

    /// Replaces the [`Magicbus`] envelope.
    pub fn envelope(self, envelope: impl Envelope) -> Self {
        Self { envelope: Box::new(envelope), ..self }
    }

    /// Replaces the [`Json`] serializer.
    pub fn serializer(self, serializer: impl Serializer) -> Self {
        Self { serializer: Box::new(serializer), ..self }
    }

    /// Adds a step between the envelope and the serializer. It passes the message on, or stops
    /// the publish with an error.
    ///
    /// ```
    /// # use dispatcher_bus::Publisher;
    /// let builder = Publisher::builder().middleware(async |mut message| {
    ///     message.properties.headers.insert("tenant".into(), "acme".into());
    ///     Ok(message)
    /// });
    /// ```
    pub fn middleware<F, Fut>(mut self, middleware: F) -> Self
    where
        F: FnOnce(Outgoing) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Outgoing, BoxError>> + Send + 'static,
    {
        self.middleware.push(Box::new(move |message| Box::pin(middleware.clone()(message))));
        self
    }

    /// Declares the route.
    pub async fn start(self, broker: &Broker) -> Result<Publisher, Error> {
        let core = &broker.core;
        let _running = core.admit()?;
        let route = core.route(&self.route, self.pattern.clone());
        let topology = route.topology().shared();
        let Some(name) = topology.publish_to.as_ref().or(topology.consume_from.as_ref()) else {
            return Err(Error::config("the route has no exchange and no queue")
                .with_fix("call `publish_to` on its topology"));
        };
        if !topology.is_empty() {
            core.binder.restore(&topology, name).await?;
        }
        let (sender, sink) = (core.sender.clone(), Sink::Broker(broker.clone(), topology.into()));
        Ok(Publisher(Arc::new(Inner { options: self, sender, route, sink })))
    }

    /// A publisher for tests, which needs no broker and keeps what it is given.
    pub fn offline(self) -> (Publisher, Sent) {
        let (sent, sender) = (Sent::new(), Sender::offline());
        let route = Route::new(&sender.domain, &sender.app, &self.route, self.pattern.clone());
        let sink = Sink::Offline(sent.clone());
        (Publisher(Arc::new(Inner { options: self, sender, route, sink })), sent)
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher").field(self.route()).finish()
    }
}

impl fmt::Debug for PublisherBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublisherBuilder").field("route", &self.route).finish_non_exhaustive()
    }
}
