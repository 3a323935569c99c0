//! `status`: each feed as MongoDB shows it.

use std::time::Duration;

use bson::DateTime;
use dispatcher_core::{Beginning, Fault, FaultClass, Progress};
use dispatcher_daemon::{Error, report};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::backlog::{Backlog, behind, between, plan};
use super::{AT_ONCE, of_feed};
use crate::adapters::{AnySource, AnyStore};
use crate::cli::Format;
use crate::config::{Checkpoint, Feed, Setup};

#[derive(Default)]
struct Row<'a> {
    feed: &'a str,
    owner: Option<String>,
    phase: &'static str,
    position: Option<DateTime>,
    lag: Option<Duration>,
    headroom: Option<Duration>,
    quarantined: Option<u64>,
    error: Option<Fault>,
}

pub(super) async fn status(setup: &Setup, format: Format) -> Result<(), Error> {
    let sharded = setup.mongo.deployment().await?.sharded;
    // Neither a router nor a user with the least privileges can read the oplog.
    let oldest = if sharded { None } else { setup.mongo.oplog_start().await.ok() };
    let oldest = oldest.map(|time| time.to_datetime());
    let mut work = Vec::new();
    for feed in &setup.feeds {
        let (source, store) =
            (AnySource::new(&setup.mongo, feed)?, AnyStore::new(&setup.mongo, feed)?);
        work.push(Row::read(feed, source, store, oldest));
    }
    let rows: Vec<Row> = stream::iter(work).buffered(AT_ONCE).collect().await;
    report::print(&if format.json {
        report::json(rows.iter().map(Row::json).collect::<Vec<_>>())
    } else {
        let headings =
            ["FEED", "OWNER", "PHASE", "POSITION", "LAG", "OPLOG HEADROOM", "QUARANTINED"];
        report::titled(headings, rows.iter().map(Row::cells))
    })?;
    let failure = rows.iter().find_map(|row| Some(of_feed(row.feed, row.error.as_ref()?)));
    failure.map_or(Ok(()), Err)
}

impl<'a> Row<'a> {
    async fn read(
        feed: &'a Feed,
        source: AnySource,
        store: AnyStore,
        oldest: Option<DateTime>,
    ) -> Self {
        let mut row = Self { feed: &feed.name, phase: "unknown", ..Self::default() };
        row.error = row.fill(feed, source, store, oldest).await.err();
        row
    }

    async fn fill(
        &mut self,
        feed: &Feed,
        mut source: AnySource,
        store: AnyStore,
        oldest: Option<DateTime>,
    ) -> Result<(), Fault> {
        let saved = store.inspect().await?;
        (self.owner, self.quarantined) = (saved.owner, Some(saved.quarantined));
        let Some(state) = saved.state? else {
            let begins = plan(&Beginning::new_feed(feed.settings.start), feed, &mut source).await;
            self.phase = "new";
            return begins.map(drop).inspect_err(|fault| self.note_failure(fault));
        };
        self.position = state.progress.time();
        self.lag = self.position.map(|time| between(time, saved.now));
        let needed = match &state.progress {
            Progress::Live(position) => Some(position),
            Progress::Replay(replay) => Some(&replay.boundary),
            _ => None,
        };
        self.headroom =
            oldest.zip(needed).map(|(oldest, needed)| between(oldest, needed.time.to_datetime()));
        let backlog = behind(feed, &mut source, &state).await;
        let backlog = backlog.inspect_err(|fault| self.note_failure(fault))?;
        self.phase = match (&backlog, &self.owner, &feed.checkpoint) {
            (Backlog::Lost(_), ..) => "lost",
            (Backlog::Replaying, Some(_), _) => "replaying",
            (Backlog::Replaying, None, _) => "replay-pending",
            (_, Some(_), _) => "live",
            (_, None, Checkpoint::Document { .. }) => "stopped",
            // A file has no lease, so it does not tell whether the feed runs.
            (_, None, Checkpoint::File(_)) => "saved",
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

    fn cells(&self) -> [String; 7] {
        [
            Some(self.feed.to_owned()),
            self.owner.clone(),
            Some(self.phase.to_owned()),
            self.position.map(report::time),
            self.lag.map(report::span),
            self.headroom.map(report::span),
            self.quarantined.map(|count| count.to_string()),
        ]
        .map(Option::unwrap_or_default)
    }

    fn json(&self) -> Value {
        json!({
            "feed": self.feed,
            "owner": self.owner,
            "phase": self.phase,
            "position": self.position.map(report::time),
            "lag_seconds": self.lag.map(|lag| lag.as_secs()),
            "oplog_headroom_seconds": self.headroom.map(|headroom| headroom.as_secs()),
            "quarantined": self.quarantined,
            "error": self.error.as_ref().map(Fault::message),
        })
    }
}
