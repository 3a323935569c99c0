//! Waits between attempts.

use std::time::Duration;

/// A connection that has lasted this long counts as a success.
const STABLE_TIME: Duration = Duration::from_secs(10);

/// Waits that double up to a limit, each cut at random to between half and all of its length.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
    jitter: u64,
}

impl Backoff {
    /// The same `seed` gives the same waits. Give each process its own, so that they spread out.
    pub fn new(first: Duration, longest: Duration, seed: u64) -> Self {
        Self { first, longest, failures: 0, jitter: seed }
    }

    /// The waits between attempts to connect to a server: from 100 ms up to 5 s.
    pub fn for_reconnecting(seed: u64) -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(5), seed)
    }

    /// Changes the longest wait.
    #[must_use]
    pub fn up_to(self, longest: Duration) -> Self {
        Self { longest, ..self }
    }

    /// Counts a failure and says how long to wait before the next attempt.
    pub fn next_wait(&mut self) -> Duration {
        let whole = self.first.saturating_mul(1 << self.failures.min(30)).min(self.longest);
        self.failures = self.failures.saturating_add(1);
        // Knuth's linear congruential step, whose high bits are the good ones.
        self.jitter = self.jitter.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        whole / 2 + whole / 512 * u32::from(self.jitter.to_be_bytes()[0])
    }

    /// Starts again from the first wait, after a success.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Resets the waits if the connection that has just ended lasted 10 s, and says whether it did.
    pub fn reset_if_stable(&mut self, lasted: Duration) -> bool {
        if lasted >= STABLE_TIME {
            self.reset();
        }
        lasted >= STABLE_TIME
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_to_the_limit_and_stay_there() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8), 7);
        for whole in [1, 2, 4].into_iter().chain([8; 100]).map(Duration::from_secs) {
            let wait = backoff.next_wait();
            assert!(whole / 2 <= wait && wait <= whole, "{wait:?} of {whole:?}");
        }
        backoff.reset();
        assert!(backoff.next_wait() <= Duration::from_secs(1));
    }
}
