//! The way to the source, the store and the deleter, with all that can go wrong on it.

use std::time::Duration;

use bson::Bson;
use dispatcher_core::machine::{
    Call, Fact, Item, SourceReply, SourceRequest, StoreReply, StoreRequest,
};
use dispatcher_core::{Fault, Ownership, ResumeState};

use super::source::Cursor;
use super::{Bug, COPY, Case, LogSim, Step};
use crate::sim::Mishap;
use crate::sim::store::Caller;

impl LogSim {
    /// Does the adapters' bookkeeping for a fact.
    pub(super) fn hear(&mut self, seat: usize, link: Option<usize>, fact: &Fact) {
        match (link, fact) {
            (Some(link), Fact::Link(_, Err(_))) => self.broker.links[link].is_up = false,
            (_, Fact::Store(_, Ok(StoreReply::Acquired(Ownership::Leased { epoch })))) => {
                self.instance(seat).epoch = *epoch
            }
            _ => {}
        }
    }

    pub(super) fn ask_source(&mut self, seat: usize, call: Call, request: SourceRequest) {
        let instance = self.instance(seat);
        instance.source_call = Some(call);
        let process = instance.process;
        self.send(Step::AtSource { process, call, request, waited: false });
    }

    pub(super) fn at_source(
        &mut self,
        process: usize,
        call: Call,
        request: SourceRequest,
        waited: bool,
    ) {
        let Some(seat) = self.seat_of(process) else { return };
        let instance = self.seats[seat].as_mut().unwrap();
        if instance.source_call != Some(call) {
            return;
        }
        let documents = &self.source.documents;
        let next = match (instance.cursor, &request) {
            (Cursor::Live(next), SourceRequest::Read(_)) => Some(next),
            _ => None,
        };
        if next == Some(documents.len()) && !waited {
            let step = Step::AtSource { process, call, request, waited: true };
            return self.plan(Duration::from_secs(1), step);
        }
        let mut reply = if self.dice.strikes(Mishap::SourceError) {
            if next.and_then(|next| documents[..next].last()).is_some_and(|last| last.is_joined) {
                self.note(Case::ReopenedBetweenPositions);
            }
            Err(Fault::transient("the source failed"))
        } else {
            if matches!(request, SourceRequest::OpenReplay(_)) {
                self.dice.fired.insert(Mishap::Replay);
            }
            self.source.answer(&mut instance.cursor, request, self.now, self.dice.rng.usize(1..8))
        };
        if let (Ok(SourceReply::Read(items)), Some(Bug::ComparesOnlyIds)) = (&mut reply, self.bug) {
            for item in items {
                if let Item::Record(record) = item {
                    record.body_can_change = true;
                }
            }
        }
        self.send(Step::Tell(process, None, Fact::Source(call, reply)));
    }

    /// Makes each read that waits for a document return.
    pub(super) fn wake_readers(&mut self) {
        let waits = |_: &_, step: &mut Step| matches!(step, Step::AtSource { waited: true, .. });
        for (_, step) in Vec::from_iter(self.agenda.extract_if(.., waits)) {
            self.plan(Duration::ZERO, step);
        }
    }

    pub(super) fn ask_store(&mut self, seat: usize, call: Call, request: StoreRequest) {
        let instance = self.instance(seat);
        let caller = Caller { process: instance.process, epoch: instance.epoch };
        let step = |call| Step::AtStore { seat, caller, call, request };
        if self.dice.strikes(Mishap::LateStoreWrite) {
            let wait = self.dice.millis(10_000);
            self.plan(wait, step(None));
        } else if self.dice.strikes(Mishap::LostStoreReply) {
            self.plan(Duration::ZERO, step(None));
        } else if !self.dice.strikes(Mishap::StoreError) {
            let wait = self.store_delay();
            return self.plan(wait, step(Some(call)));
        }
        let failure = Fact::Store(call, Err(Fault::transient("the store failed")));
        self.send(Step::Tell(caller.process, None, failure));
    }

    pub(super) fn at_store(
        &mut self,
        seat: usize,
        caller: Caller,
        call: Option<Call>,
        mut request: StoreRequest,
    ) {
        let store = if seat == COPY { &mut self.store_of_copy } else { &mut self.store };
        if let (Some(Bug::DropsGeneration), StoreRequest::Save(state), Some(stored)) =
            (self.bug, &mut request, &store.state)
        {
            *state = with_generation_of(stored, state);
        }
        let reply = store.answer(caller, &request, self.now, &mut self.dice);
        if let Some(call) = call {
            let wait = self.store_delay();
            self.plan(wait, Step::Tell(caller.process, None, Fact::Store(call, reply)));
        }
    }

    pub(super) fn ask_deleter(&mut self, seat: usize, call: Call, ids: &[Bson]) {
        let serials = Vec::from_iter(ids.iter().map(|id| id.as_i64().unwrap() as usize));
        serials.iter().for_each(|serial| self.check_stored(*serial, "deleted"));
        self.note(Case::Deletion);
        let (wait, result) = if self.dice.strikes(Mishap::LateDeletion) {
            (self.dice.millis(10_000), Err(Fault::transient("the deletion failed")))
        } else {
            (Duration::ZERO, Ok(()))
        };
        self.plan(wait, Step::AtDeleter(serials));
        let process = self.instance(seat).process;
        self.send(Step::Tell(process, None, Fact::Deleted(call, result)));
    }

    fn store_delay(&mut self) -> Duration {
        let most = if self.dice.strikes(Mishap::SlowStore) { 3000 } else { 5 };
        self.dice.millis(most)
    }
}

fn with_generation_of(stored: &ResumeState, state: &ResumeState) -> ResumeState {
    let [stored, mut state] = [stored, state].map(|state| serde_json::to_value(state).unwrap());
    state["extensions"]["producer"]["base"] = stored["extensions"]["producer"]["base"].clone();
    serde_json::from_value(state).unwrap()
}
