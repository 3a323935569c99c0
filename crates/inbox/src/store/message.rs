//! A stored message, and a worker's claim on it.

use std::collections::HashMap;
use std::time::SystemTime;

use bson::{DateTime, Document, RawBsonRef, RawDocument, Uuid, doc};

use super::schema::INFLIGHT;
use crate::access::time;
use crate::{FORMAT, SequenceId};

/// A message as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredMessage {
    /// Its sequence id.
    pub id: SequenceId,
    /// The name that it was appended under.
    pub event: String,
    /// The payload. A stored null is empty.
    pub data: Vec<u8>,
    /// When it was appended.
    pub timestamp: SystemTime,
    /// How many earlier claims were nacked or expired.
    pub retry_count: u32,
    /// For a dead message, why it died.
    pub dead_reason: Option<String>,
}

/// The right to settle one message. It ends when it is settled or extended, or when a fetch finds
/// it expired. Dropping it leaves the message to expire.
#[derive(Clone, Debug)]
pub struct Claim {
    message: StoredMessage,
    pub(super) fence: Fence,
    #[cfg(feature = "opentelemetry")]
    pub(super) trace: dispatcher_trace::TraceContext,
}

/// A worker of the Go package takes a message over without touching the token, so the time of the
/// claim is a part of the fence too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fence {
    pub(super) token: Uuid,
    pub(super) inflight_at: DateTime,
}

impl StoredMessage {
    /// Reads what it can. Only a document whose `_id` is no ObjectId gives nothing.
    pub(super) fn read(stored: &RawDocument) -> Option<Self> {
        let retry_count = whole_number(stored, "retry_count").unwrap_or(0);
        Some(Self {
            id: SequenceId(stored.get_object_id("_id").ok()?),
            event: stored.get_str("event_name").unwrap_or_default().to_owned(),
            data: payload(stored).unwrap_or_default().to_vec(),
            timestamp: time(stored.get_datetime("timestamp").ok()),
            retry_count: retry_count.clamp(0, u32::MAX.into()) as u32,
            dead_reason: stored.get_str("dead_reason").ok().map(Into::into),
        })
    }
}

impl Claim {
    /// The message.
    pub fn message(&self) -> &StoredMessage {
        &self.message
    }

    /// The message's id.
    pub fn id(&self) -> SequenceId {
        self.message.id
    }

    /// Reads a document that has just been claimed, or says why no worker can be given it.
    pub(super) fn read(stored: &RawDocument, token: Uuid) -> Result<Self, &'static str> {
        if whole_number(stored, "format").is_some_and(|format| format > FORMAT.into()) {
            return Err("it was written in a newer format");
        }
        let inflight_at = stored.get_datetime("inflight_at").map_err(|_| "it is malformed")?;
        payload(stored).ok_or("its data is not binary")?;
        let message = StoredMessage::read(stored).ok_or("its _id is not an ObjectId")?;
        Ok(Self {
            message,
            fence: Fence { token, inflight_at },
            #[cfg(feature = "opentelemetry")]
            trace: dispatcher_trace::TraceContext::read(|name| stored.get_str(name).ok()),
        })
    }

    /// Matches the message while this claim holds.
    pub(super) fn filter(&self) -> Document {
        let Fence { token, inflight_at } = self.fence;
        doc! { "_id": self.id().0, "status": INFLIGHT, "claim": token, "inflight_at": inflight_at }
    }
}

/// Matches each message that still has its claim's fence, and one of `statuses`.
pub(super) fn fenced(claims: &[Claim], statuses: &[&str]) -> Document {
    let mut groups: HashMap<Fence, Vec<_>> = HashMap::new();
    for claim in claims {
        groups.entry(claim.fence).or_default().push(claim.id().0);
    }
    let branch = |(Fence { token, inflight_at }, ids): (_, Vec<_>)| {
        doc! { "_id": { "$in": ids }, "claim": token, "inflight_at": inflight_at }
    };
    // With the ids outside the branches too, the hinted index is read as points and not whole.
    let ids: Vec<_> = claims.iter().map(|claim| claim.id().0).collect();
    let branches: Vec<_> = groups.into_iter().map(branch).collect();
    doc! { "_id": { "$in": ids }, "$or": branches, "status": { "$in": statuses } }
}

pub(super) fn whole_number(document: &RawDocument, key: &str) -> Option<i64> {
    dispatcher_mongo_link::whole_number(&document.get(key).ok()??.try_into().ok()?)
}

/// Go's driver reads a string into a byte slice too.
fn payload(stored: &RawDocument) -> Option<&[u8]> {
    match stored.get("data").ok()? {
        None | Some(RawBsonRef::Null) => Some(&[]),
        Some(RawBsonRef::Binary(binary)) => Some(binary.bytes),
        Some(RawBsonRef::String(text)) => Some(text.as_bytes()),
        Some(_) => None,
    }
}
