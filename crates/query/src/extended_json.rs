//! Reads the Extended JSON that was written for any document that MongoDB can store.
//!
//! The `bson` crate refuses an object such as `{"$date": "yesterday"}`, although a document can have
//! that field, and `serde_json` reads fewer levels than a document can have.

use bson::{Bson, Document};
use dispatcher_core::raw::MAX_DEPTH;
use indexmap::IndexMap;
use serde::de::Error;
use serde_json::Value;
use serde_json::value::RawValue;

pub(crate) type Object<'a> = IndexMap<String, &'a RawValue>;

/// An object that is a document, whatever the names of its fields.
pub(crate) fn document(object: Object<'_>) -> serde_json::Result<Document> {
    fields(object, MAX_DEPTH)
}

pub(crate) fn value(json: &RawValue) -> serde_json::Result<Bson> {
    nested(json, MAX_DEPTH)
}

fn nested(json: &RawValue, levels: usize) -> serde_json::Result<Bson> {
    let levels = levels.checked_sub(1).ok_or_else(|| Error::custom("it has too many levels"))?;
    match json.get().as_bytes().first() {
        Some(b'{') => {
            let object: Object = serde_json::from_str(json.get())?;
            let may_be_typed = object.len() <= 2 && object.keys().all(|key| key.starts_with('$'));
            match may_be_typed.then(|| strict(json)) {
                Some(Ok(typed)) if typed.as_document().is_none() => Ok(typed),
                _ => fields(object, levels).map(Bson::Document),
            }
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json.get())?;
            items
                .into_iter()
                .map(|item| nested(item, levels))
                .collect::<Result<_, _>>()
                .map(Bson::Array)
        }
        _ => strict(json),
    }
}

fn fields(object: Object<'_>, levels: usize) -> serde_json::Result<Document> {
    object.into_iter().map(|(name, json)| Ok((name, nested(json, levels)?))).collect()
}

fn strict(json: &RawValue) -> serde_json::Result<Bson> {
    Bson::try_from(serde_json::from_str::<Value>(json.get())?).map_err(Error::custom)
}
