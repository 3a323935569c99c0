//! Elects the active replica, with the lease of a feed's store.

use std::time::Duration;

use dispatcher_core::{Fault, FaultClass, Ownership, Phase, Store};
use dispatcher_store_mongo::MongoStore;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Handle, Setup};

pub(super) struct Lease {
    store: MongoStore,
    ttl: Duration,
    handle: Handle,
    /// When the last successful request for it was sent.
    granted: Instant,
}

impl Lease {
    pub(super) fn new(setup: &Setup) -> Self {
        Self {
            store: setup.registry.store(&setup.mongo, "queryd"),
            ttl: setup.lease_ttl,
            handle: setup.handle.clone(),
            granted: Instant::now(),
        }
    }

    /// Stands by until the lease is ours, and gives its epoch. Gives `None` once MongoDB has shown
    /// another holder for longer than `limit`.
    pub(super) async fn acquire(&mut self, limit: Duration) -> Result<Option<i64>, Fault> {
        let (mut active, mut active_since) = (None, Instant::now());
        loop {
            self.granted = Instant::now();
            match self.store.acquire(self.ttl).await? {
                Ownership::Leased { epoch } => return Ok(Some(epoch)),
                Ownership::Standby { owner } if active.as_ref() != Some(&owner) => {
                    tracing::info!(active = owner, "standing by");
                    (active, active_since) = (Some(owner), Instant::now());
                    self.handle.enter(Phase::Standby, None);
                }
                // From when the request was sent, so that a slow answer does not count.
                _ if self.granted.saturating_duration_since(active_since) > limit => {
                    return Ok(None);
                }
                _ => {}
            }
            sleep((self.ttl / 6).min(Duration::from_secs(1))).await;
        }
    }

    /// Renews it, and returns before another replica can take it.
    pub(super) async fn keep(&mut self) -> Fault {
        let mut cause = Fault::transient("MongoDB did not answer in time");
        loop {
            let deadline = self.granted + self.ttl * 9 / 10;
            let renewal = async {
                sleep(self.ttl / 6).await;
                (Instant::now(), self.store.renew(self.ttl).await)
            };
            match timeout_at(deadline, renewal).await {
                Ok((sent, Ok(()))) => self.granted = sent,
                Ok((_, Err(fault))) if fault.class() == FaultClass::Transient => cause = fault,
                Ok((_, Err(fault))) => return fault,
                Err(_) => return Fault::transient(format!("the lease has run out: {cause}")),
            }
        }
    }

    /// After a failure the next replica waits for it to run out.
    pub(super) async fn release(&mut self) {
        let _ = self.store.release().await;
    }
}
