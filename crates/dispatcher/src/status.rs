//! Each feed as MongoDB shows it, whether or not it runs.

use std::time::Duration;

use dispatcher_core::bson::DateTime;
use dispatcher_core::{Beginning, Fault, FaultClass, SnapshotProgress};

use crate::adapters::StoredCheckpoint;
use crate::backlog::{Backlog, backlog_of, between, plan};
use crate::feed::Feed;
use crate::feeds::Feeds;

/// What [`Feeds::status`] found for one feed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FeedStatus {
    /// The feed's name.
    pub feed: String,
    /// The instance that holds its lease.
    pub owner: Option<String>,
    /// One of `new`, `live`, `stopped`, `saved`, `replaying`, `replay-pending`, `lost`, `paused`,
    /// `halted` and `unknown`.
    pub phase: &'static str,
    /// The time of its checkpoint.
    pub position: Option<DateTime>,
    /// The age of its oldest undelivered commit.
    pub lag: Option<Duration>,
    /// The span of oplog before its position, if the user may read that.
    pub oplog_headroom: Option<Duration>,
    /// How many of its records are in quarantine.
    pub quarantined: Option<u64>,
    /// How far its snapshot has come, if one is under way or requested.
    pub snapshot: Option<SnapshotProgress>,
    /// Why it has halted or would halt, or why the rest could not be found.
    pub error: Option<Fault>,
}

impl Feeds {
    /// Each feed's owner, position and lag. It needs no broker.
    pub async fn status(&self) -> Result<Vec<FeedStatus>, Fault> {
        let sharded = self.mongo.deployment().await?.sharded;
        // Neither a router nor a user with the least privileges can read the oplog.
        let oldest = if sharded { None } else { self.mongo.oplog_start().await.ok() };
        let oldest = oldest.map(|time| time.to_datetime());
        let statuses = self.for_each(|feed| FeedStatus::read(feed, oldest)).await;
        let mut all = Vec::from_iter(statuses.into_iter().map(|(_, status)| status));
        all.extend(self.refused.iter().cloned().map(|(feed, fault)| FeedStatus {
            feed,
            phase: "halted",
            error: Some(fault),
            ..FeedStatus::default()
        }));
        Ok(all)
    }
}

impl FeedStatus {
    async fn read(feed: &Feed, oldest: Option<DateTime>) -> Self {
        let mut status = Self { feed: feed.name.clone(), phase: "unknown", ..Self::default() };
        let saved = match feed.new_store().inspect().await {
            Ok(saved) => saved,
            Err(fault) => return Self { error: Some(fault), ..status },
        };
        let (halt, is_paused) =
            (saved.halt_fault().filter(|_| saved.state.is_ok()), saved.is_paused);
        status.error = status.fill(feed, saved, oldest).await.err();
        // What would halt the feed now matters more than what did.
        if halt.is_some() && status.phase != "halted" {
            (status.phase, status.error) = ("halted", halt);
        }
        if is_paused && status.owner.is_none() {
            status.phase = "paused";
        }
        status
    }

    async fn fill(
        &mut self,
        feed: &Feed,
        saved: StoredCheckpoint,
        oldest: Option<DateTime>,
    ) -> Result<(), Fault> {
        let (mut store, mut source) = (feed.new_store(), feed.new_source());
        (self.owner, self.quarantined) = (saved.owner, Some(saved.quarantined));
        let Some(state) = saved.state? else {
            let begins = plan(&Beginning::new_feed(feed.settings.start), feed, &mut source).await;
            self.phase = "new";
            return begins.map(drop).inspect_err(|fault| self.note_failure(fault));
        };
        if feed.publishes_changes() {
            let (saved, requests) = (state.progress.snapshots(), store.snapshot_requests().await?);
            let mut all = saved.cloned().unwrap_or_default();
            let waiting = requests.iter().filter(|request| request.is_waiting(saved));
            waiting.for_each(|request| all.add(request.collection.as_deref()));
            self.snapshot = all.progress();
        }
        self.position = state.progress.time();
        self.lag = self.position.map(|time| between(time, saved.now));
        let needed = state.progress.position();
        self.oplog_headroom =
            oldest.zip(needed).map(|(oldest, needed)| between(oldest, needed.time.to_datetime()));
        let backlog = backlog_of(feed, &mut source, &state).await;
        let backlog = backlog.inspect_err(|fault| self.note_failure(fault))?;
        self.phase = match (&backlog, &self.owner, feed.store.collection()) {
            (Backlog::Lost(_), ..) => "lost",
            (Backlog::Replaying, Some(_), _) => "replaying",
            (Backlog::Replaying, None, _) => "replay-pending",
            (_, Some(_), _) => "live",
            (_, None, Some(_)) => "stopped",
            // A file has no lease, so it does not tell whether the feed runs.
            (_, None, None) => "saved",
        };
        match backlog {
            Backlog::Empty => self.lag = Some(Duration::ZERO),
            Backlog::Since(time) => self.lag = Some(between(time, saved.now)),
            Backlog::Replaying | Backlog::Lost(_) => {}
        }
        Ok(())
    }

    fn note_failure(&mut self, fault: &Fault) {
        if fault.class() == FaultClass::Fatal {
            self.phase = "halted";
        }
    }
}
