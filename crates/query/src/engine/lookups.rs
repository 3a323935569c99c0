//! The writes that wait for their document to be read.
//!
//! The read may show a later state than the write left. That is enough, because each later write has
//! a change of its own, and the last of them sees the final state.

use std::collections::{HashMap, VecDeque};

use bson::{Bson, RawDocument, RawDocumentBuf};

use super::work::GroupId;
use crate::matching::{DocumentId, IdHash, Matcher, Touched};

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
    id: DocumentId,
    touched: Option<Vec<String>>,
}

impl Lookups {
    /// Says whether there was room.
    pub(super) fn push(&mut self, change: u64, id: &DocumentId, touched: Touched<'_>) -> bool {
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

    /// The groups that the documents may enter, each with the number of the change.
    pub(super) fn answer(
        &mut self,
        number: u64,
        documents: Option<&[RawDocumentBuf]>,
        matcher: &Matcher,
    ) -> Vec<(GroupId, u64)> {
        let Some((_, batch)) = self.asked.take_if(|(asked, _)| *asked == number) else {
            return Vec::new();
        };
        let Some(documents) = documents else {
            let last = batch.last().map_or(0, |write| write.change);
            return matcher.gaining(None, None).into_iter().map(|group| (group, last)).collect();
        };
        // On a sharded cluster, several documents can have one id.
        let mut by_id = HashMap::<Option<IdHash>, Vec<&RawDocument>>::new();
        for document in documents {
            by_id.entry(IdHash::of_document(document)).or_default().push(document);
        }
        let mut found = Vec::new();
        for Waiting { change, id, touched } in &batch {
            for document in by_id.get(&Some(id.hash)).into_iter().flatten() {
                let groups = matcher.gaining(Some(document), touched.as_deref());
                found.extend(groups.into_iter().map(|group| (group, *change)));
            }
        }
        found
    }
}
