//! Runs the queries that are due.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::Fault;
use dispatcher_query::engine::{Engine, Outcome, Run};
use dispatcher_query::{Code, Failure};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::read::{Reader, Reading};
use super::session::LeaderSession;

/// The most runs at once, including the long runs that have given their permit back.
pub(super) const MAX_RUNS: usize = 96;
const PERMITS: usize = 8;
/// A run that takes longer gives its permit to the next run.
const QUICK_RUN: Duration = Duration::from_millis(50);
/// An external feed tells of no new view and no new index, so the queries that those can affect
/// run this often.
const CATALOG_RECHECK: Duration = Duration::from_secs(5);
/// Nothing shows that an external feed has stopped, so every query runs at least this often.
const EXTERNAL_RECHECK: Duration = Duration::from_secs(60);

/// Queries that used half their time or more wait for each other, and for no other.
struct RunLimits {
    quick: Semaphore,
    slow: Semaphore,
    all: Semaphore,
    /// For the quick runs that read beyond their first batch.
    large: Semaphore,
}

/// There is one task for each group of identical queries at most.
pub(super) async fn run_queries(session: &Arc<LeaderSession>) -> Result<Infallible, Fault> {
    let [quick, slow, all, large] = [PERMITS, PERMITS, MAX_RUNS, PERMITS].map(Semaphore::new);
    let limits = Arc::new(RunLimits { quick, slow, all, large });
    let start = |run| answer(session.clone(), limits.clone(), run);
    session.engine.spawn_each(Engine::next_run_at, Engine::poll_run, start).await
}

async fn answer(session: Arc<LeaderSession>, limits: Arc<RunLimits>, run: Run) {
    let (Reading { outcome, is_collection }, took) = execute(&session, &limits, &run).await;
    let recheck = (!session.setup.has_own_feed).then(|| {
        let depends_on_catalog = !is_collection || run.find.depends_on_indexes();
        if depends_on_catalog { CATALOG_RECHECK } else { EXTERNAL_RECHECK }
    });
    let has_rows = matches!(outcome, Outcome::Rows(_) | Outcome::RowsWithoutSnapshot(_));
    let error = session.engine.update(|engine, now| {
        let error = engine.finished(&run, outcome, took, now);
        recheck.inspect(|wait| engine.run_again_at(&run, now + *wait));
        error
    });
    let handle = &session.setup.handle;
    handle.state().status.run_failures += u64::from(!has_rows || error.is_some());
    if error == Some(Code::MemoryLimitReached) {
        handle.warn(
            &Fault::transient("a query gets no result, because all results together are too large")
                .with_fix(
                    "raise limits.max_total_result_size, or see `queryd list` for large results",
                ),
        );
    }
}

async fn execute(session: &LeaderSession, limits: &RunLimits, run: &Run) -> (Reading, Duration) {
    if let Err(fault) = session.feeds.ready(&run.find.namespace.database).await {
        let fix = fault.fix().map(|fix| format!("; {fix}")).unwrap_or_default();
        let failure = Failure::new(Code::FeedFailed, format!("{fault}{fix}"));
        return (Outcome::Failed(failure).into(), Duration::ZERO);
    }
    let is_slow = run.last_took >= session.setup.policy.limits.max_run_time / 2;
    let permit = if is_slow { &limits.slow } else { &limits.quick }.acquire().await;
    let _overall = limits.all.acquire().await;
    let release_permit = async {
        sleep(QUICK_RUN).await;
        let _kept = permit.ok().filter(|_| is_slow);
        std::future::pending().await
    };
    let started = Instant::now();
    let mut reader = Reader {
        setup: &session.setup,
        run,
        max_size: session.max_result_size,
        large: (!is_slow).then_some(&limits.large),
        waited: Duration::ZERO,
    };
    let reading = tokio::select! {
        // Boxed, so that the thousands of tasks that wait for a permit stay small.
        reading = Box::pin(reader.read()) => reading,
        never = release_permit => never,
    };
    session.setup.handle.state().status.runs += 1;
    (reading, started.elapsed().saturating_sub(reader.waited))
}
