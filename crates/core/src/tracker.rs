//! Finds the position that is safe to save while records settle in any order.

use std::collections::VecDeque;

/// The most slots that an empty tracker keeps allocated.
const IDLE_SLOTS: usize = 4096;

/// Records of type `R` and positions of type `P`, in the order of their source.
///
/// A position is safe once every record before it has settled. Saving a later one would lose the
/// unsettled record in a crash.
///
/// ```
/// use dispatcher_core::Tracker;
///
/// let mut tracker = Tracker::new();
/// let first = tracker.push_record("a");
/// tracker.push_position(1);
/// let second = tracker.push_record("b");
/// tracker.push_position(2);
///
/// tracker.settle(second);
/// assert_eq!(tracker.take_safe_position(), None);
/// tracker.settle(first);
/// assert_eq!(tracker.take_safe_position(), Some(2));
/// ```
///
/// It holds a slot for everything behind the oldest unsettled record. To bound its memory, stop
/// reading while [`len`](Self::len) is too large.
#[derive(Clone, Debug)]
pub struct Tracker<R, P> {
    slots: VecDeque<Slot<R, P>>,
    /// The number of `slots[0]`.
    front: u64,
}

/// Names a record in its [`Tracker`]. It is never reused, and later records compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId(u64);

#[derive(Clone, Debug)]
enum Slot<R, P> {
    Record(R),
    Position(P),
    Settled,
}

impl<R, P> Tracker<R, P> {
    /// An empty tracker.
    pub fn new() -> Self {
        Self { slots: VecDeque::new(), front: 0 }
    }

    /// Adds a record that has been read.
    pub fn push_record(&mut self, record: R) -> RecordId {
        let id = self.next_id();
        self.slots.push_back(Slot::Record(record));
        id
    }

    /// Adds a position that follows all records so far. Of two in a row only the later is kept, so
    /// an idle source takes no memory.
    pub fn push_position(&mut self, position: P) {
        match self.slots.back_mut() {
            Some(Slot::Position(last)) => *last = position,
            _ => self.slots.push_back(Slot::Position(position)),
        }
    }

    /// Marks a record as done and returns it. A second call changes nothing.
    pub fn settle(&mut self, id: RecordId) -> Option<R> {
        self.get(id)?;
        match std::mem::replace(self.slots.get_mut(self.index(id)?)?, Slot::Settled) {
            Slot::Record(record) => Some(record),
            _ => None,
        }
    }

    /// The newest position that has become safe since the last call. It frees the slots before it.
    pub fn take_safe_position(&mut self) -> Option<P> {
        let mut safe = None;
        while let Some(slot) = self.slots.pop_front_if(|slot| !matches!(slot, Slot::Record(_))) {
            self.front += 1;
            if let Slot::Position(position) = slot {
                safe = Some(position);
            }
        }
        // Gives back the memory of a long wait for one record.
        if self.slots.is_empty() {
            self.slots.shrink_to(IDLE_SLOTS);
        }
        safe
    }

    /// An unsettled record.
    pub fn get(&self, id: RecordId) -> Option<&R> {
        match self.slots.get(self.index(id)?)? {
            Slot::Record(record) => Some(record),
            _ => None,
        }
    }

    /// An unsettled record, to change.
    pub fn get_mut(&mut self, id: RecordId) -> Option<&mut R> {
        match self.slots.get_mut(self.index(id)?)? {
            Slot::Record(record) => Some(record),
            _ => None,
        }
    }

    /// The oldest unsettled record, which holds the safe position back.
    pub fn oldest(&self) -> Option<(RecordId, &R)> {
        self.records_from(RecordId(self.front)).next()
    }

    /// How many slots it holds, for records and positions together.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether every record has settled and every position has been taken.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The unsettled records, from `first` on.
    pub(crate) fn records_from(&self, first: RecordId) -> impl Iterator<Item = (RecordId, &R)> {
        let start = self.index(first).unwrap_or(0).min(self.slots.len());
        let ids = (self.front + start as u64..).map(RecordId);
        ids.zip(self.slots.range(start..)).filter_map(|(id, slot)| match slot {
            Slot::Record(record) => Some((id, record)),
            _ => None,
        })
    }

    /// The oldest position that has not been taken.
    pub(crate) fn next_position(&self) -> Option<&P> {
        self.slots.iter().find_map(|slot| match slot {
            Slot::Position(position) => Some(position),
            _ => None,
        })
    }

    /// No later record has a lower id than this.
    pub(crate) fn next_id(&self) -> RecordId {
        RecordId(self.front + self.slots.len() as u64)
    }

    fn index(&self, id: RecordId) -> Option<usize> {
        usize::try_from(id.0.checked_sub(self.front)?).ok()
    }
}

impl<R, P> Default for Tracker<R, P> {
    fn default() -> Self {
        Self::new()
    }
}
