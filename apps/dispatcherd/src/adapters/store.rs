//! Where a feed keeps its checkpoint.

use std::time::Duration;

use bson::DateTime;
use dispatcher_core::{Fault, Ownership, Progress, RecordRef, ResumeState, Store};
use dispatcher_daemon::Error;
use dispatcher_mongo_link::MongoLink;
#[cfg(feature = "store-file")]
use dispatcher_store_file::FileStore;
#[cfg(feature = "store-mongo")]
use dispatcher_store_mongo::{Inspection, MongoStore};

use crate::config::{Checkpoint, Feed};

pub(crate) enum AnyStore {
    #[cfg(feature = "store-mongo")]
    Mongo(Box<MongoStore>),
    #[cfg(feature = "store-file")]
    File(FileStore),
}

/// What a store holds at one moment.
pub(crate) struct Saved {
    /// What the feed would load, or why it would refuse to.
    pub(crate) state: Result<Option<ResumeState>, Fault>,
    pub(crate) owner: Option<String>,
    pub(crate) lease_expires_at: Option<DateTime>,
    pub(crate) updated_at: Option<DateTime>,
    /// The store's own clock.
    pub(crate) now: DateTime,
    pub(crate) quarantined: u64,
}

impl AnyStore {
    pub(crate) fn new(link: &MongoLink, feed: &Feed) -> Result<Self, Error> {
        let exchange = feed.exchange().map_or("stdout", |exchange| &exchange.name);
        match &feed.checkpoint {
            #[cfg(feature = "store-mongo")]
            Checkpoint::Document { database, collection, key } => {
                let store = MongoStore::new(link, database).collection(collection).key(key);
                Ok(Self::Mongo(Box::new(store.feed(&feed.collection, exchange))))
            }
            #[cfg(feature = "store-file")]
            Checkpoint::File(path) => {
                let identity = format!("{}.{} -> {exchange}", feed.database, feed.collection);
                Ok(Self::File(FileStore::new(path, identity)))
            }
            #[allow(unreachable_patterns)]
            _ => Err(super::left_out(feed)),
        }
    }

    pub(crate) async fn inspect(&self) -> Result<Saved, Fault> {
        match self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(store) => store.inspect().await.map(Saved::from),
            #[cfg(feature = "store-file")]
            Self::File(store) => Ok(Saved::of_file(store).await),
        }
    }

    /// Gives what it replaced.
    pub(crate) async fn reset(&mut self, progress: Progress) -> Result<Saved, Fault> {
        match self {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(store) => store.reset(progress).await.map(Saved::from),
            #[cfg(feature = "store-file")]
            Self::File(store) => {
                let old = Saved::of_file(store).await;
                store.reset(ResumeState::new(progress)).await.map(|()| old)
            }
        }
    }
}

impl Saved {
    pub(crate) fn progress(&self) -> Option<&Progress> {
        Some(&self.state.as_ref().ok()?.as_ref()?.progress)
    }

    #[cfg(feature = "store-file")]
    async fn of_file(store: &FileStore) -> Self {
        Self {
            state: store.inspect().await,
            owner: None,
            lease_expires_at: None,
            updated_at: None,
            now: DateTime::now(),
            quarantined: 0,
        }
    }
}

#[cfg(feature = "store-mongo")]
impl From<Inspection> for Saved {
    fn from(seen: Inspection) -> Self {
        let Inspection { state, owner, lease_expires_at, updated_at, quarantined, .. } = seen;
        Self { state, owner, lease_expires_at, updated_at, now: seen.server_time, quarantined }
    }
}

macro_rules! delegate {
    ($any:expr, $($call:tt)+) => {
        match $any {
            #[cfg(feature = "store-mongo")]
            Self::Mongo(store) => store.$($call)+,
            #[cfg(feature = "store-file")]
            Self::File(store) => store.$($call)+,
        }
    };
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

    async fn quarantine(&mut self, record: &RecordRef, reason: &str) -> Result<(), Fault> {
        delegate!(self, quarantine(record, reason).await)
    }
}
