//! How the feed is doing, as operators see it.

use std::time::Duration;

use bson::DateTime;

use super::link::PUBLISHER_FAILED;
use super::stall::Stall;
use super::state::{LeaderSession, Machine, Role, RunState};
use super::turn::Turn;
use crate::{Fault, Phase, Progress, Status, Uptime};

/// A feed has stalled once a failing store or an unfinished deletion has held its checkpoint back
/// for this long.
const UNSAVED_TIME: Duration = Duration::from_secs(10);
/// A feed has stalled once it has waited this long for other feeds to free memory.
const MEMORY_WAIT_TIME: Duration = Duration::from_secs(15);

impl Machine {
    /// The state and the counters. `clock` is the time of day, from which lag is measured.
    pub fn status(&self, now: Uptime, clock: DateTime) -> Status {
        let (phase, reason) = self.phase(now);
        let mut status = Status { phase, reason, ..self.counters.clone() };
        if let Some(session) = self.session() {
            status.leader = self.lease.is_held(now);
            status.in_flight = session.scheduler.in_flight().messages;
            status.checkpoint_age = session.checkpoint.saved_at().map(|at| now.saturating_sub(at));
            status.snapshot =
                session.settled().and_then(|state| state.progress.snapshots()?.progress());
            status.position = match session.checkpoint.settled().map(|state| &state.progress) {
                Some(Progress::Live(position)) => Some(position.time),
                _ => None,
            };
            status.lag = session.lag(now, clock);
        }
        status
    }

    fn phase(&self, now: Uptime) -> (Phase, Option<Fault>) {
        match &self.run_state {
            RunState::Running => {}
            RunState::Stopping { halt, .. } | RunState::Ended { halt, .. } => {
                return (if halt.is_some() { Phase::Halted } else { Phase::Stopped }, halt.clone());
            }
        }
        let store_fault = summarized(self.store_retry.fault(), "cannot use the checkpoint's store");
        let session = match &self.role {
            Role::Owner(session) => session,
            Role::Candidate if self.lease.other_owner().is_some() => return (Phase::Standby, None),
            Role::Candidate if self.lease.is_paused() => return (Phase::Paused, None),
            _ => return (Phase::Connecting, store_fault),
        };
        let source_fault =
            summarized(session.reader.retry().fault(), "cannot read from the source");
        let Some(saved_at) = session.checkpoint.saved_at() else {
            return (Phase::Connecting, source_fault.or(store_fault));
        };
        let refusal = self.link.refusal().filter(|_| session.has_freed_memory);
        // A source that is opened again to share memory has not failed.
        if !session.reader.is_open() && !session.reader.has_ended() && !session.shares_memory() {
            (Phase::Connecting, source_fault)
        } else if !self.link.is_up() {
            (Phase::Connecting, summarized(self.link.fault(), PUBLISHER_FAILED))
        } else if !self.lease.is_held(now) {
            (Phase::Stalled, store_fault.or_else(|| Some(lease_lapsed())))
        } else if store_fault.is_some() && now >= saved_at + UNSAVED_TIME {
            (Phase::Stalled, store_fault)
        } else if session.deletions.waiting_since().is_some_and(|at| now >= at + UNSAVED_TIME) {
            let fault = summarized(session.deletions.fault(), "cannot delete delivered documents");
            (Phase::Stalled, fault.or_else(|| Some(slow_deletion())))
        } else if let Some(stall) = Stall::find(&session.scheduler, &self.link, now) {
            (Phase::Stalled, Some(stall.into_fault()))
        } else if let Some(refusal) = refusal {
            (Phase::Stalled, Some(refusal.clone()))
        } else if source_fault.is_some() {
            // Opening proves little. Only a read shows that the source works again.
            (Phase::Connecting, source_fault)
        } else if session.turn.waiting_since().is_some_and(|at| now >= at + MEMORY_WAIT_TIME) {
            (Phase::Stalled, Some(no_memory()))
        } else if session.checkpoint.is_replaying() {
            (Phase::Replaying, None)
        } else {
            (Phase::Live, None)
        }
    }
}

impl LeaderSession {
    fn lag(&self, now: Uptime, clock: DateTime) -> Duration {
        // A position's time is cut to whole seconds.
        let age = |time: Option<DateTime>| {
            let age = time.map(|time| clock.saturating_duration_since(time));
            age.unwrap_or_default().saturating_sub(Duration::from_secs(1))
        };
        let since =
            |time: Option<Uptime>| time.map_or(Duration::ZERO, |time| now.saturating_sub(time));
        match self.scheduler.oldest() {
            Some((read_at, time)) => since(Some(read_at)).max(age(time)),
            // The next record has been dropped from memory, and follows the settled position.
            None if self.shares_memory() => {
                let settled = self.checkpoint.settled().and_then(|state| state.progress.time());
                since(self.turn.waiting_since()).max(age(settled))
            }
            // A feed that cannot delete stops reading.
            None if self.deletions.is_full() => since(self.deletions.waiting_since()),
            None => since(self.reader.unhealthy_since(now)),
        }
    }

    /// Whether it has dropped records to share memory, and has yet to get past them.
    fn shares_memory(&self) -> bool {
        self.has_freed_memory || !matches!(self.turn, Turn::Unneeded)
    }
}

fn summarized(fault: Option<&Fault>, kind: &'static str) -> Option<Fault> {
    fault.map(|fault| fault.clone().or_summary(kind))
}

fn lease_lapsed() -> Fault {
    Fault::transient("the lease could not be renewed in time, so publishing waits")
        .with_fix(
            "check that the replica set which holds the checkpoint has a primary, and that most \
             of its members are up",
        )
        .with_summary("the lease could not be renewed in time")
}

fn slow_deletion() -> Fault {
    Fault::transient("MongoDB is slow to delete the delivered documents")
        .with_fix("check MongoDB's load, and that most members of the replica set are up")
        .with_summary("MongoDB is slow to delete the delivered documents")
}

fn no_memory() -> Fault {
    Fault::transient("a large record waits for memory that other feeds hold")
        .with_fix(
            "repair the feeds that the log reports as stalled, or raise \
             limits.max_in_flight_bytes",
        )
        .with_summary("a large record waits for memory that other feeds hold")
}
