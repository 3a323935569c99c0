//! Where a feed reads.

use std::collections::BTreeSet;

#[cfg(feature = "changestream")]
use dispatcher_adapter_mongo_changestream::{ChangeOptions, ChangeStreamSource};
#[cfg(feature = "oplog")]
use dispatcher_adapter_mongo_oplog::OplogSource;
use dispatcher_config::{Finding, Layers, Section};
use dispatcher_core::{
    Entry, Fault, Gap, OutboxFields, Position, Replay, SnapshotRequest, Source, Survey,
};
use dispatcher_mongo_link::{MongoLink, Privilege};

use super::features::missing_feature;

/// A value of the key `watch_mode`.
#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum WatchMode {
    #[default]
    ChangeStream,
    Oplog,
}

/// A [`WatchMode`] that this build has.
#[derive(Clone)]
pub(crate) enum AnySourceConfig {
    #[cfg(feature = "changestream")]
    ChangeStream(Box<ChangeOptions>),
    #[cfg(feature = "oplog")]
    Oplog,
}

/// What a source gives.
#[derive(Clone, Copy)]
pub(crate) enum Records<'a> {
    Commits,
    Outbox { fields: &'a OutboxFields, deletes: bool },
    Changes { excluded: &'a BTreeSet<String> },
}

pub(crate) enum AnySource {
    #[cfg(feature = "changestream")]
    ChangeStream(Box<ChangeStreamSource>),
    #[cfg(feature = "oplog")]
    Oplog(Box<OplogSource>),
}

impl AnySourceConfig {
    pub(crate) fn declare(layers: Layers) -> Layers {
        #[cfg(feature = "changestream")]
        let layers = ChangeOptions::declare(layers);
        layers
    }

    #[allow(unreachable_patterns, reason = "a build may have every source")]
    pub(crate) fn read(mode: WatchMode, feed: &Section) -> Result<Self, Fault> {
        match mode {
            #[cfg(feature = "changestream")]
            WatchMode::ChangeStream => Ok(Self::ChangeStream(Box::new(ChangeOptions::read(feed)?))),
            #[cfg(feature = "oplog")]
            WatchMode::Oplog => Ok(Self::Oplog),
            WatchMode::ChangeStream => Err(missing_feature(feed, "watch_mode", "changestream")),
            WatchMode::Oplog => Err(missing_feature(feed, "watch_mode", "oplog")),
        }
    }

    /// Whether a feed of a whole database has chosen this collection.
    pub(crate) fn selects(&self, collection: &str) -> bool {
        match *self {
            #[cfg(feature = "changestream")]
            Self::ChangeStream(ref options) => options.selects(collection),
            #[cfg(feature = "oplog")]
            Self::Oplog => false,
        }
    }

    pub(crate) fn build(
        &self,
        link: &MongoLink,
        database: &str,
        collection: Option<&str>,
        records: Records<'_>,
    ) -> AnySource {
        let name = collection.unwrap_or_default();
        match *self {
            #[cfg(feature = "changestream")]
            Self::ChangeStream(ref options) => AnySource::ChangeStream(Box::new(match records {
                Records::Commits => ChangeStreamSource::new(link, database, name),
                Records::Outbox { fields, deletes } => {
                    ChangeStreamSource::outbox(link, database, name, fields.clone(), deletes)
                }
                Records::Changes { excluded } => excluded.iter().fold(
                    ChangeStreamSource::changes(link, database, collection)
                        .options((**options).clone()),
                    |source, name| source.exclude(name),
                ),
            })),
            #[cfg(feature = "oplog")]
            Self::Oplog => AnySource::Oplog(Box::new(match records {
                Records::Outbox { fields, deletes } => {
                    OplogSource::outbox(link, database, name, fields.clone(), deletes)
                }
                _ => OplogSource::new(link, database, name),
            })),
        }
    }

    /// What it reads, in words, and the privileges that it needs.
    pub(crate) fn needs(
        &self,
        database: &str,
        collection: Option<&str>,
    ) -> (&'static str, Vec<Privilege>) {
        match *self {
            #[cfg(feature = "changestream")]
            Self::ChangeStream(_) => {
                ("a change stream", ChangeStreamSource::privileges(database, collection))
            }
            #[cfg(feature = "oplog")]
            Self::Oplog => {
                ("the oplog", OplogSource::privileges(database, collection.unwrap_or_default()))
            }
        }
    }
}

macro_rules! delegate {
    ($any:expr, $($call:tt)+) => {
        match *$any {
            #[cfg(feature = "changestream")]
            Self::ChangeStream(ref mut source) => source.$($call)+,
            #[cfg(feature = "oplog")]
            Self::Oplog(ref mut source) => source.$($call)+,
        }
    };
}

impl AnySource {
    /// Stops the warnings that `check` gives as findings.
    pub(crate) fn silence(&mut self) {
        delegate!(self, silence());
    }

    pub(crate) fn accept_snapshot_requests(&mut self, requests: &[SnapshotRequest]) {
        match *self {
            #[cfg(feature = "changestream")]
            Self::ChangeStream(ref mut source) => source.accept_snapshot_requests(requests),
            #[cfg(feature = "oplog")]
            Self::Oplog(_) => {}
        }
    }

    /// What only this kind of source needs.
    pub(crate) async fn check(&self) -> Result<Vec<Finding>, Fault> {
        match *self {
            #[cfg(feature = "changestream")]
            Self::ChangeStream(ref source) => source.check().await,
            #[cfg(feature = "oplog")]
            Self::Oplog(_) => Ok(Vec::new()),
        }
    }
}

impl Source for AnySource {
    async fn now(&mut self) -> Result<Position, Fault> {
        delegate!(self, now().await)
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        delegate!(self, survey(gap).await)
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        delegate!(self, open(from).await)
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        delegate!(self, open_replay(replay).await)
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        delegate!(self, read(max_bytes).await)
    }
}
