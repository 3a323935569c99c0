//! The machine's calls to the store: acquiring the lease, renewing it, saving and releasing.

use super::checkpoint::Checkpoint;
use super::deletions::Deletions;
use super::protocol::{Action, Call, StoreReply, StoreRequest};
use super::reader::Reader;
use super::scheduler::Scheduler;
use super::sequence::{Numbering, Sequencer};
use super::state::{ACQUIRE_WAIT_ON_STOP, DRAIN_TIME, LeaderSession, Machine, Role, RunState};
use super::turn::Turn;
use crate::resume::Extensions;
use crate::{Event, Fault, FaultClass, Ownership, RecordKind, ResumeState, Uptime};

impl Machine {
    pub(super) fn poll_store(&mut self) -> Option<Action> {
        if self.store_call.is_some() || self.now < self.store_retry.at() {
            return None;
        }
        let request = self.next_store_request()?;
        let call = self.calls.advance();
        self.store_call = Some((call, request.clone(), self.now));
        Some(Action::Store(call, request))
    }

    pub(super) fn on_store(&mut self, call: Call, reply: Result<StoreReply, Fault>) {
        let Some((_, request, asked_at)) = self.store_call.take_if(|(busy, ..)| *busy == call)
        else {
            return;
        };
        match reply {
            Ok(reply) => {
                self.store_retry.succeeded();
                match reply {
                    StoreReply::Acquired(ownership) => self.on_acquired(ownership, asked_at),
                    StoreReply::Loaded(state) => self.on_loaded(state.map(|state| *state)),
                    StoreReply::Done => self.on_done(request, asked_at),
                }
            }
            Err(fault) => self.on_store_fault(&request, fault),
        }
    }

    /// Whether a stopping machine has nothing left to do with the store.
    pub(super) fn has_released(&self) -> bool {
        match self.role {
            Role::Candidate => {
                self.store_call.is_none() || self.has_been_stopping_for(ACQUIRE_WAIT_ON_STOP)
            }
            Role::Released => self.store_call.is_none(),
            Role::Loading | Role::Owner(_) => false,
        }
    }

    fn next_store_request(&mut self) -> Option<StoreRequest> {
        let (now, ttl, running) = (self.now, self.lease.ttl(), self.is_running());
        let lease_is_due = running && self.lease.due(now).is_some();
        let drain_is_over = self.has_been_stopping_for(DRAIN_TIME);
        let can_publish = self.is_draining() && self.link.is_up() && now < self.lease.ends_at();
        match &mut self.role {
            Role::Candidate => return lease_is_due.then_some(StoreRequest::Acquire(ttl)),
            Role::Loading if running => return Some(StoreRequest::Load),
            Role::Loading => {}
            Role::Released => return None,
            Role::Owner(session) => {
                let scheduler = &session.scheduler;
                let has_gap = scheduler.oldest_id().is_some_and(|id| scheduler.is_overtaken(id));
                let is_deleting = session.deletions.can_succeed() && self.lease.is_held(now);
                let has_work =
                    scheduler.in_flight().messages > 0 || can_publish && has_gap || is_deleting;
                let leaving = !running && (drain_is_over || !has_work);
                let save_is_due =
                    session.checkpoint.due_at().is_some_and(|at| leaving || now >= at);
                // Where a write takes so long that a renewal is always due, the two take turns.
                let yields = std::mem::take(&mut session.just_renewed)
                    && (save_is_due || session.poison.is_some());
                // A stopping feed publishes only while its lease lasts, and the epoch fences its last save.
                if lease_is_due && !yields {
                    return Some(StoreRequest::Renew(ttl));
                }
                if save_is_due {
                    let mut state = session.checkpoint.begin_save(now)?;
                    state.extensions.partial_record =
                        session.scheduler.partial_record(self.deletes);
                    state.extensions.producer =
                        session.sequencer.as_ref().map(|sequencer| sequencer.to_save().into());
                    return Some(StoreRequest::Save(state));
                }
                if !leaving {
                    let poison = session.poison.as_ref()?;
                    let reason = poison.fault.message().to_owned();
                    return Some(StoreRequest::Quarantine(poison.reference.clone(), reason));
                }
            }
        }
        if let RunState::Stopping { halt: Some(halt), .. } = &self.run_state
            && !std::mem::replace(&mut self.has_recorded_halt, true)
        {
            return Some(StoreRequest::RecordHalt(halt.clone()));
        }
        self.role = Role::Released;
        Some(StoreRequest::Release)
    }

    fn on_acquired(&mut self, ownership: Ownership, asked_at: Uptime) {
        let Role::Candidate = self.role else { return };
        if matches!(ownership, Ownership::Standby { .. } | Ownership::Paused) {
            self.last_saved = None;
        }
        match &ownership {
            Ownership::Sole | Ownership::Leased { .. } => self.role = Role::Loading,
            Ownership::Paused => {}
            Ownership::Standby { owner } if self.lease.other_owner() == Some(owner) => {}
            Ownership::Standby { owner } => {
                self.events.push_back(Event::Standby { owner: owner.clone() });
            }
        }
        self.lease.acquired(ownership, asked_at, self.now);
    }

    fn on_loaded(&mut self, mut state: Option<ResumeState>) {
        let Role::Loading = self.role else { return };
        let deduplicating = self.log.filter(|log| log.deduplicates);
        let saved = state.as_mut().map(|state| std::mem::take(&mut state.extensions));
        let Extensions { partial_record, stamp, producer } = saved.unwrap_or_default();
        let stamp = deduplicating.and(stamp);
        state.iter_mut().for_each(|state| state.extensions.stamp = stamp);
        let seed = self.seed.wrapping_add(self.now.as_nanos() as u64);
        let mut sequencer =
            deduplicating.map(|log| Sequencer::new(log, producer.map(|saved| *saved), seed));
        let stored_epoch = state.as_ref().map_or(0, |state| state.version.epoch);
        let epoch = self.lease.epoch().unwrap_or(stored_epoch.saturating_add(1));
        self.events.extend(state.as_ref().map(|state| Event::Resumed(state.progress.clone())));
        let mut reader = Reader::new(state.clone(), &self.settings, self.seed, self.now);
        let is_restored = self.last_saved.take() > state.as_ref().map(|state| state.version);
        if is_restored && self.settings.records == RecordKind::Changes {
            reader.fall_back(Fault::position_lost("the checkpoint was restored from a backup"));
            sequencer.iter_mut().for_each(Sequencer::forbid_comparison);
        }
        let mut checkpoint = Checkpoint::new(state, epoch, &self.settings, self.seed, self.now);
        if sequencer.is_some() {
            checkpoint.save_at_once();
        }
        let numbering = self.log.map(|log| Numbering::new(log, stamp.unwrap_or_default()));
        self.role = Role::Owner(Box::new(LeaderSession {
            reader,
            scheduler: Scheduler::new(&self.settings, partial_record, numbering),
            deletions: Deletions::new(self.seed.rotate_left(48)),
            checkpoint,
            sequencer,
            poison: None,
            reported_stall: None,
            just_renewed: false,
            turn: Turn::Unneeded,
            has_freed_memory: false,
        }));
    }

    fn on_done(&mut self, request: StoreRequest, asked_at: Uptime) {
        let Role::Owner(session) = &mut self.role else { return };
        match request {
            StoreRequest::Renew(_) => {
                self.lease.renewed(asked_at);
                session.just_renewed = true;
            }
            StoreRequest::Save(state) => {
                self.last_saved = Some(state.version);
                if let (Some(sequencer), Some(saved)) =
                    (&mut session.sequencer, &state.extensions.producer)
                {
                    sequencer.saved(saved);
                }
                session.reader.saved(&state.progress);
                if session.checkpoint.saved(state.version, self.now) {
                    self.events.push_back(Event::Started(state.progress));
                }
            }
            StoreRequest::Quarantine(record, reason) => {
                let Some(poison) = session.poison.take() else { return };
                if let (Some(sequencer), Some(place)) =
                    (&mut session.sequencer, session.scheduler.last_place(poison.id))
                {
                    sequencer.quarantined(place);
                }
                session.scheduler.skip_poison(poison.id);
                session.checkpoint.message_settled(true);
                self.counters.quarantined += 1;
                self.events.push_back(Event::Quarantined { record, reason });
            }
            StoreRequest::Acquire(_)
            | StoreRequest::Load
            | StoreRequest::RecordHalt(_)
            | StoreRequest::Release => {}
        }
    }

    fn on_store_fault(&mut self, request: &StoreRequest, fault: Fault) {
        match (fault.class(), &mut self.role) {
            // A lease that could not be released runs out by itself.
            (_, Role::Released) => self.events.push_back(Event::Error(fault)),
            _ if matches!(request, StoreRequest::RecordHalt(_)) => {
                self.events.push_back(Event::Error(fault))
            }
            (FaultClass::Deposed, role) => {
                *role = Role::Candidate;
                self.lease.failed(&fault, self.now);
                self.link.abandon();
                self.store_retry.failed(fault.clone(), self.now);
                self.events.push_back(Event::Error(fault));
            }
            (FaultClass::Transient, role) => {
                match (request, role) {
                    (StoreRequest::Save(_), Role::Owner(session)) => {
                        session.checkpoint.save_at_once()
                    }
                    (StoreRequest::Acquire(_) | StoreRequest::Renew(_), _) => {
                        self.lease.failed(&fault, self.now)
                    }
                    _ => {}
                }
                self.store_retry.failed(fault.clone(), self.now);
                self.events.push_back(Event::Error(fault));
            }
            (_, role) => {
                if let Role::Owner(session) = role {
                    session.poison = None;
                }
                self.stop(Some(fault));
            }
        }
    }
}
