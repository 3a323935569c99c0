//! A [`Source`] that tails a replica set's oplog.
//!
//! It sees a commit before it has been replicated, which is sooner than a change stream does, and
//! so may give one that is later rolled back. It cannot follow a sharded cluster.
//!
//! ```
//! use dispatcher_adapter_mongo_oplog::OplogSource;
//! use dispatcher_mongo_link::MongoLink;
//!
//! let link = MongoLink::from_uri("mongodb://localhost")?;
//! let commits = OplogSource::new(&link, "shop", "tw_master_commits");
//! # Ok::<(), dispatcher_core::Fault>(())
//! ```

mod entry;
mod oplog;
mod tail;

use dispatcher_core::{Entry, Fault, Gap, OutboxFields, Position, Replay, Source, Survey};
use dispatcher_mongo_history::{CommitSource, OutboxSource};
use dispatcher_mongo_link::{MongoLink, Privilege};

use self::entry::Target;
use self::tail::Tail;

/// Follows the inserts into an event store or an outbox in `local.oplog.rs`, transactions and batches included.
#[derive(Debug)]
pub struct OplogSource(Content);

#[derive(Debug)]
enum Content {
    Commits(Box<CommitSource<Tail>>),
    Outbox(Box<OutboxSource<Tail>>),
}

macro_rules! delegate {
    ($source:expr, $($call:tt)+) => {
        match &mut $source.0 {
            Content::Commits(source) => source.$($call)+,
            Content::Outbox(source) => source.$($call)+,
        }
    };
}

impl OplogSource {
    /// Gives each document that is inserted into a tapeworm commits collection.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        let link = link.into();
        let tail = Tail::new(&link, Target::new(database, collection));
        Self(Content::Commits(Box::new(CommitSource::new(tail, &link, database, collection))))
    }

    /// Gives each document that is inserted into an outbox. `deletes` says whether the feed deletes
    /// what it has delivered, in which case a replay sends all that is stored.
    pub fn outbox(
        link: impl Into<MongoLink>,
        database: &str,
        collection: &str,
        fields: OutboxFields,
        deletes: bool,
    ) -> Self {
        let link = link.into();
        let tail = Tail::new(&link, Target::new(database, collection)).noting_deletes();
        let source = OutboxSource::new(tail, &link, (database, collection), fields, deletes);
        Self(Content::Outbox(Box::new(source)))
    }

    /// Stops the warnings about the collection and its indexes, for a caller that reports those itself.
    pub fn silence(&mut self) {
        delegate!(self, silence());
    }

    /// What the MongoDB user needs.
    pub fn privileges(database: &str, collection: &str) -> Vec<Privilege> {
        vec![
            Privilege::new(database, collection, &["find"]),
            Privilege::new("local", "oplog.rs", &["find"]),
        ]
    }
}

impl Source for OplogSource {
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
