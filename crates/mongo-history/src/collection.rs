//! Queries on the commits, each by a named index and as of one moment.

use bson::{Document, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::{ClusterTime, Fault};
use dispatcher_mongo_link::{Cursor, LinkError, MongoLink};

const BAD_VALUE: i32 = 2;
/// The server has no snapshot of that moment, or none at all, or the index is newer than it.
const NO_SNAPSHOT: [i32; 7] = [BAD_VALUE, 72, 239, 246, 250, 272, 286];

/// Checks that the collection has tapeworm's indexes that a replay needs. They are never built for
/// you, since that can take hours on a large collection.
///
/// # Errors
///
/// A fatal fault that gives the command for a missing index, or the failure to ask.
pub async fn check_indexes(
    link: &MongoLink,
    database: &str,
    collection: &str,
) -> Result<(), Fault> {
    Collection::new(link.clone(), database, collection).check_indexes().await
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Index {
    Token,
    Date,
    Stream,
    Id,
}

#[derive(Debug)]
pub(crate) struct Collection {
    pub(crate) link: MongoLink,
    database: String,
    name: String,
    /// Never opened. Its siblings are, so that a slow server's time limit outlives each of them.
    cursors: Cursor,
    view: View,
    /// Whether the last error only meant that the snapshot is gone.
    snapshot_lost: bool,
}

#[derive(Clone, Copy, Debug)]
enum View {
    Latest,
    /// Exactly what a live source that starts at this time will not give.
    Snapshot(Timestamp),
    /// At least that, less what has been deleted since.
    After(Timestamp),
}

/// A query in progress.
#[derive(Debug)]
pub(crate) struct Query {
    cursor: Cursor,
    index: Index,
}

impl Collection {
    pub(crate) fn new(link: MongoLink, database: &str, name: &str) -> Self {
        Self {
            cursors: Cursor::new(&link, database, format!("scan {database}.{name}")),
            link,
            database: database.to_owned(),
            name: name.to_owned(),
            view: View::Latest,
            snapshot_lost: false,
        }
    }

    pub(crate) fn read_as_of(&mut self, time: ClusterTime) {
        self.view = View::Snapshot(time.into());
    }

    /// Whether the last error was the loss of the snapshot, so that the work can simply be redone.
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
            View::Snapshot(time) => doc! { "level": "snapshot", "atClusterTime": time },
            View::After(time) => doc! { "level": "majority", "afterClusterTime": time },
        };
        let mut find = doc! { "find": &self.name, "hint": index.keys(), "readConcern": concern, "batchSize": 1 };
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

    pub(crate) async fn check_indexes(&mut self) -> Result<(), Fault> {
        let (view, mut query) = (std::mem::replace(&mut self.view, View::Latest), self.query());
        for index in [Index::Token, Index::Date, Index::Stream] {
            self.first(&mut query, index, doc! { "projection": { "_id": 1 } }).await?;
        }
        self.view = view;
        Ok(())
    }

    pub(crate) async fn count(&self, filter: Document) -> Result<u64, Fault> {
        let count = async |client: mongodb::Client| {
            let commits = client.database(&self.database).collection::<Document>(&self.name);
            if filter.is_empty() {
                commits.estimated_document_count().await
            } else {
                commits.count_documents(filter).await
            }
        };
        Ok(self.link.call("count the commits", std::time::Duration::from_secs(10), count).await?)
    }

    fn fault(&mut self, index: Index, error: LinkError) -> Fault {
        let Self { database, name, .. } = self;
        match (self.view, error.code()) {
            (View::Snapshot(time), Some(code)) if NO_SNAPSHOT.contains(&code) => {
                (self.view, self.snapshot_lost) = (View::After(time), true);
                error.into()
            }
            (_, Some(BAD_VALUE)) if error.cause().contains("hint") => {
                let (keys, options) = (index.keys(), index.options());
                Fault::fatal(format!("cannot scan {database}.{name}: it has no index {keys}")).with_fix(format!(
                    "run db.getSiblingDB({database:?}).getCollection({name:?}).createIndex({keys}{options}) in mongosh"
                ))
            }
            _ => error.needing(&format!("the action find on {database}.{name}")).into(),
        }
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
        }
    }

    fn options(self) -> &'static str {
        match self {
            Self::Token => ", { sparse: true }",
            Self::Stream => ", { unique: true }",
            Self::Date | Self::Id => "",
        }
    }
}
