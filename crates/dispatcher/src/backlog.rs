//! What a feed would do with its checkpoint, found by reading from it as the feed would.

use std::time::Duration;

use dispatcher_core::bson::DateTime;
use dispatcher_core::{
    Beginning, Commit, Entry, Fault, FaultClass, Position, Progress, ResumeState, Source,
};

use crate::feed::Feed;

/// An old position may need a long scan of the oplog, which a report does not wait for.
const SEARCH_TIME: Duration = Duration::from_secs(5);

pub(crate) enum Backlog {
    /// Nothing is undelivered.
    Empty,
    /// What is undelivered is no older than this.
    Since(DateTime),
    /// A replay is under way.
    Replaying,
    /// The history is gone for this reason, and the feed will recover by itself.
    Lost(Fault),
}

/// Fails with the fault that would halt the feed, if there is one.
pub(crate) async fn backlog_of(
    feed: &Feed,
    source: &mut impl Source,
    state: &ResumeState,
) -> Result<Backlog, Fault> {
    let backlog = match &state.progress {
        Progress::Live(position) => search(source, position).await,
        Progress::Replay(_) if feed.publishes_changes() => Ok(Backlog::Replaying),
        Progress::Replay(replay) => source.open_replay(replay).await.map(|()| Backlog::Replaying),
        _ => Err(Fault::position_lost("the checkpoint holds no position")),
    };
    match backlog {
        Err(why) if why.class() == FaultClass::PositionLost => {
            plan(&Beginning::after_loss(state, feed.settings.replay_lookback), feed, source)
                .await?;
            Ok(Backlog::Lost(why))
        }
        backlog => backlog,
    }
}

/// Where the feed would begin, or the fault that would halt it.
pub(crate) async fn plan(
    beginning: &Beginning,
    feed: &Feed,
    source: &mut impl Source,
) -> Result<Progress, Fault> {
    let progress = beginning.decide(beginning.survey(source).await?, &feed.settings)?;
    // Only the scan itself finds out whether it can keep the order of an outbox.
    if let (Progress::Replay(replay), Some(_)) = (&progress, &feed.outbox) {
        source.open_replay(replay).await?;
    }
    Ok(progress)
}

/// Zero if `earlier` is not.
pub(crate) fn between(earlier: DateTime, later: DateTime) -> Duration {
    later.checked_duration_since(earlier).unwrap_or_default()
}

async fn search(source: &mut impl Source, from: &Position) -> Result<Backlog, Fault> {
    let present = source.now().await?.time;
    // A snapshot's documents say nothing about how far behind the changes are.
    let mut from = from.clone();
    from.history.snapshots = None;
    source.open(&from).await?;
    let deadline = tokio::time::Instant::now() + SEARCH_TIME;
    let mut reached = from.time;
    while let Ok(entries) = tokio::time::timeout_at(deadline, source.read(1)).await {
        for entry in entries? {
            match entry {
                Entry::Position(position) => reached = position.time,
                Entry::Document(commit) => {
                    // The writer's clock counts only where it agrees with the server's order.
                    let made = Commit::read(&commit).created().unwrap_or(DateTime::MIN);
                    return Ok(Backlog::Since(made.max(reached.to_datetime())));
                }
                _ => {}
            }
        }
        if reached >= present {
            return Ok(Backlog::Empty);
        }
    }
    Ok(Backlog::Since(reached.to_datetime()))
}
