//! The checkpoint document. docs/formats.md describes it.

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::{Fault, ResumeState};
use serde::Deserialize;

use crate::node;

pub(crate) const FORMAT: i32 = 2;

/// The document as read, with the server's time at that moment.
pub(crate) struct Stored {
    pub(crate) document: Document,
    pub(crate) now: DateTime,
}

/// What a checkpoint is about. Using it for anything else would skip commits.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct Feed {
    pub(crate) collection: String,
    pub(crate) exchange: String,
}

/// Why a document cannot be used.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// With the time up to which that feed has delivered.
    OtherFeed(Feed, Option<DateTime>),
    Newer(i64),
    Unreadable(String),
}

#[derive(Deserialize)]
struct Ours {
    feed: Option<Feed>,
    state: Option<ResumeState>,
}

impl Stored {
    /// Where the feed stands, after any move by the Node tool.
    pub(crate) fn state(&self, feed: Option<&Feed>) -> Result<Option<ResumeState>, Refusal> {
        let Some(ours) = self.document.get("dispatcherd") else {
            return node::adopt(&self.document, None);
        };
        match self.number("format") {
            Some(format) if (1..=i64::from(FORMAT)).contains(&format) => {}
            Some(format) if format > i64::from(FORMAT) => return Err(Refusal::Newer(format)),
            _ => {
                return Err(Refusal::Unreadable("dispatcherd.format is not a known format".into()));
            }
        }
        let ours: Ours = bson::deserialize_from_bson(ours.clone())
            .map_err(|error| Refusal::Unreadable(error.to_string()))?;
        match ours.feed {
            Some(theirs) if feed.is_some_and(|feed| *feed != theirs) => {
                Err(Refusal::OtherFeed(theirs, ours.state.and_then(|state| state.progress.time())))
            }
            _ => node::adopt(&self.document, ours.state),
        }
    }

    /// Like the lease, it is read even from a refused document, which a reset must fence.
    pub(crate) fn epoch(&self) -> i64 {
        self.number("epoch").unwrap_or(0)
    }

    /// The instance that took the lease last, whether or not it has expired.
    pub(crate) fn instance(&self) -> Option<&str> {
        self.lease()?.get_str("instance").ok()
    }

    /// The owner and the expiry of a lease that has not ended.
    pub(crate) fn live_lease(&self) -> Option<(&str, DateTime)> {
        let lease = self.lease()?;
        let expiry = *lease.get_datetime("expiresAt").ok()?;
        (expiry > self.now).then(|| (lease.get_str("owner").unwrap_or("unknown"), expiry))
    }

    fn lease(&self) -> Option<&Document> {
        self.document.get_document("dispatcherd").ok()?.get_document("lease").ok()
    }

    fn number(&self, field: &str) -> Option<i64> {
        match self.document.get_document("dispatcherd").ok()?.get(field)? {
            Bson::Int32(number) => Some((*number).into()),
            Bson::Int64(number) => Some(*number),
            // Shells and export tools turn integers into doubles.
            Bson::Double(number) if number.fract() == 0.0 => Some(*number as i64),
            _ => None,
        }
    }
}

impl Refusal {
    pub(crate) fn into_fault(self, place: impl std::fmt::Display) -> Fault {
        let reset = "run `dispatcherd checkpoint reset --to <time>` to replace it";
        let (why, fix) = match self {
            Self::OtherFeed(Feed { collection, exchange }, time) => {
                // That feed may have held its messages for long before it stopped.
                let time = time.and_then(|time| time.try_to_rfc3339_string().ok());
                let or_time = time.map_or_else(String::new, |time| {
                    format!(", or a time well before that feed's position, which is {time}")
                });
                (
                    format!(
                        "belongs to the feed from collection {collection:?} to exchange {exchange:?}"
                    ),
                    format!(
                        "give this feed a checkpoint_key of its own, or {reset}; to skip no commit, \
                         start at \"beginning\"{or_time}"
                    ),
                )
            }
            Self::Newer(format) => (
                format!("has format {format}, and this release reads formats 1 and {FORMAT}"),
                format!("run the newer release that wrote it, or {reset}"),
            ),
            Self::Unreadable(why) => (
                format!("is unreadable: {why}"),
                format!("check resume_collection and checkpoint_key, or {reset}"),
            ),
        };
        Fault::fatal(format!("{place} {why}"))
            .with_fix(fix)
            .with_summary("its checkpoint cannot be used")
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
    vec![doc! { "$set": fields }]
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
