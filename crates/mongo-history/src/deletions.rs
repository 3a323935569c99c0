//! The streams that have been deleted since a replay's boundary.
//!
//! A scan that reads a later snapshot than the boundary's sees such a stream's deletion, and not
//! the commits before it. Those are still in the live history, which gives them in order after the
//! replay. So the scan leaves the whole stream to it.

use std::collections::HashSet;

use bson::{Bson, RawDocument};
use dispatcher_core::{ClusterTime, CollectionId, Entry, Fault, FaultClass, Position, Source};

use crate::commit;

const READ_BYTES: usize = 256 << 10;
/// The most that the streams' ids may take, with `ENTRY_BYTES` for each.
const MOST_BYTES: usize = 32 << 20;
const ENTRY_BYTES: usize = 64;

#[derive(Debug)]
pub(crate) struct Deletions {
    /// The boundary, until the live history has been opened there.
    unopened: Option<Position>,
    /// Every deletion before this time is known. `None` if the live history has lost the boundary:
    /// what followed is then left to another replay, whose boundary is later than this scan.
    known_until: Option<ClusterTime>,
    streams: HashSet<String>,
    bytes: usize,
    /// Whether the collection itself has been dropped, renamed or replaced.
    pub(crate) has_collection_gone: bool,
}

impl Deletions {
    pub(crate) fn since(boundary: &Position) -> Self {
        Self {
            unopened: Some(boundary.clone()),
            known_until: Some(boundary.time),
            streams: HashSet::new(),
            bytes: 0,
            has_collection_gone: false,
        }
    }

    /// Whether the live history has been read at all.
    pub(crate) fn has_begun(&self) -> bool {
        self.unopened.is_none()
    }

    /// Reads the live history on, until it is past `time`.
    pub(crate) async fn learn(
        &mut self,
        live: &mut impl Source,
        time: ClusterTime,
    ) -> Result<(), Fault> {
        while self.known_until.is_some_and(|known| known <= time) {
            match self.read(live).await {
                Err(fault) if fault.class() == FaultClass::PositionLost => self.known_until = None,
                result => result?,
            }
            if self.bytes > MOST_BYTES {
                return Err(Fault::position_lost(
                    "too many streams were deleted during the replay",
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn remove_from(&self, entries: &mut Vec<Entry>) {
        if !self.streams.is_empty() {
            entries.retain(|entry| match entry {
                Entry::Document(commit) => {
                    stream(commit).is_none_or(|id| !self.streams.contains(&id))
                }
                _ => true,
            });
        }
    }

    async fn read(&mut self, live: &mut impl Source) -> Result<(), Fault> {
        if let Some(boundary) = self.unopened.take() {
            live.open(&boundary).await?;
        }
        for entry in live.read(READ_BYTES).await? {
            match entry {
                Entry::Position(position) => {
                    self.known_until = Some(position.time);
                    self.has_collection_gone |= matches!(
                        position.history.collection,
                        CollectionId::Missing | CollectionId::Replaced
                    );
                }
                Entry::Document(commit) if commit::is_deletion(&commit) => {
                    let Some(id) = stream(&commit) else { continue };
                    self.bytes += id.len() + ENTRY_BYTES;
                    self.streams.insert(id);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// MongoDB takes equal numbers for the same stream, whatever their types.
fn stream(commit: &RawDocument) -> Option<String> {
    Some(match commit::place(commit)?.stream {
        Bson::Int32(number) => number.to_string(),
        Bson::Int64(number) => number.to_string(),
        Bson::Double(number) => number.to_string(),
        other => format!("{other:?}"),
    })
}
