//! Stores how each running feed is doing, for `status --watch`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::Report;
use dispatcher_core::bson::DateTime;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::shared::Shared;
use crate::feed::Feed;

const INTERVAL: Duration = Duration::from_secs(2);
/// When more reports than this have changed, they take turns.
const MAX_WRITES: usize = 100;
const CONCURRENCY: usize = 8;

struct Reporter {
    feed: Arc<Feed>,
    run: u64,
    published: u64,
    latest: Report,
    stored: Report,
    stored_at: Instant,
}

pub(super) async fn write_reports(shared: &Shared) -> Infallible {
    let (mut reporters, mut sampled_at) = (HashMap::new(), Instant::now());
    loop {
        sleep(INTERVAL).await;
        let elapsed = std::mem::replace(&mut sampled_at, Instant::now()).elapsed();
        reporters = sample(shared, reporters, elapsed);
        let mut due = Vec::from_iter(reporters.values_mut().filter(|it| it.latest != it.stored));
        due.sort_by_key(|reporter| reporter.stored_at);
        due.truncate(MAX_WRITES);
        let writes = Vec::from_iter(due.into_iter().map(Reporter::write));
        stream::iter(writes).buffer_unordered(CONCURRENCY).count().await;
    }
}

fn sample(
    shared: &Shared,
    mut earlier: HashMap<String, Reporter>,
    elapsed: Duration,
) -> HashMap<String, Reporter> {
    let (slots, now) = (shared.slots(), DateTime::now());
    let runs = slots.all.iter().filter_map(|(id, slot)| Some((id, slot.run.as_ref()?)));
    let reporters = runs.filter(|(_, run)| !run.is_stopping).filter_map(|(id, run)| {
        let status = Some(run.handle.status()).filter(|status| status.leader)?;
        let known = earlier.remove_entry(id).filter(|(_, reporter)| reporter.run == run.number);
        let (id, mut reporter) = known.unwrap_or_else(|| {
            let (latest, stored, stored_at) = (Report::IDLE, Report::IDLE, Instant::now());
            let (feed, published) = (Arc::clone(&run.feed), status.published);
            (id.clone(), Reporter { feed, run: run.number, published, latest, stored, stored_at })
        });
        let published =
            status.published - std::mem::replace(&mut reporter.published, status.published);
        reporter.latest =
            reporter.latest.next(&status, published as f64 / elapsed.as_secs_f64(), now);
        Some((id, reporter))
    });
    reporters.collect()
}

impl Reporter {
    async fn write(&mut self) {
        self.stored_at = Instant::now();
        match self.feed.new_store().report(&self.latest).await {
            Ok(()) => self.stored = self.latest.clone(),
            // The feed uses the same document, and reports its failures.
            Err(fault) => tracing::debug!(feed = self.feed.name, "{fault}"),
        }
    }
}
