//! Places in a source's history.

use std::sync::Arc;

use bson::{DateTime, Timestamp};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::History;

/// A place in the live history, with everything before it dealt with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Position {
    /// A source that cannot use `point` resumes at this time, inclusively. Zero is unknown.
    pub time: ClusterTime,
    /// The exact place.
    pub point: Point,
    /// Names the history that the position belongs to, such as a replica set, where that is known.
    #[serde(default)]
    pub origin: Option<Arc<str>>,
    /// The collection and the shards within that history, and the last commits.
    #[serde(default)]
    pub history: History,
}

impl Position {
    /// A position of unknown origin.
    pub fn new(time: ClusterTime, point: Point) -> Self {
        Self { time, point, origin: None, history: History::default() }
    }

    /// A position for a source that has no clock: any text that it can open again.
    pub fn token(data: impl Into<String>) -> Self {
        Self::new(ClusterTime::default(), Point::Token { data: data.into() })
    }

    /// The text of a [`Point::Token`].
    pub fn as_token(&self) -> Option<&str> {
        match &self.point {
            Point::Token { data } => Some(data),
            _ => None,
        }
    }
}

/// Where a [`Position`] stands among the changes of its time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
#[non_exhaustive]
pub enum Point {
    /// Before all of them.
    Before,
    /// After the oplog entry of that time.
    Entry {
        /// The entry's election term, which tells it from one that replaced it in a rollback.
        term: Option<i64>,
    },
    /// After a resume token: a change stream's `_data`, or any text of a custom source.
    Token {
        /// Opaque to all but the source.
        data: String,
    },
}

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

    /// The time in a change stream's token, which is hex and opens with 0x82 and a timestamp.
    #[doc(hidden)]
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

/// When a commit's UUIDv7 token was made, by its writer's clock.
pub fn token_time(token: Uuid) -> DateTime {
    DateTime::from_millis((token.as_u128() >> 80) as i64)
}

/// The lowest UUIDv7 token that can be made at `time`.
pub fn token_floor(time: DateTime) -> Uuid {
    const VERSION_AND_VARIANT: u128 = 0x7000_8000 << 48;
    let millis = time.timestamp_millis().clamp(0, (1 << 48) - 1) as u128;
    Uuid::from_u128(millis << 80 | VERSION_AND_VARIANT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_of_a_tokens_time_is_the_lowest_token_of_that_millisecond() {
        let token = uuid::uuid!("01a2ab25-b0ba-731c-9a25-e28ed2588c0a");
        assert_eq!(token_time(token).timestamp_millis(), 0x01a2_ab25_b0ba);
        assert_eq!(
            token_floor(token_time(token)).to_string(),
            "01a2ab25-b0ba-7000-8000-000000000000"
        );
    }

    #[test]
    fn times_outside_a_tokens_range_are_clamped() {
        assert_eq!(token_time(token_floor(DateTime::MIN)).timestamp_millis(), 0);
        assert_eq!(token_time(token_floor(DateTime::MAX)).timestamp_millis(), (1 << 48) - 1);
    }
}
