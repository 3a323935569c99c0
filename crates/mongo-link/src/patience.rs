//! How long the server may take over one batch.
//!
//! A server that passes over a long run of other people's writes cannot be told from a dead
//! connection. A fixed limit would cut the same work short for ever, so each timeout doubles it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_secs(15);
const LONGEST: Duration = Duration::from_secs(3600);
/// Quick calls come between a timeout and the next try, so only time brings the limit down again.
const MEMORY: Duration = Duration::from_secs(300);

/// Clones share the limit.
#[derive(Clone, Debug, Default)]
pub(crate) struct Patience(Arc<Mutex<Option<Raised>>>);

#[derive(Clone, Copy, Debug)]
struct Raised {
    limit: Duration,
    needed_at: Instant,
}

impl Patience {
    pub(crate) fn limit(&self) -> Duration {
        self.raised()
            .filter(|raised| raised.needed_at.elapsed() < MEMORY)
            .map_or(FIRST, |raised| raised.limit)
    }

    /// Notes that a call with this limit has ended.
    pub(crate) fn spent(&self, time: Duration, limit: Duration) {
        if time >= FIRST {
            let limit = if time >= limit { (2 * limit).min(LONGEST) } else { limit };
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
    async fn timeouts_double_the_limit_and_only_a_quiet_spell_lowers_it() {
        let patience = Patience::default();
        for seconds in [15, 30, 60, 120] {
            let limit = patience.clone().limit();
            assert_eq!(limit, Duration::from_secs(seconds));
            patience.spent(limit, limit);
            patience.spent(Duration::from_millis(1), patience.limit());
        }
        tokio::time::advance(MEMORY).await;
        assert_eq!(patience.limit(), FIRST);
    }
}
