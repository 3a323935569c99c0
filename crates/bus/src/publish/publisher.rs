//! The publisher of one route, and its options.

use std::{fmt, sync::Arc};

use dispatcher_amqp_link::Publication;
use futures_util::future::BoxFuture;

use super::Outbound;
use crate::{
    BoxError, Broker, Envelope, Error, Exchange, Json, Magicbus, Outgoing, PublisherPattern, Route,
    RoutePattern, Serializer, Topology, outgoing::Sender, testing::Sent,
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

impl Broker {
    /// A publisher on the exchange `<domain>.<app>.publish`. For others, see
    /// [`Publisher::builder`].
    pub async fn publisher(&self) -> Result<Publisher, Error> {
        Publisher::builder().start(self).await
    }
}

impl Publisher {
    /// Starts a builder. Use it to choose the route, envelope or serializer, or to add middleware.
    pub fn builder() -> PublisherBuilder {
        PublisherBuilder {
            route: "publish".to_owned(),
            pattern: Arc::new(PublisherPattern::new()),
            envelope: Box::new(Magicbus),
            serializer: Box::new(Json),
            middleware: Vec::new(),
        }
    }

    /// The route, for a [`Binder`](crate::Binder).
    pub fn route(&self) -> &Route {
        &self.0.route
    }

    pub(super) fn outgoing(&self, json: String) -> Outgoing {
        Outgoing::new(self.0.sender.clone(), json)
    }

    pub(super) async fn deliver(self, message: Outgoing) -> Result<(), Error> {
        let (Broker { state, .. }, topology) = match &self.0.sink {
            Sink::Broker(broker, topology) => (broker, topology),
            Sink::Offline(sent) => return sent.record(self.prepare(message).await?),
        };
        let _running = state.begin_call()?;
        state.publish(self.address(self.prepare(message).await?, topology)?).await
    }

    async fn prepare(&self, mut message: Outgoing) -> Result<Outgoing, Error> {
        let PublisherBuilder { envelope, serializer, middleware, .. } = &self.0.options;
        #[cfg(feature = "opentelemetry")]
        crate::trace::add_headers(&mut message.properties);
        message.apply_envelope(&**envelope, &**serializer)?;
        for middleware in middleware {
            message = middleware(message).await.map_err(Error::middleware)?;
        }
        Ok(message)
    }

    fn address(&self, message: Outgoing, route: &Arc<Topology>) -> Result<Outbound, Error> {
        let Outgoing { json, properties, mut routing_key, mut mandatory, fanout, .. } = message;
        let properties = properties.write()?;
        let body = self.0.options.serializer.serialize(json).map_err(Error::invalid)?;
        let (mut topology, mut has_queue) = (route.clone(), false);
        let exchange = match (&route.publish_to, &route.consume_from, fanout) {
            (None, Some(queue), _) => {
                (routing_key, mandatory, has_queue) = (queue.clone(), true, true);
                String::new()
            }
            (_, _, Some(fanout)) => {
                topology = Topology::new().exchange(Exchange::of_message_type(&fanout)).into();
                fanout
            }
            (exchange, ..) => exchange.clone().unwrap_or_default(),
        };
        let message = Publication { exchange, routing_key, mandatory, properties, body };
        Ok(Outbound { message, topology, has_queue, declared_after: None })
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
        let state = &broker.state;
        let _running = state.begin_call()?;
        let route = state.route(&self.route, self.pattern.clone());
        let topology = route.topology().shared();
        let Some(name) = topology.publish_to.as_ref().or(topology.consume_from.as_ref()) else {
            return Err(Error::config("the route has no exchange and no queue")
                .with_fix("name the exchange with `Topology::publish_to`"));
        };
        if !topology.is_empty() {
            state.binder.restore(&topology, name).await?;
        }
        let (sender, sink) = (state.sender.clone(), Sink::Broker(broker.clone(), topology.into()));
        Ok(Publisher(Arc::new(Inner { options: self, sender, route, sink })))
    }

    /// A publisher for tests, which needs no broker and keeps what it is given.
    pub fn offline(self) -> (Publisher, Sent) {
        let (sent, sender) = (Sent(Arc::default()), Sender::offline());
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
