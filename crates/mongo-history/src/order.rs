//! Keeps each stream in `commitSequence` order where the scan's own order disagrees.
//!
//! Before a commit goes out, so must each earlier one of its stream that the scan has yet to reach.
//! Looking back ends at the first commit that the scan has passed, since that one had the same care.
//! Forgetting anything here costs a query or a duplicate, and never the order.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

use bson::{Document, RawDocument, doc};
use dispatcher_core::{DocumentId, Fault};

use crate::backdated::Backdated;
use crate::collection::{Collection, Index, Query};
use crate::commit::{self, Listed, Place};
use crate::cursor::ScanCursor;
use crate::span::Span;

/// Each memory holds between this many entries and twice as many.
const GENERATION: usize = 14_000;
const LOOKUP_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Order {
    lookup: Query,
    hasher: RandomState,
    /// For each stream, the highest sequence with nothing owed at or below it.
    cleared: Recent<u64, i64>,
    /// Commits that went out ahead of their turn, and are passed over when it comes.
    pulled: Recent<DocumentId, ()>,
}

/// The commits that a scan gives.
#[derive(Debug)]
pub(crate) struct Scope {
    pub(crate) span: Span,
    /// Those from before the span, until they have gone out.
    pub(crate) backdated: Option<Backdated>,
}

#[derive(Debug)]
struct Recent<K, V> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl Order {
    pub(crate) fn new(commits: &Collection) -> Self {
        Self {
            lookup: commits.query(),
            hasher: RandomState::new(),
            cleared: Recent::new(),
            pulled: Recent::new(),
        }
    }

    /// Whether each commit of `page` is its stream's first, or follows a commit that has been sent
    /// or comes earlier in `page`.
    pub(crate) fn knows_predecessors(&self, page: &[Listed]) -> bool {
        let mut last = HashMap::new();
        page.iter().filter_map(|commit| commit.place.as_ref()).all(|place| {
            let key = self.key(place);
            let previous = last.insert(key, place.sequence).unwrap_or_else(|| self.cleared(key));
            previous >= place.sequence - 1
        })
    }

    /// Learns in one query, for the streams that `page` meets first, whether the scan has passed
    /// their previous commit. It nearly always has.
    pub(crate) async fn prepare(
        &mut self,
        commits: &mut Collection,
        scope: &Scope,
        page: &[Listed],
    ) -> Result<(), Fault> {
        let Some(start) = page.first().map(|first| first.rank) else { return Ok(()) };
        let mut met = HashMap::new();
        let mut previous = Vec::new();
        for place in page.iter().filter_map(|commit| commit.place.as_ref()) {
            let key = self.key(place);
            if met.insert(key, ()).is_none() && self.cleared(key) < place.sequence - 1 {
                previous.push(doc! { "streamId": { "$eq": &place.stream }, "commitSequence": place.sequence - 1 });
            }
        }
        // Planning an `$or` costs more with each branch.
        for branches in previous.chunks(100) {
            let find = doc! { "filter": { "$or": branches }, "projection": commit::fields(), "batchSize": 101, "singleBatch": true };
            for found in commits.open(&mut self.lookup, Index::Stream, find).await? {
                if let Some(place) =
                    commit::place(&found).filter(|_| scope.is_passed(&found, start))
                {
                    self.clear(&place);
                }
            }
        }
        Ok(())
    }

    /// The filter for the commits that must go out before `commit`, if there are any.
    pub(crate) async fn owed_before(
        &mut self,
        commits: &mut Collection,
        scope: &Scope,
        commit: &Listed,
    ) -> Result<Option<Document>, Fault> {
        let Some(ref place @ Place { ref stream, sequence, .. }) = commit.place else {
            return Ok(None);
        };
        let cleared = self.cleared(self.key(place));
        if cleared >= sequence - 1 {
            return Ok(None);
        }
        let between = |above: i64| doc! { "streamId": { "$eq": stream }, "commitSequence": { "$gt": above, "$lt": sequence } };
        let find = doc! { "filter": between(cleared), "sort": { "commitSequence": -1 }, "projection": commit::fields(), "batchSize": 4 };
        let (rank, mut lowest) = (commit.rank, None);
        let mut earlier = commits.open(&mut self.lookup, Index::Stream, find).await?;
        loop {
            let owed = earlier.iter().take_while(|found| !scope.is_passed(found, rank)).count();
            lowest = earlier[..owed].iter().rev().find_map(|found| commit::place(found)).or(lowest);
            if owed < earlier.len() || !self.lookup.is_open() {
                self.lookup.close();
                return Ok(lowest.map(|lowest: Place| between(lowest.sequence - 1)));
            }
            earlier = commits.more(&mut self.lookup, LOOKUP_BYTES).await?;
        }
    }

    /// Notes that `commit` goes out, with all that was owed before it.
    pub(crate) fn sent(&mut self, commit: &Listed) {
        if let Some(place) = &commit.place {
            self.clear(place);
        }
    }

    pub(crate) fn sent_early(&mut self, commit: &RawDocument) {
        if let Some(id) = DocumentId::of(commit) {
            self.pulled.insert(id, ());
        }
    }

    /// Whether `commit`, whose turn has come, has already gone out.
    pub(crate) fn take_early(&mut self, commit: &RawDocument) -> bool {
        !self.pulled.is_empty() && DocumentId::of(commit).is_some_and(|id| self.pulled.remove(&id))
    }

    fn clear(&mut self, place: &Place) {
        let key = self.key(place);
        self.cleared.insert(key, self.cleared(key).max(place.sequence));
    }

    fn cleared(&self, key: u64) -> i64 {
        self.cleared.get(&key).copied().unwrap_or(-1)
    }

    fn key(&self, place: &Place) -> u64 {
        self.hasher.hash_one(&place.key)
    }
}

impl Scope {
    /// Commits of equal rank come in no known order, so they count as still ahead.
    fn is_passed(&self, commit: &RawDocument, cursor: ScanCursor) -> bool {
        let rank = commit::rank(commit);
        let is_waiting = self.backdated.as_ref().is_some_and(|all| all.is_waiting(commit));
        !is_waiting && (rank < cursor || self.span.begins_after(rank))
    }
}

impl<K: Hash + Eq, V> Recent<K, V> {
    fn new() -> Self {
        Self { young: HashMap::new(), old: HashMap::new() }
    }

    fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    fn insert(&mut self, key: K, value: V) {
        if self.young.len() >= GENERATION {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(key, value);
    }

    fn remove(&mut self, key: &K) -> bool {
        self.young.remove(key).or(self.old.remove(key)).is_some()
    }

    fn is_empty(&self) -> bool {
        self.young.is_empty() && self.old.is_empty()
    }
}
