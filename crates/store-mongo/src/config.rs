//! The keys of a feed whose checkpoint is in MongoDB.

use std::fmt;

use bson::doc;
use dispatcher_config::{Keys, Section};
use dispatcher_core::Fault;
use dispatcher_mongo_link::{MongoLink, Privilege};

use crate::MongoStore;
use crate::central::CentralState;
use crate::identity::NodeSettings;
use crate::instance::Instance;

/// Which document holds a feed's checkpoint.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct MongoStoreConfig {
    database: String,
    resume_collection: String,
    checkpoint_key: String,
    feed_id: Option<String>,
    adopt_legacy_checkpoint: Option<bool>,
    tenant: Option<String>,
    #[serde(default)]
    watch_mode: WatchMode,
    #[serde(skip)]
    central: Option<CentralState>,
    #[serde(skip)]
    instance: Option<Instance>,
}

#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
enum WatchMode {
    #[default]
    ChangeStream,
    Oplog,
}

impl Keys for MongoStoreConfig {
    const DEFAULTS: &[(&str, &str)] =
        &[("resume_collection", "tw_dispatcher_state"), ("checkpoint_key", "dispatcher_resume")];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        (
            "resume_collection",
            "The collection, in the feed's database, for the checkpoint that records how far the feed has come.",
        ),
        (
            "checkpoint_key",
            "The _id of the checkpoint. Two feeds of one database need different keys.",
        ),
        (
            "feed_id",
            "The --feed-id that the Node tool was run with, when taking over its checkpoint.",
        ),
        (
            "adopt_legacy_checkpoint",
            "Whether to go on from a checkpoint of the Node tool that does not name its feed.",
        ),
    ];
}

impl MongoStoreConfig {
    /// Reads a feed's keys. With a `central` state, they tell which checkpoint that takes over.
    pub fn read(feed: &Section, central: Option<&CentralState>) -> Result<Self, Fault> {
        let config: Self = feed.read()?;
        MongoLink::check_collection_name(feed, "resume_collection", &config.resume_collection)?;
        Ok(Self { central: central.cloned(), ..config })
    }

    /// Makes its stores rely on the lease of `instance`.
    pub fn share_lease(&mut self, instance: &Instance) {
        self.instance = Some(instance.clone());
    }

    /// The checkpoint's `_id` in a central state.
    pub fn id(&self) -> String {
        format!("{}.{}/{}", self.database, self.resume_collection, self.checkpoint_key)
    }

    /// The collection of the feed's database that holds the checkpoint, or held it before a central state.
    pub fn collection(&self) -> &str {
        &self.resume_collection
    }

    /// The same place, under the feed's key followed by `suffix`. A store that is built from it has
    /// a state and a lease of its own.
    #[must_use]
    pub fn with_key_suffix(&self, suffix: &str) -> Self {
        Self { checkpoint_key: format!("{}{suffix}", self.checkpoint_key), ..self.clone() }
    }

    /// The store of a feed that takes `collection` to `destination`.
    pub fn build(&self, link: &MongoLink, collection: &str, destination: &str) -> MongoStore {
        let store = MongoStore::new(link, &self.database).collection(&self.resume_collection);
        let mut store = store.key(&self.checkpoint_key).feed(collection, destination);
        if let Some(central) = &self.central {
            let home = std::mem::replace(&mut store.location, central.checkpoint(&self.id()));
            (store.reader.home, store.shared) = (Some(home), self.instance.clone());
        }
        store.reader.node = Some(NodeSettings {
            feed_id: self.feed_id.clone(),
            watch_mode: match self.watch_mode {
                WatchMode::ChangeStream => "changeStream",
                WatchMode::Oplog => "oplog",
            },
            tenant: self.tenant.clone(),
            adopt_legacy_checkpoint: self.adopt_legacy_checkpoint,
        });
        store
    }

    /// What the MongoDB user needs.
    pub fn privileges(&self, quarantines: bool) -> Vec<Privilege> {
        if let Some(central) = &self.central {
            let predecessor = Privilege::new(&self.database, &self.resume_collection, &["find"]);
            return [central.privileges(), vec![predecessor]].concat();
        }
        let quarantine = quarantines.then(|| format!("{}_quarantine", self.resume_collection));
        let collections = [self.resume_collection.clone()].into_iter().chain(quarantine);
        collections
            .map(|name| Privilege::new(&self.database, &name, &["find", "insert", "update"]))
            .collect()
    }

    /// The stored document as text, whether or not a feed can open it.
    pub async fn content(&self, link: &MongoLink) -> Option<String> {
        let location = self.build(link, "", "").location;
        let found =
            location.find_all("read the checkpoint", doc! { "_id": &location.key }, doc! {});
        Some(found.await.ok()?.pop()?.to_string())
    }
}

impl fmt::Display for MongoStoreConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(central) = &self.central {
            return write!(f, "{:?} in {}", self.id(), central.checkpoint("").namespace());
        }
        write!(f, "{:?} in {}.{}", self.checkpoint_key, self.database, self.resume_collection)
    }
}
