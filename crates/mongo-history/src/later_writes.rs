//! The writes since a replay's boundary that would put its scan out of order.
//!
//! A scan that reads a later snapshot than the boundary's can see two such things. One is a stream's
//! deletion, without the commits before it. The other is a new commit that a slow clock has dated
//! where the scan has already been, which the scan would treat as sent. The live history gives both
//! in order after the replay, so the scan leaves the stream to it from that commit on.

use std::collections::HashMap;

use bson::RawDocument;
use dispatcher_core::{ClusterTime, Entry, Fault, Position, Source, StreamKey};

use crate::commit::{self, Positions};
use crate::since_boundary::SinceBoundary;
use crate::span::ScanProgress;

/// The most that the streams' ids may take, with `ENTRY_BYTES` for each.
const MAX_BYTES: usize = 32 << 20;
const ENTRY_BYTES: usize = 64;

#[derive(Debug)]
pub(crate) struct LaterWrites {
    pub(crate) history: SinceBoundary,
    /// For each stream, the lowest sequence that is left to the live history.
    streams: HashMap<StreamKey, i64>,
    bytes: usize,
}

impl LaterWrites {
    pub(crate) fn since(boundary: &Position) -> Self {
        Self { history: SinceBoundary::new(boundary), streams: HashMap::new(), bytes: 0 }
    }

    /// Reads the live history on, until it is past `time`.
    pub(crate) async fn catch_up(
        &mut self,
        live: &mut impl Source,
        time: ClusterTime,
        scan: ScanProgress,
    ) -> Result<(), Fault> {
        while let Some(entries) = self.history.next(live, time).await? {
            self.note(&entries, time, scan);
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

    fn note(&mut self, entries: &[Entry], time: ClusterTime, scan: ScanProgress) {
        // The scan can pass any commit that is too new for its snapshot.
        let is_visible = matches!(entries.last(), Some(Entry::Position(last)) if last.time <= time);
        let scan = if is_visible { scan } else { scan.to_end() };
        for entry in entries {
            let Entry::Document(commit) = entry else { continue };
            let at = Positions::of(commit);
            let Some(stream) = at.stream else { continue };
            if commit::is_deletion(commit) {
                self.defer(stream.key, 0);
            } else if scan.has_reached(at.scan) {
                self.defer(stream.key, stream.sequence);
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
