//! One change stream on the whole deployment, which lets idle feeds close their own.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use bson::{Document, RawDocument, Timestamp, doc};
use dispatcher_core::ClusterTime;
use dispatcher_io::Reconnect;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::busy::Busy;
use crate::codes::{
    CHANGE_STREAM_FATAL, CURSOR_OVERTAKEN, DOCUMENT_TOO_LARGE, HISTORY_LOST, UNAUTHORIZED,
};
use crate::notifier::MIN_SUBSCRIBERS;
use crate::write_index::{Scope, Writes};
use crate::{Batch, Cursor, LinkError, MongoLink};

const ACTION: &str = "watch the deployment's writes";
const WAIT: Duration = Duration::from_secs(1);
/// The pause after a batch of events, so that many writes cost few calls.
const BATCH_PAUSE: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = 256 << 10;
const REFUSAL_WAIT: Duration = Duration::from_secs(30);
const POSITION_LOST: [i32; 4] =
    [HISTORY_LOST, CHANGE_STREAM_FATAL, CURSOR_OVERTAKEN, DOCUMENT_TOO_LARGE];
/// How long a source waits for the stream to open.
const OPENING_WAIT: Duration = Duration::from_secs(2);
/// How far the stream may be behind after a full batch, and after any other. A router trails an idle
/// shard by 10 s.
const MAX_LAG_SECONDS: [u32; 2] = [2, 20];
/// An event costs the server about as much as this many feeds' own cursors need to pass over it. With
/// no more feeds than that, a stream that lags leaves the gap to them.
const FEW_SCOPES: usize = 40;

/// Reads the names of the written collections for a link's idle sources, until it is dropped.
#[derive(Debug)]
pub struct WriteWatcher {
    link: MongoLink,
    task: Option<AbortHandle>,
}

impl WriteWatcher {
    /// It watches nothing yet.
    pub fn new(link: &MongoLink) -> Self {
        Self { link: link.clone(), task: None }
    }

    /// Watches these scopes, if they are enough to be worth a stream. A stream that this call opens
    /// begins at `from`, or else now. Only a source whose position is later can use it.
    pub fn watch(&mut self, scopes: &BTreeSet<Scope>, from: Option<ClusterTime>) {
        let mut index = self.link.write_index();
        index.set_scopes(scopes);
        if scopes.len() >= MIN_SUBSCRIBERS && !std::mem::replace(&mut index.has_listener, true) {
            drop(index);
            self.task = Some(tokio::spawn(Listener(self.link.clone()).run(from)).abort_handle());
        }
    }
}

impl Drop for WriteWatcher {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}

impl MongoLink {
    /// Waits up to 2 s for a [`WriteWatcher`] that is opening its stream. A source that opens before
    /// it has to search the oplog by itself.
    pub async fn wait_for_watcher(&self) {
        let is_opening = || {
            let index = self.write_index();
            index.has_listener && !index.is_refused && index.generation().is_none()
        };
        let deadline = Instant::now() + OPENING_WAIT;
        while is_opening() && Instant::now() < deadline {
            sleep(OPENING_WAIT / 40).await;
        }
    }

    /// Names the uninterrupted run of the link's [`WriteWatcher`], if one is reading.
    pub fn watcher_generation(&self) -> Option<u64> {
        self.write_index().generation()
    }

    /// Waits up to `limit` for a write at or after `from`. `generation` must have been read before
    /// the call that last showed `from` to be a position of this deployment's history.
    ///
    /// While the stream lags it waits longer, so that the feed reports lag too.
    pub async fn wait_for_write(
        &self,
        scope: &Scope,
        generation: u64,
        from: ClusterTime,
        limit: Duration,
    ) -> Writes {
        loop {
            let written = {
                let mut index = self.write_index();
                match index.since(scope, generation, from) {
                    Writes::NoneBefore(_) => index.subscribe(scope, from),
                    known => return known,
                }
            };
            if let Ok(Ok(time)) = timeout(limit, written).await {
                return Writes::From(time);
            }
            let mut index = self.write_index();
            if !index.is_lagging {
                return index.since(scope, generation, from);
            }
        }
    }
}

struct Listener(MongoLink);

impl Listener {
    async fn run(self, mut from: Option<ClusterTime>) {
        let (mut cursor, mut busy) =
            (Cursor::new(&self.0, "admin", ACTION.to_owned()), Busy::new());
        let mut reconnect = Reconnect::new(WAIT);
        loop {
            let Err(error) = self.listen(&mut cursor, &mut busy, from).await;
            let was_refused = {
                let mut index = self.0.write_index();
                index.interrupted();
                // Going on from the present would leave each feed to search the gap by itself.
                let is_lost = error.code().is_some_and(|code| POSITION_LOST.contains(&code));
                from = index.time().or(from).filter(|_| !is_lost && !error.is_refusal());
                std::mem::replace(&mut index.is_refused, error.is_refusal())
            };
            if error.code() == Some(UNAUTHORIZED) && !was_refused {
                tracing::info!(
                    "each idle feed keeps a cursor open on MongoDB; to let them share one, grant \
                     the MongoDB user the actions find and changeStream on all databases"
                );
            }
            tracing::debug!("{error}");
            if error.is_refusal() { sleep(REFUSAL_WAIT).await } else { reconnect.wait().await }
        }
    }

    async fn listen(
        &self,
        cursor: &mut Cursor,
        busy: &mut Busy,
        from: Option<ClusterTime>,
    ) -> Result<Infallible, LinkError> {
        // A restored deployment's clock can be behind, and its next writes would then go unseen.
        let now = cursor.open(command(None, &BTreeSet::new())).await?;
        let from = from.filter(|from| reached(&now).is_some_and(|now| *from <= now));
        self.open(cursor, from, busy.scopes()).await?;
        while cursor.is_open() {
            let batch = cursor.more(BATCH_BYTES, Some(WAIT)).await?;
            let is_lagging = self.note(&batch, cursor.is_behind(), busy)?;
            if is_lagging && self.0.write_index().len() <= FEW_SCOPES && busy.may_reopen() {
                self.open(cursor, None, busy.scopes()).await?;
            } else if busy.has_changed(is_lagging) && busy.may_reopen() {
                let time = self.0.write_index().time();
                self.open(cursor, time, busy.scopes()).await?;
            } else if !batch.is_empty() && !cursor.is_behind() {
                sleep(BATCH_PAUSE).await;
            }
        }
        Err(LinkError::transient(ACTION, "the server has closed the stream"))
    }

    /// `from` is no later than the stream has reached. With `None` it goes on from the present.
    async fn open(
        &self,
        cursor: &mut Cursor,
        from: Option<ClusterTime>,
        excluded: BTreeSet<Scope>,
    ) -> Result<(), LinkError> {
        let opened = cursor.open(command(from, &excluded)).await?;
        let time = from.or_else(|| reached(&opened));
        let time = time.ok_or_else(|| LinkError::transient(ACTION, "the reply has no position"))?;
        let mut index = self.0.write_index();
        if from.is_none() {
            index.forget();
        }
        index.opened(time, excluded);
        index.is_refused = false;
        Ok(())
    }

    /// Says whether the stream lags.
    fn note(&self, batch: &Batch, is_full: bool, busy: &mut Busy) -> Result<bool, LinkError> {
        let unreadable = |why| LinkError::unreadable(ACTION, &why);
        let mut index = self.0.write_index();
        for event in batch.documents() {
            let time = event.get_timestamp("clusterTime").map_err(unreadable)?.into();
            for (database, collection) in ["ns", "to"].into_iter().flat_map(|it| name(event, it)) {
                index.note(database, collection, time);
                busy.count(database, collection.filter(|_| index.has_database(database)), time);
            }
        }
        reached(batch).inspect(|time| index.advance(*time));
        let times = batch.operation_time().zip(index.time());
        let lag = times.map_or(0, |(now, time)| now.time.saturating_sub(time.seconds));
        index.is_lagging = lag > MAX_LAG_SECONDS[usize::from(!is_full)];
        Ok(index.is_lagging)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut index = self.0.write_index();
        index.interrupted();
        index.forget();
        index.has_listener = false;
    }
}

fn command(from: Option<ClusterTime>, excluded: &BTreeSet<Scope>) -> Document {
    let mut start = doc! { "allChangesForCluster": true };
    start
        .extend(from.map(|time| ("startAtOperationTime".to_owned(), Timestamp::from(time).into())));
    let mut pipeline = vec![doc! { "$changeStream": start }];
    if !excluded.is_empty() {
        let names = excluded.iter().map(|(database, collection)| match collection {
            Some(collection) => doc! { "ns.db": database, "ns.coll": collection },
            None => doc! { "ns.db": database },
        });
        // A rename concerns its target too.
        let filter = [doc! { "operationType": "rename" }, doc! { "$nor": Vec::from_iter(names) }];
        pipeline.push(doc! { "$match": { "$or": &filter[..] } });
    }
    pipeline.push(doc! { "$project": { "clusterTime": 1, "ns": 1, "to": 1 } });
    doc! { "aggregate": 1, "pipeline": pipeline, "cursor": { "batchSize": 0 } }
}

fn name<'a>(event: &'a RawDocument, field: &str) -> Option<(&'a str, Option<&'a str>)> {
    let namespace = event.get_document(field).ok()?;
    Some((namespace.get_str("db").ok()?, namespace.get_str("coll").ok()))
}

/// The stream has given every event before this time.
fn reached(batch: &Batch) -> Option<ClusterTime> {
    ClusterTime::of_resume_token(batch.resume_token()?.get_str("_data").ok()?)
}
