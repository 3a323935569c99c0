//! Looks up a document whose update has changed its shard key. MongoDB looks for it under the old
//! key, and so finds nothing.

use bson::{RawDocument, RawDocumentBuf, cstr, rawdoc};
use dispatcher_core::Fault;
use dispatcher_core::raw::{Fields, Value};
use dispatcher_mongo_link::{Cursor, LinkError};

use crate::builder::{Builder, Element, elements, find_path};

/// What an update has done to one field of the key.
enum Outcome<'a> {
    Kept,
    /// `None` if it is now missing.
    Replaced(Option<Element<'a>>),
    /// It is a subdocument, of which a part has changed.
    Altered,
}

/// Adds the document to such an update, if it still has the key that the update gave it.
pub(super) async fn complete(cursor: &mut Cursor, event: &mut RawDocumentBuf) -> Result<(), Fault> {
    let Some(find) = query(event) else { return Ok(()) };
    if let [document] = &*cursor.read_all(find).await.map_err(LinkError::into_read_fault)? {
        *event = Builder::document(|out| {
            let others = elements(Fields::of(event)).filter(|it| it.name != b"fullDocument");
            others.for_each(|element| out.copy(element));
        });
        event.append(cstr!("fullDocument"), document);
    }
    Ok(())
}

fn query(event: &RawDocument) -> Option<RawDocumentBuf> {
    let [None, Some(Value::Document(key)), Some(Value::Document(update))] =
        Fields::of(event).pick(["fullDocument", "documentKey", "updateDescription"])
    else {
        return None;
    };
    let outcomes = Vec::from_iter(elements(key).map(|old| (old, outcome(update, old.name))));
    if outcomes.iter().all(|(_, outcome)| matches!(outcome, Outcome::Kept)) {
        return None;
    }
    let filter = Builder::document(|out| {
        for (old, outcome) in outcomes {
            let value = match outcome {
                Outcome::Kept => Some(old),
                Outcome::Replaced(new) => new,
                Outcome::Altered => continue,
            };
            out.subdocument(old.name, |out| match value {
                Some(value) => out.copy_as(b"$eq", value),
                None => out.null(b"$eq"),
            });
        }
    });
    let time = event.get_timestamp("clusterTime").ok()?;
    Some(rawdoc! {
        "find": event.get_document("ns").ok()?.get_str("coll").ok()?,
        "filter": filter,
        "readConcern": { "level": "majority", "afterClusterTime": time },
    })
}

fn outcome<'a>(update: Fields<'a>, path: &[u8]) -> Outcome<'a> {
    let [Some(Value::Document(updated)), Some(Value::Array(removed))] =
        update.pick(["updatedFields", "removedFields"])
    else {
        return Outcome::Kept;
    };
    let removed = elements(removed).filter_map(|it| match it.value {
        Value::Text(name) => Some((name, None)),
        _ => None,
    });
    for (name, new) in elements(updated).map(|it| (it.name, Some(it))).chain(removed) {
        match (path.strip_prefix(name), new.map(|new| new.value)) {
            (Some([]), _) => return Outcome::Replaced(new),
            (Some([b'.', rest @ ..]), Some(Value::Document(parent))) => {
                return Outcome::Replaced(find_path(parent, rest));
            }
            (Some([b'.', ..]), _) => return Outcome::Replaced(None),
            _ if matches!(name.strip_prefix(path), Some([b'.', ..])) => return Outcome::Altered,
            _ => {}
        }
    }
    Outcome::Kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_new_key_is_the_old_one_with_the_update_applied() {
        let event = |updated: RawDocumentBuf| {
            rawdoc! {
                "clusterTime": bson::Timestamp { time: 1, increment: 1 },
                "ns": { "coll": "orders" },
                "documentKey": { "a": 1, "b.c": 2, "d": 3, "_id": 4 },
                "updateDescription": { "updatedFields": updated, "removedFields": ["dd"] },
            }
        };
        assert_eq!(query(&event(rawdoc! { "aa": 5, "b.x": 6 })), None);
        let find = query(&event(rawdoc! { "a": 5, "b": { "c": 6 } })).unwrap();
        let expected = rawdoc! {
            "a": { "$eq": 5 }, "b.c": { "$eq": 6 }, "d": { "$eq": 3 }, "_id": { "$eq": 4 },
        };
        assert_eq!(find.get_document("filter").unwrap(), &*expected);
    }
}
