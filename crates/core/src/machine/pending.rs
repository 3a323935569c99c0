//! A record that has been read, and whose messages have not all settled.

use std::sync::Arc;

use crate::resume::PartialRecord;
use crate::{Fault, Message, RecordRef, Uptime, id};

#[derive(Debug)]
pub(super) struct PendingRecord {
    pub(super) reference: RecordRef,
    /// A message is dropped when it settles.
    pub(super) messages: Vec<Option<PendingMessage>>,
    /// The index of the first message that has not settled.
    pub(super) first_unsettled: usize,
    pub(super) largest: usize,
    pub(super) poison: Option<Fault>,
    pub(super) read_at: Uptime,
    /// When it was first sent, or when `first_unsettled` last rose.
    pub(super) waiting_since: Option<Uptime>,
    /// Its messages go one at a time with nothing else in flight, and settle together.
    pub(super) is_barrier: bool,
    /// Whether one of the barrier's messages has reached a queue.
    pub(super) is_routed: bool,
}

#[derive(Debug)]
pub(super) struct PendingMessage {
    pub(super) message: Arc<Message>,
    pub(super) locks: [u64; 2],
}

impl PendingRecord {
    /// Takes out a message that has settled.
    pub(super) fn take(&mut self, index: usize) -> Option<PendingMessage> {
        let message = self.messages.get_mut(index)?.take();
        while self.messages.get(self.first_unsettled).is_some_and(Option::is_none) {
            self.first_unsettled += 1;
        }
        message
    }

    pub(super) fn has_settled(&self) -> bool {
        self.first_unsettled == self.messages.len()
    }

    /// What to save of it, if its first messages have settled.
    pub(super) fn partial(&self) -> Option<PartialRecord> {
        let settled = Some(self.first_unsettled).filter(|settled| *settled > 0)?;
        let next = &self.messages.get(settled)?.as_ref()?.message;
        Some(PartialRecord { settled, digest: digest(&self.reference, self.messages.len(), next) })
    }
}

/// How many of a record's first messages have settled already, if `partial` is about this record.
pub(super) fn settled_earlier(
    partial: &PartialRecord,
    reference: &RecordRef,
    messages: &[Message],
) -> Option<usize> {
    let next = messages.get(partial.settled)?;
    (digest(reference, messages.len(), next) == partial.digest).then_some(partial.settled)
}

/// Commit ids need not be unique, and another encoder can make other messages of the same document.
fn digest(reference: &RecordRef, count: usize, next: &Message) -> String {
    let RecordRef { id, document_id, .. } = reference;
    id::digest(format!("{id}\0{document_id}\0{count}\0{}", next.id).as_bytes())
}
