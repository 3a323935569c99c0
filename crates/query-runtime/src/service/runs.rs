//! Runs the queries that are due.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_query::engine::{Engine, Outcome, Run};
use dispatcher_query::{Code, Failure};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::read::{Reading, read};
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
}

pub(super) async fn run_queries(session: &Arc<LeaderSession>) -> Infallible {
    let [quick, slow, all] = [PERMITS, PERMITS, MAX_RUNS].map(Semaphore::new);
    let limits = Arc::new(RunLimits { quick, slow, all });
    // One task for each group of identical queries at most.
    let mut running = JoinSet::new();
    loop {
        session.engine.wait(Engine::next_run_at).await;
        while running.try_join_next().is_some() {}
        while let Some(run) = session.engine.inspect(Engine::poll_run) {
            let (session, limits) = (session.clone(), limits.clone());
            running.spawn(async move {
                let (Reading { outcome, is_collection }, took) =
                    execute(&session, &limits, &run).await;
                let recheck = (!session.setup.has_own_feed).then(|| {
                    let depends_on_catalog = !is_collection || run.find.depends_on_indexes();
                    if depends_on_catalog { CATALOG_RECHECK } else { EXTERNAL_RECHECK }
                });
                session.engine.update(|engine, now| {
                    engine.finished(&run, outcome, took, now);
                    recheck.inspect(|wait| engine.run_again_at(&run, now + *wait));
                });
            });
        }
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
    let reading = tokio::select! {
        reading = read(&session.setup, run, session.max_result_size) => reading,
        never = release_permit => never,
    };
    let status = &mut session.setup.handle.state().status;
    status.runs += 1;
    status.run_failures +=
        u64::from(!matches!(reading.outcome, Outcome::Rows(_) | Outcome::RowsWithoutSnapshot(_)));
    (reading, started.elapsed())
}
