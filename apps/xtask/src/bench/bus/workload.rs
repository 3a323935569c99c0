//! What the bus's scenarios send, and where they run.

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// The window of the bare publisher.
pub(super) const IN_FLIGHT: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) number: usize,
    pub(super) note: String,
}

impl Order {
    pub(super) fn sample() -> Self {
        Self { number: 1, note: "x".repeat(1000) }
    }
}

/// Gives the client one thread, as Node and the bare publisher have.
pub(super) async fn on_one_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    tokio::task::spawn_blocking(move || runtime()?.block_on(work())).await?
}
