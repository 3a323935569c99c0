//! The writes since a replay's boundary that would put its scan out of order.
//!
//! A scan that reads a later snapshot than the boundary's can see two such things. One is a stream's
//! deletion, without the commits before it. The other is a new commit that a slow clock has dated
//! where the scan has already been, which the scan would treat as sent. The live history gives both
//! in order after the replay, so the scan leaves the stream to it from that commit on.

use std::collections::HashMap;

use bson::RawDocument;
use dispatcher_core::{
    ClusterTime, CollectionId, Entry, Fault, FaultClass, Position, Source, StreamKey,
};

use crate::commit::{self, Positions};
use crate::span::ScanProgress;

const READ_BYTES: usize = 256 << 10;
/// The most that the streams' ids may take, with `ENTRY_BYTES` for each.
const MAX_BYTES: usize = 32 << 20;
const ENTRY_BYTES: usize = 64;

#[derive(Debug)]
pub(crate) struct LaterWrites {
    /// The boundary, until the live history has been opened there.
    unopened: Option<Position>,
    /// Every write before this time is known. `None` if the live history has lost the boundary:
    /// what followed is then left to another replay, whose boundary is later than this scan.
    known_until: Option<ClusterTime>,
    /// For each stream, the lowest sequence that is left to the live history.
    streams: HashMap<StreamKey, i64>,
    bytes: usize,
    /// Whether the collection itself has been dropped, renamed or replaced.
    pub(crate) has_collection_gone: bool,
}

impl LaterWrites {
    pub(crate) fn since(boundary: &Position) -> Self {
        Self {
            unopened: Some(boundary.clone()),
            known_until: Some(boundary.time),
            streams: HashMap::new(),
            bytes: 0,
            has_collection_gone: false,
        }
    }

    /// Whether the live history has been read at all.
    pub(crate) fn has_begun(&self) -> bool {
        self.unopened.is_none()
    }

    /// Reads the live history on, until it is past `time`. `scan` is `None` once the scan has ended.
    pub(crate) async fn catch_up(
        &mut self,
        live: &mut impl Source,
        time: ClusterTime,
        scan: Option<ScanProgress>,
    ) -> Result<(), Fault> {
        while self.known_until.is_some_and(|known| known <= time) {
            match self.read(live).await {
                Err(fault) if fault.class() == FaultClass::PositionLost => self.known_until = None,
                entries => self.note(&entries?, time, scan),
            }
            if self.bytes > MAX_BYTES {
                return Err(Fault::position_lost(
                    "too many streams were deleted or given backdated commits during the replay",
                ));
            }
        }
        Ok(())
    }

    /// Whether the scan leaves this commit to the live history.
    pub(crate) fn is_deferred(&self, commit: &RawDocument) -> bool {
        !self.streams.is_empty()
            && Positions::of(commit).stream.is_some_and(|stream| {
                self.streams.get(&stream.key).is_some_and(|lowest| stream.sequence >= *lowest)
            })
    }

    async fn read(&mut self, live: &mut impl Source) -> Result<Vec<Entry>, Fault> {
        if let Some(boundary) = self.unopened.take() {
            live.open(&boundary).await?;
        }
        live.read(READ_BYTES).await
    }

    fn note(&mut self, entries: &[Entry], time: ClusterTime, scan: Option<ScanProgress>) {
        // The scan can pass any commit that is too new for its snapshot.
        let is_visible = matches!(entries.last(), Some(Entry::Position(last)) if last.time <= time);
        let scan = scan.map(|scan| if is_visible { scan } else { scan.to_end() });
        for entry in entries {
            match entry {
                Entry::Position(position) => {
                    self.known_until = Some(position.time);
                    self.has_collection_gone |= matches!(
                        position.history.collection,
                        CollectionId::Missing | CollectionId::Replaced
                    );
                }
                Entry::Document(commit) => {
                    let at = Positions::of(commit);
                    let Some((stream, scan)) = at.stream.zip(scan) else { continue };
                    if commit::is_deletion(commit) {
                        self.defer(stream.key, 0);
                    } else if scan.has_reached(at.scan) {
                        self.defer(stream.key, stream.sequence);
                    }
                }
                _ => {}
            }
        }
    }

    fn defer(&mut self, stream: StreamKey, from: i64) {
        let lowest = self.streams.entry(stream).or_insert_with_key(|key| {
            self.bytes += key.text().len() + ENTRY_BYTES;
            from
        });
        *lowest = from.min(*lowest);
    }
}
