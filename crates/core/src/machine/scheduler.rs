//! Chooses the next message to publish, among the records that the tracker holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bson::DateTime;

use super::pending::{PendingMessage, PendingRecord, settled_earlier};
use super::protocol::Item;
use crate::resume::PartialRecord;
use crate::{
    Fault, Message, Ordering, Outcome, Record, RecordId, RecordRef, ResumeState, Tag, Tracker,
    Uptime,
};

/// What a message costs beyond its body: ids, headers and bookkeeping.
const MESSAGE_OVERHEAD: usize = 512;

type FixedHasher = BuildHasherDefault<DefaultHasher>;

#[derive(Debug)]
pub(super) struct Scheduler {
    ordering: Ordering,
    pub(super) tracker: Tracker<PendingRecord, ResumeState>,
    /// The first message that has never been sent.
    first_unsent: MessageId,
    /// Messages to send again, which go before any unsent one.
    resend: BTreeSet<MessageId>,
    /// The messages that have matched no queue and not settled since, each with its report.
    held_back: BTreeMap<MessageId, Fault>,
    attempts: BTreeMap<Tag, Attempt>,
    /// Hashed message ids and ordering keys, each held from a message's first attempt until it
    /// settles. A collision only makes a message wait.
    locks: HashMap<u64, MessageId, FixedHasher>,
    pub(super) held: Load,
    pub(super) unsent: Load,
    in_flight_bytes: usize,
    /// The checkpoint's partial record, until it has been read again.
    expected_partial: Option<PartialRecord>,
}

/// A number of messages and their size.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub(super) messages: usize,
    pub(super) bytes: usize,
}

/// What to publish next.
pub(super) enum Next {
    /// Nothing, or something that must wait for an outcome.
    Wait,
    Message {
        message: MessageId,
        bytes: usize,
    },
    /// The oldest record is poison, and nothing is in flight.
    Poison(Box<RecordRef>, Fault),
}

/// A message that has settled.
pub(super) struct Settled {
    pub(super) read_at: Uptime,
    /// Its record, if all of that record's messages have now settled.
    pub(super) record: Option<RecordRef>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MessageId {
    record: RecordId,
    index: usize,
}

/// A message that has been sent and has no outcome yet.
#[derive(Debug)]
struct Attempt {
    id: MessageId,
    bytes: usize,
    sent_at: Uptime,
}

impl Scheduler {
    pub(super) fn new(ordering: Ordering, expected_partial: Option<PartialRecord>) -> Self {
        Self {
            ordering,
            tracker: Tracker::new(),
            first_unsent: MessageId::default(),
            resend: BTreeSet::new(),
            held_back: BTreeMap::new(),
            attempts: BTreeMap::new(),
            locks: HashMap::default(),
            held: Load::default(),
            unsent: Load::default(),
            in_flight_bytes: 0,
            expected_partial,
        }
    }

    /// The bytes that an item adds to `held`.
    pub(super) fn cost(item: &Item) -> usize {
        let Item::Record(Record { messages: Ok(messages), .. }) = item else { return 0 };
        messages.iter().map(|message| message.body.len() + MESSAGE_OVERHEAD).sum()
    }

    /// Takes a record that has messages, or is poison.
    pub(super) fn push_record(&mut self, record: Record, now: Uptime) {
        let (encoded, poison) = match record.messages {
            Ok(messages) => (messages, None),
            Err(fault) => (Vec::new(), Some(fault)),
        };
        let settled = self.expected_partial.as_ref();
        let settled = settled.and_then(|saved| settled_earlier(saved, &record.reference, &encoded));
        self.expected_partial.take_if(|_| settled.is_some());
        let first_unsettled = settled.unwrap_or(0);

        let hasher = FixedHasher::default();
        let key = record.reference.ordering_key.as_ref();
        let key =
            key.filter(|_| self.ordering == Ordering::Stream).map(|key| hasher.hash_one((0, key)));
        let mut largest = 0;
        let mut messages = Vec::with_capacity(encoded.len());
        messages.resize_with(first_unsettled, || None);
        for message in encoded.into_iter().skip(first_unsettled) {
            largest = largest.max(message.body.len());
            self.held.add(&message);
            self.unsent.add(&message);
            // A return carries no tag, so an id is in flight once at most, whatever the ordering.
            let id = hasher.hash_one((1, &message.id));
            let locks = [id, key.unwrap_or(id)];
            messages.push(Some(PendingMessage { message: Arc::new(message), locks }));
        }
        self.tracker.push_record(PendingRecord {
            reference: record.reference,
            first_unsettled,
            messages,
            largest,
            poison,
            read_at: now,
            waiting_since: None,
            is_barrier: record.is_barrier,
            is_routed: false,
        });
    }

    /// How far the first record after the safe position has come, if only a part of it has settled.
    pub(super) fn partial_record(&self) -> Option<PartialRecord> {
        let oldest = self.tracker.oldest().and_then(|(_, record)| record.partial());
        oldest.or_else(|| self.expected_partial.clone())
    }

    /// The source has passed the place where the saved partial record would have been.
    pub(super) fn forget_partial_record(&mut self) {
        self.expected_partial = None;
    }

    pub(super) fn next(&mut self, size_limit: usize) -> Next {
        self.advance_first_unsent();
        let id = self.resend.first().copied().unwrap_or(self.first_unsent);
        let (Some(record), Some((oldest_id, oldest))) =
            (self.tracker.get(id.record), self.tracker.oldest())
        else {
            return Next::Wait;
        };
        let is_poison = record.poison.is_some() || record.largest > size_limit;
        let goes_alone = is_poison || record.is_barrier || oldest.is_barrier;
        if goes_alone && (id.record != oldest_id || !self.attempts.is_empty()) {
            return Next::Wait;
        }
        if is_poison {
            let fault =
                record.poison.clone().unwrap_or_else(|| too_large(record.largest, size_limit));
            return Next::Poison(Box::new(record.reference.clone()), fault);
        }
        let Some(Some(pending)) = record.messages.get(id.index) else { return Next::Wait };
        let is_taken = |lock| self.locks.get(lock).is_some_and(|holder| *holder != id);
        if !record.is_barrier && pending.locks.iter().any(is_taken) {
            return Next::Wait;
        }
        Next::Message { message: id, bytes: pending.message.body.len() }
    }

    /// Records an attempt to publish the message that `next` offered.
    pub(super) fn send(&mut self, id: MessageId, tag: Tag, now: Uptime) -> Option<Arc<Message>> {
        let record = self.tracker.get_mut(id.record)?;
        record.waiting_since.get_or_insert(now);
        let pending = record.messages.get(id.index)?.as_ref()?;
        let (message, locks) = (Arc::clone(&pending.message), pending.locks);
        if !self.resend.remove(&id) {
            self.first_unsent.index += 1;
            self.unsent.remove(&message);
            self.locks.extend(locks.map(|lock| (lock, id)));
        }
        self.in_flight_bytes += message.body.len();
        self.attempts.insert(tag, Attempt { id, bytes: message.body.len(), sent_at: now });
        Some(message)
    }

    /// A message in flight, and its record.
    pub(super) fn sent(&self, tag: Tag) -> Option<(&RecordRef, &Message)> {
        let id = self.attempts.get(&tag)?.id;
        let record = self.tracker.get(id.record)?;
        Some((&record.reference, &record.messages.get(id.index)?.as_ref()?.message))
    }

    /// The outcome that counts for a message that the broker has taken. A barrier has one outcome
    /// for all of its messages, and `None` until the last.
    pub(super) fn combine_copies(&mut self, tag: Tag, outcome: Outcome) -> Option<Outcome> {
        let id = self.attempts.get(&tag)?.id;
        let record = self.tracker.get_mut(id.record)?;
        if !record.is_barrier {
            return Some(outcome);
        }
        record.is_routed |= outcome == Outcome::Confirmed;
        if id.index + 1 == record.messages.len() {
            return Some(if record.is_routed { Outcome::Confirmed } else { Outcome::Unroutable });
        }
        self.end_attempt(tag);
        None
    }

    pub(super) fn settle(&mut self, tag: Tag, now: Uptime) -> Option<Settled> {
        let id = self.end_attempt(tag)?;
        self.copies(id).for_each(|copy| self.drop_message(copy));
        let pending = self.tracker.get_mut(id.record)?;
        if pending.first_unsettled > id.index {
            pending.waiting_since = Some(now);
        }
        let read_at = pending.read_at;
        let record = if pending.has_settled() { self.tracker.settle(id.record) } else { None };
        Some(Settled { read_at, record: record.map(|record| record.reference) })
    }

    /// Queues a message in flight to be sent again, or marks its record as poison.
    pub(super) fn send_again(&mut self, tag: Tag, poison: Option<Fault>) {
        let Some(id) = self.end_attempt(tag) else { return };
        self.resend.insert(id);
        if let (Some(fault), Some(record)) = (poison, self.tracker.get_mut(id.record)) {
            record.poison = Some(fault);
        }
    }

    /// Queues a message that matched no queue to be sent again, with all of its copies.
    pub(super) fn hold_back(&mut self, tag: Tag, why: Fault) {
        let Some(id) = self.end_attempt(tag) else { return };
        self.resend.extend(self.copies(id));
        self.held_back.insert(id, why);
    }

    /// The report of the oldest message that waits for a queue.
    pub(super) fn held_back(&self) -> Option<&Fault> {
        self.held_back.values().next()
    }

    /// Without an outcome, no message on a lost link counts as delivered.
    pub(super) fn link_lost(&mut self) {
        self.resend.extend(std::mem::take(&mut self.attempts).values().map(|attempt| attempt.id));
        self.in_flight_bytes = 0;
    }

    /// Settles the record that `next` called poison.
    pub(super) fn skip_poison(&mut self) {
        let Some((record, pending)) = self.tracker.oldest() else { return };
        for index in 0..pending.messages.len() {
            self.resend.remove(&MessageId { record, index });
            self.drop_message(MessageId { record, index });
        }
        self.tracker.settle(record);
    }

    pub(super) fn in_flight(&self) -> Load {
        Load { messages: self.attempts.len(), bytes: self.in_flight_bytes }
    }

    /// When the oldest message in flight was sent.
    pub(super) fn oldest_sent_at(&self) -> Option<Uptime> {
        self.attempts.first_key_value().map(|(_, attempt)| attempt.sent_at)
    }

    /// When the oldest record was first sent, or last made progress.
    pub(super) fn waiting_since(&self) -> Option<Uptime> {
        self.tracker.oldest()?.1.waiting_since
    }

    /// When the oldest record was read, and the time of the position that follows it.
    pub(super) fn oldest(&self) -> Option<(Uptime, Option<DateTime>)> {
        let time = self.tracker.next_position().and_then(|state| state.progress.time());
        Some((self.tracker.oldest()?.1.read_at, time))
    }

    fn advance_first_unsent(&mut self) {
        let from = self.first_unsent;
        let unsent = self.tracker.records_from(from.record).find_map(|(record, pending)| {
            let index = if record == from.record { from.index } else { 0 };
            let index = index.max(pending.first_unsettled);
            // A record that could not be encoded has no messages, and must still be reached.
            (index < pending.messages.len().max(1)).then_some(MessageId { record, index })
        });
        self.first_unsent =
            unsent.unwrap_or(MessageId { record: self.tracker.next_id(), index: 0 });
    }

    /// The messages that settle together with `id`, which is the last of them.
    fn copies(&self, id: MessageId) -> impl Iterator<Item = MessageId> + use<> {
        let is_barrier = self.tracker.get(id.record).is_some_and(|record| record.is_barrier);
        let first = if is_barrier { 0 } else { id.index };
        (first..=id.index).map(move |index| MessageId { index, ..id })
    }

    fn end_attempt(&mut self, tag: Tag) -> Option<MessageId> {
        let attempt = self.attempts.remove(&tag)?;
        self.in_flight_bytes -= attempt.bytes;
        Some(attempt.id)
    }

    fn drop_message(&mut self, id: MessageId) {
        self.held_back.remove(&id);
        let Some(record) = self.tracker.get_mut(id.record) else { return };
        let Some(pending) = record.take(id.index) else { return };
        self.held.remove(&pending.message);
        if id >= self.first_unsent {
            self.unsent.remove(&pending.message);
        } else {
            for lock in &pending.locks {
                self.locks.remove(lock);
            }
        }
    }
}

impl Load {
    fn add(&mut self, message: &Message) {
        self.messages += 1;
        self.bytes += message.body.len() + MESSAGE_OVERHEAD;
    }

    fn remove(&mut self, message: &Message) {
        self.messages -= 1;
        self.bytes -= message.body.len() + MESSAGE_OVERHEAD;
    }
}

fn too_large(size: usize, limit: usize) -> Fault {
    Fault::poison(format!("its message is {size} bytes, and the limit is {limit}"))
        .with_fix("raise max_message_size, on the broker and in the feed")
}
