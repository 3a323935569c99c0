//! Reads one collection in the order of `_id`, as it was at a given time.

use bson::{RawArrayBuf, RawBson, RawDocument, RawDocumentBuf, Timestamp, cstr, doc, rawdoc};
use dispatcher_core::{ClusterTime, DocumentId, Fault};
use dispatcher_mongo_link::{Cursor, LinkError, MongoLink, whole_number};

use crate::builder::{Builder, elements};

/// Too old a time, a change to the catalog or to the chunks since then, and a drop during the read.
const TIME_UNAVAILABLE: [i32; 5] = [239, 246, 250, 272, 175];
const MAX_PAGE_DOCUMENTS: usize = 8192;

#[derive(Debug)]
pub(super) struct Pages {
    link: MongoLink,
    database: String,
    collection: String,
    is_sharded: bool,
    cursor: Cursor,
    /// Before MongoDB 8.0, a capped collection can be read only as it is now.
    is_capped: bool,
    /// The last page: how many documents, and their bytes.
    last: (usize, usize),
    /// The last `_id` that was read. A checkpoint does not keep a very long one.
    pub(super) after: Option<DocumentId>,
    /// The shard key's fields, and the time of the chunk for which they were read.
    shard_key: Option<(ClusterTime, Option<Vec<String>>)>,
}

impl Pages {
    pub(super) fn new(
        link: &MongoLink,
        database: &str,
        collection: &str,
        is_sharded: bool,
    ) -> Self {
        let action = format!("read {database}.{collection} for a snapshot");
        Self {
            link: link.clone(),
            database: database.to_owned(),
            collection: collection.to_owned(),
            is_sharded,
            cursor: Cursor::new(link, database, action),
            is_capped: false,
            last: (1, usize::MAX),
            after: None,
            shard_key: None,
        }
    }

    pub(super) async fn highest_id(
        &mut self,
        time: ClusterTime,
    ) -> Result<Option<DocumentId>, LinkError> {
        let query = rawdoc! {
            "sort": { "_id": -1 }, "projection": { "_id": 1 }, "limit": 1, "singleBatch": true,
        };
        Ok(self
            .find(time, query)
            .await?
            .first()
            .and_then(|document| DocumentId::verbatim(document)))
    }

    pub(super) async fn estimate(&self) -> Result<i64, LinkError> {
        let count = doc! { "count": &self.collection };
        let reply = self.link.probe("count the documents", &self.database, count).await?;
        Ok(reply.get("n").and_then(whole_number).unwrap_or(0))
    }

    /// The next documents, of about `max_bytes`. It is empty at the end.
    pub(super) async fn next(
        &mut self,
        time: ClusterTime,
        through: Option<&DocumentId>,
        (max_bytes, max_documents): (usize, usize),
    ) -> Result<Vec<RawDocumentBuf>, LinkError> {
        // A few small documents say little about the next thousand, so pages grow in steps.
        let (count, bytes) = self.last;
        let most = (8 * count).min(max_documents).min(MAX_PAGE_DOCUMENTS);
        let limit = (max_bytes / (bytes / count).max(1)).clamp(1, most) as i64;
        // An expression compares values of any types as the index does, where `$gt` in a query
        // keeps to one type, and the option `min` never reaches MaxKey.
        let bounds = [(cstr!("$gt"), self.after.as_ref()), (cstr!("$lte"), through)];
        let bounds = bounds.into_iter().filter_map(|(operator, id)| {
            let operands =
                RawArrayBuf::from_iter([RawBson::from("$_id"), operand("$literal", id?).into()]);
            let mut bound = RawDocumentBuf::new();
            bound.append(operator, operands);
            Some(bound)
        });
        let query = rawdoc! {
            "filter": { "$expr": { "$and": RawArrayBuf::from_iter(bounds) } },
            "sort": { "_id": 1 }, "limit": limit, "batchSize": limit, "singleBatch": true,
        };
        let mut page = self.find(time, query).await?;
        let Some(last) = page.last().and_then(|document| DocumentId::verbatim(document)) else {
            return Ok(page);
        };
        self.last = (page.len(), page.iter().map(|document| document.as_bytes().len()).sum());
        // Each shard can have a document with this `_id`, and the next page starts after it.
        if self.is_sharded {
            let mut equal =
                self.find(time, rawdoc! { "filter": { "_id": operand("$eq", &last) } }).await?;
            equal.retain(|document| !page.contains(document));
            page.extend(equal);
        }
        self.after = Some(last);
        Ok(page)
    }

    /// The fields of a document's key, or `None` if the user may not know them.
    pub(super) async fn key_fields(
        &mut self,
        time: ClusterTime,
    ) -> Result<Option<Vec<String>>, LinkError> {
        if self.is_sharded && self.shard_key.as_ref().is_none_or(|(at, _)| *at != time) {
            let key = shard_key(&self.link, &self.database, &self.collection).await?;
            self.shard_key = Some((time, key));
        }
        let mut fields = self.shard_key.as_ref().map_or(Some(Vec::new()), |(_, key)| key.clone());
        if let Some(fields) = fields.as_mut().filter(|it| !it.iter().any(|name| name == "_id")) {
            fields.push("_id".to_owned());
        }
        Ok(fields)
    }

    async fn find(
        &mut self,
        time: ClusterTime,
        query: RawDocumentBuf,
    ) -> Result<Vec<RawDocumentBuf>, LinkError> {
        match self.cursor.read_all(self.command(time, &query)).await {
            Err(error)
                if is_time_unavailable(&error) && error.cause().contains("capped collections") =>
            {
                self.is_capped = true;
                self.cursor.read_all(self.command(time, &query)).await
            }
            found => found,
        }
    }

    fn command(&self, time: ClusterTime, query: &RawDocument) -> RawDocumentBuf {
        let time = Timestamp::from(time);
        let concern = match self.is_capped {
            true => rawdoc! { "level": "majority", "afterClusterTime": time },
            false => rawdoc! { "level": "snapshot", "atClusterTime": time },
        };
        let mut command = rawdoc! { "find": self.collection.as_str(), "hint": { "_id": 1 }, "readConcern": concern };
        query.iter().flatten().for_each(|(name, value)| command.append(name, value));
        command
    }
}

/// Whether the read can succeed at a later time.
pub(super) fn is_time_unavailable(error: &LinkError) -> bool {
    error.code().is_some_and(|code| TIME_UNAVAILABLE.contains(&code))
}

pub(super) fn fault(error: LinkError, namespace: &str) -> Fault {
    error.needing(&format!("the action find on {namespace}")).into_read_fault()
}

/// Empty for a collection that is not sharded, and `None` if the user may not know.
async fn shard_key(
    link: &MongoLink,
    database: &str,
    collection: &str,
) -> Result<Option<Vec<String>>, LinkError> {
    let find =
        doc! { "find": "collections", "filter": { "_id": format!("{database}.{collection}") } };
    match link.find_one("read the shard key", "config", find).await {
        Err(error) if error.is_refusal() => Ok(None),
        found => {
            let found = found?.unwrap_or_default();
            Ok(Some(
                found.get_document("key").into_iter().flat_map(|key| key.keys().cloned()).collect(),
            ))
        }
    }
}

/// `{operator: id}`.
fn operand(operator: &str, id: &DocumentId) -> RawDocumentBuf {
    let value = id.fields().into_iter().flat_map(elements);
    Builder::document(|out| value.for_each(|value| out.copy_as(operator.as_bytes(), value)))
}
