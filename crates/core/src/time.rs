//! The two clocks that the rules use.

use std::time::Duration;

use bson::{DateTime, Timestamp};
use serde::{Deserialize, Serialize};

/// Time since any fixed moment, on a clock that never goes back.
pub type Uptime = Duration;

/// A reading of MongoDB's logical clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterTime {
    /// Seconds since the Unix epoch.
    pub seconds: u32,
    /// Orders the changes within one second.
    pub increment: u32,
}

impl ClusterTime {
    /// The start of the second.
    pub fn to_datetime(self) -> DateTime {
        DateTime::from_millis(i64::from(self.seconds) * 1000)
    }

    /// The start of the second that holds `time`, or the nearest one that the clock can show.
    pub fn of_datetime(time: DateTime) -> Self {
        let seconds = (time.timestamp_millis() / 1000).clamp(0, u32::MAX.into()) as u32;
        Self { seconds, increment: 0 }
    }

    /// The latest reading before this one.
    pub fn previous(self) -> Self {
        match self.increment.checked_sub(1) {
            Some(increment) => Self { increment, ..self },
            None => Self { seconds: self.seconds.saturating_sub(1), increment: u32::MAX },
        }
    }

    /// The earliest reading after this one.
    pub fn next(self) -> Self {
        match self.increment.checked_add(1) {
            Some(increment) => Self { increment, ..self },
            None => Self { seconds: self.seconds.saturating_add(1), increment: 0 },
        }
    }

    /// The time in a change stream's token, which is hex and opens with 0x82 and a timestamp.
    pub fn of_resume_token(data: &str) -> Option<Self> {
        let word =
            |at: usize| u32::from_str_radix(data.strip_prefix("82")?.get(at..at + 8)?, 16).ok();
        Some(Self { seconds: word(0)?, increment: word(8)? })
    }
}

impl From<Timestamp> for ClusterTime {
    fn from(ts: Timestamp) -> Self {
        Self { seconds: ts.time, increment: ts.increment }
    }
}

impl From<ClusterTime> for Timestamp {
    fn from(time: ClusterTime) -> Self {
        Self { time: time.seconds, increment: time.increment }
    }
}
