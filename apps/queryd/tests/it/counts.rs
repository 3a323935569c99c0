//! Queries in the mode `count`.

use bson::{Bson, doc};
use dispatcher_query_runtime::{Code, Error, Mode, Query};
use dispatcher_testkit::{Rabbit, Signal, in_time};
use serde_json::json;

use crate::commands::queryd;
use crate::matching::{Profiler, register_many};
use crate::peer::Peer;
use crate::{rust_client, site};

#[tokio::test]
async fn a_count_follows_every_kind_of_write_and_outlasts_a_restart() {
    let site = site().await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    let peer = Peer::new(&site, "q").await;
    let count = |sequence: i32, count: i32| json!({ "kind": "count", "name": "q", "sequence": sequence, "count": count });
    let request = json!({ "mode": "count", "query": { "status": "open" } });
    assert_eq!(peer.register(request).await, count(1, 0));

    orders.insert_one(doc! { "_id": 1, "status": "open" }).await.unwrap();
    assert_eq!(peer.next().await, count(2, 1));
    orders.insert_one(doc! { "_id": 2, "status": "paid" }).await.unwrap();
    orders.update_one(doc! { "_id": 2 }, doc! { "$set": { "status": "open" } }).await.unwrap();
    assert_eq!(peer.next().await, count(3, 2));
    orders.update_one(doc! { "_id": 2 }, doc! { "$unset": { "status": 1 } }).await.unwrap();
    assert_eq!(peer.next().await, count(4, 1));

    assert!(daemon.terminate().await.success());
    let _daemon = site.start().await;
    assert_eq!(peer.next().await, count(5, 1));
    orders.replace_one(doc! { "_id": 1 }, doc! { "status": "paid" }).await.unwrap();
    assert_eq!(peer.next().await, count(6, 0));
    orders.replace_one(doc! { "_id": 2 }, doc! { "status": "open" }).await.unwrap();
    assert_eq!(peer.next().await, count(7, 1));
    orders.delete_one(doc! { "_id": 2 }).await.unwrap();
    assert_eq!(peer.next().await, count(8, 0));
}

#[tokio::test]
async fn groups_come_in_mongodbs_order_and_within_the_size_limit() {
    let mut site = site().await;
    let _daemon = site.set("limits.max_result_size", "2KiB").start().await;
    let (orders, peer) = (site.collection("orders"), Peer::new(&site, "q").await);
    let reply = peer.register(json!({ "mode": "count", "group_by": "to.city" })).await;
    assert_eq!((&reply["count"], &reply["groups"]), (&json!(0), &json!([])));

    let cities: [Bson; 5] =
        ["Oslo".into(), "Oslo".into(), Bson::Null, 7.into(), vec!["Oslo"].into()];
    let documents = cities.into_iter().map(|city| doc! { "to": { "city": city } });
    orders.insert_many(documents.chain([doc! {}])).await.unwrap();
    let mut reply = peer.next().await;
    while reply["count"] != 6 {
        reply = peer.next().await;
    }
    let group = |value, count| json!({ "value": value, "count": count });
    let (missing, oslo) = (group(json!(null), 2), group(json!("Oslo"), 2));
    let list = group(json!(["Oslo"]), 1);
    assert_eq!(reply["groups"], json!([missing, group(json!(7), 1), oslo, list]));

    let set = |city: &str| doc! { "$set": { "to.city": city } };
    orders.update_one(doc! { "to.city": 7 }, set("Bergen")).await.unwrap();
    let bergen = group(json!("Bergen"), 1);
    assert_eq!(peer.next().await["groups"], json!([missing, bergen, oslo, list]));
    orders.update_one(doc! { "to.city": "Bergen" }, set(&"x".repeat(3000))).await.unwrap();
    assert_eq!(peer.next().await["code"], "result_too_large");
    orders.delete_one(doc! { "to.city": { "$gt": "x" } }).await.unwrap();
    assert_eq!(peer.next().await["count"], 5);
}

#[tokio::test]
async fn a_delete_runs_every_count_unless_a_pre_image_rules_it_out() {
    for (has_pre_images, runs) in [(false, 10), (true, 1)] {
        let site = site().await;
        let (_daemon, orders) = (site.start().await, site.collection("orders"));
        let images = doc! { "enabled": has_pre_images };
        let create = doc! { "create": "orders", "changeStreamPreAndPostImages": images };
        site.database.run_command(create).await.unwrap();
        let request = |customer| json!({ "mode": "count", "query": { "customer": customer } });
        let peer = register_many(&site, 10, request).await;
        let mut profiler = Profiler::start(&site).await;

        orders.insert_one(doc! { "_id": 1, "customer": 4 }).await.unwrap();
        assert_eq!(peer.next().await["name"], "q4");
        orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "note": 1 } }).await.unwrap();
        assert_eq!(profiler.runs_and_lookups().await, [1, 0]);

        orders.delete_one(doc! { "_id": 1 }).await.unwrap();
        let reply = peer.next().await;
        assert_eq!((&reply["name"], &reply["count"]), (&json!("q4"), &json!(0)));
        assert_eq!(profiler.wait_for_runs(runs).await, runs, "pre-images: {has_pre_images}");
    }
}

#[tokio::test]
async fn a_count_shows_nothing_of_a_view_that_takes_the_name() {
    let site = site().await;
    let _daemon = site.start().await;
    site.collection("users").insert_one(doc! { "password_hash": "s3cret" }).await.unwrap();
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({ "mode": "count", "group_by": "password_hash" })).await;

    site.database.run_command(doc! { "create": "orders", "viewOn": "users" }).await.unwrap();
    let reply = peer.next().await;
    assert_eq!(reply["code"], "not_a_collection", "{reply}");
    site.collection("orders").drop().await.unwrap();
    assert_eq!(peer.next().await["groups"], json!([]));
}

#[tokio::test]
async fn the_rust_client_and_the_watch_command_count() {
    let site = site().await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    orders.insert_many([doc! { "size": 7_i64 }, doc! { "size": "L" }]).await.unwrap();
    let client = rust_client(&site, &Rabbit::shared().await.uri());
    let query = || Query::new("q", site.database.name(), "orders");
    let mut sizes = client.count(query().group_by("size"));
    let count = in_time("a count", sizes.next()).await.unwrap().unwrap();
    assert_eq!((count.total, count.groups), (2, vec![(7_i64.into(), 1), ("L".into(), 1)]));

    let mut mistaken = client.watch(query().mode(Mode::Count));
    let item = in_time("an error", mistaken.next()).await;
    assert!(matches!(&item, Some(Err(Error::Query(f))) if f.code == Code::InvalidRequest));
    assert_eq!(mistaken.next().await, None);

    let namespace = orders.namespace().to_string();
    let total = queryd(&daemon, &["watch", &namespace, r#"{"size":"L"}"#, "--count"]);
    let groups = queryd(&daemon, &["watch", &namespace, "--group-by", "size"]);
    total.wait_for_output("{\"count\":1}\n").await;
    orders.insert_one(doc! { "size": "L" }).await.unwrap();
    total.wait_for_output("{\"count\":2}\n").await;
    let line = r#"{"count":3,"groups":[{"value":7,"count":1},{"value":"L","count":2}]}"#;
    groups.wait_for_output(line).await;
    assert_eq!(in_time("a count", sizes.next()).await.unwrap().unwrap().total, 3);
    for watch in [total, groups] {
        watch.signal(Signal::SIGINT);
        assert!(watch.wait().await.success());
    }
    let limited = queryd(&daemon, &["watch", &namespace, "--count", "--limit=1"]);
    assert_eq!(limited.wait().await.code(), Some(2));
}
