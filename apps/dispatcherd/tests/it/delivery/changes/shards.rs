//! What is particular to a sharded collection.

use std::collections::BTreeSet;

use bson::doc;
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit};
use serde_json::{Value, json};

use super::{assert_on_both_shards, each, feed_on, insert, orders, spread_by_region};

/// A cluster is slow to start, so one serves all of these.
#[tokio::test]
async fn a_sharded_collection_is_read_whole_and_its_messages_have_the_whole_key() {
    let options = MongoOptions::new().sharded().frequent_noops();
    let (mongo, rabbit) = tokio::join!(Mongo::start(options), Rabbit::shared());
    tokio::join!(
        Box::pin(equal_ids_on_two_shards_are_both_read(&mongo, rabbit)),
        Box::pin(every_message_has_the_shard_key(&mongo, rabbit)),
        Box::pin(an_excluded_shard_key_is_in_no_message(&mongo, rabbit)),
    );
}

async fn equal_ids_on_two_shards_are_both_read(mongo: &Mongo, rabbit: &Rabbit) {
    let (feed, mut messages) = feed_on(mongo, rabbit, "*").await;
    // With one more document in front, a page of any size ends within a pair in one of the two.
    let collections = [("even", 0), ("odd", 1)];
    for (name, singles) in collections {
        spread_by_region(mongo, &feed.database, name).await;
        insert(&feed, name, (-singles..100).map(|id| doc! { "_id": id, "region": "eu" })).await;
        insert(&feed, name, (0..100).map(|id| doc! { "_id": id, "region": "us" })).await;
        assert_on_both_shards(&feed.database, name).await;
    }

    let _daemon = feed.start().await;

    for (name, singles) in collections {
        let keys = each(&messages.until_op("snapshotEnd").await, "read", "key");
        let distinct: BTreeSet<_> = keys.iter().map(Value::to_string).collect();
        assert_eq!([keys.len(), distinct.len()], [200 + singles as usize; 2], "{name}");
    }
}

async fn every_message_has_the_shard_key(mongo: &Mongo, rabbit: &Rabbit) {
    let (feed, mut messages) = feed_on(mongo, rabbit, "orders").await;
    let (orders, key) = (orders(&feed), doc! { "region": 1, "shop.code": 1 });
    mongo.admin(doc! { "shardCollection": orders.namespace().to_string(), "key": key }).await;
    let order = |id: i32| doc! { "_id": id, "region": "eu", "shop": { "code": 7 } };
    let key = |id: i32| json!({ "region": "eu", "shop.code": 7, "_id": id });
    insert(&feed, "orders", [order(1), doc! { "_id": 2, "region": "eu" }]).await;
    let _daemon = feed.start().await;
    let read = each(&messages.until_op("snapshotEnd").await, "read", "key");
    assert_eq!(read, [key(1), json!({ "region": "eu", "_id": 2 })]);

    let filter = doc! { "_id": 3, "region": "eu", "shop.code": 7 };
    insert(&feed, "orders", [order(3)]).await;
    orders.update_one(filter.clone(), doc! { "$set": { "n": 2 } }).await.unwrap();
    orders.replace_one(filter.clone(), order(3)).await.unwrap();
    orders.delete_one(filter).await.unwrap();

    for op in ["insert", "update", "replace", "delete"] {
        let message = messages.next(op).await;
        assert_eq!(json!([message["id"], message["key"]]), json!([3, key(3)]));
    }
}

async fn an_excluded_shard_key_is_in_no_message(mongo: &Mongo, rabbit: &Rabbit) {
    let (mut feed, mut messages) = feed_on(mongo, rabbit, "orders").await;
    let (orders, key) = (orders(&feed), doc! { "region": 1, "owner.email": 1 });
    mongo.admin(doc! { "shardCollection": orders.namespace().to_string(), "key": key }).await;
    let order = |id: i32| doc! { "_id": id, "region": "eu", "owner": { "email": "s3cret" } };
    insert(&feed, "orders", [order(1)]).await;
    feed.set("feed.exclude_fields", ["owner"]);
    feed.set("feed.routing_key", "{/region}.{/owner/email}.{/owner.email}");
    let _daemon = feed.set("feed.headers.owner", "{/owner/email}{/owner.email}").start().await;
    let mut all = messages.deliveries_until(|message| message["op"] == "snapshotEnd").await;

    let filter = doc! { "_id": 2, "region": "eu", "owner.email": "s3cret" };
    insert(&feed, "orders", [order(2)]).await;
    orders.update_one(filter.clone(), doc! { "$set": { "n": 2 } }).await.unwrap();
    orders.delete_one(filter).await.unwrap();
    all.extend(messages.deliveries_until(|message| message["op"] == "delete").await);

    for message in all.iter().filter(|message| message.json().get("id").is_some()) {
        let (body, headers) = (message.json(), message.headers());
        assert_eq!(body["key"], json!({ "region": "eu", "_id": body["id"] }));
        assert_eq!(message.routing_key, "eu..");
        assert!(!format!("{body} {headers}").contains("s3cret"), "{body} {headers}");
    }
}
