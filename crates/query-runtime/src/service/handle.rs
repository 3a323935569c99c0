//! Watching and stopping the service from outside.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dispatcher_core::{Fault, Phase};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const STALL: Duration = Duration::from_secs(10);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);
const MAX_COMPLAINTS: usize = 16;

/// Watches and stops a [`Service`](super::Service).
#[derive(Clone, Debug)]
pub struct Handle {
    state: Arc<Mutex<State>>,
    stop: CancellationToken,
}

/// The service's state and counters at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// What the service is doing. It never replays.
    pub phase: Phase,
    /// Why it is connecting, stalled or halted, where that is known.
    pub reason: Option<Fault>,
    /// Whether this replica is the active one.
    pub leader: bool,
    /// The registered queries; 0 unless this replica is active.
    pub queries: usize,
    /// Changes received from the feed.
    pub changes: u64,
    /// Queries sent to MongoDB.
    pub runs: u64,
    /// Runs that gave no result.
    pub run_failures: u64,
    /// Results, diffs and errors of runs that the broker has confirmed.
    pub replies: u64,
    /// Requests turned down.
    pub refusals: u64,
    /// The service's own change feeds, by database.
    pub feeds: Vec<(String, dispatcher_core::Status)>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) status: Status,
    pub(super) feeds: BTreeMap<String, dispatcher_runtime::Handle>,
    /// Why requests are not being read.
    pub(super) intake_fault: Option<Fault>,
    /// Since when replies have waited with no confirm.
    pub(super) unconfirmed_since: Option<Instant>,
    complaints: BTreeMap<String, Instant>,
}

impl Handle {
    /// Asks the service to stop and hand over. [`Service::run`](super::Service::run) returns
    /// within 10 seconds.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// The state and the counters now.
    pub fn status(&self) -> Status {
        let state = self.state();
        let mut status = state.status.clone();
        status.feeds =
            state.feeds.iter().map(|(name, feed)| (name.clone(), feed.status())).collect();
        let is_stalled = state.unconfirmed_since.is_some_and(|since| since.elapsed() > STALL);
        let stall = is_stalled.then(|| {
            Fault::transient("the broker has stopped confirming replies")
                .with_fix("check the broker for a memory or disk alarm")
                .with_summary(
                    "the broker has stopped confirming replies; look for a memory or disk alarm",
                )
        });
        if let (Phase::Live, Some(why)) = (status.phase, stall.or(state.intake_fault.clone())) {
            (status.phase, status.reason) = (Phase::Stalled, Some(why));
        }
        status
    }

    pub(super) fn new() -> Self {
        Self { state: Arc::default(), stop: CancellationToken::new() }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn enter(&self, phase: Phase, reason: Option<Fault>) {
        let mut state = self.state();
        (state.status.phase, state.status.reason) = (phase, reason);
        state.status.leader = phase == Phase::Live;
        if phase != Phase::Live {
            (state.status.queries, state.unconfirmed_since) = (0, None);
            state.intake_fault = None;
        }
    }

    pub(super) async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stop.run_until_cancelled(work).await
    }

    /// Logs a fault, unless it or too many others were logged of late.
    pub(super) fn complain(&self, fault: &Fault) {
        let complaints = &mut self.state().complaints;
        complaints.retain(|_, at| at.elapsed() < COMPLAINT_INTERVAL);
        if complaints.len() < MAX_COMPLAINTS && !complaints.contains_key(fault.message()) {
            complaints.insert(fault.message().into(), Instant::now());
            tracing::warn!(fix = fault.fix(), "{fault}");
        }
    }
}
