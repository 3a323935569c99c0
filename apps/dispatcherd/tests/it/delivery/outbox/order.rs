//! A replay keeps each key's order, or the feed halts.

use bson::{Document, doc};
use dispatcher_testkit::{Feed, Ledger, Mongo, MongoOptions};
use futures_util::TryStreamExt;

use super::{events, order_by, outbox, shared_outbox, small_oplog, stored, write};
use crate::delivery::{assert_halts, insert_many, make_clustered, stop, wait_for_save};
use crate::program::run;

const SETTINGS: [&str; 2] = ["set outbox.order", "outbox.accept_unordered_replay"];

/// How many documents are stored after a later one of their key.
async fn stored_out_of_order(feed: &Feed, ledger: &Ledger) -> usize {
    let all: Vec<Document> = feed.commits.find(doc! {}).await.unwrap().try_collect().await.unwrap();
    ledger.audit(all.iter().map(|event| event.get_str("_id").unwrap())).out_of_order.len()
}

#[tokio::test]
async fn a_replay_follows_the_order_field_and_needs_its_index() {
    let (mut feed, rabbit) = shared_outbox("keep").await;
    let ledger = Ledger::new(5);
    insert_many(&feed, events(&ledger, 300).into_iter().rev().collect()).await;
    feed.set("feed.start", "beginning").set("feed.outbox.order", "/version");
    assert_halts(&feed, &["index on /version is missing", "createIndex({ 'version': 1 })"]).await;
    let index = doc! { "key": { "version": 1 }, "name": "en", "collation": { "locale": "en" } };
    feed.database
        .run_command(doc! { "createIndexes": "outbox", "indexes": [index] })
        .await
        .unwrap();
    assert_halts(&feed, &["has another collation", "drop that index"]).await;
    feed.commits.drop_index("en").await.unwrap();

    order_by(&mut feed, "version").await;
    let _daemon = feed.start().await;

    assert_eq!(ledger.assert_delivered(&rabbit.consume(&feed.queue)).await.duplicated, 0);
}

#[tokio::test]
async fn documents_that_lack_the_order_field_may_only_come_first_in_their_key() {
    let (mut feed, rabbit) = shared_outbox("keep").await;
    order_by(&mut feed, "version").await;
    let ledger = Ledger::new(1);
    write(&feed, &ledger, 4).await;
    let unset = async |version: i32| {
        let update = doc! { "$unset": { "version": 1 } };
        feed.commits.update_one(doc! { "version": version }, update).await.unwrap();
    };

    unset(1).await;
    run(&feed, &["replay"]).await.assert(1, &["that lack /version", SETTINGS[1]]);

    unset(0).await;
    run(&feed, &["replay"]).await.assert(0, &[]);
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}

#[tokio::test]
async fn the_order_of_insertion_holds_until_a_failover_and_an_order_field_after_it() {
    let mongo = Mongo::start(MongoOptions::new().three_nodes().small_oplog()).await;
    let (mut feed, rabbit) = outbox(&mongo, "delete").await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    run(&feed, &["check"]).await.assert(0, &["no order field is set", SETTINGS[0]]);

    // A failover that the feed has followed does not count.
    let daemon = feed.start().await;
    mongo.step_down().await;
    write(&feed, &ledger, 10).await;
    feed.assert_delivered(&ledger, &consumer).await;
    wait_for_save(&feed).await;
    stop(&daemon).await;
    write(&feed, &ledger, 300).await;
    mongo.roll_oplog().await;
    let daemon = feed.start().await;
    feed.assert_delivered(&ledger, &consumer).await;
    assert_eq!(daemon.metric("replays_total").await, 1.0);
    stop(&daemon).await;

    write(&feed, &ledger, 1000).await;
    mongo.step_down().await;
    mongo.roll_oplog().await;
    assert!(stored_out_of_order(&feed, &ledger).await > 0, "the new primary has the same order");
    assert_halts(&feed, &[&["has had a failover"], &SETTINGS[..]].concat()).await;

    order_by(&mut feed, "insertedAt").await;
    let _daemon = feed.start().await;
    feed.assert_delivered(&ledger, &consumer).await;
    assert_eq!(stored(&feed).await, 0);
}

#[tokio::test]
async fn a_crash_of_mongodb_loses_the_order_of_only_what_was_stored_before_it() {
    let mongo = Mongo::start(MongoOptions::new()).await;
    let (mut before, rabbit) = outbox(&mongo, "keep").await;
    let ledger = Ledger::new(5);
    write(&before, &ledger, 1000).await;

    mongo.restart().await;

    assert!(stored_out_of_order(&before, &ledger).await > 0, "the recovery has kept the order");
    assert_halts(before.set("feed.start", "beginning"), &["or a restart", SETTINGS[0]]).await;
    let ((mut after, _), ledger) = (outbox(&mongo, "keep").await, Ledger::new(5));
    write(&after, &ledger, 1000).await;
    let _daemon = after.set("feed.start", "beginning").start().await;
    ledger.assert_delivered(&rabbit.consume(&after.queue)).await;
}

#[tokio::test]
async fn a_clustered_outbox_halts_only_if_a_key_repeats_and_no_order_is_set_or_waived() {
    let mongo = small_oplog().await;
    let (mut feed, rabbit) = outbox(&mongo, "delete").await;
    let consumer = rabbit.consume(&feed.queue);
    make_clustered(&feed).await;
    run(&feed, &["check"]).await.assert(0, &["a clustered collection", SETTINGS[0]]);
    let distinct = (0..20).map(|key| doc! { "aggregateid": key, "payload": 1 });
    insert_many(&feed, distinct.collect()).await;
    let daemon = feed.start().await;
    daemon.wait_for_metric("deleted_total", 20.0).await;
    stop(&daemon).await;

    let ledger = Ledger::new(2);
    write(&feed, &ledger, 50).await;
    mongo.roll_oplog().await;
    assert_halts(&feed, &[&["a clustered collection"], &SETTINGS[..]].concat()).await;
    order_by(&mut feed, "absent").await;
    assert_halts(&feed, &["that lack /absent", SETTINGS[1]]).await;

    feed.set("feed.outbox.order", "").set("feed.outbox.accept_unordered_replay", true);
    feed.start().await.wait_for_metric("deleted_total", 50.0).await;
    consumer.wait_for(70).await;
    assert!(ledger.audit(consumer.ids()).lost.is_empty());
}

#[tokio::test]
async fn a_sharded_outbox_is_replayed_by_its_order_field_and_halts_without_one() {
    let mongo = Mongo::start(MongoOptions::new().sharded().frequent_noops()).await;
    let (mut feed, rabbit) = outbox(&mongo, "delete").await;
    let name = feed.commits.namespace().to_string();
    mongo.admin(doc! { "shardCollection": name, "key": { "_id": "hashed" } }).await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    // One at a time, so that each shard's clock has seen the other's last insert.
    for event in events(&ledger, 200) {
        feed.commits.insert_one(event).await.unwrap();
    }
    assert!(stored_out_of_order(&feed, &ledger).await > 0, "one shard has all of the documents");
    feed.set("feed.start", "beginning");
    assert_halts(&feed, &[&["a sharded cluster"], &SETTINGS[..]].concat()).await;

    order_by(&mut feed, "insertedAt").await;
    let _daemon = feed.start().await;
    for event in events(&ledger, 20) {
        feed.commits.insert_one(event).await.unwrap();
    }

    feed.assert_delivered(&ledger, &consumer).await;
    assert_eq!(stored(&feed).await, 0);
}

#[tokio::test]
async fn an_outbox_that_is_restored_from_a_dump_needs_an_order_field() {
    let mongo = Mongo::start(MongoOptions::new()).await;
    let (mut feed, rabbit) = outbox(&mongo, "delete").await;
    let ledger = Ledger::new(2);
    stop(&feed.start().await).await;
    write(&feed, &ledger, 50).await;
    mongo.restore("rs").await;

    assert_halts(&feed, &["restored from a dump", SETTINGS[0]]).await;
    run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    assert_halts(&feed, &["restored from a dump", SETTINGS[0]]).await;

    order_by(&mut feed, "version").await;
    let _daemon = feed.start().await;
    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
}
