//! Change streams on real servers.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod changes;

use bson::{Document, doc};
use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_core::{Entry, Replay, Source};
use dispatcher_testkit::source_contract::{documents, read_documents, read_to_end};
use dispatcher_testkit::{Mongo, MongoOptions, eventually, source_contract};

source_contract!(|client, database: &str, collection: &str| ChangeStreamSource::new(
    client, database, collection
));

fn operations(entries: &[Entry]) -> Vec<&str> {
    documents(entries).map(|event| event.get_str("operationType").unwrap()).collect()
}

#[tokio::test]
async fn a_databases_changes_are_all_given_but_for_the_excluded_collection() {
    let mongo = Mongo::shared().await;
    let database = mongo.database("changes").await;
    let name = database.name();
    let mut source =
        ChangeStreamSource::changes(database.client().clone(), name, None).exclude("state");
    let now = source.now().await.unwrap();
    source.open(&now).await.unwrap();

    let orders = database.collection::<Document>("orders");
    orders.insert_one(doc! { "_id": 1 }).await.unwrap();
    database.collection("state").insert_one(doc! { "_id": 1 }).await.unwrap();
    orders.update_one(doc! {}, doc! { "$set": { "a": 1 } }).await.unwrap();
    orders.replace_one(doc! {}, doc! { "b": 1 }).await.unwrap();
    orders.delete_one(doc! {}).await.unwrap();
    mongo
        .admin(doc! { "renameCollection": format!("{name}.orders"), "to": format!("{name}.old") })
        .await;
    database.drop().await.unwrap();
    orders.insert_one(doc! { "_id": 2 }).await.unwrap();

    let expected =
        ["insert", "update", "replace", "delete", "rename", "drop", "dropDatabase", "insert"];
    assert_eq!(operations(&read_documents(&mut source, expected.len()).await), expected);
}

#[tokio::test]
async fn a_replay_of_changes_is_one_resync() {
    let database = Mongo::shared().await.database("changes").await;
    let mut source =
        ChangeStreamSource::changes(database.client().clone(), database.name(), Some("orders"));
    let replay = Replay::new(source.now().await.unwrap(), None);
    source.open_replay(&replay).await.unwrap();
    assert_eq!(operations(&read_to_end(&mut source, 1024).await), ["resync"]);
}

#[tokio::test]
async fn a_shard_that_is_added_while_a_source_is_behind_is_not_taken_for_a_restored_one() {
    let options = MongoOptions::new().spare_shard();
    let mongo = Mongo::start(options.arg("--setParameter=periodicNoopIntervalSecs=1")).await;
    let database = mongo.database("behind").await;
    let commits = database.collection::<Document>("commits");
    let mut source = ChangeStreamSource::new(database.client().clone(), database.name(), "commits");
    let start = source.now().await.unwrap();
    commits.insert_one(doc! { "_id": 1 }).await.unwrap();
    let written = source.now().await.unwrap().time;
    eventually("a later second", async || {
        source.now().await.unwrap().time.seconds > written.seconds
    })
    .await;
    mongo.add_spare_shard().await;

    source.open(&start).await.unwrap();
    let entries = read_documents(&mut source, 1).await;
    let first = entries.iter().position(|entry| matches!(entry, Entry::Document(_))).unwrap();
    let Entry::Position(behind) = &entries[first + 1] else { panic!("no position follows") };
    assert_eq!(behind.history.shards.as_deref().unwrap().len(), 2);
    let name = commits.namespace().to_string();
    mongo.admin(doc! { "shardCollection": &name, "key": { "_id": 1 } }).await;
    mongo.admin(doc! { "moveChunk": name, "find": { "_id": 1 }, "to": "shard1" }).await;
    commits.insert_one(doc! { "_id": 2 }).await.unwrap();

    source.open(behind).await.unwrap();
    let entries = read_documents(&mut source, 1).await;
    assert_eq!(documents(&entries).next().unwrap().get_i32("_id").unwrap(), 2);
}
