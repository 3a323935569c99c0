//! A feed of changes tells every consumer of what it could not send.

use bson::{Document, doc};
use dispatcher_testkit::{Amqp, Feed, Mongo, MongoOptions, Rabbit, eventually, unique};
use serde_json::json;

use super::rename;
use crate::delivery::{Mode, stop};
use crate::program::DISPATCHERD;

/// Makes `feed` one of new changes to `collection`, on a topic exchange with no queue.
async fn of_changes(feed: &mut Feed, rabbit: &Rabbit, collection: &str) -> Amqp {
    let (amqp, exchange) = (rabbit.client().await, unique("changes"));
    amqp.declare_exchange(&exchange, "topic").await;
    feed.set("feed.publish", "changes").set("feed.collection", collection);
    feed.set("feed.exchange", &*exchange).set("feed.start", "now");
    feed.exchange = exchange;
    amqp
}

/// A new queue that is bound to the key of one collection alone.
async fn queue_of(amqp: &Amqp, feed: &Feed, collection: &str) -> String {
    let queue = unique(collection);
    amqp.declare_queue(&queue).await;
    amqp.bind(&queue, &feed.exchange, &format!("{}.{collection}", feed.database.name())).await;
    queue
}

async fn insert(feed: &Feed, collection: &str, count: usize) {
    feed.database.collection(collection).insert_many(vec![Document::new(); count]).await.unwrap();
}

async fn assert_next(amqp: &Amqp, queue: &str, operations: &[&str]) {
    for operation in operations {
        assert_eq!(amqp.next(queue).await.json()["op"], *operation);
    }
}

#[tokio::test]
async fn changes_that_match_no_queue_are_held() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let amqp = of_changes(&mut feed, rabbit, "orders").await;
    let daemon = feed.start().await;
    insert(&feed, "orders", 5).await;

    daemon.wait_until_unready("matches no queue").await;

    assert_next(&amqp, &queue_of(&amqp, &feed, "orders").await, &["insert"; 5]).await;
}

#[tokio::test]
async fn a_bare_resync_tells_each_collections_queue_of_lost_history() {
    let options = MongoOptions::new().small_oplog();
    let (mongo, rabbit) = tokio::join!(Mongo::start(options), Rabbit::shared());
    for watched in ["orders", "*"] {
        let mut feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
        let amqp = of_changes(&mut feed, rabbit, watched).await;
        feed.set("feed.on_history_lost", "resync");
        feed.database.create_collection("dropped").await.unwrap();
        let queues =
            [queue_of(&amqp, &feed, "orders").await, queue_of(&amqp, &feed, "dropped").await];
        stop(&feed.start().await).await;
        insert(&feed, "orders", 5).await;
        feed.database.collection::<Document>("dropped").drop().await.unwrap();
        mongo.roll_oplog().await;

        let daemon = feed.start().await;
        insert(&feed, "orders", 1).await;

        let resync = amqp.next(&queues[0]).await.json();
        assert_eq!(json!([resync["op"], resync.get("snapshot")]), json!(["resync", null]));
        assert_next(&amqp, &queues[0], &["insert"]).await;
        insert(&feed, "orders", 1).await;
        assert_next(&amqp, &queues[0], &["insert"]).await;
        assert_eq!(daemon.metric("snapshot_collections").await, 0.0);
        assert_eq!(amqp.count(&queues[1]).await, u32::from(watched == "*"));
        assert_eq!(daemon.metric("unroutable_total").await, 0.0);
    }
}

#[tokio::test]
async fn a_database_dropped_under_a_stopped_feed_gives_a_resync_which_waits_for_a_queue() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let amqp = of_changes(&mut feed, rabbit, "orders").await;
    stop(&feed.start().await).await;
    feed.database.drop().await.unwrap();
    insert(&feed, "orders", 1).await;

    let daemon = feed.set("feed.start", "beginning").spawn();
    daemon.wait_until_unready("matches no queue").await;

    let queue = queue_of(&amqp, &feed, "orders").await;
    assert_next(&amqp, &queue, &["resync", "snapshotStart", "read", "snapshotEnd"]).await;
}

#[tokio::test]
async fn a_rename_and_a_dropped_database_reach_a_collections_queue_and_hold_nothing_up() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    feed.commits.drop().await.unwrap();
    let amqp = of_changes(&mut feed, rabbit, "*").await;
    let queue = queue_of(&amqp, &feed, "orders").await;
    feed.database.create_collection("staging").await.unwrap();
    let _daemon = feed.set("feed.on_history_lost", "resync").start().await;

    rename(&feed.database, "staging", "orders").await;
    assert_next(&amqp, &queue, &["rename"]).await;
    feed.database.drop().await.unwrap();
    insert(&feed, "orders", 1).await;

    assert_next(&amqp, &queue, &["drop", "dropDatabase", "insert"]).await;
}

#[tokio::test]
async fn a_resync_reaches_a_queue_that_is_bound_to_a_collections_header() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (amqp, queue) = (rabbit.client().await, unique("orders"));
    amqp.declare_queue(&queue).await;
    let mut binding = amqprs::channel::QueueBindArguments::new(&queue, &feed.exchange, "");
    binding.arguments(Amqp::table(&json!({ "collection": "orders" })));
    amqp.channel().queue_bind(binding).await.unwrap();
    insert(&feed, "orders", 1).await;

    feed.set("feed.publish", "changes").set("feed.collection", "*");
    let _daemon = feed.set("feed.exchange_type", "headers").start().await;

    assert_next(&amqp, &queue, &["resync"]).await;
}

#[tokio::test]
async fn a_restore_of_the_files_that_undoes_a_published_change_is_announced() {
    let (mongo, rabbit) =
        (Mongo::start(MongoOptions::new().frequent_noops()).await, Rabbit::shared().await);
    let mut feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
    let amqp = of_changes(&mut feed, rabbit, "orders").await;
    let queue = queue_of(&amqp, &feed, "orders").await;
    let daemon = feed.start().await;
    let backup = mongo.back_up().await;
    insert(&feed, "orders", 1).await;
    assert_next(&amqp, &queue, &["insert"]).await;
    // From a position at the change itself, the server would tell that the change is gone.
    let later = mongo.admin(doc! { "hello": 1 }).await.get_timestamp("operationTime").unwrap().time;
    let is_past = doc! { "dispatcherd.state.progress.time.seconds": { "$gt": later } };
    eventually("a checkpoint past the change", async || {
        feed.checkpoints().find_one(is_past.clone()).await.unwrap()
    })
    .await;

    mongo.restore_backup(&backup).await;

    assert_next(&amqp, &queue, &["resync", "snapshotStart", "snapshotEnd"]).await;
    daemon.wait_for_output("the checkpoint was restored from a backup").await;
}
