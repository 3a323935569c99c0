//! Limits how many batches that may be large are received at a time.
//!
//! A reply can have 16 MiB whatever its batch size, and the driver reads all of it into memory. Many
//! cursors that catch up together would otherwise hold one each.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

const MOST_AT_A_TIME: usize = 3;
/// A server that takes longer than this is searching, and not sending.
const LONGEST_TURN: Duration = Duration::from_secs(2);
/// Slow queries must not keep all others from the server.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Clones share the limit.
#[derive(Clone, Debug)]
pub(crate) struct ReceiveLimit(Arc<Semaphore>);

impl Default for ReceiveLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MOST_AT_A_TIME)))
    }
}

impl ReceiveLimit {
    /// Runs a call that does not wait for new writes, once it is that call's turn.
    pub(crate) async fn run<T>(self, call: impl Future<Output = T>) -> T {
        let turn = timeout(LONGEST_WAIT, self.0.acquire()).await;
        let mut call = pin!(call);
        if let Ok(reply) = timeout(LONGEST_TURN, &mut call).await {
            return reply;
        }
        drop(turn);
        call.await
    }
}
