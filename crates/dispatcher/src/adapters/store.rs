//! Where a feed keeps its checkpoint.

use std::time::Duration;

use dispatcher_config::{Layers, Section, format_time};
use dispatcher_core::bson::DateTime;
use dispatcher_core::{
    Fault, Halt, Ownership, Progress, RecordRef, ResumeState, SnapshotRequest, Store,
};
use dispatcher_mongo_link::{MongoLink, Privilege};
#[cfg(feature = "store-file")]
use dispatcher_store_file::{FileStore, FileStoreConfig};
#[cfg(feature = "store-mongo")]
use dispatcher_store_mongo::{Inspection, MongoStore, MongoStoreConfig};

use super::features::missing_feature;

pub(crate) enum AnyStoreConfig {
    #[cfg(feature = "store-mongo")]
    Mongo(MongoStoreConfig),
    #[cfg(feature = "store-file")]
    File(FileStoreConfig),
}

pub(crate) enum AnyStore {
    #[cfg(feature = "store-mongo")]
    Mongo(Box<MongoStore>),
    #[cfg(feature = "store-file")]
    File(FileStore),
}

/// What a feed's store holds at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredCheckpoint {
    /// What the feed would load, or why it would refuse to.
    pub state: Result<Option<ResumeState>, Fault>,
    /// Who holds a lease that has not ended.
    pub owner: Option<String>,
    /// When that lease ends unless it is renewed.
    pub lease_expires_at: Option<DateTime>,
    /// When the position was last saved.
    pub updated_at: Option<DateTime>,
    /// Why the feed halted, unless it has started again since.
    pub halt: Option<Halt>,
    /// The store's own clock.
    pub now: DateTime,
    /// How many records are in quarantine.
    pub quarantined: u64,
}

impl StoredCheckpoint {
    /// The recorded halt, as an error to show.
    pub fn halt_fault(&self) -> Option<Fault> {
        let Halt { reason, fix, at, .. } = self.halt.as_ref()?;
        let fix = fix.as_deref().unwrap_or("remove the cause");
        let fault = Fault::fatal(format!("it halted at {}: {reason}", format_time(*at)));
        Some(fault.with_fix(format!("{fix}; then start the feed again")))
    }
}

impl AnyStoreConfig {
    pub(crate) fn declare(layers: Layers) -> Layers {
        #[cfg(feature = "store-mongo")]
        let layers = layers.table::<MongoStoreConfig>("feed");
        #[cfg(feature = "store-file")]
        let layers = layers.table::<FileStoreConfig>("feed");
        layers
    }

    #[allow(unreachable_patterns, reason = "a build may have every store")]
    pub(crate) fn read(feed: &Section) -> Result<Self, Fault> {
        match feed.origin("checkpoint_file") {
            #[cfg(feature = "store-mongo")]
            None => MongoStoreConfig::read(feed).map(Self::Mongo),
            #[cfg(feature = "store-file")]
            Some(_) => FileStoreConfig::read(feed).map(Self::File),
            Some(_) => Err(missing_feature(feed, "checkpoint_file", "store-file")),
            None => Err(missing_feature(feed, "resume_collection", "store-mongo")
                .with_fix("set checkpoint_file, or build with --features store-mongo")),
        }
    }

    pub(crate) fn build(&self, link: &MongoLink, collection: &str, destination: &str) -> AnyStore {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => {
                AnyStore::Mongo(Box::new(config.build(link, collection, destination)))
            }
            #[cfg(feature = "store-file")]
            Self::File(ref config) => AnyStore::File(config.build(collection, destination)),
        }
    }

    /// The place beside the checkpoint in which the replay job `name` keeps its state.
    pub(crate) fn of_job(&self, name: &str) -> Self {
        let suffix = format!(".replay.{name}");
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => Self::Mongo(config.with_key_suffix(&suffix)),
            #[cfg(feature = "store-file")]
            Self::File(ref config) => Self::File(config.with_name_suffix(&suffix)),
        }
    }

    /// Where the checkpoint is, in words.
    pub(crate) fn location(&self) -> String {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => config.to_string(),
            #[cfg(feature = "store-file")]
            Self::File(ref config) => config.to_string(),
        }
    }

    /// The checkpoint's collection. A store without one has no lease and no quarantine.
    pub(crate) fn collection(&self) -> Option<&str> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => Some(config.collection()),
            #[cfg(feature = "store-file")]
            Self::File(_) => None,
        }
    }

    pub(crate) fn privileges(&self, quarantines: bool) -> Vec<Privilege> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => config.privileges(quarantines),
            #[cfg(feature = "store-file")]
            Self::File(_) => Vec::new(),
        }
    }

    /// Fails if a first checkpoint could not be saved.
    pub(crate) fn check(&self) -> Result<(), Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(_) => Ok(()),
            #[cfg(feature = "store-file")]
            Self::File(ref config) => config.check(),
        }
    }

    pub(crate) async fn content(&self, link: &MongoLink) -> Option<String> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => config.content(link).await,
            #[cfg(feature = "store-file")]
            Self::File(ref config) => config.content(),
        }
    }
}

macro_rules! delegate {
    ($any:expr, $($call:tt)+) => {
        match *$any {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref mut store) => store.$($call)+,
            #[cfg(feature = "store-file")]
            Self::File(ref mut store) => store.$($call)+,
        }
    };
}

impl AnyStore {
    pub(crate) async fn snapshot_requests(&mut self) -> Result<Vec<SnapshotRequest>, Fault> {
        delegate!(self, snapshot_requests().await)
    }

    pub(crate) async fn request_snapshot(
        &mut self,
        request: &SnapshotRequest,
    ) -> Result<(), Fault> {
        delegate!(self, request_snapshot(request).await)
    }

    pub(crate) async fn inspect(&self) -> Result<StoredCheckpoint, Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) => store.inspect().await.map(StoredCheckpoint::from),
            #[cfg(feature = "store-file")]
            Self::File(ref store) => Ok(StoredCheckpoint::of_file(store).await),
        }
    }

    /// Gives what it replaced. Only `force` replaces the checkpoint of another source.
    pub(crate) async fn reset(
        &mut self,
        progress: Progress,
        force: bool,
    ) -> Result<StoredCheckpoint, Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) if force => Ok(store.force_reset(progress).await?.into()),
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) => Ok(store.reset(progress).await?.into()),
            #[cfg(feature = "store-file")]
            Self::File(ref mut store) => {
                let (old, new) =
                    (StoredCheckpoint::of_file(store).await, ResumeState::new(progress));
                if force {
                    store.force_reset(new).await?
                } else {
                    store.reset(new).await?
                }
                Ok(old)
            }
        }
    }
}

#[cfg(feature = "store-file")]
impl StoredCheckpoint {
    async fn of_file(store: &FileStore) -> Self {
        let (state, halt, now) = (store.inspect().await, store.halt().await, DateTime::now());
        Self {
            state,
            owner: None,
            lease_expires_at: None,
            updated_at: None,
            halt,
            now,
            quarantined: 0,
        }
    }
}

#[cfg(feature = "store-mongo")]
impl From<Inspection> for StoredCheckpoint {
    fn from(seen: Inspection) -> Self {
        let Inspection { state, owner, lease_expires_at, updated_at, halt, quarantined, .. } = seen;
        Self {
            state,
            owner,
            lease_expires_at,
            updated_at,
            halt,
            now: seen.server_time,
            quarantined,
        }
    }
}

impl Store for AnyStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        delegate!(self, load().await)
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        delegate!(self, save(state).await)
    }

    async fn acquire(&mut self, ttl: Duration) -> Result<Ownership, Fault> {
        delegate!(self, acquire(ttl).await)
    }

    async fn renew(&mut self, ttl: Duration) -> Result<(), Fault> {
        delegate!(self, renew(ttl).await)
    }

    async fn release(&mut self) -> Result<(), Fault> {
        delegate!(self, release().await)
    }

    async fn record_halt(&mut self, fault: &Fault) -> Result<(), Fault> {
        delegate!(self, record_halt(fault).await)
    }

    async fn quarantine(&mut self, record: &RecordRef, reason: &str) -> Result<(), Fault> {
        delegate!(self, quarantine(record, reason).await)
    }
}
