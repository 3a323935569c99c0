//! Keeps each stream in `commitSequence` order where the scan's own order disagrees.
//!
//! Before a commit is sent, so is each earlier commit of its stream that the scan has yet to reach.
//! The search for those ends at the first commit that the scan has passed, whose own predecessors
//! were sent in the same way. An eviction from a cache costs a query or a duplicate, never the order.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;

use bson::{Document, RawDocument, doc};
use dispatcher_core::{DocumentId, Fault};
use dispatcher_mongo_link::Cursor;
use lru::LruCache;

use crate::backdated::Backdated;
use crate::collection::Collection;
use crate::commit::{self, ScannedCommit, StreamPosition};
use crate::cursor::ScanCursor;
use crate::index::Index;
use crate::span::Span;

const CACHE_ENTRIES: NonZeroUsize = NonZeroUsize::new(28_000).unwrap();
const LOOKUP_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Order {
    lookup: Cursor,
    hasher: RandomState,
    /// For each stream, by its key's hash, the sequence up to which every commit has been sent.
    sent_through: LruCache<u64, i64>,
    /// Commits that were sent as predecessors, and are skipped when the scan reaches them.
    sent_early: LruCache<DocumentId, ()>,
}

/// The commits that a scan gives.
#[derive(Debug)]
pub(crate) struct Scope {
    pub(crate) span: Span,
    /// The missed commits from before the span, until they have been sent.
    pub(crate) backdated: Option<Backdated>,
}

impl Order {
    pub(crate) fn new(commits: &Collection) -> Self {
        Self {
            lookup: commits.cursor(),
            hasher: RandomState::new(),
            sent_through: LruCache::sparse(CACHE_ENTRIES),
            sent_early: LruCache::sparse(CACHE_ENTRIES),
        }
    }

    /// Whether each commit of `page` is its stream's first, or follows a commit that has been sent
    /// or comes earlier in `page`.
    pub(crate) fn knows_predecessors(&self, page: &[ScannedCommit]) -> bool {
        let mut last = HashMap::new();
        page.iter().filter_map(|commit| commit.position.as_ref()).all(|position| {
            let key = self.key(position);
            let previous =
                last.insert(key, position.sequence).unwrap_or_else(|| self.sent_through(key));
            previous >= position.sequence - 1
        })
    }

    /// Learns in one query, for the streams that `page` meets first, whether the scan has passed
    /// their previous commit. It nearly always has.
    pub(crate) async fn prepare(
        &mut self,
        commits: &mut Collection,
        scope: &Scope,
        page: &[ScannedCommit],
    ) -> Result<(), Fault> {
        let Some(start) = page.first().map(|first| first.scan_position) else { return Ok(()) };
        let mut seen = HashSet::new();
        let mut previous = Vec::new();
        for position in page.iter().filter_map(|commit| commit.position.as_ref()) {
            let key = self.key(position);
            if seen.insert(key) && self.sent_through(key) < position.sequence - 1 {
                previous.push(doc! { "streamId": { "$eq": &position.stream }, "commitSequence": position.sequence - 1 });
            }
        }
        // Planning an `$or` costs more with each branch.
        for branches in previous.chunks(100) {
            let find = doc! { "filter": { "$or": branches }, "projection": commit::fields(), "batchSize": 101, "singleBatch": true };
            for found in commits.open(&mut self.lookup, Index::Stream, find).await? {
                if let Some(position) =
                    commit::stream_position(&found).filter(|_| scope.is_passed(&found, start))
                {
                    self.mark_sent(&position);
                }
            }
        }
        Ok(())
    }

    /// The filter for the commits that must be sent before `commit`, if there are any.
    pub(crate) async fn unsent_predecessors(
        &mut self,
        commits: &mut Collection,
        scope: &Scope,
        commit: &ScannedCommit,
    ) -> Result<Option<Document>, Fault> {
        let Some(ref position @ StreamPosition { ref stream, sequence, .. }) = commit.position
        else {
            return Ok(None);
        };
        let sent_through = self.sent_through(self.key(position));
        if sent_through >= sequence - 1 {
            return Ok(None);
        }
        let between = |above: i64| doc! { "streamId": { "$eq": stream }, "commitSequence": { "$gt": above, "$lt": sequence } };
        let find = doc! { "filter": between(sent_through), "sort": { "commitSequence": -1 }, "projection": commit::fields(), "batchSize": 4 };
        let (scan_position, mut lowest) = (commit.scan_position, None);
        let mut earlier = commits.open(&mut self.lookup, Index::Stream, find).await?;
        loop {
            let unsent =
                earlier.iter().take_while(|found| !scope.is_passed(found, scan_position)).count();
            lowest = earlier[..unsent]
                .iter()
                .rev()
                .find_map(|found| commit::stream_position(found))
                .or(lowest);
            if unsent < earlier.len() || !self.lookup.is_open() {
                self.lookup.close();
                return Ok(lowest.map(|lowest: StreamPosition| between(lowest.sequence - 1)));
            }
            earlier = commits.more(&mut self.lookup, LOOKUP_BYTES).await?;
        }
    }

    /// Records that `commit` and all its predecessors are sent.
    pub(crate) fn sent(&mut self, commit: &ScannedCommit) {
        if let Some(position) = &commit.position {
            self.mark_sent(position);
        }
    }

    pub(crate) fn sent_early(&mut self, commit: &RawDocument) {
        if let Some(id) = DocumentId::of(commit) {
            self.sent_early.put(id, ());
        }
    }

    /// Whether `commit`, which the scan has reached, was already sent as a predecessor.
    pub(crate) fn take_early(&mut self, commit: &RawDocument) -> bool {
        !self.sent_early.is_empty()
            && DocumentId::of(commit).is_some_and(|id| self.sent_early.pop(&id).is_some())
    }

    fn mark_sent(&mut self, position: &StreamPosition) {
        let key = self.key(position);
        self.sent_through.put(key, self.sent_through(key).max(position.sequence));
    }

    fn sent_through(&self, key: u64) -> i64 {
        self.sent_through.peek(&key).copied().unwrap_or(-1)
    }

    fn key(&self, position: &StreamPosition) -> u64 {
        self.hasher.hash_one(&position.key)
    }
}

impl Scope {
    /// Commits at the same scan position come in no known order, so they count as still ahead.
    fn is_passed(&self, commit: &RawDocument, cursor: ScanCursor) -> bool {
        let scan_position = commit::scan_position(commit);
        let is_waiting = self.backdated.as_ref().is_some_and(|all| all.is_waiting(commit));
        !is_waiting && (scan_position < cursor || self.span.begins_after(scan_position))
    }
}
