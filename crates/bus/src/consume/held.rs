//! Which ordering keys wait behind a failed message. It does no I/O.
//!
//! The held queue has a marker for each failed message, and a copy of each later message of its
//! key. This is an index of that queue, built anew by reading it for each connection. The queue's
//! order is never relied on, only the sequence numbers.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    num::NonZeroUsize,
    time::SystemTime,
};

use lru::LruCache;
use uuid::Uuid;

use crate::properties::since_epoch;

const REMEMBERED_SEQUENCES: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// A message's place among the held messages of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    /// A hash, since the key is a value of the payload.
    pub(crate) key: Uuid,
    pub(crate) sequence: u64,
}

/// What to do with a delivery from the held queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Run,
    /// It is not in the index, and is treated like a message from the route's queue.
    RunAsNew,
    /// It goes to the back of the held queue.
    Keep,
    Discard,
}

/// What a message with a position is, when it comes from the route's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Redrive {
    /// It goes back to that position.
    Expected,
    Duplicate,
    /// It is treated like a message with no position.
    Unknown,
}

pub(super) struct HeldKeys {
    keys: HashMap<Uuid, BTreeMap<u64, Entry>>,
    /// The keys for which reading the held queue would achieve something.
    ready: HashSet<Uuid>,
    /// The latest sequence numbers that were handled, by which a second copy is recognised.
    finished: LruCache<u64, ()>,
    last_sequence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Entry {
    /// Only its marker is in the held queue.
    Failed(SystemTime),
    /// Its marker is still to be discarded, and the message is gone.
    Purged,
    /// The message has been redriven. Its marker stays until the held queue has confirmed it.
    Returning,
    /// The message is back. Its marker is discarded first, so that no crash leaves that alone.
    Redriven,
    Waiting,
    Running,
}

impl Default for HeldKeys {
    fn default() -> Self {
        let (keys, ready, last_sequence) = Default::default();
        Self { keys, ready, finished: LruCache::sparse(REMEMBERED_SEQUENCES), last_sequence }
    }
}

impl HeldKeys {
    pub(super) fn hash(key: &str) -> Uuid {
        Uuid::new_v5(&Uuid::NAMESPACE_OID, key.as_bytes())
    }

    /// How many keys are held, and with how many messages.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.keys.len(), self.keys.values().map(BTreeMap::len).sum())
    }

    pub(super) fn is_held(&self, key: &str) -> bool {
        !self.keys.is_empty() && self.keys.contains_key(&Self::hash(key))
    }

    /// Whether the held queue has something that can run or be discarded. With no key held, all
    /// that it has is left over.
    pub(super) fn has_work(&self) -> bool {
        !self.ready.is_empty() || self.keys.is_empty()
    }

    /// Whether a message or a marker is due from the held queue, and none is running.
    pub(super) fn is_expecting(&self) -> bool {
        let is_running =
            |entries: &BTreeMap<_, _>| entries.values().next() == Some(&Entry::Running);
        !self.ready.is_empty() && !self.keys.values().any(is_running)
    }

    /// Whether a purged message's marker is still in the held queue.
    pub(super) fn is_purging(&self) -> bool {
        self.keys.values().flat_map(BTreeMap::values).any(|entry| *entry == Entry::Purged)
    }

    /// Notes what the held queue has at the start: a marker with its time, or else a message.
    pub(super) fn load(&mut self, position: Position, failed_at: Option<SystemTime>) -> Step {
        self.last_sequence = self.last_sequence.max(position.sequence);
        let entry = match (self.get(position), failed_at) {
            (None, Some(time)) => Entry::Failed(time),
            (None, None) => Entry::Waiting,
            (Some(Entry::Failed(_)), None) | (Some(Entry::Waiting), Some(_)) => Entry::Redriven,
            // A connection ended between a copy and the ack of its original.
            _ => return Step::Discard,
        };
        self.set(position, Some(entry));
        Step::Keep
    }

    /// A place behind all of the key's others. It starts from the clock, so that the position on
    /// an old copy in the failure queue is not used again.
    pub(super) fn next_position(&mut self, key: &str, now: SystemTime) -> Position {
        let micros = u64::try_from(since_epoch(now).as_micros()).unwrap_or(0);
        self.last_sequence = micros.max(self.last_sequence.saturating_add(1));
        Position { key: Self::hash(key), sequence: self.last_sequence }
    }

    /// Only a message that the bus itself has sent back is trusted to be a duplicate, since a
    /// handler may publish another with the same headers.
    pub(super) fn on_redrive(&mut self, position: Position, is_from_bus: bool) -> Redrive {
        let entry = match self.get(position) {
            Some(Entry::Failed(_) | Entry::Purged) => Entry::Returning,
            _ if !is_from_bus => return Redrive::Unknown,
            Some(_) => return Redrive::Duplicate,
            None if self.finished.contains(&position.sequence) => return Redrive::Duplicate,
            // A crash came between its copy in the failure queue and its marker.
            None if self.keys.contains_key(&position.key) => Entry::Waiting,
            None => return Redrive::Unknown,
        };
        self.set(position, Some(entry));
        Redrive::Expected
    }

    /// The message is about to be copied to the held queue.
    pub(super) fn hold(&mut self, position: Position) {
        if self.get(position) != Some(Entry::Returning) {
            self.set(position, Some(Entry::Waiting));
        }
    }

    /// The held queue has confirmed the copy.
    pub(super) fn confirm(&mut self, position: Position) {
        if self.get(position) == Some(Entry::Returning) {
            self.set(position, Some(Entry::Redriven));
        }
    }

    /// The failure queue has the message, and its marker is about to be sent.
    pub(super) fn fail(&mut self, position: Position, time: SystemTime) {
        self.set(position, Some(Entry::Failed(time)));
    }

    pub(super) fn finish(&mut self, position: Position) {
        self.finished.put(position.sequence, ());
        self.set(position, None);
    }

    /// Lets the keys go on whose messages had failed by `time`.
    pub(super) fn purge(&mut self, time: SystemTime) {
        let mut purged = Vec::new();
        for (&key, entries) in &self.keys {
            let gone = |entry: &Entry| matches!(entry, Entry::Failed(at) if *at <= time);
            let gone = entries.iter().filter(|(_, entry)| gone(entry));
            purged.extend(gone.map(|(&sequence, _)| Position { key, sequence }));
        }
        purged.into_iter().for_each(|position| self.set(position, Some(Entry::Purged)));
    }

    pub(super) fn is_first(&self, position: Position) -> bool {
        let entries = self.keys.get(&position.key);
        entries.and_then(|entries| entries.keys().next()) == Some(&position.sequence)
    }

    pub(super) fn on_marker(&mut self, position: Position) -> Step {
        match self.get(position) {
            Some(Entry::Failed(_) | Entry::Returning) => return Step::Keep,
            Some(Entry::Purged) => self.set(position, None),
            Some(Entry::Redriven) => self.set(position, Some(Entry::Waiting)),
            _ => {}
        }
        Step::Discard
    }

    pub(super) fn on_message(&mut self, position: Position) -> Step {
        match self.get(position) {
            Some(Entry::Waiting) if self.next(position.key) == Some(position.sequence) => {
                self.set(position, Some(Entry::Running));
                Step::Run
            }
            Some(Entry::Waiting | Entry::Returning | Entry::Redriven) => Step::Keep,
            // A copy whose confirm was lost is sent twice.
            Some(Entry::Running | Entry::Failed(_) | Entry::Purged) => Step::Discard,
            None if self.finished.contains(&position.sequence) => Step::Discard,
            None => Step::RunAsNew,
        }
    }

    fn get(&self, position: Position) -> Option<Entry> {
        self.keys.get(&position.key)?.get(&position.sequence).copied()
    }

    /// The key's first entry that is not running.
    fn next(&self, key: Uuid) -> Option<u64> {
        let mut entries = self.keys.get(&key)?.iter();
        entries.find(|(_, entry)| **entry != Entry::Running).map(|(&sequence, _)| sequence)
    }

    fn set(&mut self, Position { key, sequence }: Position, entry: Option<Entry>) {
        let entries = self.keys.entry(key).or_default();
        match entry {
            Some(entry) => entries.insert(sequence, entry),
            None => entries.remove(&sequence),
        };
        if entries.is_empty() {
            self.keys.remove(&key);
        }
        match self.next(key).and_then(|sequence| self.get(Position { key, sequence })) {
            None | Some(Entry::Failed(_) | Entry::Returning) => self.ready.remove(&key),
            Some(_) => self.ready.insert(key),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::VecDeque,
        time::{Duration, UNIX_EPOCH},
    };

    use super::*;

    const KEYS: u32 = 3;
    const MESSAGES: u32 = 60;

    /// A number, or `None` for a marker.
    type Stored = (Position, Option<u32>);

    #[derive(Default)]
    struct Model {
        index: HeldKeys,
        clock: u64,
        queue: VecDeque<(u32, Option<Position>)>,
        /// Redriven messages whose copies the held queue has yet to confirm.
        returning: Vec<(u32, Position)>,
        held: VecDeque<Stored>,
        running: VecDeque<(Position, u32)>,
        failed: Vec<(u32, Position)>,
        handled: Vec<u32>,
    }

    impl Model {
        fn next_position(&mut self, n: u32) -> Position {
            self.clock += 1;
            let now = UNIX_EPOCH + Duration::from_secs(self.clock);
            self.index.next_position(&(n % KEYS).to_string(), now)
        }

        fn hold(&mut self, position: Position, n: u32) {
            self.index.hold(position);
            self.held.push_back((position, Some(n)));
            self.index.confirm(position);
        }

        fn attempt(&mut self, n: u32, position: Option<Position>, fails: bool) {
            if !fails {
                self.handled.push(n);
                return position.into_iter().for_each(|it| self.index.finish(it));
            }
            let position = position.unwrap_or_else(|| self.next_position(n));
            self.failed.push((n, position));
            self.index.fail(position, UNIX_EPOCH);
            self.held.push_back((position, None));
        }

        fn receive(&mut self, fails: bool) {
            match self.queue.pop_front() {
                Some((n, Some(position))) => {
                    assert_eq!(self.index.on_redrive(position, true), Redrive::Expected);
                    self.returning.push((n, position));
                }
                Some((n, None)) if self.index.is_held(&(n % KEYS).to_string()) => {
                    let position = self.next_position(n);
                    self.hold(position, n);
                }
                Some((n, None)) => self.attempt(n, None, fails),
                None => {}
            }
        }

        fn read_held(&mut self) {
            let Some((position, n)) = self.held.pop_front() else { return };
            let step = match n {
                Some(_) => self.index.on_message(position),
                None => self.index.on_marker(position),
            };
            match step {
                Step::Run => self.running.push_back((position, n.unwrap())),
                Step::Keep => self.held.push_back((position, n)),
                step => assert_eq!((step, n), (Step::Discard, None)),
            }
        }

        fn run(&mut self, fails: bool) {
            match self.running.pop_front() {
                Some((at, n)) if self.index.is_first(at) => self.attempt(n, Some(at), fails),
                Some((at, n)) => self.hold(at, n),
                None => {}
            }
        }

        /// What is unacked comes again, some of it beside its copy, and in any order.
        fn restart(&mut self, random: &mut fastrand::Rng) {
            self.returning.drain(..).for_each(|(n, at)| self.queue.push_front((n, Some(at))));
            self.held.extend(self.running.drain(..).map(|(position, n)| (position, Some(n))));
            let copies = Vec::from_iter(self.held.iter().copied().filter(|_| random.bool()));
            self.held.extend(copies);
            random.shuffle(self.held.make_contiguous());
            self.index = HeldKeys::default();
            self.held.retain(|&(at, n)| {
                self.index.load(at, n.is_none().then_some(UNIX_EPOCH)) == Step::Keep
            });
        }
    }

    #[test]
    fn each_key_is_handled_once_and_in_order_through_failures_redrives_and_restarts() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut model =
                Model { queue: (0..MESSAGES).map(|n| (n, None)).collect(), ..Model::default() };
            for step in 0..30_000 {
                let has_faults = step < 2000;
                let fails = has_faults && random.u8(..4) == 0;
                match random.u8(..100) {
                    0 if has_faults => model.restart(&mut random),
                    1..4 => model.queue.extend(model.failed.drain(..).map(|(n, at)| (n, Some(at)))),
                    4..7 => model.returning.pop().into_iter().for_each(|(n, at)| model.hold(at, n)),
                    7..25 => model.receive(fails),
                    25..45 => model.run(fails),
                    // The reader also rotates the queue now and then with no work.
                    step if step < 50 || model.index.has_work() => model.read_held(),
                    _ => {}
                }
                if model.handled.len() == MESSAGES as usize {
                    break;
                }
            }
            model.handled.sort_by_key(|n| n % KEYS);
            let in_order = (0..KEYS).flat_map(|key| (key..MESSAGES).step_by(KEYS as usize));
            assert_eq!(model.handled, Vec::from_iter(in_order), "seed {seed}");
            assert_eq!(model.index.size(), (0, 0), "seed {seed}");
        }
    }
}
