//! Elects the active instance, by making the requests of a [`LeaseKeeper`] to a feed's store.

use std::time::Duration;

use dispatcher_core::{Fault, FaultClass, LeaseKeeper, Phase, Store};
use dispatcher_store_mongo::MongoStore;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Handle;
use super::setup::Setup;

pub(super) struct Lease {
    store: MongoStore,
    keeper: LeaseKeeper,
    handle: Handle,
    started: Instant,
}

impl Lease {
    pub(super) fn new(setup: &Setup) -> Self {
        Self {
            store: setup.registry.lease(&setup.mongo),
            keeper: LeaseKeeper::new(setup.lease_ttl),
            handle: setup.handle.clone(),
            started: Instant::now(),
        }
    }

    /// Stands by until the lease is ours, and gives its epoch. Gives `None` once MongoDB has shown
    /// another holder for longer than `limit`.
    pub(super) async fn acquire(&mut self, limit: Duration) -> Result<Option<i64>, Fault> {
        self.keeper = LeaseKeeper::new(self.keeper.ttl());
        let mut active_since = Duration::ZERO;
        loop {
            let known = self.keeper.other_owner().map(str::to_owned);
            let sent_at = self.wait_until_due().await;
            let ownership = self.store.acquire(self.keeper.ttl()).await?;
            self.keeper.acquired(ownership, sent_at, self.started.elapsed());
            match self.keeper.other_owner() {
                None => return Ok(self.keeper.epoch()),
                Some(owner) if known.as_deref() != Some(owner) => {
                    tracing::info!(active = owner, "standing by, since another instance is active");
                    active_since = self.started.elapsed();
                    self.handle.enter(Phase::Standby, None);
                }
                // From when the request was sent, so that a slow answer does not count.
                Some(_) if sent_at.saturating_sub(active_since) > limit => return Ok(None),
                Some(_) => {}
            }
        }
    }

    /// Renews the lease, and returns before another instance can take it.
    pub(super) async fn keep(&mut self) -> Fault {
        let mut cause = Fault::transient("MongoDB did not answer in time");
        loop {
            let deadline = self.started + self.keeper.ends_at();
            let renewal =
                async { (self.wait_until_due().await, self.store.renew(self.keeper.ttl()).await) };
            match timeout_at(deadline, renewal).await {
                Ok((sent_at, Ok(()))) => self.keeper.renewed(sent_at),
                Ok((_, Err(fault))) if fault.class() == FaultClass::Transient => {
                    self.keeper.failed(&fault, self.started.elapsed());
                    cause = fault;
                }
                Ok((_, Err(fault))) => return fault,
                Err(_) => {
                    return cause.with_context(
                        "this instance has stopped serving, because the lease has run out",
                    );
                }
            }
        }
    }

    /// If this fails, the next instance waits for the lease to run out.
    pub(super) async fn release(&mut self) {
        let _ = self.store.release().await;
    }

    /// Returns the time at which the next request is then sent.
    async fn wait_until_due(&self) -> Duration {
        sleep_until(self.started + self.keeper.due_at()).await;
        self.started.elapsed()
    }
}
