//! One reply of a cursor, whose documents are read where they lie.

use bson::{RawArray, RawDocument, RawDocumentBuf};
use dispatcher_core::ClusterTime;

/// One reply of the server.
#[derive(Debug, Default)]
pub struct Batch {
    reply: RawDocumentBuf,
    count: usize,
    bytes: usize,
}

impl Batch {
    /// It fails unless every element of the reply's list can be read.
    pub(crate) fn new(reply: RawDocumentBuf) -> bson::error::Result<Self> {
        let (mut count, mut bytes) = (0, 0);
        for value in list(&reply)? {
            if let Some(document) = value?.as_document() {
                count += 1;
                bytes += document.as_bytes().len();
            }
        }
        Ok(Self { reply, count, bytes })
    }

    /// What it found.
    pub fn documents(&self) -> impl Iterator<Item = &RawDocument> {
        let values = list(&self.reply).into_iter().flatten().flatten();
        values.filter_map(|value| value.as_document())
    }

    /// A copy of each document.
    pub fn to_vec(&self) -> Vec<RawDocumentBuf> {
        self.documents().map(RawDocument::to_owned).collect()
    }

    /// How many documents it has.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether it has no document.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// A change stream's position after the documents.
    pub fn resume_token(&self) -> Option<&RawDocument> {
        let cursor = self.reply.get_document("cursor").ok()?;
        cursor.get_document("postBatchResumeToken").ok()
    }

    /// A change stream has given every event before this time.
    pub fn reached(&self) -> Option<ClusterTime> {
        ClusterTime::of_resume_token(self.resume_token()?.get_str("_data").ok()?)
    }

    /// The server's clock when it replied.
    pub(crate) fn operation_time(&self) -> Option<bson::Timestamp> {
        self.reply.get_timestamp("operationTime").ok()
    }

    /// The size of the documents together.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

fn list(reply: &RawDocument) -> bson::error::Result<&RawArray> {
    let cursor = reply.get_document("cursor")?;
    cursor.get_array("nextBatch").or_else(|_| cursor.get_array("firstBatch"))
}
