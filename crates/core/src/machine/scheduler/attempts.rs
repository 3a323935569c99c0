//! The messages that have been sent and have no outcome yet.

use std::collections::{BTreeMap, HashSet};

use super::pending::{FixedHasher, Load, MessageId, PendingMessage};
use crate::{Tag, Uptime};

#[derive(Debug, Default)]
pub(super) struct Attempts {
    by_tag: BTreeMap<Tag, Attempt>,
    /// A return from the broker carries no tag, so an id is in flight once at most.
    id_hashes: HashSet<u64, FixedHasher>,
    bytes: usize,
}

#[derive(Debug)]
struct Attempt {
    message: MessageId,
    id_hash: u64,
    bytes: usize,
    sent_at: Uptime,
}

impl Attempts {
    pub(super) fn insert(&mut self, tag: Tag, id: MessageId, sent: &PendingMessage, now: Uptime) {
        let (id_hash, bytes) = (sent.id_hash, sent.message.body.len());
        self.by_tag.insert(tag, Attempt { message: id, id_hash, bytes, sent_at: now });
        self.id_hashes.insert(id_hash);
        self.bytes += bytes;
    }

    pub(super) fn remove(&mut self, tag: Tag) -> Option<MessageId> {
        let attempt = self.by_tag.remove(&tag)?;
        self.id_hashes.remove(&attempt.id_hash);
        self.bytes -= attempt.bytes;
        Some(attempt.message)
    }

    pub(super) fn message(&self, tag: Tag) -> Option<MessageId> {
        self.by_tag.get(&tag).map(|attempt| attempt.message)
    }

    pub(super) fn has_id(&self, id_hash: u64) -> bool {
        self.id_hashes.contains(&id_hash)
    }

    /// How many there are, and the bytes of their bodies.
    pub(super) fn load(&self) -> Load {
        Load { messages: self.by_tag.len(), bytes: self.bytes }
    }

    pub(super) fn oldest(&self) -> Option<Tag> {
        self.by_tag.keys().next().copied()
    }

    pub(super) fn oldest_sent_at(&self) -> Option<Uptime> {
        self.by_tag.values().next().map(|attempt| attempt.sent_at)
    }
}
