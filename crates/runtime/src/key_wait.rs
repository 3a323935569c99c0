//! Notices a feed that is behind because of its ordering.

use std::time::Duration;

use dispatcher_core::{Ordering, Status, Uptime};

/// A feed that is this far behind has more than a burst to send.
const LEAST_LAG: Duration = Duration::from_secs(2);
/// A stall looks the same until it is reported, after 5 s.
const LEAST_DURATION: Duration = Duration::from_secs(9);
const ADVICE_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct KeyWait {
    ordering: Ordering,
    /// When the status was last seen, and its `key_wait` then.
    last: (Uptime, Duration),
    /// Since when the feed has been behind, and waiting for most of the time.
    since: Option<Uptime>,
    next_advice_at: Uptime,
}

impl KeyWait {
    pub(crate) fn new(ordering: Ordering) -> Self {
        Self { ordering, ..Self::default() }
    }

    /// Takes the status every few seconds, and gives the setting that would help when that is due.
    pub(crate) fn advice(&mut self, status: &Status, now: Uptime) -> Option<&'static str> {
        let (seen_at, waited) = std::mem::replace(&mut self.last, (now, status.key_wait));
        let is_limited = status.phase.is_ready()
            && status.lag >= LEAST_LAG
            && status.key_wait.saturating_sub(waited) > now.saturating_sub(seen_at) / 2;
        self.since = is_limited.then(|| self.since.unwrap_or(seen_at));
        self.since.filter(|since| now >= (*since + LEAST_DURATION).max(self.next_advice_at))?;
        self.next_advice_at = now + ADVICE_INTERVAL;
        Some(match self.ordering {
            Ordering::Stream => {
                "set ordering = \"keyed\", unless consumers rely on the order across streams; if \
                 a single stream is busy, only \"pipelined\" is faster, but a message that the \
                 broker refuses can then arrive out of order"
            }
            _ => {
                "set ordering = \"pipelined\", if consumers can accept that a message which the \
                 broker refuses may arrive out of order"
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use dispatcher_core::Phase;

    use super::*;

    /// The seconds of a minute at which there is advice.
    fn advised_at(phase: Phase, lag_seconds: u64, waiting_share: f64) -> Vec<u64> {
        let mut key_wait = KeyWait::new(Ordering::Stream);
        let is_advised = |second: &u64| {
            let (mut status, now) = (Status::default(), Duration::from_secs(*second));
            (status.phase, status.lag) = (phase, Duration::from_secs(lag_seconds));
            status.key_wait = now.mul_f64(waiting_share);
            key_wait.advice(&status, now).is_some()
        };
        (5..=60).step_by(5).filter(is_advised).collect()
    }

    #[test]
    fn advice_comes_once_and_only_to_a_working_feed_that_is_behind_and_mostly_waits() {
        assert_eq!(advised_at(Phase::Live, 30, 0.9), [10]);
        assert!(advised_at(Phase::Live, 30, 0.4).is_empty());
        assert!(advised_at(Phase::Live, 0, 0.9).is_empty());
        assert!(advised_at(Phase::Stalled, 30, 0.9).is_empty());
    }
}
