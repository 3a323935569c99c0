//! How long a confirm may take before its connection is replaced.

use std::time::Duration;

const FIRST: Duration = Duration::from_secs(60);
const LONGEST: Duration = Duration::from_secs(3600);

/// A resource alarm looks the same as a lost confirm. The limit therefore doubles each time that it
/// is reached, so that connections and duplicates do not pile up on a blocked broker.
#[derive(Debug)]
pub(crate) struct ConfirmTimeout(Duration);

impl ConfirmTimeout {
    pub(crate) fn new() -> Self {
        Self(FIRST)
    }

    pub(crate) fn deadline(&self, sent_at: Duration) -> Duration {
        sent_at.saturating_add(self.0)
    }

    /// Returns the limit if a message that was sent at `sent_at` has reached it, and doubles it.
    pub(crate) fn expire(&mut self, sent_at: Duration, now: Duration) -> Option<Duration> {
        let doubled = (self.0 * 2).min(LONGEST);
        (now >= self.deadline(sent_at)).then(|| std::mem::replace(&mut self.0, doubled))
    }
}
