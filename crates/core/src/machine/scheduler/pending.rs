//! A record that has been read, and whose messages have not all settled.

use std::hash::BuildHasher;
use std::sync::Arc;

use crate::machine::sequence::Place;
use crate::resume::PartialRecord;
use crate::{Fault, HeaderValue, Message, Record, RecordId, RecordRef, Uptime, id};

/// What a message costs beyond its body: ids, bookkeeping and the usual headers.
const MESSAGE_OVERHEAD: usize = 512;

/// A hasher with no random seed, so that a simulation can be repeated.
pub(super) type FixedHasher = foldhash::quality::FixedState;

#[derive(Debug)]
pub(in crate::machine) struct PendingRecord {
    pub(super) reference: RecordRef,
    /// Its hashed ordering key, if it waits for the earlier records of that key.
    pub(super) key: Option<u64>,
    /// The record that waits for this one.
    pub(super) next_of_key: Option<RecordId>,
    /// A message is dropped when it settles.
    pub(super) messages: Vec<Option<PendingMessage>>,
    /// The index of the first message that has not settled.
    pub(super) first_unsettled: usize,
    /// The index of the first message that has never been sent.
    pub(super) first_unsent: usize,
    pub(super) in_flight: usize,
    pub(super) largest: usize,
    pub(super) poison: Option<Fault>,
    pub(super) substitute: Option<Box<Message>>,
    pub(super) read_at: Uptime,
    /// When it was first sent, or when `first_unsettled` last rose.
    pub(super) waiting_since: Option<Uptime>,
    /// Its messages go one at a time with nothing else in flight, and settle together.
    pub(super) is_barrier: bool,
    /// Whether one of the barrier's messages has reached a queue.
    pub(super) is_routed: bool,
    /// Whether a message was given up because it matched no queue.
    pub(super) has_unroutable: bool,
}

#[derive(Debug)]
pub(super) struct PendingMessage {
    pub(super) message: Arc<Message>,
    pub(super) id_hash: u64,
    pub(super) refusals: u8,
    pub(super) place: Place,
}

/// Names a message. Those that were read later compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::machine) struct MessageId {
    pub(in crate::machine) record: RecordId,
    pub(super) index: usize,
}

/// A number of messages and their size.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::machine) struct Load {
    pub(in crate::machine) messages: usize,
    pub(in crate::machine) bytes: usize,
}

impl PendingRecord {
    /// The first `settled` messages were delivered before a restart. Only a log's messages have
    /// `places`.
    pub(super) fn new(
        record: Record,
        places: &[Place],
        key: Option<u64>,
        settled: usize,
        now: Uptime,
    ) -> Self {
        let (encoded, poison) = match record.messages {
            Ok(messages) => (messages, None),
            Err(fault) => (Vec::new(), Some(fault)),
        };
        let sizes = encoded.iter().skip(settled).map(|message| message.body.len());
        let largest = sizes.max().unwrap_or(0);
        let messages = encoded.into_iter().enumerate().map(|(index, message)| {
            (index >= settled).then(|| PendingMessage {
                id_hash: hash(&message.id),
                message: Arc::new(message),
                refusals: 0,
                place: places.get(index).copied().unwrap_or_default(),
            })
        });
        Self {
            reference: record.reference,
            key,
            next_of_key: None,
            messages: messages.collect(),
            first_unsettled: settled,
            first_unsent: settled,
            in_flight: 0,
            largest,
            poison,
            substitute: record.substitute,
            read_at: now,
            waiting_since: None,
            is_barrier: record.is_barrier,
            is_routed: false,
            has_unroutable: false,
        }
    }

    /// A message that has not settled.
    pub(super) fn message(&self, index: usize) -> Option<&PendingMessage> {
        self.messages.get(index)?.as_ref()
    }

    pub(super) fn message_mut(&mut self, index: usize) -> Option<&mut PendingMessage> {
        self.messages.get_mut(index)?.as_mut()
    }

    /// The message that follows `id` in this record.
    pub(super) fn after(&self, id: MessageId) -> Option<MessageId> {
        Some(MessageId { index: id.index + 1, ..id }).filter(|it| it.index < self.messages.len())
    }

    /// Whether each of its messages waits for the outcome of the one before.
    pub(super) fn is_sequential(&self) -> bool {
        self.key.is_some() || self.is_barrier
    }

    pub(super) fn is_poison(&self, size_limit: usize) -> bool {
        self.poison.is_some() || self.largest > size_limit
    }

    /// A record that could not be encoded has no messages, and must still be reached.
    pub(super) fn has_unsent(&self) -> bool {
        self.first_unsent < self.messages.len().max(1)
    }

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
        let next = &self.message(settled)?.message;
        Some(PartialRecord { settled, digest: digest(&self.reference, self.messages.len(), next) })
    }
}

impl Load {
    pub(super) fn cost(message: &Message) -> usize {
        // Headers that come from a document can be far larger than the body.
        let headers = message.headers.iter().map(|(name, value)| match value {
            HeaderValue::Text(text) => name.len() + text.len(),
            _ => name.len() + size_of::<i64>(),
        });
        message.body.len() + MESSAGE_OVERHEAD.max(headers.sum())
    }

    pub(super) fn add(&mut self, message: &Message) {
        self.messages += 1;
        self.bytes += Self::cost(message);
    }

    pub(super) fn remove(&mut self, message: &Message) {
        self.messages -= 1;
        self.bytes -= Self::cost(message);
    }
}

/// For an ordering key or a message id. A collision only makes a message wait.
pub(super) fn hash(text: &str) -> u64 {
    FixedHasher::default().hash_one(text)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_headers_count_against_the_limits_on_memory() {
        let cost = |bytes: usize| {
            let mut message = Message::new("m", "body");
            message.headers.push(("name".into(), HeaderValue::Text("x".repeat(bytes))));
            Load::cost(&message)
        };
        assert_eq!([cost(10), cost(50_000)], [4 + MESSAGE_OVERHEAD, 50_008]);
    }
}
