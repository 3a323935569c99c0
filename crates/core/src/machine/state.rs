//! The machine's state.

use std::collections::VecDeque;
use std::time::Duration;

use super::checkpoint::Checkpoint;
use super::deletions::Deletions;
use super::link::Link;
use super::protocol::{Allowance, Call, StoreRequest};
use super::reader::Reader;
use super::retry::Retry;
use super::scheduler::{Poison, Scheduler};
use super::sequence::{Numbering, Sequencer};
use super::turn::Turn;
use crate::{
    AppendLog, Event, Fault, LeaseKeeper, ResumeState, Settings, Stamp, Status, Tag, Uptime,
    Version,
};

/// How long a stop waits to learn whether it has just gained a lease that it should release.
pub(super) const ACQUIRE_WAIT_ON_STOP: Duration = Duration::from_secs(1);
/// How long a stop waits for confirms and deletions.
pub(super) const DRAIN_TIME: Duration = Duration::from_secs(4);
/// How long a stop takes at most.
pub(super) const STOP_TIME: Duration = Duration::from_secs(8);

/// One feed's delivery rules. Any order of calls is legal.
///
/// After each fact, call [`Machine::poll_action`] until it gives `None`, and hand in a
/// [`Fact::Tick`](super::Fact::Tick) by [`Machine::poll_deadline`].
#[derive(Debug)]
pub struct Machine {
    pub(super) settings: Settings,
    /// Whether delivered documents are deleted.
    pub(super) deletes: bool,
    /// The receiver, if it is an append-only log.
    pub(super) log: Option<AppendLog>,
    pub(super) seed: u64,
    pub(super) now: Uptime,
    pub(super) calls: Call,
    pub(super) last_tag: Tag,
    pub(super) role: Role,
    pub(super) lease: LeaseKeeper,
    pub(super) link: Link,
    /// The store call in progress, and when it was made.
    pub(super) store_call: Option<(Call, StoreRequest, Uptime)>,
    pub(super) store_retry: Retry,
    /// The newest state that the store has acknowledged, until the next load or another owner.
    pub(super) last_saved: Option<Version>,
    pub(super) allowance: Allowance,
    pub(super) run_state: RunState,
    pub(super) has_recorded_halt: bool,
    /// Whether only the ordering kept the last step from publishing more.
    pub(super) waits_for_key: bool,
    pub(super) events: VecDeque<Event>,
    pub(super) counters: Status,
}

#[derive(Debug)]
pub(super) enum Role {
    /// It is trying to acquire the lease.
    Candidate,
    /// It has the lease, and is loading the checkpoint.
    Loading,
    Owner(Box<LeaderSession>),
    /// It is stopping, and has given up the lease.
    Released,
}

/// All that lasts only as long as this instance owns the feed.
#[derive(Debug)]
pub(super) struct LeaderSession {
    pub(super) reader: Reader,
    pub(super) scheduler: Scheduler,
    pub(super) deletions: Deletions,
    pub(super) checkpoint: Checkpoint,
    /// `None` unless the receiver is a log that deduplicates.
    pub(super) sequencer: Option<Sequencer>,
    /// The record that waits to be quarantined.
    pub(super) poison: Option<Box<Poison>>,
    /// The kind of the present stall, once it has been reported.
    pub(super) reported_stall: Option<&'static str>,
    pub(super) just_renewed: bool,
    pub(super) turn: Turn,
    /// Whether it has dropped refused messages to free memory, and has made no progress since.
    pub(super) has_freed_memory: bool,
}

impl LeaderSession {
    /// Takes a position before which every record has settled. The checkpoint moves there once
    /// the documents before it are deleted.
    pub(super) fn advance(&mut self, state: ResumeState) {
        self.has_freed_memory &= self.settled().is_some_and(|last| last.progress == state.progress);
        if let Some(state) = self.deletions.pass(state) {
            self.checkpoint.advance(state);
        }
    }

    /// The newest position before which every record has settled, whether deleted or not.
    pub(super) fn settled(&self) -> Option<&ResumeState> {
        self.deletions.newest_position().or(self.checkpoint.settled())
    }

    /// The stamp of the last message before the [`settled`](Self::settled) position.
    pub(super) fn settled_stamp(&self) -> Stamp {
        self.settled().and_then(|state| state.extensions.stamp).unwrap_or_default()
    }

    /// Whether the source is open, and few enough documents wait to be deleted.
    pub(super) fn can_read(&self) -> bool {
        self.reader.is_open() && !self.deletions.is_full()
    }
}

#[derive(Debug)]
pub(super) enum RunState {
    Running,
    Stopping { since: Uptime, halt: Option<Fault> },
    Ended { halt: Option<Fault>, exited: bool },
}

impl Machine {
    /// `seed` spreads out the retries of different feeds.
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self {
            lease: LeaseKeeper::new(settings.lease_ttl),
            settings,
            deletes: false,
            log: None,
            seed,
            now: Uptime::ZERO,
            calls: Call::default(),
            last_tag: Tag(0),
            role: Role::Candidate,
            link: Link::new(seed.rotate_left(16)),
            store_call: None,
            store_retry: Retry::new(50, 1000, seed.rotate_left(32)),
            last_saved: None,
            allowance: Allowance::UNLIMITED,
            has_recorded_halt: false,
            run_state: RunState::Running,
            waits_for_key: false,
            events: VecDeque::new(),
            counters: Status::default(),
        }
    }

    /// Changes [`Settings::idle_checkpoint_interval`].
    pub fn set_idle_checkpoint_interval(&mut self, interval: Duration) {
        self.settings.idle_checkpoint_interval = interval;
        if let Role::Owner(session) = &mut self.role {
            session.checkpoint.set_idle_interval(interval);
        }
    }

    pub(super) fn session(&self) -> Option<&LeaderSession> {
        match &self.role {
            Role::Owner(session) => Some(session),
            _ => None,
        }
    }

    pub(super) fn session_mut(&mut self) -> Option<&mut LeaderSession> {
        match &mut self.role {
            Role::Owner(session) => Some(session),
            _ => None,
        }
    }

    /// Drops all that has been read, to read it again from the settled position. No message may be
    /// in flight.
    pub(super) fn rewind(&mut self) {
        let Role::Owner(session) = &mut self.role else { return };
        let numbering = self.log.map(|log| Numbering::new(log, session.settled_stamp()));
        let partial_record = session.scheduler.partial_record(self.deletes);
        session.reader =
            Reader::new(session.settled().cloned(), &self.settings, self.seed, self.now);
        session.scheduler = Scheduler::new(&self.settings, partial_record, numbering);
        session.turn = Turn::Unneeded;
    }

    /// Begins to stop: drain, save, release. The first fault is the one that counts.
    pub(super) fn stop(&mut self, fault: Option<Fault>) {
        if matches!(self.run_state, RunState::Running) {
            self.run_state = RunState::Stopping { since: self.now, halt: None };
        }
        if let (RunState::Stopping { halt: halt @ None, .. }, Some(fault)) =
            (&mut self.run_state, fault)
        {
            self.events.push_back(Event::Fatal(fault.clone()));
            *halt = Some(fault);
        }
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.run_state, RunState::Running)
    }

    /// Whether it has been asked to stop, and still waits for confirms.
    pub(super) fn is_draining(&self) -> bool {
        matches!(self.run_state, RunState::Stopping { halt: None, .. })
            && !self.has_been_stopping_for(DRAIN_TIME)
    }

    pub(super) fn has_been_stopping_for(&self, time: Duration) -> bool {
        matches!(self.run_state, RunState::Stopping { since, .. } if self.now >= since + time)
    }
}
