//! A stored document's `_id`, as a checkpoint keeps it.

use std::sync::Arc;

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use serde::{Deserialize, Serialize};

use crate::raw::Fields;

/// A stored document's `_id`, of any BSON type. Its serde form is the document `{_id}` as BSON in
/// hex, which keeps the type in every store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct DocumentId(Arc<[u8]>);

impl DocumentId {
    /// The `_id` of `document`, if it has a readable one.
    pub fn of(document: &RawDocument) -> Option<Self> {
        Some(Self::new(document.get("_id").ok()??))
    }

    /// The `_id` of `document`, even if its text is not UTF-8. Such an id has no
    /// [`value`](Self::value), and is used through its [`fields`](Self::fields).
    pub fn verbatim(document: &RawDocument) -> Option<Self> {
        let mut fields = Fields::of(document);
        let mut start = fields.as_bytes();
        while fields.next()?.ok()?.0 != b"_id" {
            start = fields.as_bytes();
        }
        let element = &start[..start.len() - fields.as_bytes().len()];
        let length = u32::try_from(element.len() + 5).ok()?;
        Some(Self([&length.to_le_bytes(), element, &[0]].concat().into()))
    }

    /// The document `{_id}`.
    pub fn fields(&self) -> Option<Fields<'_>> {
        RawDocument::from_bytes(&self.0).ok().map(Fields::of)
    }

    /// Any value, kept as an `_id` is.
    pub fn new(value: RawBsonRef<'_>) -> Self {
        Self(rawdoc! { "_id": RawBson::from(value) }.as_bytes().into())
    }

    /// The value.
    pub fn value(&self) -> Option<RawBsonRef<'_>> {
        RawDocument::from_bytes(&self.0).ok()?.get("_id").ok()?
    }

    /// The bytes that it takes.
    pub fn size(&self) -> usize {
        self.0.len()
    }
}

impl From<DocumentId> for String {
    fn from(id: DocumentId) -> Self {
        hex::encode(id.0)
    }
}

impl TryFrom<String> for DocumentId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let document =
            hex::decode(text).ok().and_then(|bytes| RawDocumentBuf::from_bytes(bytes).ok());
        document
            .and_then(|document| Self::verbatim(&document))
            .ok_or("a stored _id is not BSON in hex")
    }
}
