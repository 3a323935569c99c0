//! The machine's dealings with the store: gaining the feed, keeping it, saving and letting go.

use std::time::Duration;

use super::checkpoint::Checkpoint;
use super::lease::Lease;
use super::reader::Reader;
use super::window::Window;
use super::{Action, Call, DRAIN_TIME, Machine, Role, StoreReply, StoreRequest, Tenure, Uptime};
use crate::{Event, Fault, FaultClass, Ownership, ResumeState};

/// A standby asks at least this often, which bounds the gap after a clean stop.
const LONGEST_STANDBY_WAIT: Duration = Duration::from_millis(750);
/// How long a stop waits to learn whether it has just gained a lease that it should release.
pub(super) const LAST_ANSWER_TIME: Duration = Duration::from_secs(1);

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
    pub(super) fn has_resigned(&self) -> bool {
        match self.role {
            Role::Candidate { .. } => {
                self.store_call.is_none() || self.has_been_stopping_for(LAST_ANSWER_TIME)
            }
            Role::Resigned => self.store_call.is_none(),
            Role::Loading(_) | Role::Owner(_) => false,
        }
    }

    fn next_store_request(&mut self) -> Option<StoreRequest> {
        let (now, ttl, running) = (self.now, self.settings.lease_ttl, self.is_running());
        let drain_is_over = self.has_been_stopping_for(DRAIN_TIME);
        match &mut self.role {
            Role::Candidate { ask_at, .. } => {
                return (running && now >= *ask_at).then_some(StoreRequest::Acquire(ttl));
            }
            Role::Loading(_) if running => return Some(StoreRequest::Load),
            Role::Loading(_) => {}
            Role::Resigned => return None,
            Role::Owner(tenure) => {
                let leaving = !running && (drain_is_over || tenure.window.flying().messages == 0);
                let save_is_due = tenure.checkpoint.due_at().is_some_and(|at| leaving || now >= at);
                // Where a write takes so long that a renewal is always due, the two take turns.
                let yields = std::mem::take(&mut tenure.just_renewed)
                    && (save_is_due || tenure.poison.is_some());
                // A stopping feed publishes nothing, and its last save is fenced by the epoch.
                if running && now >= tenure.lease.renew_at() && !yields {
                    return Some(StoreRequest::Renew(ttl));
                }
                if save_is_due {
                    return tenure.checkpoint.begin_save(now).map(StoreRequest::Save);
                }
                if !leaving {
                    return tenure
                        .poison
                        .clone()
                        .map(|(record, reason)| StoreRequest::Quarantine(record, reason));
                }
            }
        }
        self.role = Role::Resigned;
        Some(StoreRequest::Release)
    }

    fn on_acquired(&mut self, ownership: Ownership, asked_at: Uptime) {
        let Role::Candidate { owner: known, .. } = &self.role else { return };
        let ttl = self.settings.lease_ttl;
        self.role = match ownership {
            Ownership::Sole => Role::Loading(Lease::Sole),
            Ownership::Leased { epoch } => Role::Loading(Lease::Timed { epoch, ttl, asked_at }),
            Ownership::Standby { owner } => {
                if known.as_ref() != Some(&owner) {
                    self.events.push_back(Event::Standby { owner: owner.clone() });
                }
                Role::Candidate {
                    ask_at: self.now + (ttl / 8).min(LONGEST_STANDBY_WAIT),
                    owner: Some(owner),
                }
            }
        };
    }

    fn on_loaded(&mut self, state: Option<ResumeState>) {
        let Role::Loading(lease) = self.role else { return };
        let epoch = match lease {
            Lease::Timed { epoch, .. } => epoch,
            Lease::Sole => state.as_ref().map_or(0, |state| state.version.epoch).saturating_add(1),
        };
        self.events.extend(state.as_ref().map(|state| Event::Resumed(state.progress.clone())));
        self.role = Role::Owner(Box::new(Tenure {
            lease,
            reader: Reader::new(state.clone(), &self.settings, self.seed, self.now),
            window: Window::new(self.settings.ordering),
            checkpoint: Checkpoint::new(state, epoch, self.settings.checkpoint_interval, self.now),
            poison: None,
            reported_stall: None,
            just_renewed: false,
        }));
    }

    fn on_done(&mut self, request: StoreRequest, asked_at: Uptime) {
        let Role::Owner(tenure) = &mut self.role else { return };
        match request {
            StoreRequest::Renew(_) => {
                tenure.lease.renewed(asked_at);
                tenure.just_renewed = true;
            }
            StoreRequest::Save(state) => {
                if tenure.checkpoint.saved(self.now) {
                    self.events.push_back(Event::Started(state.progress));
                }
            }
            StoreRequest::Quarantine(record, reason) => {
                tenure.poison = None;
                tenure.window.pass_over_poison();
                tenure.checkpoint.record_settled();
                self.counters.quarantined += 1;
                self.events.push_back(Event::Quarantined { record, reason });
            }
            StoreRequest::Acquire(_) | StoreRequest::Load | StoreRequest::Release => {}
        }
    }

    fn on_store_fault(&mut self, request: &StoreRequest, fault: Fault) {
        match (fault.class(), &mut self.role) {
            // A lease that could not be released runs out by itself.
            (_, Role::Resigned) => self.events.push_back(Event::Error(fault)),
            (FaultClass::Deposed, role) => {
                *role = Role::Candidate { ask_at: self.now, owner: None };
                self.link.abandon();
                self.store_retry.failed(fault.clone(), self.now);
                self.events.push_back(Event::Error(fault));
            }
            (FaultClass::Transient, role) => {
                match (request, role) {
                    (StoreRequest::Save(_), Role::Owner(tenure)) => tenure.checkpoint.save_failed(),
                    (_, Role::Candidate { owner, .. }) => *owner = None,
                    _ => {}
                }
                self.store_retry.failed(fault.clone(), self.now);
                self.events.push_back(Event::Error(fault));
            }
            (_, role) => {
                if let Role::Owner(tenure) = role {
                    tenure.poison = None;
                }
                self.stop(Some(fault));
            }
        }
    }
}
