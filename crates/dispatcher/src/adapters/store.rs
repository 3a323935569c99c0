//! Where a feed keeps its checkpoint.

use std::time::Duration;

use dispatcher_config::{Layers, Section};
use dispatcher_core::{
    Control, Fault, Ownership, Progress, RecordRef, Report, ResumeState, SnapshotRequest, Store,
};
use dispatcher_mongo_link::{MongoLink, Privilege};
#[cfg(feature = "store-file")]
use dispatcher_store_file::{FileStore, FileStoreConfig};
#[cfg(feature = "store-mongo")]
use dispatcher_store_mongo::{Instance, MongoStore, MongoStoreConfig};

use super::features::missing_feature;
use super::state::CentralState;
use super::stored::StoredCheckpoint;

#[derive(Clone)]
pub(crate) enum AnyStoreConfig {
    #[cfg(feature = "store-mongo")]
    Mongo(Box<MongoStoreConfig>),
    #[cfg(feature = "store-file")]
    File(FileStoreConfig),
}

pub(crate) enum AnyStore {
    #[cfg(feature = "store-mongo")]
    Mongo(Box<MongoStore>),
    #[cfg(feature = "store-file")]
    File(FileStore),
}

/// What an operator can ask of a feed through its store.
#[derive(Clone, Copy)]
pub(crate) enum Command {
    Pause,
    Resume,
    Retry,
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
    pub(crate) fn read(feed: &Section, state: Option<&CentralState>) -> Result<Self, Fault> {
        match feed.origin("checkpoint_file") {
            #[cfg(feature = "store-mongo")]
            None => Ok(Self::Mongo(Box::new(MongoStoreConfig::read(feed, state)?))),
            Some(_) if state.is_some() => Err(feed
                .invalid("checkpoint_file", "with [state], every checkpoint is in that database")
                .with_fix("remove one of the two, or run this feed in a process of its own")),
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

    /// Tells the checkpoint from every other. In a central state it is the document's `_id`.
    pub(crate) fn id(&self) -> String {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => config.id(),
            #[cfg(feature = "store-file")]
            Self::File(ref config) => config.to_string(),
        }
    }

    #[cfg(feature = "store-mongo")]
    pub(crate) fn share_lease(&mut self, instance: &Instance) {
        match *self {
            Self::Mongo(ref mut config) => config.share_lease(instance),
            #[cfg(feature = "store-file")]
            Self::File(_) => {}
        }
    }

    /// The place beside the checkpoint in which the replay job `name` keeps its state.
    pub(crate) fn of_job(&self, name: &str) -> Self {
        let suffix = format!(".replay.{name}");
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref config) => Self::Mongo(Box::new(config.with_key_suffix(&suffix))),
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

    /// Like `inspect`, with only what the checkpoint's document tells.
    pub(crate) async fn summary(&self) -> Result<StoredCheckpoint, Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) => store.summary().await.map(StoredCheckpoint::from),
            #[cfg(feature = "store-file")]
            Self::File(_) => self.inspect().await,
        }
    }

    pub(crate) async fn control(&self) -> Result<Control, Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) => store.control().await,
            #[cfg(feature = "store-file")]
            Self::File(_) => Ok(Control::default()),
        }
    }

    pub(crate) async fn report(&self, report: &Report) -> Result<(), Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) => store.report(report).await,
            #[cfg(feature = "store-file")]
            Self::File(_) => Ok(()),
        }
    }

    pub(crate) async fn command(&self, command: Command) -> Result<(), Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) => match command {
                Command::Pause => store.pause().await,
                Command::Resume => store.resume().await,
                Command::Retry => store.retry().await,
            },
            #[cfg(feature = "store-file")]
            Self::File(_) => Err(Fault::config("a feed with a checkpoint file takes no commands")
                .with_fix("stop its process, or send SIGHUP to start a halted feed again")),
        }
    }

    pub(crate) async fn move_back(&self) -> Result<bool, Fault> {
        match *self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(ref store) => store.move_back().await,
            #[cfg(feature = "store-file")]
            Self::File(_) => Ok(false),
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
