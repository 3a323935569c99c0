//! Watching and stopping the service from outside.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use dispatcher_amqp_link::Publisher;
use dispatcher_core::{Fault, Phase};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::engine::SharedEngine;

/// A reply that is unconfirmed for this long counts as not taken, and the service as stalled.
pub(super) const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);
/// Covers the engine's longest pause after a late reply, and the timeout of the next reply.
const LATE_REPLY_MEMORY: Duration = Duration::from_secs(30);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
const MAX_WARNINGS: usize = 16;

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
    /// What the service is doing. Unlike a feed, the service has no replay phase.
    pub phase: Phase,
    /// Why it is connecting, stalled or halted, where that is known.
    pub reason: Option<Fault>,
    /// Whether this instance is the active one.
    pub leader: bool,
    /// The registered queries; 0 unless this instance is active.
    pub queries: usize,
    /// The memory that their results take, as it counts towards `max_total_result_size`.
    pub result_bytes: usize,
    /// Changes received from the feed.
    pub changes: u64,
    /// Queries sent to MongoDB.
    pub runs: u64,
    /// Reads of changed documents, to find the queries that they affect.
    pub lookups: u64,
    /// Query runs that failed or were interrupted.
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
    pub(super) request_fault: Option<Fault>,
    /// The publisher of the replies, while this instance is active. A handle can outlive a service
    /// that was dropped, and must not keep its connection open.
    pub(super) publisher: Weak<Publisher>,
    /// The engine, while this instance is active.
    pub(super) engine: Weak<SharedEngine>,
    /// The routing key and the time of the last reply that timed out, until the broker answers for that key.
    pub(super) late_reply: Option<(Arc<str>, Instant)>,
    warnings: BTreeMap<String, Instant>,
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
        if let Some(engine) = state.engine.upgrade() {
            status.result_bytes = engine.inspect(|engine, _| engine.total_size());
        }
        status.feeds =
            state.feeds.iter().map(|(name, feed)| (name.clone(), feed.status())).collect();
        if let (Phase::Live, Some(why)) =
            (status.phase, state.reply_fault().or(state.request_fault.clone()))
        {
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
            (state.status.queries, state.publisher, state.engine) = (0, Weak::new(), Weak::new());
            (state.request_fault, state.late_reply) = (None, None);
        }
    }

    pub(super) async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stop.run_until_cancelled(work).await
    }

    /// Logs a fault, unless it or too many others were logged recently.
    pub(super) fn warn(&self, fault: &Fault) {
        let warnings = &mut self.state().warnings;
        warnings.retain(|_, at| at.elapsed() < WARNING_INTERVAL);
        if warnings.len() < MAX_WARNINGS && !warnings.contains_key(fault.message()) {
            warnings.insert(fault.message().into(), Instant::now());
            tracing::warn!(fix = fault.fix(), "{fault}");
        }
    }
}

impl State {
    /// Why some replies are not reaching their clients.
    fn reply_fault(&self) -> Option<Fault> {
        let publisher = self.publisher.upgrade()?;
        let is_stalled = publisher.unconfirmed_for().is_some_and(|time| time > CONFIRM_TIMEOUT)
            || self.late_reply.as_ref().is_some_and(|(_, at)| at.elapsed() < LATE_REPLY_MEMORY);
        let stall = is_stalled.then(|| {
            Fault::transient("the broker has stopped confirming replies")
                .with_fix(
                    "check the broker for a memory or disk alarm, or a queue that does not answer",
                )
                .with_summary(
                    "the broker has stopped confirming replies; look for a memory or disk alarm",
                )
        });
        stall.or_else(|| publisher.outage().map(Fault::from))
    }
}
