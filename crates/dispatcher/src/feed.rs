//! One configured feed.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use dispatcher_config::{Finding, Section, Target};
use dispatcher_core::{Fault, OnPoison, OutboxFields, Settings, Start};
use dispatcher_mongo_history::MongoDeleter;
use dispatcher_mongo_link::MongoLink;
use dispatcher_runtime::Dispatcher;
use dispatcher_runtime::encode::{Envelope, Headers};

use crate::adapters::{
    AnyPublisherConfig, AnySource, AnySourceConfig, AnyStore, AnyStoreConfig, CentralState,
    PublisherCheck, PublisherName, Records, WatchMode,
};
use crate::index_wait::IndexWait;
use crate::keys::{AfterDelivery, Content, FeedKeys, check_database_name};
use crate::outbox_keys::OutboxKeys;
use crate::requests::WithRequests;

/// One feed of a config: a collection, where it is published, and where its checkpoint is kept.
#[derive(Clone)]
pub struct Feed {
    pub(crate) name: String,
    /// A hash of its name and its keys, by which a reload finds the feeds that have changed.
    pub(crate) definition: u64,
    pub(crate) is_discovered: bool,
    pub(crate) keys: FeedKeys,
    pub(crate) headers: Headers,
    /// `None` unless it publishes an outbox.
    pub(crate) outbox: Option<OutboxFields>,
    pub(crate) settings: Settings,
    pub(crate) mongo: MongoLink,
    pub(crate) source: AnySourceConfig,
    pub(crate) publisher: AnyPublisherConfig,
    pub(crate) store: AnyStoreConfig,
    /// The collections that a feed of changes leaves out.
    pub(crate) excluded: BTreeSet<String>,
}

/// What all the feeds of a process share, and a reload keeps.
#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) mongo: MongoLink,
    pub(crate) lease_ttl: Duration,
    pub(crate) state: Option<CentralState>,
    /// The first config of each kind, whose connections the later ones use.
    pub(crate) publishers: Vec<AnyPublisherConfig>,
}

impl Context {
    pub(crate) fn share_publisher(&mut self, feed: &Feed) {
        let kind = std::mem::discriminant(&feed.publisher);
        if !self.publishers.iter().any(|known| std::mem::discriminant(known) == kind) {
            self.publishers.push(feed.publisher.clone());
        }
    }
}

impl Feed {
    /// `NAME` for `[feeds.NAME]`, `NAME/DATABASE` for `[discover.NAME]`, and otherwise `default`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its checkpoint is kept, in words.
    pub fn checkpoint_location(&self) -> String {
        self.store.location()
    }

    /// Whether its messages go to standard output.
    pub fn uses_stdout(&self) -> bool {
        self.publisher.uses_stdout()
    }

    /// The feed, ready to run by itself. It fails if the publisher's config is incomplete.
    pub fn dispatcher(&self) -> Result<Dispatcher, Fault> {
        let (to, encoder) = ((&*self.name, &Target::Feed), self.new_encoder(None));
        let source = WithRequests::new(
            self.new_source(),
            self.publishes_changes().then(|| self.new_store()),
        );
        let source = IndexWait { source, waits: self.is_discovered };
        let dispatcher = self.publisher.dispatcher(to, source, self.new_store(), encoder)?;
        let FeedKeys { database, collection, .. } = &self.keys;
        let deleter = self.deletes().then(|| MongoDeleter::new(&self.mongo, database, collection));
        let dispatcher = deleter.into_iter().fold(dispatcher, Dispatcher::deleter);
        Ok(dispatcher.name(&*self.name).settings(self.settings.clone()))
    }

    pub(crate) fn read(name: &str, section: &Section, context: &Context) -> Result<Self, Fault> {
        let Context { mongo, lease_ttl, state, publishers } = context;
        if name.trim().is_empty() {
            return Err(Fault::config("a feed has an empty name")
                .with_fix("name each one, as in [feeds.acme]"));
        }
        let keys = FeedKeys::read(section)?;
        check_database_name(section, &keys.database)?;
        MongoLink::check_collection_name(section, "collection", &keys.collection)?;
        if state.as_ref().is_some_and(|state| state.database() == keys.database) {
            let refusal = section.invalid("database", "it is the database of [state] too");
            return Err(refusal.with_fix("give state.database a database of its own"));
        }
        let is_set = |key| section.origin(key).is_some();
        if keys.publisher == PublisherName::Amqp && is_set("stream") && !is_set("exchange") {
            let refusal =
                section.invalid("stream", "the feed's publisher is amqp, which needs an exchange");
            return Err(refusal.with_fix("set publisher = \"stream\""));
        }
        let feed = Self {
            name: name.to_owned(),
            definition: BuildHasherDefault::<DefaultHasher>::default()
                .hash_one((name, section.texts())),
            is_discovered: false,
            mongo: mongo.clone(),
            source: AnySourceConfig::read(keys.watch_mode, section)?,
            publisher: AnyPublisherConfig::read(keys.publisher, section, publishers.iter())?,
            store: AnyStoreConfig::read(section, state.as_ref())?,
            settings: keys.settings(section, *lease_ttl)?,
            headers: section.map("headers", Headers::new(), Headers::template)?,
            outbox: (keys.publish == Content::Outbox)
                .then(|| OutboxKeys::read(section))
                .transpose()?,
            excluded: BTreeSet::new(),
            keys,
        };
        match feed.conflict() {
            Some((key, cause, fix)) => Err(section.invalid(key, cause).with_fix(fix)),
            None => Ok(feed),
        }
    }

    /// Tells its checkpoint from that of every other feed.
    pub(crate) fn id(&self) -> String {
        self.store.id()
    }

    pub(crate) fn new_source(&self) -> AnySource {
        let records = match &self.outbox {
            Some(fields) => Records::Outbox { fields, deletes: self.deletes() },
            None if self.publishes_changes() => Records::Changes { excluded: &self.excluded },
            None => Records::Commits,
        };
        self.source.build(&self.mongo, &self.keys.database, self.one_collection(), records)
    }

    pub(crate) fn new_store(&self) -> AnyStore {
        self.store.build(&self.mongo, &self.keys.collection, self.publisher.destination())
    }

    /// Fails if the publisher's config is incomplete.
    pub(crate) fn validate_publisher(&self) -> Result<(), Fault> {
        self.publisher.validate(&self.name)
    }

    pub(crate) async fn check_publisher(
        &self,
        target: &Target,
        check: PublisherCheck<'_>,
    ) -> Result<Option<Finding>, Fault> {
        let uses_routing_keys = self.new_encoder(None).uses_routing_keys();
        let resending =
            matches!(check, PublisherCheck::Target).then(|| self.publisher.for_resending(target));
        let publisher = resending.as_ref().unwrap_or(&self.publisher);
        publisher.check((&self.name, target), uses_routing_keys, check).await
    }

    /// `None` for a whole database.
    pub(crate) fn one_collection(&self) -> Option<&str> {
        Some(&*self.keys.collection).filter(|name| *name != "*")
    }

    pub(crate) fn watches(&self, name: &str) -> bool {
        match self.one_collection() {
            Some(collection) => collection == name,
            None => self.source.selects(name) && !self.excluded.contains(name),
        }
    }

    pub(crate) fn publishes_changes(&self) -> bool {
        self.keys.publish == Content::Changes
    }

    pub(crate) fn deletes(&self) -> bool {
        self.keys.after_delivery == AfterDelivery::Delete
    }

    /// Puts the feed's name before a fault's cause.
    pub(crate) fn named(&self, fault: Fault) -> Fault {
        fault.with_context(format_args!("feed {:?}", self.name))
    }

    /// The key, cause and fix of a value that is valid alone, but not beside another.
    fn conflict(&self) -> Option<(&'static str, &'static str, &'static str)> {
        let (keys, changes) = (&self.keys, self.publishes_changes());
        let events = matches!(keys.publish, Content::Events | Content::Outbox);
        let quarantines = self.settings.on_poison == OnPoison::Quarantine;
        Some(if keys.collection == "*" && !changes {
            let fix = "name the collection, or set publish = \"changes\"";
            ("collection", "only a feed of changes can watch a whole database", fix)
        } else if keys.envelope == Some(Envelope::MassTransit)
            && keys.publisher == PublisherName::Stream
        {
            let fix = "choose another envelope, or set publisher = \"amqp\" for this feed";
            (
                "envelope",
                "MassTransit needs an exchange for each message type, and a stream has none",
                fix,
            )
        } else if keys.envelope.is_some() && !events {
            let fix = "set publish = \"events\" or \"outbox\", or envelope = \"\" for this feed";
            ("envelope", "it applies to events only, from an event store or an outbox", fix)
        } else if keys.message_type.is_some() && !events {
            let fix =
                "set publish = \"events\" or \"outbox\", or message_type = \"\" for this feed";
            ("message_type", "it applies to events only, from an event store or an outbox", fix)
        } else if self.deletes() && self.outbox.is_none() {
            let fix = "set publish = \"outbox\", or after_delivery = \"keep\" for this feed";
            ("after_delivery", "only an outbox's documents can be deleted", fix)
        } else if self.store.collection() == Some(&keys.collection) {
            let fix = "keep the checkpoint in another collection";
            ("resume_collection", "the feed would publish its own checkpoint", fix)
        } else if changes && keys.watch_mode == WatchMode::Oplog {
            let fix = "set watch_mode = \"changeStream\" for this feed";
            ("watch_mode", "a feed of changes needs a change stream", fix)
        } else if changes && matches!(self.settings.start, Start::Time(_)) {
            let fix = "set start = \"beginning\" or \"now\" for this feed";
            ("start", "past changes cannot be replayed", fix)
        } else if quarantines && changes {
            let fix = "set on_poison = \"halt\"; a change that is too large is sent as its key";
            ("on_poison", "a change cannot be read again later, so it cannot be quarantined", fix)
        } else if quarantines && self.store.collection().is_none() {
            let fix = "set on_poison = \"halt\", or remove checkpoint_file";
            ("on_poison", "a checkpoint file has no quarantine", fix)
        } else {
            return None;
        })
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").field("name", &self.name).finish_non_exhaustive()
    }
}
