//! Follows one commit or outbox document from its collection to its messages.

mod pending;

use std::time::Duration;

use dispatcher_core::bson::{DateTime, RawDocument, RawDocumentBuf};
use dispatcher_core::{DocumentId, Encoder, Fault, FaultClass, Message, Progress};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use self::pending::find_pending;
use crate::adapters::StoredCheckpoint;
use crate::feed::Feed;
use crate::feeds::{CONCURRENCY, Feeds};
use crate::keys::Content;

const LONGEST_TIME_LIMIT: Duration = Duration::from_secs(24 * 3600);

/// What [`Feeds::trace`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// One entry for each feed that has the id, and for each of its documents with that id.
    pub records: Vec<TracedRecord>,
    /// How many feeds were searched.
    pub searched: usize,
    /// The feeds of changes, which store nothing to search.
    pub skipped: Vec<String>,
    /// The feeds that could not be searched, each with the reason.
    pub failures: Vec<(String, Fault)>,
}

/// A commit or an outbox document, as one feed sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TracedRecord {
    /// The feed's name.
    pub feed: String,
    /// The feed's database and collection, joined by a dot.
    pub namespace: String,
    /// The id that its messages are named after.
    pub id: String,
    /// Its stream or ordering key.
    pub stream: Option<String>,
    /// Whether the collection holds it now.
    pub stored: bool,
    /// Whether the checkpoint has passed it.
    pub passed: Passed,
    /// The time of the checkpoint.
    pub checkpoint: Option<DateTime>,
    /// The instance that holds the feed's lease.
    pub owner: Option<String>,
    /// Why the feed has halted, if it has.
    pub halt: Option<Fault>,
    /// When and why the feed put it in quarantine, if it is there.
    pub quarantined: Option<(DateTime, String)>,
    /// Its messages under the present config, or why it has none. Each message has its `exchange`,
    /// unless the feed writes to standard output.
    pub messages: Result<Vec<Message>, Fault>,
}

/// Whether a checkpoint has passed a document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Passed {
    /// The feed will not read it again. It was published, quarantined, dropped as unroutable, or
    /// skipped by `start` or a reset.
    Yes,
    /// It is among what the feed has yet to send. The feed may have sent it since its last save.
    No,
    /// The feed has no checkpoint yet.
    NoCheckpoint,
    /// Neither can be proved, for this reason.
    Unknown(Fault),
}

/// One feed's part of a trace.
struct Tracer<'a> {
    feed: &'a Feed,
    deadline: Instant,
    time_limit: Duration,
}

impl Feeds {
    /// Searches the feeds for the commit or outbox document with this id or `_id`, or whose event has
    /// this message id. It changes nothing, needs no broker, and returns within about `time_limit`.
    ///
    /// If there is only one feed, a document that is no longer stored is also looked for in the
    /// quarantine and among what the feed has yet to send.
    ///
    /// # Errors
    ///
    /// MongoDB is unreachable, or every feed is a feed of changes.
    pub async fn trace(&self, id: &str, time_limit: Duration) -> Result<Trace, Fault> {
        let deadline = Instant::now() + time_limit.min(LONGEST_TIME_LIMIT);
        let (changes, feeds): (Vec<_>, Vec<_>) =
            self.all().iter().partition(|feed| feed.publishes_changes());
        let skipped = Vec::from_iter(changes.iter().map(|feed| feed.name.clone()));
        if feeds.is_empty() && !skipped.is_empty() {
            return Err(Fault::config("a feed of changes stores nothing that could be traced")
                .with_fix("trace works for a feed that publishes commits, events or an outbox"));
        }
        let tracers =
            Vec::from_iter(feeds.iter().map(|feed| Tracer { feed, deadline, time_limit }));
        // An outage is then reported once, and not for each feed.
        if let Some(first) = tracers.first() {
            first.in_time("reaching MongoDB", first.feed.mongo.deployment()).await?;
        }
        let is_alone = tracers.len() == 1;
        let searches = Vec::from_iter(tracers.iter().map(|tracer| async move {
            (tracer.feed.name.clone(), tracer.trace(id, is_alone).await)
        }));
        // One slow feed must not keep the others from being searched.
        let mut results: Vec<_> =
            stream::iter(searches).buffer_unordered(CONCURRENCY).collect().await;
        results.sort_by(|(one, _), (other, _)| one.cmp(other));
        let mut trace = Trace { skipped, ..Trace::default() };
        for (feed, result) in results {
            match result {
                Ok(records) => {
                    trace.searched += 1;
                    trace.records.extend(records);
                }
                Err(fault) => trace.failures.push((feed, fault)),
            }
        }
        Ok(trace)
    }
}

impl Tracer<'_> {
    async fn trace(&self, id: &str, is_alone: bool) -> Result<Vec<TracedRecord>, Fault> {
        let (lookup, ids) = (self.feed.lookup(), self.readings_of(id));
        for id in &ids {
            let documents = self.in_time("searching the collection", lookup.find(id)).await?;
            let mut records = Vec::new();
            for document in documents {
                records.push(self.stored(id, document).await?);
            }
            if !records.is_empty() {
                return Ok(records);
            }
        }
        Ok(if is_alone { Vec::from_iter(self.deleted(&ids).await?) } else { Vec::new() })
    }

    /// The id, and the commit's id if this could be the message id of an event.
    fn readings_of<'a>(&self, id: &'a str) -> Vec<&'a str> {
        let event = id.rsplit_once(':').filter(|(_, index)| {
            self.feed.keys.publish == Content::Events && index.parse::<usize>().is_ok()
        });
        [id].into_iter().chain(event.map(|(commit, _)| commit)).collect()
    }

    async fn stored(&self, id: &str, document: RawDocumentBuf) -> Result<TracedRecord, Fault> {
        let checkpoint = self.checkpoint().await;
        let search = |progress| self.search(progress, id, &document);
        let (passed, pending) = judge(&checkpoint, search).await;
        // The feed sends the document as it was inserted, whatever has been changed since.
        let mut record = self.describe(pending.as_ref().or(Some(&document)), passed, &checkpoint);
        record.stored = true;
        record.quarantined = self.quarantine_entry(&record.id, &checkpoint).await?;
        Ok(record)
    }

    /// Looks for a stored document among what the feed has yet to send.
    async fn search(
        &self,
        progress: &Progress,
        id: &str,
        document: &RawDocument,
    ) -> Result<Option<RawDocumentBuf>, Fault> {
        let wanted = DocumentId::verbatim(document);
        let is_wanted = |other: &RawDocument| DocumentId::verbatim(other) == wanted;
        // A change stream shows only what a majority has, so it cannot rule out anything else.
        let lookup = self.feed.lookup().majority();
        let durable = self.in_time("searching the collection", lookup.find(id)).await?;
        if !durable.iter().any(|other| is_wanted(other)) {
            return Err(Fault::transient("a majority of the replica set has not stored it yet")
                .with_fix("try again; if this lasts, run `dispatcherd check`"));
        }
        self.pending(progress, is_wanted).await
    }

    /// A document that is not stored can still be in the quarantine, or in the oplog after the
    /// checkpoint.
    async fn deleted(&self, ids: &[&str]) -> Result<Option<TracedRecord>, Fault> {
        let (checkpoint, lookup) = (self.checkpoint().await, self.feed.lookup());
        let is_wanted = |document: &RawDocument| ids.iter().any(|id| lookup.matches(document, id));
        let search = |progress| self.pending(progress, is_wanted);
        let (passed, pending) = judge(&checkpoint, search).await;
        let mut record = self.describe(pending.as_ref(), passed, &checkpoint);
        if pending.is_some() {
            // It may have been inserted since the first search.
            let stored = self.in_time("searching the collection", lookup.find(&record.id)).await?;
            record.stored = !stored.is_empty();
            record.quarantined = self.quarantine_entry(&record.id, &checkpoint).await?;
            return Ok(Some(record));
        }
        for id in ids {
            if let quarantined @ Some(_) = self.quarantine_entry(id, &checkpoint).await? {
                return Ok(Some(TracedRecord { id: (*id).to_owned(), quarantined, ..record }));
            }
        }
        match record.passed {
            Passed::Unknown(why) => Err(
                why.with_context("it is not stored, and whether it is still to be sent is unknown")
            ),
            _ => Ok(None),
        }
    }

    async fn pending(
        &self,
        progress: &Progress,
        is_wanted: impl Fn(&RawDocument) -> bool,
    ) -> Result<Option<RawDocumentBuf>, Fault> {
        let search = find_pending(self.feed, progress, is_wanted);
        self.in_time("reading what the feed has yet to send", search).await.map_err(|why| {
            if why.class() != FaultClass::PositionLost {
                return why;
            }
            why.with_context("the checkpoint's position is lost")
                .with_fix("`dispatcherd status` says whether the feed will replay or halt")
        })
    }

    /// A record that is neither stored nor in quarantine.
    fn describe(
        &self,
        document: Option<&RawDocumentBuf>,
        passed: Passed,
        checkpoint: &Result<StoredCheckpoint, Fault>,
    ) -> TracedRecord {
        let feed = self.feed;
        let record = document.map(|document| feed.new_encoder(None).encode(document));
        let reference = record.as_ref().map(|record| record.reference.clone());
        let (id, stream) = reference.map(|it| (it.id, it.ordering_key)).unwrap_or_default();
        let record = record.ok_or_else(|| Fault::fatal("it is no longer stored"));
        let stored = checkpoint.as_ref().ok();
        TracedRecord {
            feed: feed.name.clone(),
            namespace: format!("{}.{}", feed.keys.database, feed.keys.collection),
            id,
            stream,
            stored: false,
            passed,
            checkpoint: progress_of(checkpoint).ok().flatten().and_then(Progress::time),
            owner: stored.and_then(|stored| stored.owner.clone()),
            halt: stored.and_then(StoredCheckpoint::halt_fault),
            quarantined: None,
            messages: record.and_then(|record| feed.messages_of(record)),
        }
    }

    async fn checkpoint(&self) -> Result<StoredCheckpoint, Fault> {
        self.in_time("reading the checkpoint", self.feed.new_store().inspect()).await
    }

    /// It is read after the checkpoint, since a feed quarantines a record before it passes it.
    #[cfg(feature = "store-mongo")]
    async fn quarantine_entry(
        &self,
        id: &str,
        checkpoint: &Result<StoredCheckpoint, Fault>,
    ) -> Result<Option<(DateTime, String)>, Fault> {
        // The user of a feed that never quarantines need not be allowed that collection.
        let may_be_there = self.feed.settings.on_poison == dispatcher_core::OnPoison::Quarantine
            || checkpoint.as_ref().is_ok_and(|stored| stored.quarantined > 0);
        let Some(store) = self.feed.mongo_store().filter(|_| may_be_there) else { return Ok(None) };
        // The store limits the call itself, and an answer is wanted even after a search ran out of time.
        Ok(store.find_quarantined(id).await?.map(|entry| (entry.quarantined_at, entry.reason)))
    }

    /// A checkpoint file has no quarantine.
    #[cfg(not(feature = "store-mongo"))]
    async fn quarantine_entry(
        &self,
        _: &str,
        _: &Result<StoredCheckpoint, Fault>,
    ) -> Result<Option<(DateTime, String)>, Fault> {
        Ok(None)
    }

    async fn in_time<T>(
        &self,
        action: &str,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let late = || {
            let cause = format!("the time limit of {:?} ran out while {action}", self.time_limit);
            Fault::transient(cause).with_fix("raise --timeout, or choose one feed with --feed")
        };
        // A timeout polls its future once, which would start a query for each feed that is left.
        if Instant::now() >= self.deadline {
            return Err(late());
        }
        timeout_at(self.deadline, work).await.map_err(|_| late())?
    }
}

/// Whether the checkpoint has passed a document, and the document if `search` finds it still to come.
async fn judge<'a, F: Future<Output = Result<Option<RawDocumentBuf>, Fault>>>(
    checkpoint: &'a Result<StoredCheckpoint, Fault>,
    search: impl FnOnce(&'a Progress) -> F,
) -> (Passed, Option<RawDocumentBuf>) {
    match progress_of(checkpoint) {
        Ok(None) => (Passed::NoCheckpoint, None),
        Ok(Some(progress)) => match search(progress).await {
            Ok(None) => (Passed::Yes, None),
            Ok(pending) => (Passed::No, pending),
            Err(why) => (Passed::Unknown(why), None),
        },
        Err(why) => (Passed::Unknown(why), None),
    }
}

fn progress_of(checkpoint: &Result<StoredCheckpoint, Fault>) -> Result<Option<&Progress>, Fault> {
    let state = checkpoint.as_ref().and_then(|stored| stored.state.as_ref());
    Ok(state.map_err(Fault::clone)?.as_ref().map(|state| &state.progress))
}
