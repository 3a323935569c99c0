//! All the feeds of a config, and the rules that span them.

use std::collections::HashMap;
use std::path::Path;

use dispatcher_config::{Config, Keys, Layers, Lease, Section, Size};
use dispatcher_core::Fault;
use dispatcher_mongo_link::MongoLink;

use crate::adapters::{
    AnyPublisherConfig, AnySourceConfig, AnyStoreConfig, KEYS_OF_CHANGES, KEYS_OF_EVERY_BUILD,
};
use crate::feed::Feed;
use crate::keys::FeedKeys;
use crate::outbox_keys::OutboxKeys;

/// How many feeds an operation asks the servers about at a time.
pub(crate) const CONCURRENCY: usize = 32;

const HEADERS: &str = "Headers to add to every message, each as a template. A name that ends in * takes a JSON Pointer to a subdocument, and adds all of its fields.";

/// The feeds of a config, which share one pool of MongoDB connections and one limit on memory.
#[derive(Debug)]
pub struct Feeds {
    pub(crate) mongo: MongoLink,
    pub(crate) feeds: Vec<Feed>,
    pub(crate) limits: Limits,
}

#[derive(Debug, serde::Deserialize)]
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
        layers.table::<Lease>("lease").table::<Limits>("limits").named_tables("feeds", "feed")
    }

    /// Reads a config that was made from [`layers`](Self::layers), and keeps the feeds with the
    /// `chosen` names, or all if there are none.
    pub fn from_config(config: &Config, chosen: &[String]) -> Result<Self, Fault> {
        let (mongo, lease_ttl) = (MongoLink::from_config(config)?, Lease::ttl(config)?);
        let mut sections = config.named_sections();
        if sections.is_empty() {
            sections.push(("default", config.section("feed")));
        }
        let mut feeds = Vec::new();
        for (name, section) in &sections {
            feeds.push(Feed::read(name, section, &mongo, lease_ttl, &feeds)?);
        }
        refuse_shared_checkpoints(&feeds)?;
        refuse_shared_deletion(&feeds)?;
        // In `[feed]`, they may be meant for only some of several feeds.
        if feeds.iter().all(|feed| feed.outbox.is_none()) {
            sections.iter().try_for_each(|(_, section)| OutboxKeys::refuse(section))?;
        }
        refuse_leftover_tenant(&feeds, &sections)?;
        hide_checkpoints_from_change_feeds(&mut feeds);
        if let Some(name) = chosen.iter().find(|name| feeds.iter().all(|feed| feed.name != **name))
        {
            return Err(Fault::config(format!("the config has no feed {name:?} (flag --feed)"))
                .with_fix(format!("choose from {}", names(&feeds))));
        }
        feeds.retain(|feed| chosen.is_empty() || chosen.contains(&feed.name));
        Ok(Self {
            mongo: size_pool(mongo, feeds.len())?,
            feeds,
            limits: config.section("limits").read()?,
        })
    }

    /// The feeds, sorted by name.
    pub fn all(&self) -> &[Feed] {
        &self.feeds
    }

    /// Returns the only feed, or fails if there are several.
    pub fn only(&self) -> Result<&Feed, Fault> {
        match self.all() {
            [feed] => Ok(feed),
            feeds => Err(Fault::config("this command works on one feed, and there are several")
                .with_fix(format!("pass --feed with one of {}", names(feeds)))),
        }
    }

    /// Fails if a publisher's config is missing or wrong. Operations that publish nothing work
    /// without that config.
    pub fn validate_publishers(&self) -> Result<(), Fault> {
        self.feeds.iter().try_for_each(|feed| feed.dispatcher().map(drop))
    }
}

/// A feed can keep one connection in a waiting `getMore`. It needs a second for its saves and
/// its lease, and the pool opens connections only as they are needed.
fn size_pool(link: MongoLink, feeds: usize) -> Result<MongoLink, Fault> {
    let waiting = MongoLink::waiting_connections(feeds);
    let feeds = u32::try_from(feeds).unwrap_or(u32::MAX);
    let wanted = feeds.saturating_mul(2).saturating_add(4);
    match link.pool_limit() {
        Some(limit) if limit as usize <= waiting => {
            return Err(Fault::config(format!(
                "maxPoolSize={limit} in the MongoDB URI leaves no connection for checkpoints, \
                 since the feeds can keep {waiting} waiting for commits"
            ))
            .with_fix(format!("remove maxPoolSize, or raise it to {wanted}")));
        }
        Some(limit) if limit < feeds.saturating_mul(2) => {
            tracing::warn!(
                "maxPoolSize={limit} can make feeds wait for each other; raise it to {wanted} in \
                 the MongoDB URI"
            );
        }
        _ => {}
    }
    Ok(link.pool_size(wanted))
}

fn refuse_shared_checkpoints(feeds: &[Feed]) -> Result<(), Fault> {
    let mut owners = HashMap::new();
    for Feed { name, store, .. } in feeds {
        if let Some(other) = owners.insert(store.location(), name) {
            let key =
                if store.collection().is_some() { "checkpoint_key" } else { "checkpoint_file" };
            let checkpoint = store.location();
            return Err(Fault::config(format!(
                "the feeds {other:?} and {name:?} would share the checkpoint {checkpoint}"
            ))
            .with_fix(format!("set a different {key} for each of them")));
        }
    }
    Ok(())
}

/// A replay of the other feed would miss what the deleting feed has already delivered.
fn refuse_shared_deletion(feeds: &[Feed]) -> Result<(), Fault> {
    for feed in feeds.iter().filter(|feed| feed.deletes()) {
        let FeedKeys { database, collection, .. } = &feed.keys;
        let shares = |other: &&Feed| {
            (&other.keys.database, &other.keys.collection) == (database, collection)
                && other.name != feed.name
                && !other.publishes_changes()
        };
        if let Some(other) = feeds.iter().find(shares) {
            return Err(Fault::config(format!(
                "the feed {:?} would delete documents of {database}.{collection} that the feed {:?} \
                 may not have sent",
                feed.name, other.name
            ))
            .with_fix("set after_delivery = \"keep\", or use one feed and bind more queues to its exchange"));
        }
    }
    Ok(())
}

/// The Node tool ran one database a process. Its `TENANT`, left in the environment, would send
/// another database's commits to that tenant's queues.
fn refuse_leftover_tenant(feeds: &[Feed], sections: &[(&str, Section)]) -> Result<(), Fault> {
    for (feed, (_, section)) in feeds.iter().zip(sections) {
        let shares = |other: &&Feed| {
            other.keys.tenant == feed.keys.tenant && other.keys.database != feed.keys.database
        };
        if section.origin("tenant") == Some("variable TENANT")
            && let Some(other) = feeds.iter().find(shares)
        {
            let cause = format!(
                "the feeds {:?} and {:?} read different databases, but would both send this \
                 tenant",
                feed.name, other.name
            );
            return Err(section
                .invalid("tenant", cause)
                .with_fix("unset TENANT, or set tenant for each feed"));
        }
    }
    Ok(())
}

/// Two feeds that each published the other's saves would wake each other for ever.
fn hide_checkpoints_from_change_feeds(feeds: &mut [Feed]) {
    let checkpoint =
        |feed: &Feed| Some((feed.keys.database.clone(), feed.store.collection()?.to_owned()));
    let checkpoints: Vec<_> = feeds.iter().filter_map(checkpoint).collect();
    for feed in feeds.iter_mut().filter(|feed| feed.publishes_changes()) {
        let own = checkpoints.iter().filter(|(database, _)| *database == feed.keys.database);
        feed.excluded.extend(own.map(|(_, collection)| collection.clone()));
    }
}

fn names(feeds: &[Feed]) -> String {
    feeds.iter().map(|feed| feed.name.as_str()).collect::<Vec<_>>().join(", ")
}
