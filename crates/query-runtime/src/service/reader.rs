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
use super::term::Term;

/// The most runs at once, those that have overstayed their lane included.
pub(super) const MAX_RUNS: usize = 96;
const LANE_WIDTH: usize = 8;
/// A run that takes longer makes way for the next.
const QUICK: Duration = Duration::from_millis(50);
/// An external feed tells of no new view and no new index, so the queries that those can affect
/// run this often.
const CATALOG_RECHECK: Duration = Duration::from_secs(5);
/// Nothing shows that an external feed has stopped, so every query runs at least this often.
const EXTERNAL_RECHECK: Duration = Duration::from_secs(60);

/// Queries that used half their time or more wait for each other, and for no other.
struct Lanes {
    quick: Semaphore,
    slow: Semaphore,
    all: Semaphore,
}

pub(super) async fn run_queries(term: &Arc<Term>) -> Infallible {
    let [quick, slow, all] = [LANE_WIDTH, LANE_WIDTH, MAX_RUNS].map(Semaphore::new);
    let lanes = Arc::new(Lanes { quick, slow, all });
    // One task for each group of identical queries at most.
    let mut running = JoinSet::new();
    loop {
        term.board.wait(Engine::next_run_at).await;
        while running.try_join_next().is_some() {}
        while let Some(run) = term.board.ask(Engine::poll_run) {
            let (term, lanes) = (term.clone(), lanes.clone());
            running.spawn(async move {
                let (Reading { outcome, is_collection }, took) = execute(&term, &lanes, &run).await;
                let recheck = (!term.setup.has_own_feed).then(|| {
                    let depends_on_catalog = !is_collection || run.find.depends_on_indexes();
                    if depends_on_catalog { CATALOG_RECHECK } else { EXTERNAL_RECHECK }
                });
                term.board.tell(|engine, now| {
                    engine.finished(&run, outcome, took, now);
                    recheck.inspect(|wait| engine.run_again_at(&run, now + *wait));
                });
            });
        }
    }
}

async fn execute(term: &Term, lanes: &Lanes, run: &Run) -> (Reading, Duration) {
    if let Err(fault) = term.feeds.ready(&run.find.namespace.database).await {
        let fix = fault.fix().map(|fix| format!("; {fix}")).unwrap_or_default();
        let failure = Failure::new(Code::FeedFailed, format!("{fault}{fix}"));
        return (Outcome::Failed(failure).into(), Duration::ZERO);
    }
    let is_slow = run.last_took >= term.setup.policy.limits.max_run_time / 2;
    let lane = if is_slow { &lanes.slow } else { &lanes.quick }.acquire().await;
    let _place = lanes.all.acquire().await;
    let make_way = async {
        sleep(QUICK).await;
        let _kept = lane.ok().filter(|_| is_slow);
        std::future::pending().await
    };
    let started = Instant::now();
    let reading = tokio::select! {
        reading = read(&term.setup, run, term.max_result_size) => reading,
        never = make_way => never,
    };
    let status = &mut term.setup.handle.state().status;
    status.runs += 1;
    status.run_failures +=
        u64::from(!matches!(reading.outcome, Outcome::Rows(_) | Outcome::RowsWithoutSnapshot(_)));
    (reading, started.elapsed())
}
