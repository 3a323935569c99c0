//! The engine with a clock, shared by the parts of a leader session.

use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dispatcher_core::Fault;
use dispatcher_query::engine::Engine;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

#[derive(Debug)]
pub(super) struct SharedEngine {
    engine: Mutex<Engine>,
    started: Instant,
    changed: Notify,
}

impl SharedEngine {
    pub(super) fn new(engine: Engine) -> Self {
        Self { engine: Mutex::new(engine), started: Instant::now(), changed: Notify::new() }
    }

    /// Gives the engine a fact, and wakes whoever waits for work.
    pub(super) fn update<T>(&self, fact: impl FnOnce(&mut Engine, Duration) -> T) -> T {
        let value = self.inspect(fact);
        self.changed.notify_waiters();
        value
    }

    /// For calls that make no new work.
    pub(super) fn inspect<T>(&self, question: impl FnOnce(&mut Engine, Duration) -> T) -> T {
        question(&mut self.lock(), self.started.elapsed())
    }

    /// Waits until the time that `due` gives has come.
    pub(super) async fn wait(&self, due: fn(&Engine) -> Option<Duration>) {
        loop {
            let changed = self.changed.notified();
            let at = due(&self.lock()).map(|due| self.started + due);
            match at {
                Some(at) if at <= Instant::now() => return,
                Some(at) => drop(timeout_at(at, changed).await),
                None => changed.await,
            }
        }
    }

    /// Starts a task for each piece of work that `poll` gives. It fails if a task panics, because the
    /// engine would wait for that task's answer for ever.
    pub(super) async fn spawn_each<T, F: Future<Output = ()> + Send + 'static>(
        &self,
        due: fn(&Engine) -> Option<Duration>,
        poll: fn(&mut Engine, Duration) -> Option<T>,
        start: impl Fn(T) -> F,
    ) -> Result<Infallible, Fault> {
        let mut tasks = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(ended) = tasks.join_next() => {
                    ended.map_err(|error| Fault::transient(format!("a read has failed: {error}")))?;
                }
                () = self.wait(due) => {
                    while let Some(work) = self.inspect(poll) {
                        tasks.spawn(start(work));
                    }
                }
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
