//! A log that deduplicates, and a publisher that keeps the port's contract unless it has a bug.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use dispatcher_core::machine::{Call, Fact, Publish, Receiver};
use dispatcher_core::{AppendLog, Fault, Numbered, Outcome, Tag};

use super::{Bug, Case, LogSim, Step, source};
use crate::sim::Mishap;
use crate::sim::broker::SIZE_LIMIT;

/// A document's serial, which of its messages, and the partition.
pub(super) type Id = (usize, usize, usize);

pub(super) struct Broker {
    pub(super) log: AppendLog,
    pub(super) partitions: Vec<Vec<Stored>>,
    /// Includes the messages that a restore has taken away.
    pub(super) ever_stored: BTreeSet<Id>,
    pub(super) has_lost_messages: bool,
    /// The message that was sent under each name and publishing id.
    pub(super) meanings: BTreeMap<(usize, u64), Id>,
    pub(super) links: Vec<Link>,
    names: Vec<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub(super) id: Id,
    /// The sender's epoch.
    pub(super) epoch: i64,
    name: usize,
    number: Numbered,
}

#[derive(Debug)]
pub(super) struct Frame {
    tag: Tag,
    message: Stored,
}

pub(super) struct Link {
    process: usize,
    call: Call,
    name: usize,
    /// Whether the publisher still sends on it and listens to it.
    pub(super) is_up: bool,
    /// Whether it has met a message that it cannot send, and only waits for the last confirms.
    is_closing: bool,
    /// The partitions' lengths and their highest id when it asked for the last ids.
    pub(super) answer: (Vec<usize>, u64),
    lanes: Vec<Lane>,
}

/// A link's connection to one partition. It keeps its order in both directions.
#[derive(Default)]
struct Lane {
    highest_id: u64,
    /// The count of the partition's last message when the link was made.
    last_count: u64,
    /// Whether a message was lost, and so every later one.
    is_severed: bool,
    /// Whether a confirm was lost, and so every later one.
    is_silent: bool,
    sends_until: Duration,
    answers_until: Duration,
}

impl Broker {
    pub(super) fn new(partitions: u16) -> Self {
        let mut log = AppendLog::new();
        (log.partitions, log.deduplicates) = (partitions.try_into().unwrap(), true);
        log.hash = |key| key.parse().unwrap();
        Self {
            log,
            partitions: vec![Vec::new(); partitions.into()],
            ever_stored: BTreeSet::new(),
            has_lost_messages: false,
            meanings: BTreeMap::new(),
            links: Vec::new(),
            names: Vec::new(),
        }
    }

    fn last(&self, partition: usize, name: usize) -> Numbered {
        let last = self.partitions[partition].iter().rfind(|stored| stored.name == name);
        last.map_or(Numbered::default(), |last| last.number)
    }
}

impl LogSim {
    pub(super) fn connect(&mut self, seat: usize, call: Call) {
        let index = self.broker.links.len();
        let instance = self.instance(seat);
        let (process, producer) = (instance.process, instance.machine.producer().unwrap());
        if let Some(old) = instance.link.replace(index) {
            self.broker.links[old].is_up = false;
        }
        let names = &mut self.broker.names;
        let name = names.iter().position(|name| *name == producer.name).unwrap_or(names.len());
        names.extend((name == names.len()).then_some(producer.name));
        let lane = |highest_id| Lane { highest_id, ..Lane::default() };
        self.broker.links.push(Link {
            process,
            call,
            name,
            is_up: true,
            is_closing: false,
            answer: Default::default(),
            lanes: producer.known_ids.into_iter().map(lane).collect(),
        });
        if self.dice.strikes(Mishap::ConnectError) {
            return self.fail_link(index);
        }
        self.send(Step::Query(index));
    }

    pub(super) fn query(&mut self, index: usize) {
        if !self.broker.links[index].is_up {
            return;
        }
        let mut last_messages = Vec::new();
        for partition in 0..self.broker.partitions.len() {
            let mut last = self.broker.last(partition, self.broker.links[index].name);
            let lane = &mut self.broker.links[index].lanes[partition];
            let known_id = lane.highest_id;
            (lane.highest_id, lane.last_count) = (known_id.max(last.id), last.stamp.count);
            if last.id <= known_id || self.strikes(Case::UnreadableMessage) {
                last.stamp = Default::default();
            }
            if self.bug == Some(Bug::HidesLoss) {
                last.id = last.id.max(known_id);
            }
            last_messages.push(last);
        }
        let link = &mut self.broker.links[index];
        let last_id = last_messages.iter().map(|last| last.id).max().unwrap();
        link.answer = (self.broker.partitions.iter().map(Vec::len).collect(), last_id);
        let receiver = Receiver { size_limit: Some(SIZE_LIMIT), destination: None, last_messages };
        let step = Step::Tell(link.process, Some(index), Fact::Link(link.call, Ok(receiver)));
        self.send(step);
    }

    pub(super) fn publish(&mut self, seat: usize, publish: &Publish) {
        let instance = self.instance(seat);
        let (index, epoch) = (instance.link.expect("a link to publish on"), instance.epoch);
        let placement = publish.placement.expect("a placement");
        let (partition, number) = (usize::from(placement.partition), placement.number.unwrap());
        let (serial, part, is_sendable) = source::parse(&publish.message);
        let name = self.broker.links[index].name;
        let message = Stored { id: (serial, part, partition), epoch, name, number };
        let meaning = self.broker.meanings.entry((name, number.id)).or_insert(message.id);
        assert!(*meaning == message.id, "the id {} means two messages", number.id);

        let link = &mut self.broker.links[index];
        if !link.is_up || link.is_closing {
            return;
        }
        if !is_sendable {
            link.is_closing = true;
            let (process, gap) =
                (link.process, Fact::Link(link.call, Err(Fault::transient("gap"))));
            let rejected = Fact::Rejected(publish.tag, Fault::poison("it cannot be sent"));
            self.plan(Duration::ZERO, Step::Tell(process, Some(index), rejected));
            let wait = self.dice.millis(10);
            self.plan(wait, Step::Tell(process, Some(index), gap));
            return self.note(Case::Rejected);
        }
        let lane = &mut link.lanes[partition];
        lane.highest_id = lane.highest_id.max(number.id);
        if self.bug == Some(Bug::TrustsLastId) && number.stamp.count <= lane.last_count {
            return self.confirm(index, partition, publish.tag);
        }
        let most = if self.dice.strikes(Mishap::SlowLink) { 4000 } else { 2 };
        lane.sends_until = lane.sends_until.max(self.now) + self.dice.millis(most);
        let (wait, is_cut) = (lane.sends_until - self.now, self.dice.strikes(Mishap::CutLink));
        if is_cut && self.bug == Some(Bug::SendsPastGap) {
            return;
        }
        self.plan(wait, Step::AtBroker(index, Frame { tag: publish.tag, message }));
        if is_cut {
            self.fail_link(index);
        }
    }

    pub(super) fn at_broker(&mut self, index: usize, Frame { tag, message }: Frame) {
        let partition = message.id.2;
        let last_id = self.broker.last(partition, message.name).id;
        let link = &mut self.broker.links[index];
        let lane = &mut link.lanes[partition];
        lane.is_severed |= !link.is_up && self.dice.rng.u8(..6) == 0;
        if lane.is_severed {
            return;
        }
        let is_foreign = last_id > lane.highest_id;
        if message.number.id > last_id {
            if !link.is_up {
                self.dice.fired.insert(Mishap::DeliveryAfterCut);
            }
            self.check_order(message.id);
            self.broker.ever_stored.insert(message.id);
            self.broker.partitions[partition].push(message);
        } else {
            self.note(if is_foreign { Case::DroppedForHigherId } else { Case::DroppedRepeat });
        }
        if is_foreign && self.bug != Some(Bug::TrustsConfirm) {
            return self.fail_link(index);
        }
        self.confirm(index, partition, tag);
    }

    /// Cuts each partition to this length. No connection outlasts that.
    pub(super) fn restore_broker(&mut self, lengths: &[usize]) {
        for (partition, length) in self.broker.partitions.iter_mut().zip(lengths) {
            self.broker.has_lost_messages |= partition.len() > *length;
            partition.truncate(*length);
        }
        for index in 0..self.broker.links.len() {
            self.broker.links[index].lanes.iter_mut().for_each(|lane| lane.is_severed = true);
            self.fail_link(index);
        }
    }

    pub(super) fn fail_link(&mut self, index: usize) {
        let link = &mut self.broker.links[index];
        if std::mem::take(&mut link.is_up) {
            let failure = Fact::Link(link.call, Err(Fault::transient("the link was cut")));
            let step = Step::Tell(link.process, Some(index), failure);
            self.send(step);
        }
    }

    fn confirm(&mut self, index: usize, partition: usize, tag: Tag) {
        let link = &mut self.broker.links[index];
        let lane = &mut link.lanes[partition];
        lane.is_silent |= !link.is_up || self.dice.strikes(Mishap::LostConfirm);
        if !lane.is_silent {
            let most = if self.dice.strikes(Mishap::LateConfirm) { 1500 } else { 2 };
            lane.answers_until = lane.answers_until.max(self.now + self.dice.millis(most));
            let fact = Fact::Outcomes(vec![(tag, Outcome::Confirmed)]);
            let (wait, process) = (lane.answers_until - self.now, link.process);
            self.plan(wait, Step::Tell(process, Some(index), fact));
        }
    }
}
