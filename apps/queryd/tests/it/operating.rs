//! `queryd remove`, and the statistics of `queryd list`.

use bson::doc;
use dispatcher_testkit::{Daemon, Mongo, MongoOptions, Rabbit};
use serde_json::{Value, json};

use crate::commands::{output, queryd};
use crate::peer::Peer;
use crate::{registry, site, site_on};

async fn listed(daemon: &Daemon) -> Value {
    serde_json::from_str(&output(daemon, &["list", "--json"]).await).unwrap()
}

#[tokio::test]
async fn remove_ends_every_query_of_a_name_whoever_owns_it() {
    let site = site().await;
    let daemon = site.start().await;
    let (mut shared, other) = (Peer::new(&site, "q").await, Peer::new(&site, "other").await);
    let (mut first, second) = (Peer::private(&site, "q").await, Peer::private(&site, "q").await);
    shared.properties.with_user_id("guest");
    first.properties.with_user_id("guest");
    for peer in [&shared, &other, &first, &second] {
        peer.register(json!({})).await;
    }
    let clash = Peer::new(&site, "clash").await;
    clash.register(json!({})).await;
    assert_eq!(clash.register(json!({ "limit": 1 })).await["code"], "name_conflict");

    assert_eq!(output(&daemon, &["remove", "q"]).await, "removed 3 queries\n");
    for peer in [&shared, &first, &second] {
        let removed = json!({ "kind": "removed", "name": "q", "reason": "requested" });
        assert_eq!(peer.next().await, removed);
    }
    assert_eq!(output(&daemon, &["remove", "clash"]).await, "removed 1 query\n");
    clash.until("removed").await;
    assert_eq!(registry(&site, "cqcoll").distinct("_id", doc! {}).await.unwrap(), ["other".into()]);

    let unknown = queryd(&daemon, &["remove", "q"]);
    assert_eq!(unknown.wait().await.code(), Some(1));
    assert!(unknown.stderr().contains("\"q\""), "{}", unknown.stderr());

    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    other.wait_for(json!([{ "_id": 1 }])).await;
    shared.assert_silent().await;
    for peer in [&shared, &clash] {
        let reply = peer.register(json!({ "limit": 1 })).await;
        assert!(reply["kind"] == "results" && reply["sequence"].as_i64() > Some(1), "{reply}");
    }
}

#[tokio::test]
async fn a_removal_with_no_active_instance_is_carried_out_by_the_next_one() {
    let site = site().await;
    let daemon = site.start().await;
    let (gone, back) = (Peer::new(&site, "gone").await, Peer::new(&site, "back").await);
    for peer in [&gone, &back] {
        peer.register(json!({})).await;
    }
    assert!(daemon.terminate().await.success());

    for name in ["gone", "back"] {
        let removal = queryd(&daemon, &["remove", name]);
        assert!(removal.wait().await.success() && removal.output().contains("active"));
    }
    assert_eq!(listed(&daemon).await, json!([]));
    // This comes after the removal, which therefore must not end it.
    back.send("register", back.request(json!({ "limit": 1 }))).await;

    let _daemon = site.start().await;
    assert_eq!(
        gone.next().await,
        json!({ "kind": "removed", "name": "gone", "reason": "requested" })
    );
    back.until("results").await;
    let names = Vec::from_iter(listed(&daemon).await.as_array().unwrap().clone());
    assert!(names.len() == 1 && names[0]["name"] == "back", "{names:?}");
    assert_eq!(registry(&site, "cqcoll").distinct("_id", doc! {}).await.unwrap(), ["back".into()]);
}

#[tokio::test]
async fn a_removal_that_was_cut_short_is_finished_by_the_next_list() {
    let site = site().await;
    let (daemon, peer) = (site.start().await, Peer::new(&site, "q").await);
    peer.register(json!({})).await;

    let mark = doc! { "$set": { "removed": true } };
    registry(&site, "cqcoll").update_one(doc! { "_id": "q" }, mark).await.unwrap();
    assert_eq!(listed(&daemon).await, json!([]));
    assert_eq!(peer.next().await["reason"], "requested");
}

#[tokio::test]
async fn list_shows_each_querys_runs_result_and_matching() {
    let site = site().await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    orders.insert_one(doc! { "_id": 1, "status": "open" }).await.unwrap();
    let collated = doc! { "create": "cities", "collation": { "locale": "en", "strength": 1 } };
    site.database.run_command(collated).await.unwrap();
    let mut peers = Vec::new();
    for (name, fields) in [
        ("a", json!({ "query": { "status": "open" } })),
        ("b", json!({ "query": { "status": { "$ne": "paid" } } })),
        ("c", json!({ "query": { "status": "paid" }, "mode": "count" })),
        ("d", json!({ "query": { "name": "oslo" }, "collection": "cities" })),
    ] {
        peers.push(Peer::new(&site, name).await);
        peers.last().unwrap().register(fields).await;
    }
    orders.insert_one(doc! { "_id": 2, "status": "open" }).await.unwrap();
    let documents = peers[0].next().await["documents"].to_string();
    peers[1].next().await;
    let with_statistics = doc! { "statistics": { "$exists": true } };
    assert_eq!(registry(&site, "cqcoll").count_documents(with_statistics).await.unwrap(), 0);

    let list = listed(&daemon).await;
    let column =
        |field| Value::from_iter(list.as_array().unwrap().iter().map(|it| it[field].clone()));
    assert_eq!(column("runs"), json!([2, 2, 1, 1]));
    assert_eq!(column("matched_by_value"), json!([true, false, true, false]));
    assert!(list[0]["result_documents"] == 2 && list[3]["result_documents"] == 0, "{list}");
    let bytes = list[0]["result_bytes"].as_u64().unwrap() as usize;
    assert!((documents.len() - 3..documents.len() + 100).contains(&bytes), "{list}");
    assert!(list[0]["last_run_at"].is_string() && list[0]["last_run_ms"].is_number(), "{list}");

    let table = output(&daemon, &["list"]).await;
    let lines = Vec::from_iter(table.lines());
    assert!(["RUNS", "LAST RUN", "BYTES", "MATCHING"].iter().all(|it| lines[0].contains(it)));
    assert!(lines[1].contains("by value") && lines[2].contains("every change"), "{table}");
    assert!(lines[3].contains("count"), "{table}");

    assert!(daemon.terminate().await.success());
    let stale = queryd(&daemon, &["list", "--json"]);
    assert!(
        stale.wait().await.success() && stale.stderr().contains("active"),
        "{}",
        stale.output()
    );
    let stale: Value = serde_json::from_str(&stale.stdout()).unwrap();
    assert!(stale[0]["runs"] == 2 && stale[0]["result_bytes"] == bytes, "{stale}");
}

#[tokio::test]
async fn the_documented_privileges_suffice_to_operate_and_a_reader_can_only_list() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    let on = |database: &str, collection: &str, actions: &[&str]| {
        doc! { "resource": { "db": database, "collection": collection }, "actions": actions }
    };
    let privileges = vec![
        on(site.database.name(), "", &["find", "changeStream"]),
        on(&site.name("cqdb"), "cqcoll", &["find", "insert", "update", "remove"]),
        on(&site.name("cqdb"), "cqstate", &["find", "insert", "update"]),
    ];
    mongo.admin(doc! { "createRole": "queryd", "privileges": privileges, "roles": [] }).await;
    mongo.admin(doc! { "createUser": "queryd", "pwd": "hunter2", "roles": ["queryd"] }).await;
    let read = doc! { "role": "read", "db": site.name("cqdb") };
    mongo.admin(doc! { "createUser": "reader", "pwd": "hunter3", "roles": [read] }).await;
    let daemon = site.set("mongodb.uri", mongo.uri_as("queryd", "hunter2")).start().await;
    site.collection("orders").insert_one(doc! { "status": "open" }).await.unwrap();
    let peer = Peer::new(&site, "q").await;
    let reply = peer.register(json!({ "query": { "status": "open" }, "mode": "count" })).await;
    assert_eq!(reply["count"], 1);

    let as_reader = format!("--mongodb-uri={}", mongo.uri_as("reader", "hunter3"));
    let readers_list = async || {
        let list = queryd(&daemon, &["list", "--json", &as_reader]);
        assert!(
            list.wait().await.success() && list.stderr().contains("statistics"),
            "{}",
            list.output()
        );
        serde_json::from_str::<Value>(&list.stdout()).unwrap()
    };
    let unknown = readers_list().await;
    assert!(unknown[0]["name"] == "q" && unknown[0]["runs"].is_null(), "{unknown}");
    let fresh = listed(&daemon).await;
    assert_eq!(fresh[0]["matched_by_value"], true);
    assert_eq!(readers_list().await, fresh);

    let refused = queryd(&daemon, &["remove", "q", &as_reader]);
    assert_eq!(refused.wait().await.code(), Some(1));
    assert!(refused.stderr().contains("update"), "{}", refused.stderr());
    assert_eq!(output(&daemon, &["remove", "q"]).await, "removed 1 query\n");
}
