//! Chooses the next message to publish, among the records that the tracker holds.
//!
//! The records of one ordering key form a queue, in which each names the next. Only the first of a
//! queue has a message in `ready`, and the oldest ready message goes next. So each step costs
//! O(log n), and no key starves.

mod attempts;
mod outcomes;
mod pending;
mod retries;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bson::DateTime;

use self::attempts::Attempts;
use self::pending::{FixedHasher, PendingRecord, hash, settled_earlier};
pub(super) use self::pending::{Load, MessageId};
use self::retries::Retries;
use super::protocol::Item;
use super::sequence::{Numbering, Place};
use crate::resume::PartialRecord;
use crate::{
    Fault, Message, OnPoison, Ordering, Record, RecordId, RecordRef, ResumeState, Settings, Tag,
    Tracker, Uptime,
};

/// What one of the tracker's slots costs, with the position that it may hold.
const SLOT_BYTES: usize = 576;

#[derive(Debug)]
pub(super) struct Scheduler {
    ordering: Ordering,
    /// Whether nothing passes a record that is known to be poison.
    poison_is_barrier: bool,
    /// A record with a larger message is poison.
    size_limit: usize,
    pub(super) tracker: Tracker<PendingRecord, ResumeState>,
    /// The last unsettled record of each hashed key.
    last_of_key: HashMap<u64, RecordId, FixedHasher>,
    /// The messages that wait for no other message of their key.
    ready: BTreeSet<MessageId>,
    barriers: BTreeSet<RecordId>,
    attempts: Attempts,
    retries: Retries,
    /// The messages that have matched no queue and not settled since, each with its report.
    held_back: BTreeMap<MessageId, Fault>,
    /// No earlier record has a message that was never sent.
    first_unsent: RecordId,
    newest_sent: RecordId,
    pub(super) held: Load,
    pub(super) unsent: Load,
    /// What the records since the last one with a free key cost, with their slots.
    bytes_since_free_key: usize,
    /// The checkpoint's partial record, until it has been read again.
    expected_partial: Option<PartialRecord>,
    /// `None` unless the receiver is an append-only log.
    numbering: Option<Numbering>,
}

/// What to publish next.
pub(super) enum Next {
    /// Nothing, or something that must wait for an outcome.
    Wait,
    /// What could go next waits for an earlier message of its own key.
    WaitForKey,
    Message {
        message: MessageId,
        bytes: usize,
    },
    /// A poison record is due, and none of its messages is in flight.
    Poison(Box<Poison>),
}

/// A record that can never be published.
#[derive(Debug)]
pub(super) struct Poison {
    pub(super) id: RecordId,
    pub(super) reference: RecordRef,
    pub(super) fault: Fault,
    /// Whether its size is the only cause.
    pub(super) is_too_large: bool,
}

impl Scheduler {
    pub(super) fn new(
        settings: &Settings,
        expected_partial: Option<PartialRecord>,
        numbering: Option<Numbering>,
    ) -> Self {
        Self {
            ordering: settings.ordering,
            poison_is_barrier: settings.ordering != Ordering::Keyed
                || settings.on_poison == OnPoison::Halt,
            size_limit: usize::MAX,
            tracker: Tracker::new(),
            last_of_key: HashMap::default(),
            ready: BTreeSet::new(),
            barriers: BTreeSet::new(),
            attempts: Attempts::default(),
            retries: Retries::default(),
            held_back: BTreeMap::new(),
            first_unsent: RecordId::default(),
            newest_sent: RecordId::default(),
            held: Load::default(),
            unsent: Load::default(),
            bytes_since_free_key: 0,
            expected_partial,
            numbering,
        }
    }

    /// The bytes that an item adds to `held`.
    pub(super) fn cost(item: &Item) -> usize {
        let Item::Record(Record { messages: Ok(messages), .. }) = item else { return 0 };
        messages.iter().map(Load::cost).sum()
    }

    /// The bytes that count against the limits on memory. Under keyed ordering, many settled
    /// records can lie behind one that waits, so their slots count too.
    pub(super) fn bytes(&self) -> usize {
        let slots = if self.ordering == Ordering::Keyed { self.tracker.len() } else { 0 };
        self.held.bytes + slots * SLOT_BYTES
    }

    /// Takes a record that has messages, or is poison.
    pub(super) fn push_record(&mut self, mut record: Record, now: Uptime) {
        let places = self.numbering.as_mut().map(|numbering| numbering.number(&mut record));
        let messages = record.messages.as_deref().unwrap_or_default();
        let saved = self.expected_partial.as_ref();
        let settled = saved.and_then(|saved| settled_earlier(saved, &record.reference, messages));
        self.expected_partial.take_if(|_| settled.is_some());
        let settled = settled.unwrap_or(0);

        let before = self.held.bytes;
        for message in messages.iter().skip(settled) {
            self.held.add(message);
            self.unsent.add(message);
        }
        let is_ordered = self.ordering != Ordering::Pipelined && !record.is_barrier;
        let key = record.reference.ordering_key.as_deref().filter(|_| is_ordered).map(hash);
        let pending = PendingRecord::new(record, &places.unwrap_or_default(), key, settled, now);
        let blocks_all_keys = self.blocks_all_keys(&pending);
        let id = self.tracker.push_record(pending);
        if blocks_all_keys {
            self.barriers.insert(id);
        }
        let previous = key.and_then(|key| self.last_of_key.insert(key, id));
        if let Some(previous) = previous.and_then(|previous| self.tracker.get_mut(previous)) {
            previous.next_of_key = Some(id);
            self.bytes_since_free_key += self.held.bytes - before + 2 * SLOT_BYTES;
        } else {
            self.ready.insert(MessageId { record: id, index: settled });
            self.bytes_since_free_key = 0;
        }
    }

    /// Takes a position that follows all records so far.
    pub(super) fn push_position(&mut self, mut state: ResumeState) {
        state.extensions.stamp = self.numbering.map(|it| it.last).filter(|stamp| stamp.count > 0);
        self.tracker.push_position(state);
    }

    /// How far the first record after the safe position has come, if only a part of it has settled.
    pub(super) fn partial_record(&self, deletes: bool) -> Option<PartialRecord> {
        // A feed that resumed after an unroutable message would delete that message's document.
        let oldest = self.tracker.oldest().filter(|(_, it)| !(deletes && it.has_unroutable));
        let oldest = oldest.and_then(|(_, record)| record.partial());
        oldest.or_else(|| self.expected_partial.clone())
    }

    pub(super) fn forget_partial_record(&mut self) {
        self.expected_partial = None;
    }

    /// The limit changes only with a link, so looking at every record then is affordable.
    pub(super) fn set_size_limit(&mut self, limit: usize) {
        if std::mem::replace(&mut self.size_limit, limit) != limit {
            let records = self.tracker.records_from(RecordId::default());
            self.barriers = records
                .filter(|(_, record)| self.blocks_all_keys(record))
                .map(|(id, _)| id)
                .collect();
        }
    }

    pub(super) fn next(&mut self) -> Next {
        let Some(id) = self.ready.first().copied() else {
            return if self.unsent.messages > 0 { Next::WaitForKey } else { Next::Wait };
        };
        if let Some(barrier) = self.barriers.first().filter(|barrier| **barrier <= id.record) {
            let is_oldest = self.oldest_id() == Some(*barrier);
            if *barrier < id.record || !is_oldest || self.attempts.load().messages > 0 {
                return Next::Wait;
            }
        }
        if self.ordering == Ordering::Stream && id.record > self.advance_first_unsent() {
            return Next::WaitForKey;
        }
        let Some(record) = self.tracker.get(id.record) else { return Next::Wait };
        if record.is_poison(self.size_limit) {
            if record.in_flight > 0 {
                return Next::Wait;
            }
            let (fault, is_too_large) = (record.poison.clone(), record.poison.is_none());
            let fault = fault.unwrap_or_else(|| self.too_large(record.largest));
            let reference = record.reference.clone();
            return Next::Poison(Box::new(Poison {
                id: id.record,
                reference,
                fault,
                is_too_large,
            }));
        }
        match record.message(id.index) {
            Some(pending) if !self.attempts.has_id(pending.id_hash) => {
                Next::Message { message: id, bytes: pending.message.body.len() }
            }
            _ => Next::Wait,
        }
    }

    /// Records an attempt to publish the message that `next` offered.
    pub(super) fn send(&mut self, id: MessageId, tag: Tag, now: Uptime) -> Option<Arc<Message>> {
        self.ready.remove(&id);
        let record = self.tracker.get_mut(id.record)?;
        let pending = record.message(id.index)?;
        let message = Arc::clone(&pending.message);
        self.attempts.insert(tag, id, pending, now);
        record.waiting_since.get_or_insert(now);
        record.in_flight += 1;
        if id.index == record.first_unsent {
            record.first_unsent += 1;
            self.unsent.remove(&message);
            self.newest_sent = self.newest_sent.max(id.record);
            if !record.is_sequential() {
                self.ready.extend(record.after(id));
            }
        }
        Some(message)
    }

    pub(super) fn is_for_log(&self) -> bool {
        self.numbering.is_some()
    }

    /// Where a message in flight goes, if the receiver is an append-only log.
    pub(super) fn place(&self, tag: Tag) -> Option<Place> {
        let id = self.numbering.as_ref().and_then(|_| self.attempts.message(tag))?;
        Some(self.tracker.get(id.record)?.message(id.index)?.place)
    }

    /// The place of a record's last message that has not settled.
    pub(super) fn last_place(&self, record: RecordId) -> Option<Place> {
        Some(self.tracker.get(record)?.messages.iter().flatten().last()?.place)
    }

    /// Whether a later record has been sent, which a checkpoint can cover only after this one.
    pub(super) fn is_overtaken(&self, record: RecordId) -> bool {
        self.ordering == Ordering::Keyed && record < self.newest_sent
    }

    /// The oldest unsettled record, which holds the checkpoint back.
    pub(super) fn oldest_id(&self) -> Option<RecordId> {
        self.tracker.oldest().map(|(id, _)| id)
    }

    pub(super) fn in_flight(&self) -> Load {
        self.attempts.load()
    }

    /// Whether a message waits for no other message of its key.
    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// What the newest records cost that all still wait for their keys.
    pub(super) fn bytes_since_free_key(&self) -> usize {
        self.bytes_since_free_key.min(self.unsent.bytes + self.unsent.messages * 2 * SLOT_BYTES)
    }

    /// When the oldest message in flight was sent.
    pub(super) fn oldest_sent_at(&self) -> Option<Uptime> {
        self.attempts.oldest_sent_at()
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

    fn blocks_all_keys(&self, record: &PendingRecord) -> bool {
        record.is_barrier || self.poison_is_barrier && record.is_poison(self.size_limit)
    }

    fn advance_first_unsent(&mut self) -> RecordId {
        let unsent = self.tracker.records_from(self.first_unsent).find(|(_, it)| it.has_unsent());
        self.first_unsent = unsent.map_or(self.tracker.next_id(), |(id, _)| id);
        self.first_unsent
    }

    fn too_large(&self, size: usize) -> Fault {
        let fix = match self.numbering {
            Some(_) => "raise stream.frame_max on the broker, and any max_message_size in the feed",
            None => "raise max_message_size, on the broker and in the feed",
        };
        Fault::poison(format!("its message is {size} bytes, and the limit is {}", self.size_limit))
            .with_fix(fix)
    }
}
