//! Where a scan of an outbox begins and ends.
//!
//! An ordinary collection numbers its records as they are inserted. The numbers differ between the
//! members of a replica set, so a checkpoint names documents, and their numbers are looked up anew.

use bson::{Bson, Document, RawBsonRef, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::{DocumentId, Fault};
use serde::{Deserialize, Serialize};

use crate::collection::{Collection, View};
use crate::commit::queryable;
use crate::index::Index;

/// How far a secondary can store a document from its place in the order of insertion. It applies up
/// to this many operations in parallel.
pub(super) const MARGIN: i64 = 5000;
/// A longer value is not kept, since every save would repeat it.
const MAX_VALUE_BYTES: usize = 4096;
/// What `showRecordId` appends to a document: the field's type and name, a number and the
/// document's closing byte.
const RECORD_ID_HEAD: &[u8] = b"\x12$recordId\0";

/// A scan's progress, as a checkpoint stores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Progress {
    /// The field that the scan follows; `None` is storage order.
    pub(super) order_by: Option<String>,
    /// The election term in which `last` was read.
    pub(super) term: Option<i64>,
    /// The last document that was read.
    pub(super) last: Option<Place>,
    /// The newest document and the highest value of the field, when the scan began.
    pub(super) end: Option<Place>,
}

/// A document, and a value of the field that a scan follows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) id: DocumentId,
    pub(super) value: Option<DocumentId>,
}

impl Place {
    /// `None` if it is unreadable or too large to keep.
    pub(super) fn new(document: &RawDocument, value: Option<RawBsonRef<'_>>) -> Option<Self> {
        let place = Self { id: DocumentId::of(document)?, value: value.map(DocumentId::new) };
        let bytes = place.id.size() + place.value.as_ref().map_or(0, DocumentId::size);
        (bytes <= MAX_VALUE_BYTES).then_some(place)
    }

    pub(super) fn queryable_value(&self) -> Option<Bson> {
        queryable(self.value.as_ref()?)
    }
}

/// The value at a dotted path. Null counts as missing.
pub(super) fn value_at<'a>(document: &'a RawDocument, path: &str) -> Option<RawBsonRef<'a>> {
    let root = RawBsonRef::Document(document);
    let value =
        path.split('.').try_fold(root, |value, name| value.as_document()?.get(name).ok()?);
    value.filter(|value| !matches!(value, RawBsonRef::Null | RawBsonRef::Undefined))
}

/// Takes the record id off a document that was read with `showRecordId`.
pub(super) fn split_record_id(document: RawDocumentBuf) -> (RawDocumentBuf, Option<i64>) {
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
) -> Result<Option<(RawDocumentBuf, Option<i64>)>, Fault> {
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

/// The options of a query in storage order that begins at or shortly before the record after `start`.
pub(super) async fn storage_query(
    outbox: &mut Collection,
    (start, is_stored): (i64, bool),
    newest: i64,
) -> Result<Document, Fault> {
    // The server resumes only after a record that exists.
    let after = match start {
        ..=0 => None,
        _ if is_stored => Some(start),
        _ => from_the_end(outbox, (newest - start).max(0)).await?.and_then(|(_, id)| id),
    };
    Ok(after.filter(|after| *after <= start).map_or_else(Document::new, |after| {
        doc! { "$_requestResumeToken": true, "$_resumeAfter": { "$recordId": after } }
    }))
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
