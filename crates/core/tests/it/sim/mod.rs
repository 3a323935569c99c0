//! Two instances of the real machine, with ports that misbehave.
//!
//! One seed decides everything. An instance is woken only by an answer or at its own deadline, so
//! a forgotten deadline shows as a run that never ends.

mod broker;
mod checks;
mod dice;
mod history;
pub(crate) mod log;
mod operator;
mod outbox;
mod ports;
mod store;
mod storm;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bson::DateTime;
use dispatcher_core::machine::{
    Action, Allowance, Call, Fact, Machine, Publish, SourceRequest, StoreRequest,
};
use dispatcher_core::{Event, Fault, Settings, Status};

use self::broker::Broker;
use self::dice::Dice;
pub(crate) use self::dice::Mishap;
pub(crate) use self::history::{Ailment, Feed, Flaw, NO_KEY};
use self::history::{CLOCK_LAG_MS, Commit, Cursor, DAWN, History, TOKEN_AGE_MS};
use self::outbox::Deleter;
use self::store::{Caller, Store};

const MOST_STEPS: usize = 300_000;

pub(crate) struct Sim {
    pub(crate) now: Duration,
    pub(crate) steps: usize,
    pub(crate) dice: Dice,
    pub(crate) history: History,
    pub(crate) store: Store,
    pub(crate) broker: Broker,
    pub(crate) deleter: Deleter,
    /// What the instances have reported, but for each delivery.
    pub(crate) events: Vec<Event>,
    pub(crate) settings: Settings,
    /// The halts that the operator has not answered.
    pub(crate) halts: Vec<Fault>,
    /// Whether an operator answers each halt.
    has_operator: bool,
    /// The first commit that must arrive, once the feed has a starting position.
    first: Option<usize>,
    seats: [Option<Instance>; 2],
    processes: usize,
    agenda: BTreeMap<(Duration, usize), Step>,
    planned: usize,
    trace: bool,
}

struct Instance {
    process: usize,
    machine: Machine,
    /// Its clock's speed, in hundredths of the store's.
    rate: u32,
    epoch: i64,
    cursor: Cursor,
    source_call: Option<Call>,
    link: Option<usize>,
    knows_size_limit: bool,
    /// What it has reported as delivered, in a feed that deletes.
    dispatched: BTreeSet<usize>,
    paused_until: Duration,
    must_end_by: Option<Duration>,
    tick_at: Option<Duration>,
}

#[derive(Debug)]
enum Step {
    Tell(usize, Fact),
    /// The same, unless the instance has left this link by then.
    TellOnLink(usize, Fact),
    AtSource {
        process: usize,
        call: Call,
        request: SourceRequest,
        waited: bool,
    },
    AtStore(Caller, Option<Call>, StoreRequest),
    AtBroker(usize, Publish),
    /// A process, its call if that gets the answer, and the documents to delete.
    AtDeleter(usize, Option<Call>, Vec<usize>),
}

impl Sim {
    /// A world in which nothing goes wrong by itself.
    pub(crate) fn calm(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        change(&mut settings);
        Self {
            now: Duration::ZERO,
            steps: 0,
            dice: Dice::new(0),
            history: History::default(),
            store: Store::default(),
            broker: Broker::default(),
            deleter: Deleter::default(),
            events: Vec::new(),
            settings,
            halts: Vec::new(),
            has_operator: false,
            first: None,
            seats: [None, None],
            processes: 0,
            agenda: BTreeMap::new(),
            planned: 0,
            trace: false,
        }
    }

    pub(crate) fn traced(self) -> Self {
        Self { trace: true, ..self }
    }

    pub(crate) fn write(&mut self, stream: usize, parts: usize, flaw: Option<Flaw>) {
        let most = if self.dice.strikes(Mishap::SlowClock) { CLOCK_LAG_MS } else { TOKEN_AGE_MS };
        let age = self.dice.millis(most);
        self.write_aged(stream, parts, flaw, age);
    }

    /// An announcement with this many copies.
    pub(crate) fn announce(&mut self, copies: usize) {
        self.write(usize::MAX, copies, None);
        self.history.commits.last_mut().unwrap().is_barrier = true;
    }

    pub(crate) fn lose_history(&mut self) {
        self.history.oldest = history::position(self.now, self.history.commits.len()).time;
    }

    /// A commit whose token is `age` older than its insert.
    pub(crate) fn write_aged(
        &mut self,
        stream: usize,
        parts: usize,
        flaw: Option<Flaw>,
        age: Duration,
    ) {
        let token = history::token(DAWN + self.now - age, self.history.commits.len());
        self.history.commits.push(Commit {
            stream,
            parts,
            flaw,
            token,
            written: self.now,
            joined: false,
            is_barrier: false,
            is_deleted: false,
        });
        // A waiting read returns at once.
        let waiting: Vec<_> = self
            .agenda
            .extract_if(.., |_, step| matches!(step, Step::AtSource { waited: true, .. }))
            .collect();
        for (_, step) in waiting {
            self.plan(Duration::ZERO, step);
        }
    }

    pub(crate) fn start(&mut self, seat: usize) {
        self.processes += 1;
        let machine = Machine::new(self.settings.clone(), self.dice.rng.u64(..));
        let deletes = self.history.feed == Feed::OutboxWithDelete;
        self.seats[seat] = Some(Instance {
            process: self.processes,
            machine: if deletes { machine.deleting() } else { machine },
            rate: if self.dice.odds.is_empty() { 100 } else { self.dice.rng.u32(95..=105) },
            epoch: 0,
            cursor: Cursor::Closed,
            source_call: None,
            link: None,
            knows_size_limit: false,
            dispatched: BTreeSet::new(),
            paused_until: Duration::ZERO,
            must_end_by: None,
            tick_at: None,
        });
        self.plan(Duration::ZERO, Step::Tell(self.processes, Fact::Tick));
    }

    pub(crate) fn crash(&mut self, seat: usize) {
        if let Some(link) = self.seats[seat].take().and_then(|instance| instance.link) {
            self.broker.links[link].up = false;
        }
    }

    pub(crate) fn stop(&mut self, seat: usize) {
        self.plan(Duration::ZERO, Step::Tell(self.instance(seat).process, Fact::Stop));
    }

    pub(crate) fn allow(&mut self, seat: usize, allowance: Allowance) {
        self.plan(Duration::ZERO, Step::Tell(self.instance(seat).process, Fact::Memory(allowance)));
    }

    pub(crate) fn pause(&mut self, seat: usize, time: Duration) {
        let instance = self.seats[seat].as_mut().unwrap();
        instance.paused_until = instance.paused_until.max(self.now + time);
    }

    pub(crate) fn is_running(&self, seat: usize) -> bool {
        self.seats[seat].is_some()
    }

    pub(crate) fn status(&self, seat: usize) -> Status {
        let instance = self.instance(seat);
        instance.machine.status(
            instance.uptime(self.now),
            DateTime::from_millis((DAWN + self.now).as_millis() as i64),
        )
    }

    pub(crate) fn held_bytes(&self, seat: usize) -> usize {
        self.instance(seat).machine.held_bytes()
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.agenda.first_key_value().is_some_and(|((at, _), _)| *at <= end) {
            self.step();
        }
        self.now = end;
    }

    /// Gives how long it took.
    pub(crate) fn run_until(&mut self, done: impl Fn(&Self) -> bool) -> Duration {
        let began = self.now;
        while !done(self) {
            self.step();
        }
        self.now - began
    }

    fn instance(&self, seat: usize) -> &Instance {
        self.seats[seat].as_ref().expect("a running instance")
    }

    fn seat_of(&self, process: usize) -> Option<usize> {
        self.seats
            .iter()
            .position(|seat| seat.as_ref().is_some_and(|instance| instance.process == process))
    }

    fn plan(&mut self, wait: Duration, step: Step) {
        self.planned += 1;
        self.agenda.insert((self.now + wait, self.planned), step);
    }

    fn step(&mut self) {
        self.steps += 1;
        assert!(self.steps < MOST_STEPS, "the run does not end");
        let ((at, _), step) = self.agenda.pop_first().expect("something left to happen");
        self.now = at;
        if self.trace {
            println!("{at:?} {step:?}");
        }
        match step {
            Step::Tell(process, fact) => self.tell(process, None, fact),
            Step::TellOnLink(link, fact) => {
                self.tell(self.broker.links[link].process, Some(link), fact)
            }
            Step::AtSource { process, call, request, waited } => {
                self.at_source(process, call, request, waited)
            }
            Step::AtStore(caller, call, request) => self.at_store(caller, call, &request),
            Step::AtBroker(link, publish) => self.at_broker(link, &publish),
            Step::AtDeleter(process, call, documents) => self.at_deleter(process, call, &documents),
        }
    }

    fn tell(&mut self, process: usize, link: Option<usize>, fact: Fact) {
        let Some(seat) = self.seat_of(process) else { return };
        let paused = self.instance(seat).paused_until.saturating_sub(self.now);
        if !paused.is_zero() {
            let step = match link {
                Some(link) => Step::TellOnLink(link, fact),
                None => Step::Tell(process, fact),
            };
            return self.plan(paused, step);
        }
        if !self.hear(seat, link, &fact) {
            return;
        }
        let instance = self.seats[seat].as_mut().unwrap();
        instance.machine.handle(fact, instance.uptime(self.now));
        let actions = Vec::from_iter(std::iter::from_fn(|| instance.machine.poll_action()));
        self.check_instance(seat);
        self.plan_tick(seat);
        for action in actions {
            if self.trace {
                println!("    {process}: {action:?}");
            }
            self.act(seat, action);
        }
    }

    fn plan_tick(&mut self, seat: usize) {
        let instance = self.seats[seat].as_mut().unwrap();
        instance.tick_at.take_if(|at| *at <= self.now);
        let Some(deadline) = instance.machine.poll_deadline() else { return };
        let at = deadline * 100 / instance.rate + Duration::from_nanos(2);
        if instance.tick_at.is_none_or(|planned| at < planned) {
            instance.tick_at = Some(at);
            let tick = Step::Tell(instance.process, Fact::Tick);
            self.plan(at - self.now, tick);
        }
    }

    fn act(&mut self, seat: usize, action: Action) {
        match action {
            Action::Source(call, request) => self.ask_source(seat, call, request),
            Action::Store(call, request) => self.ask_store(seat, call, request),
            Action::Delete(call, ids) => self.ask_deleter(seat, call, &ids),
            Action::Connect(call) => self.connect(seat, call),
            Action::Publish(publish) => self.publish(seat, publish),
            Action::Report(Event::Dispatched(record)) => self.check_dispatched(seat, &record),
            Action::Report(event) => self.events.push(event),
            Action::Exit(result) => {
                self.crash(seat);
                if let Err(fault) = result {
                    self.answer_halt(fault);
                }
            }
        }
    }
}

impl Instance {
    fn uptime(&self, now: Duration) -> Duration {
        now * self.rate / 100
    }
}
