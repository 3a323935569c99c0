//! The groups of one collection, and which of them a change makes run.
//!
//! A change that rules a group out must not be missed by that group's next result:
//!
//! - A run that starts after the change reads at or after [`Collection::latest`].
//! - A run that is under way may give a document that the change has outdated. The ids that change
//!   meanwhile are therefore remembered, and compared with the new result.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bson::{Bson, RawDocument, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::raw::Fields;

use super::lookups::Lookups;
use super::work::{CollationLookup, DocumentLookup, GroupId, Lookup, Run};
use crate::change::{Operation, Write};
use crate::matching::{Contents, IdHash, Matcher};
use crate::{Find, Namespace};

const MAX_RECENT_IDS: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct Collection {
    /// The time of the latest write.
    pub(super) latest: Option<Timestamp>,
    /// By the identity of their query.
    groups: BTreeMap<Vec<u8>, GroupId>,
    matcher: Matcher,
    collation: Collation,
    lookups: Lookups,
    running: BTreeSet<GroupId>,
    /// While a run is under way, the number of the last change to each document.
    recent: HashMap<IdHash, u64>,
    /// `recent` lacks the changes up to this number.
    forgotten: u64,
    /// The number of the last write.
    last_write: u64,
}

/// What is known of the collection's default collation.
#[derive(Debug, Default, PartialEq)]
enum Collation {
    #[default]
    Wanted,
    /// By the lookup with this number.
    Asked(u64),
    /// The lookup failed or found no collection. The next write repeats it, since an external feed
    /// does not report new collections.
    Unknown,
    Simple,
    Other,
}

impl Collection {
    /// Gives the group of the query, which is `new` unless an identical query is here.
    pub(super) fn add(&mut self, new: GroupId, find: &Find) -> GroupId {
        *self.groups.entry(find.identity().unwrap_or_default()).or_insert_with(|| {
            self.matcher.insert(new, find);
            new
        })
    }

    pub(super) fn remove(&mut self, group: GroupId, find: &Find) {
        self.groups.remove(&find.identity().unwrap_or_default());
        self.matcher.remove(group);
        self.forget_run(group);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub(super) fn is_by_value(&self, group: GroupId) -> bool {
        self.collation != Collation::Other && self.matcher.is_by_value(group)
    }

    /// The name may now stand for another collection. Gives all groups, which must run.
    pub(super) fn redefined(&mut self) -> BTreeSet<GroupId> {
        self.collation = Collation::Wanted;
        self.lookups.clear();
        self.groups.values().copied().collect()
    }

    /// Gives the groups that must run. A lookup may add others.
    pub(super) fn written(&mut self, write: &Write, number: u64) -> BTreeSet<GroupId> {
        (self.latest, self.last_write) = (self.latest.max(Some(write.time)), number);
        if self.collation == Collation::Unknown {
            self.collation = Collation::Wanted;
        }
        let touched = write.paths.as_deref();
        let Some(id) = write.id.as_ref().filter(|_| self.collation == Collation::Simple) else {
            return self.matcher.queries_using(touched).into_iter().collect();
        };
        let mut groups = BTreeSet::from_iter(self.matcher.queries_holding(id.hash, touched));
        if write.operation != Operation::Insert {
            self.remember(id.hash, number);
            groups.extend(self.matcher.counts_it_may_leave(write.before.as_deref(), touched));
        }
        if write.operation == Operation::Delete {
            return groups;
        }
        groups.extend(self.matcher.unconditional_queries_for(touched));
        if groups.len() == self.matcher.len() || !self.matcher.needs_document(touched) {
            return groups;
        }
        if let Some(document) = self.document_after(write) {
            groups.extend(self.matcher.queries_it_may_enter(Some(document), touched));
        } else if !self.lookups.push(number, id, touched) {
            self.lookups.clear();
            groups.extend(self.matcher.queries_it_may_enter(None, None));
        }
        groups
    }

    pub(super) fn next_lookup(&mut self, namespace: Namespace, number: u64) -> Option<Lookup> {
        if self.collation == Collation::Wanted {
            self.collation = Collation::Asked(number);
            return Some(Lookup::Collation(CollationLookup { namespace, number }));
        }
        let filter = doc! { "_id": { "$in": self.lookups.ask(number)? } };
        let fields = self.matcher.tested_fields().into_iter().chain(["_id"]);
        let projection = fields.map(|name| (name.to_owned(), Bson::Int32(1))).collect();
        let after = self.latest;
        Some(Lookup::Documents(DocumentLookup { namespace, filter, projection, after, number }))
    }

    pub(super) fn collation_found(&mut self, number: u64, is_simple: Option<bool>) {
        if self.collation == Collation::Asked(number) {
            self.collation = match is_simple {
                Some(true) => Collation::Simple,
                Some(false) => Collation::Other,
                None => Collation::Unknown,
            };
        }
    }

    /// Gives the groups that must run, each with the number of the change that is the cause.
    pub(super) fn documents_found(
        &mut self,
        number: u64,
        documents: Option<&[RawDocumentBuf]>,
    ) -> BTreeMap<GroupId, u64> {
        self.lookups.answer(number, documents, &self.matcher)
    }

    pub(super) fn run_started(&mut self, group: GroupId) {
        self.running.insert(group);
    }

    /// Takes what the new answer is made of, if there is one. Says whether a change that was ruled
    /// out during the run may have outdated that answer.
    pub(super) fn run_ended(&mut self, run: &Run, contents: Option<Contents>) -> bool {
        let is_later = |change: u64| change > run.last_change;
        let is_outdated = match (&contents, self.matcher.contents(run.group)) {
            (Some(new @ Contents::Ids(_)), Some(old)) => new.ids_not_in(old).any(|id| {
                is_later(self.forgotten) || self.recent.get(&id).copied().is_some_and(is_later)
            }),
            (Some(new), Some(old)) => new != old && is_later(self.last_write),
            _ => false,
        };
        if let Some(contents) = contents {
            self.matcher.set_contents(run.group, contents);
        }
        self.forget_run(run.group);
        is_outdated
    }

    /// The document after the write, or enough of it for every condition.
    fn document_after<'a>(&self, write: &'a Write) -> Option<&'a RawDocument> {
        let after = write.after.as_deref()?;
        let has = |field: &str| Fields::of(after).flatten().any(|(it, _)| it == field.as_bytes());
        let is_whole = write.operation != Operation::Update;
        (is_whole || self.matcher.tested_fields().into_iter().all(has)).then_some(after)
    }

    fn remember(&mut self, id: IdHash, change: u64) {
        if self.recent.len() == MAX_RECENT_IDS {
            self.recent.clear();
            self.forgotten = change;
        } else if !self.running.is_empty() {
            self.recent.insert(id, change);
        }
    }

    fn forget_run(&mut self, group: GroupId) {
        if self.running.remove(&group) && self.running.is_empty() {
            self.recent = HashMap::new();
        }
    }
}
