//! Looks up a document whose update has changed its shard key. MongoDB looks for it under the old
//! key, and so finds nothing.

use bson::{RawBson, RawDocument, RawDocumentBuf, cstr, rawdoc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{DocumentId, Fault};
use dispatcher_mongo_link::{Cursor, LinkError};

use super::projection::{Projection, is_empty_update};
use crate::builder::{Builder, elements};
use crate::options::FieldList;

/// Adds the document to such an update, if exactly one has its `_id`.
pub(super) async fn complete(cursor: &mut Cursor, event: &mut RawDocumentBuf) -> Result<(), Fault> {
    let Some((id, find)) = query(event) else { return Ok(()) };
    let mut found = cursor.read_all(find).await.map_err(LinkError::into_read_fault)?;
    // A collation can make other ids equal.
    found.retain(|document| DocumentId::of(document).as_ref() == Some(&id));
    if let [document] = &*found {
        *event = Builder::document(|out| {
            let others = elements(Fields::of(event)).filter(|it| it.name != b"fullDocument");
            others.for_each(|element| out.copy(element));
        });
        event.append(cstr!("fullDocument"), document);
    }
    Ok(())
}

fn query(event: &RawDocument) -> Option<(DocumentId, RawDocumentBuf)> {
    let [document, update] = Fields::of(event).pick(["fullDocument", "updateDescription"]);
    let key = event
        .get_document("documentKey")
        .ok()
        .filter(|_| document.is_none() && update.is_some())?;
    let paths = key.iter().flatten().map(|(path, _)| path.to_string());
    if is_empty_update(&Projection::including(&FieldList::of_paths(paths.collect())).apply(event)) {
        return None;
    }
    let id = DocumentId::of(key)?;
    let find = rawdoc! {
        "find": event.get_document("ns").ok()?.get_str("coll").ok()?,
        "filter": { "_id": { "$eq": RawBson::from(id.value()?) } },
        "readConcern": { "level": "majority", "afterClusterTime": event.get_timestamp("clusterTime").ok()? },
    };
    Some((id, find))
}
