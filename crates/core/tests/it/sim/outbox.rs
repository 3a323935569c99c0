//! An outbox: its scan, and a deleter with all that can go wrong with it.

use std::collections::VecDeque;
use std::time::Duration;

use bson::Bson;
use dispatcher_core::machine::{Call, Fact, Item};
use dispatcher_core::{Fault, RecordKind, Replay, Scan, token_floor, token_time};

use super::history::{Feed, History, index_of};
use super::{Mishap, NO_KEY, Sim, Step};

#[derive(Default)]
pub(crate) struct Deleter {
    /// The number of ids in each call.
    pub(crate) calls: Vec<usize>,
    /// Added to each request.
    pub(crate) delay: Duration,
    /// The answer to every call, while it is set.
    pub(crate) fault: Option<Fault>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct ScanState {
    /// The last document that was read.
    last: i64,
}

impl Sim {
    /// Call it before any instance starts.
    pub(crate) fn publishing(mut self, feed: Feed) -> Self {
        self.history.feed = feed;
        if feed != Feed::Commits {
            self.settings.records = RecordKind::Outbox;
        }
        self
    }

    pub(super) fn ask_deleter(&mut self, seat: usize, call: Call, ids: &[Bson]) {
        let mut documents = Vec::from_iter(ids.iter().map(|id| id.as_i64().unwrap() as usize));
        self.check_deletion(seat, &documents);
        self.deleter.calls.push(documents.len());
        let process = self.instance(seat).process;
        if let Some(fault) = self.deleter.fault.clone() {
            return self.send(Step::Tell(process, Fact::Deleted(call, Err(fault))));
        }
        let wait = if self.dice.strikes(Mishap::LateDeletion) {
            self.dice.millis(10_000)
        } else if self.dice.strikes(Mishap::LostDeletionReply) {
            Duration::ZERO
        } else if self.dice.strikes(Mishap::DeletionError) {
            // A deletion of many documents is not atomic.
            documents.retain(|_| self.dice.rng.bool());
            Duration::ZERO
        } else {
            let most = if self.dice.strikes(Mishap::SlowDeletion) { 5000 } else { 5 };
            let wait = self.deleter.delay + self.dice.millis(most);
            return self.plan(wait, Step::AtDeleter(process, Some(call), documents));
        };
        self.plan(wait, Step::AtDeleter(process, None, documents));
        let failure = Err(Fault::transient("the deletion failed"));
        self.send(Step::Tell(process, Fact::Deleted(call, failure)));
    }

    pub(super) fn at_deleter(&mut self, process: usize, call: Option<Call>, documents: &[usize]) {
        if !self.store.is_held_by(process, self.now) {
            self.dice.fired.insert(Mishap::DeletionAfterLease);
        }
        for index in documents {
            let document = &mut self.history.commits[*index];
            document.is_deleted = true;
            if document.stream == NO_KEY {
                self.dice.fired.insert(Mishap::KeylessDeletion);
            }
        }
        if let Some(call) = call {
            self.send(Step::Tell(process, Fact::Deleted(call, Ok(()))));
        }
    }
}

impl History {
    /// The documents that have not been deleted.
    pub(crate) fn stored(&self) -> Vec<usize> {
        (0..self.commits.len()).filter(|index| !self.commits[*index].is_deleted).collect()
    }

    /// Whether the rest of an outbox's scan covers this document, if it is still stored.
    pub(super) fn is_unscanned(&self, index: usize, replay: &Replay) -> bool {
        let is_selected = match (&replay.after, replay.since) {
            (Some(after), _) => index > index_of(after),
            (None, since) => since.is_none_or(|at| self.commits[index].token >= token_floor(at)),
        };
        let state = replay.scan.as_ref().map(|scan| scan.state::<ScanState>().unwrap());
        is_selected && state.is_none_or(|state| index as i64 > state.last)
    }

    /// The stored documents, in the order of insertion.
    pub(super) fn scan_outbox(&self, replay: &Replay) -> VecDeque<Item> {
        let end = replay.boundary.time.increment as usize;
        let stored = self.stored().into_iter().take_while(|index| *index < end);
        let mut items = VecDeque::new();
        for index in stored.filter(|index| self.is_unscanned(*index, replay)) {
            let time = token_time(self.commits[index].token);
            let scan = Scan::new(&ScanState { last: index as i64 }, Some(time)).unwrap();
            items.extend([self.record(index), Item::Scanned(scan)]);
        }
        items.push_back(Item::End);
        items
    }
}
