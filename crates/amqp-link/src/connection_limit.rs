//! Bounds the number of open connections.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::Error;

/// A limit that its clones share.
#[derive(Clone)]
pub(crate) struct ConnectionLimit {
    most: u16,
    free: Arc<Semaphore>,
}

/// Counts one connection until it is dropped.
pub(crate) type Slot = Option<Arc<OwnedSemaphorePermit>>;

impl ConnectionLimit {
    pub(crate) fn new(most: u16) -> Self {
        Self { most, free: Arc::new(Semaphore::new(most.into())) }
    }

    pub(crate) async fn reserve(&self, wait: Duration) -> Result<Slot, Error> {
        match timeout(wait, self.free.clone().acquire_owned()).await {
            Ok(Ok(permit)) => Ok(Some(Arc::new(permit))),
            _ => Err(Error::blocked(format!(
                "the limit of {} connections to the broker is reached, and none ended in {wait:?}",
                self.most
            ))),
        }
    }
}
