//! Claiming messages.

use std::sync::PoisonError;
use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf, Uuid, doc};
use dispatcher_mongo_link::{check_write_errors, error_code};
use futures_util::TryStreamExt;
use mongodb::Collection;
use mongodb::error::Error as DriverError;
use mongodb::options::{Hint, ReturnDocument};
use tokio::time::Instant;

use super::schema::{self, DEAD, INFLIGHT, PENDING, by_id};
use super::{Claim, MessageStore};
use crate::access::millis;
use crate::limits::check_event;
use crate::{Error, MAX_BATCH};

const MAX_BATCH_BYTES: usize = 16 << 20;
const MAX_TIME_EXPIRED: i32 = 50;
/// A sweep waits for any open transaction on a message, and a crashed worker's stays open for a
/// minute. So a sweep gives up after this long, and the next comes only after [`SWEEP_PAUSE`].
const SWEEP_LIMIT: Duration = Duration::from_millis(500);
const SWEEP_PAUSE: Duration = Duration::from_secs(2);

impl MessageStore {
    /// Claims the oldest message of `event` that is due, if there is one.
    ///
    /// If this fails or is cancelled, a message may stay claimed until that claim expires.
    pub async fn fetch(&self, event: &str) -> Result<Option<Claim>, Error> {
        check_event(event)?;
        self.check_settings()?;
        let fetch = self.access.call("fetch a message", async |messages| {
            self.sweep(&messages, event).await?;
            let raw = messages.clone_with_type::<RawDocumentBuf>();
            loop {
                let token = Uuid::new();
                let claimed = (raw.find_one_and_update(ready(event), schema::claim(token)))
                    .sort(fetch_order())
                    .hint(Hint::Keys(schema::pending_by_due_time()))
                    .return_document(ReturnDocument::After);
                let Some(stored) = claimed.await? else { return Ok(None) };
                if let Some(claim) = accept(&messages, &stored, token).await? {
                    return Ok(Some(claim));
                }
            }
        });
        fetch.await
    }

    /// Claims up to `limit` messages, oldest first, and at most [`MAX_BATCH`] or 16 MiB. Other
    /// workers may take some of them first, but the batch is empty only if none is due.
    pub async fn fetch_batch(&self, event: &str, limit: usize) -> Result<Vec<Claim>, Error> {
        check_event(event)?;
        self.check_settings()?;
        let fetch = self.access.call("fetch messages", async |messages| {
            self.sweep(&messages, event).await?;
            let mut claims = Vec::new();
            while claims.is_empty() {
                let index = schema::pending_by_due_time();
                let ids = first_ids(&messages, ready(event), fetch_order(), index, limit).await?;
                if ids.is_empty() {
                    break;
                }
                let token = Uuid::new();
                let mut still_ready = ready(event);
                still_ready.insert("_id", doc! { "$in": &ids });
                let claim = messages.update_many(still_ready, schema::claim(token)).hint(by_id());
                if claim.await?.matched_count == 0 {
                    continue;
                }
                let claimed = doc! { "_id": { "$in": ids }, "status": INFLIGHT, "claim": token };
                for stored in read_all(&messages, claimed).await? {
                    claims.extend(accept(&messages, &stored, token).await?);
                }
            }
            claims.sort_by_key(|claim| (claim.message().timestamp, claim.id()));
            Ok(claims)
        });
        fetch.await
    }

    /// How long it is until the next sweep may run.
    pub(super) fn sweep_pause(&self) -> Duration {
        let timed_out = *self.sweep_timed_out.lock().unwrap_or_else(PoisonError::into_inner);
        timed_out.map_or(Duration::ZERO, |time| SWEEP_PAUSE.saturating_sub(time.elapsed()))
    }

    /// Makes ready the messages whose delay has passed or whose claim has expired. Choosing among
    /// all three kinds at once would sort them all at every fetch.
    async fn sweep(&self, messages: &Collection<Document>, event: &str) -> Result<(), DriverError> {
        if !self.sweep_pause().is_zero() {
            return Ok(());
        }
        let expiry = doc! { "$subtract": ["$$NOW", millis(self.visibility_timeout)] };
        let command = doc! {
            "update": messages.name(),
            "updates": [
                {
                    "q": {
                        "event_name": event, "status": PENDING, "due_at": { "$ne": null },
                        "$expr": { "$lte": ["$due_at", "$$NOW"] },
                    },
                    "u": { "$unset": { "due_at": "" } },
                    "hint": schema::pending_by_due_time(),
                    "multi": true,
                },
                {
                    "q": {
                        "event_name": event, "status": INFLIGHT,
                        "$expr": { "$lte": ["$inflight_at", expiry] },
                    },
                    "u": schema::release(self.max_attempts, "its last claim expired", None),
                    "hint": schema::inflight_by_age(),
                    "multi": true,
                },
            ],
            // A sweep that a failover undoes is simply made again.
            "writeConcern": { "w": 1 },
            "maxTimeMS": millis(SWEEP_LIMIT),
        };
        let reply = self.access.database(messages.client()).run_command(command).await;
        match reply.and_then(check_write_errors) {
            Err(error) if error_code(&error) == Some(MAX_TIME_EXPIRED) => {
                *self.sweep_timed_out.lock().unwrap_or_else(PoisonError::into_inner) =
                    Some(Instant::now());
            }
            outcome => drop(outcome?),
        }
        Ok(())
    }
}

/// The ids of the first matches, as many as fit `limit` and the limits of any batch.
pub(super) async fn first_ids(
    messages: &Collection<Document>,
    filter: Document,
    sort: Document,
    index: Document,
    limit: usize,
) -> Result<Vec<Bson>, DriverError> {
    let mut ids = Vec::new();
    // To MongoDB a limit of 0 is none.
    if limit == 0 {
        return Ok(ids);
    }
    let find = messages.find(filter).sort(sort).hint(Hint::Keys(index));
    let find = find.projection(doc! { "size": { "$bsonSize": "$$ROOT" } });
    let limit = limit.min(MAX_BATCH) as u32;
    let mut cursor = find.limit(limit.into()).batch_size(limit + 1).await?;
    let mut bytes = 0;
    while let Some(mut found) = cursor.try_next().await? {
        bytes += found.get_i32("size").unwrap_or(0) as usize;
        if bytes > MAX_BATCH_BYTES && !ids.is_empty() {
            break;
        }
        ids.extend(found.remove("_id"));
    }
    Ok(ids)
}

/// The documents that a filter on at most one batch of ids matches.
pub(super) async fn read_all(
    messages: &Collection<Document>,
    filter: Document,
) -> Result<Vec<RawDocumentBuf>, DriverError> {
    let raw = messages.clone_with_type();
    raw.find(filter).hint(by_id()).batch_size(MAX_BATCH as u32 + 1).await?.try_collect().await
}

/// A document that cannot be read is set aside as dead, so that it holds up no other.
async fn accept(
    messages: &Collection<Document>,
    stored: &RawDocumentBuf,
    token: Uuid,
) -> Result<Option<Claim>, DriverError> {
    let reason = match Claim::read(stored, token) {
        // A Go worker's nack is not fenced, and can bring back a message whose effect is committed.
        Ok(claim) if stored.get_bool("completed").unwrap_or(false) => {
            messages.update_one(claim.filter(), vec![schema::ack()]).hint(by_id()).await?;
            return Ok(None);
        }
        Ok(claim) => return Ok(Some(claim)),
        Err(reason) => reason,
    };
    let id = stored.get("_id")?.map_or(Ok(Bson::Null), Bson::try_from)?;
    tracing::warn!(%id, "a message in {} is dead, because {reason}", messages.namespace());
    let mark_dead = doc! {
        "$set": { "status": DEAD, "dead_reason": reason },
        "$unset": { "claim": "", "inflight_at": "" },
    };
    messages.update_one(doc! { "_id": { "$eq": id }, "claim": token }, mark_dead).await?;
    Ok(None)
}

fn ready(event: &str) -> Document {
    doc! { "event_name": event, "status": PENDING, "due_at": null }
}

/// The index's own order, so that nothing is sorted. `due_at` is null in every match.
fn fetch_order() -> Document {
    doc! { "due_at": 1, "timestamp": 1, "_id": 1 }
}
