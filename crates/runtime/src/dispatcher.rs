//! The loop that carries facts to the machine and its actions to the ports.

use std::time::Duration;

use dispatcher_core::machine::{Action, Fact, Machine};
use dispatcher_core::{Deleter, Encoder, Event, Fault, Publisher, Settings, Source, Store};
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::log::Log;
use crate::workers::{Ports, Workers};
use crate::{Budget, Handle};

/// One feed: a source, a publisher and a store, joined by the delivery rules.
#[must_use = "a dispatcher does nothing until it is run"]
pub struct Dispatcher {
    ports: Ports,
    name: String,
    settings: Settings,
    budget: Budget,
    handle: StopOnDrop,
}

/// Tells the handles that the feed is over, however it ends.
struct StopOnDrop(Handle);

impl Dispatcher {
    /// A feed with the default [`Settings`].
    pub fn new(
        source: impl Source,
        mut publisher: impl Publisher,
        store: impl Store,
        encoder: impl Encoder,
    ) -> Self {
        if encoder.uses_routing_keys() {
            publisher.expect_routing_keys();
        }
        Self {
            ports: Ports::new(source, publisher, store, encoder),
            name: "default".to_owned(),
            settings: Settings::default(),
            budget: Budget::new(usize::MAX),
            handle: StopOnDrop(Handle::new()),
        }
    }

    /// Names the feed in logs.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Replaces the settings.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    /// Deletes each document once all of its messages have reached a queue. The checkpoint passes a
    /// document only after that.
    pub fn deleter(mut self, deleter: impl Deleter) -> Self {
        self.ports.set_deleter(deleter);
        self
    }

    /// Shares a limit on memory with other feeds.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = budget;
        self
    }

    /// A handle to watch and stop the feed.
    pub fn handle(&self) -> Handle {
        self.handle.0.clone()
    }

    /// Runs the feed on the current Tokio runtime, until it is stopped or its source ends.
    ///
    /// Dropping the future is as safe as a crash: nothing is lost, some messages are repeated, and
    /// the next owner waits for the lease to run out.
    ///
    /// # Errors
    ///
    /// The fault that halted the feed. Outages are retried for ever and never end it.
    pub async fn run(self) -> Result<(), Fault> {
        let span = tracing::error_span!("feed", feed = self.name);
        self.drive().instrument(span).await
    }

    async fn drive(self) -> Result<(), Fault> {
        let handle = &self.handle.0;
        let (deletes, append_log) = (self.ports.has_deleter(), self.ports.append_log);
        let mut workers = self.ports.start(handle.started_at(), self.settings.max_in_flight.get());
        let mut share = self.budget.share();
        let mut log = Log::new(&self.settings);
        let machine = Machine::new(self.settings, fastrand::u64(..));
        let machine = append_log.into_iter().fold(machine, Machine::appending);
        *handle.machine() = if deletes { machine.deleting() } else { machine };
        let timer = sleep_until(Instant::now());
        tokio::pin!(timer);
        loop {
            let fact = tokio::select! {
                biased;
                () = handle.stop_requested() => Fact::Stop,
                fact = workers.next_fact() => fact,
                () = share.turn() => Fact::Tick,
                () = &mut timer => Fact::Tick,
            };
            let now = handle.uptime();
            let mut events = Vec::new();
            let (exit, deadline) = {
                let mut machine = handle.machine();
                machine.handle(Fact::Memory(share.allowance()), now);
                machine.handle(fact, now);
                let exit = act(&mut machine, &mut workers, &mut events);
                share.update(machine.held_bytes(), machine.waits_for_memory());
                (exit, machine.poll_deadline())
            };
            for event in events {
                log.event(&event, now);
                handle.emit(event);
            }
            log.progress(now, || handle.status());
            if let Some(result) = exit {
                workers.close().await;
                return result;
            }
            // A tick too many is harmless, and moving the timer for every confirm is not free.
            let at = handle.started_at()
                + deadline.unwrap_or(Duration::MAX).min(now + crate::log::PROGRESS_INTERVAL);
            if timer.is_elapsed() || at < timer.deadline() {
                timer.as_mut().reset(at);
            }
        }
    }
}

/// Carries out all that the machine asks for, and gives its result once it has ended.
fn act(
    machine: &mut Machine,
    workers: &mut Workers,
    events: &mut Vec<Event>,
) -> Option<Result<(), Fault>> {
    while let Some(action) = machine.poll_action() {
        match action {
            Action::Source(call, request) => workers.ask_source(call, request),
            Action::Store(call, request) => workers.ask_store(call, request),
            Action::Delete(call, ids) => workers.ask_deleter(call, ids),
            Action::Connect(call) => workers.connect(call, machine.producer()),
            Action::Publish(publish) => workers.publish(publish),
            Action::Report(event) => events.push(event),
            Action::Exit(result) => return Some(result),
        }
    }
    None
}

impl std::fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dispatcher")
            .field("name", &self.name)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.machine().handle(Fact::Stop, self.0.uptime());
        self.0.close_events();
    }
}
