//! The quarantine records of a checkpoint: their keys, their count and their copies.

use bson::{Bson, Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::codes::UNAUTHORIZED;
use futures_util::TryStreamExt;
use uuid::Uuid;

use crate::location::Location;

/// A record can be poison for the very length of its id.
const MAX_TEXT_BYTES: usize = 1024;
const COPY_PAGE: i64 = 100;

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

pub(crate) fn pending(checkpoint: &Location) -> Document {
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

pub(crate) fn key_of(checkpoint: &Location, id: &str, document_id: &Bson) -> Result<String, Fault> {
    let identity = doc! { "k": &checkpoint.key, "i": id, "d": document_id }.to_vec();
    let identity = identity
        .map_err(|error| Fault::fatal(format!("cannot quarantine {:?}: {error}", clip(id))))?;
    Ok(Uuid::new_v5(&Uuid::NAMESPACE_OID, &identity).to_string())
}

pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}
