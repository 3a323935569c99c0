//! A run of random writes and faults, and then peace.

use std::time::Duration;

use dispatcher_core::machine::Fact;
use dispatcher_core::{Fault, FaultClass, OnPoison, RecordKind, ResumeState, Start};

use super::source::{Cursor, Document};
use super::{COPY, Case, LogSim, Step};
use crate::sim::{Flaw, Mishap};

const ROUNDS: usize = 50;
/// Long enough for confirm timeouts that have doubled several times.
const RECOVERY_TIME: Duration = Duration::from_secs(2000);

/// The source, and the checkpoint that is kept with it.
pub(crate) struct Backup(Vec<Document>, Option<ResumeState>);

impl LogSim {
    /// Half of the runs have no fault that allows duplicates.
    pub(crate) fn random(seed: u64) -> Self {
        let mut sim = Self::calm(seed, [1, 1, 3][seed as usize % 3]);
        let Self { dice, settings, odds, .. } = &mut sim;
        dice.load();
        settings.max_in_flight = dice.pick(&[1, 3, 16, 1024]).try_into().unwrap();
        settings.max_in_flight_bytes = dice.pick(&[200, 1 << 20]).try_into().unwrap();
        settings.checkpoint_interval = Duration::from_millis(dice.pick(&[0, 250, 3000]));
        settings.lease_ttl = Duration::from_secs(dice.pick(&[1, 1, 6]));
        settings.on_poison = dice.pick(&[OnPoison::Halt, OnPoison::Quarantine]);
        settings.records =
            dice.pick(&[RecordKind::Commits, RecordKind::Outbox, RecordKind::Changes]);
        let is_mild = dice.rng.bool();
        for (case, most) in [
            (Case::RestoredSource, 100),
            (Case::RestoredBroker, 50),
            (Case::DeletedStream, 30),
            (Case::UnreadableMessage, 500),
            (Case::CopiedCheckpoint, 100),
        ] {
            if !is_mild && dice.rng.u8(..3) == 0 {
                odds.insert(case, dice.rng.u32(1..most));
            }
        }
        // The odds of a quarantine are those of a flaw.
        for mishap in [Mishap::LostHistory, Mishap::Quarantine] {
            if is_mild || dice.rng.bool() {
                dice.odds.remove(&mishap);
            }
        }
        sim.deletes = sim.settings.records == RecordKind::Outbox;
        sim
    }

    /// Starts an instance, and waits for the feed's first checkpoint.
    pub(crate) fn begin(&mut self) {
        self.start(0);
        while self.store.state.is_none() {
            self.run_for(Duration::from_millis(5));
        }
    }

    /// Panics if a rule breaks on the way, or if anything is missing at the end.
    pub(crate) fn storm(mut self) -> Self {
        self.begin();
        let (mut backup, mut lengths) = (self.backup(), vec![0; self.broker.partitions.len()]);
        for _ in 0..ROUNDS {
            self.write_some();
            let most = self.dice.pick(&[1, 10]);
            let time = self.dice.millis(most);
            self.run_for(time);
            (0..3).for_each(|seat| self.disturb(seat));
            if self.dice.rng.u8(..8) == 0 {
                backup = self.backup();
                lengths = self.broker.partitions.iter().map(Vec::len).collect();
            }
            self.disturb_servers(&backup, &lengths);
            let most = self.dice.pick(&[3, 20, 200, 2500]);
            let time = self.dice.millis(most);
            self.run_for(time);
        }
        self.dice.odds.clear();
        self.odds.clear();
        self.crash(COPY);
        let limit = self.now + RECOVERY_TIME;
        let is_sending =
            |sim: &Self| sim.agenda.values().any(|it| matches!(it, Step::AtBroker(..)));
        while !self.has_delivered() || self.missing().is_some() || is_sending(&self) {
            if self.now >= limit {
                assert!(self.has_delivered(), "the feed does not recover by {limit:?}");
                panic!("document {:?} is lost", self.missing());
            }
            (0..2).for_each(|seat| self.disturb(seat));
            self.run_for(Duration::from_secs(1));
        }
        self.check_duplicates();
        self
    }

    /// Writes a document with one message, and gives its serial.
    pub(crate) fn write(&mut self) -> usize {
        let name = self.source.writes;
        self.source.push(Document { name, parts: 1, ..Document::default() }, self.now);
        self.wake_readers();
        name
    }

    pub(crate) fn backup(&self) -> Backup {
        Backup(self.source.documents.clone(), self.store.state.clone())
    }

    pub(crate) fn restore_source(&mut self, Backup(documents, state): &Backup, with_state: bool) {
        self.note(Case::RestoredSource);
        self.source.documents.clone_from(documents);
        self.seats.iter_mut().flatten().for_each(|instance| instance.cursor = Cursor::Closed);
        if with_state {
            self.note(Case::RestoredCheckpoint);
            self.store.replace(state.clone());
        }
    }

    /// Does what the halt's fix says.
    pub(super) fn answer_halt(&mut self, seat: usize, fault: &Fault) {
        if fault.class() == FaultClass::Poison {
            self.dice.fired.insert(Mishap::Halt);
            self.settings.on_poison = OnPoison::Quarantine;
            return;
        }
        assert_eq!(fault.summary(), "its stream has lost messages", "halted: {fault}");
        assert!(self.broker.has_lost_messages, "halted though nothing is lost: {fault}");
        self.note(Case::HaltForLoss);
        if seat != COPY {
            (0..2).for_each(|seat| self.crash(seat));
            self.settings.start = Start::Beginning;
            self.store.replace(None);
        }
    }

    fn write_some(&mut self) {
        let count = self.dice.pick(&[0, 0, 1, 1, 2, 6]);
        for left in (0..count).rev() {
            let dice = &mut self.dice;
            let odds = dice.odds.get(&Mishap::Quarantine).copied().unwrap_or(0);
            let flaw = (dice.rng.u32(..2000) < odds).then(|| dice.pick(&Flaw::ALL));
            let is_barrier = flaw.is_none() && !self.deletes && dice.rng.u8(..20) == 0;
            let fewest = usize::from(self.deletes || flaw.is_some());
            let document = Document {
                name: self.source.writes,
                key: dice.rng.u32(..5),
                parts: if is_barrier { 1 } else { dice.pick(&[0, 1, 1, 1, 1, 3]).max(fewest) },
                flaw,
                is_barrier,
                is_joined: left > 0 && dice.rng.bool(),
                ..Document::default()
            };
            self.source.push(document, self.now);
        }
        if count > 0 {
            self.wake_readers();
        }
    }

    fn disturb(&mut self, seat: usize) {
        let Some(instance) = &mut self.seats[seat] else {
            let may_start = seat != COPY || self.has_seen(&[Case::CopiedCheckpoint]);
            if may_start && self.dice.rng.bool() {
                self.start(seat);
            }
            return;
        };
        if self.dice.strikes(Mishap::Crash) {
            self.crash(seat);
        } else if self.dice.strikes(Mishap::Stop) {
            let step = Step::Tell(instance.process, None, Fact::Stop);
            self.send(step);
        } else if self.dice.strikes(Mishap::Pause) {
            instance.paused_until = instance.paused_until.max(self.now + self.dice.millis(8000));
        } else if let Some(link) = instance.link.filter(|_| self.dice.strikes(Mishap::CutLink)) {
            self.fail_link(link);
        }
    }

    fn disturb_servers(&mut self, backup: &Backup, lengths: &[usize]) {
        if self.dice.strikes(Mishap::LostHistory) {
            self.source.oldest = self.source.position(self.now, self.source.documents.len()).time;
        }
        if self.strikes(Case::RestoredSource) {
            let undone = self.source.documents[backup.0.len()..].to_vec();
            let with_state = self.dice.rng.bool();
            self.restore_source(backup, with_state);
            if !undone.is_empty() && self.dice.rng.bool() {
                self.note(Case::RewrittenBodies);
                for document in undone {
                    self.source.push(Document { is_deleted: false, ..document }, self.now);
                }
            }
        }
        if self.strikes(Case::RestoredBroker) {
            self.restore_broker(lengths);
        }
        if self.strikes(Case::DeletedStream) {
            self.restore_broker(&vec![0; lengths.len()]);
        }
        if self.store.state.is_some() && self.strikes(Case::CopiedCheckpoint) {
            self.odds.remove(&Case::CopiedCheckpoint);
            self.store_of_copy.state.clone_from(&self.store.state);
        }
    }
}
