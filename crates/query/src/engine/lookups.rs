//! The writes that wait for their document to be read.
//!
//! The read may show a later state than the write left. That is enough, because each later write has
//! a change of its own, and the last of them sees the final state.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use bson::{Bson, RawDocument, RawDocumentBuf};
use dispatcher_core::raw::Fields;

use super::work::GroupId;
use crate::matching::{IdHash, LookupId, Matcher, Touched};

const MAX_WAITING: usize = 10_000;
const MAX_BATCH: usize = 500;
/// An update with a longer list of fields is remembered as touching all.
const MAX_PATH_BYTES: usize = 512;

#[derive(Debug, Default)]
pub(super) struct Lookups {
    waiting: VecDeque<Waiting>,
    /// The number of the lookup that is under way, and its writes.
    asked: Option<(u64, Vec<Waiting>)>,
}

#[derive(Debug)]
struct Waiting {
    change: u64,
    id: LookupId,
    touched: Option<Vec<String>>,
}

impl Lookups {
    /// Says whether there was room.
    pub(super) fn push(&mut self, change: u64, id: &LookupId, touched: Touched<'_>) -> bool {
        if self.waiting.len() == MAX_WAITING {
            return false;
        }
        let bytes = |path: &String| size_of::<String>() + path.len();
        let touched =
            touched.filter(|paths| paths.iter().map(bytes).sum::<usize>() <= MAX_PATH_BYTES);
        self.waiting.push_back(Waiting { change, id: id.clone(), touched: touched.map(Vec::from) });
        true
    }

    /// For when every query is about to run.
    pub(super) fn clear(&mut self) {
        self.waiting = VecDeque::new();
    }

    /// The ids to read, unless there are none or a lookup is under way.
    pub(super) fn ask(&mut self, number: u64) -> Option<Vec<Bson>> {
        if self.asked.is_some() || self.waiting.is_empty() {
            return None;
        }
        let batch = Vec::from_iter(self.waiting.drain(..self.waiting.len().min(MAX_BATCH)));
        let ids = batch.iter().map(|write| write.id.value.clone()).collect();
        self.asked = Some((number, batch));
        Some(ids)
    }

    /// The groups that the documents may enter, each with the number of the last such change.
    pub(super) fn answer(
        &mut self,
        number: u64,
        documents: Option<&[RawDocumentBuf]>,
        matcher: &Matcher,
    ) -> BTreeMap<GroupId, u64> {
        let Some((_, batch)) = self.asked.take_if(|(asked, _)| *asked == number) else {
            return BTreeMap::new();
        };
        let Some(documents) = documents else {
            let last = batch.last().map_or(0, |write| write.change);
            return matcher
                .queries_it_may_enter(None, None)
                .into_iter()
                .map(|group| (group, last))
                .collect();
        };
        let mut writes = HashMap::<IdHash, Waiting>::new();
        for mut write in batch {
            if let Some(earlier) = writes.remove(&write.id.hash) {
                write.touched = write.touched.zip(earlier.touched).map(union);
            }
            writes.insert(write.id.hash, write);
        }
        let mut found = BTreeMap::new();
        // On a sharded cluster, several documents can have one id.
        for document in documents {
            let write = IdHash::of_document(document).and_then(|id| writes.get(&id));
            let Some(Waiting { change, touched, .. }) = write else { continue };
            let known = Some(&**document).filter(|document| !repeats_a_field(document));
            for group in matcher.queries_it_may_enter(known, touched.as_deref()) {
                let last = found.entry(group).or_default();
                *last = u64::max(*last, *change);
            }
        }
        found
    }
}

fn union((mut paths, others): (Vec<String>, Vec<String>)) -> Vec<String> {
    paths.extend(others);
    paths.sort_unstable();
    paths.dedup();
    paths
}

/// A projection ends after as many fields as it names, so such a document may lack another field.
fn repeats_a_field(document: &RawDocument) -> bool {
    let mut names = HashSet::new();
    !Fields::of(document).flatten().all(|(name, _)| names.insert(name))
}
