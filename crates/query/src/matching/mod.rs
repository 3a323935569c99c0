//! Works out which queries of a collection a write can affect.
//!
//! A result changes only if a document in it changes, or if another document now matches the
//! filter. MongoDB computes every result: this module only rules queries out, and only where that is
//! certain. It compares text by its bytes, so it does not apply under a collation.

mod condition;
mod fields;
mod id;
mod index;
mod key;
mod values;

use std::collections::{BTreeSet, HashMap};

use bson::RawDocument;

use self::condition::Condition;
use self::fields::{PathCounts, UsedPaths};
pub(crate) use self::id::{IdHash, LookupId};
use self::index::ConditionIndex;
pub(crate) use self::index::QueryId;
use self::values::DocumentValues;
use crate::Find;

/// The fields that a write touches, or `None` for all.
pub(crate) type Touched<'a> = Option<&'a [String]>;

/// What a query's present result is made of.
#[derive(Debug, PartialEq)]
pub(crate) enum Contents {
    /// The documents with these ids, in the order of the hashes. A count has none.
    Ids(Vec<IdHash>),
    /// Any document may be in it, or may be why the query has failed.
    Unknown,
    /// It was read with no snapshot, so an update of any indexed field may have hidden a document.
    WithoutSnapshot,
}

/// The queries of one collection.
#[derive(Debug, Default)]
pub(crate) struct Matcher {
    queries: HashMap<QueryId, Entry>,
    /// Finds the queries that have a condition.
    index: ConditionIndex,
    /// The paths that those conditions test.
    tested: PathCounts,
    /// The paths that decide whether a document is in the result of a query that has a condition.
    selecting: PathCounts,
    /// The counts that have a condition.
    counts: BTreeSet<QueryId>,
    without_condition: BTreeSet<QueryId>,
    by_id: BTreeSet<(IdHash, QueryId)>,
    without_ids: BTreeSet<QueryId>,
}

#[derive(Debug)]
struct Entry {
    fields: UsedPaths,
    condition: Option<Condition>,
    contents: Contents,
    is_count: bool,
}

impl Matcher {
    pub(crate) fn insert(&mut self, query: QueryId, find: &Find) {
        let (fields, condition) = (UsedPaths::of(find), Condition::of(&find.filter));
        if let Some(condition) = &condition {
            self.index.insert(query, condition);
            self.tested.add(Some(paths(condition)));
            self.selecting.add(fields.selecting());
            self.counts.extend(find.is_count.then_some(query));
        } else {
            self.without_condition.insert(query);
        }
        let contents = Contents::Ids(Vec::new());
        self.queries.insert(query, Entry { fields, condition, contents, is_count: find.is_count });
    }

    pub(crate) fn remove(&mut self, query: QueryId) {
        self.set_contents(query, Contents::Ids(Vec::new()));
        self.counts.remove(&query);
        self.without_condition.remove(&query);
        if let Some(Entry { fields, condition: Some(condition), .. }) = self.queries.remove(&query)
        {
            self.index.remove(query, &condition);
            self.tested.remove(Some(paths(&condition)));
            self.selecting.remove(fields.selecting());
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.queries.len()
    }

    pub(crate) fn contents(&self, query: QueryId) -> Option<&Contents> {
        self.queries.get(&query).map(|entry| &entry.contents)
    }

    pub(crate) fn set_contents(&mut self, query: QueryId, new: Contents) {
        let Some(Entry { contents: old, .. }) = self.queries.get_mut(&query) else { return };
        for id in old.ids_not_in(&new) {
            self.by_id.remove(&(id, query));
        }
        self.by_id.extend(new.ids_not_in(old).map(|id| (id, query)));
        match new {
            Contents::Ids(_) => self.without_ids.remove(&query),
            Contents::Unknown | Contents::WithoutSnapshot => self.without_ids.insert(query),
        };
        *old = new;
    }

    pub(crate) fn is_by_value(&self, query: QueryId) -> bool {
        !self.without_condition.contains(&query) && !self.without_ids.contains(&query)
    }

    /// The top-level fields that [`Self::queries_it_may_enter`] reads.
    pub(crate) fn tested_fields(&self) -> BTreeSet<&str> {
        self.tested.paths().filter_map(|path| path.split('.').next()).collect()
    }

    /// The queries that use a touched field, whichever document was written.
    pub(crate) fn queries_using(&self, touched: Touched<'_>) -> Vec<QueryId> {
        self.filter(self.queries.keys().copied(), |entry| entry.uses(touched))
    }

    /// The queries whose result may have been made from the document with this id.
    pub(crate) fn queries_holding(&self, id: IdHash, touched: Touched<'_>) -> Vec<QueryId> {
        let holders = self.by_id.range((id, 0)..=(id, QueryId::MAX)).map(|(_, query)| query);
        self.filter(holders.chain(&self.without_ids).copied(), |entry| entry.uses(touched))
    }

    /// The counts that may have included a document, given its state `before` if that is known.
    pub(crate) fn counts_it_may_leave(
        &self,
        before: Option<&RawDocument>,
        touched: Touched<'_>,
    ) -> Vec<QueryId> {
        let mut candidates = Vec::from_iter(self.without_condition.iter().copied());
        if !self.counts.is_empty() && self.selecting.are_touched(touched) {
            match before {
                Some(before) => candidates.extend(self.conditions_met_by(before)),
                None => candidates.extend(&self.counts),
            }
        }
        self.filter(candidates, |entry| entry.is_count && entry.fields.touches_selecting(touched))
    }

    /// The queries with no condition whose result a document may enter.
    pub(crate) fn unconditional_queries_for(&self, touched: Touched<'_>) -> Vec<QueryId> {
        self.filter(self.without_condition.iter().copied(), |it| {
            it.fields.touches_selecting(touched)
        })
    }

    /// Whether [`Self::queries_it_may_enter`] can find anything.
    pub(crate) fn needs_document(&self, touched: Touched<'_>) -> bool {
        self.selecting.are_touched(touched)
    }

    /// The queries with a condition whose result a document may enter, given its new state if that is known.
    pub(crate) fn queries_it_may_enter(
        &self,
        document: Option<&RawDocument>,
        touched: Touched<'_>,
    ) -> Vec<QueryId> {
        let may_gain =
            |entry: &Entry| entry.condition.is_some() && entry.fields.touches_selecting(touched);
        match document {
            Some(document) => self.filter(self.conditions_met_by(document), may_gain),
            None => self.filter(self.queries.keys().copied(), may_gain),
        }
    }

    fn conditions_met_by(&self, document: &RawDocument) -> Vec<QueryId> {
        let mut values = DocumentValues::new(document);
        let candidates = self.index.candidates(&mut values).into_iter();
        let condition = |query: &QueryId| self.queries.get(query)?.condition.as_ref();
        candidates.filter(|it| condition(it).is_some_and(|it| it.may_be_met(&mut values))).collect()
    }

    fn filter(
        &self,
        queries: impl IntoIterator<Item = QueryId>,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> Vec<QueryId> {
        queries.into_iter().filter(|it| self.queries.get(it).is_some_and(&is_wanted)).collect()
    }
}

impl Entry {
    fn uses(&self, touched: Touched<'_>) -> bool {
        self.contents == Contents::WithoutSnapshot || self.fields.are_touched(touched)
    }
}

impl Contents {
    pub(crate) fn ids_not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = IdHash> + 'a {
        self.ids().iter().copied().filter(|id| other.ids().binary_search(id).is_err())
    }

    fn ids(&self) -> &[IdHash] {
        if let Self::Ids(ids) = self { ids } else { &[] }
    }
}

fn paths(condition: &Condition) -> impl Iterator<Item = &str> {
    condition.tests().into_iter().map(|(path, _)| path)
}
