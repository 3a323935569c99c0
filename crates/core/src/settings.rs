//! The choices that a feed's owner has.

use std::num::NonZeroUsize;
use std::time::Duration;

use bson::DateTime;
use serde::Deserialize;

/// How one feed delivers. Start from `Settings::default()` and set the fields that differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Where a feed with no checkpoint begins.
    pub start: Start,
    /// Which messages wait for the confirms of others.
    pub ordering: Ordering,
    /// How many messages may await a confirm at once; 1024 by default.
    pub max_in_flight: NonZeroUsize,
    /// How many bytes may await a confirm at once; 16 MiB by default. A larger message is sent
    /// while no other is in flight.
    pub max_in_flight_bytes: NonZeroUsize,
    /// How soon a delivery is saved, which bounds the duplicates after a crash; 250 ms by default.
    pub checkpoint_interval: Duration,
    /// How often a position is saved that has moved without any delivery; 5 s by default.
    pub idle_checkpoint_interval: Duration,
    /// How far before the lost position a replay's window begins; 5 minutes by default.
    pub replay_lookback: Duration,
    /// Whether that window is enough where a replay cannot be shown to be complete. It can then
    /// miss a commit whose writer's clock was further behind. By default the feed halts instead.
    pub accept_replay_window: bool,
    /// How long ownership lasts without a renewal; 6 s by default, and 100 ms at least.
    pub lease_ttl: Duration,
    /// What to do with a message that matches no queue.
    pub on_unroutable: OnUnroutable,
    /// What to do with a record that can never be published.
    pub on_poison: OnPoison,
    /// The largest body in bytes. A record with a larger one is handled as `on_poison` says. The
    /// publisher's own limit applies as well.
    pub max_message_size: Option<usize>,
    /// What the source's records are.
    pub records: RecordKind,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            start: Start::default(),
            ordering: Ordering::default(),
            max_in_flight: NonZeroUsize::MIN.saturating_add(1024 - 1),
            max_in_flight_bytes: NonZeroUsize::MIN.saturating_add((16 << 20) - 1),
            checkpoint_interval: Duration::from_millis(250),
            idle_checkpoint_interval: Duration::from_secs(5),
            replay_lookback: Duration::from_secs(5 * 60),
            accept_replay_window: false,
            lease_ttl: Duration::from_secs(6),
            on_unroutable: OnUnroutable::default(),
            on_poison: OnPoison::default(),
            max_message_size: None,
            records: RecordKind::default(),
        }
    }
}

/// What a feed's records are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecordKind {
    /// The commits of an event store.
    #[default]
    Commits,
    /// The documents of an outbox.
    Outbox,
    /// Changes to documents. A restore of the source undoes changes that consumers have applied, so
    /// the feed then treats its position as lost.
    Changes,
}

impl RecordKind {
    /// What a message to an operator calls one record.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Commits => "commit",
            Self::Outbox => "document",
            Self::Changes => "change",
        }
    }
}

/// Where a feed with no checkpoint begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// With the oldest stored commit, if all are [recent](crate::RECENT). Otherwise the feed halts,
    /// so that the operator can choose whether to skip the old commits or to send them.
    #[default]
    Auto,
    /// With the next commit.
    Now,
    /// With the oldest stored commit.
    Beginning,
    /// With the commits made at or after this time.
    Time(DateTime),
}

/// How strictly a stream's order is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Ordering {
    /// Publishing waits while the next record's stream has an unconfirmed message, so first
    /// deliveries stay in order even when the broker refuses one. While nothing is refused, the
    /// order across streams holds too.
    #[default]
    Stream,
    /// Each key has one unconfirmed message at most, and waits for no other key. A key's first
    /// deliveries stay in order under every fault, and different keys can overtake each other.
    Keyed,
    /// Publishing does not wait for earlier confirms. This is faster, but a message that the broker
    /// refuses can arrive after later messages of its stream.
    Pipelined,
}

/// What to do with a message that matches no queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnUnroutable {
    /// Count it, report it and go on.
    Warn,
    /// Publish it again until a queue takes it. The feed is not ready meanwhile.
    #[default]
    Hold,
    /// Count it and go on.
    Ignore,
}

/// What to do with a record that can never be published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnPoison {
    /// Halt the feed before that record.
    #[default]
    Halt,
    /// Store a reference to the record in the quarantine, and go on.
    Quarantine,
}
