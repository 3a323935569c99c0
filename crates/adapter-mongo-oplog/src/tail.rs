//! Following the oplog from a position that is proved to be in it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bson::{Document, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::{CollectionId, Entry, Fault, Point, Position, Source};
use dispatcher_mongo_link::{Batch, Cursor, Deployment, MongoLink};
use tracing::warn;

use crate::entry::{CollectionEnd, Target};
use crate::oplog::{Oplog, fault, unreadable};

const IDLE_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Tail {
    link: MongoLink,
    target: Target,
    cursor: Cursor,
    oplog: Oplog,
    origin: Option<Arc<str>>,
    /// As of the last entry that was expanded.
    collection: CollectionId,
    /// Whether the transaction that is being given has inserted, and has deleted, documents of an
    /// outbox. It is `None` for an event store.
    transaction: Option<(bool, bool)>,
    /// What has been fetched and not yet given.
    steps: VecDeque<Step>,
    /// An entry that was the newest before the cursor's next batch is asked for.
    idle_position: Option<Position>,
}

#[derive(Debug)]
enum Step {
    Ready(Entry),
    /// An oplog entry as it came.
    Unread(RawDocumentBuf),
    /// An earlier entry of the transaction that is being given.
    Fetch(Timestamp),
}

impl Tail {
    pub(crate) fn new(link: &MongoLink, target: Target) -> Self {
        let (database, collection) = target.namespace.split_once('.').unwrap_or_default();
        let cursor = Cursor::oplog(link).following((database.into(), Some(collection.into())));
        Self {
            link: link.clone(),
            target,
            cursor,
            oplog: Oplog::new(link),
            origin: None,
            collection: CollectionId::Unknown,
            transaction: None,
            steps: VecDeque::new(),
            idle_position: None,
        }
    }

    /// Marks the position after each transaction that both inserts and deletes documents.
    pub(crate) fn noting_deletes(self) -> Self {
        Self { transaction: Some((false, false)), ..self }
    }

    async fn reset(&mut self) -> Result<Deployment, Fault> {
        self.cursor.close();
        (self.steps, self.idle_position) = (VecDeque::new(), None);
        let deployment = self.link.deployment().await?;
        if deployment.sharded {
            return Err(Fault::fatal(
                "oplog mode cannot follow a sharded cluster, where each shard has its own oplog",
            )
            .with_fix("set watch_mode = \"changeStream\", or pass --watch-mode changeStream"));
        }
        self.origin = Some(deployment.origin.clone());
        Ok(deployment)
    }

    async fn newest(&mut self) -> Result<Position, Fault> {
        let (time, term) = self.oplog.newest().await?;
        Ok(self.after(time, term))
    }

    async fn fetch(&mut self, max_bytes: usize) -> Result<(), Fault> {
        if !self.cursor.is_open() {
            return Err(Fault::transient("the server closed the oplog cursor"));
        }
        let batch = self.cursor.follow(max_bytes, IDLE_WAIT).await.map_err(fault)?;
        // An empty batch means that the cursor is at the end, and so is past `idle_position`.
        match self.idle_position.take() {
            _ if !batch.is_empty() => self.queue_batch(&batch),
            _ if !self.cursor.is_open() => {}
            Some(idle) => self.steps.push_back(Step::Ready(Entry::Position(idle))),
            None => self.idle_position = Some(self.newest().await?),
        }
        Ok(())
    }

    /// Takes the commits of plain inserts straight from the batch. Any other entry can change what
    /// the later ones mean, so from there on entries are copied whole, and read in their turn.
    fn queue_batch(&mut self, batch: &Batch) {
        let mut is_plain = matches!(self.collection, CollectionId::Known { .. });
        for entry in batch.documents() {
            match is_plain.then(|| self.target.plain_insert(entry)).flatten() {
                Some((commit, time, term)) => {
                    let position = Entry::Position(self.after(time, term));
                    self.steps
                        .extend([Entry::Document(commit.to_owned()), position].map(Step::Ready));
                }
                None => {
                    is_plain = false;
                    self.steps.push_back(Step::Unread(entry.to_owned()));
                }
            }
        }
    }

    async fn expand(&mut self, entry: &RawDocumentBuf) -> Result<(), Fault> {
        let parsed = self.target.parse(entry).map_err(unreadable)?;
        match parsed.ending {
            Some(CollectionEnd::Replaced) => self.collection = CollectionId::Replaced,
            Some(CollectionEnd::Gone(command)) => {
                warn!(
                    "a {command} affected {}; the feed goes on with whatever is inserted under that name",
                    self.target.namespace
                );
                self.collection = CollectionId::Missing;
            }
            None => {}
        }
        self.steps.push_front(Step::Ready(Entry::Position(self.after(parsed.time, parsed.term))));
        self.queue_first(entry, parsed.inserts);
        if let Some(previous) = parsed.previous {
            for time in self.oplog.transaction_parts(&self.target, previous).await? {
                self.steps.push_front(Step::Fetch(time));
            }
        }
        Ok(())
    }

    /// Puts the `documents` that `entry` inserts at the front of the queue.
    fn queue_first(&mut self, entry: &RawDocumentBuf, documents: Vec<RawDocumentBuf>) {
        if let Some((inserts, deletes)) = &mut self.transaction {
            *inserts |= !documents.is_empty();
            *deletes |= self.target.deletes(entry);
        }
        if !documents.is_empty() && !matches!(self.collection, CollectionId::Known { .. }) {
            self.collection = self.target.collection_id(entry);
        }
        for document in documents.into_iter().rev() {
            self.steps.push_front(Step::Ready(Entry::Document(document)));
        }
    }

    fn after(&self, time: Timestamp, term: Option<i64>) -> Position {
        let mut position = Position::new(time.into(), Point::Entry { term });
        position.origin.clone_from(&self.origin);
        position
    }
}

impl Source for Tail {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.reset().await?;
        self.newest().await
    }

    /// A query for later entries would silently start at the oldest one left, so this one asks for
    /// the position's own entry as well.
    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.reset().await?.recognize(from)?;
        self.collection = from.history.collection;
        let start = Timestamp::from(from.time);
        let options = doc! { "filter": self.target.filter(start), "tailable": true, "awaitData": true, "batchSize": 1 };
        // A position that a change stream gave may lie among writes that are not yet visible.
        self.oplog.newest().await?;
        let first = self.cursor.find_in_oplog(options).await.map_err(fault)?;
        let Point::Entry { term } = from.point else {
            self.steps.extend(first.map(Step::Unread));
            return self.link.check_oplog_reaches(from.time).await;
        };
        let is_there = first.is_some_and(|entry| {
            entry.get_timestamp("ts").is_ok_and(|time| time == start)
                && (term.is_none() || entry.get_i64("t").ok() == term)
        });
        if is_there {
            return Ok(());
        }
        self.link.check_oplog_reaches(from.time).await?;
        Err(Fault::position_lost("the position's oplog entry was rolled back"))
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        if self.steps.is_empty() {
            self.fetch(max_bytes).await?;
        }
        let (mut entries, mut bytes) = (Vec::with_capacity(self.steps.len()), 0);
        // A position always follows its last document at once, so that a stop can save it.
        while let Some(step) = self.steps.pop_front_if(|step| {
            bytes < max_bytes || matches!(step, Step::Ready(Entry::Position(_)))
        }) {
            match step {
                Step::Ready(mut entry) => {
                    match &mut entry {
                        Entry::Document(document) => bytes += document.as_bytes().len(),
                        Entry::Position(position) => {
                            position.history.collection = self.collection;
                            let transaction = self.transaction.as_mut().map(std::mem::take);
                            position.history.deletes_on_insert = transaction == Some((true, true));
                        }
                        _ => {}
                    }
                    entries.push(entry);
                }
                Step::Unread(entry) => self.expand(&entry).await?,
                Step::Fetch(time) => {
                    let entry = self.oplog.entry(time, Document::new()).await?;
                    self.queue_first(&entry, self.target.applied(&entry).map_err(unreadable)?);
                }
            }
        }
        Ok(entries)
    }
}
