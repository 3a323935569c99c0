//! A replay of an outbox is interrupted, and goes on.

use std::collections::HashSet;

use bson::{Document, doc};
use dispatcher_testkit::{Commit, Daemon, Feed, Ledger, Mongo, MongoOptions, Rabbit, eventually};
use mongodb::IndexModel;

use super::{events, order_by, outbox, shared_outbox, stored, write};
use crate::delivery::{SHORT_LEASE, limit_queue, make_clustered, stop, wait_for_queued};

async fn short_snapshots() -> Mongo {
    Mongo::start(MongoOptions::new().arg("--setParameter=minSnapshotHistoryWindowInSeconds=1"))
        .await
}

/// Waits until the server has discarded every snapshot from before this call.
async fn discard_snapshots(feed: &Feed) {
    let mut reply = feed.database.run_command(doc! { "ping": 1 }).await.unwrap();
    let concern = doc! { "level": "snapshot", "atClusterTime": reply.remove("operationTime") };
    eventually("the snapshots to be discarded", async || {
        feed.database.collection("elsewhere").insert_one(doc! {}).await.unwrap();
        let found = feed.database.run_command(doc! { "find": "outbox", "readConcern": &concern });
        found.await.is_err_and(|error| error.to_string().contains("SnapshotTooOld"))
    })
    .await;
}

/// Starts a replay of everything, which a full queue holds after `count` messages.
async fn replay_until(feed: &mut Feed, rabbit: &Rabbit, count: u32) -> Daemon {
    limit_queue(feed, rabbit, count).await;
    let daemon =
        feed.set("feed.start", "beginning").set("feed.max_in_flight_bytes", "64KiB").spawn();
    wait_for_queued(&rabbit.client().await, feed, count).await;
    daemon
}

#[tokio::test]
async fn a_kill_in_mid_replay_continues_the_scan() {
    for (after_delivery, order) in [("keep", None), ("keep", Some("version")), ("delete", None)] {
        let (mut feed, rabbit) = shared_outbox(after_delivery).await;
        if let Some(field) = order {
            order_by(&mut feed, field).await;
        }
        // Each version is then shared by about a thousand documents.
        let ledger = Ledger::new(1500);
        write(&feed, &ledger, 6000).await;
        limit_queue(&feed, rabbit, 4500).await;
        feed.set("feed.start", "beginning").set("feed.ordering", "stream");
        let daemon = feed.set("lease.ttl", SHORT_LEASE).spawn();
        wait_for_queued(&rabbit.client().await, &feed, 4500).await;
        daemon.wait_until_unready("stalled").await;

        daemon.kill().await;
        let daemon = feed.spawn();

        let audit = feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
        assert!(daemon.output().contains("resumed with a replay"));
        assert!(audit.duplicated < 2500, "it began again: {audit}");
    }
}

#[tokio::test]
async fn a_scan_that_outlasts_its_snapshot_leaves_later_inserts_to_the_live_history() {
    let mongo = short_snapshots().await;
    let (mut feed, rabbit) = outbox(&mongo, "keep").await;
    order_by(&mut feed, "version").await;
    let ledger = Ledger::new(5);
    write(&feed, &ledger, 5000).await;
    let daemon = replay_until(&mut feed, rabbit, 1000).await;

    // The scan has passed the first versions of this new key, and has yet to reach the later ones.
    for version in 0..800 {
        let id = format!("new-{version}");
        ledger.record(Commit::new("new", version).set("id", &id));
        let event = doc! { "_id": id, "aggregateid": "new", "version": version, "payload": 1 };
        feed.commits.insert_one(event).await.unwrap();
    }
    stop(&daemon).await;
    discard_snapshots(&feed).await;
    let _daemon = feed.spawn();

    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}

/// A primary numbers a record at its insert, and a secondary when its transaction commits.
#[tokio::test]
async fn a_failover_in_mid_replay_loses_nothing_of_a_large_transaction() {
    let (mongo, mut runs) = (Mongo::start(MongoOptions::new().three_nodes()).await, Vec::new());
    for has_order in [true, false] {
        let (mut feed, rabbit) = outbox(&mongo, "delete").await;
        if has_order {
            order_by(&mut feed, "insertedAt").await;
        } else {
            feed.set("feed.outbox.key", "");
        }
        let ledger = Ledger::new(500);
        let mut session = feed.database.client().start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        let count = if has_order { 6000 } else { 1500 };
        feed.commits.insert_many(events(&ledger, count)).session(&mut session).await.unwrap();
        write(&feed, &ledger, 6001 - count).await;
        session.commit_transaction().await.unwrap();
        stop(&replay_until(&mut feed, rabbit, 1000).await).await;
        runs.push((feed, ledger, rabbit));
    }

    mongo.step_down().await;

    for (feed, ledger, rabbit) in &runs {
        let (daemon, consumer) = (feed.spawn(), rabbit.consume(&feed.queue));
        daemon.wait_for_output("resumed with a replay").await;
        eventually("an empty outbox", async || stored(feed).await == 0).await;
        eventually("every event", async || ledger.audit(consumer.ids()).lost.is_empty()).await;
    }
}

#[tokio::test]
async fn ids_that_are_inserted_again_do_not_move_the_scan() {
    let mongo = short_snapshots().await;
    let (mut feed, rabbit) = outbox(&mongo, "delete").await;
    let ledger = Ledger::new(5);
    let all = events(&ledger, 4000);
    feed.commits.insert_many(&all).await.unwrap();
    stop(&replay_until(&mut feed, rabbit, 1000).await).await;

    assert!(stored(&feed).await < 3500);
    // This fails for the documents that are still stored.
    feed.commits.insert_many(&all).ordered(false).await.unwrap_err();
    assert_eq!(stored(&feed).await, 4000);
    discard_snapshots(&feed).await;
    let _daemon = feed.spawn();

    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
}

#[tokio::test]
async fn a_clustered_outbox_gets_past_many_equal_values_with_either_index() {
    let mongo = short_snapshots().await;
    for (keys, most_repeated) in
        [(doc! { "version": 1, "_id": 1 }, 10), (doc! { "version": 1 }, 3000)]
    {
        let (mut feed, rabbit) = outbox(&mongo, "keep").await;
        make_clustered(&feed).await;
        feed.commits.create_index(IndexModel::builder().keys(keys).build()).await.unwrap();
        let first = |key: i32| doc! { "_id": key, "aggregateid": key, "version": 1, "payload": 1 };
        feed.commits.insert_many((0..2000).map(first).collect::<Vec<Document>>()).await.unwrap();
        let (amqp, mut received) = (rabbit.client().await, HashSet::new());
        let _daemon = replay_until(feed.set("feed.outbox.order", "/version"), rabbit, 500).await;

        // No snapshot lasts for more than a quarter of the documents.
        for taken in 0..2000 + most_repeated {
            if taken % 500 == 0 {
                discard_snapshots(&feed).await;
            }
            // The queue can be empty for a while, since the feed backs off after a refusal.
            received.insert(amqp.next(&feed.queue).await.id().to_owned());
            if received.len() == 2000 {
                break;
            }
        }
        assert_eq!(received.len(), 2000, "over {most_repeated} messages were repeated");
    }
}
