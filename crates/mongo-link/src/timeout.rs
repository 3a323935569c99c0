//! How long the server may take over one batch.
//!
//! A server that skips a long run of writes to other collections cannot be told from a dead
//! connection. A fixed limit would cut the same work short for ever, so each timeout doubles it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

const INITIAL: Duration = Duration::from_secs(15);
const MAX: Duration = Duration::from_secs(3600);
/// Quick calls come between a timeout and the next try, so only time brings the limit down again.
const RESET_AFTER: Duration = Duration::from_secs(300);

/// Clones share the limit.
#[derive(Clone, Debug, Default)]
pub(crate) struct AdaptiveTimeout(Arc<Mutex<Option<Raised>>>);

#[derive(Clone, Copy, Debug)]
struct Raised {
    limit: Duration,
    needed_at: Instant,
}

impl AdaptiveTimeout {
    pub(crate) fn limit(&self) -> Duration {
        self.raised()
            .filter(|raised| raised.needed_at.elapsed() < RESET_AFTER)
            .map_or(INITIAL, |raised| raised.limit)
    }

    /// Records that a call with this limit has ended after `time`.
    pub(crate) fn record(&self, time: Duration, limit: Duration) {
        if time >= INITIAL {
            let limit = if time >= limit { (2 * limit).min(MAX) } else { limit };
            *self.raised() = Some(Raised { limit, needed_at: Instant::now() });
        }
    }

    fn raised(&self) -> MutexGuard<'_, Option<Raised>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn timeouts_double_the_limit_and_only_a_quiet_period_lowers_it() {
        let timeout = AdaptiveTimeout::default();
        for seconds in [15, 30, 60, 120] {
            let limit = timeout.clone().limit();
            assert_eq!(limit, Duration::from_secs(seconds));
            timeout.record(limit, limit);
            timeout.record(Duration::from_millis(1), timeout.limit());
        }
        tokio::time::advance(RESET_AFTER).await;
        assert_eq!(timeout.limit(), INITIAL);
    }
}
