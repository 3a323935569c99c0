//! Everything that has been read and is not yet settled, in source order.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bson::DateTime;

use super::Uptime;
use crate::{Fault, Message, Ordering, Outcome, Record, RecordRef, ResumeState, Tag};

/// What a message costs beyond its body: ids, headers and bookkeeping.
const MESSAGE_OVERHEAD: usize = 512;

type FixedHasher = BuildHasherDefault<DefaultHasher>;

#[derive(Debug)]
pub(super) struct Window {
    ordering: Ordering,
    slots: VecDeque<Slot>,
    /// The number of `slots[0]`.
    front: u64,
    /// The first message that has never been sent.
    fresh: Place,
    /// Messages to send again, which go before any fresh one.
    again: BTreeSet<Place>,
    /// Those that have matched no queue and not settled since, each with its report.
    held_back: BTreeMap<Place, Fault>,
    flights: BTreeMap<Tag, Flight>,
    /// Hashed message ids and ordering keys, each held from a message's first attempt until it
    /// settles. A collision only makes a message wait.
    locks: HashMap<u64, Place, FixedHasher>,
    held: Load,
    unsent: Load,
    flying_bytes: usize,
}

/// A number of messages and their size.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub(super) messages: usize,
    pub(super) bytes: usize,
}

/// What stands next in line.
pub(super) enum Next {
    /// Nothing, or something that must wait for an outcome.
    Wait,
    Message {
        place: Place,
        bytes: usize,
    },
    /// The oldest record is poison, and nothing is in flight.
    Poison(Box<RecordRef>, Fault),
}

/// A message that has settled.
pub(super) struct Settled {
    pub(super) read_at: Uptime,
    /// Its record, if that has now settled whole.
    pub(super) record: Option<RecordRef>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    slot: u64,
    part: usize,
}

#[derive(Debug)]
enum Slot {
    Record(Pending),
    /// The checkpoint, once all before it has settled.
    Mark(ResumeState),
    Settled,
}

#[derive(Debug)]
struct Pending {
    reference: RecordRef,
    /// A message is dropped when it settles.
    parts: Vec<Option<Part>>,
    open: usize,
    largest: usize,
    poison: Option<Fault>,
    read_at: Uptime,
    first_sent: Option<Uptime>,
    /// Its messages go one at a time with nothing else in flight, and settle together.
    is_announcement: bool,
    /// Whether a copy of the announcement has reached a queue.
    is_routed: bool,
}

#[derive(Debug)]
struct Part {
    message: Arc<Message>,
    locks: [u64; 2],
}

#[derive(Debug)]
struct Flight {
    place: Place,
    bytes: usize,
    sent_at: Uptime,
}

impl Window {
    pub(super) fn new(ordering: Ordering) -> Self {
        Self {
            ordering,
            slots: VecDeque::new(),
            front: 0,
            fresh: Place::default(),
            again: BTreeSet::new(),
            held_back: BTreeMap::new(),
            flights: BTreeMap::new(),
            locks: HashMap::default(),
            held: Load::default(),
            unsent: Load::default(),
            flying_bytes: 0,
        }
    }

    pub(super) fn push_record(&mut self, record: Record, now: Uptime) {
        let (messages, poison) = match record.messages {
            Ok(messages) if messages.is_empty() => return,
            Ok(messages) => (messages, None),
            Err(fault) => (Vec::new(), Some(fault)),
        };
        let hasher = FixedHasher::default();
        let stream = (self.ordering == Ordering::Stream)
            .then(|| hasher.hash_one((0, &record.reference.ordering_key)));
        let mut largest = 0;
        let mut parts = Vec::with_capacity(messages.len());
        for message in messages {
            largest = largest.max(message.body.len());
            self.held.add(&message);
            self.unsent.add(&message);
            // A return carries no tag, so an id is in flight once at most, whatever the ordering.
            let id = hasher.hash_one((1, &message.id));
            parts
                .push(Some(Part { message: Arc::new(message), locks: [id, stream.unwrap_or(id)] }));
        }
        self.slots.push_back(Slot::Record(Pending {
            reference: record.reference,
            open: parts.len(),
            parts,
            largest,
            poison,
            read_at: now,
            first_sent: None,
            is_announcement: record.is_announcement,
            is_routed: false,
        }));
    }

    pub(super) fn push_mark(&mut self, state: ResumeState) {
        // Idle positions keep coming while the broker is away; only the newest matters.
        match self.slots.back_mut() {
            Some(Slot::Mark(last)) => *last = state,
            _ => self.slots.push_back(Slot::Mark(state)),
        }
    }

    /// Drops what has settled at the front, and gives the newest checkpoint that this uncovers.
    pub(super) fn take_checkpoint(&mut self) -> Option<ResumeState> {
        // Confirms arrive out of order. Saving past a gap would lose that record in a crash.
        let mut checkpoint = None;
        while let Some(slot) = self.slots.pop_front_if(|slot| !matches!(slot, Slot::Record(_))) {
            self.front += 1;
            if let Slot::Mark(state) = slot {
                checkpoint = Some(state);
            }
        }
        checkpoint
    }

    pub(super) fn next(&mut self, size_limit: usize) -> Next {
        self.skip_to_fresh_message();
        let place = self.again.first().copied().unwrap_or(self.fresh);
        let Some(record) = self.record(place.slot) else { return Next::Wait };
        let is_poison = record.poison.is_some() || record.largest > size_limit;
        let goes_alone = is_poison
            || record.is_announcement
            || self.record(self.front).is_some_and(|oldest| oldest.is_announcement);
        if goes_alone && (place.slot != self.front || !self.flights.is_empty()) {
            return Next::Wait;
        }
        if is_poison {
            let fault =
                record.poison.clone().unwrap_or_else(|| too_large(record.largest, size_limit));
            return Next::Poison(Box::new(record.reference.clone()), fault);
        }
        let Some(Some(part)) = record.parts.get(place.part) else { return Next::Wait };
        let is_taken = |lock| self.locks.get(lock).is_some_and(|holder| *holder != place);
        if !record.is_announcement && part.locks.iter().any(is_taken) {
            return Next::Wait;
        }
        Next::Message { place, bytes: part.message.body.len() }
    }

    /// Notes that the message which `next` offered is on its way.
    pub(super) fn send(&mut self, place: Place, tag: Tag, now: Uptime) -> Option<Arc<Message>> {
        let record = self.record_mut(place.slot)?;
        record.first_sent.get_or_insert(now);
        let part = record.parts.get(place.part)?.as_ref()?;
        let (message, locks) = (Arc::clone(&part.message), part.locks);
        if !self.again.remove(&place) {
            self.fresh.part += 1;
            self.unsent.remove(&message);
            self.locks.extend(locks.map(|lock| (lock, place)));
        }
        self.flying_bytes += message.body.len();
        self.flights.insert(tag, Flight { place, bytes: message.body.len(), sent_at: now });
        Some(message)
    }

    /// A message in flight, and its record.
    pub(super) fn in_flight(&self, tag: Tag) -> Option<(&RecordRef, &Message)> {
        let place = self.flights.get(&tag)?.place;
        let record = self.record(place.slot)?;
        Some((&record.reference, &record.parts.get(place.part)?.as_ref()?.message))
    }

    /// The outcome that counts for a message that the broker has taken. An announcement has one
    /// outcome for all of its copies, and `None` until the last.
    pub(super) fn combine_copies(&mut self, tag: Tag, outcome: Outcome) -> Option<Outcome> {
        let place = self.flights.get(&tag)?.place;
        let record = self.record_mut(place.slot)?;
        if !record.is_announcement {
            return Some(outcome);
        }
        record.is_routed |= outcome == Outcome::Confirmed;
        if place.part + 1 == record.parts.len() {
            return Some(if record.is_routed { Outcome::Confirmed } else { Outcome::Unroutable });
        }
        self.land(tag);
        None
    }

    pub(super) fn settle(&mut self, tag: Tag) -> Option<Settled> {
        let place = self.land(tag)?;
        self.copies(place).for_each(|copy| self.drop_part(copy));
        let record = self.record(place.slot)?;
        let read_at = record.read_at;
        let whole = record.open == 0;
        Some(Settled { read_at, record: whole.then(|| self.close(place.slot)).flatten() })
    }

    /// Puts a message in flight back in line, as poison if a fault is given.
    pub(super) fn send_again(&mut self, tag: Tag, poison: Option<Fault>) {
        let Some(place) = self.land(tag) else { return };
        self.again.insert(place);
        if let (Some(fault), Some(record)) = (poison, self.record_mut(place.slot)) {
            record.poison = Some(fault);
        }
    }

    /// Puts a message that matched no queue back in line: of an announcement, every copy.
    pub(super) fn hold_back(&mut self, tag: Tag, why: Fault) {
        let Some(place) = self.land(tag) else { return };
        self.again.extend(self.copies(place));
        self.held_back.insert(place, why);
    }

    /// The report of the oldest message that waits for a queue.
    pub(super) fn held_back(&self) -> Option<&Fault> {
        self.held_back.values().next()
    }

    /// Without an outcome, no message on a lost link counts as delivered.
    pub(super) fn link_lost(&mut self) {
        self.again.extend(std::mem::take(&mut self.flights).values().map(|flight| flight.place));
        self.flying_bytes = 0;
    }

    /// Settles the record that `next` called poison.
    pub(super) fn pass_over_poison(&mut self) {
        let slot = self.front;
        for part in 0..self.record(slot).map_or(0, |record| record.parts.len()) {
            self.again.remove(&Place { slot, part });
            self.drop_part(Place { slot, part });
        }
        self.close(slot);
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn held(&self) -> Load {
        self.held
    }

    pub(super) fn unsent(&self) -> Load {
        self.unsent
    }

    pub(super) fn flying(&self) -> Load {
        Load { messages: self.flights.len(), bytes: self.flying_bytes }
    }

    /// When the oldest message in flight was sent.
    pub(super) fn flying_since(&self) -> Option<Uptime> {
        self.flights.first_key_value().map(|(_, flight)| flight.sent_at)
    }

    /// When the oldest record was first sent.
    pub(super) fn trying_since(&self) -> Option<Uptime> {
        self.record(self.front)?.first_sent
    }

    /// When the oldest record was read, and the time of the position that follows it.
    pub(super) fn oldest(&self) -> Option<(Uptime, Option<DateTime>)> {
        let mark = self.slots.iter().find_map(|slot| match slot {
            Slot::Mark(state) => Some(state),
            _ => None,
        });
        Some((self.record(self.front)?.read_at, mark.and_then(|state| state.progress.time())))
    }

    fn skip_to_fresh_message(&mut self) {
        self.fresh = self.fresh.max(Place { slot: self.front, part: 0 });
        while let Some(slot) = self.slots.get((self.fresh.slot - self.front) as usize) {
            // A record that could not be encoded has no parts, and must still be reached.
            if matches!(slot, Slot::Record(record) if self.fresh.part < record.parts.len().max(1)) {
                break;
            }
            self.fresh = Place { slot: self.fresh.slot + 1, part: 0 };
        }
    }

    /// The messages that settle together with the one at `place`, which is the last of them.
    fn copies(&self, place: Place) -> impl Iterator<Item = Place> + use<> {
        let is_announcement = self.record(place.slot).is_some_and(|record| record.is_announcement);
        let first = if is_announcement { 0 } else { place.part };
        (first..=place.part).map(move |part| Place { part, ..place })
    }

    fn land(&mut self, tag: Tag) -> Option<Place> {
        let flight = self.flights.remove(&tag)?;
        self.flying_bytes -= flight.bytes;
        Some(flight.place)
    }

    fn drop_part(&mut self, place: Place) {
        self.held_back.remove(&place);
        let Some(record) = self.record_mut(place.slot) else { return };
        let Some(part) = record.parts.get_mut(place.part).and_then(Option::take) else { return };
        record.open -= 1;
        self.held.remove(&part.message);
        if place >= self.fresh {
            self.unsent.remove(&part.message);
        } else {
            for lock in &part.locks {
                self.locks.remove(lock);
            }
        }
    }

    fn close(&mut self, slot: u64) -> Option<RecordRef> {
        match std::mem::replace(
            self.slots.get_mut(slot.checked_sub(self.front)? as usize)?,
            Slot::Settled,
        ) {
            Slot::Record(record) => Some(record.reference),
            _ => None,
        }
    }

    fn record(&self, slot: u64) -> Option<&Pending> {
        match self.slots.get(slot.checked_sub(self.front)? as usize)? {
            Slot::Record(record) => Some(record),
            _ => None,
        }
    }

    fn record_mut(&mut self, slot: u64) -> Option<&mut Pending> {
        match self.slots.get_mut(slot.checked_sub(self.front)? as usize)? {
            Slot::Record(record) => Some(record),
            _ => None,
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
