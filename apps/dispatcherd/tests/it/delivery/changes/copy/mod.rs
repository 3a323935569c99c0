//! Copies that are kept from the messages alone end equal to the source, under random writes.

mod writer;

use std::collections::BTreeSet;

use bson::{Document, doc};
use dispatcher_testkit::{Daemon, Delivery, Feed, Mongo, MongoOptions, Rabbit, eventually};
use futures_util::future::join_all;
use serde_json::Value;

use self::writer::{LARGE, SMALL, Writer};
use super::replica::{Replica, by_id};
use super::{
    Messages, another_feed, assert_on_both_shards, create_with_images, each, ends_database,
    feed_on, insert, rename, snapshot_status, spread_by_region, stored, version, wait_for_progress,
};
use crate::delivery::SHORT_LEASE;
use crate::program::run;

/// The environment variable that chooses other writes.
const SEED_VARIABLE: &str = "DISPATCHER_COPY_SEED";

/// A collection that gets no writes, and is dropped while history is lost.
const RETIRED: &str = "retired";

/// At this rate a snapshot of the large collection takes over 20 seconds, even with the filter.
const SLOW: u32 = 10;
const FAST: u32 = 500;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Deltas,
    Lookup,
    PostImage,
    /// Looks documents up, and keeps those whose `n` is even.
    Filtered,
}

/// One feed with its consumer.
struct Follower {
    kind: Kind,
    feed: Feed,
    messages: Messages,
}

impl Follower {
    async fn of_each_kind(feed: &Feed, rabbit: &Rabbit, kinds: &[Kind]) -> Vec<Self> {
        join_all(kinds.iter().map(async |&kind| {
            let (mut feed, messages) = another_feed(feed, rabbit).await;
            feed.set("lease.ttl", SHORT_LEASE);
            match kind {
                Kind::Deltas => feed.set("feed.ordering", "keyed"),
                Kind::Lookup => feed.set("feed.full_document", "lookup"),
                Kind::PostImage => feed.set("feed.full_document", "post_image"),
                Kind::Filtered => feed.set("feed.filter", "{'fullDocument.n': {$mod: [2, 0]}}"),
            };
            Self { kind, feed, messages }
        }))
        .await
    }

    fn spawn(&mut self, rate: u32) -> Daemon {
        self.feed.set("feed.snapshot_rate", rate).spawn()
    }

    fn received(&self) -> Vec<Value> {
        self.messages.consumer.received().iter().map(Delivery::json).collect()
    }

    fn replica(&self) -> Replica {
        let mut replica = match self.kind {
            Kind::Deltas => Replica::from_deltas(),
            _ => Replica::from_documents(),
        };
        self.received().iter().for_each(|message| replica.apply(message));
        replica
    }

    /// Starts a feed that must send a resync, kills it within the large collection's snapshot, and
    /// lets another daemon finish. Asserts that the second went on where the first had got to.
    async fn crash_in_snapshot(&mut self) -> Daemon {
        let (kind, daemon) = (self.kind, self.spawn(SLOW));
        let resync = self.messages.until_op("resync").await.pop().unwrap();
        assert_eq!(resync["snapshot"], true);
        let start = self.messages.until_op("snapshotStart").await.pop().unwrap();
        assert_eq!(start["collection"], LARGE);
        wait_for_progress(&self.feed, LARGE).await;
        daemon.kill().await;
        let saved = snapshot_status(&self.feed).await;
        assert!(saved["documents"].as_u64() < saved["estimate"].as_u64(), "{kind:?}: {saved}");

        let daemon = self.spawn(FAST);
        let snapshot = self.messages.until_op("snapshotEnd").await;
        assert_eq!(snapshot.last().unwrap()["since"], version(&start), "{kind:?} began again");
        // With a filter, the saved progress can end before the first document that matches.
        if kind != Kind::Filtered {
            let ids = each(&snapshot, "read", "id");
            assert_eq!(ids.iter().filter(|id| **id == ids[0]).count(), 1, "{kind:?} began again");
        }
        self.messages.until(ends_database).await;
        daemon
    }

    /// Waits until the copy equals the source, which nothing may be writing to.
    async fn assert_equal(&self) -> Replica {
        let (kind, database) = (self.kind, &self.feed.database);
        let filter = if kind == Kind::Filtered {
            doc! { "n": { "$mod": [2, 0] } }
        } else {
            doc! {}
        };
        eventually(&format!("the copy of {kind:?} to equal the source"), async || {
            let replica = self.replica();
            let mut names = replica.names();
            names.extend(database.list_collection_names().await.unwrap());
            names.remove(self.feed.checkpoints().name());
            for name in names {
                let source = by_id(stored(database, &name, vec![doc! { "$match": &filter }]).await);
                let copy = replica.documents(&name);
                let mut ids = source.keys().chain(copy.keys());
                if let Some(id) = ids.find(|id| source.get(*id) != copy.get(*id)) {
                    let [source, copy] =
                        [&source, &copy].map(|it| it.get(id).map(Value::to_string));
                    return Err(format!("{name} has {source:?}, and its copy has {copy:?}"));
                }
            }
            Ok(replica)
        })
        .await
    }
}

/// A feed of a whole database that has documents, and its writer.
async fn filled_database(mongo: &Mongo, rabbit: &Rabbit, is_sharded: bool) -> (Feed, Writer) {
    let (feed, _) = feed_on(mongo, rabbit, "*").await;
    let seed = std::env::var(SEED_VARIABLE).map_or(1, |seed| seed.parse().unwrap());
    let mut writer = Writer::new(&feed.database, seed).await;
    for name in [LARGE, RETIRED].into_iter().chain(SMALL) {
        create_with_images(&feed.database, name).await;
        if is_sharded && name == LARGE {
            spread_by_region(mongo, &feed.database, name).await;
        }
        writer.fill(name).await;
    }
    (feed, writer)
}

/// A copy can only be equal after this write once its feed has sent all the earlier ones.
async fn write_last(feed: &Feed) {
    insert(feed, "last", [doc! { "n": 0 }]).await;
}

/// Whether one transaction deleted a document and inserted it under another key.
fn has_move(messages: &[Value]) -> bool {
    let of = |op: &'static str| {
        messages.iter().filter(move |it| it["op"] == op && it.get("transaction").is_some())
    };
    of("delete").any(|old| {
        of("insert").any(|new| {
            ["transaction", "id"].iter().all(|it| old[it] == new[it]) && old["key"] != new["key"]
        })
    })
}

async fn assert_copies_survive_faults(options: MongoOptions, is_sharded: bool) {
    let (mongo, rabbit) = tokio::join!(Mongo::start(options.small_oplog()), Rabbit::shared());
    let (feed, mut writer) = filled_database(&mongo, rabbit, is_sharded).await;
    let kinds = [Kind::Deltas, Kind::Lookup, Kind::PostImage, Kind::Filtered];
    let mut followers = Follower::of_each_kind(&feed, rabbit, &kinds).await;

    let daemons =
        writer.during(join_all(followers.iter_mut().map(Follower::crash_in_snapshot))).await;
    for (follower, daemon) in followers.iter().zip(daemons) {
        assert!(!follower.replica().documents(RETIRED).is_empty());
        // The next snapshot's progress must not be mistaken for this one's.
        let is_past = async || snapshot_status(&follower.feed).await["collection"] != LARGE;
        eventually("the snapshot's end to be saved", is_past).await;
        daemon.kill().await;
    }

    writer.during(async {}).await;
    feed.database.collection::<Document>(RETIRED).drop().await.unwrap();
    mongo.roll_oplog().await;
    let _daemons =
        writer.during(join_all(followers.iter_mut().map(Follower::crash_in_snapshot))).await;

    write_last(&feed).await;
    join_all(followers.iter().map(Follower::assert_equal)).await;
    if is_sharded {
        assert_on_both_shards(&feed.database, LARGE).await;
        assert!(has_move(&followers[0].received()), "no document moved to another shard");
    }

    // The new name's documents come from a snapshot alone, even if they are on two shards.
    rename(&feed.database, LARGE, SMALL[0]).await;
    write_last(&feed).await;
    join_all(followers.iter().map(Follower::assert_equal)).await;
    for follower in &followers {
        let resyncs = each(&follower.received(), "resync", "version");
        assert_eq!(resyncs.iter().map(Value::to_string).collect::<BTreeSet<_>>().len(), 2);
    }
}

#[tokio::test]
async fn copies_of_a_replica_set_end_equal_after_kills_and_lost_history() {
    Box::pin(assert_copies_survive_faults(MongoOptions::new(), false)).await;
}

#[tokio::test]
async fn copies_of_a_sharded_cluster_end_equal_after_kills_and_lost_history() {
    // A change is passed on once every shard has reached its time, and an idle one does so by no-ops.
    Box::pin(assert_copies_survive_faults(MongoOptions::new().sharded().frequent_noops(), true))
        .await;
}

#[tokio::test]
async fn without_faults_no_version_goes_down_and_each_read_equals_what_the_changes_gave() {
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
    let (feed, mut writer) = filled_database(mongo, rabbit, false).await;
    let mut followers =
        Follower::of_each_kind(&feed, rabbit, &[Kind::Deltas, Kind::PostImage]).await;
    let _daemons: Vec<_> = followers.iter_mut().map(|follower| follower.spawn(FAST)).collect();

    for _ in 0..2 {
        let snapshots = followers.iter_mut().map(|it| it.messages.until(ends_database));
        writer.during(join_all(snapshots)).await;
        for follower in &followers {
            run(&follower.feed, &["snapshot"]).await.assert(0, &[]);
        }
    }
    writer.during(join_all(followers.iter_mut().map(|it| it.messages.until(ends_database)))).await;
    write_last(&feed).await;

    for follower in &followers {
        let replica = follower.assert_equal().await;
        assert_eq!(replica.irregularities.first(), None, "{:?}", follower.kind);
        assert!(replica.compared_reads > 500, "only {} reads", replica.compared_reads);
        let received = follower.received();
        for op in ["insert", "update", "replace", "delete", "drop", "rename"] {
            assert!(received.iter().any(|message| message["op"] == op), "no {op}");
        }
        for field in ["truncated", "disambiguatedPaths", "transaction"] {
            assert!(received.iter().any(|message| message.get(field).is_some()), "no {field}");
        }
    }
}
