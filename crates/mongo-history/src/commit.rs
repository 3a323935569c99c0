//! The few fields of a commit that a scan looks at. Any of them may be missing or of another type.

use bson::{Bson, Document, RawBsonRef, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::{DocumentId, ScanCursor};
use uuid::Uuid;

/// A commit's place in its stream.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) stream: Bson,
    pub(crate) sequence: i64,
}

/// A commit of the page that a scan is working through, with its place read once.
#[derive(Debug)]
pub(crate) struct Listed {
    pub(crate) document: RawDocumentBuf,
    pub(crate) place: Option<Place>,
    pub(crate) rank: ScanCursor,
}

impl Listed {
    pub(crate) fn new(document: RawDocumentBuf) -> Self {
        Self { place: place(&document), rank: rank(&document), document }
    }
}

/// The projection that keeps what [`place`] and [`rank`] read.
pub(crate) fn fields() -> Document {
    doc! { "streamId": 1, "commitSequence": 1, "token": 1, "createDateTime": 1 }
}

pub(crate) fn place(commit: &RawDocument) -> Option<Place> {
    let stream = match commit.get("streamId").ok()?? {
        // `$eq` fails on the first, and finds other commits than this one with the rest.
        RawBsonRef::Undefined
        | RawBsonRef::Null
        | RawBsonRef::Array(_)
        | RawBsonRef::Document(_) => return None,
        stream => Bson::try_from(stream).ok()?,
    };
    let sequence = match commit.get("commitSequence").ok()?? {
        RawBsonRef::Int32(number) => number.into(),
        RawBsonRef::Int64(number) => number,
        RawBsonRef::Double(number) if number.fract() == 0.0 => number as i64,
        _ => return None,
    };
    (sequence >= 0).then_some(Place { stream, sequence })
}

/// Where a scan comes to this commit.
pub(crate) fn rank(commit: &RawDocument) -> ScanCursor {
    let token = commit
        .get_binary("token")
        .ok()
        .filter(|token| token.subtype == bson::spec::BinarySubtype::Uuid);
    if let Some(token) = token.and_then(|token| Uuid::from_slice(token.bytes).ok()) {
        return ScanCursor::Token { token };
    }
    commit
        .get_datetime("createDateTime")
        .map_or(ScanCursor::Undated, |date| ScanCursor::Date { millis: date.timestamp_millis() })
}

/// Whether this is the commit that tapeworm leaves in place of a stream that it deletes.
pub(crate) fn is_deletion(commit: &RawDocument) -> bool {
    let events = commit.get_array("events").into_iter().flatten().flatten();
    events
        .filter_map(RawBsonRef::as_document)
        .any(|event| event.get_str("type").is_ok_and(|kind| kind == "$stream.deleted.event"))
}

/// The `_id` as a value for a query.
pub(crate) fn queryable(id: &DocumentId) -> Option<Bson> {
    Bson::try_from(id.value()?).ok()
}
