//! Watching and stopping a feed from outside.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bson::DateTime;
use dispatcher_core::machine::{Machine, Uptime};
use dispatcher_core::{Event, Settings, Status};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, broadcast};
use tokio::time::Instant;

/// How many events a listener can fall behind.
const EVENT_BUFFER: usize = 4096;

/// Watches and stops a [`Dispatcher`](crate::Dispatcher), before, while and after it runs.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    born: Instant,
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

/// The listener was too slow for this many events. Delivery never waits for it.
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
            born: Instant::now(),
            machine: Mutex::new(Machine::new(Settings::default(), 0)),
            listeners: Mutex::new(Listeners::None),
            stop: Notify::new(),
        }))
    }

    pub(crate) fn machine(&self) -> MutexGuard<'_, Machine> {
        lock(&self.0.machine)
    }

    pub(crate) fn born(&self) -> Instant {
        self.0.born
    }

    pub(crate) fn uptime(&self) -> Uptime {
        self.0.born.elapsed()
    }

    pub(crate) async fn stop_requested(&self) {
        self.0.stop.notified().await;
    }

    pub(crate) fn tell(&self, event: Event) {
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
