//! Following a change stream from a position that is proved to be of this history.

use std::time::{Duration, Instant};

use bson::{Document, Timestamp, doc};
use dispatcher_core::{Entry, Fault, Point, Position, Source};
use dispatcher_mongo_link::{Batch, Cursor, Deployment, LinkError, MongoLink};

use crate::shards::Shards;
use crate::token;
use crate::watch::{Watch, unreadable};

const IDLE_WAIT: Duration = Duration::from_secs(1);
/// How often a running feed looks for shards that have been added.
const SHARDS_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) link: MongoLink,
    pub(crate) watch: Watch,
    cursor: Cursor,
    shards: Shards,
    shards_seen_at: Instant,
    /// Everything before this position has been returned.
    position: Option<Position>,
}

impl Stream {
    pub(crate) fn new(link: &MongoLink, watch: Watch) -> Self {
        let cursor =
            Cursor::new(link, &watch.database, format!("read the change stream of {watch}"));
        Self {
            link: link.clone(),
            shards: Shards::new(link, cursor.sibling()),
            cursor: cursor.following(watch.namespace()),
            watch,
            shards_seen_at: Instant::now(),
            position: None,
        }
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
        Ok(deployment)
    }

    async fn start(&mut self, start: Document) -> Result<Batch, Fault> {
        let batch = self.cursor.open(self.watch.command(start)).await;
        batch.map_err(|error| self.fault(error))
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
            _ => self.watch.needing_privileges(error),
        }
    }
}

impl Source for Stream {
    async fn now(&mut self) -> Result<Position, Fault> {
        let deployment = self.reset().await?;
        let mut position = Position::new(deployment.time, Point::Before);
        position.origin = Some(deployment.origin);
        if deployment.sharded {
            position.history.shards = Some(self.shards.list(&self.watch, &[]).await?.into());
        }
        // The Node tool can resume from a token, and not from a time.
        let opened = self.cursor.open(self.watch.command(Document::new())).await;
        let batch = opened.map_err(|error| self.watch.needing_privileges(error))?;
        self.cursor.close();
        batch.resume_token().into_iter().for_each(|data| token::advance(&mut position, data));
        Ok(position)
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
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
        position.origin = Some(deployment.origin);
        self.position = Some(position);
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let position = self.position.take();
        let mut position =
            position.ok_or_else(|| Fault::transient("the change stream is not open"))?;
        if let Some(known) = &position.history.shards
            && self.shards_seen_at.elapsed() >= SHARDS_INTERVAL
        {
            position.history.shards = Some(self.shards.list(&self.watch, known).await?.into());
            self.shards_seen_at = Instant::now();
        }
        // A drop or a rename ends the stream, and a new one starts after it.
        if !self.cursor.is_open() {
            self.start(start_after(&position)).await?;
        }
        let batch =
            self.cursor.follow(max_bytes, IDLE_WAIT).await.map_err(|error| self.fault(error))?;
        let mut entries = Vec::with_capacity(2 * batch.len() + 1);
        for event in batch.documents() {
            let data = event.get_document("_id").and_then(|token| token.get_str("_data"));
            let data = data.map_err(unreadable)?;
            token::advance(&mut position, data);
            entries.extend(self.watch.document(event, &mut position)?.map(Entry::Document));
            entries.push(Entry::Position(position.clone()));
        }
        if let Some(data) = batch.resume_token().filter(|_| self.cursor.is_open()) {
            let mut idle = position.clone();
            token::advance(&mut idle, data);
            // An unchanged position is given too: it is the only sign of a shard without a majority.
            if idle.time >= position.time && (entries.is_empty() || idle != position) {
                position = idle;
                entries.push(Entry::Position(position.clone()));
            }
        }
        self.position = Some(position);
        Ok(entries)
    }
}

fn start_after(position: &Position) -> Document {
    match &position.point {
        Point::Token { data } => doc! { "startAfter": { "_data": &**data } },
        _ => doc! { "startAtOperationTime": Timestamp::from(position.time) },
    }
}
