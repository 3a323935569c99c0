//! Queries on a replica set's oplog.

use bson::{Document, RawDocument, RawDocumentBuf, Timestamp, doc};

use crate::{Cursor, LinkError, MongoLink};

pub(crate) const ACTION: &str = "read the oplog";

/// An oplog entry itself, and then each operation that it batches in an `applyOps`.
pub fn oplog_operations(entry: &RawDocument) -> impl Iterator<Item = &RawDocument> {
    let batched = entry.get_document("o").and_then(|command| command.get_array("applyOps"));
    [entry]
        .into_iter()
        .chain(batched.into_iter().flatten().filter_map(|one| one.ok()?.as_document()))
}

impl Cursor {
    /// A cursor on the database `local`, for queries on the oplog.
    pub fn oplog(link: &MongoLink) -> Self {
        Self::new(link, "local", ACTION.to_owned())
    }

    /// Runs a `find` with these options, and gives its first entry.
    pub async fn find_in_oplog(
        &mut self,
        options: Document,
    ) -> Result<Option<RawDocumentBuf>, LinkError> {
        let mut find = doc! { "find": "oplog.rs", "readConcern": { "level": "local" } };
        find.extend(options);
        Ok(self.open(find).await?.documents().next().map(ToOwned::to_owned))
    }

    /// Like [`find_in_oplog`](Self::find_in_oplog), but leaves no cursor open.
    pub async fn find_one_in_oplog(
        &mut self,
        mut options: Document,
    ) -> Result<Option<RawDocumentBuf>, LinkError> {
        options.extend(doc! { "limit": 1, "singleBatch": true });
        self.find_in_oplog(options).await
    }

    /// The time of the newest entry, which a tail may not see yet.
    pub async fn newest_oplog_time(&mut self) -> Result<Timestamp, LinkError> {
        let newest = doc! { "sort": { "$natural": -1 }, "projection": { "ts": 1 } };
        let newest = self.find_one_in_oplog(newest).await?.unwrap_or_default();
        newest.get_timestamp("ts").map_err(|why| LinkError::unreadable(ACTION, &why))
    }
}
