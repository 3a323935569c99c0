//! An operator's calls: counting, purging and reviving messages.

use std::time::Duration;

use bson::{RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::options::Hint;

use super::fetch::{first_ids, read_all};
use super::message::whole_number;
use super::schema::{self, ACKED, DEAD, INFLIGHT, PENDING};
use super::{MessageStore, StoredMessage};
use crate::access::millis;
use crate::limits::check_event;
use crate::{Error, SequenceId};

/// How many messages have each status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Waiting, with or without a delay.
    pub pending: u64,
    /// Claimed, including expired claims that no fetch has ended yet.
    pub inflight: u64,
    /// Done.
    pub acked: u64,
    /// Out of attempts, or unreadable.
    pub dead: u64,
    /// All of them.
    pub total: u64,
}

impl MessageStore {
    /// Counts the messages of one event or of all. It reads an index entry for each.
    pub async fn stats(&self, event: Option<&str>) -> Result<Stats, Error> {
        event.map(check_event).transpose()?;
        let pipeline = [
            doc! { "$match": event.map(|event| doc! { "event_name": event }).unwrap_or_default() },
            doc! { "$group": { "_id": "$status", "count": { "$sum": 1 } } },
        ];
        let count = self.access.maintain("count messages", async |messages| {
            let groups = messages.aggregate(pipeline).hint(Hint::Keys(schema::by_status()));
            let mut groups = groups.with_type::<RawDocumentBuf>().await?;
            let mut stats = Stats::default();
            while let Some(group) = groups.try_next().await? {
                let count = whole_number(&group, "count").unwrap_or(0).unsigned_abs();
                stats.total += count;
                match group.get_str("_id") {
                    Ok(PENDING) => stats.pending = count,
                    Ok(INFLIGHT) => stats.inflight = count,
                    Ok(ACKED) => stats.acked = count,
                    Ok(DEAD) => stats.dead = count,
                    _ => {}
                }
            }
            Ok(stats)
        });
        count.await
    }

    /// Deletes every event's messages that were acked at least `age` ago, and says how many.
    pub async fn purge(&self, age: Duration) -> Result<u64, Error> {
        let old = doc! {
            "status": ACKED,
            "acked_at": { "$type": "date" },
            "$expr": { "$lte": ["$acked_at", { "$subtract": ["$$NOW", millis(age)] }] },
        };
        let purge = self
            .access
            .maintain("purge messages", async |messages| messages.delete_many(old).await);
        Ok(purge.await?.deleted_count)
    }

    /// Up to `limit` dead messages of `event`, by id, and at most [`MAX_BATCH`](crate::MAX_BATCH)
    /// or 16 MiB. For the next page, pass the last id as `after`.
    pub async fn list_dead(
        &self,
        event: &str,
        after: Option<SequenceId>,
        limit: usize,
    ) -> Result<Vec<StoredMessage>, Error> {
        check_event(event)?;
        let ids = after.map_or_else(|| doc! { "$type": "objectId" }, |id| doc! { "$gt": id.0 });
        let dead = doc! { "event_name": event, "status": DEAD, "_id": ids };
        let list = self.access.maintain("list dead messages", async |messages| {
            let (order, index) = (doc! { "_id": 1 }, schema::by_status());
            let ids = first_ids(&messages, dead, order, index, limit).await?;
            read_all(&messages, doc! { "_id": { "$in": ids } }).await
        });
        let mut dead: Vec<_> =
            list.await?.iter().filter_map(|it| StoredMessage::read(it)).collect();
        dead.sort_by_key(|message| message.id);
        Ok(dead)
    }

    /// Makes a dead message due, at its old position and with its count of attempts reset.
    pub async fn revive(&self, id: SequenceId) -> Result<(), Error> {
        let update = vec![
            doc! { "$set": { "status": PENDING, "retry_count": 0 } },
            doc! { "$unset": ["dead_reason", "due_at"] },
        ];
        let filter = doc! { "status": DEAD };
        self.update_one("revive a message", id, filter, update, Error::not_dead).await
    }

    /// The operator's override: acks a message in any status, with no claim and no effect. A
    /// worker that holds it is refused afterwards.
    pub async fn force_ack(&self, id: SequenceId) -> Result<(), Error> {
        let update = vec![schema::ack(), doc! { "$unset": ["claim", "due_at", "dead_reason"] }];
        self.update_one("ack a message", id, doc! {}, update, Error::unknown_id).await
    }
}
