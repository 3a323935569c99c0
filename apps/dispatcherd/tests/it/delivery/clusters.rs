//! Servers of several nodes lose one, and the feed follows.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_testkit::{
    Commit, Consumer, Feed, Ledger, Mongo, MongoOptions, Rabbit, RabbitOptions, eventually,
};
use mongodb::options::WriteConcern;
use serde_json::json;

use super::Mode;

in_every_mode!(
    a_stepdown_and_a_killed_primary_lose_nothing,
    a_rollback_loses_nothing_that_a_majority_had,
    a_frozen_mongod_is_reported_and_outlasted,
);

const PACE: Duration = Duration::from_millis(5);

/// A killed primary can take an oplog position with it, and the new primary does not know the order
/// of insertion.
async fn feed_for_rollbacks(mode: Mode, mongo: &Mongo, rabbit: &Rabbit) -> Feed {
    let mut feed = mode.feed(mongo, rabbit).await;
    if mode == Mode::KeptOutbox {
        feed.set("feed.outbox.order", "/createDateTime");
    }
    feed
}

async fn a_stepdown_and_a_killed_primary_lose_nothing(mode: Mode) {
    let (mongo, rabbit) =
        tokio::join!(Mongo::start(MongoOptions::new().three_nodes()), Rabbit::shared());
    let feed = feed_for_rollbacks(mode, &mongo, rabbit).await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let _daemon = feed.start().await;
    let load = ledger.load(&feed.commits, PACE);
    let flowing = async || consumer.wait_for(ledger.written() + 30).await;
    flowing().await;

    mongo.step_down().await;
    flowing().await;
    let killed = mongo.primary().await;
    mongo.kill_node(killed).await;
    flowing().await;

    assert_ne!(mongo.primary().await, killed);
    load.stop().await;
    feed.assert_delivered(&ledger, &consumer).await;
}

async fn a_rollback_loses_nothing_that_a_majority_had(mode: Mode) {
    let (mongo, rabbit) =
        tokio::join!(Mongo::start(MongoOptions::new().three_nodes()), Rabbit::shared());
    let feed = feed_for_rollbacks(mode, &mongo, rabbit).await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let _daemon = feed.start().await;
    ledger.write(&feed.commits, 20).await;
    feed.assert_delivered(&ledger, &consumer).await;
    let primary = mongo.primary().await;
    let secondaries = [1, 2].map(|step| (primary + step) % 3);

    tokio::join!(mongo.kill_node(secondaries[0]), mongo.kill_node(secondaries[1]));
    let doomed = Commit::new("rolled-back", 0);
    let alone = WriteConcern::nodes(1);
    feed.commits.insert_one(doomed.clone().build()).write_concern(alone).await.unwrap();
    if mode.reads_oplog() {
        // It reads before replication, so its position is now on the branch that will be lost.
        ledger.record(doomed);
        feed.assert_delivered(&ledger, &consumer).await;
    }
    mongo.kill_node(primary).await;
    tokio::join!(mongo.start_node(secondaries[0]), mongo.start_node(secondaries[1]));
    for _ in 0..20 {
        ledger.insert(&feed.commits, ledger.draft()).await;
    }

    feed.assert_delivered(&ledger, &consumer).await;
    assert_eq!(feed.commits.find_one(doc! { "streamId": "rolled-back" }).await.unwrap(), None);
}

async fn a_frozen_mongod_is_reported_and_outlasted(mode: Mode) {
    let (mongo, rabbit) = tokio::join!(Mongo::start(MongoOptions::new()), Rabbit::shared());
    let feed = mode.feed(&mongo, rabbit).await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    let load = ledger.load(&feed.commits, PACE);
    consumer.wait_for(50).await;

    mongo.freeze().await;
    daemon.wait_until_unready("").await;
    daemon.wait_for_output("WARN").await;
    mongo.thaw().await;

    consumer.wait_for(ledger.written() + 50).await;
    load.stop().await;
    feed.assert_delivered(&ledger, &consumer).await;
    daemon.wait_until_ready().await;
    assert_eq!(daemon.metric("replays_total").await, 0.0);
}

#[tokio::test]
async fn a_sharded_cluster_works_with_change_streams_and_refuses_oplog_mode() {
    // A change is passed on once every shard has reached its time, and an idle one does so by no-ops.
    let options = MongoOptions::new().sharded().arg("--setParameter=periodicNoopIntervalSecs=1");
    let (mongo, rabbit) = tokio::join!(Mongo::start(options), Rabbit::shared());
    let mut feed = Mode::ChangeStream.feed(&mongo, rabbit).await;
    // A sharded collection's unique indexes must begin with the shard key.
    feed.commits.drop_index("id_1").await.unwrap();
    let name = feed.commits.namespace().to_string();
    mongo.admin(doc! { "shardCollection": &name, "key": { "streamId": 1 } }).await;
    mongo.admin(doc! { "split": &name, "middle": { "streamId": "order-5" } }).await;
    let (ledger, consumer) = (Ledger::new(10), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    let load = ledger.load(&feed.commits, PACE);
    consumer.wait_for(50).await;

    // A migration inserts the moved commits again, on their new shard.
    let databases = feed.database.client().database("config").collection::<Document>("databases");
    let home = databases.find_one(doc! { "_id": feed.database.name() }).await.unwrap().unwrap();
    let away = if home.get_str("primary").unwrap() == "shard0" { "shard1" } else { "shard0" };
    mongo.admin(doc! { "moveChunk": &name, "find": { "streamId": "order-5" }, "to": away }).await;
    consumer.wait_for(ledger.written() + 50).await;
    super::stop(&daemon).await;
    let daemon = feed.start().await;
    load.stop().await;
    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
    super::stop(&daemon).await;

    let refused = feed.set("feed.watch_mode", "oplog").spawn();
    assert_eq!(refused.wait().await.code(), Some(1));
    assert!(refused.output().contains("sharded") && refused.output().contains("changeStream"));
}

/// A cluster is slow to start, so one serves a feed in each mode.
#[tokio::test]
async fn a_quorum_queue_loses_nothing_when_its_leader_is_killed() {
    let (mongo, rabbit) =
        tokio::join!(Mongo::shared(), Rabbit::start(RabbitOptions::new().three_nodes()));
    let mut runs = Vec::new();
    for mode in [Mode::ChangeStream, Mode::Oplog, Mode::KeptOutbox, Mode::DeletedOutbox] {
        let mut feed = mode.feed(mongo, &rabbit).await;
        let quorum = json!({ "x-queue-type": "quorum", "x-queue-leader-locator": "client-local" });
        feed.redeclare_queue(&rabbit, quorum).await;
        let daemon = feed.set("rabbitmq.uri", rabbit.uris()).start().await;
        let ledger = Ledger::new(20);
        let load = ledger.load(&feed.commits, PACE);
        runs.push((feed, daemon, ledger, load));
    }
    let queues = rabbit.ctl(&["list_queues", "--no-table-headers", "leader", "online"]).await;
    let led_by_the_first =
        |line: &&str| line.starts_with("node0@") && line.matches('@').count() == 4;
    assert_eq!(queues.lines().filter(led_by_the_first).count(), runs.len(), "{queues}");
    for (_, daemon, ..) in &runs {
        daemon.wait_for_metric("published_total", 100.0).await;
    }

    rabbit.kill_node(0).await;

    for (feed, daemon, ledger, load) in runs {
        let before = ledger.written() as f64;
        eventually("the feed to go on", async || daemon.metric("published_total").await > before)
            .await;
        load.stop().await;
        feed.assert_delivered(&ledger, &Consumer::start(rabbit.uris(), &feed.queue)).await;
    }
}
