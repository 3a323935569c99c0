//! Joins the live changes and the snapshots into one stream. Past changes cannot be read again, so a
//! `resync` stands in for a replay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::{RawDocumentBuf, Timestamp, cstr, rawdoc};
use dispatcher_core::{
    ClusterTime, Entry, Fault, Gap, Position, Replay, SnapshotRequest, Snapshots, Source, Stored,
    Survey,
};
use dispatcher_mongo_link::{CollectionMonitor, NamespaceKind};
use tracing::warn;

use super::content::{Content, operation};
use super::known::KnownCollections;
use super::snapshot::{Schedule, SnapshotReader, Step, find_gap};
use super::version::{self, Rank};
use crate::options::OnHistoryLost;
use crate::stream::{IDLE_WAIT, Stream};

const DATABASE_WARNING_INTERVAL: Duration = Duration::from_secs(900);
/// A feed sizes its reads by what the last one gave, which says nothing of what a filter hid.
const FILTERED_PAGE_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct ChangeSource {
    pub(crate) stream: Stream,
    content: Content,
    /// Entries that the next read of the stream returns: a resync, or changes that wait for a chunk.
    pending: Vec<Entry>,
    /// The last entry that was returned, if that was a position.
    position: Option<Position>,
    known: KnownCollections,
    snapshots: Option<Arc<Snapshots>>,
    /// `None` unless the change stream is open.
    reader: Option<SnapshotReader>,
    schedule: Schedule,
    /// For a single collection.
    monitor: Option<CollectionMonitor>,
    /// Whether that collection exists, as far as the events tell.
    exists: bool,
    /// For a whole database, when to look for something to warn of.
    warning_due: Option<Instant>,
}

impl ChangeSource {
    pub(crate) fn new(stream: Stream) -> Self {
        let Stream { link, watch, .. } = &stream;
        let monitor = watch
            .collection
            .as_ref()
            .map(|name| CollectionMonitor::new(link, &watch.database, name));
        Self {
            content: Content::new(link, &watch.database),
            pending: Vec::new(),
            position: None,
            known: KnownCollections::default(),
            snapshots: None,
            reader: None,
            schedule: Schedule::new(),
            warning_due: (monitor.is_none() && watch.invalidations.is_none()).then(Instant::now),
            monitor,
            exists: false,
            stream,
        }
    }

    pub(crate) fn silence(&mut self) {
        self.monitor.iter_mut().for_each(CollectionMonitor::silence);
        self.warning_due = None;
    }

    pub(crate) fn accept(&mut self, requests: &[SnapshotRequest]) {
        let accepted =
            self.snapshots.as_ref().map(|it| Arc::clone(&it.requests)).unwrap_or_default();
        if requests.iter().all(|request| accepted.contains(&request.id)) {
            return;
        }
        let (watch, snapshots) = (&self.stream.watch, self.snapshots.get_or_insert_default());
        let snapshots = Arc::make_mut(snapshots);
        for request in requests.iter().filter(|request| !accepted.contains(&request.id)) {
            snapshots.add(request.collection.as_deref().or(watch.collection.as_deref()));
        }
        snapshots.requests = requests.iter().map(|request| request.id.clone()).collect();
    }

    /// Forgets what was being read, and fails if the source cannot work.
    async fn reset(&mut self) -> Result<(), Fault> {
        (self.pending, self.position, self.reader) = (Vec::new(), None, None);
        self.schedule.end_chunk();
        let Stream { link, watch, .. } = &self.stream;
        if let Some(monitor) = &mut self.monitor {
            monitor.verify().await?;
            self.exists = !monitor.is_missing();
        } else if watch.invalidations.is_none() && watch.collections(link).await?.is_empty() {
            link.require_database(&watch.database).await?;
        }
        self.content.validate(&watch.options).await
    }

    async fn warn_if_due(&mut self) {
        let Some(due) = self.warning_due.as_mut().filter(|due| Instant::now() >= **due) else {
            return;
        };
        *due = Instant::now() + DATABASE_WARNING_INTERVAL;
        let Stream { link, watch, .. } = &self.stream;
        let warning = link.database_warning(&watch.database, |name| !watch.includes(name)).await;
        warning.inspect(|why| warn!("{why}"));
    }

    fn active_snapshots(&self) -> Option<&Snapshots> {
        self.snapshots.as_deref().filter(|snapshots| snapshots.is_active())
    }

    /// The next step of the present chunk, if there is one.
    async fn read_chunk(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let Some(time) = self.schedule.chunk_time() else { return Ok(Vec::new()) };
        let state = self.active_snapshots().filter(|state| time >= state.earliest).cloned();
        let watch = &self.stream.watch;
        let (Some(state), Some(reader)) = (state, &mut self.reader) else {
            self.schedule.end_chunk();
            return Ok(Vec::new());
        };
        let least = if watch.options.filter.is_some() { FILTERED_PAGE_BYTES } else { 0 };
        let Some(step) = reader.step(watch, state, time, max_bytes.max(least)).await? else {
            self.schedule.postpone();
            return Ok(Vec::new());
        };
        let documents = step.iter().filter(|(event, _)| operation(event) == "read").count();
        self.schedule.record_step(documents, watch.options.snapshot_rate);
        self.entries_of(step).await
    }

    async fn entries_of(&mut self, step: Step) -> Result<Vec<Entry>, Fault> {
        let mut entries = Vec::with_capacity(2 * step.len());
        for (mut event, state) in step {
            if operation(&event) != "read" {
                match event.get_document("ns").and_then(|namespace| namespace.get_str("coll")) {
                    Ok(name) => self.known.insert(name),
                    Err(_) => {
                        let (Stream { link, watch, .. }, at) =
                            (&self.stream, self.position.as_ref());
                        KnownCollections::all(link, watch, at).await?.list_in(&mut event);
                    }
                }
            }
            entries.push(Entry::Document(event));
            if let (Some(state), Some(mut position)) = (state, self.position.clone()) {
                self.snapshots = Some(Arc::new(state));
                self.complete(&mut position);
                entries.push(Entry::Position(position));
            }
        }
        Ok(entries)
    }

    /// Reads the change stream. If a chunk is due, the changes that must follow it are left pending.
    async fn read_stream(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let Some(earliest) = self.active_snapshots().map(|snapshots| snapshots.earliest) else {
            return self.stream.read(max_bytes).await;
        };
        let wait = self.schedule.stream_wait().min(IDLE_WAIT);
        let mut entries = self.stream.read_within(max_bytes, wait).await?;
        let is_empty = !has_document(&entries);
        // A replica set gives an oplog entry's changes without a pause, and a router does not.
        let is_replica_set = !self.stream.is_sharded();
        let gap = find_gap(self.position.as_ref(), &entries, is_empty && is_replica_set);
        let gap = gap.filter(|gap| gap.time >= earliest);
        self.schedule.is_blocked = is_empty && gap.is_none();
        if let Some(gap) = gap
            && self
                .schedule
                .is_due(self.stream.is_behind(), is_replica_set && gap.index < entries.len())
        {
            self.pending = entries.split_off(gap.index);
            self.schedule.begin_chunk(gap.time);
        }
        Ok(entries)
    }

    async fn read_changes(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut entries = std::mem::take(&mut self.pending);
        if entries.is_empty() {
            entries = self.read_stream(max_bytes).await?;
        }
        for entry in &mut entries {
            match entry {
                Entry::Document(event) => self.note_change(event).await?,
                Entry::Position(position) => self.complete(position),
                _ => {}
            }
        }
        if let Some(last) = entries.last() {
            self.position =
                if let Entry::Position(last) = last { Some(last.clone()) } else { None };
        }
        Ok(entries)
    }

    /// Adds the version to an event, and follows what becomes of the collections.
    async fn note_change(&mut self, event: &mut RawDocumentBuf) -> Result<(), Fault> {
        let Stream { link, watch, .. } = &self.stream;
        if watch.invalidations.is_some() {
            return Ok(());
        }
        version::of_change(event).into_iter().for_each(|it| event.append(cstr!("version"), it));
        let [name, new_name] = ["ns", "to"].map(|field| watch.collection_in(event, field));
        // Only a write has a document's key; the other events end a collection.
        self.exists = event.get_document("documentKey").is_ok();
        name.into_iter().chain(new_name).for_each(|name| self.known.insert(name));
        if let (Some(name), Some(snapshots), false) = (name, &mut self.snapshots, self.exists) {
            Arc::make_mut(snapshots).cancel(name);
        }
        let mut unsent = new_name;
        // Before MongoDB 8.0, `movePrimary` reports the drop of each collection that it has moved.
        if let Some(name) = name.filter(|_| self.stream.is_sharded() && operation(event) == "drop")
            && link.namespace_kind(&watch.database, name).await? == NamespaceKind::Collection
        {
            unsent = Some(name);
        }
        if unsent.is_some() && watch.options.on_history_lost == OnHistoryLost::Snapshot {
            Arc::make_mut(self.snapshots.get_or_insert_default()).add(unsent);
        }
        if operation(event) == "dropDatabase" {
            self.known.list_in(event);
            self.known.clear();
        }
        Ok(())
    }

    fn complete(&self, position: &mut Position) {
        position.history.collections.clone_from(&self.known.0);
        position.history.snapshots.clone_from(&self.snapshots);
    }

    fn resync(&self, time: ClusterTime, has_snapshot: bool) -> RawDocumentBuf {
        let watch = &self.stream.watch;
        let mut resync = rawdoc! {
            "operationType": "resync",
            "ns": watch.event_namespace(watch.collection.as_deref()),
            "clusterTime": Timestamp::from(time),
            "version": version::after(time.previous(), Rank::Resync),
        };
        if has_snapshot {
            resync.append(cstr!("snapshot"), true);
        } else {
            warn!(
                "earlier changes to {watch} cannot be sent, so consumers are told to resync (to \
                 read the data again)"
            );
        }
        resync
    }
}

impl Source for ChangeSource {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.stream.link.deployment().await?;
        self.reset().await?;
        let mut now = self.stream.now().await?;
        let Stream { link, watch, .. } = &self.stream;
        now.history.collections = KnownCollections::to_keep(link, watch, None).await?.0;
        Ok(now)
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        let mut survey = Survey::new(self.now().await?);
        if let Some(gap) = gap {
            // The resync lists the collections that exist by itself.
            survey.now.history.collections.clone_from(&gap.position.history.collections);
            survey.now.history.snapshots.clone_from(&gap.position.history.snapshots);
        } else if self.stream.watch.invalidations.is_none() {
            // Even where nothing is stored, a consumer may have a copy from before a `dropDatabase`.
            survey.stored = Stored::Recent;
        }
        Ok(survey)
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.reset().await?;
        self.stream.open(from).await?;
        let Stream { link, watch, .. } = &self.stream;
        self.known = KnownCollections::to_keep(link, watch, Some(from)).await?;
        self.snapshots.clone_from(&from.history.snapshots);
        self.reader = Some(SnapshotReader::new(link, self.stream.is_sharded()));
        self.position = Some(from.clone());
        Ok(())
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.reset().await?;
        self.stream.forget_last_event();
        let (Stream { link, watch, .. }, mut boundary) = (&self.stream, replay.boundary.clone());
        let snapshots = &mut boundary.history.snapshots;
        // What an unfinished snapshot has sent is out of date too.
        let has_snapshot = watch.invalidations.is_none()
            && (replay.since.is_none()
                || watch.options.on_history_lost == OnHistoryLost::Snapshot
                || snapshots.as_deref().is_some_and(Snapshots::is_active));
        if has_snapshot {
            Arc::make_mut(snapshots.get_or_insert_default()).add(watch.collection.as_deref());
        }
        // The clock of a restored deployment can be behind that of the lost position.
        if let Some(snapshots) = snapshots {
            Arc::make_mut(snapshots).earliest = boundary.time.previous();
        }
        let mut resync = self.resync(boundary.time, has_snapshot);
        KnownCollections::all(link, watch, Some(&boundary)).await?.list_in(&mut resync);
        self.pending = vec![Entry::Document(resync), Entry::Position(boundary), Entry::End];
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        if self.pending.last() == Some(&Entry::End) {
            return Ok(std::mem::take(&mut self.pending));
        }
        if let Some(monitor) = &mut self.monitor {
            monitor.poll(self.exists).await?;
        }
        self.warn_if_due().await;
        let mut entries = self.read_chunk(max_bytes).await?;
        if entries.is_empty() {
            entries = self.read_changes(max_bytes).await?;
            // A feed that has waited for memory keeps that memory for one read only, so the page
            // must come with this read.
            if !has_document(&entries) {
                entries.extend(self.read_chunk(max_bytes).await?);
            }
        }
        self.content.prepare(&self.stream.watch.options, &mut entries).await?;
        Ok(entries)
    }
}

fn has_document(entries: &[Entry]) -> bool {
    entries.iter().any(|entry| matches!(entry, Entry::Document(_)))
}
