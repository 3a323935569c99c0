//! Nothing of an excluded collection leaves MongoDB, and no reply key reaches a log.

use bson::doc;
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, eventually};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::{registry, site, site_on};

#[tokio::test]
async fn no_change_reaches_the_broker_and_nothing_of_an_excluded_collection_leaves_mongodb() {
    let (mut site, mongo, rabbit) = (site().await, Mongo::shared().await, Rabbit::shared().await);
    let (to_mongo, to_rabbit) = (mongo.proxy(), rabbit.proxy());
    to_mongo.record();
    to_rabbit.record();
    site.set("mongodb.uri", mongo.uri_via(&to_mongo))
        .set("rabbitmq.uri", rabbit.uri_via(&to_rabbit));
    let database = site.database.name().to_owned();
    // A dot in a pattern is a dot, and another database's pattern allows nothing here.
    let allowed = format!("{database}.orders,{database}.s.cret*,elsewhere.*");
    let daemon = site.set("queries.allow", allowed).start().await;
    let (exchange, queue) = (site.name("log.publisher.ex"), site.name("cq.executor.queue"));
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({ "query": { "_id": "moved" } })).await;
    assert!(!peer.amqp.exchange_exists(&exchange).await && !peer.amqp.queue_exists(&queue).await);
    let tap = peer.amqp.tap(&exchange, "topic").await;

    for (name, word) in [("secrets", "secret"), ("orders-secret", "secret"), ("orders", "unasked")]
    {
        let create = doc! { "create": name, "changeStreamPreAndPostImages": { "enabled": true } };
        site.database.run_command(create).await.unwrap();
        let (collection, id) = (site.collection(name), || doc! { "_id": word });
        collection.insert_one(doc! { "_id": word, word: word, "b": 1 }).await.unwrap();
        let update = doc! { "$set": { word: format!("{word}-2") }, "$unset": { "b": 1 } };
        collection.update_one(id(), update).await.unwrap();
        collection.replace_one(id(), doc! { word: format!("{word}-3") }).await.unwrap();
        collection.delete_one(id()).await.unwrap();
    }
    site.collection("secrets").insert_one(doc! { "_id": "moved" }).await.unwrap();
    let rename = async |from: &str, to: &str| {
        let (from, to) = (format!("{database}.{from}"), format!("{database}.{to}"));
        mongo.admin(doc! { "renameCollection": from, "to": to, "dropTarget": true }).await;
    };
    rename("secrets", "orders").await;
    peer.wait_for(json!([{ "_id": "moved" }])).await;
    rename("orders", "secrets").await;
    peer.wait_for(json!([])).await;
    let changes = daemon.metric("changes_total").await;
    site.database.drop().await.unwrap();
    daemon.wait_for_metric("changes_total", changes + 1.0).await;

    assert!(to_mongo.has_carried("unasked-2") && !to_mongo.has_carried("secret"));
    assert!(to_rabbit.has_carried("moved"));
    assert!(!to_rabbit.has_carried("unasked") && !to_rabbit.has_carried("secret"));
    assert!(peer.amqp.get(&tap).await.is_none() && !daemon.output().contains("unasked"));
}

#[tokio::test]
async fn a_view_that_takes_the_name_during_a_run_shows_nothing_of_its_source() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    replace_with_a_view_during_a_run(&mongo, "find", json!({})).await;
    let count = json!({ "mode": "count", "group_by": "password_hash" });
    replace_with_a_view_during_a_run(&mongo, "aggregate", count).await;
}

async fn replace_with_a_view_during_a_run(mongo: &Mongo, command: &str, request: Value) {
    let mut site = site_on(mongo, Rabbit::shared().await).await;
    let namespace = format!("{}.orders", site.database.name());
    let _daemon = site.set("queries.allow", &*namespace).start().await;
    site.collection("users").insert_one(doc! { "password_hash": "s3cret" }).await.unwrap();
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    let peer = Peer::new(&site, "q").await;
    peer.register(request).await;

    // The run for the next insert is held up until the view has the name.
    let data = doc! {
        "failCommands": [command], "namespace": namespace, "blockConnection": true, "blockTimeMS": 3000,
    };
    mongo
        .admin(doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": data })
        .await;
    site.collection("orders").insert_one(doc! { "_id": 2 }).await.unwrap();
    let is_held = async || {
        let found =
            mongo.admin(doc! { "currentOp": 1, format!("command.{command}"): "orders" }).await;
        !found.get_array("inprog").unwrap().is_empty()
    };
    eventually("the run to be held up", is_held).await;
    site.collection("orders").drop().await.unwrap();
    site.database.run_command(doc! { "create": "orders", "viewOn": "users" }).await.unwrap();
    assert!(is_held().await);

    let reply = peer.next().await;
    assert_eq!(reply["code"], "not_a_collection", "{reply}");
}

#[tokio::test]
async fn the_error_for_an_unreadable_query_does_not_show_its_reply_key() {
    let site = site().await;
    let key = uuid::Uuid::new_v4().to_string();
    registry(&site, "cqcoll").insert_one(doc! { "_id": &key, "format": 3 }).await.unwrap();

    let daemon = site.spawn();
    assert_eq!(daemon.wait().await.code(), Some(1));
    let log = daemon.output();
    assert!(log.contains(&key[..8]) && !log.contains(&key), "{log}");
}
