//! The queues that a subscription keeps beside the one that it consumes.

use std::time::Duration;

use super::{Bind, Exchange, Queue, Topology};

/// The key that leads from a route's retry exchange back to its queue.
pub(crate) const DUE: &str = "due";
/// The key that leads from there to its failure queue.
pub(crate) const FAILED: &str = "failed";
/// The key that leads from there to its held queue.
pub(crate) const HELD: &str = "held";
/// The key that leads from there to its ready queue.
const READY: &str = "ready";

/// How long a due retry waits for a subscription, before it moves on to the route's queue.
const READY_TIME: Duration = Duration::from_secs(30);

/// How long a crash has redelivered messages counted one by one.
const CRASH_MEMORY_MS: u32 = 60 * 60 * 1000;
/// How long the broker keeps a queue of crash markers that nothing uses.
const CRASH_QUEUE_MS: u32 = 24 * CRASH_MEMORY_MS;

impl Topology {
    /// Adds `<queue>.failures` to a permanent queue that has no failure queue. The name differs from
    /// a worker's, since the queue may already dead-letter to `<queue>.failed`.
    pub(crate) fn with_failure_queue(self) -> Self {
        if self.failed.is_some() || !self.is_permanent() {
            return self;
        }
        let name = self.name_with("failures");
        let queue = Queue::new(&name).quorum().without_delivery_limit();
        let topology = self.exchange(Exchange::new(&name, "fanout")).queue(queue);
        Self { failed: Some(name.clone()), ..topology.bind(&name, &name, "") }
    }

    /// Whether the application has said that a rejected message is kept.
    pub(crate) fn is_dead_lettering(&self) -> bool {
        self.dead_letters || self.queue_argument("x-dead-letter-exchange").is_some()
    }

    /// Whether retries can wait in queues. Beside a queue that goes away, they would be left over.
    pub(crate) fn allows_retry_queues(&self) -> bool {
        self.is_worker && !self.no_ack && self.is_permanent()
    }

    pub(crate) fn retry_exchange(&self) -> String {
        self.name_with("retry")
    }

    /// It allocates nothing, since it runs for each delivery.
    pub(crate) fn is_retry_exchange(&self, name: &str) -> bool {
        name.strip_suffix(".retry") == Some(self.consume_from.as_deref().unwrap_or_default())
    }

    /// The key of the queue in which a retry waits for `delay`.
    pub(crate) fn retry_key(delay: Duration) -> String {
        format!("wait.{}", delay.as_millis())
    }

    /// Where a subscription takes due retries from. The route's queue may be full, and the broker
    /// offers a message that was refused again only every three minutes.
    pub(crate) fn ready_queue(&self) -> String {
        format!("{}.{READY}", self.retry_exchange())
    }

    /// Where an ordered subscription keeps the messages behind one that has failed.
    pub(crate) fn held_queue(&self) -> String {
        self.name_with("held")
    }

    /// The queue that counts one message's crashes, or else the route's. The route's name is also
    /// that of the exchange which leads to all of them.
    pub(crate) fn crash_queue(&self, message: Option<u64>) -> String {
        let name = self.name_with("crashes");
        message.map_or(name.clone(), |hash| format!("{name}.{hash:016x}"))
    }

    /// One such queue, bound by its name. It is classic, since that is quick to make and to delete.
    pub(crate) fn for_crash_queue(&self, name: &str) -> Self {
        let exchange = self.crash_queue(None);
        let mut queue = Queue::new(name)
            .argument("x-queue-type", "classic")
            .argument("x-expires", CRASH_QUEUE_MS);
        if name == exchange {
            queue = queue.argument("x-message-ttl", CRASH_MEMORY_MS);
        }
        let topology = Self::new().exchange(Exchange::new(&exchange, "direct").auto_delete(true));
        topology.queue(queue).bind(exchange, name, name)
    }

    /// Whether the route's queue is deleted when its consumer's connection ends.
    pub(crate) fn goes_with_consumer(&self) -> bool {
        self.own_queue().is_some_and(|queue| queue.exclusive || queue.auto_delete)
    }

    /// A binding to one of the route's queues alone, which works whatever that queue's arguments are.
    /// An exchange of the route's own, unlike the default one, needs no right to other queues.
    pub(crate) fn binding_to(&self, queue: &str, key: &str) -> Self {
        let name = self.retry_exchange();
        Self::new().exchange(Exchange::new(&name, "direct")).bind(name, queue, key)
    }

    /// Adds a queue that waits out each of the delays, and the way back from them.
    pub(crate) fn with_retries(self, delays: &[Duration]) -> Self {
        let mut ready = self.expiring_queue(READY, READY_TIME, DUE).without_delivery_limit();
        if let Some(flag) = self.queue_argument("x-single-active-consumer") {
            ready = ready.argument("x-single-active-consumer", flag.clone());
        }
        let queue = self.consume_from.clone().unwrap_or_default();
        let mut topology =
            self.with_binding_to(&queue, DUE).with_binding_to(&ready.name, READY).queue(ready);
        for &delay in delays {
            let key = Self::retry_key(delay);
            let queue = topology.expiring_queue(&key, delay, READY);
            topology = topology.with_binding_to(&queue.name, &key).queue(queue);
        }
        Self { has_retry_queues: true, ..topology }
    }

    /// What a policy's limit removes from the held queue goes to the failure queue.
    pub(crate) fn with_held_queue(self) -> Self {
        let name = self.held_queue();
        let mut queue = Queue::new(&name).quorum().without_delivery_limit();
        if let Some(failed) = &self.failed {
            queue = queue.argument("x-dead-letter-exchange", &**failed).at_least_once();
        }
        Self { has_held_queue: true, ..self.with_binding_to(&name, HELD).queue(queue) }
    }

    /// Whether `bind` leads to a retry or held queue.
    pub(crate) fn leads_to_waiting_queue(&self, bind: &Bind) -> bool {
        self.is_retry_exchange(&bind.source) && ![DUE, READY].contains(&&*bind.binding.key)
    }

    /// A quorum queue, since only that keeps an expired message until its target has confirmed it.
    fn expiring_queue(&self, key: &str, ttl: Duration, next_key: &str) -> Queue {
        Queue::new(format!("{}.{key}", self.retry_exchange()))
            .argument("x-message-ttl", u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX))
            .argument("x-dead-letter-exchange", self.retry_exchange())
            .argument("x-dead-letter-routing-key", next_key)
            .quorum()
            .at_least_once()
    }

    fn with_binding_to(mut self, queue: &str, key: &str) -> Self {
        let way = self.binding_to(queue, key);
        self.exchanges.retain(|exchange| !way.exchanges.contains(exchange));
        self.exchanges.extend(way.exchanges);
        self.binds.extend(way.binds);
        self
    }

    fn is_permanent(&self) -> bool {
        let lasts = |queue: &Queue| queue.durable && !queue.auto_delete && !queue.exclusive;
        // A topology can consume from a queue that it does not list.
        self.consume_from.is_some() && self.own_queue().is_none_or(lasts)
    }

    pub(super) fn name_with(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.consume_from.as_deref().unwrap_or_default())
    }
}
