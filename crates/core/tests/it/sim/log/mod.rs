//! The real machine in front of a log that deduplicates, with ports that misbehave.
//!
//! Two instances share a store. A third can run from a copy of the checkpoint.

mod broker;
mod checks;
mod ports;
mod source;
mod storm;

use std::collections::BTreeMap;
use std::time::Duration;

use dispatcher_core::machine::{Action, Call, Fact, Machine, SourceRequest, StoreRequest};
use dispatcher_core::{Settings, Start};

use self::broker::{Broker, Frame};
use self::checks::Takeover;
use self::source::{Cursor, Source};
use super::dice::Dice;
use super::store::{Caller, Store};

const MOST_STEPS: usize = 300_000;
/// The seat of the instance that runs from a copy of the checkpoint.
const COPY: usize = 2;

macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        /// What must happen in some run, besides the mishaps of the dice.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Case { $($name),* }

        impl Case {
            pub(crate) const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

cases![
    RestoredSource,
    RestoredCheckpoint,
    RewrittenBodies,
    RestoredBroker,
    DeletedStream,
    UnreadableMessage,
    CopiedCheckpoint,
    DroppedRepeat,
    DroppedForHigherId,
    Rejected,
    Barrier,
    Deletion,
    ReopenedBetweenPositions,
    ComparisonMatched,
    ComparisonFailed,
    ComparisonsUsedUp,
    Renamed,
    HaltForLoss,
    ExactlyOnce,
    DuplicateInWindow,
];

/// A planted bug.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bug {
    /// The publisher passes over every message up to the count of the log's last one.
    TrustsLastId,
    /// The source says of every record that its body can change, so only ids are compared.
    ComparesOnlyIds,
    /// The store keeps the first generation for ever.
    DropsGeneration,
    /// The publisher goes on after a message that it failed to send.
    SendsPastGap,
    /// The publisher counts a confirm without looking at the last id.
    TrustsConfirm,
    /// The publisher never reports a last id below the one that the feed knows.
    HidesLoss,
}

pub(crate) struct LogSim {
    pub(crate) dice: Dice,
    pub(crate) seen: BTreeMap<Case, usize>,
    pub(crate) bug: Option<Bug>,
    pub(crate) trace: bool,
    pub(crate) store: Store,
    store_of_copy: Store,
    source: Source,
    broker: Broker,
    settings: Settings,
    deletes: bool,
    /// The chances in a thousand of the cases that are faults.
    odds: BTreeMap<Case, u32>,
    takeovers: Vec<Takeover>,
    seats: [Option<Instance>; 3],
    processes: usize,
    now: Duration,
    agenda: BTreeMap<(Duration, usize), Step>,
    planned: usize,
}

struct Instance {
    process: usize,
    machine: Machine,
    epoch: i64,
    cursor: Cursor,
    source_call: Option<Call>,
    link: Option<usize>,
    /// The partitions' lengths at the last two queries whose answers it has heard, the older first.
    queries: [Vec<usize>; 2],
    paused_until: Duration,
    tick_at: Option<Duration>,
}

#[derive(Debug)]
enum Step {
    /// A process, and the link that the fact comes from.
    Tell(usize, Option<usize>, Fact),
    AtSource {
        process: usize,
        call: Call,
        request: SourceRequest,
        waited: bool,
    },
    AtStore {
        seat: usize,
        caller: Caller,
        call: Option<Call>,
        request: StoreRequest,
    },
    Query(usize),
    AtBroker(usize, Frame),
    AtDeleter(Vec<usize>),
}

impl LogSim {
    /// A world in which nothing goes wrong by itself.
    pub(crate) fn calm(seed: u64, partitions: u16) -> Self {
        let mut settings = Settings::default();
        settings.start = Start::Now;
        let mut store_of_copy = Store::default();
        store_of_copy.plain = true;
        Self {
            dice: Dice::new(seed),
            seen: BTreeMap::new(),
            bug: None,
            trace: false,
            store: Store::default(),
            store_of_copy,
            source: Source::default(),
            broker: Broker::new(partitions),
            settings,
            deletes: false,
            odds: BTreeMap::new(),
            takeovers: Vec::new(),
            seats: [None, None, None],
            processes: 0,
            now: Duration::ZERO,
            agenda: BTreeMap::new(),
            planned: 0,
        }
    }

    pub(crate) fn start(&mut self, seat: usize) {
        self.processes += 1;
        let machine = Machine::new(self.settings.clone(), self.dice.rng.u64(..));
        let machine = machine.appending(self.broker.log);
        self.seats[seat] = Some(Instance {
            process: self.processes,
            machine: if self.deletes { machine.deleting() } else { machine },
            epoch: 0,
            cursor: Cursor::Closed,
            source_call: None,
            link: None,
            queries: Default::default(),
            paused_until: Duration::ZERO,
            tick_at: None,
        });
        self.plan(Duration::ZERO, Step::Tell(self.processes, None, Fact::Tick));
    }

    pub(crate) fn crash(&mut self, seat: usize) {
        if let Some(link) = self.seats[seat].take().and_then(|instance| instance.link) {
            self.broker.links[link].is_up = false;
        }
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), step) = next.remove_entry();
            self.now = at;
            self.step(step);
        }
        self.now = end;
    }

    fn note(&mut self, case: Case) {
        if self.trace {
            println!("{:?} {case:?}", self.now);
        }
        *self.seen.entry(case).or_default() += 1;
    }

    fn has_seen(&self, cases: &[Case]) -> bool {
        cases.iter().any(|case| self.seen.contains_key(case))
    }

    fn strikes(&mut self, case: Case) -> bool {
        let struck = self.odds.get(&case).is_some_and(|odds| self.dice.rng.u32(..1000) < *odds);
        if struck {
            self.note(case);
        }
        struck
    }

    fn instance(&mut self, seat: usize) -> &mut Instance {
        self.seats[seat].as_mut().expect("a running instance")
    }

    fn seat_of(&self, process: usize) -> Option<usize> {
        self.seats.iter().position(|seat| seat.as_ref().is_some_and(|it| it.process == process))
    }

    fn plan(&mut self, wait: Duration, step: Step) {
        self.planned += 1;
        assert!(self.planned < MOST_STEPS, "the run does not end");
        self.agenda.insert((self.now + wait, self.planned), step);
    }

    fn send(&mut self, step: Step) {
        let wait = self.dice.millis(3);
        self.plan(wait, step);
    }

    fn step(&mut self, step: Step) {
        if self.trace {
            println!("{:?} {step:?}", self.now);
        }
        match step {
            Step::Tell(process, link, fact) => self.tell(process, link, fact),
            Step::AtSource { process, call, request, waited } => {
                self.at_source(process, call, request, waited)
            }
            Step::AtStore { seat, caller, call, request } => {
                self.at_store(seat, caller, call, request)
            }
            Step::Query(link) => self.query(link),
            Step::AtBroker(link, frame) => self.at_broker(link, frame),
            Step::AtDeleter(serials) => self.source.delete(&serials),
        }
    }

    fn tell(&mut self, process: usize, link: Option<usize>, fact: Fact) {
        let (Some(seat), now) = (self.seat_of(process), self.now) else { return };
        let paused = self.instance(seat).paused_until.saturating_sub(now);
        if !paused.is_zero() {
            return self.plan(paused, Step::Tell(process, link, fact));
        }
        let answered = link.filter(|_| matches!(fact, Fact::Link(_, Ok(_))));
        self.hear(seat, link, &fact);
        let machine = &mut self.instance(seat).machine;
        machine.handle(fact, now);
        if let Some(link) = answered {
            self.note_query(seat, link);
        }
        let mut actions = 0;
        while let Some(action) = self.seats[seat].as_mut().and_then(|it| it.machine.poll_action()) {
            actions += 1;
            assert!(actions < MOST_STEPS, "the actions do not end");
            if self.trace {
                println!("    {process}: {action:?}");
            }
            self.act(seat, action);
        }
        let Some(instance) = &mut self.seats[seat] else { return };
        instance.tick_at.take_if(|at| *at <= now);
        let deadline = instance.machine.poll_deadline();
        if let Some(at) = deadline.filter(|at| instance.tick_at.is_none_or(|tick| *at < tick)) {
            instance.tick_at = Some(at);
            self.plan(at - now, Step::Tell(process, None, Fact::Tick));
        }
    }

    fn act(&mut self, seat: usize, action: Action) {
        match action {
            Action::Source(call, request) => self.ask_source(seat, call, request),
            Action::Store(call, request) => self.ask_store(seat, call, request),
            Action::Delete(call, ids) => self.ask_deleter(seat, call, &ids),
            Action::Connect(call) => self.connect(seat, call),
            Action::Publish(publish) => self.publish(seat, &publish),
            Action::Report(event) => self.check_event(seat, &event),
            Action::Exit(result) => {
                self.crash(seat);
                if let Err(fault) = result {
                    self.answer_halt(seat, &fault);
                }
            }
        }
    }
}
