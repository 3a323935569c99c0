//! A store with leases and a quarantine that needs no server.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dispatcher_core::{Fault, Ownership, RecordRef, ResumeState, Store};
use tokio::time::Instant;

use crate::unique;

/// One instance's view of a checkpoint in memory. Its leases follow Tokio's clock.
#[derive(Debug)]
pub struct MemoryStore {
    shared: Arc<Mutex<Shared>>,
    name: String,
}

#[derive(Debug, Default)]
struct Shared {
    state: Option<ResumeState>,
    epoch: i64,
    owner: String,
    expiry: Option<Instant>,
    quarantined: Vec<RecordRef>,
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self { shared: Arc::default(), name: unique("instance") }
    }
}

impl MemoryStore {
    /// Another instance on the same checkpoint.
    #[must_use]
    pub fn rival(&self) -> Self {
        Self { shared: self.shared.clone(), ..Self::default() }
    }

    /// The last state that was saved.
    pub fn state(&self) -> Option<ResumeState> {
        self.shared.lock().unwrap().state.clone()
    }

    /// The quarantined records, each once.
    pub fn quarantined(&self) -> Vec<RecordRef> {
        self.shared.lock().unwrap().quarantined.clone()
    }

    fn as_owner<T>(&self, work: impl FnOnce(&mut Shared) -> Option<T>) -> Result<T, Fault> {
        let mut shared = self.shared.lock().unwrap();
        let done = (shared.owner == self.name).then(|| work(&mut shared));
        done.flatten().ok_or_else(|| Fault::deposed("the epoch has ended"))
    }
}

impl Store for MemoryStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        Ok(self.state())
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        self.as_owner(|shared| {
            (state.version.epoch == shared.epoch).then(|| {
                if shared.state.as_ref().is_none_or(|saved| saved.version < state.version) {
                    shared.state = Some(state.clone());
                }
            })
        })
    }

    async fn acquire(&mut self, ttl: Duration) -> Result<Ownership, Fault> {
        let mut shared = self.shared.lock().unwrap();
        if shared.owner != self.name && shared.expiry > Some(Instant::now()) {
            return Ok(Ownership::Standby { owner: shared.owner.clone() });
        }
        shared.epoch += 1;
        shared.owner.clone_from(&self.name);
        shared.expiry = Some(Instant::now() + ttl);
        Ok(Ownership::Leased { epoch: shared.epoch })
    }

    async fn renew(&mut self, ttl: Duration) -> Result<(), Fault> {
        self.as_owner(|shared| {
            shared.expiry = Some(Instant::now() + ttl);
            Some(())
        })
    }

    async fn release(&mut self) -> Result<(), Fault> {
        self.as_owner(|shared| shared.expiry.take()).ok();
        Ok(())
    }

    async fn quarantine(&mut self, record: &RecordRef, _: &str) -> Result<(), Fault> {
        let quarantined = &mut self.shared.lock().unwrap().quarantined;
        if !quarantined.contains(record) {
            quarantined.push(record.clone());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::store_contract::{check_leases, check_saves};

    #[tokio::test]
    async fn the_fake_keeps_the_store_contract() {
        let mut places = HashMap::<String, MemoryStore>::new();
        let mut open = |place: &str| places.entry(place.into()).or_default().rival();
        check_saves(&mut open).await;
        check_leases(&mut open).await;
    }
}
