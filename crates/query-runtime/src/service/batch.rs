//! The requests that are stored with one write. No query starts and no reply is sent before that write.

use std::collections::{HashMap, HashSet};

use dispatcher_core::Fault;
use dispatcher_query::engine::Sequence;
use dispatcher_query::request::Address;
use dispatcher_query::{Failure, Namespace, Query};
use tokio::task::yield_now;

use super::fenced::{Saved, Writes};
use super::replies::Notice;
use super::session::LeaderSession;

/// The most requests in one batch.
pub(super) const MAX_REQUESTS: u16 = 64;
/// With one more request of the largest size, the write still fits one command.
const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Batch {
    /// The namespaces that have been looked up, or why they cannot be queried.
    pub(super) checked: HashMap<Namespace, Result<(), Failure>>,
    writes: Writes,
    bytes: usize,
    effects: Vec<Effect>,
    /// The routing keys that have been told `removed`.
    removed: HashSet<String>,
}

enum Effect {
    Start(Box<Query>, Sequence),
    Notify(Notice),
}

impl Batch {
    /// Whether a registration may join. After a crash, the requests of a stored batch can come again,
    /// and a removal must not then end the query that was registered after it.
    pub(super) fn can_add(&self, address: &Address) -> bool {
        let names = [address.routing_key(), &address.name];
        self.bytes < MAX_BYTES && !names.iter().any(|name| self.removed.contains(*name))
    }

    pub(super) fn save(&mut self, key: &str, saved: Saved) {
        self.bytes += saved.request.len();
        self.writes.saved.insert(key.into(), saved);
    }

    pub(super) fn mark_conflict(&mut self, key: &str) {
        self.writes.conflicts.insert(key.into());
    }

    pub(super) fn delete(&mut self, key: &str) {
        self.writes.saved.remove(key);
        self.writes.conflicts.remove(key);
        self.writes.deleted.insert(key.into());
    }

    pub(super) fn start(&mut self, query: Query, sequence: Sequence) {
        self.effects.push(Effect::Start(Box::new(query), sequence));
    }

    pub(super) fn cancel_start(&mut self, key: &str) {
        if self.writes.saved.contains_key(key) {
            self.effects
                .retain(|it| !matches!(it, Effect::Start(it, _) if it.routing_key() == key));
        }
    }

    pub(super) fn notify(&mut self, key: &str, body: Vec<u8>, correlation_id: Option<&str>) {
        let correlation_id = correlation_id.map(Into::into);
        let notice = Notice { key: key.into(), body, correlation_id, is_removal: false };
        self.effects.push(Effect::Notify(notice));
    }

    pub(super) fn notify_removed(&mut self, key: &str, body: Vec<u8>) {
        self.removed.insert(key.into());
        let notice = Notice { key: key.into(), body, correlation_id: None, is_removal: true };
        self.effects.push(Effect::Notify(notice));
    }

    /// No deleted query has had a higher sequence number than `floor`.
    pub(super) async fn commit(self, session: &LeaderSession, floor: i64) -> Result<(), Fault> {
        session.registry.write(&self.writes, floor).await?;
        for effect in self.effects {
            match effect {
                Effect::Start(query, sequence) => {
                    session.engine.update(|engine, now| engine.register(*query, sequence, now));
                    // Indexing many large queries must not hold up the renewal of the lease.
                    yield_now().await;
                }
                Effect::Notify(notice) => session.replies.notify(notice).await,
            }
        }
        Ok(())
    }
}
