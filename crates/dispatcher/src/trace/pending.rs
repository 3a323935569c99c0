//! Finds out whether a document is still to come, by reading from the checkpoint as the feed would.
//!
//! No time in a document can answer that, since it comes from the writer's clock.

use dispatcher_core::bson::{RawDocument, RawDocumentBuf};
use dispatcher_core::{Entry, Fault, Position, Progress, Replay, Source};

use crate::feed::Feed;

const READ_BYTES: usize = 256 << 10;

/// The first document that the feed has yet to send and that `is_wanted`. `None` proves that no such
/// document was written between `progress` and this call.
pub(super) async fn find_pending(
    feed: &Feed,
    progress: &Progress,
    is_wanted: impl Fn(&RawDocument) -> bool,
) -> Result<Option<RawDocumentBuf>, Fault> {
    let mut source = feed.new_source();
    source.silence();
    let from = match progress {
        Progress::Live(position) => position.clone(),
        Progress::Replay(replay) => match scan(&mut source, replay, &is_wanted).await? {
            Scanned::Found(document) => return Ok(Some(document)),
            Scanned::Ended(boundary) => boundary,
        },
        _ => return Err(Fault::position_lost("the checkpoint holds no position")),
    };
    let present = feed.mongo.deployment().await?.time;
    source.open(&from).await?;
    loop {
        let entries = source.read(READ_BYTES).await?;
        // The writes of a transaction share one time, so only an idle read shows that all have come.
        let is_idle = matches!(entries[..], [Entry::Position(_)]);
        for entry in entries {
            match entry {
                Entry::Document(document) if is_wanted(&document) => return Ok(Some(document)),
                Entry::Position(at) if at.time > present || is_idle && at.time == present => {
                    return Ok(None);
                }
                _ => {}
            }
        }
    }
}

enum Scanned {
    Found(RawDocumentBuf),
    /// Where the live history takes over.
    Ended(Position),
}

async fn scan(
    source: &mut impl Source,
    replay: &Replay,
    is_wanted: &impl Fn(&RawDocument) -> bool,
) -> Result<Scanned, Fault> {
    let mut boundary = replay.boundary.clone();
    source.open_replay(replay).await?;
    loop {
        for entry in source.read(READ_BYTES).await? {
            match entry {
                Entry::Document(document) if is_wanted(&document) => {
                    return Ok(Scanned::Found(document));
                }
                Entry::Position(position) => boundary = position,
                Entry::End => return Ok(Scanned::Ended(boundary)),
                _ => {}
            }
        }
    }
}
