//! The `_id` of a document.

use std::hash::{DefaultHasher, Hash, Hasher};

use bson::{Bson, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::raw::{Fields, MAX_DEPTH, Value};

use super::key::Comparable;

/// A longer id is treated as unknown, so that the changes that wait for a lookup stay small.
const MAX_BYTES: usize = 1024;

/// Equal for the forms that one id takes in a result, an event and JSON. If two ids have one hash,
/// that only causes a needless run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct IdHash(u64);

/// An id by which the document can be read again.
#[derive(Clone, Debug)]
pub(crate) struct LookupId {
    pub(crate) value: Bson,
    pub(crate) hash: IdHash,
}

impl IdHash {
    pub(crate) fn of_document(document: &RawDocument) -> Option<Self> {
        let (_, id) = Fields::of(document).flatten().find(|(name, _)| name == b"_id")?;
        let mut hasher = DefaultHasher::new();
        write(id, MAX_DEPTH, &mut hasher);
        Some(Self(hasher.finish()))
    }
}

impl LookupId {
    pub(crate) fn new(value: Bson) -> Option<Self> {
        let key = RawDocumentBuf::try_from(doc! { "_id": &value }).ok()?;
        let hash = IdHash::of_document(&key).filter(|_| key.as_bytes().len() <= MAX_BYTES)?;
        Some(Self { value, hash })
    }

    /// `None` also if a [`Bson`] cannot hold the id, as with a repeated key or invalid UTF-8.
    pub(crate) fn of_key(key: &RawDocument) -> Option<Self> {
        let id = key.get("_id").ok()?.filter(|_| key.as_bytes().len() <= MAX_BYTES)?;
        Self::new(id.try_into().ok()?).filter(|id| Some(id.hash) == IdHash::of_document(key))
    }
}

fn write(value: Value<'_>, depth: usize, hasher: &mut DefaultHasher) {
    match (value, Comparable::of(value)) {
        (Value::Document(fields) | Value::Array(fields), _) if depth > 0 => {
            for (name, value) in fields.flatten() {
                name.hash(hasher);
                write(value, depth - 1, hasher);
            }
        }
        (_, Comparable::Exact(key) | Comparable::Rounded(key)) => key.hash(hasher),
        (Value::Decimal(bytes), _) => bytes.hash(hasher),
        _ => {}
    }
}
