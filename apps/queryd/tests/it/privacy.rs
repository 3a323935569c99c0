//! Nothing of an excluded collection leaves MongoDB, and no reply key reaches a log.

use bson::doc;
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, eventually};
use serde_json::json;

use crate::peer::Peer;
use crate::{registry, site, site_on};

#[tokio::test]
async fn the_embedded_feed_carries_no_data_and_nothing_of_an_excluded_collection() {
    let mut site = site().await;
    let database = site.database.name().to_owned();
    // A dot in a pattern is a dot, and another database's pattern allows nothing here.
    let allowed = format!("{database}.orders,{database}.s.cret*,elsewhere.*");
    let _daemon = site.set("queries.allow", allowed).start().await;
    let peer = Peer::new(&site, "q").await;
    let tap = peer.amqp.tap(&site.name("log.publisher.ex"), "topic").await;
    peer.register(json!({})).await;

    let id = || doc! { "_id": "secret-id" };
    for name in ["secrets", "orders-secret", "orders"] {
        let collection = site.collection(name);
        collection.insert_one(doc! { "_id": "secret-id", "a": "secret", "b": 1 }).await.unwrap();
        let update = doc! { "$set": { "a": "secret-2" }, "$unset": { "b": 1 } };
        collection.update_one(id(), update).await.unwrap();
        collection.replace_one(id(), doc! { "a": "secret-3" }).await.unwrap();
        collection.delete_one(id()).await.unwrap();
    }
    site.collection("secrets").insert_one(doc! { "_id": "moved" }).await.unwrap();
    let rename = async |from: &str, to: &str| {
        let (from, to) = (format!("{database}.{from}"), format!("{database}.{to}"));
        Mongo::shared()
            .await
            .admin(doc! { "renameCollection": from, "to": to, "dropTarget": true })
            .await;
    };
    rename("secrets", "orders").await;
    peer.wait_for(json!([{ "_id": "moved" }])).await;
    rename("orders", "secrets").await;
    peer.wait_for(json!([])).await;
    site.database.drop().await.unwrap();

    let mut updates = Vec::new();
    loop {
        let change = peer.amqp.next(&tap).await;
        let whole = format!("{} {} {:?}", change.routing_key, change.text(), change.properties);
        assert!(!whole.contains("secret"), "{whole}");
        match change.json()["op"].as_str().unwrap() {
            "update" => updates.push(change.json()["paths"].clone()),
            "dropDatabase" => break,
            _ => {}
        }
    }
    assert_eq!(updates, [json!(["a", "b"])]);
}

#[tokio::test]
async fn a_view_that_takes_the_name_during_a_run_shows_nothing_of_its_source() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    let namespace = format!("{}.orders", site.database.name());
    let _daemon = site.set("queries.allow", &*namespace).start().await;
    site.collection("users").insert_one(doc! { "password_hash": "s3cret" }).await.unwrap();
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({})).await;

    // The run for the next insert is held up until the view has the name.
    let data = doc! {
        "failCommands": ["find"], "namespace": namespace, "blockConnection": true, "blockTimeMS": 3000,
    };
    mongo
        .admin(doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": data })
        .await;
    site.collection("orders").insert_one(doc! { "_id": 2 }).await.unwrap();
    let is_held = async || {
        let found = mongo.admin(doc! { "currentOp": 1, "command.find": "orders" }).await;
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
