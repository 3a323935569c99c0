//! A source of changes. They cannot be read again, so a `resync` stands in for a replay.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::{RawArrayBuf, RawDocumentBuf, Timestamp, cstr, doc, rawdoc};
use dispatcher_core::{Entry, Fault, Gap, Position, Replay, Source, Stored, Survey};
use dispatcher_mongo_link::CollectionMonitor;
use tracing::warn;

use crate::stream::Stream;

/// The most names of collections that a position keeps, since every save repeats them.
const MAX_NAMES: usize = 1000;
const DATABASE_WARNING_INTERVAL: Duration = Duration::from_secs(900);

#[derive(Debug)]
pub(crate) struct ChangeSource {
    pub(crate) stream: Stream,
    /// The `resync` event that the next read returns.
    resync: Option<RawDocumentBuf>,
    /// For a whole database, its collections. A dropped collection stays, since a queue that is bound to
    /// its key must still be told of a `dropDatabase`, or of a resync that hides the drop.
    names: Option<Arc<BTreeSet<String>>>,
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
        let warning_due = (monitor.is_none() && watch.invalidations.is_none()).then(Instant::now);
        Self { stream, resync: None, names: None, monitor, exists: false, warning_due }
    }

    pub(crate) fn silence(&mut self) {
        self.monitor.iter_mut().for_each(CollectionMonitor::silence);
        self.warning_due = None;
    }

    async fn verify(&mut self) -> Result<(), Fault> {
        let Stream { link, watch, .. } = &self.stream;
        if let Some(monitor) = &mut self.monitor {
            monitor.verify().await?;
            self.exists = !monitor.is_missing();
        } else if watch.invalidations.is_none() && watch.collections(link).await?.is_empty() {
            link.require_database(&watch.database).await?;
        }
        Ok(())
    }

    async fn warn_if_due(&mut self) {
        let Some(due) = self.warning_due.as_mut().filter(|due| Instant::now() >= **due) else {
            return;
        };
        *due = Instant::now() + DATABASE_WARNING_INTERVAL;
        let Stream { link, watch, .. } = &self.stream;
        let is_excluded = |name: &str| watch.excluded.iter().any(|excluded| excluded == name);
        link.database_warning(&watch.database, is_excluded).await.inspect(|why| warn!("{why}"));
    }

    /// For a whole database: the collections that exist, and those that `position` knows.
    async fn affected_collections(
        &self,
        position: Option<&Position>,
    ) -> Result<Option<BTreeSet<String>>, Fault> {
        let Stream { link, watch, .. } = &self.stream;
        if watch.collection.is_some() || watch.invalidations.is_some() {
            return Ok(None);
        }
        let known = position.and_then(|position| position.history.collections.as_deref());
        let existing = watch.collections(link).await?;
        Ok(Some(known.into_iter().flatten().cloned().chain(existing).collect()))
    }

    async fn names_to_keep(
        &self,
        position: Option<&Position>,
    ) -> Result<Option<Arc<BTreeSet<String>>>, Fault> {
        let names = match self.affected_collections(position).await? {
            Some(names) if names.len() >= MAX_NAMES => self.affected_collections(None).await?,
            names => names,
        };
        Ok(names.map(|names| Arc::new(names.into_iter().take(MAX_NAMES).collect())))
    }

    async fn has_documents(&self) -> Result<bool, Fault> {
        let Stream { link, watch, .. } = &self.stream;
        for name in watch.collections(link).await? {
            let find = doc! { "find": &name, "projection": { "_id": 1 } };
            let action = format!("read {}.{name}", watch.database);
            let found = link.find_one(&action, &watch.database, find).await;
            if found.map_err(|error| watch.needing_privileges(error))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Records the collections that an event names, and lists them all in a `dropDatabase`.
    fn track_collections(&mut self, event: &mut RawDocumentBuf) {
        let Some(names) = &mut self.names else { return };
        let operation = event.get_str("operationType").unwrap_or_default();
        if operation == "dropDatabase" {
            let dropped: Arc<BTreeSet<String>> = std::mem::take(names);
            return list_collections(event, &dropped);
        }
        let field = if operation == "rename" { "to" } else { "ns" };
        let Ok(namespace) = event.get_document(field) else { return };
        if let Ok(name) = namespace.get_str("coll")
            && names.len() < MAX_NAMES
            && !names.contains(name)
            && namespace.get_str("db").is_ok_and(|name| name == self.stream.watch.database)
        {
            Arc::make_mut(names).insert(name.to_owned());
        }
    }
}

impl Source for ChangeSource {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.resync = None;
        self.stream.link.deployment().await?;
        self.verify().await?;
        let mut now = self.stream.now().await?;
        now.history.collections = self.names_to_keep(None).await?;
        Ok(now)
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        let mut survey = Survey::new(self.now().await?);
        if let Some(gap) = gap {
            // The resync lists the collections that exist by itself.
            survey.now.history.collections.clone_from(&gap.position.history.collections);
        } else if self.stream.watch.invalidations.is_none() && self.has_documents().await? {
            survey.stored = Stored::Recent;
        }
        Ok(survey)
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.resync = None;
        self.verify().await?;
        self.stream.open(from).await?;
        self.names = self.names_to_keep(Some(from)).await?;
        Ok(())
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.verify().await?;
        let watch = &self.stream.watch;
        let mut namespace = rawdoc! { "db": watch.database.as_str() };
        watch.collection.iter().for_each(|name| namespace.append(cstr!("coll"), name.as_str()));
        let mut resync = rawdoc! {
            "operationType": "resync",
            "ns": namespace,
            "clusterTime": Timestamp::from(replay.boundary.time),
        };
        if let Some(names) = self.affected_collections(Some(&replay.boundary)).await? {
            list_collections(&mut resync, &names);
        }
        warn!(
            "earlier changes to {watch} cannot be sent, so consumers are told to resync (to read \
             the data again)"
        );
        self.resync = Some(resync);
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        if let Some(resync) = self.resync.take() {
            return Ok(vec![Entry::Document(resync), Entry::End]);
        }
        if let Some(monitor) = &mut self.monitor {
            monitor.poll(self.exists).await?;
        }
        self.warn_if_due().await;
        let mut entries = self.stream.read(max_bytes).await?;
        for entry in &mut entries {
            match entry {
                Entry::Document(event) => {
                    // Only a write has a document's key; the other events end a collection.
                    self.exists = event.get_document("documentKey").is_ok();
                    self.track_collections(event);
                }
                Entry::Position(position) => position.history.collections.clone_from(&self.names),
                _ => {}
            }
        }
        Ok(entries)
    }
}

fn list_collections(event: &mut RawDocumentBuf, names: &BTreeSet<String>) {
    event.append(cstr!("collections"), RawArrayBuf::from_iter(names.iter().map(String::as_str)));
}
