//! Watching and stopping a feed from outside.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bson::DateTime;
use dispatcher_core::machine::Machine;
use dispatcher_core::{Event, Fault, Phase, Settings, Status, Uptime};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, broadcast};
use tokio::time::Instant;

/// How many events a listener can fall behind.
const EVENT_BUFFER: usize = 4096;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Watches and stops a [`Dispatcher`](crate::Dispatcher), before, while and after it runs.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    started_at: Instant,
    machine: Mutex<Machine>,
    listeners: Mutex<Listeners>,
    stop: Notify,
}

enum Listeners {
    /// The buffer is made for the first listener, since most feeds have none.
    None,
    Some(broadcast::Sender<Event>),
    Closed,
}

/// A feed's events, from the moment that [`Handle::events`] was called.
#[derive(Debug)]
pub struct EventStream(broadcast::Receiver<Event>);

/// The listener fell behind and missed this many events. Delivery never waits for a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("missed {0} events")]
pub struct Missed(pub u64);

impl Handle {
    /// Asks the feed to stop reading, drain its confirms, save and release its lease.
    /// [`Dispatcher::run`](crate::Dispatcher::run) returns within 9 seconds.
    pub fn stop(&self) {
        self.0.stop.notify_one();
    }

    /// The feed's state and counters now.
    pub fn status(&self) -> Status {
        self.machine().status(self.uptime(), DateTime::now())
    }

    /// Changes [`Settings::idle_checkpoint_interval`] while the feed runs.
    pub fn set_idle_checkpoint_interval(&self, interval: Duration) {
        self.machine().set_idle_checkpoint_interval(interval);
    }

    /// Waits until the feed is in `phase`. It looks every 10 ms, so it can miss a shorter phase.
    ///
    /// # Errors
    ///
    /// The feed has ended in another phase. After a halt, the error is the halt's.
    pub async fn wait_for(&self, phase: Phase) -> Result<(), Fault> {
        loop {
            let status = self.status();
            match status.phase {
                reached if reached == phase => return Ok(()),
                Phase::Halted | Phase::Stopped => {
                    let stopped =
                        || Fault::fatal(format!("the feed has stopped, so it will not be {phase}"));
                    return Err(status.reason.unwrap_or_else(stopped));
                }
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Starts listening to the feed's events.
    pub fn events(&self) -> EventStream {
        let mut listeners = lock(&self.0.listeners);
        EventStream(match &*listeners {
            Listeners::Some(sender) => sender.subscribe(),
            Listeners::Closed => broadcast::channel(1).1,
            Listeners::None => {
                let (sender, receiver) = broadcast::channel(EVENT_BUFFER);
                *listeners = Listeners::Some(sender);
                receiver
            }
        })
    }

    pub(crate) fn new() -> Self {
        Self(Arc::new(Shared {
            started_at: Instant::now(),
            machine: Mutex::new(Machine::new(Settings::default(), 0)),
            listeners: Mutex::new(Listeners::None),
            stop: Notify::new(),
        }))
    }

    pub(crate) fn machine(&self) -> MutexGuard<'_, Machine> {
        lock(&self.0.machine)
    }

    pub(crate) fn started_at(&self) -> Instant {
        self.0.started_at
    }

    pub(crate) fn uptime(&self) -> Uptime {
        self.0.started_at.elapsed()
    }

    pub(crate) async fn stop_requested(&self) {
        self.0.stop.notified().await;
    }

    pub(crate) fn emit(&self, event: Event) {
        if let Listeners::Some(sender) = &*lock(&self.0.listeners) {
            // It fails only when every listener has gone.
            let _ = sender.send(event);
        }
    }

    pub(crate) fn close_events(&self) {
        *lock(&self.0.listeners) = Listeners::Closed;
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl EventStream {
    /// The next event, or `None` once the feed has ended. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Event, Missed>> {
        match self.0.recv().await {
            Ok(event) => Some(Ok(event)),
            Err(RecvError::Lagged(count)) => Some(Err(Missed(count))),
            Err(RecvError::Closed) => None,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
