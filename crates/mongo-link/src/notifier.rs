//! Tells idle cursors of writes to their collections.
//!
//! Every write to a replica set wakes every cursor that waits on the server, so a hundred idle feeds
//! cost it a hundred wake-ups for each write. They can wait here instead, while one shared cursor
//! reads the oplog for them all. A notification is only a hint: each subscriber also polls the
//! server, so a missed notification costs time and loses nothing.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// Fewer waiting cursors than this cost the server about as much as the shared cursor does.
pub(crate) const MIN_SUBSCRIBERS: usize = 16;
/// The most cursors that wait on the server at once. Each holds a connection, so the others poll.
pub(crate) const MAX_WAITING: usize = 192;
/// The shared cursor closes if no subscriber has read for this long. A standby keeps its cursors,
/// and reads none of them.
const UNUSED_LIMIT: Duration = Duration::from_secs(60);

/// Holds whether the shared cursor covers a namespace. Each write there marks it as changed.
pub(crate) type Subscription = watch::Receiver<bool>;

#[derive(Default)]
pub(crate) struct OplogNotifier {
    pub(crate) namespaces: HashMap<String, watch::Sender<bool>>,
    /// When a subscriber last began a read.
    pub(crate) last_used: Option<Instant>,
    /// Whether the task with the shared cursor is running.
    pub(crate) has_listener: bool,
    /// How many cursors are waiting on the server.
    pub(crate) waiting: usize,
}

impl OplogNotifier {
    /// Whether enough subscribers are reading to make the shared cursor worth its cost.
    pub(crate) fn is_needed(&mut self) -> bool {
        self.namespaces.retain(|_, sender| !sender.is_closed());
        let subscribers: usize = self.namespaces.values().map(watch::Sender::receiver_count).sum();
        subscribers >= MIN_SUBSCRIBERS
            && self.last_used.is_some_and(|at| at.elapsed() < UNUSED_LIMIT)
    }

    /// Records which namespaces the shared cursor covers. Subscribers to the others go back to
    /// waiting on the server.
    pub(crate) fn set_covered(&self, covered: &[String]) {
        for (name, sender) in &self.namespaces {
            let is_covered = covered.contains(name);
            sender.send_if_modified(|value| std::mem::replace(value, is_covered) != is_covered);
        }
    }

    pub(crate) fn notify(&self, namespace: &str) {
        if let Some(sender) = self.namespaces.get(namespace) {
            sender.send_modify(|_| ());
        }
    }
}
