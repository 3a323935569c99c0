//! One change stream on the whole deployment, which lets idle feeds close their own.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use bson::{Document, RawDocument, Timestamp, doc};
use dispatcher_core::ClusterTime;
use dispatcher_io::Reconnect;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::error::UNAUTHORIZED;
use crate::notifier::MIN_SUBSCRIBERS;
use crate::write_index::{Scope, Writes};
use crate::{Batch, Cursor, LinkError, MongoLink};

const ACTION: &str = "watch the deployment's writes";
const WAIT: Duration = Duration::from_secs(1);
/// The pause after a batch of events, so that many writes cost few calls.
const BATCH_PAUSE: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = 256 << 10;
const MAX_RECONNECT_WAIT: Duration = Duration::from_secs(10);
/// A collection with this many writes in a second is left out of the stream. Its events would delay
/// those of the idle collections, and its feed has a cursor open anyway.
const BUSY_WRITES: u32 = 100;
const BUSY_TIME: Duration = Duration::from_secs(60);
const MAX_BUSY: usize = 64;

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
    /// Names the uninterrupted run of the link's [`WriteWatcher`], if one is reading.
    pub fn watcher_generation(&self) -> Option<u64> {
        self.write_index().generation()
    }

    /// Waits up to `limit` for a write at or after `from`. `generation` must have been read before
    /// the call that last showed `from` to be a position of this deployment's history.
    pub async fn wait_for_write(
        &self,
        scope: &Scope,
        generation: u64,
        from: ClusterTime,
        limit: Duration,
    ) -> Writes {
        let written = {
            let mut index = self.write_index();
            match index.since(scope, generation, from) {
                Writes::NoneBefore(_) => index.subscribe(scope, from),
                known => return known,
            }
        };
        match timeout(limit, written).await {
            Ok(Ok(time)) => Writes::From(time),
            _ => self.write_index().since(scope, generation, from),
        }
    }
}

struct Listener(MongoLink);

impl Listener {
    async fn run(self, mut from: Option<ClusterTime>) {
        let (mut reconnect, mut has_advised) = (Reconnect::new(MAX_RECONNECT_WAIT), false);
        loop {
            let Err(error) = self.listen(from.take()).await;
            self.0.write_index().interrupted();
            if error.code() == Some(UNAUTHORIZED) && !std::mem::replace(&mut has_advised, true) {
                tracing::info!(
                    "each idle feed keeps a cursor open on MongoDB; to let them share one, grant \
                     the MongoDB user the actions find and changeStream on all databases"
                );
            }
            tracing::debug!("{error}");
            reconnect.wait().await;
        }
    }

    async fn listen(&self, from: Option<ClusterTime>) -> Result<Infallible, LinkError> {
        let (mut cursor, mut busy) =
            (Cursor::new(&self.0, "admin", ACTION.to_owned()), Busy::default());
        let opened = cursor.open(command(from, &BTreeSet::new())).await?;
        let time = from.or_else(|| reached(&opened));
        let time = time.ok_or_else(|| LinkError::transient(ACTION, "the reply has no position"))?;
        self.0.write_index().opened(time, BTreeSet::new());
        self.0.write_index().is_catching_up = from.is_some();
        while cursor.is_open() {
            let batch = cursor.more(BATCH_BYTES, Some(WAIT)).await?;
            self.note(&batch, &mut busy)?;
            self.0.write_index().is_catching_up &= cursor.is_behind();
            if let Some(excluded) = busy.take_change() {
                let time = self.0.write_index().time().unwrap_or(time);
                cursor.open(command(Some(time), &excluded)).await?;
                self.0.write_index().opened(time, excluded);
            } else if !batch.is_empty() && !cursor.is_behind() {
                sleep(BATCH_PAUSE).await;
            }
        }
        Err(LinkError::transient(ACTION, "the server has closed the stream"))
    }

    fn note(&self, batch: &Batch, busy: &mut Busy) -> Result<(), LinkError> {
        let unreadable = |why| LinkError::unreadable(ACTION, &why);
        let mut index = self.0.write_index();
        for event in batch.documents() {
            let time = event.get_timestamp("clusterTime").map_err(unreadable)?.into();
            for (database, collection) in ["ns", "to"].into_iter().flat_map(|it| name(event, it)) {
                index.note(database, collection, time);
                collection.inspect(|collection| busy.count(database, collection, time));
            }
        }
        reached(batch).inspect(|time| index.advance(*time));
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut index = self.0.write_index();
        index.interrupted();
        index.has_listener = false;
    }
}

/// The collections to leave out of the stream.
#[derive(Default)]
struct Busy {
    /// The second of the server's clock whose writes are being counted.
    second: u32,
    writes: BTreeMap<(String, String), u32>,
    since: BTreeMap<(String, String), Instant>,
    has_changed: bool,
}

impl Busy {
    fn count(&mut self, database: &str, collection: &str, time: ClusterTime) {
        if std::mem::replace(&mut self.second, time.seconds) != time.seconds {
            self.writes.clear();
        }
        let name = (database.to_owned(), collection.to_owned());
        let writes = self.writes.entry(name.clone()).or_default();
        *writes += 1;
        if *writes == BUSY_WRITES && self.since.len() < MAX_BUSY {
            self.has_changed |= self.since.insert(name, Instant::now()).is_none();
        }
    }

    /// The collections, if they differ from the last answer.
    fn take_change(&mut self) -> Option<BTreeSet<(String, String)>> {
        let before = self.since.len();
        self.since.retain(|_, since| since.elapsed() < BUSY_TIME);
        (std::mem::take(&mut self.has_changed) || self.since.len() < before)
            .then(|| self.since.keys().cloned().collect())
    }
}

fn command(from: Option<ClusterTime>, excluded: &BTreeSet<(String, String)>) -> Document {
    let mut start = doc! { "allChangesForCluster": true };
    start
        .extend(from.map(|time| ("startAtOperationTime".to_owned(), Timestamp::from(time).into())));
    let mut pipeline = vec![doc! { "$changeStream": start }];
    if !excluded.is_empty() {
        let names = excluded.iter().map(|(db, coll)| doc! { "ns.db": db, "ns.coll": coll });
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
