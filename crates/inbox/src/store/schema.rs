//! The statuses, the indexes, and the updates that more than one operation makes.

use bson::{Bson, Document, doc};
use mongodb::options::Hint;

use crate::layout::{Index, Layout};

pub(super) const PENDING: &str = "pending";
pub(super) const INFLIGHT: &str = "inflight";
pub(super) const ACKED: &str = "acked";
pub(super) const DEAD: &str = "dead";

pub(super) fn layout() -> Layout {
    let with_key = Index::partial(by_dedup_key(), doc! { "dedup_key": { "$exists": true } });
    Layout {
        required: vec![
            // The Go package's three.
            Index::new(by_status()).hinted(),
            Index::new(doc! { "event_name": 1, "_id": 1 }),
            Index::new(doc! { "status": 1, "inflight_at": 1 }),
            Index::partial(pending_by_due_time(), doc! { "status": PENDING }).hinted(),
            Index::partial(inflight_by_age(), doc! { "status": INFLIGHT }).hinted(),
            Index { is_unique: true, ..with_key.hinted() },
        ],
        expiring: Some(Index::partial(doc! { "acked_at": 1 }, doc! { "status": ACKED })),
        fields: &["_id", "event_name", "data", "status", "timestamp", "retry_count", "format"],
        optional_fields: &[
            "inflight_at",
            "acked_at",
            "claim",
            "extended_at",
            "completed",
            "due_at",
            "dedup_key",
            "dead_reason",
            "traceparent",
            "tracestate",
        ],
        distinct_fields: &["data"],
        allows_collation: false,
        allows_sharding: false,
    }
}

pub(super) fn by_id() -> Hint {
    Hint::Keys(doc! { "_id": 1 })
}

pub(super) fn by_status() -> Document {
    doc! { "event_name": 1, "status": 1, "timestamp": 1 }
}

pub(super) fn by_dedup_key() -> Document {
    doc! { "event_name": 1, "dedup_key": 1 }
}

/// Ready messages have no `due_at`, so they come first, and a fetch never steps over delayed ones.
pub(super) fn pending_by_due_time() -> Document {
    doc! { "event_name": 1, "due_at": 1, "timestamp": 1, "_id": 1 }
}

pub(super) fn inflight_by_age() -> Document {
    doc! { "event_name": 1, "inflight_at": 1 }
}

/// Ends a claim as a failed attempt. The message is due at `due_at`, or dead at the limit.
pub(super) fn release(max_attempts: u32, reason: &str, due_at: Option<Bson>) -> Vec<Document> {
    // A count that another program has corrupted must not make every sweep fail.
    let count = doc! { "input": "$retry_count", "to": "long", "onError": 0, "onNull": 0 };
    let exhausted = doc! { "$gte": ["$retry_count", i64::from(max_attempts)] };
    vec![
        doc! { "$set": { "retry_count": { "$add": [{ "$convert": count }, 1] } } },
        doc! { "$set": {
            "status": { "$cond": [&exhausted, DEAD, PENDING] },
            "dead_reason": { "$cond": [&exhausted, reason, "$$REMOVE"] },
            "due_at": { "$cond": [&exhausted, "$$REMOVE", due_at.unwrap_or_else(|| "$$REMOVE".into())] },
        } },
        doc! { "$unset": ["inflight_at", "extended_at", "claim"] },
    ]
}

/// Repeating it changes nothing.
pub(super) fn ack() -> Document {
    let first = doc! { "$ne": ["$status", ACKED] };
    doc! { "$set": { "status": ACKED, "acked_at": { "$cond": [first, "$$NOW", "$acked_at"] } } }
}

/// Starts a claim.
pub(super) fn claim(token: bson::Uuid) -> Vec<Document> {
    vec![doc! { "$set": { "status": INFLIGHT, "inflight_at": "$$NOW", "claim": token } }]
}
