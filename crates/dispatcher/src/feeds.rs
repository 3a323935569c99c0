//! All the feeds of a config.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use dispatcher_config::{Config, Keys, Layers, Lease, Size};
use dispatcher_core::Fault;
use dispatcher_mongo_link::MongoLink;
use futures_util::{StreamExt, stream};

use crate::adapters::{
    AnyPublisherConfig, AnySourceConfig, AnyStoreConfig, KEYS_OF_CHANGES, KEYS_OF_EVERY_BUILD,
    PublisherName, StateKeys,
};
use crate::conflicts;
use crate::connections::{MAX_POOL_SIZE, check_pool, most_connections};
use crate::discovery::{self, Discovery, PARENT};
use crate::feed::{Context, Feed};
use crate::keys::{FeedKeys, check_database_name};
use crate::outbox_keys::OutboxKeys;
use crate::selection::{Selection, names};

/// How many feeds an operation asks the servers about at a time.
pub(crate) const CONCURRENCY: usize = 32;

const HEADERS: &str = "Headers to add to every message, each as a template. A name that ends in * takes a JSON Pointer to a subdocument, and adds all of its fields.";

/// The feeds of a config, which share one pool of MongoDB connections and one limit on memory.
#[derive(Clone)]
pub struct Feeds {
    pub(crate) mongo: MongoLink,
    /// The chosen feeds. Only [`discover`](Self::discover) adds the discovered ones.
    pub(crate) feeds: Vec<Feed>,
    /// Every feed that has a table of its own, chosen or not.
    pub(crate) configured: Arc<[Feed]>,
    pub(crate) discoveries: Vec<Arc<Discovery>>,
    /// The discovered feeds that could not be made, by name.
    pub(crate) refused: Vec<(String, Fault)>,
    pub(crate) selection: Selection,
    pub(crate) context: Context,
    pub(crate) limits: Limits,
    watch_config: bool,
    process_keys: BTreeMap<String, String>,
}

#[derive(serde::Deserialize)]
struct Reloading {
    watch_config: bool,
}

impl Keys for Reloading {
    const DEFAULTS: &[(&str, &str)] = &[("watch_config", "false")];
    const DESCRIPTIONS: &[(&str, &str)] =
        &[("watch_config", "Whether to reload the config when its files change, as on SIGHUP.")];
}

#[derive(Clone, Debug, serde::Deserialize)]
pub(crate) struct Limits {
    pub(crate) max_in_flight_bytes: Size,
}

impl Keys for Limits {
    const DEFAULTS: &[(&str, &str)] = &[("max_in_flight_bytes", "64MiB")];
    const DESCRIPTIONS: &[(&str, &str)] = &[(
        "max_in_flight_bytes",
        "The most bytes of messages that all feeds together hold in memory.",
    )];
}

impl Feeds {
    /// Reads a config file of `dispatcherd`, or a folder of them. It opens no connection, and reads
    /// no variable.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Fault> {
        Self::from_config(&Self::layers().files(&[path.as_ref().to_owned()])?.finish(), &[])
    }

    /// Every key of feeds, with its default. The daemon's own keys `log.format` and `http.listen`
    /// are accepted and ignored. Add your own tables and layers to it.
    pub fn layers() -> Layers {
        let layers = Layers::default().table::<FeedKeys>("feed").map("feed.headers", HEADERS);
        let layers = MongoLink::declare(layers.table::<OutboxKeys>("feed.outbox"));
        let layers = layers.allow(KEYS_OF_EVERY_BUILD).allow(["log.format", "http.listen"]);
        let layers = layers.allow(KEYS_OF_CHANGES.map(|key| format!("feed.{key}")));
        let layers = AnySourceConfig::declare(layers);
        let layers = AnyStoreConfig::declare(AnyPublisherConfig::declare(layers));
        let layers = layers.table::<Lease>("lease").table::<Limits>("limits");
        let layers = layers.table::<StateKeys>("state").table::<Reloading>("");
        layers.named_tables("feeds", "feed", &[]).named_tables(PARENT, "feed", discovery::LISTS)
    }

    /// Reads a config that was made from [`layers`](Self::layers), and keeps the `chosen` feeds, or
    /// all if there are none. A choice is a name, a pattern with `*`, or a discovered feed's database.
    pub fn from_config(config: &Config, chosen: &[String]) -> Result<Self, Fault> {
        let feeds = Self::read(config, Context::read(config)?, Selection::new(chosen))?;
        if !feeds.has_discovery() {
            feeds.selection.require_matches(&feeds.configured)?;
        }
        check_pool(&feeds.mongo, feeds.most_feeds())?;
        Ok(feeds)
    }

    /// The feeds of a new config, on the present connections and state. It also gives the keys whose
    /// changes that ignores.
    pub(crate) fn reloaded(&self, config: &Config) -> Result<(Self, Vec<String>), Fault> {
        // What the next start would refuse is refused now.
        Self::read(config, Context::read(config)?, self.selection.clone())?
            .validate_publishers()?;
        if self.context.state.is_none() && !config.named_sections(PARENT).is_empty() {
            return Err(Fault::config(
                "discovery needs [state], and the change of state.database needs a restart",
            )
            .with_fix("restart the process"));
        }
        let mut feeds = Self::read(config, self.context.clone(), self.selection.clone())?;
        let new = std::mem::replace(&mut feeds.process_keys, self.process_keys.clone());
        let keys = BTreeSet::from_iter(new.keys().chain(self.process_keys.keys()));
        let changed = keys.into_iter().filter(|key| new.get(*key) != self.process_keys.get(*key));
        Ok((feeds, changed.cloned().collect()))
    }

    fn read(config: &Config, mut context: Context, selection: Selection) -> Result<Self, Fault> {
        let (mut sections, patterns) =
            (config.named_sections("feeds"), config.named_sections(PARENT));
        if sections.is_empty() && patterns.is_empty() {
            sections.push(("default", config.section("feed")));
        }
        let (mut feeds, mut discoveries) = (Vec::new(), Vec::new());
        for (name, section) in &sections {
            let feed = Feed::read(name, section, &context)?;
            context.share_publisher(&feed);
            feeds.push(feed);
        }
        for (name, section) in &patterns {
            discoveries.push(Arc::new(Discovery::read(name, section, &mut context)?));
        }
        conflicts::refuse_between(&feeds)?;
        let examples = Vec::from_iter(discoveries.iter().map(|it| it.example.clone()));
        conflicts::refuse_between(&examples)?;
        // In `[feed]`, they may be meant for only some of several feeds.
        if feeds.iter().chain(&examples).all(|feed| feed.outbox.is_none()) {
            sections
                .iter()
                .chain(&patterns)
                .try_for_each(|(_, section)| OutboxKeys::refuse(section))?;
        }
        conflicts::refuse_leftover_tenant(&feeds, &sections)?;
        conflicts::hide_checkpoints_from_change_feeds(&mut feeds);
        let Reloading { watch_config } = config.section("").read()?;
        Ok(Self {
            mongo: context.mongo.clone(),
            feeds: feeds.iter().filter(|feed| selection.includes(feed)).cloned().collect(),
            configured: feeds.into(),
            discoveries,
            refused: Vec::new(),
            selection,
            limits: config.section("limits").read()?,
            watch_config,
            process_keys: process_keys(config),
            context,
        })
    }

    /// Whether the config asks to be reloaded when its files change.
    pub fn watches_config(&self) -> bool {
        self.watch_config
    }

    /// About how many files and connections the running feeds can have open at once.
    pub fn most_open_files(&self) -> usize {
        let files = self.feeds.iter().filter(|feed| feed.store.collection().is_none()).count();
        let streams = self.feeds.iter().filter(|feed| feed.keys.publisher == PublisherName::Stream);
        most_connections(self.most_feeds()) + files + streams.count()
    }

    /// Whether the process goes on when all of its feeds have halted.
    pub(crate) fn outlives_halts(&self) -> bool {
        self.watch_config || self.context.state.is_some()
    }

    pub(crate) fn has_discovery(&self) -> bool {
        !self.discoveries.is_empty()
    }

    /// The feeds, and for each discovery one that stands for those that it will find.
    pub(crate) fn with_examples(&self) -> impl Iterator<Item = &Feed> {
        self.feeds.iter().chain(self.discoveries.iter().map(|discovery| &discovery.example))
    }

    fn most_feeds(&self) -> usize {
        if self.has_discovery() { MAX_POOL_SIZE } else { self.feeds.len() }
    }

    /// The feeds, sorted by name.
    pub fn all(&self) -> &[Feed] {
        &self.feeds
    }

    /// Runs an operation on each feed, several at a time, and gives the results in the feeds' order.
    pub async fn for_each<'a, F: Future>(
        &'a self,
        operation: impl Fn(&'a Feed) -> F,
    ) -> Vec<(&'a Feed, F::Output)> {
        let calls = Vec::from_iter(self.feeds.iter().map(operation));
        let results: Vec<_> = stream::iter(calls).buffered(CONCURRENCY).collect().await;
        self.feeds.iter().zip(results).collect()
    }

    /// Returns the only feed, or fails if there are several.
    pub fn only(&self) -> Result<&Feed, Fault> {
        match self.all() {
            [feed] => Ok(feed),
            [] => Err(Fault::config("no database matches the config's patterns").with_fix(
                "check database and exclude in [discover.NAME], and the user's privileges",
            )),
            feeds => Err(Fault::config("this command works on one feed, and there are several")
                .with_fix(format!("pass --feed with one of {}", names(feeds)))),
        }
    }

    /// Fails if a publisher's config is missing or wrong. Operations that publish nothing work
    /// without that config.
    pub fn validate_publishers(&self) -> Result<(), Fault> {
        self.with_examples().try_for_each(Feed::validate_publisher)
    }
}

impl Context {
    fn read(config: &Config) -> Result<Self, Fault> {
        // A reload can add feeds, and the pool opens connections only as they are needed.
        let mongo = MongoLink::from_config(config)?.pool_size(MAX_POOL_SIZE as u32);
        let (section, lease_ttl) = (config.section("state"), Lease::ttl(config)?);
        let keys: StateKeys = section.read()?;
        keys.database.iter().try_for_each(|name| check_database_name(&section, name))?;
        Ok(Self { state: keys.open(config, &mongo)?, mongo, lease_ttl, publishers: Vec::new() })
    }
}

impl fmt::Debug for Feeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut feeds = f.debug_struct("Feeds");
        feeds
            .field("feeds", &self.feeds)
            .field("discoveries", &self.discoveries)
            .finish_non_exhaustive()
    }
}

/// The texts of the keys that belong to no feed. They hold secrets.
fn process_keys(config: &Config) -> BTreeMap<String, String> {
    let mut texts = config.section("").texts();
    texts.retain(|key, _| {
        !["feed", "feeds", PARENT].contains(&key.split('.').next().unwrap_or(key))
    });
    texts
}
