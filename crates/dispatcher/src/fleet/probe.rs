//! Whether an instance reaches MongoDB and the broker.

use std::time::Duration;

use dispatcher_config::{Target, Verdict};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::adapters::PublisherCheck;
use crate::feeds::Feeds;

/// Each test logs in to the broker, so its result is used for a while.
const RESULT_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Probe(Mutex<Option<(Instant, Vec<&'static str>)>>);

impl Probe {
    /// A feed that works shows that both servers do.
    pub(super) async fn problems(
        &self,
        config: &Feeds,
        has_working_feed: bool,
    ) -> Vec<&'static str> {
        if has_working_feed {
            return Vec::new();
        }
        let mut last = self.0.lock().await;
        if let Some((_, problems)) = last.as_ref().filter(|(at, _)| at.elapsed() < RESULT_LIFETIME)
        {
            return problems.clone();
        }
        let (mongodb, broker) = tokio::join!(config.mongo.deployment(), reaches_publishers(config));
        let problems = [
            mongodb.is_err().then_some("it cannot use MongoDB"),
            (!broker).then_some("it cannot connect to the broker"),
        ];
        last.insert((Instant::now(), problems.into_iter().flatten().collect())).1.clone()
    }
}

async fn reaches_publishers(config: &Feeds) -> bool {
    let mut tried = Vec::new();
    for feed in config.with_examples() {
        let kind = std::mem::discriminant(&feed.publisher);
        if tried.contains(&kind) {
            continue;
        }
        tried.push(kind);
        match feed.check_publisher(&Target::Feed, PublisherCheck::Server).await {
            Ok(finding) if finding.as_ref().is_none_or(|it| it.result != Verdict::Fail) => {}
            _ => return false,
        }
    }
    true
}
