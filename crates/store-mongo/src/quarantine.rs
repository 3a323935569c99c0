//! References to the records that could never be published.

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::{Fault, RecordRef};
use futures_util::TryStreamExt;
use serde::Deserialize;

use crate::quarantine_records::{clip, key_of, pending};
use crate::{MongoStore, fitness};

const FORMAT: i32 = 1;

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
