//! Writes BSON from parts of other BSON. Unlike the `bson` crate, it takes keys that are not UTF-8.

use bson::spec::ElementType;
use bson::{RawDocument, RawDocumentBuf};
use dispatcher_core::raw::{Fields, Value};

/// Enough for an event without its document.
pub(crate) const EVENT_METADATA_BYTES: usize = 256;

/// One field of a document or an array.
#[derive(Clone, Copy)]
pub(crate) struct Element<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) value: Value<'a>,
    /// Its type, its name and its value, as stored.
    bytes: &'a [u8],
}

/// The elements up to the first malformed one.
pub(crate) fn elements(mut fields: Fields<'_>) -> impl Iterator<Item = Element<'_>> {
    std::iter::from_fn(move || {
        let rest = fields.as_bytes();
        let (name, value) = fields.next()?.ok()?;
        Some(Element { name, value, bytes: &rest[..rest.len() - fields.as_bytes().len()] })
    })
}

/// The field at a dotted path. Arrays are not searched, since a shard key cannot be in one.
pub(crate) fn find_path<'a>(fields: Fields<'a>, path: &[u8]) -> Option<Element<'a>> {
    let mut parts = path.splitn(2, |byte| *byte == b'.');
    let name = parts.next()?;
    let element = elements(fields).find(|element| element.name == name)?;
    match (parts.next(), element.value) {
        (None, _) => Some(element),
        (Some(rest), Value::Document(inner)) => find_path(inner, rest),
        _ => None,
    }
}

pub(crate) struct Builder(Vec<u8>);

impl Builder {
    /// The document that `fill` writes.
    pub(crate) fn document(fill: impl FnOnce(&mut Self)) -> RawDocumentBuf {
        Self::sized_document(EVENT_METADATA_BYTES, fill)
    }

    /// The same, with room for `bytes` from the start.
    pub(crate) fn sized_document(bytes: usize, fill: impl FnOnce(&mut Self)) -> RawDocumentBuf {
        let mut builder = Self(Vec::with_capacity(bytes));
        builder.body(fill);
        // This checks only the length and the closing byte, which `body` has written.
        RawDocumentBuf::from_bytes(builder.0).unwrap_or_default()
    }

    pub(crate) fn copy(&mut self, element: Element<'_>) {
        self.0.extend_from_slice(element.bytes);
    }

    pub(crate) fn copy_all(&mut self, document: &RawDocument) {
        self.0.extend_from_slice(Fields::of(document).as_bytes());
    }

    pub(crate) fn copy_as(&mut self, name: &[u8], element: Element<'_>) {
        self.head(element.bytes[0], name);
        self.0.extend_from_slice(&element.bytes[element.name.len() + 2..]);
    }

    pub(crate) fn null(&mut self, name: &[u8]) {
        self.head(ElementType::Null as u8, name);
    }

    pub(crate) fn text(&mut self, name: &[u8], text: &[u8]) {
        self.head(ElementType::String as u8, name);
        self.0.extend((text.len() as u32 + 1).to_le_bytes());
        self.0.extend(text.iter().chain(&[0]));
    }

    pub(crate) fn subdocument(&mut self, name: &[u8], fill: impl FnOnce(&mut Self)) {
        self.head(ElementType::EmbeddedDocument as u8, name);
        self.body(fill);
    }

    pub(crate) fn array(&mut self, name: &[u8], fill: impl FnOnce(&mut Self)) {
        self.head(ElementType::Array as u8, name);
        self.body(fill);
    }

    fn head(&mut self, kind: u8, name: &[u8]) {
        self.0.push(kind);
        self.0.extend(name.iter().chain(&[0]));
    }

    fn body(&mut self, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend([0; 4]);
        fill(self);
        self.0.push(0);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }
}
