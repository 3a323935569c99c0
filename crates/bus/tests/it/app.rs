//! An application with names of its own, and ways to watch and hold its handlers.

use std::{
    fmt::Debug,
    sync::{Arc, Mutex},
    time::Duration,
};

use amqprs::BasicProperties;
use dispatcher_bus::{
    Binding, Broker, BrokerBuilder, Connector, EventKind, Publisher, Retry, Route, Subscriber,
    Subscription,
};
use dispatcher_testkit::{Amqp, Delivery, Rabbit, eventually, unique};
use futures_util::future::try_join_all;
use tokio_util::sync::CancellationToken;

pub(crate) struct App {
    pub(crate) domain: String,
    pub(crate) broker: Broker,
    pub(crate) publisher: Publisher,
    pub(crate) amqp: Amqp,
    /// The default subscriber's queue, and its failure queue.
    pub(crate) queue: String,
    pub(crate) failed: String,
    /// Each event's kind and attempt.
    pub(crate) events: Log<(EventKind, u32)>,
}

impl App {
    pub(crate) async fn new() -> Self {
        let rabbit = Rabbit::shared().await;
        Self::at(rabbit, &rabbit.uri(), |options| options).await
    }

    pub(crate) async fn at(
        rabbit: &Rabbit,
        uri: &str,
        options: impl FnOnce(BrokerBuilder) -> BrokerBuilder,
    ) -> Self {
        let domain = unique("bus");
        let builder = Broker::builder(Connector::from_uri(uri).unwrap(), &domain, "app");
        let broker = options(builder.publish_timeout(Duration::from_secs(100))).connect().await;
        let broker = broker.unwrap();
        Self {
            publisher: broker.publisher().await.unwrap(),
            amqp: rabbit.client().await,
            queue: format!("{domain}.app.subscribe"),
            failed: format!("{domain}.app.subscribe.failed"),
            events: Log::new(),
            domain,
            broker,
        }
    }

    pub(crate) fn name(&self, route: &str) -> String {
        format!("{}.app.{route}", self.domain)
    }

    pub(crate) fn route(&self) -> Route {
        self.publisher.route().clone()
    }

    /// Starts the subscriber on all that the application publishes.
    pub(crate) async fn start(&self, subscriber: Subscriber) -> Subscription {
        let events = self.events.clone();
        let subscriber = subscriber
            .bind(self.route(), Binding::all())
            .observe(move |event| events.push((event.kind, event.message.attempt())));
        subscriber.start(&self.broker).await.unwrap()
    }

    /// Publishes each number, in order, as the data and the id of a message of the type `n`.
    pub(crate) async fn publish(&self, numbers: impl IntoIterator<Item = u32>) {
        let publish = |n: u32| self.publisher.publish("n", &n).message_id(n.to_string());
        try_join_all(numbers.into_iter().map(publish)).await.unwrap();
    }

    /// Puts a body straight into the subscriber's queue, as another client might.
    pub(crate) async fn inject(&self, body: impl Into<Vec<u8>>) {
        let properties = BasicProperties::default().with_message_type("n").finish();
        self.amqp.publish("", &self.queue, properties, body).await;
    }

    pub(crate) async fn next_failed(&self) -> Delivery {
        self.amqp.next(&self.failed).await
    }

    pub(crate) async fn wait_for_count(&self, queue: &str, count: u32) {
        eventually(&format!("{count} messages in {queue}"), async || {
            let now = self.amqp.count(queue).await;
            if now == count { Ok(()) } else { Err(now) }
        })
        .await;
    }

    /// Stops the subscription, which returns all that is unacked, and counts both queues.
    pub(crate) async fn left_after(&self, subscription: &Subscription) -> (u32, u32) {
        subscription.stop().await;
        eventually("no consumer", async || self.amqp.consumers(&self.queue).await == 0).await;
        (self.amqp.count(&self.queue).await, self.amqp.count(&self.failed).await)
    }
}

pub(crate) fn quickly(attempts: u32) -> Retry {
    Retry::attempts(attempts).backoff(Duration::from_millis(10), Duration::from_millis(20))
}

pub(crate) fn reason(failed: &Delivery) -> String {
    failed.headers()["bus-reason"].as_str().expect("a reason").to_owned()
}

#[derive(Clone)]
pub(crate) struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Debug> Log<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub(crate) async fn wait_for(&self, count: usize) -> Vec<T> {
        self.wait_until(|all| all.len() >= count).await
    }

    pub(crate) async fn wait_until(&self, enough: impl Fn(&[T]) -> bool) -> Vec<T> {
        eventually("the handlers", async || {
            let all = self.all();
            if enough(&all) { Ok(all) } else { Err((all.len(), all.last().cloned())) }
        })
        .await
    }
}

impl Log<u32> {
    /// A subscriber that logs each number.
    pub(crate) fn subscriber(&self) -> Subscriber {
        let log = self.clone();
        Subscriber::new().on("n", async move |n: u32, _| {
            log.push(n);
            Ok(())
        })
    }
}

/// Holds handlers until the test opens it.
#[derive(Clone, Default)]
pub(crate) struct Gate(CancellationToken);

impl Gate {
    pub(crate) async fn pass(&self) {
        self.0.cancelled().await;
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.is_cancelled()
    }

    pub(crate) fn open(&self) {
        self.0.cancel();
    }
}
