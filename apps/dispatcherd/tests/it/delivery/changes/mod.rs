//! Feeds of changes: what they send is enough to keep a copy of the collections.

mod announcements;
mod copy;
mod fields;
mod filters;
mod images;
mod messages;
mod replica;
mod requests;
mod selection;
mod shards;
mod sizes;
mod snapshots;

use bson::{Bson, Document, doc};
use dispatcher_testkit::{Consumer, Delivery, Feed, Mongo, Rabbit, eventually, unique};
use futures_util::TryStreamExt;
use mongodb::options::WriteConcern;
use mongodb::{Collection, Database};
use serde_json::Value;

use crate::program::{DISPATCHERD, run};

/// The messages of a feed, in their order of arrival.
struct Messages {
    consumer: Consumer,
    taken: usize,
}

impl Messages {
    /// Takes the messages up to and including the first that `is_last`. Of an announcement that is
    /// copied for each collection, it gives the first copy alone.
    async fn deliveries_until(&mut self, is_last: impl Fn(&Value) -> bool) -> Vec<Delivery> {
        let mut taken = Vec::new();
        loop {
            let all = self.consumer.wait_for(self.taken + 1).await;
            for (index, delivery) in all.iter().enumerate().skip(self.taken) {
                self.taken += 1;
                let body = delivery.json();
                if index > 0 && all[index - 1].id() == delivery.id() && body.get("id").is_none() {
                    continue;
                }
                taken.push(delivery.clone());
                if is_last(&body) {
                    return taken;
                }
            }
        }
    }

    async fn until(&mut self, is_last: impl Fn(&Value) -> bool) -> Vec<Value> {
        self.deliveries_until(is_last).await.iter().map(Delivery::json).collect()
    }

    async fn until_op(&mut self, op: &str) -> Vec<Value> {
        self.until(|message| message["op"] == op).await
    }

    /// Takes the next message, which must have this `op`.
    async fn next(&mut self, op: &str) -> Value {
        let message = self.until(|_| true).await.remove(0);
        assert_eq!(message["op"], op, "{message:.500}");
        message
    }
}

/// A feed of `collection` in a new, empty database, and its messages.
async fn feed_on(mongo: &Mongo, rabbit: &Rabbit, collection: &str) -> (Feed, Messages) {
    let mut feed = Feed::create(DISPATCHERD, mongo, rabbit).await;
    feed.commits.drop().await.unwrap();
    feed.set("feed.publish", "changes").set("feed.collection", collection);
    another_feed(&feed, rabbit).await
}

async fn shared_feed(collection: &str) -> (Feed, Messages) {
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
    feed_on(mongo, rabbit, collection).await
}

/// A feed with the same settings, and with an exchange and a checkpoint of its own.
async fn another_feed(feed: &Feed, rabbit: &Rabbit) -> (Feed, Messages) {
    let (mut feed, exchange) = (feed.clone(), unique("changes"));
    feed.queue = rabbit.client().await.tap(&exchange, "topic").await;
    feed.set("feed.exchange", &*exchange).set("feed.checkpoint_key", &*exchange);
    feed.exchange = exchange;
    let consumer = rabbit.consume(&feed.queue);
    (feed, Messages { consumer, taken: 0 })
}

fn orders(feed: &Feed) -> Collection<Document> {
    feed.database.collection("orders")
}

async fn insert(feed: &Feed, collection: &str, documents: impl IntoIterator<Item = Document>) {
    let collection = feed.database.collection::<Document>(collection);
    collection.insert_many(documents).write_concern(WriteConcern::majority()).await.unwrap();
}

/// Documents whose ids count from 0.
fn numbered(count: i32) -> impl Iterator<Item = Document> {
    (0..count).map(|id| doc! { "_id": id })
}

/// Changes one order, with an update document or a pipeline.
async fn update(feed: &Feed, id: i32, change: impl Into<mongodb::options::UpdateModifications>) {
    let outcome = orders(feed).update_one(doc! { "_id": id }, change).await.unwrap();
    assert_eq!(outcome.modified_count, 1);
}

async fn delete(feed: &Feed, id: i32) {
    assert_eq!(orders(feed).delete_one(doc! { "_id": id }).await.unwrap().deleted_count, 1);
}

async fn create_with_images(database: &Database, name: &str) {
    let create = doc! { "create": name, "changeStreamPreAndPostImages": { "enabled": true } };
    database.run_command(create).await.unwrap();
}

/// Renames a collection, and drops the one that has the new name.
async fn rename(database: &Database, from: &str, to: &str) {
    let [from, to] = [from, to].map(|name| format!("{}.{name}", database.name()));
    let rename = doc! { "renameCollection": from, "to": to, "dropTarget": true };
    database.client().database("admin").run_command(rename).await.unwrap();
}

/// Shards a collection by `region`, with `eu` on one shard and `us` on the other.
async fn spread_by_region(mongo: &Mongo, database: &Database, collection: &str) {
    let name = format!("{}.{collection}", database.name());
    mongo.admin(doc! { "shardCollection": &name, "key": { "region": 1 } }).await;
    mongo.admin(doc! { "split": &name, "middle": { "region": "m" } }).await;
    let [_, away] = mongo.shards_of(database.name()).await;
    mongo.admin(doc! { "moveChunk": name, "find": { "region": "us" }, "to": away }).await;
}

async fn assert_on_both_shards(database: &Database, collection: &str) {
    let collection = database.collection::<Document>(collection);
    let counts = collection.aggregate([doc! { "$collStats": { "count": {} } }]).await.unwrap();
    let shards: Vec<Document> = counts.try_collect().await.unwrap();
    let is_used = |shard: &&Document| to_json(*shard)["count"].as_u64() > Some(0);
    assert_eq!(shards.iter().filter(is_used).count(), 2, "{shards:?}");
}

fn to_json(value: impl Into<Bson>) -> Value {
    value.into().into_relaxed_extjson()
}

/// The results of a pipeline, as messages would hold them.
async fn stored(database: &Database, collection: &str, pipeline: Vec<Document>) -> Vec<Value> {
    let found = database.collection::<Document>(collection).aggregate(pipeline).await.unwrap();
    found.map_ok(to_json).try_collect().await.unwrap()
}

/// One field of each message that has this `op`.
fn each(messages: &[Value], op: &str, field: &str) -> Vec<Value> {
    let has_op = |message: &&Value| message["op"] == op;
    messages.iter().filter(has_op).map(|message| message[field].clone()).collect()
}

/// Each message as its `op`, followed by its collection and its id if it has them.
fn outline(messages: &[Value]) -> Vec<String> {
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let line = |message: &Value| {
        let words = ["op", "collection", "id"].into_iter().filter_map(|field| message.get(field));
        words.map(word).collect::<Vec<_>>().join(" ")
    };
    messages.iter().map(line).collect()
}

fn version(message: &Value) -> &str {
    message["version"].as_str().unwrap_or_else(|| panic!("no version in {message}"))
}

/// Whether it ends the snapshot of a whole database.
fn ends_database(message: &Value) -> bool {
    message["op"] == "snapshotEnd" && message.get("collection").is_none()
}

/// What `status` says of the feed's snapshot.
async fn snapshot_status(feed: &Feed) -> Value {
    run(feed, &["status", "--json"]).await.json()[0]["snapshot"].take()
}

/// Waits until the checkpoint is past some documents of this collection's snapshot.
async fn wait_for_progress(feed: &Feed, collection: &str) -> Value {
    eventually("a snapshot's progress to be saved", async || {
        let status = snapshot_status(feed).await;
        let has_begun = status["collection"] == collection && status["documents"] != 0;
        if has_begun { Ok(status) } else { Err(status) }
    })
    .await
}

/// The result and the text of the findings that `check` gives under this name.
async fn findings(feed: &Feed, name: &str) -> Vec<(String, String)> {
    let report = run(feed, &["check", "--json"]).await.json();
    let named = report["checks"].as_array().unwrap().iter().filter(|line| line["check"] == name);
    named.map(|line| (line["result"].as_str().unwrap().to_owned(), line.to_string())).collect()
}

/// Asserts that `check` and the daemon both fail, and give this reason.
async fn assert_refused(feed: &Feed, reason: &str) {
    for ran in <[_; 2]>::from(tokio::join!(run(feed, &["check"]), run(feed, &[]))) {
        assert!(matches!(ran.status, Some(1 | 2)) && ran.output().contains(reason), "{ran:?}");
    }
}
