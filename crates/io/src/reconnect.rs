//! The loop that reconnects with backoff.

use std::time::Duration;

use dispatcher_core::Backoff;
use tokio::time::{Instant, sleep};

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
        let backoff = Backoff::for_reconnecting(fastrand::u64(..)).up_to(longest);
        Self { backoff, attempt_began: Instant::now() }
    }

    /// Waits until the next attempt is due. After an attempt that lasted 10 s, the waits start over.
    pub async fn wait(&mut self) {
        self.reset_if_stable();
        sleep(self.backoff.next_wait()).await;
        self.attempt_began = Instant::now();
    }

    /// Starts the waits over, for a caller that has seen the attempt succeed.
    pub fn reset(&mut self) {
        self.backoff.reset();
    }

    /// Counts the attempt's time from now, so that connecting or standing by is no part of it.
    pub fn connected(&mut self) {
        self.attempt_began = Instant::now();
    }

    /// Starts the waits over if the attempt has lasted 10 s, and says whether it has.
    pub fn reset_if_stable(&mut self) -> bool {
        self.backoff.reset_if_stable(self.attempt_began.elapsed())
    }
}

impl Default for Reconnect {
    /// The longest wait is 5 s.
    fn default() -> Self {
        Self::new(Duration::from_secs(5))
    }
}
