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

mod watch;

use std::time::Duration;

use bson::{Document, RawDocumentBuf, Timestamp, doc, rawdoc};
use dispatcher_core::{ClusterTime, Entry, Fault, Point, Position, Replay, Source};
use dispatcher_mongo_history::Scanner;
use dispatcher_mongo_link::{Batch, Cursor, LinkError, MongoLink};
use tracing::{error, warn};

use self::watch::Watch;

const IDLE_WAIT: Duration = Duration::from_secs(1);

/// Follows a collection's new commits, or every change to a collection or a database.
#[derive(Debug)]
pub struct ChangeStreamSource {
    link: MongoLink,
    watch: Watch,
    cursor: Cursor,
    /// Commits are replayed from their collection. Changes have no replay.
    scanner: Option<Scanner>,
    /// What stands in for a replay of changes, until it is read.
    resync: Option<RawDocumentBuf>,
    /// All before this has been given.
    position: Option<Position>,
    looked_for_collection: bool,
}

impl ChangeStreamSource {
    /// Gives each document that is inserted into a tapeworm commits collection.
    ///
    /// The MongoDB user needs the actions `find` and `changeStream` on it.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        let link = link.into();
        let scanner = Scanner::new(&link, database, collection);
        Self::watching(link, Watch::commits(database, collection), Some(scanner))
    }

    /// Gives the change event of each insert, update, replace, delete, drop and rename in a
    /// collection, or with `None` in the whole database.
    ///
    /// Changes cannot be replayed: lost history gives one event whose `operationType` is `resync`.
    pub fn changes(link: impl Into<MongoLink>, database: &str, collection: Option<&str>) -> Self {
        Self::watching(link.into(), Watch::changes(database, collection), None)
    }

    /// Leaves out a collection's changes. A feed of a whole database must leave out its
    /// checkpoints, or each save would be another change.
    #[must_use]
    pub fn exclude(mut self, collection: &str) -> Self {
        self.watch.excluded.push(collection.to_owned());
        self
    }

    fn watching(link: MongoLink, watch: Watch, scanner: Option<Scanner>) -> Self {
        let cursor =
            Cursor::new(&link, &watch.database, format!("read the change stream of {watch}"))
                .following(watch.namespace());
        Self {
            link,
            watch,
            cursor,
            scanner,
            resync: None,
            position: None,
            looked_for_collection: false,
        }
    }

    fn reset(&mut self) {
        self.cursor.close();
        self.scanner.iter_mut().for_each(Scanner::close);
        (self.resync, self.position) = (None, None);
    }

    async fn start(&mut self, start: Document) -> Result<Batch, Fault> {
        let batch = self.cursor.open(self.watch.command(start)).await;
        batch.map_err(|error| self.fault(error))
    }

    async fn read_live(
        &mut self,
        mut position: Position,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Fault> {
        // A drop or a rename ends the stream, and a new one starts after it.
        if !self.cursor.is_open() {
            self.start(start_after(&position)).await?;
        }
        let batch =
            self.cursor.follow(max_bytes, IDLE_WAIT).await.map_err(|error| self.fault(error))?;
        let mut entries = Vec::with_capacity(2 * batch.documents.len() + 1);
        for event in batch.documents {
            let token = event.get_document("_id").and_then(|token| token.get_str("_data"));
            let token = token.map_err(|why| LinkError::unreadable("read a change event", &why))?;
            position = advanced(&position, token.to_owned());
            entries.extend(self.watch.document(event)?.map(Entry::Document));
            entries.push(Entry::Position(position.clone()));
        }
        let idle = batch
            .resume_token
            .filter(|_| self.cursor.is_open())
            .map(|token| advanced(&position, token));
        // One that stands still is given too: it is the only sign of a shard without a majority.
        if let Some(idle) = idle
            .filter(|idle| idle.time >= position.time && (entries.is_empty() || *idle != position))
        {
            position = idle;
            entries.push(Entry::Position(position.clone()));
        }
        self.position = Some(position);
        Ok(entries)
    }

    fn fault(&self, error: LinkError) -> Fault {
        match error.code() {
            // History lost, token not found, token invalid, cursor overtaken, token unparsable.
            Some(286 | 280 | 260 | 136 | 9 | 50811) => Fault::position_lost(error.to_string()),
            // An event is larger than its document. The scan reads the document alone.
            Some(10334) => Fault::position_lost(format!(
                "a change event of {} is too large to read",
                self.watch
            )),
            _ => error
                .needing(&format!("the actions find and changeStream on {}", self.watch))
                .into(),
        }
    }
}

impl Source for ChangeStreamSource {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.reset();
        let deployment = self.link.deployment().await?;
        // The Node tool can resume from a token, and not from a time.
        let token = self.start(Document::new()).await?.resume_token;
        self.cursor.close();
        let mut position = Position::new(deployment.time, Point::Before);
        position.origin = Some(deployment.origin);
        Ok(token.map_or_else(|| position.clone(), |token| advanced(&position, token)))
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.reset();
        let deployment = self.link.deployment().await?;
        deployment.recognize(from)?;
        self.start(start_after(from)).await?;
        // The server accepts any early position while its oplog still begins with the set's birth.
        if !deployment.sharded {
            self.link.check_oplog_reaches(from.time).await?;
        }
        if let Some(collection) =
            self.watch.collection.as_deref().filter(|_| !self.looked_for_collection)
        {
            self.link
                .missing_collection(&self.watch.database, collection)
                .await
                .inspect(|warning| warn!("{warning}"));
            self.looked_for_collection = true;
        }
        let mut position = from.clone();
        position.origin = Some(deployment.origin);
        self.position = Some(position);
        Ok(())
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.reset();
        if let Some(scanner) = &mut self.scanner {
            return scanner.open(replay).await;
        }
        error!("changes to {} cannot be replayed, so consumers are told to resync", self.watch);
        self.resync = Some(rawdoc! {
            "operationType": "resync",
            "ns": { "db": self.watch.database.as_str() },
            "clusterTime": Timestamp::from(replay.boundary.time),
        });
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        match (self.position.take(), self.resync.take(), &mut self.scanner) {
            (Some(position), ..) => self.read_live(position, max_bytes).await,
            (_, Some(resync), _) => Ok(vec![Entry::Document(resync), Entry::End]),
            (.., Some(scanner)) => scanner.read(max_bytes).await,
            _ => Err(Fault::transient("the change stream is not open")),
        }
    }
}

fn start_after(position: &Position) -> Document {
    match &position.point {
        Point::Token { data } => doc! { "startAfter": { "_data": data } },
        _ => doc! { "startAtOperationTime": Timestamp::from(position.time) },
    }
}

/// Where a token's time cannot be read, the earlier one errs towards a longer replay.
fn advanced(last: &Position, data: String) -> Position {
    let mut position = Position::new(
        ClusterTime::of_resume_token(&data).unwrap_or(last.time),
        Point::Token { data },
    );
    position.origin.clone_from(&last.origin);
    position
}
