//! A source of changes. They cannot be read again, so a `resync` stands in for a replay.

use std::collections::BTreeSet;
use std::sync::Arc;

use bson::{RawArrayBuf, RawDocumentBuf, Timestamp, cstr, doc, rawdoc};
use dispatcher_core::{Entry, Fault, Gap, Position, Replay, Source, Stored, Survey};
use tracing::warn;

use crate::stream::Stream;

/// The most names of collections that a position keeps, since every save repeats them.
const MAX_NAMES: usize = 1000;

#[derive(Debug)]
pub(crate) struct ChangeSource {
    pub(crate) stream: Stream,
    /// The `resync` event that the next read returns.
    resync: Option<RawDocumentBuf>,
    /// For a whole database, its collections. A dropped collection stays, since a queue that is bound to
    /// its key must still be told of a `dropDatabase`, or of a resync that hides the drop.
    names: Option<Arc<BTreeSet<String>>>,
    has_checked_existence: bool,
}

impl ChangeSource {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, resync: None, names: None, has_checked_existence: false }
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
        self.stream.open(from).await?;
        self.names = self.names_to_keep(Some(from)).await?;
        let Stream { link, watch, .. } = &self.stream;
        if let Some(collection) = &watch.collection
            && !std::mem::replace(&mut self.has_checked_existence, true)
        {
            link.missing_collection(&watch.database, collection)
                .await
                .inspect(|why| warn!("{why}"));
        }
        Ok(())
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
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
        warn!("earlier changes to {watch} cannot be sent, so consumers are told to resync");
        self.resync = Some(resync);
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        if let Some(resync) = self.resync.take() {
            return Ok(vec![Entry::Document(resync), Entry::End]);
        }
        let mut entries = self.stream.read(max_bytes).await?;
        for entry in &mut entries {
            match entry {
                Entry::Document(event) => self.track_collections(event),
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
