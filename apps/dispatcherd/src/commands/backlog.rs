//! How far a saved position is behind, found by reading from it as the feed would.

use std::time::Duration;

use bson::DateTime;
use dispatcher_core::{Entry, Fault, FaultClass, Position, Source};

/// An old position may need a long scan of the oplog, which a report does not wait for.
const SEARCH_TIME: Duration = Duration::from_secs(5);

pub(super) enum Backlog {
    /// Nothing is undelivered.
    Empty,
    /// What is undelivered is no older than this.
    Since(DateTime),
    /// The history is gone, for this reason.
    Lost(Fault),
}

pub(super) async fn behind(source: &mut impl Source, from: &Position) -> Result<Backlog, Fault> {
    match search(source, from).await {
        Err(fault) if fault.class() == FaultClass::PositionLost => Ok(Backlog::Lost(fault)),
        result => result,
    }
}

/// Zero if `earlier` is not.
pub(super) fn between(earlier: DateTime, later: DateTime) -> Duration {
    later.checked_duration_since(earlier).unwrap_or_default()
}

async fn search(source: &mut impl Source, from: &Position) -> Result<Backlog, Fault> {
    let present = source.now().await?.time;
    source.open(from).await?;
    let deadline = tokio::time::Instant::now() + SEARCH_TIME;
    let mut reached = from.time;
    while let Ok(entries) = tokio::time::timeout_at(deadline, source.read(1)).await {
        for entry in entries? {
            match entry {
                Entry::Position(position) => reached = position.time,
                Entry::Document(commit) => {
                    // The writer's clock counts only where it agrees with the server's order.
                    let made = commit.get_datetime("createDateTime").unwrap_or(DateTime::MIN);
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
