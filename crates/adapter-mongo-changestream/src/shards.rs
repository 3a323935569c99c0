//! Proof that each shard's oplog is the one that a position was read from.
//!
//! A removed shard takes its oplog with it, and a restored one starts a new oplog, and in neither
//! case need the server say so. A router shows no shard's replica set id. It does let a change
//! stream be sent to one shard, which either still has an event that it had before, or has rolled
//! past that event. An oplog that has rolled is one that the server checks by itself.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bson::{Timestamp, doc};
use dispatcher_core::{ClusterTime, Fault, Shard};
use dispatcher_mongo_link::{Cursor, LinkError, MongoLink};

use crate::watch::Watch;

const HISTORY_LOST: i32 = 286;
/// Earlier than any oplog.
const EARLIEST: ClusterTime = ClusterTime { seconds: 1, increment: 0 };
/// The wait begins once the shard has searched to the end of its oplog.
const WAIT: Duration = Duration::from_millis(100);
const ACTION: &str = "list the shards";

#[derive(Debug)]
pub(crate) struct Shards {
    link: MongoLink,
    cursor: Cursor,
}

/// What a shard's oplog has first, from some time on.
enum First {
    /// It no longer reaches back to that time.
    Rolled,
    Event {
        time: ClusterTime,
        is_creation: bool,
    },
    Nothing,
}

impl Shards {
    pub(crate) fn new(link: &MongoLink, cursor: Cursor) -> Self {
        Self { link: link.clone(), cursor }
    }

    /// The shards as they are now, or proof that those `known` to a position have changed.
    pub(crate) async fn verify(
        &mut self,
        watch: &Watch,
        known: Option<&[Shard]>,
    ) -> Result<Arc<[Shard]>, Fault> {
        let mut shards = self.list(watch, known.unwrap_or_default()).await?;
        for shard in &mut shards {
            let is_intact = match shard.oplog_mark {
                Some(mark) => match self.first(watch, &shard.name, mark).await? {
                    First::Rolled => true,
                    First::Event { time, .. } => time == mark,
                    First::Nothing => false,
                },
                None if !shard.has_data => true,
                // Data that has come to the shard since the position must have come by its oplog.
                None => {
                    self.mark(watch, shard).await?
                        || known.is_none_or(|known| had_data(known, shard))
                }
            };
            if !is_intact {
                return Err(Fault::position_lost(format!(
                    "the shard {:?} has another oplog than it had at the position, as after a restore",
                    shard.name
                )));
            }
        }
        Ok(shards.into())
    }

    /// The same for a stream that has been open all along, and so needs no proof. An oplog that had
    /// no event is searched again only if the stream has had one.
    pub(crate) async fn update(
        &mut self,
        watch: &Watch,
        known: &[Shard],
        has_had_event: bool,
    ) -> Result<Arc<[Shard]>, Fault> {
        let mut shards = self.list(watch, known).await?;
        for shard in shards.iter_mut().filter(|shard| shard.has_data && shard.oplog_mark.is_none())
        {
            if has_had_event || !had_data(known, shard) {
                self.mark(watch, shard).await?;
            }
        }
        Ok(shards.into())
    }

    /// The present shards, with the marks that are `known`.
    async fn list(&self, watch: &Watch, known: &[Shard]) -> Result<Vec<Shard>, Fault> {
        let explain = async |command| {
            let plan = self.link.explain(ACTION, &watch.database, command).await;
            plan.map_err(|error| watch.needing_privileges(error))
        };
        let names = BTreeSet::from_iter(explain(watch.command(doc! {})).await?.shards());
        if names.is_empty() {
            return Err(Fault::transient(format!("cannot {ACTION}: the router names none")));
        }
        if let Some(Shard { name, .. }) = known.iter().find(|shard| !names.contains(&shard.name)) {
            return Err(Fault::position_lost(format!("the shard {name:?} has been removed")));
        }
        let mut with_data = BTreeSet::new();
        for collection in watch.collections(&self.link).await? {
            if with_data != names {
                with_data.extend(explain(doc! { "find": collection }).await?.shards_with_data());
            }
        }
        let shard = |name: String| {
            let mark =
                known.iter().find(|shard| shard.name == name).and_then(|shard| shard.oplog_mark);
            let has_data = with_data.contains(&name);
            Shard::new(name, has_data, mark)
        };
        Ok(names.into_iter().map(shard).collect())
    }

    /// Gives `shard` a mark if its oplog has one. Says whether that oplog has rolled, or goes back
    /// to when the data came to the shard.
    async fn mark(&mut self, watch: &Watch, shard: &mut Shard) -> Result<bool, Fault> {
        let is_whole;
        (shard.oplog_mark, is_whole) = match self.first(watch, &shard.name, EARLIEST).await? {
            First::Rolled => (Some(EARLIEST), true),
            First::Event { time, is_creation } => (Some(time), is_creation),
            First::Nothing => (None, false),
        };
        Ok(is_whole)
    }

    async fn first(
        &mut self,
        watch: &Watch,
        shard: &str,
        from: ClusterTime,
    ) -> Result<First, Fault> {
        // These options add the event that creates a collection, also for a chunk that moves in.
        let start = doc! {
            "startAtOperationTime": Timestamp::from(from),
            "showExpandedEvents": true,
            "showSystemEvents": true,
        };
        let command = doc! {
            "aggregate": watch.target(),
            "pipeline": [{ "$changeStream": start }, { "$project": { "operationType": 1, "clusterTime": 1 } }],
            "cursor": { "batchSize": 0 },
            "$_passthroughToShard": { "shard": shard },
        };
        let batch = match self.cursor.open(command).await {
            Ok(_) => self.cursor.more(1, Some(WAIT)).await,
            failed => failed,
        };
        self.cursor.close();
        let events = match batch {
            Err(error) if error.code() == Some(HISTORY_LOST) => return Ok(First::Rolled),
            batch => batch.map_err(|error| watch.needing_privileges(error))?.documents,
        };
        let Some(event) = events.first() else { return Ok(First::Nothing) };
        let time = event.get_timestamp("clusterTime");
        Ok(First::Event {
            time: time.map_err(|why| LinkError::unreadable("read a change event", &why))?.into(),
            is_creation: event.get_str("operationType").is_ok_and(|kind| kind == "create"),
        })
    }
}

fn had_data(known: &[Shard], shard: &Shard) -> bool {
    known.iter().any(|known| known.name == shard.name && known.has_data)
}
