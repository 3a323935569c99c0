//! Finds an outbox's documents by their record ids.
//!
//! An ordinary collection numbers its records as it stores them. The numbers differ between the
//! members of a replica set, and a restart can reuse them, so they hold for one election term only.

use bson::{Bson, Document, RawBsonRef, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::{DocumentId, Fault};

use crate::collection::{Collection, View};
use crate::commit::queryable;
use crate::index::Index;

/// The type and the name of the field that `showRecordId` appends to a document.
const RECORD_ID_HEAD: &[u8] = b"\x12$recordId\0";

/// A document, and its record id if it has one.
pub(super) type Stored = (RawDocumentBuf, Option<i64>);

/// The value at a dotted path. Null counts as missing.
pub(super) fn value_at<'a>(document: &'a RawDocument, path: &str) -> Option<RawBsonRef<'a>> {
    let root = RawBsonRef::Document(document);
    let value =
        path.split('.').try_fold(root, |value, name| value.as_document()?.get(name).ok()?);
    value.filter(|value| !matches!(value, RawBsonRef::Null | RawBsonRef::Undefined))
}

/// Takes the record id off a document that was read with `showRecordId`.
pub(super) fn split_record_id(document: RawDocumentBuf) -> Stored {
    let split = || {
        let (rest, number) = document.as_bytes().strip_suffix(&[0])?.split_last_chunk()?;
        let fields = rest.strip_suffix(RECORD_ID_HEAD)?.get(4..)?;
        let length = i32::try_from(fields.len() + 5).ok()?.to_le_bytes();
        let stored = RawDocumentBuf::from_bytes([&length, fields, &[0]].concat()).ok()?;
        Some((stored, Some(i64::from_le_bytes(*number))))
    };
    split().unwrap_or((document, None))
}

/// The `_id` and the record id of the document that is stored `skip` places before the newest.
pub(super) async fn from_the_end(
    outbox: &mut Collection,
    skip: i64,
) -> Result<Option<Stored>, Fault> {
    let find = doc! { "skip": skip, "projection": { "_id": 1 }, "showRecordId": true };
    Ok(outbox.first(Index::Newest, find).await?.map(split_record_id))
}

/// `None` if the document is no longer stored.
pub(super) async fn record_id(
    outbox: &mut Collection,
    id: Option<&DocumentId>,
) -> Result<Option<i64>, Fault> {
    let Some(id) = id.and_then(queryable) else { return Ok(None) };
    let find = doc! {
        "filter": { "_id": { "$eq": id } }, "projection": { "_id": 1 }, "showRecordId": true,
    };
    Ok(outbox.first(Index::Id, find).await?.and_then(|found| split_record_id(found).1))
}

/// The options of a query in storage order that leaves out no record after `start`.
pub(super) async fn resume_options(
    outbox: &mut Collection,
    start: i64,
    newest: i64,
) -> Result<Document, Fault> {
    let after =
        |id: i64| doc! { "$_requestResumeToken": true, "$_resumeAfter": { "$recordId": id } };
    if start <= 0 {
        return Ok(Document::new());
    }
    // The server resumes only after a record that exists.
    if outbox.first(Index::Oldest, after(start)).await.is_ok() {
        return Ok(after(start));
    }
    let earlier = from_the_end(outbox, (newest - start).max(0)).await?.and_then(|(_, id)| id);
    Ok(earlier.filter(|id| *id < start).map(after).unwrap_or_default())
}

/// The lowest value of a field among the `count` newest documents. It is `None` without a snapshot,
/// since a new document would then push an older one out of that count.
pub(super) async fn lowest_of_newest(
    outbox: &mut Collection,
    path: &str,
    count: i64,
) -> Result<Option<Bson>, Fault> {
    if !matches!(outbox.view, View::Snapshot(_)) {
        return Ok(None);
    }
    let lowest = doc! { "$min": { "$ifNull": [format!("${path}"), Bson::MinKey] } };
    let pipeline =
        [doc! { "$limit": count.max(1) }, doc! { "$group": { "_id": null, "lowest": lowest } }];
    let found = outbox.aggregate_one(Index::Newest, pipeline.into()).await?;
    Ok(found.and_then(|found| Bson::try_from(value_at(&found, "lowest")?).ok()))
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn only_a_last_field_of_the_servers_name_and_type_is_a_record_id() {
        let read = split_record_id(rawdoc! { "_id": 1, "$recordId": 7_i64 });
        assert_eq!(read, (rawdoc! { "_id": 1 }, Some(7)));
        for other in [rawdoc! {}, rawdoc! { "$recordId": "a" }, rawdoc! { "n": 7_i64 }] {
            assert_eq!(split_record_id(other.clone()), (other, None));
        }
    }
}
