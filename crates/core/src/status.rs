//! What a running feed tells about itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ClusterTime, Fault, Progress, RecordRef, SnapshotProgress};

/// Something that happened to a feed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The feed had no checkpoint, and its starting position is now saved.
    Started(Progress),
    /// The feed goes on from its checkpoint.
    Resumed(Progress),
    /// The log has messages beyond the checkpoint, which are not sent again.
    #[non_exhaustive]
    AlreadyPublished {
        /// How many.
        messages: u64,
    },
    /// Another instance owns the feed.
    #[non_exhaustive]
    Standby {
        /// That instance's name.
        owner: String,
    },
    /// All of a record's messages are confirmed.
    Dispatched(RecordRef),
    /// This record has nothing to publish, such as a commit whose list of events is empty.
    Skipped(RecordRef),
    /// A message of this record matched no queue. One that is held is reported as an `Error` too.
    Unroutable(RecordRef),
    /// This record's message is too large, so its [substitute](crate::Record::substitute) is sent.
    TooLarge(RecordRef),
    /// The position is lost for this reason, and a replay begins.
    Fallback(Fault),
    /// A replay has read its last commit, and the feed goes live.
    Replayed,
    /// A poison record is noted in the store and passed over.
    #[non_exhaustive]
    Quarantined {
        /// Which record.
        record: RecordRef,
        /// Why it cannot be published.
        reason: String,
    },
    /// Something failed and will be tried again.
    Error(Fault),
    /// The feed halts. `Stopped` follows.
    Fatal(Fault),
    /// The feed has ended. It is the last event.
    Stopped,
}

/// What a feed is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// It cannot work until it reaches a server.
    #[default]
    Connecting,
    /// Another instance owns it.
    Standby,
    /// An operator has paused it.
    Paused,
    /// It publishes stored commits.
    Replaying,
    /// It publishes commits as they are written.
    Live,
    /// It is connected, and a server has stopped taking its work.
    Stalled,
    /// It ended with a failure.
    Halted,
    /// It was asked to stop, or its source ended.
    Stopped,
}

impl Phase {
    /// Every phase, from the one that most needs an operator to the one that least does.
    pub const WORST_FIRST: [Self; 8] = [
        Self::Halted,
        Self::Stalled,
        Self::Connecting,
        Self::Stopped,
        Self::Paused,
        Self::Replaying,
        Self::Live,
        Self::Standby,
    ];

    /// Whether the feed is doing what was asked of it: live, replaying, on standby or paused.
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Live | Self::Replaying | Self::Standby | Self::Paused)
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Connecting => "connecting",
            Self::Standby => "standby",
            Self::Paused => "paused",
            Self::Replaying => "replaying",
            Self::Live => "live",
            Self::Stalled => "stalled",
            Self::Halted => "halted",
            Self::Stopped => "stopped",
        })
    }
}

/// A feed's state and counters at one moment. A slow listener can miss events, but these counters
/// are always complete.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// What the feed is doing.
    pub phase: Phase,
    /// Why the feed is connecting, stalled or halted, where that is known. Only the fault's
    /// [`summary`](Fault::summary) is safe to show without authentication.
    pub reason: Option<Fault>,
    /// Whether this instance owns the feed.
    pub leader: bool,
    /// Messages confirmed.
    pub published: u64,
    /// Times that a message matched no queue.
    pub unroutable: u64,
    /// Times that a message was refused.
    pub nacked: u64,
    /// Records quarantined.
    pub quarantined: u64,
    /// Documents deleted after their delivery.
    pub deleted: u64,
    /// Records that had nothing to publish.
    pub skipped: u64,
    /// Replays begun after a lost position.
    pub replays: u64,
    /// Times that a working source or link was lost.
    pub reconnects: u64,
    /// Time in which the feed could have published more, had it not waited for a key's confirm.
    pub key_wait: Duration,
    /// Messages published and without an outcome.
    pub in_flight: usize,
    /// The age of the oldest undelivered work; zero for a feed that is up to date.
    pub lag: Duration,
    /// Everything written before this time has been delivered. `None` during a replay.
    pub position: Option<ClusterTime>,
    /// Time since this owner last saved, or loaded, the checkpoint.
    pub checkpoint_age: Option<Duration>,
    /// How much of a snapshot has been delivered, while one is under way or due.
    pub snapshot: Option<SnapshotProgress>,
    /// Time from reading each message to its confirm.
    pub delivery: Histogram,
}

/// Durations, counted in fixed buckets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    counts: [u64; BOUNDS_MS.len()],
    count: u64,
    sum: Duration,
}

const BOUNDS_MS: [u64; 14] = [1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 15_000, 60_000];

impl Histogram {
    /// Each bucket's upper bound, with how many durations fell between it and the bound before.
    /// Longer ones are in `count` and `sum` only.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        BOUNDS_MS.into_iter().map(Duration::from_millis).zip(self.counts)
    }

    /// How many durations there are.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Their total.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    pub(crate) fn observe(&mut self, time: Duration) {
        let bucket = BOUNDS_MS.partition_point(|bound| Duration::from_millis(*bound) < time);
        if let Some(count) = self.counts.get_mut(bucket) {
            *count += 1;
        }
        self.count += 1;
        self.sum = self.sum.saturating_add(time);
    }
}
