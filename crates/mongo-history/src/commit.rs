//! What a scan needs to know of a commit.

use bson::{Bson, Document, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::{Commit, DocumentId, StreamKey};

use crate::cursor::ScanCursor;

/// A commit's stream, and its sequence in that stream.
#[derive(Clone, Debug)]
pub(crate) struct StreamPosition {
    pub(crate) stream: Bson,
    pub(crate) key: StreamKey,
    pub(crate) sequence: i64,
}

/// A commit of the page that a scan is working through, with its positions read once.
#[derive(Debug)]
pub(crate) struct ScannedCommit {
    pub(crate) document: RawDocumentBuf,
    pub(crate) position: Option<StreamPosition>,
    pub(crate) scan_position: ScanCursor,
}

impl ScannedCommit {
    pub(crate) fn new(document: RawDocumentBuf) -> Self {
        Self {
            position: stream_position(&document),
            scan_position: scan_position(&document),
            document,
        }
    }
}

/// The projection that keeps what [`stream_position`] and [`scan_position`] read.
pub(crate) fn fields() -> Document {
    doc! { "streamId": 1, "commitSequence": 1, "token": 1, "createDateTime": 1 }
}

pub(crate) fn stream_position(commit: &RawDocument) -> Option<StreamPosition> {
    let commit = Commit::read(commit);
    let (stream, sequence) = (commit.stream_id()?, commit.sequence().filter(|n| *n >= 0)?);
    Some(StreamPosition { stream: stream.to_bson()?, key: stream.key(), sequence })
}

/// The point at which a scan reaches this commit.
pub(crate) fn scan_position(commit: &RawDocument) -> ScanCursor {
    let commit = Commit::read(commit);
    match (commit.token(), commit.created()) {
        (Some(token), _) => ScanCursor::Token { token },
        (None, Some(date)) => ScanCursor::Date { millis: date.timestamp_millis() },
        (None, None) => ScanCursor::Undated,
    }
}

/// Whether this is the commit that tapeworm leaves in place of a stream that it deletes.
pub(crate) fn is_deletion(commit: &RawDocument) -> bool {
    let mut events = Commit::read(commit).events().into_iter().flatten().flatten();
    events.any(|event| event.event_type() == "$stream.deleted.event")
}

/// The `_id` as a value for a query.
pub(crate) fn queryable(id: &DocumentId) -> Option<Bson> {
    Bson::try_from(id.value()?).ok()
}
