//! Queries on the commits, each by a named index and as of one moment.

use bson::{Document, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::{ClusterTime, Fault};
use dispatcher_mongo_link::{Cursor, LinkError};

use crate::catalog::Catalog;

/// The server has no snapshot of that moment, or none at all, or the index is newer than it.
const NO_SNAPSHOT: [i32; 7] = [2, 72, 239, 246, 250, 272, 286];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Index {
    Token,
    Date,
    Stream,
    Id,
    /// No index: storage order, from the newest commit back.
    Newest,
    /// No index: storage order.
    Oldest,
}

#[derive(Debug)]
pub(crate) struct Collection {
    pub(crate) catalog: Catalog,
    /// Never opened. Its siblings are, so that a slow server's time limit outlives each of them.
    cursors: Cursor,
    pub(crate) view: View,
    /// Whether the last error only meant that the snapshot is gone.
    snapshot_lost: bool,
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

/// A query in progress.
#[derive(Debug)]
pub(crate) struct Query {
    cursor: Cursor,
    index: Index,
}

impl Collection {
    pub(crate) fn new(catalog: Catalog) -> Self {
        Self {
            cursors: Cursor::new(&catalog.link, &catalog.database, format!("scan {catalog}")),
            catalog,
            view: View::Latest,
            snapshot_lost: false,
        }
    }

    /// The same collection at another moment.
    pub(crate) fn at(&self, view: View) -> Self {
        let (catalog, cursors) = (self.catalog.clone(), self.cursors.sibling());
        Self { catalog, cursors, view, snapshot_lost: false }
    }

    /// Whether the last error was the loss of the snapshot, so that the work can be redone in
    /// another view.
    pub(crate) fn take_snapshot_loss(&mut self) -> bool {
        std::mem::take(&mut self.snapshot_lost)
    }

    pub(crate) fn query(&self) -> Query {
        Query { cursor: self.cursors.sibling(), index: Index::Id }
    }

    /// Starts `query` anew. `options` are those of the `find` command.
    pub(crate) async fn open(
        &mut self,
        query: &mut Query,
        index: Index,
        options: Document,
    ) -> Result<Vec<RawDocumentBuf>, Fault> {
        let concern = match self.view {
            View::Latest => doc! { "level": "local" },
            View::Snapshot(time) => {
                doc! { "level": "snapshot", "atClusterTime": Timestamp::from(time) }
            }
            View::After(time) => {
                doc! { "level": "majority", "afterClusterTime": Timestamp::from(time) }
            }
        };
        let mut find = doc! { "find": &self.catalog.name, "hint": index.keys(), "readConcern": concern, "batchSize": 1 };
        find.extend(options);
        query.index = index;
        query
            .cursor
            .open(find)
            .await
            .map(|batch| batch.documents)
            .map_err(|error| self.fault(index, error))
    }

    pub(crate) async fn more(
        &mut self,
        query: &mut Query,
        max_bytes: usize,
    ) -> Result<Vec<RawDocumentBuf>, Fault> {
        let batch = query.cursor.more(max_bytes, None).await;
        batch.map(|batch| batch.documents).map_err(|error| self.fault(query.index, error))
    }

    pub(crate) async fn first(
        &mut self,
        query: &mut Query,
        index: Index,
        mut options: Document,
    ) -> Result<Option<RawDocumentBuf>, Fault> {
        options.extend(doc! { "limit": 1, "singleBatch": true });
        Ok(self.open(query, index, options).await?.pop())
    }

    pub(crate) async fn count(&self, filter: Document) -> Result<u64, Fault> {
        let Catalog { link, database, name } = &self.catalog;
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

    fn fault(&mut self, index: Index, error: LinkError) -> Fault {
        self.snapshot_lost = matches!(self.view, View::Snapshot(_))
            && error.code().is_some_and(|code| NO_SNAPSHOT.contains(&code));
        if self.snapshot_lost { error.into() } else { self.catalog.fault(index, error) }
    }
}

impl Query {
    pub(crate) fn is_open(&self) -> bool {
        self.cursor.is_open()
    }

    pub(crate) fn close(&mut self) {
        self.cursor.close();
    }
}

impl Index {
    pub(crate) fn keys(self) -> Document {
        match self {
            Self::Token => doc! { "token": 1 },
            Self::Date => doc! { "createDateTime": 1 },
            Self::Stream => doc! { "streamId": 1, "commitSequence": 1 },
            Self::Id => doc! { "_id": 1 },
            Self::Newest => doc! { "$natural": -1 },
            Self::Oldest => doc! { "$natural": 1 },
        }
    }

    pub(crate) fn options(self) -> &'static str {
        match self {
            Self::Token => ", { sparse: true }",
            Self::Stream => ", { unique: true }",
            _ => "",
        }
    }
}
