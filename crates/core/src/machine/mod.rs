//! The state machine behind every feed: facts go in, actions come out.
//!
//! It is public for `dispatcher-runtime` and the simulator, and is not part of the stable API.

mod checkpoint;
mod delivery;
mod health;
mod lease;
mod link;
mod ownership;
mod protocol;
mod reader;
mod retry;
mod stall;
mod unroutable;
mod window;

use std::collections::VecDeque;
use std::time::Duration;

pub use protocol::{
    Action, Call, Fact, Item, Publish, Receiver, SourceReply, SourceRequest, StoreReply,
    StoreRequest, Uptime,
};

use self::checkpoint::Checkpoint;
use self::lease::Lease;
use self::link::Link;
use self::reader::Reader;
use self::retry::Retry;
use self::stall::Stall;
use self::window::Window;
use crate::{Event, Fault, RecordRef, Settings, Status, Tag};

/// A stop waits this long for confirms, and this long in all.
const DRAIN_TIME: Duration = Duration::from_secs(4);
const STOP_TIME: Duration = Duration::from_secs(8);

/// One feed's delivery rules. Any order of calls is legal.
///
/// After each fact, call [`Machine::poll_action`] until it gives `None`, and hand in a
/// [`Fact::Tick`] by [`Machine::poll_deadline`].
#[derive(Debug)]
pub struct Machine {
    settings: Settings,
    seed: u64,
    now: Uptime,
    calls: Call,
    last_tag: Tag,
    role: Role,
    link: Link,
    /// The store call in progress, and when it was made.
    store_call: Option<(Call, StoreRequest, Uptime)>,
    store_retry: Retry,
    allowance: usize,
    life: Life,
    events: VecDeque<Event>,
    counters: Status,
}

#[derive(Debug)]
enum Role {
    /// It asks for the feed again at this time. `owner` is who had it when it last asked.
    Candidate {
        ask_at: Uptime,
        owner: Option<String>,
    },
    Loading(Lease),
    Owner(Box<Tenure>),
    /// It has given up the feed, on its way out.
    Resigned,
}

/// All that lasts only as long as this instance owns the feed.
#[derive(Debug)]
struct Tenure {
    lease: Lease,
    reader: Reader,
    window: Window,
    checkpoint: Checkpoint,
    /// The oldest record, while it waits to be quarantined, and the reason.
    poison: Option<(RecordRef, String)>,
    /// The kind of the present stall, once it has been reported.
    reported_stall: Option<&'static str>,
    just_renewed: bool,
}

#[derive(Debug)]
enum Life {
    Running,
    Stopping { since: Uptime, halt: Option<Fault> },
    Ended { halt: Option<Fault>, told: bool },
}

impl Machine {
    /// `seed` spreads out the retries of different feeds.
    pub fn new(mut settings: Settings, seed: u64) -> Self {
        settings.lease_ttl = settings.lease_ttl.max(Duration::from_millis(100));
        Self {
            settings,
            seed,
            now: Uptime::ZERO,
            calls: Call::default(),
            last_tag: Tag(0),
            role: Role::Candidate { ask_at: Uptime::ZERO, owner: None },
            link: Link::new(seed.rotate_left(16)),
            store_call: None,
            store_retry: Retry::new(50, 1000, seed.rotate_left(32)),
            allowance: usize::MAX,
            life: Life::Running,
            events: VecDeque::new(),
            counters: Status::default(),
        }
    }

    /// Takes in one fact.
    pub fn handle(&mut self, fact: Fact, now: Uptime) {
        self.now = self.now.max(now);
        if matches!(self.life, Life::Ended { .. }) {
            return;
        }
        match fact {
            Fact::Tick => {}
            Fact::Source(call, reply) => self.on_source(call, reply),
            Fact::Store(call, reply) => self.on_store(call, reply),
            Fact::Link(call, result) => self.on_link(call, result),
            Fact::Outcomes(outcomes) => {
                outcomes.into_iter().for_each(|(tag, outcome)| self.on_outcome(tag, outcome))
            }
            Fact::Rejected(tag, fault) => self.on_rejected(tag, fault),
            Fact::Allowance(bytes) => self.allowance = bytes,
            Fact::Broken(fault) => self.stop(Some(fault)),
            Fact::Stop => self.stop(None),
        }
        self.review_delivery();
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        // Publishing comes first, since a stream that waits for its confirm is the bottleneck.
        self.poll_publish()
            .or_else(|| self.poll_source())
            .or_else(|| self.poll_store())
            .or_else(|| self.poll_connect())
            .or_else(|| self.poll_end())
    }

    /// When the machine next needs a [`Fact::Tick`].
    pub fn poll_deadline(&self) -> Option<Uptime> {
        let stop = match self.life {
            Life::Running => [None; 3],
            Life::Stopping { since, .. } => {
                [ownership::LAST_ANSWER_TIME, DRAIN_TIME, STOP_TIME].map(|wait| Some(since + wait))
            }
            Life::Ended { .. } => return None,
        };
        let mut role = [None; 6];
        let mut flying_since = None;
        match &self.role {
            Role::Candidate { ask_at, .. } => role[0] = Some(*ask_at),
            Role::Loading(_) | Role::Resigned => {}
            Role::Owner(tenure) => {
                flying_since = tenure.window.flying_since();
                let [late, silent] = Stall::deadlines(&tenure.window);
                role = [
                    Some(tenure.lease.renew_at()),
                    Some(tenure.lease.ends_at()),
                    Some(tenure.reader.retry().at()),
                    tenure.checkpoint.due_at(),
                    late,
                    silent,
                ];
            }
        }
        let times = stop.into_iter().chain(role).chain(self.link.deadlines(flying_since));
        times
            .flatten()
            .chain([self.store_retry.at()])
            .filter(|at| self.now < *at && *at < Uptime::MAX)
            .min()
    }

    /// The bytes that the feed holds, or has asked its source for.
    pub fn held_bytes(&self) -> usize {
        self.tenure()
            .map_or(0, |tenure| tenure.window.held().bytes + tenure.reader.reserved_bytes())
    }

    fn tenure(&self) -> Option<&Tenure> {
        match &self.role {
            Role::Owner(tenure) => Some(tenure),
            _ => None,
        }
    }

    /// Begins the way out: drain, save, release. The first fault is the one that counts.
    fn stop(&mut self, fault: Option<Fault>) {
        if matches!(self.life, Life::Running) {
            self.life = Life::Stopping { since: self.now, halt: None };
        }
        if let (Life::Stopping { halt: halt @ None, .. }, Some(fault)) = (&mut self.life, fault) {
            self.events.push_back(Event::Fatal(fault.clone()));
            *halt = Some(fault);
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.life, Life::Running)
    }

    fn has_been_stopping_for(&self, time: Duration) -> bool {
        matches!(self.life, Life::Stopping { since, .. } if self.now >= since + time)
    }

    fn poll_end(&mut self) -> Option<Action> {
        let (resigned, late) = (self.has_resigned(), self.has_been_stopping_for(STOP_TIME));
        if let Life::Stopping { halt, .. } = &mut self.life
            && (resigned || late)
        {
            if !resigned {
                let text = "stopped without the store's answer: the next owner may wait for the lease and repeat some messages";
                self.events.push_back(Event::Error(Fault::transient(text)));
            }
            self.events.push_back(Event::Stopped);
            self.life = Life::Ended { halt: halt.take(), told: false };
            self.role = Role::Resigned;
        }
        if let Some(event) = self.events.pop_front() {
            return Some(Action::Report(event));
        }
        let Life::Ended { halt, told: told @ false } = &mut self.life else { return None };
        *told = true;
        Some(Action::Exit(halt.clone().map_or(Ok(()), Err)))
    }
}
