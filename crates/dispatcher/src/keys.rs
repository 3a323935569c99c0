//! The keys of a feed that belong to no adapter.

use std::num::NonZeroUsize;
use std::time::Duration;

use dispatcher_config::{Keys, Section, Size, parse_start};
use dispatcher_core::json::JsonStyle;
use dispatcher_core::{Fault, OnPoison, OnUnroutable, Ordering, RecordKind, Settings};
use dispatcher_runtime::encode::{Envelope, Template};
use serde::Deserialize;

use crate::adapters::{KEYS_OF_CHANGES, PublisherName, WatchMode};

#[derive(Clone, Deserialize)]
pub(crate) struct FeedKeys {
    pub(crate) database: String,
    /// `*` is the whole database, for changes only.
    #[serde(default)]
    pub(crate) collection: String,
    pub(crate) tenant: Option<String>,
    #[serde(default)]
    pub(crate) watch_mode: WatchMode,
    #[serde(default)]
    pub(crate) publisher: PublisherName,
    #[serde(default)]
    pub(crate) publish: Content,
    pub(crate) envelope: Option<Envelope>,
    pub(crate) message_type: Option<Template>,
    pub(crate) routing_key: Option<Template>,
    pub(crate) json: Option<JsonStyle>,
    #[serde(default)]
    pub(crate) after_delivery: AfterDelivery,
    start: Option<String>,
    ordering: Option<Ordering>,
    max_in_flight: NonZeroUsize,
    max_in_flight_bytes: Size,
    checkpoint_interval: Duration,
    replay_lookback: Option<Duration>,
    on_unroutable: Option<OnUnroutable>,
    on_poison: Option<OnPoison>,
    max_message_size: Option<Size>,
}

impl Keys for FeedKeys {
    const DEFAULTS: &[(&str, &str)] = &[
        ("watch_mode", "changeStream"),
        ("publisher", "amqp"),
        ("publish", "commits"),
        ("after_delivery", "keep"),
        ("max_in_flight", "1024"),
        ("max_in_flight_bytes", "16MiB"),
        ("checkpoint_interval", "250ms"),
        ("on_unroutable", "hold"),
        ("on_poison", "halt"),
    ];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        (
            "database",
            "The database to read. In [discover.NAME] it is a pattern, such as \"lx3_{tenant}\".",
        ),
        (
            "collection",
            "The collection to read. With publish = \"changes\", \"*\" is the whole database.",
        ),
        ("tenant", "The value of the header `tenant` on every message."),
        (
            "watch_mode",
            "How new writes are read. oplog is quicker, but can publish a commit that a failover then rolls back.",
        ),
        (
            "publisher",
            "Where messages go. amqp publishes to an exchange, and stream to a RabbitMQ stream. stdout writes them as lines of JSON, and needs the Cargo feature of that name.",
        ),
        (
            "publish",
            "What a message holds. commits is a whole commit of an event store, and events is one event of a commit. outbox is one document of an outbox. changes is any insert, update or delete.",
        ),
        (
            "envelope",
            "The format of a message, with publish = \"events\" or \"outbox\". Unset, it is magicbus for events, and an outbox's body has none.",
        ),
        (
            "message_type",
            "A template for a message's type, with publish = \"events\" or \"outbox\". Unset, it is \"{eventType}\".",
        ),
        (
            "routing_key",
            "A template for the routing key, such as \"{aggregateType}.{streamId}\" or \"orders.{/meta/region}\".",
        ),
        (
            "json",
            "node writes BSON values as JSON.stringify does in Node. plain does too, but writes a 64-bit integer of any size as a number. extended keeps the types. Unset, it is plain for an outbox, and otherwise node.",
        ),
        (
            "after_delivery",
            "What becomes of an outbox's document once its message has reached a queue: keep or delete.",
        ),
        (
            "start",
            "Where a feed with no checkpoint begins: \"beginning\", \"now\" or an RFC 3339 time. Unset, it sends the stored commits if all are of the last hour, and otherwise halts. A feed of changes begins with a snapshot unless this is \"now\".",
        ),
        (
            "ordering",
            "stream keeps the order within each stream, and across streams unless the broker refuses a message. keyed keeps only the order within each stream, and is much faster. pipelined can reorder a stream when the broker refuses a message. Unset, it is keyed for an outbox, and otherwise stream. A RabbitMQ stream always gets the source's order.",
        ),
        ("max_in_flight", "The most messages that await the broker's confirm."),
        ("max_in_flight_bytes", "The most bytes of messages that this feed holds in memory."),
        (
            "checkpoint_interval",
            "How soon a delivery is saved, which limits the duplicates after a crash.",
        ),
        (
            "replay_lookback",
            "How far before a lost position a replay begins. Setting it accepts a replay that cannot be shown to be complete, where the feed would otherwise halt.",
        ),
        (
            "on_unroutable",
            "What to do with a message that matches no queue. hold repeats it until a queue is bound. warn and ignore drop it.",
        ),
        (
            "on_poison",
            "What to do with a commit that can never be published, such as one that is too large. halt stops the feed before it. quarantine records it and goes on.",
        ),
        (
            "max_message_size",
            "The largest message body to publish. Unset, the broker's limit applies.",
        ),
    ];
}

/// What a message holds.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Content {
    #[default]
    Commits,
    Events,
    Outbox,
    Changes,
}

/// What becomes of an outbox's document once it is delivered.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum AfterDelivery {
    #[default]
    Keep,
    Delete,
}

impl FeedKeys {
    pub(crate) fn read(section: &Section) -> Result<Self, Fault> {
        let mut keys: Self = section.read()?;
        let is_set = |key: &&str| section.origin(key).is_some();
        // Ignoring one would send what it was meant to hide.
        if let Some(key) =
            KEYS_OF_CHANGES.into_iter().find(is_set).filter(|_| keys.publish != Content::Changes)
        {
            return Err(section
                .invalid(key, "it applies to a feed of changes only")
                .with_fix(format!("set publish = \"changes\", or {key} = \"\" for this feed")));
        }
        match (&*keys.collection, ["collections", "exclude_collections"].into_iter().find(is_set)) {
            ("", None) => return Err(section.missing("collection")),
            ("", Some(_)) => keys.collection = "*".to_owned(),
            ("*", _) | (_, None) => {}
            (_, Some(key)) => {
                return Err(section
                    .invalid(key, "the feed is limited to one collection by the key collection")
                    .with_fix("remove collection, or set collection = \"*\" for this feed"));
            }
        }
        Ok(keys)
    }

    pub(crate) fn settings(
        &self,
        section: &Section,
        lease_ttl: Duration,
    ) -> Result<Settings, Fault> {
        let start = self.start.as_deref().map(parse_start).transpose();
        let mut settings = Settings::default();
        settings.start =
            start.map_err(|cause| section.invalid("start", cause))?.unwrap_or_default();
        let ordering;
        (settings.records, ordering) = match self.publish {
            Content::Commits | Content::Events => (RecordKind::Commits, Ordering::Stream),
            Content::Outbox => (RecordKind::Outbox, Ordering::Keyed),
            Content::Changes => (RecordKind::Changes, Ordering::Stream),
        };
        settings.ordering = self.ordering.unwrap_or(ordering);
        settings.max_in_flight = self.max_in_flight;
        settings.max_in_flight_bytes = self.max_in_flight_bytes.0;
        settings.checkpoint_interval = self.checkpoint_interval;
        settings.replay_lookback = self.replay_lookback.unwrap_or(settings.replay_lookback);
        settings.accept_replay_window = self.replay_lookback.is_some();
        settings.lease_ttl = lease_ttl;
        settings.on_unroutable = self.on_unroutable.unwrap_or_default();
        settings.on_poison = self.on_poison.unwrap_or_default();
        settings.max_message_size = self.max_message_size.map(|Size(size)| size.get());
        Ok(settings)
    }
}

pub(crate) fn check_database_name(section: &Section, name: &str) -> Result<(), Fault> {
    if name.contains(['*', '?', '{', '}', ',']) {
        let cause = "names are literal, and patterns and lists are not supported";
        return Err(section
            .invalid("database", cause)
            .with_fix("give each database a feed of its own, as [feeds.NAME], or find them with a pattern in [discover.NAME]"));
    }
    if name.len() > 63 || name.contains(['/', '\\', '.', ' ', '"', '$', '\0']) {
        let cause = "a database's name has at most 63 bytes, and no space or any of / \\ . \" $";
        let fix = "give the database's name alone, as `show dbs` lists it";
        return Err(section.invalid("database", cause).with_fix(fix));
    }
    Ok(())
}
