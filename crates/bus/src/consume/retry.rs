//! How often and how soon to try again.

use std::time::Duration;

use crate::Error;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// How often a handler is tried, and how long a message waits between attempts.
///
/// The default is 6 attempts, with waits of 2, 4, 8, 16 and 32 seconds.
///
/// ```
/// use std::time::Duration;
/// use dispatcher_bus::Retry;
///
/// let persistent = Retry::attempts(20).backoff(Duration::from_secs(1), Duration::from_secs(60));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Retry {
    attempts: u32,
    first: Duration,
    longest: Duration,
    hold_limit: Duration,
}

impl Retry {
    /// At most this many attempts, the first included.
    pub fn attempts(attempts: u32) -> Self {
        Self { attempts: attempts.max(1), ..Self::default() }
    }

    /// One attempt.
    pub fn never() -> Self {
        Self::attempts(1)
    }

    /// No limit on attempts, and no [hold limit](Self::hold_limit). A message that waits in place
    /// for longer than the broker's `consumer_timeout` is delivered again, in order.
    pub fn forever() -> Self {
        Self::attempts(u32::MAX).hold_limit(Duration::MAX)
    }

    /// The first wait is `first`, and each later wait is twice as long, up to `longest`. The
    /// defaults are 2 s and 60 s, and each is kept between a millisecond and a year.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        let first = first.clamp(Duration::from_millis(1), 365 * DAY);
        Self { first, longest: longest.clamp(first, 365 * DAY), ..self }
    }

    /// Limits the sum of one message's waits on a subscription that keeps the message unacked
    /// between attempts, such as an ordered subscription. If the waits add up to more, the
    /// subscriber fails to start. The default of 25 minutes is just under the broker's default
    /// `consumer_timeout`.
    ///
    /// On such a subscription, a handler that has timed out gets another attempt only if that
    /// attempt would also end within the hold limit.
    pub fn hold_limit(self, hold_limit: Duration) -> Self {
        Self { hold_limit, ..self }
    }

    /// The wait that follows this attempt, unless it is the last.
    pub(super) fn after(&self, attempt: u32) -> Option<Duration> {
        (attempt < self.attempts).then(|| self.wait(attempt))
    }

    pub(super) fn wait(&self, attempt: u32) -> Duration {
        let doubled = |wait: Duration, _| (wait * 2).min(self.longest);
        (1..attempt.min(Self::DOUBLINGS)).fold(self.first, doubled)
    }

    /// Each different wait.
    pub(super) fn delays(&self) -> Vec<Duration> {
        let mut delays: Vec<_> = (1..=Self::DOUBLINGS).map_while(|n| self.after(n)).collect();
        delays.dedup();
        delays
    }

    pub(super) fn may_hold_for(&self, time: Duration) -> bool {
        time <= self.hold_limit
    }

    pub(super) fn check_hold(&self) -> Result<(), Error> {
        let delays = self.delays();
        let repeats = self.attempts - 1 - delays.len() as u32;
        let total = delays.iter().sum::<Duration>() + self.longest * repeats;
        if total <= self.hold_limit {
            return Ok(());
        }
        let limit = self.hold_limit;
        Err(Error::config(format!(
            "this subscription keeps a message unacked between retries, for \
             {total:?} in all, but the hold limit is {limit:?}"
        ))
        .with_fix(
            "retry for less time, or raise the broker's consumer_timeout and Retry::hold_limit",
        ))
    }

    /// Enough to take a millisecond to a year.
    const DOUBLINGS: u32 = 40;
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            attempts: 6,
            first: Duration::from_secs(2),
            longest: Duration::from_secs(60),
            hold_limit: Duration::from_secs(25 * 60),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_to_the_longest_and_end_with_the_attempts() {
        let seconds = |retry: Retry| -> Vec<_> {
            (1..).map_while(|n| retry.after(n)).map(|wait| wait.as_secs()).collect()
        };
        assert_eq!(seconds(Retry::default()), [2, 4, 8, 16, 32]);
        assert_eq!(seconds(Retry::attempts(9)), [2, 4, 8, 16, 32, 60, 60, 60]);
        assert_eq!(Retry::attempts(9).delays().len(), 6);
        assert!(seconds(Retry::attempts(0)).is_empty());
    }

    #[test]
    fn extreme_settings_do_not_overflow() {
        let retry = Retry::attempts(u32::MAX).backoff(Duration::ZERO, Duration::MAX);
        assert_eq!(retry.after(u32::MAX - 1), Some(365 * DAY));
        assert_eq!(retry.delays().last(), Some(&(365 * DAY)));
        assert!(retry.check_hold().is_err());
    }

    #[test]
    fn the_hold_limit_counts_every_wait() {
        // 62 s of doubling, and then a minute each.
        assert!(Retry::attempts(29).check_hold().is_ok());
        assert!(Retry::attempts(30).check_hold().is_err());
    }
}
