//! Takes the next step of the snapshots that are due: a start, a page of documents or an end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::{RawDocument, RawDocumentBuf, Timestamp, cstr, rawdoc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{ClusterTime, CollectionSnapshot, DocumentId, Fault, Snapshots};
use dispatcher_mongo_link::{LinkError, MongoLink, NamespaceKind};
use tracing::{info, warn};

use super::pages::{self, Pages, is_time_unavailable};
use super::schedule::page_limit;
use crate::builder::{Builder, EVENT_METADATA_BYTES, find_path};
use crate::changes::version::{self, Rank};
use crate::watch::Watch;

/// A longer `_id` is not saved, so a restart repeats the documents since the last shorter one.
const MAX_SAVED_ID_BYTES: usize = 64 << 10;
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(in crate::changes) struct SnapshotReader {
    link: MongoLink,
    is_sharded: bool,
    pages: Option<Pages>,
    /// The collections that the snapshot of the database has yet to begin, the next one last.
    unread: Option<Vec<String>>,
    /// Since when MongoDB has refused the feed's time, or when the log last said so.
    refused_at: Option<Instant>,
}

/// Events, each with the state that follows it if a checkpoint can be saved there.
pub(in crate::changes) type Step = Vec<(RawDocumentBuf, Option<Snapshots>)>;

impl SnapshotReader {
    pub(in crate::changes) fn new(link: &MongoLink, is_sharded: bool) -> Self {
        Self { link: link.clone(), is_sharded, pages: None, unread: None, refused_at: None }
    }

    /// `None` if MongoDB cannot read as of `time`, so that the feed must catch up first.
    pub(in crate::changes) async fn step(
        &mut self,
        watch: &Watch,
        mut state: Snapshots,
        time: ClusterTime,
        max_bytes: usize,
    ) -> Result<Option<Step>, Fault> {
        state.earliest = time;
        let step = if let Some(current) = state.current.take() {
            self.continue_collection(watch, state, current, time, max_bytes).await
        } else if let Some(name) = self.next_collection(watch, &mut state, time).await? {
            self.begin_collection(watch, state, &name, time).await
        } else {
            let since = state.database.take().and_then(|database| database.since).unwrap_or(time);
            Ok(vec![(end_marker(watch, None, since, time), Some(state))])
        };
        match step {
            Err(error) if is_time_unavailable(&error) => {
                self.warn_if_lasting(&error);
                Ok(None)
            }
            step => {
                self.refused_at = None;
                step.map(Some).map_err(|error| pages::fault(error, &watch.to_string()))
            }
        }
    }

    /// `None` at the end of a database's snapshot.
    async fn next_collection(
        &mut self,
        watch: &Watch,
        state: &mut Snapshots,
        time: ClusterTime,
    ) -> Result<Option<String>, Fault> {
        let Some(database) = &mut state.database else {
            return Ok(Arc::make_mut(&mut state.waiting).pop_first());
        };
        // A collection that appears after the listing needs no entry: its documents arrive as
        // inserts, or its rename starts a snapshot.
        let unread = match self.unread.take().filter(|_| database.since.is_some()) {
            Some(unread) => self.unread.insert(unread),
            None => {
                let mut names = watch.collections(&self.link).await?;
                names.sort_unstable_by(|a, b| b.cmp(a));
                self.unread.insert(names)
            }
        };
        while unread.pop_if(|name| Some(&**name) <= database.after.as_deref()).is_some() {}
        database.since.get_or_insert(time);
        let Some((name, rest)) = unread.split_last() else { return Ok(None) };
        (database.after, database.remaining) = (Some(name.as_str().into()), rest.len() as i64);
        Arc::make_mut(&mut state.waiting).remove(name);
        Ok(Some(name.clone()))
    }

    async fn begin_collection(
        &mut self,
        watch: &Watch,
        mut state: Snapshots,
        name: &str,
        time: ClusterTime,
    ) -> Result<Step, LinkError> {
        let pages =
            self.pages.insert(Pages::new(&self.link, &watch.database, name, self.is_sharded));
        // A view may have taken the name, and would show another collection's documents.
        let kind = self.link.namespace_kind(&watch.database, name).await?;
        let is_view = matches!(kind, NamespaceKind::View | NamespaceKind::TimeSeries);
        let is_skipped = is_view || !watch.includes(name);
        let highest = if is_skipped { None } else { pages.highest_id(time).await? };
        let estimate = if highest.is_some() { pages.estimate().await? } else { 0 };
        info!(estimate, "began the snapshot of {}.{}", watch.database, name.escape_debug());
        state.current = Some(CollectionSnapshot {
            collection: name.into(),
            since: time,
            after: None,
            is_read: highest.is_none(),
            through: highest.filter(|id| id.size() <= MAX_SAVED_ID_BYTES),
            documents: 0,
            estimate,
        });
        let start = marker("snapshotStart", Rank::SnapshotStart, watch, Some(name), time);
        Ok(vec![(start, Some(state))])
    }

    async fn continue_collection(
        &mut self,
        watch: &Watch,
        state: Snapshots,
        mut current: CollectionSnapshot,
        time: ClusterTime,
        max_bytes: usize,
    ) -> Result<Step, LinkError> {
        let name = &*Arc::clone(&current.collection);
        let pages = self.pages.get_or_insert_with(|| {
            let mut pages = Pages::new(&self.link, &watch.database, name, self.is_sharded);
            pages.after.clone_from(&current.after);
            pages
        });
        let key_fields = pages.key_fields(time).await?;
        // The config may have changed since the checkpoint was saved.
        let page = if current.is_read || !watch.includes(name) {
            Vec::new()
        } else {
            let limits = (max_bytes, page_limit(watch.options.snapshot_rate));
            pages.next(time, current.through.as_ref(), limits).await?
        };
        if page.is_empty() {
            let (documents, name_text) = (current.documents, name.escape_debug());
            info!(
                documents,
                "read the last document of the snapshot of {}.{name_text}", watch.database
            );
            return Ok(vec![(end_marker(watch, Some(name), current.since, time), Some(state))]);
        }
        let common = marker("read", Rank::Read, watch, Some(name), time);
        let (count, is_sharded) = (page.len(), self.is_sharded);
        let reads = (1..).zip(page).map(|(number, document)| {
            current.documents = current.documents.saturating_add(1);
            let id = DocumentId::verbatim(&document).filter(|id| id.size() <= MAX_SAVED_ID_BYTES);
            current.after = id.or(current.after.take());
            // Within a page, the next document can be another shard's with the same `_id`.
            let state = (!is_sharded || number == count).then(|| {
                let mut state = state.clone();
                state.current = Some(current.clone());
                state
            });
            (read_event(&common, &document, key_fields.as_deref()), state)
        });
        Ok(reads.collect())
    }

    fn warn_if_lasting(&mut self, error: &LinkError) {
        if self.refused_at.get_or_insert_with(Instant::now).elapsed() >= WARNING_INTERVAL {
            self.refused_at = Some(Instant::now());
            warn!(
                fix = "if the feed has no lag, raise MongoDB's minSnapshotHistoryWindowInSeconds",
                "the snapshot waits until the feed has caught up: {error}"
            );
        }
    }
}

/// An event without a resume token, whose message id is therefore made from all that it holds.
fn marker(
    operation: &str,
    rank: Rank,
    watch: &Watch,
    collection: Option<&str>,
    time: ClusterTime,
) -> RawDocumentBuf {
    rawdoc! {
        "operationType": operation,
        "ns": watch.event_namespace(collection),
        "clusterTime": Timestamp::from(time),
        "version": version::after(time, rank),
    }
}

fn end_marker(
    watch: &Watch,
    collection: Option<&str>,
    since: ClusterTime,
    time: ClusterTime,
) -> RawDocumentBuf {
    let mut end = marker("snapshotEnd", Rank::SnapshotEnd, watch, collection, time);
    end.append(cstr!("since"), version::after(since, Rank::SnapshotStart));
    end
}

/// Without `key_fields`, `_id` may not identify the document.
fn read_event(
    common: &RawDocument,
    document: &RawDocument,
    key_fields: Option<&[String]>,
) -> RawDocumentBuf {
    let identity = Builder::document(|out| {
        out.copy_all(common);
        out.subdocument(b"documentKey", |out| {
            let paths = key_fields.into_iter().flatten().map(String::as_str);
            for path in paths.chain(key_fields.is_none().then_some("_id")).map(str::as_bytes) {
                find_path(Fields::of(document), path)
                    .into_iter()
                    .for_each(|it| out.copy_as(path, it));
            }
        });
    });
    let bytes = document.as_bytes().len() + 2 * EVENT_METADATA_BYTES;
    let mut event = Builder::sized_document(bytes, |out| out.copy_all(&identity));
    match key_fields {
        // The encoder hashes `_id` for the message id, and without `_id` the whole event.
        Some(_) => event.append(cstr!("_id"), &identity),
        None => event.append(cstr!("isKeyPartial"), true),
    }
    event.append(cstr!("fullDocument"), document);
    event
}
