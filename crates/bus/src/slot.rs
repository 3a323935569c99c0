//! One attempt's place among the handlers that may run at once, and the time that it has used.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{
    sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit, RwLock, Semaphore},
    time::{Instant, sleep},
};

use crate::lock;

/// Keeps an attempt that waits for its slot just before its time limit from polling too often.
const SHORTEST_SLEEP: Duration = Duration::from_millis(10);

/// The attempt owns it. Messages only refer to it, so one that the application keeps takes no slot.
pub(crate) struct Slot {
    slots: Arc<Semaphore>,
    handlers: Option<Arc<RwLock<()>>>,
    /// Calls take the slot again in turn. One that waited for a second slot could wait for ever.
    turn: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
}

struct State {
    taken: Option<(OwnedSemaphorePermit, Option<OwnedRwLockReadGuard<()>>)>,
    /// How many calls wait to take the slot again. The clock stands while any does.
    waiters: u32,
    /// The time that was used up to `since`.
    used: Duration,
    since: Instant,
}

impl Slot {
    /// `running` is a share of the lock that a handler takes whole in order to run alone.
    pub(crate) fn new(
        permit: OwnedSemaphorePermit,
        running: Option<OwnedRwLockReadGuard<()>>,
    ) -> Arc<Self> {
        let slots = permit.semaphore().clone();
        let handlers = running.as_ref().map(|guard| OwnedRwLockReadGuard::rwlock(guard).clone());
        let taken = Some((permit, running));
        let state = State { taken, waiters: 0, used: Duration::ZERO, since: Instant::now() };
        Arc::new(Self { slots, handlers, turn: Arc::default(), state: Mutex::new(state) })
    }

    /// Resolves when the attempt has used `limit`.
    pub(crate) async fn expired(&self, limit: Duration) {
        loop {
            let left = limit.saturating_sub(lock(&self.state).update_clock());
            if left.is_zero() {
                return;
            }
            sleep(left.max(SHORTEST_SLEEP)).await;
        }
    }

    pub(crate) async fn release_during<T>(slot: &Weak<Self>, wait: impl Future<Output = T>) -> T {
        let sources = slot.upgrade().map(|slot| {
            lock(&slot.state).taken = None;
            (slot.slots.clone(), slot.handlers.clone(), slot.turn.clone())
        });
        let output = wait.await;
        let Some((slots, handlers, turn)) = sources else { return output };
        let _waiter = Waiter::new(slot);
        let _turn = turn.lock().await;
        if slot.upgrade().is_some_and(|slot| lock(&slot.state).taken.is_none()) {
            let permit = slots.acquire_owned().await.ok();
            let running = match handlers {
                Some(handlers) => Some(handlers.read_owned().await),
                None => None,
            };
            if let Some((slot, permit)) = slot.upgrade().zip(permit) {
                lock(&slot.state).taken = Some((permit, running));
            }
        }
        output
    }
}

impl State {
    fn update_clock(&mut self) -> Duration {
        let since = std::mem::replace(&mut self.since, Instant::now());
        if self.waiters == 0 {
            self.used += self.since - since;
        }
        self.used
    }
}

/// Stops the attempt's clock, since it is no fault of a message that others fill the slots.
struct Waiter<'a>(&'a Weak<Slot>);

impl<'a> Waiter<'a> {
    fn new(slot: &'a Weak<Slot>) -> Self {
        let waiter = Self(slot);
        waiter.count(1);
        waiter
    }

    fn count(&self, change: i32) {
        if let Some(slot) = self.0.upgrade() {
            let mut state = lock(&slot.state);
            state.update_clock();
            state.waiters = state.waiters.saturating_add_signed(change);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.count(-1);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_wait_counts_against_the_limit_and_the_wait_for_a_slot_does_not() {
        let (slots, minute) = (Arc::new(Semaphore::new(1)), Duration::from_secs(60));
        let slot = Slot::new(slots.clone().acquire_owned().await.unwrap(), None);
        let (weak, started) = (Arc::downgrade(&slot), Instant::now());
        let other = async {
            let _permit = slots.acquire().await.unwrap();
            sleep(10 * minute).await;
        };
        tokio::join!(Slot::release_during(&weak, sleep(minute)), other, slot.expired(3 * minute));

        assert_eq!(started.elapsed().as_secs(), 12 * 60);
        assert!(slots.acquire().now_or_never().is_none(), "it has its slot again");
    }
}
