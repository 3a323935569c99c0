//! What a scan needs to know of a commit.

use bson::{Bson, Document, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::{Commit, DocumentId, StreamKey};

use crate::cursor::ScanCursor;

/// A commit's stream, and its sequence in that stream.
#[derive(Debug)]
pub(crate) struct StreamPosition {
    pub(crate) id: Bson,
    pub(crate) key: StreamKey,
    pub(crate) sequence: i64,
}

/// Where a commit is in its stream, and in a scan.
#[derive(Debug)]
pub(crate) struct Positions {
    /// `None` if it has no stream id or no sequence that a query can match.
    pub(crate) stream: Option<StreamPosition>,
    pub(crate) scan: ScanCursor,
}

impl Positions {
    pub(crate) fn of(document: &RawDocument) -> Self {
        let commit = Commit::read(document);
        let sequence = commit.sequence().filter(|sequence| *sequence >= 0);
        let stream = commit.stream_id().zip(sequence).and_then(|(id, sequence)| {
            let compound = || Document::try_from(document.get_document("streamId").ok()?).ok();
            let value = id.to_bson().or_else(|| compound().map(Bson::from))?;
            Some(StreamPosition { id: value, key: id.key(), sequence })
        });
        let scan = match (commit.token(), commit.created()) {
            (Some(token), _) => ScanCursor::Token { token },
            (None, Some(date)) => ScanCursor::Date { millis: date.timestamp_millis() },
            (None, None) => ScanCursor::Undated,
        };
        Self { stream, scan }
    }

    /// The projection that keeps the fields that [`Self::of`] reads.
    pub(crate) fn projection() -> Document {
        doc! { "streamId": 1, "commitSequence": 1, "token": 1, "createDateTime": 1 }
    }
}

/// A commit of the page that a scan is working through.
pub(crate) type ScannedCommit = (RawDocumentBuf, Positions);

/// Whether this is the commit that tapeworm leaves in place of a stream that it deletes.
pub(crate) fn is_deletion(commit: &RawDocument) -> bool {
    let mut events = Commit::read(commit).events().into_iter().flatten().flatten();
    events.any(|event| event.event_type() == "$stream.deleted.event")
}

/// The `_id` as a value for a query.
pub(crate) fn queryable(id: &DocumentId) -> Option<Bson> {
    Bson::try_from(id.value()?).ok()
}
