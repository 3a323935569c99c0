//! A [`Source`] on MongoDB change streams, for replica sets and sharded clusters.
//!
//! It sees a write once a majority has it, so nothing that it gives is ever rolled back.
//!
//! ```
//! use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
//! use dispatcher_mongo_link::MongoLink;
//!
//! let link = MongoLink::from_uri("mongodb://localhost")?;
//! let commits = ChangeStreamSource::new(&link, "shop", "tw_master_commits");
//! let changes = ChangeStreamSource::changes(&link, "shop", None).exclude("tw_dispatcher_state");
//! # Ok::<(), dispatcher_core::Fault>(())
//! ```

mod builder;
mod changes;
mod fragments;
mod idle;
mod invalidations;
mod options;
mod shards;
mod stream;
mod token;
mod watch;

use dispatcher_config::Finding;
use dispatcher_core::{
    Entry, Fault, Gap, OutboxFields, Position, Replay, SnapshotRequest, Source, Survey,
};
use dispatcher_mongo_history::{CommitSource, OutboxSource};
use dispatcher_mongo_link::{MongoLink, Privilege};

use self::changes::ChangeSource;
pub use self::options::{
    ChangeOptions, FieldList, Filter, FullDocument, OnHistoryLost, Operation, Patterns,
};
use self::stream::Stream;
use self::watch::Watch;

/// Follows the inserts into an event store or an outbox, or every change to a collection or a database.
#[derive(Debug)]
pub struct ChangeStreamSource(Content);

#[derive(Debug)]
enum Content {
    Commits(Box<CommitSource<Stream>>),
    Outbox(Box<OutboxSource<Stream>>),
    Changes(Box<ChangeSource>),
}

macro_rules! delegate {
    ($source:expr, $($call:tt)+) => {
        match &mut $source.0 {
            Content::Commits(source) => source.$($call)+,
            Content::Outbox(source) => source.$($call)+,
            Content::Changes(source) => source.$($call)+,
        }
    };
}

impl ChangeStreamSource {
    /// Gives each document that is inserted into a tapeworm commits collection.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        let link = link.into();
        let stream = Stream::new(&link, Watch::commits(database, collection)).prefetching();
        Self(Content::Commits(Box::new(CommitSource::new(stream, &link, database, collection))))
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
        let stream = Stream::new(&link, Watch::outbox(database, collection)).prefetching();
        let source = OutboxSource::new(stream, &link, (database, collection), fields, deletes);
        Self(Content::Outbox(Box::new(source)))
    }

    /// Gives the change event of each insert, update, replace, delete, drop and rename in a
    /// collection, or with `None` in the whole database.
    ///
    /// Changes cannot be replayed: lost history gives one event whose `operationType` is `resync`.
    /// So does a new feed. A snapshot follows it, as events of the types `snapshotStart`, `read` and
    /// `snapshotEnd` between the changes. An event of a whole database lists the `collections` that
    /// it concerns.
    pub fn changes(link: impl Into<MongoLink>, database: &str, collection: Option<&str>) -> Self {
        let stream = Stream::new(&link.into(), Watch::changes(database, collection));
        Self(Content::Changes(Box::new(ChangeSource::new(stream))))
    }

    /// Gives an event for whatever can change a query's result in the collections whose names match
    /// the regular expression `pattern`: a write, or a change to a collection, a view or an index.
    ///
    /// An event has `operationType`, `clusterTime` and the matching `collections` that it concerns,
    /// of which a `dropDatabase` and a `resync` have none. Any event but a `resync` has `wallTime`.
    /// A write has its `key`, with only the `_id`.
    /// An insert or a replace has the `document`, and an update the `paths` of its fields and the
    /// `updated` values. If the collection keeps pre-images, there is `before` too. Each of those three
    /// documents is left out if it is over 64 KiB.
    pub fn invalidations(link: impl Into<MongoLink>, database: &str, pattern: &str) -> Self {
        let mut watch = Watch::changes(database, None);
        watch.invalidations = Some(pattern.to_owned());
        Self(Content::Changes(Box::new(ChangeSource::new(Stream::new(&link.into(), watch)))))
    }

    /// What the MongoDB user needs to follow a collection, or with `None` the whole database.
    pub fn privileges(database: &str, collection: Option<&str>) -> Vec<Privilege> {
        vec![Privilege::new(database, collection.unwrap_or(""), &["find", "changeStream"])]
    }

    /// Stops the warnings about the collection and its indexes, for a caller that reports those itself.
    pub fn silence(&mut self) {
        delegate!(self, silence());
    }

    /// Chooses what a source of [`changes`](Self::changes) gives.
    #[must_use]
    pub fn options(mut self, options: ChangeOptions) -> Self {
        if let Content::Changes(source) = &mut self.0 {
            source.stream.watch.options = options;
        }
        self
    }

    /// Hands an open source of changes all the requests for snapshots that are stored. Its next
    /// position records them, and it starts a snapshot for each that it has not seen before.
    pub fn accept_snapshot_requests(&mut self, requests: &[SnapshotRequest]) {
        if let Content::Changes(source) = &mut self.0 {
            source.accept(requests);
        }
    }

    /// Tests the collections of a source of changes against its options.
    pub async fn check(&self) -> Result<Vec<Finding>, Fault> {
        match &self.0 {
            Content::Changes(source) => source.check().await,
            _ => Ok(Vec::new()),
        }
    }

    /// Leaves out a collection's changes. A feed of a whole database must leave out its
    /// checkpoints, or each save would be another change.
    #[must_use]
    pub fn exclude(mut self, collection: &str) -> Self {
        if let Content::Changes(source) = &mut self.0 {
            source.stream.watch.excluded.push(collection.to_owned());
        }
        self
    }
}

impl Source for ChangeStreamSource {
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
