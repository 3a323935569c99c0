//! What operators and a feed's owner tell each other through the feed's store.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use crate::{Phase, Status};

/// An error can quote a server's reply, and a report is written often.
const MAX_ERROR_BYTES: usize = 512;

/// What operators and other instances have asked of a feed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Control {
    /// Whether no instance may run it.
    pub is_paused: bool,
    /// It changes with each request to start a halted feed again.
    pub retry: Option<String>,
    /// The instance that holds its lease, unless that is a shared one.
    pub owner: Option<String>,
    /// The instance that has asked for its lease, which the owner should give up.
    pub successor: Option<String>,
}

/// How a running feed is doing. An idle feed stores none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Report {
    /// What it is doing.
    pub phase: Phase,
    /// Messages confirmed in a second.
    pub rate: f64,
    /// The age of its oldest undelivered work.
    pub lag_seconds: u32,
    /// The last failure since this owner started it.
    pub error: Option<String>,
    /// When that failure began.
    pub error_at: Option<DateTime>,
}

impl Report {
    /// The report of a feed that is live, and has nothing to do.
    pub const IDLE: Self =
        Self { phase: Phase::Live, rate: 0.0, lag_seconds: 0, error: None, error_at: None };

    /// The report that follows this one. A feed that connects without a failure reports nothing new.
    #[must_use]
    pub fn next(&self, status: &Status, rate: f64, now: DateTime) -> Self {
        let mut next = self.clone();
        if let Some(reason) = status.reason.as_ref().map(crate::Fault::message) {
            let error = Some(reason[..reason.floor_char_boundary(MAX_ERROR_BYTES)].to_owned());
            if error != self.error || self.phase.is_ready() {
                (next.error, next.error_at) = (error, Some(now));
            }
        } else if status.phase == Phase::Connecting {
            return next;
        }
        (next.phase, next.rate) = (status.phase, (rate * 10.0).round() / 10.0);
        next.lag_seconds = status.lag.as_secs().try_into().unwrap_or(u32::MAX);
        next
    }
}
