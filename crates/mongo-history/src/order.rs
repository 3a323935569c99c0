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
use crate::commit::{Positions, ScannedCommit, StreamPosition};
use crate::index::Index;
use crate::span::Span;

const CACHE_ENTRIES: NonZeroUsize = NonZeroUsize::new(28_000).unwrap();
const LOOKUP_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct StreamOrder {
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

impl StreamOrder {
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
        page.iter().filter_map(|(_, at)| at.stream.as_ref()).all(|stream| {
            let previous = last.insert(&stream.key, stream.sequence);
            previous.unwrap_or_else(|| self.sent_through(stream)) >= stream.sequence - 1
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
        let Some((_, start)) = page.first() else { return Ok(()) };
        let (mut seen, mut branches) = (HashSet::new(), Vec::new());
        for stream in page.iter().filter_map(|(_, at)| at.stream.as_ref()) {
            let (id, previous) = (&stream.id, stream.sequence - 1);
            if seen.insert(&stream.key) && self.sent_through(stream) < previous {
                branches.push(doc! { "streamId": { "$eq": id }, "commitSequence": previous });
            }
        }
        // Planning an `$or` costs more with each branch.
        for branches in branches.chunks(100) {
            let find = doc! {
                "filter": { "$or": branches }, "projection": Positions::projection(),
                "batchSize": 101, "singleBatch": true,
            };
            for found in commits.open(&mut self.lookup, Index::Stream, find).await? {
                let at = Positions::of(&found);
                if scope.is_passed(&found, &at, start) {
                    self.mark_sent(&at);
                }
            }
        }
        Ok(())
    }

    /// The filter for the commits that must be sent before the one at `next`, if there are any.
    pub(crate) async fn unsent_predecessors(
        &mut self,
        commits: &mut Collection,
        scope: &Scope,
        next: &Positions,
    ) -> Result<Option<Document>, Fault> {
        let Some(stream) = &next.stream else { return Ok(None) };
        let sent_through = self.sent_through(stream);
        if sent_through >= stream.sequence - 1 {
            return Ok(None);
        }
        let after = |sequence: i64| {
            let between = doc! { "$gt": sequence, "$lt": stream.sequence };
            doc! { "streamId": { "$eq": &stream.id }, "commitSequence": between }
        };
        let find = doc! {
            "filter": after(sent_through), "sort": { "commitSequence": -1 },
            "projection": Positions::projection(), "batchSize": 4,
        };
        let mut earlier = commits.open(&mut self.lookup, Index::Stream, find).await?;
        let mut lowest = None;
        loop {
            for found in &earlier {
                let at = Positions::of(found);
                if scope.is_passed(found, &at, next) {
                    self.lookup.close();
                    break;
                }
                lowest = at.stream.or(lowest);
            }
            if !self.lookup.is_open() {
                return Ok(lowest.map(|lowest| after(lowest.sequence - 1)));
            }
            earlier = commits.more(&mut self.lookup, LOOKUP_BYTES).await?;
        }
    }

    /// Records that the commit at these positions and all its predecessors are sent.
    pub(crate) fn mark_sent(&mut self, at: &Positions) {
        let Some(stream) = &at.stream else { return };
        let sent = self.sent_through.get_or_insert_mut(self.hasher.hash_one(&stream.key), || -1);
        *sent = stream.sequence.max(*sent);
    }

    pub(crate) fn mark_sent_early(&mut self, commit: &RawDocument) {
        if let Some(id) = DocumentId::of(commit) {
            self.sent_early.put(id, ());
        }
    }

    /// Whether `commit`, which the scan has reached, was already sent as a predecessor.
    pub(crate) fn take_early(&mut self, commit: &RawDocument) -> bool {
        !self.sent_early.is_empty()
            && DocumentId::of(commit).is_some_and(|id| self.sent_early.pop(&id).is_some())
    }

    fn sent_through(&self, stream: &StreamPosition) -> i64 {
        self.sent_through.peek(&self.hasher.hash_one(&stream.key)).copied().unwrap_or(-1)
    }
}

impl Scope {
    /// Whether a scan that is at `now` has passed `commit`, which is at `at`. Commits at the same
    /// scan position come in no known order, so they count as still ahead.
    fn is_passed(&self, commit: &RawDocument, at: &Positions, now: &Positions) -> bool {
        let is_waiting = self.backdated.as_ref().is_some_and(|all| all.is_waiting(commit));
        !is_waiting && (at.scan < now.scan || self.span.begins_after(at.scan))
    }
}
