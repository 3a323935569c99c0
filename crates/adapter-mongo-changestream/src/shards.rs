//! Proof that a cluster still has the shards, and the shards the oplogs, that a position was read
//! from.
//!
//! A removed shard takes its oplog with it, and a restored one starts a new oplog, and in neither
//! case need the server say so: it checks a position only against an oplog that has rolled. A router
//! shows no shard's replica set id, but it does let a change stream be sent to one shard.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document, Timestamp, doc};
use dispatcher_core::{ClusterTime, Fault, Position, Shard};
use dispatcher_mongo_link::codes::HISTORY_LOST;
use dispatcher_mongo_link::{Cursor, MongoLink};

use crate::watch::{Features, Watch, unreadable};

/// Earlier than any oplog.
const EARLIEST: ClusterTime = ClusterTime { seconds: 1, increment: 0 };
/// The wait begins once the shard has searched to the end of its oplog.
const WAIT: Duration = Duration::from_millis(100);
/// From MongoDB 8.0, a change stream fails if a shard that it needs has been removed.
const WIRE_VERSION_8: i32 = 25;
const ACTION: &str = "examine the shards";

#[derive(Debug)]
pub(crate) struct Shards {
    link: MongoLink,
    cursor: Cursor,
}

/// What a shard's oplog has first, from some time on.
#[derive(PartialEq)]
enum FirstEvent {
    /// The oplog no longer reaches back to that time.
    Rolled,
    At(ClusterTime),
    Nothing,
}

impl Shards {
    pub(crate) fn new(link: &MongoLink, cursor: Cursor) -> Self {
        Self { link: link.clone(), cursor }
    }

    /// The present shards, each with what `known` records of it. Fails with a lost position if a
    /// shard has been removed.
    pub(crate) async fn list(&self, watch: &Watch, known: &[Shard]) -> Result<Vec<Shard>, Fault> {
        let plan = self
            .link
            .explain(ACTION, &watch.database, watch.command(doc! {}, Features::Basic))
            .await;
        let names = plan.map_err(|error| watch.needing_privileges(error))?.shards();
        let mut shards = Vec::from_iter(BTreeSet::from_iter(names).into_iter().map(Shard::new));
        if shards.is_empty() {
            return Err(Fault::transient(format!("cannot {ACTION}: mongos lists no shards")));
        }
        self.add_topology_times(&mut shards).await?;
        if !known.is_empty() && shards.len() > known.len() {
            let now = self.link.deployment().await?.time;
            shards.iter_mut().for_each(|shard| shard.first_seen = Some(now));
        }
        let mut has_lost_another = false;
        for known in known {
            let name = &known.name;
            let shard = shards.iter_mut().find(|shard| shard.name == *name);
            let shard = shard.ok_or_else(|| {
                Fault::position_lost(format!("the shard {name:?} has been removed"))
            })?;
            (shard.oplog_mark, shard.first_seen) = (known.oplog_mark, known.first_seen);
            has_lost_another |=
                shard.topology_time.zip(known.topology_time).is_some_and(|(now, then)| now != then);
        }
        if has_lost_another {
            return Err(Fault::position_lost(
                "a shard has been added and removed since the position",
            ));
        }
        Ok(shards)
    }

    /// Lists the shards, and fails with a lost position unless the oplog of each shard that has or
    /// had watched data reaches back to `position`.
    pub(crate) async fn verify(
        &mut self,
        watch: &Watch,
        position: &Position,
    ) -> Result<Arc<[Shard]>, Fault> {
        let known = position.history.shards.as_deref();
        let mut shards = self.list(watch, known.unwrap_or_default()).await?;
        let with_data = self.with_data(watch, shards.len()).await?;
        for shard in &mut shards {
            let matters = shard.oplog_mark.is_some() || with_data.contains(&shard.name);
            if matters && !self.reaches(watch, shard, position.time).await? {
                return Err(Fault::position_lost(format!(
                    "the oplog of the shard {:?} began after the position, as after a restore",
                    shard.name
                )));
            }
        }
        Ok(shards.into())
    }

    /// Whether the shard's oplog reaches back to `time`. Sets `shard.oplog_mark` where possible, so
    /// that the next check need not search the oplog.
    async fn reaches(
        &mut self,
        watch: &Watch,
        shard: &mut Shard,
        time: ClusterTime,
    ) -> Result<bool, Fault> {
        // A feed that is behind lists a new shard in positions that are older than the shard.
        let is_new =
            shard.oplog_mark.is_none() && shard.first_seen.is_some_and(|seen| time <= seen);
        if let Some(mark) = shard.oplog_mark {
            let first = self.first_event(watch, &shard.name, mark).await?;
            if first == FirstEvent::Rolled || first == FirstEvent::At(mark) {
                return Ok(true);
            }
        }
        shard.oplog_mark = match self.first_event(watch, &shard.name, EARLIEST).await? {
            FirstEvent::Rolled => return Ok(true),
            FirstEvent::At(first) => Some(first),
            FirstEvent::Nothing => None,
        };
        if is_new || shard.oplog_mark.is_some_and(|first| first <= time) {
            return Ok(true);
        }
        // Other entries than the feed's own events can only be counted. Those that are written
        // between the two counts err towards a lost position.
        let all = self.count(watch, &shard.name, EARLIEST).await?;
        let next = ClusterTime { increment: time.increment.saturating_add(1), ..time };
        Ok(all > self.count(watch, &shard.name, next).await?)
    }

    async fn add_topology_times(&self, shards: &mut [Shard]) -> Result<(), Fault> {
        let hello = self.link.probe(ACTION, "admin", doc! { "isMaster": 1 }).await?;
        if hello.get_i32("maxWireVersion").is_ok_and(|version| version >= WIRE_VERSION_8) {
            return Ok(());
        }
        let reply = self.link.probe(ACTION, "admin", doc! { "listShards": 1 }).await;
        let reply = reply.map_err(|error| {
            error.needing("the action listShards on the cluster, which shows a removed shard before MongoDB 8.0").into_read_fault()
        })?;
        for listed in reply.get_array("shards").into_iter().flatten().filter_map(Bson::as_document)
        {
            if let Some(shard) = shards
                .iter_mut()
                .find(|shard| listed.get_str("_id").is_ok_and(|name| name == shard.name))
            {
                shard.topology_time = listed.get_timestamp("topologyTime").ok().map(Into::into);
            }
        }
        Ok(())
    }

    /// The names of the shards that hold any of the watched data. The search ends at `limit` names.
    async fn with_data(&self, watch: &Watch, limit: usize) -> Result<BTreeSet<String>, Fault> {
        let mut names = BTreeSet::new();
        for collection in watch.collections(&self.link).await? {
            if names.len() < limit {
                let plan =
                    self.link.explain(ACTION, &watch.database, doc! { "find": collection }).await;
                names.extend(
                    plan.map_err(|error| watch.needing_privileges(error))?.shards_with_data(),
                );
            }
        }
        Ok(names)
    }

    async fn first_event(
        &mut self,
        watch: &Watch,
        shard: &str,
        from: ClusterTime,
    ) -> Result<FirstEvent, Fault> {
        let batch = match self.cursor.open(stream_of(watch, shard, from)).await {
            Ok(_) => self.cursor.more(1, Some(WAIT)).await,
            failed => failed,
        };
        self.cursor.close();
        let events = match batch {
            Err(error) if error.code() == Some(HISTORY_LOST) => return Ok(FirstEvent::Rolled),
            batch => batch.map_err(|error| watch.needing_privileges(error))?,
        };
        let Some(event) = events.documents().next() else { return Ok(FirstEvent::Nothing) };
        let time = event.get_timestamp("clusterTime");
        Ok(FirstEvent::At(time.map_err(unreadable)?.into()))
    }

    /// How many entries of any kind the shard's oplog has from this time on.
    async fn count(&self, watch: &Watch, shard: &str, from: ClusterTime) -> Result<i64, Fault> {
        let count =
            self.link.count_examined(ACTION, &watch.database, stream_of(watch, shard, from)).await;
        count.map_err(|error| watch.needing_privileges(error))
    }
}

/// A change stream of one shard alone.
fn stream_of(watch: &Watch, shard: &str, from: ClusterTime) -> Document {
    // These options add the event that creates a collection, also for a chunk that moves in.
    let start = doc! {
        "startAtOperationTime": Timestamp::from(from),
        "showExpandedEvents": true,
        "showSystemEvents": true,
    };
    let mut command = watch.times_command(start);
    command.insert("$_passthroughToShard", doc! { "shard": shard });
    command
}
