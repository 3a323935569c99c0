//! One change stream on the whole deployment, which lets idle feeds close their own.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use bson::{Bson, Document, RawDocument, Timestamp, doc};
use dispatcher_core::ClusterTime;
use dispatcher_io::Reconnect;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::busy::Busy;
use crate::codes::{POSITION_LOST, UNAUTHORIZED};
use crate::notifier::MIN_SUBSCRIBERS;
use crate::write_index::{Scope, Writes};
use crate::{Batch, Cursor, LastEvent, LinkError, MongoLink};

const ACTION: &str = "watch the deployment's writes";
const WAIT: Duration = Duration::from_secs(1);
/// The pause after a batch of events, so that many writes cost few calls.
const BATCH_PAUSE: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = 256 << 10;
const REFUSAL_WAIT: Duration = Duration::from_secs(30);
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
            let listener = Listener { link: self.link.clone(), began_at: None, last_event: None };
            self.task = Some(tokio::spawn(listener.run(from)).abort_handle());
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

struct Listener {
    link: MongoLink,
    /// Since when the stream has been read without a gap.
    began_at: Option<ClusterTime>,
    /// The last event since then.
    last_event: Option<LastEvent>,
}

impl Listener {
    async fn run(mut self, mut from: Option<ClusterTime>) {
        let (mut cursor, mut busy) =
            (Cursor::new(&self.link, "admin", ACTION.to_owned()), Busy::new());
        let mut reconnect = Reconnect::new(WAIT);
        loop {
            let Err(error) = self.listen(&mut cursor, &mut busy, from).await;
            let was_refused = {
                let mut index = self.link.write_index();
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
        &mut self,
        cursor: &mut Cursor,
        busy: &mut Busy,
        from: Option<ClusterTime>,
    ) -> Result<Infallible, LinkError> {
        let from = self.safe_start(cursor, from).await?;
        self.open(cursor, from, busy.scopes()).await?;
        while cursor.is_open() {
            let batch = cursor.more(BATCH_BYTES, Some(WAIT)).await?;
            let is_lagging = self.note(&batch, cursor.is_behind(), busy)?;
            if is_lagging && self.link.write_index().len() <= FEW_SCOPES && busy.may_reopen() {
                self.open(cursor, None, busy.scopes()).await?;
            } else if busy.has_changed(is_lagging) && busy.may_reopen() {
                let time = self.link.write_index().time();
                self.open(cursor, time, busy.scopes()).await?;
            } else if !batch.is_empty() && !cursor.is_behind() {
                sleep(BATCH_PAUSE).await;
            }
        }
        Err(LinkError::transient(ACTION, "the server has closed the stream"))
    }

    /// Where to go on after an interruption at `from`, or `None` for the present. The deployment may
    /// have been restored meanwhile, with a clock that dates its new writes before `from`.
    async fn safe_start(
        &self,
        cursor: &mut Cursor,
        from: Option<ClusterTime>,
    ) -> Result<Option<ClusterTime>, LinkError> {
        let now = cursor.open(command(None, &BTreeSet::new())).await?.reached();
        let Some(from) = from.filter(|from| Some(*from) <= now) else { return Ok(None) };
        // A restore that undoes a time without events cannot be detected, so that time is read again.
        let Some(last) = self.last_event else { return Ok(self.began_at.or(Some(from))) };
        let is_undone = last.is_undone(cursor.sibling(), Bson::Int32(1), whole_deployment());
        Ok((!is_undone.await?).then(|| from.min(last.time.next())))
    }

    /// `from` is no later than the stream has reached. With `None` it goes on from the present.
    async fn open(
        &mut self,
        cursor: &mut Cursor,
        from: Option<ClusterTime>,
        excluded: BTreeSet<Scope>,
    ) -> Result<(), LinkError> {
        let opened = cursor.open(command(from, &excluded)).await?;
        let time = from.or_else(|| opened.reached());
        let time = time.ok_or_else(|| LinkError::transient(ACTION, "the reply has no position"))?;
        let mut index = self.link.write_index();
        if from.is_none() {
            index.forget();
            (self.began_at, self.last_event) = (None, None);
        }
        self.began_at.get_or_insert(time);
        index.opened(time, excluded);
        index.is_refused = false;
        Ok(())
    }

    /// Says whether the stream lags.
    fn note(&mut self, batch: &Batch, is_full: bool, busy: &mut Busy) -> Result<bool, LinkError> {
        let unreadable = |why| LinkError::unreadable(ACTION, &why);
        let mut index = self.link.write_index();
        for event in batch.documents() {
            let time = event.get_timestamp("clusterTime").map_err(unreadable)?.into();
            for (database, collection) in ["ns", "to"].into_iter().flat_map(|it| name(event, it)) {
                index.note(database, collection, time);
                busy.count(database, collection.filter(|_| index.has_database(database)), time);
            }
        }
        self.last_event = LastEvent::of(batch).or(self.last_event);
        batch.reached().inspect(|time| index.advance(*time));
        let times = batch.operation_time().zip(index.time());
        let lag = times.map_or(0, |(now, time)| now.time.saturating_sub(time.seconds));
        index.is_lagging = lag > MAX_LAG_SECONDS[usize::from(!is_full)];
        Ok(index.is_lagging)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut index = self.link.write_index();
        index.interrupted();
        index.forget();
        index.has_listener = false;
    }
}

fn whole_deployment() -> Document {
    doc! { "allChangesForCluster": true }
}

fn command(from: Option<ClusterTime>, excluded: &BTreeSet<Scope>) -> Document {
    let mut start = whole_deployment();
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
    pipeline.push(doc! { "$project": { "clusterTime": 1, "wallTime": 1, "ns": 1, "to": 1 } });
    doc! { "aggregate": 1, "pipeline": pipeline, "cursor": { "batchSize": 0 } }
}

fn name<'a>(event: &'a RawDocument, field: &str) -> Option<(&'a str, Option<&'a str>)> {
    let namespace = event.get_document(field).ok()?;
    Some((namespace.get_str("db").ok()?, namespace.get_str("coll").ok()))
}
