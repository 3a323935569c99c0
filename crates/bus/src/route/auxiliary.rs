//! The queues that a subscription keeps beside the one that it consumes.

use std::time::Duration;

use super::{Bind, Exchange, Queue, Topology};

/// The key that leads from a route's retry exchange back to its queue.
pub(crate) const DUE: &str = "due";
/// The key that leads from there to its failure queue.
pub(crate) const FAILED: &str = "failed";
/// The key that leads from there to its held queue.
pub(crate) const HELD: &str = "held";

impl Topology {
    /// Adds `<queue>.failures` to a lasting queue that has no failure queue. The name differs from
    /// a worker's, since the queue may already dead-letter to `<queue>.failed`.
    pub(crate) fn with_failure_queue(self) -> Self {
        if self.failed.is_some() || !self.is_lasting() {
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
    pub(crate) fn can_park(&self) -> bool {
        self.is_worker && !self.no_ack && self.is_lasting()
    }

    pub(crate) fn retry_exchange(&self) -> String {
        self.name_with("retry")
    }

    /// The key of the queue in which a retry waits for `delay`.
    ///
    /// Beside a route that is not `quorum`, the plain number names a classic queue of version
    /// 0.1.0, and a queue's type cannot change.
    pub(crate) fn retry_key(&self, delay: Duration) -> String {
        format!("{}{}", delay.as_millis(), if self.is_quorum() { "" } else { ".quorum" })
    }

    /// Where an ordered subscription keeps the messages behind one that has failed.
    pub(crate) fn held_queue(&self) -> String {
        self.name_with("held")
    }

    /// Only one connection at a time can declare this queue.
    pub(crate) fn lock_queue(&self) -> Queue {
        Queue::new(self.name_with("lock")).durable(false).exclusive(true)
    }

    /// A way to one of the route's queues alone, which holds whatever that queue's arguments are.
    /// An exchange of the route's own, unlike the default one, needs no right to other queues.
    pub(crate) fn way_to(&self, queue: &str, key: &str) -> Self {
        let name = self.retry_exchange();
        Self::new().exchange(Exchange::new(&name, "direct")).bind(name, queue, key)
    }

    /// Adds the way back, and a queue that waits out each of the delays. They are quorum queues,
    /// since only those keep a due message until its target has confirmed it.
    pub(crate) fn with_retries(self, delays: &[Duration]) -> Self {
        let (exchange, queue) = (self.retry_exchange(), self.consume_from.clone());
        let mut topology = self.with_way_to(&queue.unwrap_or_default(), DUE);
        for &delay in delays {
            let key = topology.retry_key(delay);
            let queue = Queue::new(format!("{exchange}.{key}"))
                .argument("x-message-ttl", u64::try_from(delay.as_millis()).unwrap_or(u64::MAX))
                .argument("x-dead-letter-exchange", &*exchange)
                .argument("x-dead-letter-routing-key", DUE);
            topology =
                topology.bind(&exchange, &queue.name, key).queue(queue.quorum().at_least_once());
        }
        topology
    }

    pub(crate) fn with_held_queue(self) -> Self {
        let name = self.held_queue();
        self.with_way_to(&name, HELD).queue(Queue::new(name).quorum().without_delivery_limit())
    }

    /// Whether `bind` leads anywhere but to a retry or held queue.
    pub(crate) fn is_entrance(&self, bind: &Bind) -> bool {
        bind.source != self.retry_exchange() || bind.binding.key == DUE
    }

    fn with_way_to(mut self, queue: &str, key: &str) -> Self {
        let way = self.way_to(queue, key);
        self.exchanges.extend(way.exchanges);
        self.binds.extend(way.binds);
        self
    }

    fn is_lasting(&self) -> bool {
        let lasts = |queue: &Queue| queue.durable && !queue.auto_delete && !queue.exclusive;
        // A topology can consume from a queue that it does not list.
        self.consume_from.is_some() && self.own_queue().is_none_or(lasts)
    }

    fn name_with(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.consume_from.as_deref().unwrap_or_default())
    }
}
