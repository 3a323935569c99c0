//! The way from an action to a server and back, with all that can go wrong on it.

use std::time::Duration;

use dispatcher_core::machine::{
    Call, Fact, Publish, Receiver, SourceRequest, StoreReply, StoreRequest,
};
use dispatcher_core::{Fault, OnUnroutable, Outcome, Ownership};

use super::broker::{self, SIZE_LIMIT};
use super::history::{Ailment, Cursor};
use super::store::Caller;
use super::{Mishap, NO_KEY, Sim, Step};

impl Sim {
    pub(super) fn ask_source(&mut self, seat: usize, call: Call, request: SourceRequest) {
        let instance = self.seats[seat].as_mut().unwrap();
        instance.source_call = Some(call);
        let step = Step::AtSource { process: instance.process, call, request, waited: false };
        self.send(step);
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
        if instance.source_call != Some(call) || self.history.ailment == Some(Ailment::ReadsHang) {
            return;
        }
        let is_idle = matches!(instance.cursor, Cursor::Live { next, .. } if next == self.history.commits.len());
        if is_idle && !waited && matches!(request, SourceRequest::Read(_)) {
            return self.plan(
                Duration::from_secs(1),
                Step::AtSource { process, call, request, waited: true },
            );
        }
        let reply = self.history.answer(&mut instance.cursor, request, self.now, &mut self.dice);
        self.send(Step::Tell(process, Fact::Source(call, reply)));
    }

    pub(super) fn ask_store(&mut self, seat: usize, call: Call, request: StoreRequest) {
        self.check_request(&request);
        let caller =
            Caller { process: self.instance(seat).process, epoch: self.instance(seat).epoch };
        if self.dice.strikes(Mishap::LateStoreWrite) {
            let wait = self.dice.millis(10_000);
            self.plan(wait, Step::AtStore(caller, None, request));
        } else if self.dice.strikes(Mishap::LostStoreReply) {
            self.plan(Duration::ZERO, Step::AtStore(caller, None, request));
        } else if !self.dice.strikes(Mishap::StoreError) {
            let wait = self.store_delay();
            return self.plan(wait, Step::AtStore(caller, Some(call), request));
        }
        self.send(Step::Tell(
            caller.process,
            Fact::Store(call, Err(Fault::transient("the store failed"))),
        ));
    }

    pub(super) fn at_store(&mut self, caller: Caller, call: Option<Call>, request: &StoreRequest) {
        let reply = self.store.answer(caller, request, self.now, &mut self.dice);
        self.check_store();
        if let Some(call) = call {
            let wait = self.store_delay();
            self.plan(wait, Step::Tell(caller.process, Fact::Store(call, reply)));
        }
    }

    pub(super) fn connect(&mut self, seat: usize, call: Call) {
        let instance = self.seats[seat].as_mut().unwrap();
        let link = self.broker.connect(instance.process, call);
        if let Some(old) = instance.link.replace(link) {
            self.broker.links[old].up = false;
        }
        let size_limit = instance.knows_size_limit.then_some(SIZE_LIMIT);
        let result = if self.dice.strikes(Mishap::ConnectError) {
            Err(Fault::transient("refused"))
        } else {
            Ok(Receiver {
                size_limit,
                destination: Some("the exchange \"x\"".into()),
                ..Receiver::default()
            })
        };
        self.send(Step::TellOnLink(link, Fact::Link(call, result)));
    }

    /// Cuts the instance's link, and refuses every new one.
    pub(crate) fn take_broker_away(&mut self, seat: usize) {
        self.dice.odds.insert(Mishap::ConnectError, 1000);
        self.fail_link(self.instance(seat).link.unwrap());
    }

    pub(super) fn publish(&mut self, seat: usize, publish: Publish) {
        let index = self.instance(seat).link.expect("a link to publish on");
        self.broker.links[index]
            .flying
            .insert(publish.tag, (broker::id(&publish.message), publish.message.body.len()));
        self.check_publish(seat, index, &publish);
        if publish.message.body[0] != 0 {
            return self.send(Step::TellOnLink(
                index,
                Fact::Rejected(publish.tag, Fault::poison("it cannot be sent")),
            ));
        }
        let most = if self.dice.strikes(Mishap::SlowLink) { 2000 } else { 2 };
        let link = &mut self.broker.links[index];
        link.busy_until = link.busy_until.max(self.now + self.dice.millis(most));
        let wait = link.busy_until - self.now;
        self.plan(wait, Step::AtBroker(index, publish));
        if self.dice.strikes(Mishap::CutLink) {
            self.fail_link(index);
        }
    }

    pub(super) fn at_broker(&mut self, index: usize, publish: &Publish) {
        let link = &mut self.broker.links[index];
        // A stuck writer may deliver any part of its queue, long after its link was given up.
        link.severed |= self.broker.blocked || !link.up && self.dice.rng.u8(..4) == 0;
        if link.severed || self.broker.deaf_to == Some(broker::id(&publish.message).0) {
            return;
        }
        if !link.up {
            self.dice.fired.insert(Mishap::DeliveryAfterCut);
        }
        if publish.message.body.len() > SIZE_LIMIT {
            link.severed = true;
            if let Some(seat) = self.seat_of(self.broker.links[index].process) {
                self.seats[seat].as_mut().unwrap().knows_size_limit = true;
            }
            return self.fail_link(index);
        }
        let (id, outcome) = (
            broker::id(&publish.message),
            self.broker.judge(index, &publish.message, &mut self.dice),
        );
        if outcome == Outcome::Confirmed {
            self.check_order(id);
            self.broker.received.push(id);
            self.broker.queued.insert(id);
            if self.history.commits[id.0].stream == NO_KEY {
                self.dice.fired.insert(Mishap::KeylessDelivery);
            }
        }
        if outcome == Outcome::Confirmed
            || outcome == Outcome::Unroutable && self.settings.on_unroutable != OnUnroutable::Hold
        {
            self.broker.taken.insert(id);
            self.broker.given_up.extend((outcome == Outcome::Unroutable).then_some(id.0));
        } else {
            self.broker.has_refused = true;
        }
        if !self.dice.strikes(Mishap::LostConfirm) {
            let most = if self.dice.strikes(Mishap::LateConfirm) { 1500 } else { 2 };
            let wait = self.broker.delay + self.dice.millis(most);
            self.plan(wait, Step::TellOnLink(index, Fact::Outcomes(vec![(publish.tag, outcome)])));
        }
    }

    /// Does the adapters' bookkeeping for a fact, and says whether it reaches the machine.
    pub(super) fn hear(&mut self, seat: usize, link: Option<usize>, fact: &Fact) -> bool {
        let instance = self.seats[seat].as_mut().unwrap();
        match (link.map(|index| &mut self.broker.links[index]), fact) {
            // Outcomes of a dead link can still be waiting in the loop's queue.
            (Some(link), Fact::Outcomes(_)) if !link.up => return self.dice.rng.bool(),
            (Some(link), Fact::Outcomes(outcomes)) => drop(link.flying.remove(&outcomes[0].0)),
            (Some(link), Fact::Rejected(tag, _)) => drop(link.flying.remove(tag)),
            (Some(link), Fact::Link(_, Err(_))) => link.up = false,
            (_, Fact::Store(_, Ok(StoreReply::Acquired(Ownership::Leased { epoch })))) => {
                instance.epoch = *epoch
            }
            (_, Fact::Stop) => {
                instance.must_end_by.get_or_insert(self.now + Duration::from_secs(9));
            }
            _ => {}
        }
        true
    }

    fn fail_link(&mut self, index: usize) {
        let failure =
            Fact::Link(self.broker.links[index].call, Err(Fault::transient("the link was cut")));
        self.send(Step::TellOnLink(index, failure));
    }

    fn store_delay(&mut self) -> Duration {
        let most = if self.dice.strikes(Mishap::SlowStore) { 5000 } else { 5 };
        self.store.delay + self.dice.millis(most)
    }

    pub(super) fn send(&mut self, step: Step) {
        let wait = self.dice.millis(3);
        self.plan(wait, step);
    }
}
