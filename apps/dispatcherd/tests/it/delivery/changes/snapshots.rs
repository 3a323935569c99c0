//! What a snapshot sends, for every kind of id and collection.

use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, Timestamp, Uuid, doc};
use dispatcher_testkit::{Delivery, Mongo, MongoOptions, Rabbit, eventually};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::replica::{Replica, by_id};
use super::{
    each, ends_database, feed_on, insert, numbered, orders, outline, shared_feed, stored, version,
};
use crate::delivery::stop;
use crate::program::run;

#[tokio::test]
async fn a_new_feed_sends_a_resync_and_then_each_collection_between_its_marks() {
    let (feed, mut messages) = shared_feed("*").await;
    insert(&feed, "users", [doc! { "_id": 1, "name": "Ada" }]).await;
    insert(&feed, "orders", [doc! { "_id": 2 }, doc! { "_id": 1 }]).await;
    feed.database.create_collection("empty").await.unwrap();
    feed.database.run_command(doc! { "create": "view", "viewOn": "users" }).await.unwrap();

    let _daemon = feed.start().await;

    let deliveries = messages.deliveries_until(ends_database).await;
    let all: Vec<Value> = deliveries.iter().map(Delivery::json).collect();
    let expected = [
        "resync",
        "snapshotStart empty",
        "snapshotEnd empty",
        "snapshotStart orders",
        "read orders 1",
        "read orders 2",
        "snapshotEnd orders",
        "snapshotStart users",
        "read users 1",
        "snapshotEnd users",
        "snapshotEnd",
    ];
    assert_eq!(outline(&all), expected);
    assert_eq!(all[0]["snapshot"], true);
    assert_eq!(each(&all, "snapshotEnd", "since")[..3], each(&all, "snapshotStart", "version"));
    assert!(all[10]["since"].as_str().unwrap() <= version(&all[1]));
    for version in all.iter().map(version) {
        assert!(version.len() == 25 && version.bytes().all(|it| it.is_ascii_hexdigit()));
    }

    let (read, database) = (&all[8], feed.database.name());
    assert_eq!(
        json!([read["key"], read["document"]]),
        json!([{ "_id": 1 }, { "_id": 1, "name": "Ada" }])
    );
    assert!(read["clusterTime"]["$timestamp"].is_object() && version(read) >= version(&all[7]));
    for delivery in &deliveries[7..10] {
        assert_eq!(delivery.routing_key, format!("{database}.users"));
        let headers =
            json!({ "op": delivery.json()["op"], "database": database, "collection": "users" });
        assert_eq!(delivery.headers(), headers);
    }
}

fn ids_of_every_type() -> Vec<Bson> {
    vec![
        Bson::MaxKey,
        Bson::MinKey,
        Bson::Null,
        f64::NAN.into(),
        (-1).into(),
        2.5.into(),
        (1_i64 << 60).into(),
        "".into(),
        "$text".into(),
        doc! {}.into(),
        doc! { "a": [1] }.into(),
        Uuid::from_bytes([7; 16]).into(),
        ObjectId::from_bytes([7; 12]).into(),
        true.into(),
        DateTime::from_millis(1000).into(),
        Timestamp { time: 1, increment: 1 }.into(),
    ]
}

#[tokio::test]
async fn each_document_is_read_once_whatever_its_id_and_its_collection() {
    // The collation's order differs from that of the bytes, at every step.
    let words = || ["a", "B", "c", "D", "é", "F", "9", "10"].map(Bson::from).to_vec();
    let collation = doc! { "locale": "en", "strength": 2, "numericOrdering": true };
    let clustered = doc! { "key": { "_id": 1 }, "unique": true };
    let cases = [
        (doc! {}, ids_of_every_type()),
        (doc! { "clusteredIndex": &clustered }, ids_of_every_type()),
        (doc! { "capped": true, "size": 100_000 }, ids_of_every_type()),
        (doc! { "collation": &collation }, words()),
        (doc! { "collation": &collation, "clusteredIndex": &clustered }, words()),
    ];
    join_all(cases.map(async |(options, ids)| {
        let (mut feed, mut messages) = shared_feed("orders").await;
        let mut create = doc! { "create": "orders" };
        create.extend(options.clone());
        feed.database.run_command(create).await.unwrap();
        insert(&feed, "orders", ids.into_iter().map(|id| doc! { "_id": id })).await;

        // At this rate each document is a page of its own.
        let _daemon = feed.set("feed.snapshot_rate", 9).start().await;

        let read = each(&messages.until_op("snapshotEnd").await, "read", "document");
        let sorted = stored(&feed.database, "orders", vec![doc! { "$sort": { "_id": 1 } }]).await;
        assert_eq!(read, sorted, "{options}");
    }))
    .await;
}

#[tokio::test]
async fn a_snapshot_keeps_to_its_rate() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    insert(&feed, "orders", numbered(600)).await;
    let started = Instant::now();

    let _daemon = feed.set("feed.snapshot_rate", 200).spawn();

    assert_eq!(each(&messages.until_op("snapshotEnd").await, "read", "id").len(), 600);
    // The last page is not waited for, and can hold a second's documents.
    assert!(started.elapsed() >= Duration::from_secs(2), "{:?}", started.elapsed());
}

#[tokio::test]
async fn a_feed_that_is_too_far_behind_for_a_snapshot_catches_up_first() {
    let options = MongoOptions::new().arg("--setParameter=minSnapshotHistoryWindowInSeconds=2");
    let (mongo, rabbit) = tokio::join!(Mongo::start(options), Rabbit::shared());
    let (mut feed, mut messages) = feed_on(&mongo, rabbit, "orders").await;
    insert(&feed, "orders", [doc! { "_id": "stored" }]).await;
    stop(&feed.set("feed.start", "now").start().await).await;
    insert(&feed, "orders", numbered(1500)).await;
    orders(&feed).update_many(doc! {}, doc! { "$set": { "n": 1 } }).await.unwrap();
    let time = mongo.admin(doc! { "hello": 1 }).await.get_timestamp("operationTime").unwrap();
    let concern = doc! { "level": "snapshot", "atClusterTime": time };
    eventually("MongoDB to forget that time", async || {
        insert(&feed, "elsewhere", [Document::new()]).await;
        let find =
            doc! { "find": "orders", "limit": 1, "singleBatch": true, "readConcern": &concern };
        let found = feed.database.run_command(find).await;
        found.is_err_and(|error| error.to_string().contains("SnapshotTooOld"))
    })
    .await;
    run(&feed, &["snapshot"]).await.assert(0, &[]);

    let _daemon = feed.start().await;

    let backlog = messages.until_op("read").await;
    assert_eq!(each(&backlog, "update", "id").len(), 1501);
    let mut replica = Replica::from_deltas();
    backlog.iter().chain(&messages.until_op("snapshotEnd").await).for_each(|it| replica.apply(it));
    assert_eq!(replica.irregularities.first(), None);
    assert!(replica.documents("orders") == by_id(stored(&feed.database, "orders", vec![]).await));
}

#[tokio::test]
async fn a_database_that_is_dropped_with_its_checkpoint_and_left_empty_empties_the_copy() {
    join_all(["orders", "*"].map(async |watched| {
        let (feed, mut messages) = shared_feed(watched).await;
        let mut replica = Replica::from_deltas();
        let mut follow_snapshot = async || {
            let is_last =
                |it: &Value| it["op"] == "snapshotEnd" && (watched != "*" || ends_database(it));
            let daemon = feed.start().await;
            messages.until(is_last).await.iter().for_each(|message| replica.apply(message));
            stop(&daemon).await;
            replica.documents("orders").len()
        };
        insert(&feed, "orders", numbered(3)).await;
        assert_eq!(follow_snapshot().await, 3);

        feed.database.drop().await.unwrap();

        assert_eq!(follow_snapshot().await, 0, "{watched}");
    }))
    .await;
}
