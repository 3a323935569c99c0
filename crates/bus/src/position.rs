//! A message's place in a RabbitMQ stream.

use uuid::Uuid;

/// A message's place in a [`Stream`](crate::Stream).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamPosition {
    /// The broker's number for the message. Offsets rise, and may have gaps.
    pub offset: u64,
    /// A hash of the message's id and body. It tells the message from another at the same offset,
    /// in a stream that was created again or restored.
    pub digest: u64,
}

/// What a [`Middleware`](crate::Middleware) has saved of a subscription's progress in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SavedPosition {
    /// This middleware saves no positions.
    Unsupported,
    /// It has none for the stream yet.
    Missing,
    /// The last message that was handled.
    At(StreamPosition),
}

impl StreamPosition {
    /// A position from its saved fields.
    pub fn new(offset: u64, digest: u64) -> Self {
        Self { offset, digest }
    }

    /// Digests are stored, so the way to compute them must not change.
    pub(crate) fn of(offset: u64, id: &str, body: &[u8]) -> Self {
        let of_id = Uuid::new_v5(&Uuid::NAMESPACE_OID, id.as_bytes());
        Self { offset, digest: Uuid::new_v5(&of_id, body).as_u64_pair().0 }
    }
}
