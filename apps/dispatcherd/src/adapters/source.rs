//! Where a feed reads.

use dispatcher_core::{Entry, Fault, Gap, Position, Replay, Source, Survey};
use dispatcher_daemon::Error;
use dispatcher_mongo_link::MongoLink;

use crate::config::{Content, Feed, WatchMode};

pub(crate) enum AnySource {
    #[cfg(feature = "changestream")]
    ChangeStream(Box<dispatcher_adapter_mongo_changestream::ChangeStreamSource>),
    #[cfg(feature = "oplog")]
    Oplog(Box<dispatcher_adapter_mongo_oplog::OplogSource>),
}

impl AnySource {
    pub(crate) fn new(link: &MongoLink, feed: &Feed) -> Result<Self, Error> {
        let (database, collection) = (&*feed.database, &*feed.collection);
        match feed.watch_mode {
            #[cfg(feature = "changestream")]
            WatchMode::ChangeStream => {
                use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
                Ok(Self::ChangeStream(Box::new(match &feed.content {
                    Content::Changes { excluded } => excluded.iter().fold(
                        ChangeStreamSource::changes(link, database, feed.one_collection()),
                        |source, name| source.exclude(name),
                    ),
                    _ => ChangeStreamSource::new(link, database, collection),
                })))
            }
            #[cfg(feature = "oplog")]
            WatchMode::Oplog => {
                use dispatcher_adapter_mongo_oplog::OplogSource;
                Ok(Self::Oplog(Box::new(OplogSource::new(link, database, collection))))
            }
            #[allow(unreachable_patterns)]
            _ => Err(super::left_out(feed)),
        }
    }
}

macro_rules! delegate {
    ($any:expr, $($call:tt)+) => {
        match $any {
            #[cfg(feature = "changestream")]
            Self::ChangeStream(source) => source.$($call)+,
            #[cfg(feature = "oplog")]
            Self::Oplog(source) => source.$($call)+,
        }
    };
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
