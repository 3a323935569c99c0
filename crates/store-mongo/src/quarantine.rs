//! References to the records that could never be published.

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::{Fault, RecordRef};
use futures_util::TryStreamExt;
use serde::Deserialize;
use uuid::Uuid;

use crate::location::Location;
use crate::{MongoStore, fitness};

const FORMAT: i32 = 1;
/// A record can be poison for the very length of its id.
const MAX_TEXT_BYTES: usize = 1024;
const COPY_PAGE: i64 = 100;
const UNAUTHORIZED: i32 = 13;

/// A record that a feed skipped.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Quarantined {
    /// A short name for the record, for when its id is unwieldy.
    #[serde(rename = "_id")]
    pub key: String,
    /// The commit's id, cut to 1,024 bytes.
    pub id: String,
    /// The commit's stream, cut likewise.
    pub stream_id: String,
    /// The `_id` under which the commit is stored.
    pub document_id: Bson,
    /// Why it could not be published.
    pub reason: String,
    /// When it was last skipped.
    pub quarantined_at: DateTime,
}

impl MongoStore {
    /// Up to `limit` of this feed's quarantined records, oldest first, after the first `skip`.
    pub async fn quarantined(&self, skip: u64, limit: u32) -> Result<Vec<Quarantined>, Fault> {
        self.select(pending(&self.location), skip, limit).await
    }

    /// The quarantined record with this key or commit id.
    pub async fn find_quarantined(&self, name: &str) -> Result<Option<Quarantined>, Fault> {
        let mut filter = pending(&self.location);
        filter.insert("$or", vec![doc! { "_id": name }, doc! { "id": clip(name) }]);
        Ok(self.select(filter, 0, 1).await?.pop())
    }

    /// Takes a record out of quarantine, and says whether it was there.
    pub async fn remove_quarantined(&self, record: &Quarantined) -> Result<bool, Fault> {
        let mut filter = pending(&self.location);
        filter.insert("_id", &record.key);
        let location = self.location.quarantine();
        // Marking needs no privilege beyond those that the feed runs with; deleting would.
        let result = location.call("remove a quarantine record", async |records| {
            records.update_one(filter, doc! { "$currentDate": { "removedAt": true } }).await
        });
        Ok(result.await?.matched_count > 0)
    }

    pub(crate) async fn add_quarantined(
        &self,
        record: &RecordRef,
        reason: &str,
    ) -> Result<(), Fault> {
        let key = key_of(&self.location, &record.id, &record.document_id)?;
        let change = doc! {
            "$set": {
                "format": FORMAT,
                "checkpointKey": &self.location.key,
                "id": clip(&record.id),
                "streamId": clip(record.stream()),
                "documentId": &record.document_id,
                "reason": clip(reason),
            },
            "$currentDate": { "quarantinedAt": true },
            "$unset": { "removedAt": true },
        };
        let location = self.location.quarantine();
        fitness::verify(&location).await?;
        let result = location.call("quarantine a record", async |records| {
            records.update_one(doc! { "_id": key }, change).upsert(true).await
        });
        Ok(result.await.map(drop)?)
    }

    async fn select(
        &self,
        filter: Document,
        skip: u64,
        limit: u32,
    ) -> Result<Vec<Quarantined>, Fault> {
        if limit == 0 {
            return Ok(Vec::new());
        }
        let location = self.location.quarantine();
        let found = location.call("read quarantine records", async |records| {
            let find = records.find(filter).sort(doc! { "quarantinedAt": 1, "_id": 1 });
            find.skip(skip).limit(limit.into()).await?.try_collect::<Vec<_>>().await
        });
        let name = &location.collection;
        let read = |record: Document| {
            let key = record.get("_id").map(Bson::to_string).unwrap_or_default();
            let unreadable = |why: &dyn std::fmt::Display| {
                Fault::fatal(format!("the quarantine record {key} in {name} is unreadable: {why}"))
                    .with_fix("use the release that wrote it, or delete it")
            };
            if record.get_i32("format").ok() != Some(FORMAT) {
                return Err(unreadable(&"its format is not 1"));
            }
            bson::deserialize_from_document(record).map_err(|error| unreadable(&error))
        };
        found.await?.into_iter().map(read).collect()
    }
}

pub(crate) async fn count(checkpoint: &Location) -> Result<u64, Fault> {
    let location = checkpoint.quarantine();
    let count = location.call("count quarantine records", async |records| {
        records.count_documents(pending(checkpoint)).await
    });
    match count.await {
        // Only feeds that quarantine need to be granted that collection.
        Err(error) if error.code() == Some(UNAUTHORIZED) => Ok(0),
        count => Ok(count?),
    }
}

fn pending(checkpoint: &Location) -> Document {
    doc! { "checkpointKey": &checkpoint.key, "removedAt": Bson::Null }
}

/// Copies a checkpoint's records, also those that were removed, over any earlier copies.
pub(crate) async fn copy(from: &Location, to: &Location) -> Result<(), Fault> {
    let (source, mut last) = (from.quarantine(), String::new());
    loop {
        let filter = doc! { "checkpointKey": &from.key, "_id": { "$gt": &last } };
        let page = source.call("read quarantine records", async |records| {
            records.find(filter).sort(doc! { "_id": 1 }).limit(COPY_PAGE).await?.try_collect().await
        });
        let page: Vec<Document> = match page.await {
            // Only feeds that quarantine need to be granted that collection.
            Err(error) if error.code() == Some(UNAUTHORIZED) => {
                let place = source.namespace();
                tracing::warn!("the user may not read {place}, so any records there are not moved");
                return Ok(());
            }
            page => page?,
        };
        let Some(end) = page.last() else { return Ok(()) };
        last = end.get_str("_id").unwrap_or_default().to_owned();
        for mut record in page {
            let document_id = record.get("documentId").unwrap_or(&Bson::Null);
            let key = key_of(to, record.get_str("id").unwrap_or_default(), document_id)?;
            record.extend(doc! { "_id": &key, "checkpointKey": &to.key });
            let replace = vec![doc! { "$replaceWith": { "$literal": record } }];
            Location { key, ..to.quarantine() }.upsert("copy a quarantine record", replace).await?;
        }
    }
}

fn key_of(checkpoint: &Location, id: &str, document_id: &Bson) -> Result<String, Fault> {
    let identity = doc! { "k": &checkpoint.key, "i": id, "d": document_id }.to_vec();
    let identity = identity
        .map_err(|error| Fault::fatal(format!("cannot quarantine {:?}: {error}", clip(id))))?;
    Ok(Uuid::new_v5(&Uuid::NAMESPACE_OID, &identity).to_string())
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}
