//! What the scheduler does with the outcome of an attempt.

use super::pending::{PendingRecord, hash};
use super::{MessageId, Scheduler};
use crate::{Fault, Message, Ordering, Outcome, RecordId, RecordRef, Tag, Uptime};

/// A message that has settled.
pub(in crate::machine) struct Settled {
    pub(in crate::machine) read_at: Uptime,
    /// Its record, if all of that record's messages have now settled.
    pub(in crate::machine) record: Option<RecordRef>,
    /// Whether each of that record's settled messages has reached a queue.
    pub(in crate::machine) is_routed: bool,
}

impl Scheduler {
    /// A message in flight, and its record.
    pub(in crate::machine) fn sent(&self, tag: Tag) -> Option<(&RecordRef, &Message)> {
        let id = self.attempts.message(tag)?;
        let record = self.tracker.get(id.record)?;
        Some((&record.reference, &record.message(id.index)?.message))
    }

    /// The outcome that counts for a message that the broker has taken. A barrier has one outcome
    /// for all of its messages, and `None` until the last.
    pub(in crate::machine) fn combine_copies(
        &mut self,
        tag: Tag,
        outcome: Outcome,
    ) -> Option<Outcome> {
        let id = self.attempts.message(tag)?;
        let record = self.tracker.get_mut(id.record)?;
        if !record.is_barrier {
            return Some(outcome);
        }
        record.is_routed |= outcome == Outcome::Confirmed;
        let Some(next_copy) = record.after(id) else {
            return Some(if record.is_routed { Outcome::Confirmed } else { Outcome::Unroutable });
        };
        self.end_attempt(tag);
        self.ready.insert(next_copy);
        None
    }

    pub(in crate::machine) fn settle(
        &mut self,
        tag: Tag,
        outcome: Outcome,
        now: Uptime,
    ) -> Option<Settled> {
        let id = self.end_attempt(tag)?;
        for index in self.first_copy(id).index..=id.index {
            self.drop_message(MessageId { index, ..id });
        }
        let pending = self.tracker.get_mut(id.record)?;
        if pending.first_unsettled > id.index {
            pending.waiting_since = Some(now);
        }
        if pending.is_sequential() {
            self.ready.extend(pending.after(id));
        }
        pending.has_unroutable |= outcome == Outcome::Unroutable;
        let (read_at, is_routed) = (pending.read_at, !pending.has_unroutable);
        let record = if pending.has_settled() { self.remove_record(id.record) } else { None };
        Some(Settled { read_at, record: record.map(|record| record.reference), is_routed })
    }

    /// Queues a message that the broker has refused to be sent again.
    pub(in crate::machine) fn refused(&mut self, tag: Tag, now: Uptime) {
        let Some(id) = self.end_attempt(tag) else { return };
        self.retry(id, now);
    }

    /// Queues a message that matched no queue to be sent again, with all of its copies.
    pub(in crate::machine) fn hold_back(&mut self, tag: Tag, why: Fault, now: Uptime) {
        let Some(id) = self.end_attempt(tag) else { return };
        self.retry(self.first_copy(id), now);
        self.held_back.insert(id, why);
    }

    /// Marks the record of a message in flight as poison.
    pub(in crate::machine) fn rejected(&mut self, tag: Tag, fault: Fault) {
        let Some(id) = self.end_attempt(tag) else { return };
        let Some(record) = self.tracker.get_mut(id.record) else { return };
        record.poison = Some(fault);
        self.ready.insert(id);
        if self.poison_is_barrier {
            self.barriers.insert(id.record);
        }
    }

    /// Without an outcome, no message on a lost link counts as delivered.
    pub(in crate::machine) fn link_lost(&mut self) {
        while let Some(id) = self.attempts.oldest().and_then(|tag| self.end_attempt(tag)) {
            self.ready.insert(id);
        }
    }

    /// Gives a record that `next` called too large its substitute, if it has one.
    pub(in crate::machine) fn substitute(&mut self, id: RecordId) -> bool {
        let Some(record) = self.tracker.get_mut(id) else {
            return false;
        };
        let ([Some(pending)], Some(substitute)) = (&mut *record.messages, record.substitute.take())
        else {
            return false;
        };
        let unsent = (record.first_unsent == 0).then_some(&mut self.unsent);
        for load in unsent.into_iter().chain([&mut self.held]) {
            load.remove(&pending.message);
            load.add(&substitute);
        }
        record.largest = substitute.body.len();
        (pending.id_hash, pending.message) = (hash(&substitute.id), substitute.into());
        if !record.is_barrier && !record.is_poison(self.size_limit) {
            self.barriers.remove(&id);
        }
        true
    }

    /// Settles a record that `next` called poison.
    pub(in crate::machine) fn skip_poison(&mut self, record: RecordId) {
        let Some(pending) = self.tracker.get(record) else { return };
        for index in 0..pending.messages.len().max(1) {
            let id = MessageId { record, index };
            self.ready.remove(&id);
            self.retries.remove(id);
            self.drop_message(id);
        }
        self.remove_record(record);
    }

    /// Makes the refused messages ready whose turn has come. `credit` is how many may be tried at once.
    pub(in crate::machine) fn release_retries(&mut self, credit: usize, now: Uptime) {
        while let Some(id) = self.retries.release(credit, now) {
            self.ready.insert(id);
        }
    }

    /// When time alone can release a refused message.
    pub(in crate::machine) fn retry_deadlines(&self) -> [Option<Uptime>; 2] {
        self.retries.deadlines()
    }

    /// Whether the confirm of this attempt shows that the broker takes what it has refused. The
    /// confirms of other keys show nothing about that.
    pub(in crate::machine) fn ends_refusals(&self, tag: Tag) -> bool {
        !self.has_retries()
            || self.attempts.message(tag).is_some_and(|id| self.retries.contains(id))
    }

    /// Whether a refused message keeps its key waiting.
    pub(in crate::machine) fn has_retries(&self) -> bool {
        !self.retries.is_empty()
    }

    /// Whether the broker has refused the message that holds the checkpoint back.
    pub(in crate::machine) fn is_oldest_refused(&self) -> bool {
        let Some((record, oldest)) = self.tracker.oldest() else { return false };
        self.retries.contains(MessageId { record, index: oldest.first_unsettled })
    }

    /// The report of the oldest message that waits for a queue.
    pub(in crate::machine) fn held_back(&self) -> Option<&Fault> {
        self.held_back.values().next()
    }

    /// Unless the feed is keyed, the message goes before all later ones, at the link's pace.
    fn retry(&mut self, id: MessageId, now: Uptime) {
        let record = self.tracker.get_mut(id.record);
        match record.and_then(|record| record.message_mut(id.index)) {
            Some(pending) if self.ordering == Ordering::Keyed => {
                self.retries.push(id, pending.refusals, now);
                pending.refusals = pending.refusals.saturating_add(1);
            }
            _ => drop(self.ready.insert(id)),
        }
    }

    /// The first of the messages that settle together with `id`, which is the last of them.
    fn first_copy(&self, id: MessageId) -> MessageId {
        let is_barrier = self.tracker.get(id.record).is_some_and(|record| record.is_barrier);
        if is_barrier { MessageId { index: 0, ..id } } else { id }
    }

    fn end_attempt(&mut self, tag: Tag) -> Option<MessageId> {
        let id = self.attempts.remove(tag)?;
        self.retries.remove(id);
        self.tracker.get_mut(id.record)?.in_flight -= 1;
        Some(id)
    }

    fn drop_message(&mut self, id: MessageId) {
        self.held_back.remove(&id);
        let Some(record) = self.tracker.get_mut(id.record) else { return };
        let Some(pending) = record.take(id.index) else { return };
        self.held.remove(&pending.message);
        if id.index >= record.first_unsent {
            self.unsent.remove(&pending.message);
        }
    }

    /// Settles a record, which is the first of its key, and makes the next of that key ready.
    fn remove_record(&mut self, id: RecordId) -> Option<PendingRecord> {
        let record = self.tracker.settle(id)?;
        self.barriers.remove(&id);
        if let Some(next) = record.next_of_key {
            let index = self.tracker.get(next)?.first_unsent;
            self.ready.insert(MessageId { record: next, index });
        } else if let Some(key) = record.key {
            self.last_of_key.remove(&key);
        }
        Some(record)
    }
}
