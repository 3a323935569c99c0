//! Queries on a collection, each by a named index and as of one moment.

use std::collections::HashMap;

use bson::{Document, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::{ClusterTime, Fault};
use dispatcher_mongo_link::{Cursor, LinkError};

use crate::catalog::Catalog;
use crate::hints::{self, Hint, NO_SNAPSHOT};
use crate::index::Index;

#[derive(Debug)]
pub(crate) struct Collection {
    pub(crate) catalog: Catalog,
    /// The template for every cursor, so that they all share one adaptive time limit.
    template: Cursor,
    pub(crate) view: View,
    /// For each of tapeworm's indexes that has been verified, the one that serves as it.
    hints: HashMap<Index, Hint>,
    /// The snapshot in which each hint was last found fit.
    fit_at: HashMap<Index, ClusterTime>,
    /// Whether the last error only meant that the snapshot is gone.
    snapshot_lost: bool,
    /// Whether the view is a new snapshot that has given nothing yet.
    is_view_untried: bool,
}

/// The moment that queries read the collection at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum View {
    Latest,
    /// Exactly what a live source that starts at this time will not give.
    Snapshot(ClusterTime),
    /// At least that, less what has been deleted since.
    After(ClusterTime),
}

impl Collection {
    pub(crate) fn new(catalog: Catalog) -> Self {
        Self {
            template: Cursor::new(&catalog.link, &catalog.database, format!("scan {catalog}")),
            catalog,
            view: View::Latest,
            hints: HashMap::new(),
            fit_at: HashMap::new(),
            snapshot_lost: false,
            is_view_untried: false,
        }
    }

    /// The same collection at another moment.
    pub(crate) fn at(&self, view: View) -> Self {
        Self { template: self.template.sibling(), view, ..Self::new(self.catalog.clone()) }
    }

    /// Whether the last error was the loss of the snapshot, so that the work can be redone in
    /// another view.
    pub(crate) fn take_snapshot_loss(&mut self) -> bool {
        std::mem::take(&mut self.snapshot_lost)
    }

    /// Reads the snapshot at `time`.
    pub(crate) fn begin_at(&mut self, time: ClusterTime) {
        (self.view, self.is_view_untried) = (View::Snapshot(time), false);
    }

    /// Where a snapshot does not last for one step of a scan, it reads the latest data instead.
    pub(crate) async fn renew_view(&mut self) -> Result<(), Fault> {
        let now = self.catalog.cluster_time().await?;
        let has_failed = std::mem::replace(&mut self.is_view_untried, true);
        self.view = if has_failed { View::After(now) } else { View::Snapshot(now) };
        Ok(())
    }

    /// Notes that the view has lasted for a step of a scan.
    pub(crate) fn note_progress(&mut self) {
        self.is_view_untried = false;
    }

    pub(crate) fn cursor(&self) -> Cursor {
        self.template.sibling()
    }

    /// Verifies the collection and these of tapeworm's indexes, as `check` does.
    pub(crate) async fn verify(&mut self, indexes: &[Index]) -> Result<(), Fault> {
        let Catalog { link, database, name, .. } = &self.catalog;
        link.require_collection(database, name).await?;
        let hints = hints::choose(&self.catalog, indexes).await??;
        self.fit_at.retain(|index, _| !indexes.contains(index));
        self.hints.extend(indexes.iter().copied().zip(hints));
        Ok(())
    }

    /// Opens `cursor` on a new query. `options` are those of the `find` command, and a `hint` among
    /// them replaces `index`.
    pub(crate) async fn open(
        &mut self,
        cursor: &mut Cursor,
        index: Index,
        options: Document,
    ) -> Result<Vec<RawDocumentBuf>, Fault> {
        let hint = self.hint(index).await?;
        let concern = self.read_concern();
        let mut find = doc! { "find": &self.catalog.name, "readConcern": concern, "batchSize": 1 };
        find.extend(hint.clone());
        find.extend(options);
        match cursor.open(find).await {
            Ok(batch) => Ok(batch.to_vec()),
            Err(error) => Err(self.open_fault(index, &hint, error).await),
        }
    }

    pub(crate) async fn more(
        &mut self,
        cursor: &mut Cursor,
        max_bytes: usize,
    ) -> Result<Vec<RawDocumentBuf>, Fault> {
        let batch = cursor.more(max_bytes, None).await;
        batch.map(|batch| batch.to_vec()).map_err(|error| self.fault(error))
    }

    pub(crate) async fn first(
        &mut self,
        index: Index,
        mut options: Document,
    ) -> Result<Option<RawDocumentBuf>, Fault> {
        options.extend(doc! { "limit": 1, "singleBatch": true });
        Ok(self.open(&mut self.cursor(), index, options).await?.pop())
    }

    /// The first result of an aggregation.
    pub(crate) async fn aggregate_one(
        &mut self,
        index: Index,
        pipeline: Vec<Document>,
    ) -> Result<Option<RawDocumentBuf>, Fault> {
        let aggregate = doc! {
            "aggregate": &self.catalog.name, "pipeline": pipeline, "hint": index.keys(),
            "readConcern": self.read_concern(), "cursor": {},
        };
        let batch = self.cursor().open(aggregate).await;
        batch.map(|batch| batch.to_vec().into_iter().next()).map_err(|error| self.fault(error))
    }

    pub(crate) async fn count(&self, filter: Document) -> Result<u64, Fault> {
        let Catalog { link, database, name, .. } = &self.catalog;
        let count = async |client: mongodb::Client| {
            let commits = client.database(database).collection::<Document>(name);
            if filter.is_empty() {
                commits.estimated_document_count().await
            } else {
                commits.count_documents(filter).await
            }
        };
        Ok(link.call("count the commits", std::time::Duration::from_secs(10), count).await?)
    }

    fn read_concern(&self) -> Document {
        match self.view {
            View::Latest => doc! { "level": "local" },
            View::Snapshot(time) => {
                doc! { "level": "snapshot", "atClusterTime": Timestamp::from(time) }
            }
            View::After(time) => {
                doc! { "level": "majority", "afterClusterTime": Timestamp::from(time) }
            }
        }
    }

    /// A snapshot whose index is unfit counts as lost, so that the scan takes a later one.
    async fn hint(&mut self, index: Index) -> Result<Hint, Fault> {
        if Index::OF_TAPEWORM.contains(&index) && !self.hints.contains_key(&index) {
            self.verify(&[index]).await?;
        }
        let Some(hint) = self.hints.get(&index).cloned() else {
            return Ok(doc! { "hint": index.keys() });
        };
        if let View::Snapshot(time) = self.view
            && self.fit_at.get(&index) != Some(&time)
        {
            if hints::was_unfit(&self.catalog, index, &hint, time).await? {
                self.hints.remove(&index);
                self.snapshot_lost = true;
                return Err(self.index_changed(index));
            }
            self.fit_at.insert(index, time);
        }
        Ok(hint)
    }

    fn index_changed(&self, index: Index) -> Fault {
        let (catalog, keys) = (&self.catalog, index.keys());
        Fault::transient(format!("cannot scan {catalog}: its index {keys} changed during the scan"))
    }

    /// The fault of a query that failed to open with `hint`. It is worth another attempt if the
    /// indexes have changed, and another one serves now.
    async fn open_fault(&mut self, index: Index, hint: &Hint, error: LinkError) -> Fault {
        let blames_hint = hints::is_bad_hint(&error);
        let fault = self.fault(error);
        if self.snapshot_lost || !blames_hint || self.hints.remove(&index).is_none() {
            return fault;
        }
        match self.verify(&[index]).await {
            Ok(()) if self.hints.get(&index) == Some(hint) => fault,
            Ok(()) => self.index_changed(index),
            Err(cause) => cause,
        }
    }

    fn fault(&mut self, error: LinkError) -> Fault {
        self.snapshot_lost = matches!(self.view, View::Snapshot(_))
            && error.code().is_some_and(|code| NO_SNAPSHOT.contains(&code));
        self.catalog.needing_find(error)
    }
}
