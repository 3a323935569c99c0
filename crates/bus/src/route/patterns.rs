//! magicbus's four route patterns.

use serde_json::Value;

use super::{Exchange, Queue, RoutePattern, Topology};

/// A durable topic exchange named after the route. It is the default for publishing.
#[derive(Clone, Debug)]
#[must_use]
pub struct PublisherPattern(Exchange);

impl PublisherPattern {
    /// The defaults.
    pub fn new() -> Self {
        Self(Exchange::new("", "topic"))
    }

    /// Sets the exchange's type. The default is `topic`.
    pub fn exchange_type(self, kind: impl Into<String>) -> Self {
        Self(Exchange { kind: Some(kind.into()), ..self.0 })
    }

    /// Whether the exchange survives a restart of the broker.
    pub fn durable(self, durable: bool) -> Self {
        Self(self.0.durable(durable))
    }

    /// Whether the exchange is deleted when its last binding is removed.
    pub fn auto_delete(self, auto_delete: bool) -> Self {
        Self(self.0.auto_delete(auto_delete))
    }
}

impl RoutePattern for PublisherPattern {
    fn topology(&self, base: &str) -> Topology {
        let exchange = Exchange { name: base.to_owned(), ..self.0.clone() };
        Topology::new().exchange(exchange).publish_to(base)
    }
}

/// A durable queue named after the route, whose consumers share the work, and the failure queue
/// `<queue>.failed`. It is the default for consuming.
///
/// A magicbus peer can share the route unless it is given `quorum`, `single_active_consumer` or
/// an `argument`. On a vhost whose default queue type is quorum, the peer must declare it first.
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerPattern {
    queue: Queue,
    no_ack: bool,
}

impl WorkerPattern {
    /// The defaults.
    pub fn new() -> Self {
        Self { queue: Queue::new(""), no_ack: false }
    }

    /// Names the queue, in place of `<domain>.<app>.<route>`.
    pub fn queue(self, name: impl Into<String>) -> Self {
        Self { queue: Queue { name: name.into(), ..self.queue }, ..self }
    }

    /// Whether the queues survive a restart of the broker. RabbitMQ 4.3 needs them durable or
    /// exclusive.
    pub fn durable(self, durable: bool) -> Self {
        Self { queue: self.queue.durable(durable), ..self }
    }

    /// Whether the queues are deleted when their last consumer stops.
    pub fn auto_delete(self, auto_delete: bool) -> Self {
        Self { queue: self.queue.auto_delete(auto_delete), ..self }
    }

    /// Whether the queues belong to the consuming connection, and are deleted when it closes.
    pub fn exclusive(self, exclusive: bool) -> Self {
        Self { queue: self.queue.exclusive(exclusive), ..self }
    }

    /// Whether a message is acked before its handler runs, and gets one attempt.
    pub fn no_ack(self, no_ack: bool) -> Self {
        Self { no_ack, ..self }
    }

    /// Makes the queue and its failure queue quorum queues, which a cluster replicates.
    ///
    /// The delivery limit is lifted unless an `argument` sets `x-delivery-limit`, because every
    /// reconnect counts against all the prefetched messages, tried or not.
    pub fn quorum(mut self) -> Self {
        self.queue.arguments.entry("x-delivery-limit").or_insert(i32::MAX.into());
        Self { queue: self.queue.quorum().at_least_once(), ..self }
    }

    /// The broker delivers to one consumer at a time. Copies of an ordered subscriber take turns
    /// without it.
    pub fn single_active_consumer(self) -> Self {
        self.argument("x-single-active-consumer", true)
    }

    /// Adds an argument to the queue, such as `x-max-priority`.
    pub fn argument(self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        Self { queue: self.queue.argument(name, value), ..self }
    }
}

impl RoutePattern for WorkerPattern {
    fn topology(&self, base: &str) -> Topology {
        let name = if self.queue.name.is_empty() { base } else { &self.queue.name };
        let failed = format!("{name}.failed");
        let Queue { durable, auto_delete, exclusive, .. } = self.queue;
        let mut failures =
            Queue::new(&failed).durable(durable).auto_delete(auto_delete).exclusive(exclusive);
        if self.queue.is_quorum() {
            failures = failures.quorum().without_delivery_limit();
        }
        let work = Queue { name: name.to_owned(), ..self.queue.clone() };
        let topology = Topology::new()
            .exchange(Exchange::new(&failed, "fanout").durable(durable).auto_delete(auto_delete))
            .queue(work.argument("x-dead-letter-exchange", &*failed))
            .queue(failures)
            .bind(&failed, &failed, "")
            .consume_from(name);
        Topology { failed: Some(failed), is_worker: true, no_ack: self.no_ack, ..topology }
    }
}

/// A durable fanout exchange named after the route, and a private queue for each subscription, so
/// that every running copy of the application gets every message. What is published while a copy
/// is not connected does not reach it.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenerPattern {
    exchange: PublisherPattern,
    no_ack: bool,
}

impl ListenerPattern {
    /// The defaults.
    pub fn new() -> Self {
        Self { exchange: PublisherPattern::new().exchange_type("fanout"), no_ack: false }
    }

    /// Whether the exchange survives a restart of the broker.
    pub fn durable(self, durable: bool) -> Self {
        Self { exchange: self.exchange.durable(durable), ..self }
    }

    /// Whether the exchange is deleted when its last listener stops.
    pub fn auto_delete(self, auto_delete: bool) -> Self {
        Self { exchange: self.exchange.auto_delete(auto_delete), ..self }
    }

    /// Whether a message is acked before its handler runs, and gets one attempt.
    pub fn no_ack(self, no_ack: bool) -> Self {
        Self { no_ack, ..self }
    }
}

impl RoutePattern for ListenerPattern {
    fn topology(&self, base: &str) -> Topology {
        let name = format!("{base}.listener-{}", uuid::Uuid::new_v4().simple());
        let queue = Queue::new(&name).durable(false).auto_delete(true).exclusive(true);
        let topology = self.exchange.topology(base).queue(queue).bind(base, &name, "");
        Topology { no_ack: self.no_ack, ..topology.consume_from(name) }
    }
}

/// An exchange or a queue that something else has declared. The bus checks that it exists, and does
/// not declare it.
#[derive(Clone, Debug)]
#[must_use]
pub struct ExistingPattern(Topology);

impl ExistingPattern {
    /// An exchange of any type.
    pub fn exchange(name: impl Into<String>) -> Self {
        let name = name.into();
        Self(Topology::new().exchange(Exchange::existing(&name)).publish_to(name))
    }

    /// A classic or quorum queue with any arguments. A message that fails for good is copied to
    /// `<queue>.failures`, which a subscription declares, and is then rejected.
    pub fn queue(name: impl Into<String>) -> Self {
        let name = name.into();
        Self(Topology::new().queue(Queue::existing(&name)).consume_from(name))
    }

    /// Declares no failure queue for an unordered subscription. A message that fails for good is
    /// only rejected, which drops it unless the queue has a dead-letter exchange.
    pub fn dead_letter_only(self) -> Self {
        Self(Topology { dead_letters: true, ..self.0 })
    }
}

impl RoutePattern for ExistingPattern {
    fn topology(&self, _: &str) -> Topology {
        self.0.clone()
    }
}

impl Default for PublisherPattern {
    fn default() -> Self {
        Self::new()
    }
}

impl Default for WorkerPattern {
    fn default() -> Self {
        Self::new()
    }
}

impl Default for ListenerPattern {
    fn default() -> Self {
        Self::new()
    }
}
