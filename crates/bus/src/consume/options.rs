//! The options that subscribers and consumers share.

use std::{sync::Arc, time::Duration};

use super::{
    handlers::Router,
    middleware::Chain,
    pipeline::{Order, Stages},
};
use crate::{Binding, Error, Json, Magicbus, Retry, Route, RoutePattern, WorkerPattern};

pub(super) struct Options {
    pub(super) consuming: ConsumeOptions,
    pub(super) stages: Stages,
    pub(super) chain: Chain,
}

/// Where messages come from, and how fast.
pub(super) struct ConsumeOptions {
    pub(super) route: String,
    pub(super) pattern: Arc<dyn RoutePattern>,
    pub(super) binds: Vec<(Route, Binding)>,
    pub(super) concurrency: u16,
    pub(super) prefetch: u16,
    pub(super) prefetch_bytes: usize,
    pub(super) handler_timeout: Duration,
    pub(super) stall_timeout: Option<Duration>,
    pub(super) exclusive: bool,
    pub(super) priority: i32,
}

impl Options {
    pub(super) fn new(route: &str) -> Self {
        let consuming = ConsumeOptions {
            route: route.to_owned(),
            pattern: Arc::new(WorkerPattern::new()),
            binds: Vec::new(),
            concurrency: 64,
            prefetch: 500,
            prefetch_bytes: 64 << 20,
            handler_timeout: Duration::from_secs(300),
            stall_timeout: None,
            exclusive: false,
            priority: 0,
        };
        let stages = Stages {
            serializer: Box::new(Json),
            order: Order::OfEnvelope,
            retry: Retry::default(),
            observers: Vec::new(),
        };
        let router =
            Router { handlers: Vec::new(), envelope: Box::new(Magicbus), splits_events: true };
        Self { consuming, stages, chain: Chain { middleware: Vec::new(), router } }
    }
}

impl ConsumeOptions {
    pub(super) fn check(&self) -> Result<(), Error> {
        if self.concurrency == 0 || self.prefetch == 0 || self.prefetch_bytes == 0 {
            return Err(Error::config(
                "concurrency, prefetch and prefetch_bytes must be at least 1",
            ));
        }
        if self.handler_timeout.is_zero() || self.stall_timeout().is_zero() {
            return Err(Error::config(
                "handler_timeout and stall_timeout must be greater than zero",
            )
            .with_fix("for no limit, pass Duration::MAX"));
        }
        Ok(())
    }

    /// By default no handler that keeps to its time limit can look like a stall.
    pub(super) fn stall_timeout(&self) -> Duration {
        self.stall_timeout.unwrap_or(self.handler_timeout.saturating_add(Duration::from_secs(60)))
    }
}

/// A macro, so that each type documents these as its own methods and needs no trait in scope.
macro_rules! receiving_methods {
    () => {
        /// Gets the messages of another route that match `binding`. Call it once for each pattern.
        pub fn bind(mut self, from: crate::Route, binding: impl Into<crate::Binding>) -> Self {
            self.options.consuming.binds.push((from, binding.into()));
            self
        }

        /// Replaces the last part of the route's name.
        pub fn route(mut self, name: impl Into<String>) -> Self {
            self.options.consuming.route = name.into();
            self
        }

        /// What to declare, in place of a [`WorkerPattern`](crate::WorkerPattern).
        pub fn pattern(mut self, pattern: impl crate::RoutePattern) -> Self {
            self.options.consuming.pattern = std::sync::Arc::new(pattern);
            self
        }

        /// Replaces the [`Magicbus`](crate::Magicbus) envelope.
        pub fn envelope(mut self, envelope: impl crate::Envelope) -> Self {
            self.options.chain.router.envelope = Box::new(envelope);
            self
        }

        /// Replaces the [`Json`](crate::Json) serializer.
        pub fn serializer(mut self, serializer: impl crate::Serializer) -> Self {
            self.options.stages.serializer = Box::new(serializer);
            self
        }

        /// Adds a step around the handler. The first one added is the outermost.
        pub fn middleware(mut self, middleware: impl Middleware) -> Self {
            self.options.chain.middleware.push(Box::new(middleware));
            self
        }

        /// How often and how soon a retryable failure is tried again.
        pub fn retry(mut self, retry: Retry) -> Self {
            self.options.stages.retry = retry;
            self
        }

        /// How many handlers run at once. The default is 64. A message that waits is not counted.
        pub fn concurrency(mut self, handlers: u16) -> Self {
            self.options.consuming.concurrency = handlers;
            self
        }

        /// How many messages are held unacked, running or waiting. The default is 500. The same
        /// limit applies separately to retries that are due, or to messages from the held queue.
        pub fn prefetch(mut self, messages: u16) -> Self {
            self.options.consuming.prefetch = messages;
            self
        }

        /// How many bytes the unacked messages may have in all. The default is 64 MiB. At that
        /// limit the subscription connects again with a lower prefetch, but of at least 2. It does
        /// not apply to an exclusive or auto-delete queue, which would go with the connection.
        pub fn prefetch_bytes(mut self, bytes: usize) -> Self {
            self.options.consuming.prefetch_bytes = bytes;
            self
        }

        /// How long one attempt may take, with its middleware. The default is 5 minutes, and
        /// `Duration::MAX` is no limit. Keep it under the broker's `consumer_timeout`.
        ///
        /// At the limit the handler is cancelled at its next `await`, and the attempt counts as a
        /// retryable failure.
        pub fn handler_timeout(mut self, limit: std::time::Duration) -> Self {
            self.options.consuming.handler_timeout = limit;
            self
        }

        /// [`Subscription::outage`] reports a stall when the subscription has had messages for this
        /// long without finishing any, or has kept one message unacked through its retries for this
        /// long. The default is a minute more than [`Self::handler_timeout`].
        pub fn stall_timeout(mut self, limit: std::time::Duration) -> Self {
            self.options.consuming.stall_timeout = Some(limit);
            self
        }

        /// Runs the messages of one key one at a time, in the queue's order. A message then stays
        /// unacked while it waits for a retry, and delays only the messages with the same key. A
        /// message with no key runs whenever it can.
        ///
        /// One copy of the service consumes, and the others stand by. After a message has failed
        /// for good, its key's later messages wait until it is redriven or purged.
        pub fn order_by(
            mut self,
            key: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
        ) -> Self {
            self.options.stages.order = pipeline::Order::By(Box::new(key));
            self
        }

        /// Ignores the envelope's ordering key.
        pub fn unordered(mut self) -> Self {
            self.options.stages.order = pipeline::Order::None;
            self
        }

        /// Has the broker refuse any other consumer of the queue. Quorum queues ignore it.
        pub fn sole_consumer(mut self) -> Self {
            self.options.consuming.exclusive = true;
            self
        }

        /// The broker prefers the consumers of a queue that have a higher priority.
        pub fn priority(mut self, priority: i32) -> Self {
            self.options.consuming.priority = priority;
            self
        }

        /// Adds a listener for retries and failures. It must not block.
        pub fn observe(mut self, observer: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
            self.options.stages.observers.push(Box::new(observer));
            self
        }

        /// Declares the route and its bindings, and starts to consume. It goes on until
        /// [`Subscription::stop`] or the broker's shutdown, even if the subscription is dropped.
        pub async fn start(self, broker: &crate::Broker) -> Result<Subscription, crate::Error> {
            let Options { consuming, stages, chain } = self.options;
            Subscription::start(broker, consuming, pipeline::Pipeline::new(stages, chain)?).await
        }

        /// Reads a RabbitMQ [`Stream`] in place of a queue, one message at a time and in order,
        /// until [`StreamSubscription::stop`] or the broker's shutdown.
        ///
        /// A failed message is retried in place. A stream has no failure queue, so a message that
        /// fails for good halts the subscription; see [`StreamSubscription::outage`]. The options
        /// for routes, concurrency, ordering and competing consumers have no effect.
        pub async fn start_stream(
            self,
            broker: &crate::Broker,
            stream: impl Into<Stream>,
        ) -> Result<StreamSubscription, crate::Error> {
            let Options { consuming, stages, chain } = self.options;
            let pipeline = pipeline::Pipeline::new(stages, chain)?;
            StreamSubscription::start(broker, stream.into(), consuming, pipeline).await
        }

        /// Runs the handlers with no broker, for tests.
        pub fn offline(self) -> Result<crate::testing::Offline, crate::Error> {
            let Options { stages, chain, .. } = self.options;
            pipeline::Pipeline::new(stages, chain).map(crate::testing::Offline)
        }
    };
}

pub(super) use receiving_methods;
