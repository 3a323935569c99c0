//! Following a change stream from a position that is proved to be of this history.

use std::time::{Duration, Instant};

use bson::{Document, Timestamp, doc};
use dispatcher_core::{ClusterTime, Entry, Fault, Point, Position, RecordKind, Source};
use dispatcher_mongo_link::codes::{
    CHANGE_STREAM_FATAL, CURSOR_OVERTAKEN, DOCUMENT_TOO_LARGE, HISTORY_LOST,
};
use dispatcher_mongo_link::{Batch, Cursor, Deployment, LastEvent, LinkError, MongoLink};

use crate::fragments::Fragments;
use crate::idle::Idle;
use crate::shards::Shards;
use crate::token;
use crate::watch::{Features, Watch, unreadable};

const UNKNOWN_STAGE: i32 = 40324;
pub(crate) const IDLE_WAIT: Duration = Duration::from_secs(1);
/// How often a running feed looks for shards that have been added.
const SHARDS_INTERVAL: Duration = Duration::from_secs(30);
/// How far before the position a cluster's last event is still looked for. Each shard has to search its
/// oplog from there, and a restore that undoes an older event also undoes a saved checkpoint.
const SHARDED_LAST_EVENT_SECONDS: u32 = 60;

#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) link: MongoLink,
    pub(crate) watch: Watch,
    cursor: Cursor,
    idle: Idle,
    features: Features,
    fragments: Fragments,
    shards: Shards,
    shards_seen_at: Instant,
    /// Everything before this position has been returned.
    position: Option<Position>,
    last_event: Option<LastEvent>,
    /// The latest time of any position that has been returned.
    reached: ClusterTime,
}

impl Stream {
    pub(crate) fn new(link: &MongoLink, watch: Watch) -> Self {
        let cursor =
            Cursor::new(link, &watch.database, format!("read the change stream of {watch}"));
        let scope = (watch.database.clone(), watch.collection.clone());
        Self {
            link: link.clone(),
            idle: Idle::new(link, scope.clone()),
            shards: Shards::new(link, cursor.sibling()),
            cursor: cursor.following(scope),
            watch,
            features: Features::Basic,
            fragments: Fragments::default(),
            shards_seen_at: Instant::now(),
            position: None,
            last_event: None,
            reached: ClusterTime::default(),
        }
    }

    /// A feed of changes does without, since it orders its reads with those of its snapshots.
    pub(crate) fn prefetching(self) -> Self {
        Self { cursor: self.cursor.prefetching(), ..self }
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.position.as_ref().is_some_and(|position| position.history.shards.is_some())
    }

    /// Whether more changes are likely to be waiting.
    pub(crate) fn is_behind(&self) -> bool {
        self.cursor.is_behind()
    }

    /// Like `read`, but it waits for a change only for about `wait`.
    pub(crate) async fn read_within(
        &mut self,
        max_bytes: usize,
        wait: Duration,
    ) -> Result<Vec<Entry>, Fault> {
        let generation = self.link.watcher_generation();
        if self.idle.was_interrupted() {
            return Err(Fault::transient(
                "the change stream that idle feeds share was interrupted",
            ));
        }
        let mut position = self.take_position().await?;
        // An idle stream has closed its cursor. So does a drop or a rename.
        if !self.cursor.is_open() {
            self.start(start_after(&position)).await?;
        }
        let batch = self.cursor.follow(max_bytes, wait).await.map_err(|error| self.fault(error))?;
        let mut entries = Vec::with_capacity(2 * batch.len() + 1);
        for event in batch.documents() {
            let token = event.get_document("_id").map_err(unreadable)?;
            token::advance(&mut position, token).map_err(unreadable)?;
            let Some(event) = self.fragments.join(event) else { continue };
            entries.extend(self.watch.document(event, &mut position)?.map(Entry::Document));
            if !self.fragments.is_at_fragment {
                entries.push(Entry::Position(position.clone()));
            }
        }
        if let Some(token) = batch.resume_token().filter(|_| self.cursor.is_open()) {
            let mut idle = position.clone();
            token::advance(&mut idle, token).map_err(unreadable)?;
            // An unchanged position is given too: it is the only sign of a shard without a majority.
            let is_repeated = entries.is_empty() && !self.fragments.is_at_fragment;
            if idle.time >= position.time && (is_repeated || idle != position) {
                (position, self.fragments.is_at_fragment) = (idle, false);
                entries.push(Entry::Position(position.clone()));
            }
        }
        self.last_event = LastEvent::of(&batch).or(self.last_event);
        self.reached = self.reached.max(position.time);
        self.idle.record(generation, batch.is_empty() && self.cursor.is_open());
        self.position = Some(position);
        Ok(entries)
    }

    /// Call this before a replay or a resync, which makes up for an undone event.
    pub(crate) fn forget_last_event(&mut self) {
        self.last_event = None;
    }

    /// Consumers of changes keep a copy of the data, so they must be told of any undone event. For
    /// commits or an outbox, an undone event matters only if the position follows it.
    fn gives_changes(&self) -> bool {
        self.watch.records == RecordKind::Changes
    }

    async fn verify_last_event(&mut self, from: &Position, is_sharded: bool) -> Result<(), Fault> {
        let gives_changes = self.gives_changes();
        // A position before the event, or from another instance, does not depend on the event.
        self.last_event
            .take_if(|last| !gives_changes && !(last.time..=self.reached).contains(&from.time));
        let Some(last) = self.last_event else { return Ok(()) };
        if is_sharded
            && from.time.seconds.saturating_sub(last.time.seconds) > SHARDED_LAST_EVENT_SECONDS
        {
            return Ok(());
        }
        let mut options = Document::new();
        if self.features >= Features::ExpandedEvents {
            options.insert("showExpandedEvents", true);
        }
        let is_undone = last.is_undone(self.cursor.sibling(), self.watch.target(), options);
        if is_undone.await.map_err(|error| self.fault(error))? {
            return Err(Fault::position_lost(
                "MongoDB no longer has the last change that was read, as after a restore from a backup",
            ));
        }
        Ok(())
    }

    /// The position, with the shards listed again if that is due.
    async fn take_position(&mut self) -> Result<Position, Fault> {
        let position = self.position.take();
        let mut position =
            position.ok_or_else(|| Fault::transient("the change stream is not open"))?;
        if let Some(known) = &position.history.shards
            && self.shards_seen_at.elapsed() >= SHARDS_INTERVAL
        {
            position.history.shards = Some(self.shards.list(&self.watch, known).await?.into());
            self.shards_seen_at = Instant::now();
        }
        Ok(position)
    }

    async fn reset(&mut self) -> Result<Deployment, Fault> {
        self.cursor.close();
        self.position = None;
        let deployment = self.link.deployment().await?;
        if deployment.sharded && deployment.is_outdated {
            return Err(Fault::fatal(
                "before MongoDB 6.0, a sharded cluster cannot show that its shards have lost no history",
            )
            .with_fix("upgrade the cluster to MongoDB 6.0 or later"));
        }
        self.link.require_identity(&deployment).await?;
        self.features =
            if deployment.is_outdated { Features::Basic } else { Features::SplitEvents };
        Ok(deployment)
    }

    async fn start(&mut self, start: Document) -> Result<Batch, Fault> {
        self.fragments = Fragments::default();
        let mut batch = self.cursor.open(self.watch.command(start.clone(), self.features)).await;
        if batch.as_ref().is_err_and(|error| error.code() == Some(UNKNOWN_STAGE)) {
            self.features = self.features.min(Features::ExpandedEvents);
            batch = self.cursor.open(self.watch.command(start, self.features)).await;
        }
        batch.map_err(|error| self.fault(error))
    }

    fn fault(&self, error: LinkError) -> Fault {
        match error.code() {
            // The numbers are for a token that is invalid or cannot be parsed.
            Some(HISTORY_LOST | CHANGE_STREAM_FATAL | CURSOR_OVERTAKEN | 260 | 9 | 50811) => {
                // The text can end with a token, which holds a document's key.
                Fault::position_lost(error.to_string().split(" {").next().unwrap_or_default())
            }
            // A token is damaged, or is from a checkpoint of format 1, which has no type bits.
            Some(_) if error.cause().contains("KeyString format error") => {
                Fault::position_lost(error.to_string())
            }
            // An event, or one fragment, is larger than its document. A scan reads the document alone.
            Some(DOCUMENT_TOO_LARGE | 7182500) => Fault::position_lost(format!(
                "a change event of {} is too large to read",
                self.watch
            )),
            _ => (self.watch.options.filter.as_ref().and_then(|filter| filter.failure(&error)))
                .unwrap_or_else(|| self.watch.needing_privileges(error)),
        }
    }
}

impl Source for Stream {
    async fn now(&mut self) -> Result<Position, Fault> {
        let deployment = self.reset().await?;
        // The feed is about to choose a new position, which does not depend on what it has read.
        if !self.gives_changes() {
            self.forget_last_event();
        }
        let mut position = Position::new(deployment.time, Point::Before);
        position.origin = Some(deployment.origin);
        if deployment.sharded {
            position.history.shards = Some(self.shards.list(&self.watch, &[]).await?.into());
        }
        // The Node tool can resume from a token, and not from a time.
        let opened = self.cursor.open(self.watch.command(Document::new(), Features::Basic)).await;
        let batch = opened.map_err(|error| self.watch.needing_privileges(error))?;
        self.cursor.close();
        if let Some(token) = batch.resume_token() {
            token::advance(&mut position, token).map_err(unreadable)?;
        }
        Ok(position)
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.link.wait_for_watcher().await;
        let generation = self.link.watcher_generation();
        let deployment = self.reset().await?;
        deployment.recognize(from)?;
        self.start(start_after(from)).await?;
        let mut position = from.clone();
        // The server accepts any early position while an oplog still begins with its replica set's first entry.
        if deployment.sharded {
            position.history.shards = Some(self.shards.verify(&self.watch, from).await?);
            self.shards_seen_at = Instant::now();
        } else {
            self.link.check_oplog_reaches(from.time).await?;
        }
        self.verify_last_event(from, deployment.sharded).await?;
        position.origin = Some(deployment.origin);
        self.position = Some(position);
        self.idle.record(generation, true);
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut position = self.take_position().await?;
        let is_idle = self.idle.wait(&mut self.cursor, &mut position).await;
        let position = self.position.insert(position);
        if is_idle {
            self.reached = self.reached.max(position.time);
            return Ok(vec![Entry::Position(position.clone())]);
        }
        self.read_within(max_bytes, IDLE_WAIT).await
    }
}

fn start_after(position: &Position) -> Document {
    match position.resume_token() {
        Some(token) => doc! { "startAfter": token },
        None => doc! { "startAtOperationTime": Timestamp::from(position.time) },
    }
}
