//! When a port that failed may be tried again.

use std::time::Duration;

use crate::{Backoff, Fault, Uptime};

#[derive(Debug)]
pub(super) struct Retry {
    backoff: Backoff,
    at: Uptime,
    fault: Option<Fault>,
}

impl Retry {
    pub(super) fn new(first_ms: u64, longest_ms: u64, seed: u64) -> Self {
        let [first, longest] = [first_ms, longest_ms].map(Duration::from_millis);
        Self::with_backoff(Backoff::new(first, longest, seed))
    }

    pub(super) fn with_backoff(backoff: Backoff) -> Self {
        Self { backoff, at: Uptime::ZERO, fault: None }
    }

    pub(super) fn failed(&mut self, fault: Fault, now: Uptime) {
        self.at = now + self.backoff.next_wait();
        self.fault = Some(fault);
    }

    pub(super) fn succeeded(&mut self) {
        self.backoff.reset();
        self.fault = None;
    }

    pub(super) fn at(&self) -> Uptime {
        self.at
    }

    /// The last failure, unless a success has followed it.
    pub(super) fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }
}
