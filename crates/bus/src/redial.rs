//! The pace of reconnection.

use std::time::Duration;

use dispatcher_core::Backoff;
use tokio::time::{Instant, sleep};

/// A link that ends sooner than this counts as one more failure, not as a success.
const STEADY: Duration = Duration::from_secs(10);

pub(crate) struct Redial {
    backoff: Backoff,
    connected: Option<Instant>,
    short_lives: u32,
}

impl Redial {
    pub(crate) fn new() -> Self {
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5), seed);
        Self { backoff, connected: None, short_lives: 0 }
    }

    pub(crate) fn connected(&mut self) {
        self.connected = Some(Instant::now());
    }

    /// Notes the end of a link, and says how many in a row have been short-lived.
    pub(crate) fn lost(&mut self) -> u32 {
        if self.connected.take().is_some_and(|since| since.elapsed() >= STEADY) {
            self.backoff.reset();
            self.short_lives = 0;
        } else {
            self.short_lives = self.short_lives.saturating_add(1);
        }
        self.short_lives
    }

    pub(crate) async fn wait(&mut self) {
        sleep(self.backoff.next_wait()).await;
    }
}
