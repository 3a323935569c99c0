//! Missed commits that a scan by time does not reach: those from a writer whose clock is behind,
//! and those with no time at all.
//!
//! Storage order follows insertion and needs no clock. So they are found by reading the collection
//! from its end back to the last commit that was delivered.

use std::collections::{HashSet, VecDeque};

use bson::{Document, RawDocument, doc};
use dispatcher_core::{DocumentId, Fault};

use crate::collection::Collection;
use crate::commit::{self, Positions};
use crate::index::Index;
use crate::span::Span;

/// How far the search goes on past the delivered commit. Secondaries apply inserts in parallel, and
/// can store one a few hundred records away from its order in the oplog.
const MARGIN: usize = 1000;
/// A search keeps the oldest this many, or this many bytes of ids, and the next one finds the rest.
const MAX_IDS: usize = 50 * MARGIN;
const MAX_ID_BYTES: usize = 8 << 20;
/// One query asks for no more than these.
const CHUNK_IDS: usize = 1000;
const CHUNK_BYTES: usize = 1 << 20;
const BATCH_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Backdated {
    /// The collection as it is now, since a search can outlast a snapshot.
    commits: Collection,
    span: Span,
    delivered: DocumentId,
    skipped_through: Option<DocumentId>,
    /// The last commit that was sent, from which the next search continues.
    sent_through: Option<DocumentId>,
    /// The commits that were found and are not sent yet, oldest first.
    found: VecDeque<DocumentId>,
    lookup: HashSet<DocumentId>,
    /// How many of `found` the query in progress asks for.
    chunk: usize,
    /// Whether `found` reaches to the collection's end.
    is_complete: bool,
}

impl Backdated {
    pub(crate) fn new(
        commits: Collection,
        span: Span,
        delivered: DocumentId,
        skipped_through: Option<DocumentId>,
    ) -> Self {
        Self {
            commits,
            span,
            delivered,
            skipped_through,
            sent_through: None,
            found: VecDeque::new(),
            lookup: HashSet::new(),
            chunk: 0,
            is_complete: false,
        }
    }

    /// Whether `commit` is backdated, and may not have been sent yet.
    pub(crate) fn is_waiting(&self, commit: &RawDocument) -> bool {
        DocumentId::of(commit).is_some_and(|id| self.lookup.contains(&id))
    }

    /// Makes the next chunk the same as the last, whose query has failed.
    pub(crate) fn repeat_chunk(&mut self) {
        self.chunk = 0;
    }

    /// Notes that the last chunk has been sent, and gives the filter for the next one, if any.
    pub(crate) async fn next_chunk(&mut self) -> Result<Option<Document>, Fault> {
        for id in self.found.drain(..std::mem::take(&mut self.chunk)) {
            self.lookup.remove(&id);
            self.sent_through = Some(id);
        }
        if self.usable() == 0 && !self.is_complete {
            self.search().await?;
        }
        let (mut ids, mut bytes) = (Vec::new(), 0);
        for id in self.found.iter().take(self.usable().min(CHUNK_IDS)) {
            ids.push(commit::queryable(id).ok_or_else(|| self.unusable_ids())?);
            bytes += id.size();
            if bytes >= CHUNK_BYTES {
                break;
            }
        }
        self.chunk = ids.len();
        Ok((!ids.is_empty()).then(|| doc! { "_id": { "$in": ids } }))
    }

    /// A commit can be stored after its successor, so the last few wait for the next search.
    fn usable(&self) -> usize {
        self.found.len().saturating_sub(if self.is_complete { 0 } else { MARGIN })
    }

    async fn search(&mut self) -> Result<(), Fault> {
        self.found.clear();
        self.is_complete = true;
        let (mut query, mut bytes) = (self.commits.cursor(), 0);
        // How many more to read, once the search has come to where it was last.
        let mut left: Option<usize> = None;
        let find = doc! { "projection": { "token": 1, "createDateTime": 1 }, "batchSize": 101 };
        let mut batch = self.commits.open(&mut query, Index::Newest, find).await?;
        'search: loop {
            for stored in &batch {
                let id = DocumentId::of(stored).ok_or_else(|| self.unusable_ids())?;
                if left == Some(0) || self.skipped_through.as_ref() == Some(&id) {
                    left = Some(0);
                    break 'search;
                }
                let is_known = id == self.delivered || self.sent_through.as_ref() == Some(&id);
                left = left.map(|left| left - 1).or(is_known.then_some(MARGIN));
                if !is_known && self.span.begins_after(Positions::of(stored).scan) {
                    bytes += id.size();
                    self.found.push_front(id);
                }
                while self.found.len() > MAX_IDS || bytes > MAX_ID_BYTES {
                    bytes -= self.found.pop_back().map_or(0, |newest| newest.size());
                    self.is_complete = false;
                }
            }
            if !query.is_open() {
                break;
            }
            batch = self.commits.more(&mut query, BATCH_BYTES).await?;
        }
        if left.is_none() {
            return Err(Fault::position_lost("the last delivered commit is no longer stored"));
        }
        // Each search must get further than the margins that it repeats.
        if !self.is_complete && self.found.len() <= 3 * MARGIN {
            return Err(self.unusable_ids());
        }
        self.lookup = self.found.iter().cloned().collect();
        Ok(())
    }

    fn unusable_ids(&self) -> Fault {
        let collection = &self.commits.catalog;
        Fault::fatal(format!(
            "cannot look up the missed commits of {collection}: their _ids are too long or malformed"
        ))
        .with_fix("run `dispatcherd checkpoint reset --to beginning` to send everything")
    }
}
