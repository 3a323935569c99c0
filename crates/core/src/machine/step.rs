//! One step of the machine: a fact in, and then the actions and the next deadline out.

use super::protocol::{Action, Fact};
use super::stall::Stall;
use super::state::{ACQUIRE_WAIT_ON_STOP, DRAIN_TIME, Machine, Role, RunState, STOP_TIME};
use crate::{Event, Fault, Uptime};

impl Machine {
    /// Takes in one fact.
    pub fn handle(&mut self, fact: Fact, now: Uptime) {
        if self.waits_for_key {
            self.counters.key_wait += now.saturating_sub(self.now);
        }
        self.now = self.now.max(now);
        if matches!(self.run_state, RunState::Ended { .. }) {
            return;
        }
        match fact {
            Fact::Tick => {}
            Fact::Source(call, reply) => self.on_source(call, reply),
            Fact::Store(call, reply) => self.on_store(call, reply),
            Fact::Deleted(call, result) => self.on_deleted(call, result),
            Fact::Link(call, result) => self.on_link(call, result),
            Fact::Outcomes(outcomes) => {
                outcomes.into_iter().for_each(|(tag, outcome)| self.on_outcome(tag, outcome))
            }
            Fact::Rejected(tag, fault) => self.on_rejected(tag, fault),
            Fact::Memory(allowance) => self.allowance = allowance,
            Fact::Broken(fault) => self.stop(Some(fault)),
            Fact::Stop => self.stop(None),
        }
        self.review_comparison();
        self.review_delivery();
        self.review_memory();
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        // Events go first, so that each does not cost a pass over every port.
        self.events
            .pop_front()
            .map(Action::Report)
            .or_else(|| self.poll_publish())
            .or_else(|| self.poll_source())
            .or_else(|| self.poll_delete())
            .or_else(|| self.poll_store())
            .or_else(|| self.poll_connect())
            .or_else(|| self.poll_end())
    }

    /// When the machine next needs a [`Fact::Tick`].
    pub fn poll_deadline(&self) -> Option<Uptime> {
        let stop = match self.run_state {
            RunState::Running => [None; 3],
            RunState::Stopping { since, .. } => {
                [ACQUIRE_WAIT_ON_STOP, DRAIN_TIME, STOP_TIME].map(|wait| Some(since + wait))
            }
            RunState::Ended { .. } => return None,
        };
        let scheduler = self.session().map(|session| &session.scheduler);
        let session = self.session().into_iter().flat_map(|session| {
            let [late, silent] = Stall::deadlines(&session.scheduler);
            let [retry, last_retry] = session.scheduler.retry_deadlines();
            let (read, save) = (session.reader.due_at(), session.checkpoint.due_at());
            [Some(read), session.deletions.due_at(), save, late, silent, retry, last_retry]
        });
        let link = self.link.deadlines(scheduler.and_then(|scheduler| scheduler.oldest_sent_at()));
        let times = stop.into_iter().chain(session).chain(link);
        times
            .flatten()
            .chain([self.store_retry.at(), self.lease.due_at(), self.lease.ends_at()])
            .filter(|at| self.now < *at && *at < Uptime::MAX)
            .min()
    }

    fn poll_end(&mut self) -> Option<Action> {
        let (released, late) = (self.has_released(), self.has_been_stopping_for(STOP_TIME));
        if let RunState::Stopping { halt, .. } = &mut self.run_state
            && (released || late)
        {
            if !released {
                let text = "stopped before the checkpoint's store answered: the next instance \
                            may have to wait for the lease to expire, and may send some messages \
                            again";
                self.events.push_back(Event::Error(Fault::transient(text)));
            }
            self.events.push_back(Event::Stopped);
            self.run_state = RunState::Ended { halt: halt.take(), exited: false };
            self.role = Role::Released;
        }
        if let Some(event) = self.events.pop_front() {
            return Some(Action::Report(event));
        }
        let RunState::Ended { halt, exited: exited @ false } = &mut self.run_state else {
            return None;
        };
        *exited = true;
        Some(Action::Exit(halt.clone().map_or(Ok(()), Err)))
    }
}
