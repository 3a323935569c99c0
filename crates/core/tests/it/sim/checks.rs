//! What must hold at every step.

use dispatcher_core::machine::{Publish, StoreRequest};
use dispatcher_core::{Fault, OnPoison, Ordering, Phase, Progress, RecordRef, Start};

use super::broker::{self, Id};
use super::{Feed, Flaw, Mishap, NO_KEY, Sim};

impl Sim {
    /// Whether everything has settled, and the saved checkpoint says so.
    pub(crate) fn has_delivered(&self) -> bool {
        let end = self.history.commits.len() as u32;
        self.store.state.as_ref().is_some_and(
            |state| matches!(&state.progress, Progress::Live(at) if at.time.increment == end),
        )
    }

    /// The commits that a restart would read.
    pub(crate) fn owed(&self) -> Vec<usize> {
        let progress = &self.store.state.as_ref().expect("a checkpoint").progress;
        (0..self.history.commits.len())
            .filter(|index| self.history.is_owed(*index, progress))
            .collect()
    }

    pub(super) fn check_instance(&self, seat: usize) {
        let (status, instance) = (self.status(seat), self.instance(seat));
        if matches!(status.phase, Phase::Live | Phase::Replaying) {
            assert!(self.store.state.is_some(), "ready before its position is saved");
        }
        // A read of the simulated source is at most a dozen commits.
        let limit = self.settings.max_in_flight_bytes.get() + (32 << 10) + 12 * 3 * 2000;
        assert!(instance.machine.held_bytes() <= limit, "it holds too much");
        if let Some(limit) = instance.must_end_by.filter(|_| instance.paused_until.is_zero()) {
            assert!(self.now <= limit, "it is slow to stop");
        }
    }

    /// Any save may land, so each must be safe when it is sent.
    pub(super) fn check_request(&self, request: &StoreRequest) {
        match request {
            StoreRequest::Save(state) if !self.is_rival_start(state.version.epoch) => {
                self.check_cover(&state.progress)
            }
            StoreRequest::Quarantine(record, _) => {
                assert!(
                    self.history.commits[index(record)].flaw.is_some(),
                    "quarantined a sound commit"
                );
            }
            _ => {}
        }
    }

    pub(super) fn check_store(&mut self) {
        let Some(state) = &self.store.state else { return };
        match &state.progress {
            // Only an operator's choice excuses the commits before the first position.
            Progress::Live(start) if self.settings.start == Start::Now => {
                self.first.get_or_insert(start.time.increment as usize)
            }
            _ => self.first.get_or_insert(0),
        };
        self.check_cover(&state.progress);
    }

    pub(super) fn check_publish(&self, seat: usize, link: usize, publish: &Publish) {
        let instance = self.instance(seat);
        assert!(
            self.store.plain || self.store.owner == Some(instance.process),
            "published without the lease"
        );
        assert!(instance.uptime(self.now) < publish.before, "published after its own deadline");
        let flying = &self.broker.links[link].flying;
        let announces = |(id, _): &(Id, usize)| self.history.commits[id.0].is_barrier;
        assert!(
            flying.len() == 1 || !flying.values().any(announces),
            "an announcement is not alone"
        );
        let copies = flying.values().filter(|(id, _)| *id == broker::id(&publish.message)).count();
        assert_eq!(copies, 1, "two copies of an id are in flight");
        let stream = |(commit, _): Id| self.history.commits[commit].stream;
        let own = stream(broker::id(&publish.message));
        assert!(
            self.settings.ordering == Ordering::Pipelined
                || own == NO_KEY
                || self.history.misfiles_every.is_some()
                || flying.values().filter(|(id, _)| stream(*id) == own).count() == 1,
            "a stream has two unconfirmed messages"
        );
        assert!(
            flying.len() <= self.settings.max_in_flight.get(),
            "too many messages are in flight"
        );
        let bytes: usize = flying.values().map(|(_, bytes)| bytes).sum();
        assert!(
            flying.len() == 1 || bytes <= self.settings.max_in_flight_bytes.get(),
            "too many bytes are in flight"
        );
    }

    /// Before a message first arrives, all that it may not overtake has settled.
    pub(super) fn check_order(&self, id @ (commit, part): Id) {
        let has_fired = |mishap| self.dice.fired.contains(&mishap);
        let is_refused = self.broker.has_refused;
        let is_pipelined = self.settings.ordering == Ordering::Pipelined;
        if self.broker.taken.contains(&id) || is_pipelined && is_refused {
            return;
        }
        // A replay has an order of its own, which keeps only that of each stream.
        let is_live = !has_fired(Mishap::Replay) && !has_fired(Mishap::ContinuedReplay);
        let is_total = is_live
            && !is_refused
            && self.settings.ordering != Ordering::Keyed
            && self.broker.deaf_to.is_none();
        let own = &self.history.commits[commit];
        for index in self.first.expect("a checkpoint before any message")..commit {
            let earlier = &self.history.commits[index];
            // A pipelined stream does not wait to learn that a message is poison.
            let is_same_stream = earlier.stream == own.stream
                && own.stream != NO_KEY
                && !(is_pipelined && earlier.flaw.is_some());
            let halts = self.settings.on_poison == OnPoison::Halt
                && earlier.flaw == Some(Flaw::Unencodable);
            let must_wait = is_same_stream
                || is_live && (earlier.is_barrier || own.is_barrier || halts)
                || is_total && earlier.flaw.is_none();
            assert!(
                !must_wait || self.has_settled(index),
                "commit {commit} overtook commit {index}"
            );
        }
        assert!(
            own.is_barrier
                || own.stream == NO_KEY && is_refused
                || (0..part).all(|part| self.broker.taken.contains(&(commit, part))),
            "the events of commit {commit} are out of order"
        );
    }

    /// Any deletion may land, so each must be safe when it is sent.
    pub(super) fn check_deletion(&self, seat: usize, documents: &[usize]) {
        assert_eq!(self.history.feed, Feed::OutboxWithDelete, "deleted without being asked to");
        let process = self.instance(seat).process;
        assert!(self.store.is_held_by(process, self.now), "deleted without the lease");
        assert!(!documents.is_empty(), "deleted an empty batch");
        for &index in documents {
            let document = &self.history.commits[index];
            let is_queued = |part| self.broker.queued.contains(&(index, part));
            assert!(
                document.parts > 0 && (0..document.parts).all(is_queued),
                "deleted document {index}, which has not reached the queue"
            );
            assert!(
                self.instance(seat).dispatched.contains(&index),
                "deleted document {index} before its confirm"
            );
        }
    }

    /// Once all is delivered, a feed that deletes has left only what it must keep.
    pub(super) fn check_end(&mut self) {
        for index in self.first.expect("a checkpoint")..self.history.commits.len() {
            assert!(self.has_settled(index), "commit {index} is lost");
            assert!(!self.awaits_deletion(index), "document {index} is left behind");
            let is_kept = !self.history.commits[index].is_deleted;
            if is_kept && self.history.feed == Feed::OutboxWithDelete {
                let is_quarantined = self.store.quarantined.contains(&index);
                let kind =
                    if is_quarantined { Mishap::KeptQuarantined } else { Mishap::KeptUnroutable };
                self.dice.fired.insert(kind);
            }
        }
    }

    pub(super) fn check_dispatched(&mut self, seat: usize, record: &RecordRef) {
        assert!(self.has_arrived(index(record)), "reported {} as dispatched too early", record.id);
        if self.history.feed == Feed::OutboxWithDelete {
            self.seats[seat].as_mut().unwrap().dispatched.insert(index(record));
        }
    }

    pub(super) fn check_poison(&self, fault: &Fault) {
        let mut poison =
            self.history.commits.iter().enumerate().filter(|(_, commit)| commit.flaw.is_some());
        assert!(
            poison.any(|(index, _)| fault.message().contains(&format!("\"c{index}\""))),
            "blamed a sound commit: {fault}"
        );
    }

    fn check_cover(&self, progress: &Progress) {
        for commit in self.first.unwrap_or(usize::MAX)..self.history.commits.len() {
            if self.history.is_owed(commit, progress) {
                continue;
            }
            assert!(
                self.has_settled(commit),
                "the checkpoint passes commit {commit}, which has not settled"
            );
            assert!(
                !self.awaits_deletion(commit),
                "the checkpoint passes document {commit}, which is not deleted"
            );
        }
    }

    fn awaits_deletion(&self, index: usize) -> bool {
        self.history.feed == Feed::OutboxWithDelete
            && !self.history.commits[index].is_deleted
            && !self.store.quarantined.contains(&index)
            && !self.broker.given_up.contains(&index)
    }

    /// An owner that was deposed before its first save has a start of its own, which cannot land.
    fn is_rival_start(&self, epoch: i64) -> bool {
        self.store.state.as_ref().is_some_and(|state| epoch < state.version.epoch)
    }

    fn has_settled(&self, commit: usize) -> bool {
        self.store.quarantined.contains(&commit) || self.has_arrived(commit)
    }

    fn has_arrived(&self, commit: usize) -> bool {
        let mut parts = 0..self.history.commits[commit].parts;
        let is_taken = |part| self.broker.taken.contains(&(commit, part));
        if self.history.commits[commit].is_barrier {
            parts.any(is_taken)
        } else {
            parts.all(is_taken)
        }
    }
}

fn index(record: &RecordRef) -> usize {
    record.document_id.as_i64().unwrap() as usize
}
