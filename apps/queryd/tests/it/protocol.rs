use bson::{DateTime, doc, oid::ObjectId};
use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
use dispatcher_adapter_mongo_changestream::{ChangeOptions, ChangeStreamSource, OnHistoryLost};
use dispatcher_core::{Phase, Settings, Start};
use dispatcher_runtime::Dispatcher;
use dispatcher_runtime::encode::Changes;
use dispatcher_testkit::{MemoryStore, Rabbit, eventually};
use serde_json::json;

use crate::peer::Peer;
use crate::site;

#[tokio::test]
async fn replies_have_the_documented_fields_and_keep_bson_types() {
    let site = site().await;
    let (_daemon, orders) = (site.start().await, site.collection("orders"));
    let peer = Peer::new(&site, "q").await;
    let since = json!({ "at": { "$gt": { "$date": "2020-01-01T00:00:00Z" } } });
    let request = json!({ "query": since, "projection": { "at": 1 }, "mode": "diff" });
    let empty = json!({ "kind": "results", "name": "q", "sequence": 1, "documents": [] });
    assert_eq!(peer.register(request.clone()).await, empty);

    let (id, at) = (ObjectId::new(), DateTime::from_millis(1_700_000_000_000));
    orders.insert_one(doc! { "_id": id, "at": at, "hidden": true }).await.unwrap();
    let id = json!({ "$oid": id.to_hex() });
    let document = json!({ "_id": id, "at": { "$date": "2023-11-14T22:13:20Z" } });
    let diff = |sequence, added, removed| {
        json!({
            "kind": "diff", "name": "q", "sequence": sequence,
            "added": added, "changed": [], "removed": removed,
        })
    };
    assert_eq!(peer.next().await, diff(2, json!([document]), json!([])));

    let full = json!({ "kind": "results", "name": "q", "sequence": 3, "documents": [document] });
    assert_eq!(peer.register(request).await, full);
    orders.delete_many(doc! {}).await.unwrap();
    assert_eq!(peer.next().await, diff(4, json!([]), json!([id])));

    let removed = json!({ "kind": "removed", "name": "q", "reason": "requested" });
    assert_eq!(peer.remove().await, removed);
    assert_eq!(peer.remove().await, removed);
    assert_eq!(peer.register(json!({})).await["sequence"], 5);
}

#[tokio::test]
async fn a_dropped_or_renamed_collection_gives_the_right_results() {
    let site = site().await;
    let (_daemon, database) = (site.start().await, site.database.name());
    let (orders, archive) = (Peer::new(&site, "orders").await, Peer::new(&site, "archive").await);
    let insert = async |id| site.collection("orders").insert_one(doc! { "_id": id }).await.unwrap();
    let rename = async |from: &str, to: &str| {
        let rename = doc! { "renameCollection": from, "to": to, "dropTarget": true };
        site.database.client().database("admin").run_command(rename).await.unwrap();
    };
    insert(1).await;
    assert_eq!(orders.register(json!({})).await["documents"], json!([{ "_id": 1 }]));
    assert_eq!(archive.register(json!({ "collection": "archive" })).await["documents"], json!([]));

    rename(&format!("{database}.orders"), &format!("{database}.archive")).await;
    orders.wait_for(json!([])).await;
    archive.wait_for(json!([{ "_id": 1 }])).await;

    let elsewhere = site.database.client().database(&site.name("elsewhere"));
    elsewhere.collection("new").insert_one(doc! { "_id": 2 }).await.unwrap();
    rename(&format!("{}.new", elsewhere.name()), &format!("{database}.archive")).await;
    archive.wait_for(json!([{ "_id": 2 }])).await;

    site.collection("archive").drop().await.unwrap();
    archive.wait_for(json!([])).await;

    insert(3).await;
    orders.wait_for(json!([{ "_id": 3 }])).await;
    site.database.drop().await.unwrap();
    orders.wait_for(json!([])).await;
    insert(4).await;
    orders.wait_for(json!([{ "_id": 4 }])).await;
}

#[tokio::test]
async fn an_external_feed_drives_the_queries() {
    let mut site = site().await;
    let daemon = site.set("queries.feed", "external").start().await;
    let broker = Connector::from_uri(&Rabbit::shared().await.uri()).unwrap();
    let (mut options, mut settings) = (ChangeOptions::default(), Settings::default());
    options.on_history_lost = OnHistoryLost::Resync;
    settings.start = Start::Now;
    let feed = Dispatcher::new(
        ChangeStreamSource::changes(site.database.client().clone(), site.database.name(), None)
            .options(options),
        AmqpPublisher::new(broker, site.name("log.publisher.ex")),
        MemoryStore::default(),
        Changes::new(),
    )
    .settings(settings);
    let handle = feed.handle();
    tokio::spawn(feed.run());
    eventually("the feed", async || handle.status().phase == Phase::Live).await;

    let peer = Peer::new(&site, "q").await;
    peer.register(json!({})).await;
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(peer.next().await["documents"], json!([{ "_id": 1 }]));
    assert_eq!(daemon.metric("changes_total").await, 1.0);
}
