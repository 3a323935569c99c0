//! A live source of inserted documents, whose positions remember what a replay needs.

use dispatcher_core::{
    ClusterTime, CollectionId, DocumentId, Entry, Fault, History, Position, Replay, Source,
};
use dispatcher_mongo_link::CollectionMonitor;

use crate::advice::Advice;
use crate::catalog::Catalog;
use crate::collection::Collection;
use crate::survey;

/// `L` keeps [`History::collection`] up to date in its positions, and this keeps the rest.
#[derive(Debug)]
pub(crate) struct Live<L> {
    pub(crate) source: L,
    pub(crate) catalog: Catalog,
    /// As of the last position that was given.
    history: History,
    /// The last document that was given, until a position follows it.
    last_document: Option<DocumentId>,
    monitor: CollectionMonitor,
    advice: Advice,
}

impl<L: Source> Live<L> {
    pub(crate) fn new(source: L, catalog: Catalog, advice: Advice) -> Self {
        let monitor = CollectionMonitor::new(&catalog.link, &catalog.database, &catalog.name);
        Self { source, catalog, history: History::default(), last_document: None, monitor, advice }
    }

    pub(crate) fn silence(&mut self) {
        self.monitor.silence();
        self.advice.silence();
    }

    pub(crate) async fn now(&mut self) -> Result<Position, Fault> {
        // A server that is unfit as a whole is named as that, and not by the first query that fails.
        self.catalog.link.deployment().await?;
        self.monitor.verify().await?;
        let history = survey::history(&Collection::new(self.catalog.clone())).await?;
        let mut now = self.source.now().await?;
        (now.history.collection, now.history.commits) = (history.collection, history.commits);
        Ok(now)
    }

    pub(crate) async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.last_document = None;
        self.refuse_replaced(&from.history)?;
        self.monitor.verify().await?;
        let mut from = from.clone();
        // If it has been replaced since, the live history will say so.
        if from.history.collection == CollectionId::Unknown
            && let known @ CollectionId::Known { .. } = self.catalog.id().await?
        {
            from.history.collection = known;
        }
        self.source.open(&from).await?;
        self.history = from.history;
        self.advise().await;
        Ok(())
    }

    pub(crate) async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        self.refuse_replaced(&self.history)?;
        self.monitor.poll(matches!(self.history.collection, CollectionId::Known { .. })).await?;
        self.advise().await;
        let mut entries = self.source.read(max_bytes).await?;
        // An earlier document serves a position as well, so noting one for each read is enough.
        let last = entries.iter().rposition(|entry| matches!(entry, Entry::Document(_)));
        let mut count = 0;
        for (index, entry) in entries.iter_mut().enumerate() {
            count += 1;
            match entry {
                Entry::Document(document) if Some(index) == last => {
                    self.last_document = DocumentId::of(document);
                    self.advice.note_document(&self.catalog, document);
                }
                Entry::Position(position) => self.note_position(position),
                _ => {}
            }
            // That position is saved, so that the halt outlasts the event's entry in the oplog.
            if self.history.collection == CollectionId::Replaced {
                break;
            }
        }
        entries.truncate(count);
        Ok(entries)
    }

    /// Checks that the replay belongs to this deployment and collection, and gives the time of its
    /// snapshot.
    pub(crate) async fn verify_boundary(&mut self, replay: &Replay) -> Result<ClusterTime, Fault> {
        let boundary = &replay.boundary;
        let deployment = self.catalog.link.deployment().await?;
        if let Err(loss) = deployment.recognize(boundary) {
            // The next replay has a boundary of its own, which knows nothing of this collection.
            self.catalog.refuse_renamed(boundary.history.collection).await?;
            return Err(loss);
        }
        self.catalog.require_id(boundary.history.collection).await?;
        // A boundary can be a step ahead of the clock, where no read is allowed yet.
        Ok(boundary.time.min(deployment.time))
    }

    pub(crate) fn refuse_replaced(&self, history: &History) -> Result<(), Fault> {
        if history.collection != CollectionId::Replaced {
            return Ok(());
        }
        let noun = self.catalog.noun;
        Err(self.catalog.replaced(&format!(
            "a rename or $out replaced it with one whose {noun}s the feed has not seen"
        )))
    }

    async fn advise(&mut self) {
        self.advice.log_if_due(&self.catalog, self.monitor.is_missing()).await;
    }

    fn note_position(&mut self, position: &mut Position) {
        let history = &mut self.history;
        history.collection = position.history.collection;
        if position.history.deletes_on_insert && !history.deletes_on_insert {
            history.deletes_on_insert = true;
            self.advice.note_deleting_writer(&self.catalog);
        }
        if history.collection == CollectionId::Missing {
            (history.commits, history.skipped_through) = (Some([].into()), None);
        } else if let Some(id) = self.last_document.take() {
            history.note_commit(id, position.time);
        }
        position.history.commits.clone_from(&history.commits);
        position.history.skipped_through.clone_from(&history.skipped_through);
        position.history.deletes_on_insert = history.deletes_on_insert;
    }
}
