//! One feed's keys.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use dispatcher_core::json::JsonStyle;
use dispatcher_core::{OnPoison, OnUnroutable, Ordering, Settings, Start};
use dispatcher_daemon::{Error, Section, Size};
use dispatcher_runtime::encode::{Envelope, Template};

use super::{parse_start, require_feature};

#[derive(Clone)]
pub(crate) struct Feed {
    pub(crate) name: String,
    pub(crate) database: String,
    /// `*` is the whole database, for changes only.
    pub(crate) collection: String,
    pub(crate) watch_mode: WatchMode,
    pub(crate) content: Content,
    pub(crate) tenant: Option<String>,
    pub(crate) routing_key: Option<Template>,
    pub(crate) json: JsonStyle,
    pub(crate) destination: Destination,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) settings: Settings,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WatchMode {
    ChangeStream,
    Oplog,
}

/// What a message holds.
#[derive(Clone)]
pub(crate) enum Content {
    Commits,
    Events { envelope: Envelope, message_type: Option<Template> },
    Changes { excluded: BTreeSet<String> },
}

#[derive(Clone)]
pub(crate) enum Destination {
    Exchange(Exchange),
    Stdout,
}

#[derive(Clone)]
pub(crate) struct Exchange {
    pub(crate) name: String,
    pub(crate) kind: ExchangeType,
    /// Whether the feed may send declares.
    pub(crate) declare: bool,
}

/// What a feed needs of its exchange.
#[derive(Clone, Copy)]
pub(crate) enum ExchangeType {
    Any,
    /// Any that routes by key.
    ByKey,
    Written(&'static str),
}

impl ExchangeType {
    /// What a missing exchange is declared as.
    pub(crate) fn to_declare(self) -> &'static str {
        match self {
            Self::Any => "headers",
            Self::ByKey => "topic",
            Self::Written(kind) => kind,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Checkpoint {
    Document { database: String, collection: String, key: String },
    File(PathBuf),
}

impl Feed {
    pub(super) fn new(name: &str, keys: &Section, lease_ttl: Duration) -> Result<Self, Error> {
        if name.trim().is_empty() {
            return Err(Error::usage("a feed has an empty name")
                .with_fix("name each one, as in [feeds.acme]"));
        }
        let database = database(keys)?;
        let content = content(keys)?;
        let feed = Self {
            name: name.to_owned(),
            collection: collection(keys, "collection")?,
            watch_mode: watch_mode(keys)?,
            tenant: keys.get("tenant")?,
            routing_key: template(keys, "routing_key")?,
            json: keys
                .choice("json", &[("node", JsonStyle::Node), ("extended", JsonStyle::Extended)])?
                .unwrap_or(JsonStyle::Node),
            destination: destination(keys, &content)?,
            checkpoint: checkpoint(keys, &database)?,
            settings: settings(keys, lease_ttl)?,
            database,
            content,
        };
        match feed.conflict() {
            Some((key, cause, fix)) => Err(keys.invalid(key, cause).with_fix(fix)),
            None => Ok(feed),
        }
    }

    pub(crate) fn exchange(&self) -> Option<&Exchange> {
        match &self.destination {
            Destination::Exchange(exchange) => Some(exchange),
            Destination::Stdout => None,
        }
    }

    /// `None` for a whole database.
    pub(crate) fn one_collection(&self) -> Option<&str> {
        Some(&*self.collection).filter(|name| *name != "*")
    }

    pub(crate) fn publishes_changes(&self) -> bool {
        matches!(self.content, Content::Changes { .. })
    }

    /// The key, cause and fix of a value that is sound alone, but not beside another.
    fn conflict(&self) -> Option<(&'static str, &'static str, &'static str)> {
        let changes = self.publishes_changes();
        let quarantines = self.settings.on_poison == OnPoison::Quarantine;
        let resume_collection = match &self.checkpoint {
            Checkpoint::Document { collection, .. } => Some(collection),
            Checkpoint::File(_) => None,
        };
        Some(if self.collection == "*" && !changes {
            let fix = "name the collection of commits, or set publish = \"changes\"";
            ("collection", "only a feed of changes can watch a whole database", fix)
        } else if resume_collection == Some(&self.collection) {
            let fix = "keep the checkpoint in another collection";
            ("resume_collection", "the feed would publish its own checkpoint", fix)
        } else if changes && self.watch_mode == WatchMode::Oplog {
            let fix = "set watch_mode = \"changeStream\" for this feed";
            ("watch_mode", "a feed of changes needs a change stream", fix)
        } else if changes && !matches!(self.settings.start, Start::Auto | Start::Now) {
            (
                "start",
                "past changes cannot be replayed",
                "set start = \"\" or \"now\" for this feed",
            )
        } else if quarantines && changes {
            let fix = "set on_poison = \"halt\"; with max_message_size set, a larger change becomes a resync";
            ("on_poison", "a change cannot be read again later", fix)
        } else if quarantines && resume_collection.is_none() {
            let fix = "set on_poison = \"halt\", or remove checkpoint_file";
            ("on_poison", "a checkpoint file has no quarantine", fix)
        } else {
            return None;
        })
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Document { database, collection, key } => {
                write!(f, "{key:?} in {database}.{collection}")
            }
            Self::File(path) => path.display().fmt(f),
        }
    }
}

fn database(keys: &Section) -> Result<String, Error> {
    let name: String = keys.require("database")?;
    if name.len() > 63 || name.contains(['/', '\\', '.', ' ', '"', '$', '\0']) {
        let cause = "a database's name has at most 63 bytes, and no space or any of / \\ . \" $";
        return Err(keys.invalid("database", cause));
    }
    Ok(name)
}

fn collection(keys: &Section, key: &str) -> Result<String, Error> {
    let name: String = keys.require(key)?;
    if name.len() > 255 || name.contains(['$', '\0']) {
        return Err(keys.invalid(key, "a collection's name has at most 255 bytes, and no $"));
    }
    Ok(name)
}

fn template(keys: &Section, key: &str) -> Result<Option<Template>, Error> {
    let parsed = keys.get::<String>(key)?.map(|text| text.parse());
    parsed.transpose().map_err(|error| keys.invalid(key, error))
}

fn watch_mode(keys: &Section) -> Result<WatchMode, Error> {
    let stream = (WatchMode::ChangeStream, "changestream");
    let modes = [("changeStream", stream), ("oplog", (WatchMode::Oplog, "oplog"))];
    let (mode, feature) = keys.choice("watch_mode", &modes)?.unwrap_or(stream);
    require_feature(keys, "watch_mode", feature).map(|()| mode)
}

fn content(keys: &Section) -> Result<Content, Error> {
    let envelopes = [
        ("magicbus", Envelope::Magicbus),
        ("masstransit", Envelope::MassTransit),
        ("cloudevents", Envelope::CloudEvents),
    ];
    let events = Content::Events {
        envelope: keys.choice("envelope", &envelopes)?.unwrap_or_default(),
        message_type: template(keys, "message_type")?,
    };
    let changes = Content::Changes { excluded: BTreeSet::new() };
    let contents = [("commits", Content::Commits), ("events", events), ("changes", changes)];
    let content = keys.choice("publish", &contents)?.unwrap_or(Content::Commits);
    match ["envelope", "message_type"].into_iter().find(|key| keys.origin(key).is_some()) {
        Some(key) if !matches!(content, Content::Events { .. }) => Err(keys
            .invalid(key, "it applies to events only")
            .with_fix(format!("set publish = \"events\", or {key} = \"\" for this feed"))),
        _ => Ok(content),
    }
}

fn destination(keys: &Section, content: &Content) -> Result<Destination, Error> {
    let publishers = [("amqp", "amqp"), ("stdout", "stdout")];
    let publisher = keys.choice("publisher", &publishers)?.unwrap_or("amqp");
    require_feature(keys, "publisher", publisher)?;
    if publisher == "stdout" {
        return Ok(Destination::Stdout);
    }
    let name: String = keys.require("exchange")?;
    if name.len() > 255 {
        return Err(keys.invalid("exchange", "an exchange's name has at most 255 bytes"));
    }
    let kinds = ["headers", "topic", "direct", "fanout"].map(|kind| (kind, kind));
    let kind = match (keys.choice("exchange_type", &kinds)?, content) {
        (Some(kind), _) => ExchangeType::Written(kind),
        (None, Content::Commits) if keys.origin("routing_key").is_none() => ExchangeType::Any,
        // These messages go to the exchanges of their types.
        (None, Content::Events { envelope: Envelope::MassTransit, .. }) => ExchangeType::Any,
        (None, _) => ExchangeType::ByKey,
    };
    Ok(Destination::Exchange(Exchange { name, kind, declare: keys.require("declare_exchange")? }))
}

fn checkpoint(keys: &Section, database: &str) -> Result<Checkpoint, Error> {
    if let Some(path) = keys.path("checkpoint_file")? {
        require_feature(keys, "checkpoint_file", "store-file")?;
        return Ok(Checkpoint::File(std::path::absolute(&path).unwrap_or(path)));
    }
    require_feature(keys, "resume_collection", "store-mongo").map_err(|error| {
        error.with_fix("set checkpoint_file, or build dispatcherd with --features store-mongo")
    })?;
    Ok(Checkpoint::Document {
        database: database.to_owned(),
        collection: collection(keys, "resume_collection")?,
        key: keys.require("checkpoint_key")?,
    })
}

fn settings(keys: &Section, lease_ttl: Duration) -> Result<Settings, Error> {
    use OnUnroutable::{Hold, Ignore, Warn};

    let start = keys.get::<String>("start")?.map(|start| parse_start(&start)).transpose();
    let lookback = keys.get("replay_lookback")?;
    let orderings = [("stream", Ordering::Stream), ("pipelined", Ordering::Pipelined)];
    let unroutable = [("warn", Warn), ("hold", Hold), ("ignore", Ignore)];
    let poison = [("halt", OnPoison::Halt), ("quarantine", OnPoison::Quarantine)];

    let mut settings = Settings::default();
    settings.start = start.map_err(|cause| keys.invalid("start", cause))?.unwrap_or_default();
    settings.ordering = keys.choice("ordering", &orderings)?.unwrap_or_default();
    settings.max_in_flight = keys.require("max_in_flight")?;
    settings.max_in_flight_bytes = keys.require::<Size>("max_in_flight_bytes")?.0;
    settings.checkpoint_interval = keys.require("checkpoint_interval")?;
    settings.replay_lookback = lookback.unwrap_or(settings.replay_lookback);
    settings.accept_replay_window = lookback.is_some();
    settings.lease_ttl = lease_ttl;
    settings.on_unroutable = keys.choice("on_unroutable", &unroutable)?.unwrap_or_default();
    settings.on_poison = keys.choice("on_poison", &poison)?.unwrap_or_default();
    settings.max_message_size = keys.get("max_message_size")?.map(|Size(size)| size.get());
    Ok(settings)
}
