//! Exchanges, queues and bindings as plain data.

use serde_json::{Map, Value};

use super::{Bind, Binding, Target};
use crate::Error;

/// Says what a route declares, and where it publishes or consumes.
pub trait RoutePattern: Send + Sync + 'static {
    /// `base` is `<domain>.<app>.<route>`. A subscription asks anew for each connection.
    fn topology(&self, base: &str) -> Topology;
}

/// What a route declares, and where it publishes or consumes. It is itself a [`RoutePattern`],
/// for names of your own. A durable queue with no `x-dead-letter-exchange` gets the failure queue
/// `<queue>.failures`. For retry queues, use [`WorkerPattern::queue`](crate::WorkerPattern::queue).
///
/// ```
/// use dispatcher_bus::{Exchange, Queue, Topology};
///
/// let audit = Topology::new()
///     .exchange(Exchange::new("audit", "fanout"))
///     .queue(Queue::new("audit.log").quorum().argument("x-delivery-limit", 5))
///     .bind("audit", "audit.log", "")
///     .consume_from("audit.log");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Topology {
    pub(super) exchanges: Vec<Exchange>,
    pub(super) queues: Vec<Queue>,
    pub(crate) binds: Vec<Bind>,
    pub(crate) publish_to: Option<String>,
    pub(crate) consume_from: Option<String>,
    pub(crate) no_ack: bool,
    /// The name of both the failure exchange and its queue.
    pub(crate) failed: Option<String>,
    /// Whether the queue dead-letters to `failed`.
    pub(crate) is_worker: bool,
    /// Whether an existing queue is said to have a dead-letter exchange.
    pub(super) dead_letters: bool,
    /// Without them a retry waits in place.
    pub(crate) has_retry_queues: bool,
    /// With it, the subscription is also its queue's only consumer.
    pub(crate) has_held_queue: bool,
}

/// An exchange to declare.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Exchange {
    pub(super) name: String,
    /// `None` for one that must exist.
    pub(super) kind: Option<String>,
    /// Whether one that exists is used, whatever its type and options are.
    pub(super) only_if_missing: bool,
    pub(super) durable: bool,
    pub(super) auto_delete: bool,
    pub(super) arguments: Map<String, Value>,
}

/// A queue to declare.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Queue {
    pub(super) name: String,
    pub(super) existing: bool,
    pub(super) durable: bool,
    pub(super) auto_delete: bool,
    pub(super) exclusive: bool,
    pub(super) arguments: Map<String, Value>,
}

impl Topology {
    /// Declares nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an exchange.
    pub fn exchange(mut self, exchange: Exchange) -> Self {
        self.exchanges.push(exchange);
        self
    }

    /// Adds a queue.
    pub fn queue(mut self, queue: Queue) -> Self {
        self.queues.push(queue);
        self
    }

    /// Adds a binding from an exchange to a queue.
    pub fn bind(
        mut self,
        exchange: impl Into<String>,
        queue: impl Into<String>,
        binding: impl Into<Binding>,
    ) -> Self {
        let target = Target::Queue(queue.into());
        self.binds.push(Bind { source: exchange.into(), target, binding: binding.into() });
        self
    }

    /// The exchange that a publisher uses. With none, it sends straight to the route's queue.
    pub fn publish_to(self, exchange: impl Into<String>) -> Self {
        Self { publish_to: Some(exchange.into()), ..self }
    }

    /// The queue that a consumer reads.
    pub fn consume_from(self, queue: impl Into<String>) -> Self {
        Self { consume_from: Some(queue.into()), ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.exchanges.is_empty() && self.queues.is_empty() && self.binds.is_empty()
    }

    pub(crate) fn source(&self) -> Result<&str, Error> {
        self.publish_to.as_deref().ok_or_else(|| {
            Error::config("the route has no exchange to bind from")
                .with_fix("use a publisher's route, or Route::exchange")
        })
    }

    pub(crate) fn consumed_queue(&self) -> Result<&str, Error> {
        self.consume_from.as_deref().ok_or_else(|| {
            Error::config("the route has no queue").with_fix(
                "use Route::subscriber or Route::queue, or a route with \
                 a WorkerPattern or a ListenerPattern",
            )
        })
    }

    /// Whether only the consuming connection can reach the route's queue.
    pub(crate) fn is_private(&self) -> bool {
        self.own_queue().is_some_and(|queue| queue.exclusive)
    }

    pub(crate) fn is_quorum(&self) -> bool {
        self.own_queue().is_some_and(Queue::is_quorum)
    }

    pub(crate) fn queue_argument(&self, name: &str) -> Option<&Value> {
        self.own_queue()?.arguments.get(name)
    }

    /// The part that any connection may declare.
    pub(crate) fn shared(&self) -> Self {
        let mut shared = self.clone();
        shared.queues.retain(|queue| !queue.exclusive);
        shared.binds.retain(|bind| !self.leads_to_private_queue(bind));
        shared
    }

    /// Whether only the consuming connection may make this binding.
    pub(crate) fn leads_to_private_queue(&self, bind: &Bind) -> bool {
        let Target::Queue(name) = &bind.target else { return false };
        self.queues.iter().any(|queue| queue.exclusive && queue.name == *name)
    }

    pub(super) fn own_queue(&self) -> Option<&Queue> {
        self.queues.iter().find(|queue| Some(&queue.name) == self.consume_from.as_ref())
    }
}

impl RoutePattern for Topology {
    fn topology(&self, _: &str) -> Topology {
        self.clone()
    }
}

impl Exchange {
    /// A durable exchange of a type such as `topic`, `direct`, `fanout` or `headers`.
    pub fn new(name: impl Into<String>, kind: impl Into<String>) -> Self {
        Self { kind: Some(kind.into()), ..Self::existing(name) }
    }

    /// An exchange that must exist already, with any type.
    pub fn existing(name: impl Into<String>) -> Self {
        let (name, arguments) = (name.into(), Map::new());
        Self {
            name,
            kind: None,
            only_if_missing: false,
            durable: true,
            auto_delete: false,
            arguments,
        }
    }

    /// Whether it survives a restart of the broker.
    pub fn durable(self, durable: bool) -> Self {
        Self { durable, ..self }
    }

    /// Whether the exchange is deleted when its last binding is removed.
    pub fn auto_delete(self, auto_delete: bool) -> Self {
        Self { auto_delete, ..self }
    }

    /// Adds an argument, such as `alternate-exchange`.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    /// The exchange of a message type, which its framework's users may have customised.
    pub(crate) fn of_message_type(name: &str) -> Self {
        Self { only_if_missing: true, ..Self::new(name, "fanout") }
    }
}

impl Queue {
    /// A durable queue.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            existing: false,
            durable: true,
            auto_delete: false,
            exclusive: false,
            arguments: Map::new(),
        }
    }

    /// A queue that must exist already, with any arguments.
    pub fn existing(name: impl Into<String>) -> Self {
        Self { existing: true, ..Self::new(name) }
    }

    /// Whether it survives a restart of the broker. RabbitMQ 4.3 needs it durable or exclusive.
    pub fn durable(self, durable: bool) -> Self {
        Self { durable, ..self }
    }

    /// Whether the queue is deleted when its last consumer stops.
    pub fn auto_delete(self, auto_delete: bool) -> Self {
        Self { auto_delete, ..self }
    }

    /// Whether the queue belongs to the consuming connection, and is deleted when that closes.
    pub fn exclusive(self, exclusive: bool) -> Self {
        Self { exclusive, ..self }
    }

    /// Makes it a quorum queue, which a cluster replicates.
    pub fn quorum(self) -> Self {
        self.argument("x-queue-type", "quorum")
    }

    /// Adds an argument, such as `x-max-length`.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    pub(super) fn is_quorum(&self) -> bool {
        self.arguments.get("x-queue-type").is_some_and(|kind| kind == "quorum")
    }

    /// Each look at a message counts as a delivery, and by default the twentieth drops it.
    pub(super) fn without_delivery_limit(self) -> Self {
        self.argument("x-delivery-limit", i32::MAX)
    }

    /// The broker then keeps a dead-lettered message until its target has confirmed it.
    pub(super) fn at_least_once(self) -> Self {
        self.argument("x-dead-letter-strategy", "at-least-once")
            .argument("x-overflow", "reject-publish")
    }
}
