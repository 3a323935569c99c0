//! Which ordering keys wait behind a failed message, with no broker in sight.
//!
//! The held queue has a marker for each failed message, and a copy of each later message of its
//! key. This is an index of that queue, built anew by reading it for each connection. The queue's
//! order is never relied on, only the sequence numbers.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::SystemTime,
};

use uuid::Uuid;

use crate::properties::since_epoch;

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

#[derive(Default)]
pub(super) struct HeldKeys {
    keys: HashMap<Uuid, BTreeMap<u64, Entry>>,
    /// The keys for which reading the held queue would achieve something.
    ready: HashSet<Uuid>,
    last_sequence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Entry {
    /// Only its marker is in the held queue.
    Failed(SystemTime),
    /// Its marker is still to be discarded, and the message is gone.
    Purged,
    /// The message is back. Its marker is discarded first, so that no crash leaves that alone.
    Redriven,
    Waiting,
    Running,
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

    /// Notes what the held queue has at the start: a marker with its time, or else a message.
    pub(super) fn load(&mut self, position: Position, failed_at: Option<SystemTime>) {
        self.last_sequence = self.last_sequence.max(position.sequence);
        let entry = match (self.get(position), failed_at) {
            (None | Some(Entry::Failed(_)), Some(time)) => Entry::Failed(time),
            (None | Some(Entry::Waiting), None) => Entry::Waiting,
            _ => Entry::Redriven,
        };
        self.set(position, Some(entry));
    }

    /// A place behind all of the key's others. It starts from the clock, so that the position on
    /// an old copy in the failure queue is not used again.
    pub(super) fn next_position(&mut self, key: &str, now: SystemTime) -> Position {
        let micros = u64::try_from(since_epoch(now).as_micros()).unwrap_or(0);
        self.last_sequence = micros.max(self.last_sequence.saturating_add(1));
        Position { key: Self::hash(key), sequence: self.last_sequence }
    }

    /// The message is about to be copied to the held queue.
    pub(super) fn hold(&mut self, position: Position) {
        let entry = if self.is_failed(position) { Entry::Redriven } else { Entry::Waiting };
        self.set(position, Some(entry));
    }

    /// The failure queue has the message, and its marker is about to be sent.
    pub(super) fn fail(&mut self, position: Position, time: SystemTime) {
        self.set(position, Some(Entry::Failed(time)));
    }

    pub(super) fn finish(&mut self, position: Position) {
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

    pub(super) fn is_failed(&self, position: Position) -> bool {
        matches!(self.get(position), Some(Entry::Failed(_) | Entry::Purged))
    }

    pub(super) fn is_first(&self, position: Position) -> bool {
        let entries = self.keys.get(&position.key);
        entries.and_then(|entries| entries.keys().next()) == Some(&position.sequence)
    }

    pub(super) fn on_marker(&mut self, position: Position) -> Step {
        match self.get(position) {
            Some(Entry::Failed(_)) => return Step::Keep,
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
            Some(Entry::Waiting | Entry::Redriven) => Step::Keep,
            // A copy whose confirm was lost is sent twice.
            Some(Entry::Running | Entry::Failed(_) | Entry::Purged) => Step::Discard,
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
            None | Some(Entry::Failed(_)) => self.ready.remove(&key),
            Some(_) => self.ready.insert(key),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, time::UNIX_EPOCH};

    use super::*;

    const KEYS: u32 = 3;

    /// A number, or `None` for a marker.
    type Stored = (Position, Option<u32>);

    /// One subscription and its queues, with every step as `Job` and `HeldReader` take it.
    #[derive(Default)]
    struct Model {
        index: HeldKeys,
        clock: u64,
        queue: VecDeque<(u32, Option<Position>)>,
        held: VecDeque<Stored>,
        running: VecDeque<(Position, u32)>,
        failed: Vec<(u32, Position)>,
        handled: Vec<u32>,
    }

    impl Model {
        fn next_position(&mut self, key: &str) -> Position {
            self.clock += 1;
            self.index.next_position(key, UNIX_EPOCH + std::time::Duration::from_secs(self.clock))
        }

        fn hold(&mut self, position: Position, n: u32) {
            self.index.hold(position);
            self.held.push_back((position, Some(n)));
        }

        fn attempt(&mut self, n: u32, position: Option<Position>, fails: bool) {
            if !fails {
                self.handled.push(n);
                return position.into_iter().for_each(|it| self.index.finish(it));
            }
            let position = position.unwrap_or_else(|| self.next_position(&(n % KEYS).to_string()));
            self.failed.push((n, position));
            self.index.fail(position, UNIX_EPOCH);
            self.held.push_back((position, None));
        }

        fn receive(&mut self, fails: bool) {
            let Some((n, redriven)) = self.queue.pop_front() else { return };
            let key = (n % KEYS).to_string();
            if let Some(position) = redriven.filter(|it| self.index.is_failed(*it)) {
                self.hold(position, n);
            } else if self.index.is_held(&key) {
                let position = self.next_position(&key);
                self.hold(position, n);
            } else {
                self.attempt(n, None, fails);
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

        fn restart(&mut self, random: &mut fastrand::Rng) {
            self.held.extend(self.running.drain(..).map(|(position, n)| (position, Some(n))));
            random.shuffle(self.held.make_contiguous());
            self.index = HeldKeys::default();
            for &(position, n) in &self.held {
                self.index.load(position, n.is_none().then_some(UNIX_EPOCH));
            }
        }
    }

    #[test]
    fn each_key_is_handled_in_order_through_failures_redrives_and_restarts() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut model =
                Model { queue: (0..60).map(|n| (n, None)).collect(), ..Model::default() };
            for step in 0..20_000 {
                let (is_rough, fails) = (step < 2000, step < 2000 && random.u8(..4) == 0);
                match random.u8(..100) {
                    0 if is_rough => model.restart(&mut random),
                    1..4 => model.queue.extend(model.failed.drain(..).map(|(n, at)| (n, Some(at)))),
                    4..25 => model.receive(fails),
                    25..45 => model.run(fails),
                    _ if model.index.has_work() => model.read_held(),
                    _ => {}
                }
                if model.handled.len() == 60 {
                    break;
                }
            }
            model.handled.sort_by_key(|n| n % KEYS);
            let in_order = (0..KEYS).flat_map(|key| (key..60).step_by(KEYS as usize));
            assert_eq!(model.handled, Vec::from_iter(in_order), "seed {seed}");
            assert_eq!(model.index.size(), (0, 0), "seed {seed}");
        }
    }
}
