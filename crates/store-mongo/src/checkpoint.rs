//! The checkpoint document. docs/reference/formats.md describes it.

use std::fmt::Display;
use std::time::Duration;

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::{Control, Fault, Halt, Report, ResumeState, SnapshotRequest};
use dispatcher_mongo_link::whole_number;
use serde::Deserialize;
use uuid::Uuid;

use crate::identity::Feed;
use crate::node;

pub(crate) const FORMAT: i32 = 2;
const MAX_LEASE: Duration = Duration::from_secs(365 * 24 * 3600);

/// The document as read, with the server's time at that moment.
pub(crate) struct Stored {
    pub(crate) document: Document,
    pub(crate) now: DateTime,
    /// For a shared lease, the expiry in its instance's document, if that exists.
    pub(crate) holder_expiry: Option<DateTime>,
}

/// Why a document gives no state.
#[derive(Debug, PartialEq)]
pub(crate) struct Unreadable {
    /// The end of a sentence that begins with the checkpoint.
    pub(crate) cause: String,
    pub(crate) fix: &'static str,
}

/// The document's field `dispatcherd`.
#[derive(Default, Deserialize)]
struct OwnFields {
    #[serde(rename = "feed")]
    _feed: Option<Feed>,
    state: Option<ResumeState>,
}

impl Stored {
    /// For a reader that does not ask whether the lease has ended.
    pub(crate) fn undated(document: Document) -> Self {
        Self { document, now: DateTime::MIN, holder_expiry: None }
    }

    /// Where its feed stands, after any move by the Node tool.
    pub(crate) fn state(&self) -> Result<Option<ResumeState>, Unreadable> {
        let unreadable = |why: &dyn Display| Unreadable {
            cause: format!("is unreadable: {why}"),
            fix: "check resume_collection and checkpoint_key (in queryd, registry.state_collection)",
        };
        let ours = match (self.document.get("dispatcherd"), self.number("format")) {
            (None, _) => OwnFields::default(),
            (Some(ours), Some(format)) if (1..=FORMAT.into()).contains(&format) => {
                bson::deserialize_from_bson(ours.clone()).map_err(|error| unreadable(&error))?
            }
            (_, Some(format)) if format > FORMAT.into() => {
                return Err(Unreadable {
                    cause: format!(
                        "has format {format}, and this release reads formats 1 and {FORMAT}"
                    ),
                    fix: "run the newer release that wrote it",
                });
            }
            _ => return Err(unreadable(&"dispatcherd.format is not a known format")),
        };
        node::adopt(&self.document, ours.state).map_err(|why| unreadable(&why))
    }

    /// Whether dispatcherd has saved a position in it.
    pub(crate) fn has_own_state(&self) -> bool {
        self.own("state").is_some()
    }

    pub(crate) fn feed(&self) -> Option<Feed> {
        bson::deserialize_from_bson(self.own("feed")?.clone()).ok()
    }

    pub(crate) fn halt(&self) -> Option<Halt> {
        bson::deserialize_from_bson(self.own("halt")?.clone()).ok()
    }

    pub(crate) fn report(&self) -> Option<Report> {
        bson::deserialize_from_bson(self.own("report")?.clone()).ok()
    }

    pub(crate) fn control(&self) -> Control {
        Control {
            is_paused: self.own("paused") == Some(&Bson::Boolean(true)),
            retry: self.own("retry").and_then(Bson::as_str).map(str::to_owned),
            owner: self.live_lease().map(|(owner, _)| owner.to_owned()),
            successor: self.successor().map(str::to_owned),
        }
    }

    /// The owner for whom the next lease is reserved.
    pub(crate) fn successor(&self) -> Option<&str> {
        let handover = self.own("handover")?.as_document()?;
        handover
            .get_str("to")
            .ok()
            .filter(|_| handover.get_datetime("until").is_ok_and(|it| *it > self.now))
    }

    /// The database and collection that have taken the checkpoint over.
    pub(crate) fn moved_to(&self) -> Option<&str> {
        self.own("movedTo")?.as_str()
    }

    /// Whether a feed has run with it, and has not moved it since.
    pub(crate) fn is_in_use(&self) -> bool {
        self.epoch() > 0 && self.moved_to().is_none()
    }

    pub(crate) fn requests(&self) -> Vec<SnapshotRequest> {
        let stored = self.own("snapshotRequests").cloned();
        stored.and_then(|list| bson::deserialize_from_bson(list).ok()).unwrap_or_default()
    }

    /// Like the lease, the epoch is read even from a refused document, which a reset must fence.
    pub(crate) fn epoch(&self) -> i64 {
        self.number("epoch").unwrap_or(0)
    }

    /// The instance that took the lease last, whether or not it has expired.
    pub(crate) fn instance(&self) -> Option<&str> {
        self.lease()?.get_str("instance").ok()
    }

    /// The instance whose own lease stands for this one, unless it has released the feed.
    pub(crate) fn shared_holder(&self) -> Option<&str> {
        self.instance()
            .filter(|_| self.lease().is_some_and(|it| it.get_bool("shared").unwrap_or(false)))
    }

    /// The owner and the expiry of a lease that has not ended.
    pub(crate) fn live_lease(&self) -> Option<(&str, DateTime)> {
        let lease = self.lease()?;
        let expiry = self.holder_expiry.or(lease.get_datetime("expiresAt").ok().copied())?;
        self.last_owner().zip((expiry > self.now).then_some(expiry))
    }

    pub(crate) fn last_owner(&self) -> Option<&str> {
        Some(self.lease()?.get_str("owner").unwrap_or("unknown"))
    }

    fn lease(&self) -> Option<&Document> {
        self.own("lease")?.as_document()
    }

    fn number(&self, field: &str) -> Option<i64> {
        whole_number(self.own(field)?)
    }

    pub(crate) fn own(&self, field: &str) -> Option<&Bson> {
        self.document.get_document("dispatcherd").ok()?.get(field)
    }
}

/// The update stages that start an epoch. `lease` is an expression.
pub(crate) fn begin_epoch(epoch: i64, feed: Option<&Feed>, lease: Bson) -> Vec<Document> {
    let mut fields = doc! { "dispatcherd.format": FORMAT, "dispatcherd.epoch": epoch };
    if let Some(Feed { collection, exchange }) = feed {
        let feed = doc! { "collection": collection, "exchange": exchange };
        fields.insert("dispatcherd.feed", doc! { "$literal": feed });
    }
    fields.insert("dispatcherd.lease", lease);
    vec![
        doc! { "$set": fields },
        doc! { "$unset": ["dispatcherd.halt", "dispatcherd.report", "dispatcherd.handover"] },
    ]
}

/// The expression for the time at which a lease of `ttl` ends.
pub(crate) fn expiry(ttl: Duration) -> Document {
    doc! { "$add": ["$$NOW", ttl.min(MAX_LEASE).as_millis() as i64] }
}

/// The update that releases a lease.
pub(crate) fn end_lease() -> Document {
    doc! {
        "$set": { "dispatcherd.lease.expiresAt": Bson::Null },
        "$unset": { "dispatcherd.lease.shared": true },
    }
}

/// The update stage that asks the instances to start a halted feed again.
pub(crate) fn retry() -> Document {
    doc! { "$set": { "dispatcherd.retry": Uuid::new_v4().to_string() } }
}

/// The name under which this process holds leases.
pub fn owner_name() -> String {
    format!("{}:{}", gethostname::gethostname().display(), std::process::id())
}

/// The update stage that gives the document the two fields without which the Node tool refuses it.
pub(crate) fn write_identity(identity: &str) -> Document {
    doc! { "$set": { "feed": { "$literal": identity }, "updatedAt": "$$NOW" } }
}

/// The update stages that store `state`, for us and for the Node tool.
pub(crate) fn write_state(state: &ResumeState) -> Result<Vec<Document>, Fault> {
    let ours = bson::serialize_to_bson(state)
        .map_err(|error| Fault::fatal(format!("cannot encode the checkpoint: {error}")))?;
    let (position, last_token) = node::mirror(state);
    Ok(vec![
        doc! { "$set": {
            "changeStreamToken": { "$literal": position },
            "lastCommitToken": { "$literal": last_token },
            "updatedAt": "$$NOW",
            "dispatcherd.state": { "$literal": ours },
        } },
        doc! { "$unset": node::LATER_FIELDS.as_slice() },
    ])
}

#[cfg(test)]
mod tests {
    use bson::Timestamp;
    use dispatcher_testkit::Mutator;

    use super::*;
    use crate::node::mirror;

    const TOKEN: &str = "01a2ab25-b0ba-731c-9a25-e28ed2588c0a";

    fn read(document: Document) -> Result<Option<ResumeState>, Unreadable> {
        Stored::undated(document).state()
    }

    fn originals() -> [Document; 5] {
        let (ts, updated) = (Timestamp { time: 5, increment: 1 }, DateTime::from_millis(9000));
        let replay = doc! {
            "phase": "replay",
            "boundary": { "time": { "seconds": 5, "increment": 1 }, "point": { "kind": "entry", "term": 2 } },
            "since": 77,
            "scan": { "ceiling": TOKEN, "cursor": { "by": "token", "token": TOKEN } },
        };
        let state =
            doc! { "format": 1, "version": { "epoch": 1, "revision": 2 }, "progress": replay };
        [
            serde_json::from_str(include_str!("../tests/it/checkpoint-1.json")).unwrap(),
            serde_json::from_str(include_str!("../tests/it/checkpoint-2.json")).unwrap(),
            doc! { "lastCommitToken": TOKEN, "dispatcherd": { "format": 1, "state": state } },
            doc! { "changeStreamToken": { "ts": ts }, "lastCommitToken": TOKEN, "updatedAt": updated },
            doc! { "version": 1, "primary": { "kind": "oplog", "ts": ts }, "recovery": { "lower": TOKEN } },
        ]
    }

    #[test]
    fn a_damaged_checkpoint_is_refused_or_gives_a_state_that_can_be_saved_and_read_again() {
        let mut mutator = Mutator::new(1);
        let (mut accepted, mut refused) = (0, 0);
        for original in originals().iter().cycle().take(8000) {
            match read(mutator.document(original)) {
                Ok(Some(state)) => {
                    let (position, last_token) = mirror(&state);
                    let ours = bson::serialize_to_bson(&state).unwrap();
                    let saved = doc! {
                        "changeStreamToken": position,
                        "lastCommitToken": last_token,
                        "dispatcherd": { "format": FORMAT, "state": ours },
                    };
                    assert_eq!(read(saved), Ok(Some(state)));
                    accepted += 1;
                }
                Ok(None) => {}
                Err(_) => refused += 1,
            }
        }
        assert!(accepted > 500 && refused > 500, "{accepted} accepted, {refused} refused");
    }
}
