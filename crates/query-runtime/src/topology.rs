//! The names of the exchanges and queues.

use dispatcher_core::Fault;

/// Where requests, changes and replies go. The service and its clients must agree on it. Start
/// from `Topology::default()` and set the fields that differ.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[non_exhaustive]
pub struct Topology {
    /// The topic exchange of the change feed; `log.publisher.ex`.
    pub changes_exchange: String,
    /// The service's own queue of changes; `cq.executor.queue`.
    pub changes_queue: String,
    /// The fanout exchange for registrations; `cq.client.register.ex`.
    pub register_exchange: String,
    /// The queue of registrations and removals; `cq.register.queue`.
    pub register_queue: String,
    /// The fanout exchange for removals; `cq.client.remove.ex`.
    pub remove_exchange: String,
    /// The queue in which release 0.1 kept removals; `cq.remove.queue`. The service carries out
    /// what waits there, and deletes it.
    pub remove_queue: String,
    /// The direct exchange for replies, whose key is the query's reply key or name;
    /// `cq.client.callback.ex`.
    pub reply_exchange: String,
}

impl Default for Topology {
    fn default() -> Self {
        Self {
            changes_exchange: "log.publisher.ex".into(),
            changes_queue: "cq.executor.queue".into(),
            register_exchange: "cq.client.register.ex".into(),
            register_queue: "cq.register.queue".into(),
            remove_exchange: "cq.client.remove.ex".into(),
            remove_queue: "cq.remove.queue".into(),
            reply_exchange: "cq.client.callback.ex".into(),
        }
    }
}

impl Topology {
    /// Fails if AMQP cannot carry a name, or if two exchanges or two queues share one.
    pub fn check(&self) -> Result<(), Fault> {
        let Self { changes_exchange, register_exchange, remove_exchange, reply_exchange, .. } =
            self;
        let exchanges = [changes_exchange, register_exchange, remove_exchange, reply_exchange];
        let queues = [&self.changes_queue, &self.register_queue, &self.remove_queue];
        for names in [&exchanges[..], &queues] {
            for (index, name) in names.iter().enumerate() {
                let problem = if !(1..=255).contains(&name.len()) || name.contains(['\r', '\n']) {
                    "must be one line of 1 to 255 bytes"
                } else if names[..index].contains(name) {
                    "is used twice"
                } else {
                    continue;
                };
                return Err(Fault::fatal(format!("the name {name:?} in the topology {problem}")));
            }
        }
        Ok(())
    }
}
