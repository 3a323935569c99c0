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

use dispatcher_core::{Entry, Fault, Gap, Position, Replay, Source, Survey};
use dispatcher_mongo_history::CommitSource;
use dispatcher_mongo_link::{MongoLink, Privilege};

use self::entry::Target;
use self::tail::Tail;

/// Follows a collection's new commits in `local.oplog.rs`, transactions and batches included.
#[derive(Debug)]
pub struct OplogSource(CommitSource<Tail>);

impl OplogSource {
    /// Gives each document that is inserted into a tapeworm commits collection.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        let link = link.into();
        let tail = Tail::new(&link, Target::new(database, collection));
        Self(CommitSource::new(tail, &link, database, collection))
    }

    /// Stops the warnings about the collection and its indexes, for a caller that reports those itself.
    pub fn silence(&mut self) {
        self.0.silence();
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
        self.0.now().await
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        self.0.survey(gap).await
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.0.open(from).await
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.0.open_replay(replay).await
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        self.0.read(max_bytes).await
    }
}
