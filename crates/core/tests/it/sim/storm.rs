//! A run of random writes and faults, and then peace.

use std::time::Duration;

use dispatcher_core::machine::Allowance;
use dispatcher_core::{OnPoison, OnUnroutable, Ordering, Start};

use super::dice::Dice;
use super::history::TOKEN_AGE_MS;
use super::{Feed, Flaw, Mishap, NO_KEY, Sim};

const ORDERINGS: [Ordering; 5] =
    [Ordering::Stream, Ordering::Stream, Ordering::Keyed, Ordering::Keyed, Ordering::Pipelined];
const FEEDS: [Feed; 5] = [
    Feed::Commits,
    Feed::Commits,
    Feed::OutboxWithKeep,
    Feed::OutboxWithDelete,
    Feed::OutboxWithDelete,
];
const ROUNDS: usize = 60;
/// Long enough for confirm timeouts that have doubled several times.
const RECOVERY_TIME: Duration = Duration::from_secs(2000);

impl Sim {
    pub(crate) fn random(seed: u64) -> Self {
        let mut dice = Dice::new(seed);
        dice.load();
        let mut sim = Self::calm(|settings| {
            settings.start = dice.pick(&[Start::Auto, Start::Auto, Start::Now, Start::Beginning]);
            settings.ordering = dice.pick(&ORDERINGS);
            settings.max_in_flight = dice.pick(&[1, 3, 16, 1024]).try_into().unwrap();
            settings.max_in_flight_bytes = dice.pick(&[200, 4000, 1 << 20]).try_into().unwrap();
            settings.checkpoint_interval = Duration::from_millis(dice.pick(&[0, 10, 250]));
            settings.replay_lookback = Duration::from_millis(TOKEN_AGE_MS + 1);
            settings.lease_ttl = Duration::from_secs(dice.pick(&[1, 6]));
            settings.on_unroutable = dice.pick(&[OnUnroutable::Warn, OnUnroutable::Hold]);
            settings.on_poison = dice.pick(&[OnPoison::Halt, OnPoison::Quarantine]);
        });
        sim.store.plain = dice.rng.u8(..8) == 0;
        sim.history.is_unordered = dice.rng.u8(..4) == 0;
        let feed = dice.pick(&FEEDS);
        (sim.dice, sim.has_operator) = (dice, true);
        sim.publishing(feed)
    }

    /// Panics if a rule breaks on the way, or if anything is missing at the end.
    pub(crate) fn storm(mut self) -> Self {
        let seats = if self.store.plain { 1 } else { 2 };
        let (streams, is_skewed) = (self.dice.pick(&[1, 3, 10, 40]), self.dice.rng.bool());
        for _ in 0..ROUNDS {
            self.write_some(streams, is_skewed);
            for seat in 0..seats {
                self.disturb(seat);
            }
            if self.dice.strikes(Mishap::LostHistory) {
                self.lose_history();
            }
            let most = self.dice.pick(&[3, 20, 200, 2500]);
            let time = self.dice.millis(most);
            self.run_for(time);
        }
        self.dice.odds.clear();
        let limit = self.now + RECOVERY_TIME;
        while !self.has_delivered() {
            assert!(self.now < limit, "the feed does not recover");
            (0..seats).for_each(|seat| self.disturb(seat));
            self.run_for(Duration::from_secs(1));
        }
        self.check_end();
        self
    }

    fn write_some(&mut self, streams: usize, is_skewed: bool) {
        let is_outbox = self.history.feed != Feed::Commits;
        for n in 0..self.dice.pick(&[0, 0, 1, 1, 2, 6]) {
            if let Some(last) = self.history.commits.last_mut().filter(|_| n > 0) {
                last.joined = self.dice.rng.bool();
            }
            if !is_outbox && self.dice.rng.u8(..20) == 0 {
                self.announce(3);
                continue;
            }
            let flaw = (self.dice.rng.u8(..60) == 0).then(|| self.dice.pick(&Flaw::ALL));
            // An outbox's own encoder makes one message, but a deleter works with any encoder.
            let fewest = usize::from(is_outbox || flaw.is_some());
            let parts = self.dice.pick(&[0, 1, 1, 1, 1, 3]).max(fewest);
            let stream = self.pick_stream(streams, is_skewed);
            self.write(stream, parts, flaw);
        }
    }

    /// Skewed, a stream often has several commits in a row, and the low numbers have most of them.
    fn pick_stream(&mut self, streams: usize, is_skewed: bool) -> usize {
        let rng = &mut self.dice.rng;
        match self.history.commits.last().filter(|last| !last.is_barrier) {
            _ if rng.u8(..25) == 0 => NO_KEY,
            Some(last) if is_skewed && rng.bool() => last.stream,
            _ if is_skewed => (0..3).map(|_| rng.usize(..streams)).min().unwrap(),
            _ => rng.usize(..streams),
        }
    }

    fn disturb(&mut self, seat: usize) {
        if !self.is_running(seat) {
            if self.dice.rng.bool() {
                self.start(seat);
            }
        } else if self.dice.strikes(Mishap::Crash) {
            self.crash(seat);
        } else if self.dice.strikes(Mishap::Stop) {
            self.stop(seat);
        } else if self.dice.strikes(Mishap::Pause) {
            let time = self.dice.millis(10_000);
            self.pause(seat, time);
        } else if self.dice.strikes(Mishap::SmallBudget) {
            let bytes = self.dice.pick(&[0, 2000]);
            let largest_read = self.dice.pick(&[0, 1500, usize::MAX, usize::MAX]);
            self.allow(seat, Allowance { bytes, largest_read, others_wait: true });
        } else if self.instance(seat).machine.waits_for_memory() && self.dice.rng.bool() {
            // The turn lasts only a moment, as it does when others wait.
            self.dice.fired.insert(Mishap::MemoryTurn);
            self.allow(seat, Allowance::UNLIMITED);
            let largest_read = if self.dice.odds.is_empty() { usize::MAX } else { 0 };
            self.allow(seat, Allowance { bytes: 2000, largest_read, others_wait: true });
        }
    }
}
