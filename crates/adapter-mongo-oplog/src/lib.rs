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

#[cfg(test)]
mod damage;
mod entry;
mod oplog;
mod tail;

use dispatcher_core::{Entry, Fault, Position, Replay, Source};
use dispatcher_mongo_history::Scanner;
use dispatcher_mongo_link::{Deployment, MongoLink};
use tracing::warn;

use self::entry::Target;
use self::tail::Tail;

/// Follows a collection's new commits in `local.oplog.rs`, transactions and batches included.
#[derive(Debug)]
pub struct OplogSource {
    link: MongoLink,
    tail: Tail,
    scanner: Scanner,
    /// The database and the collection, until it has been checked that they exist.
    unchecked: Option<(String, String)>,
}

impl OplogSource {
    /// Gives each document that is inserted into a tapeworm commits collection.
    ///
    /// The MongoDB user needs the action `find` on it and on `local.oplog.rs`.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        let link = link.into();
        Self {
            tail: Tail::new(&link, Target::new(database, collection)),
            scanner: Scanner::new(&link, database, collection),
            unchecked: Some((database.to_owned(), collection.to_owned())),
            link,
        }
    }

    async fn reset(&mut self) -> Result<Deployment, Fault> {
        self.scanner.close();
        let deployment = self.link.deployment().await?;
        if deployment.sharded {
            return Err(Fault::fatal(
                "oplog mode cannot follow a sharded cluster, where each shard has its own oplog",
            )
            .with_fix("use the watch mode changeStream"));
        }
        self.tail.reset(Some(deployment.origin.clone()));
        Ok(deployment)
    }
}

impl Source for OplogSource {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.reset().await?;
        self.tail.now().await
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.reset().await?.recognize(from)?;
        self.tail.open(from).await?;
        if let Some((database, collection)) = self.unchecked.take() {
            self.link
                .missing_collection(&database, &collection)
                .await
                .inspect(|warning| warn!("{warning}"));
        }
        Ok(())
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.reset().await?;
        self.scanner.open(replay).await
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        if self.scanner.is_open() {
            self.scanner.read(max_bytes).await
        } else {
            self.tail.read(max_bytes).await
        }
    }
}
