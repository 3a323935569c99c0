//! One attempt's place among the handlers that may run at once.

use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::lock;

/// The attempt owns it. Messages only refer to it, so one that the application keeps takes no slot.
pub(crate) struct Slot {
    slots: Arc<Semaphore>,
    permit: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Slot {
    pub(crate) fn new(permit: OwnedSemaphorePermit) -> Arc<Self> {
        Arc::new(Self { slots: permit.semaphore().clone(), permit: Mutex::new(Some(permit)) })
    }

    pub(crate) async fn release_during<T>(slot: &Weak<Self>, wait: impl Future<Output = T>) -> T {
        let slots = slot.upgrade().map(|slot| {
            lock(&slot.permit).take();
            slot.slots.clone()
        });
        let output = wait.await;
        if let Some(slots) = slots
            && let Ok(permit) = slots.acquire_owned().await
            && let Some(slot) = slot.upgrade()
        {
            *lock(&slot.permit) = Some(permit);
        }
        output
    }
}
