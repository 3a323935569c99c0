//! The loop that reconnects with backoff.

use std::time::Duration;

use dispatcher_core::Backoff;
use tokio::time::{Instant, sleep};

/// An attempt that has lasted this long counts as a success.
const STABLE_TIME: Duration = Duration::from_secs(10);

/// Paces a loop in which each round connects, and then serves until the connection fails.
///
/// ```no_run
/// # async fn connect_and_serve() -> std::io::Result<()> { Ok(()) }
/// # async fn example() {
/// let mut reconnect = dispatcher_io::Reconnect::new(std::time::Duration::from_secs(5));
/// while let Err(error) = connect_and_serve().await {
///     eprintln!("reconnecting: {error}");
///     reconnect.wait().await;
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Reconnect {
    backoff: Backoff,
    attempt_began: Instant,
}

impl Reconnect {
    /// The waits double from 100 ms up to `longest`, with jitter. The first attempt begins now.
    pub fn new(longest: Duration) -> Self {
        let backoff = Backoff::new(Duration::from_millis(100), longest, fastrand::u64(..));
        Self { backoff, attempt_began: Instant::now() }
    }

    /// Waits until the next attempt is due. After an attempt that lasted 10 s, the waits start over.
    pub async fn wait(&mut self) {
        if self.attempt_began.elapsed() >= STABLE_TIME {
            self.reset();
        }
        sleep(self.backoff.next_wait()).await;
        self.attempt_began = Instant::now();
    }

    /// Starts the waits over, for a caller that has seen the attempt succeed.
    pub fn reset(&mut self) {
        self.backoff.reset();
    }
}
