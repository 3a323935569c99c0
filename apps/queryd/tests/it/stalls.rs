//! A query is served or its client is told why not, and no query takes the others with it.

use std::time::Duration;

use bson::{Bson, doc};
use dispatcher_query_runtime::Query;
use dispatcher_testkit::{
    Mongo, MongoOptions, QuerySite, Rabbit, RabbitOptions, eventually, in_time,
};
use serde_json::json;

use crate::commands::{output, queryd};
use crate::peer::Peer;
use crate::{registry, rust_client, site, site_on};

/// Inserts a document, and announces it as an external feed would.
async fn insert(site: &QuerySite, peer: &Peer, collection: &str, id: i32) {
    site.collection(collection).insert_one(doc! { "_id": id }).await.unwrap();
    peer.announce(collection, json!({ "op": "insert", "id": id })).await;
}

#[tokio::test]
async fn a_name_with_wildcards_is_served_and_a_refused_binding_stops_only_its_query() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let mut site = site_on(Mongo::shared().await, &rabbit).await;
    site.set("queries.feed", "external");
    let exchange = site.name("log.publisher.ex");
    // RabbitMQ 4.3.5 refuses a binding with more than two `#` words in the same way.
    let forbid = async |words: &str| {
        let pattern = format!("^(?!.*({words}))");
        rabbit.ctl(&["set_topic_permissions", "guest", &exchange, ".*", &pattern]).await;
    };
    forbid("#|secrets").await;
    for name in ["orders", "#.#.#", "invoices"] {
        site.database.create_collection(name).await.unwrap();
    }
    let daemon = site.start().await;
    let register = async |collection: &str| {
        let peer = Peer::at(&rabbit.uri(), &site, collection).await;
        let reply = peer.register(json!({ "collection": collection })).await;
        (peer, reply)
    };
    let ((good, _), (wild, _)) = (register("orders").await, register("#.#.#").await);
    let (_, refusal) = register("secrets").await;
    assert!(refusal["code"] == "namespace_not_allowed" && refusal["refused"] == true, "{refusal}");
    assert!(refusal.to_string().contains("ACCESS_REFUSED"), "{refusal}");
    let (later, reply) = register("invoices").await;
    assert_eq!(reply["kind"], "results");
    for (peer, collection) in [(&good, "orders"), (&wild, "#.#.#")] {
        insert(&site, peer, collection, 1).await;
        assert_eq!(peer.next().await["documents"], json!([{ "_id": 1 }]));
    }
    assert_eq!(daemon.metric("changes_total").await, 2.0);
    assert_eq!(daemon.output().matches("serving queries").count(), 1);

    assert!(daemon.terminate().await.success());
    forbid("#|invoices").await;
    let daemon = site.start().await;
    assert_eq!(later.next().await["code"], "namespace_not_allowed");
    good.wait_for(json!([{ "_id": 1 }])).await;
    insert(&site, &good, "orders", 2).await;
    good.wait_for(json!([{ "_id": 1 }, { "_id": 2 }])).await;
    let stored = async || registry(&site, "cqcoll").distinct("_id", doc! {}).await.unwrap();
    assert_eq!(stored().await, ["#.#.#", "invoices", "orders"].map(Bson::from));
    for peer in [&later, &wild] {
        peer.send("remove", peer.address().to_string()).await;
        peer.until("removed").await;
    }
    assert_eq!(stored().await, ["orders".into()]);
    assert_eq!(daemon.readiness().await, Ok(()));
}

#[tokio::test]
async fn clients_read_fields_named_like_extended_json_and_the_deepest_documents() {
    let site = site().await;
    let daemon = site.start().await;
    // The embedded feed has no use for bindings, so any name will do.
    let collection = site.collection("#.#.#");
    let deep = (0..170).fold(Bson::from(1), |inner, _| doc! { "a": inner }.into());
    let documents = [
        doc! { "_id": 1, "v": { "$date": "yesterday" }, "w": [{ "$oid": 5 }, { "$numberLong": "x" }] },
        doc! { "_id": 2, "v": deep },
        doc! { "_id": 3 },
    ];
    collection.insert_one(&documents[0]).await.unwrap();
    let command = queryd(&daemon, &["watch", &collection.namespace().to_string()]);
    let client = rust_client(&site, &Rabbit::shared().await.uri());
    let mut watch = client.watch(Query::new("q", site.database.name(), collection.name()));
    command.wait_for_output(r#""v":{"$date":"yesterday"}"#).await;
    assert_eq!(in_time("results", watch.next()).await, Some(Ok(documents[..1].to_vec())));

    for count in 2..=3 {
        collection.insert_one(&documents[count - 1]).await.unwrap();
        assert_eq!(in_time("results", watch.next()).await, Some(Ok(documents[..count].to_vec())));
    }
    let deep = format!("{}1{}", r#"{"a":"#.repeat(170), "}".repeat(170));
    command.wait_for_output(&format!(r#"{{"_id":2,"v":{deep}}},{{"_id":3}}]"#)).await;
    assert!(!command.stderr().contains("cannot read"), "{}", command.stderr());
}

#[tokio::test]
async fn results_beyond_the_total_limit_get_an_error_until_there_is_room() {
    const LIMIT: u64 = 4 << 20;
    let mut site = site().await;
    let daemon = site.set("limits.max_total_result_size", "4MiB").start().await;
    let orders = site.collection("orders");
    orders
        .insert_many((0..100).map(|n| doc! { "_id": n, "text": "x".repeat(10_000) }))
        .await
        .unwrap();
    let small = Peer::new(&site, "small").await;
    small.register(json!({ "query": { "_id": 0 }, "projection": { "text": 0 } })).await;
    let before = daemon.heap_memory().unwrap();

    // Each result has 1 MB.
    let (mut served, mut turned_away) = (Vec::new(), Vec::new());
    for n in 0..60 {
        let peer = Peer::new(&site, &format!("q{n}")).await;
        let reply = peer.register(json!({ "query": { "n": { "$ne": n } } })).await;
        if reply["kind"] == "results" {
            served.push(peer);
        } else {
            assert!(reply["code"] == "memory_limit_reached" && reply["refused"] != true, "{reply}");
            assert!(reply.to_string().contains("limits.max_total_result_size"), "{reply}");
            turned_away.push(peer);
        }
    }
    assert_eq!((served.len(), daemon.metric("queries").await), (4, 61.0));
    assert!((4_000_000..=LIMIT).contains(&(daemon.metric("result_bytes").await as u64)));
    assert!(daemon.metric("run_failures_total").await >= 56.0);
    daemon.wait_for_output("raise limits.max_total_result_size").await;
    for list in [&["list"][..], &["list", "--json"]] {
        assert_eq!(output(&daemon, list).await.matches("memory_limit_reached").count(), 56);
    }

    let shorten = doc! { "$set": { "text": "short", "seen": true } };
    orders.update_one(doc! { "_id": 0 }, shorten).await.unwrap();
    assert_eq!(small.next().await["documents"], json!([{ "_id": 0, "seen": true }]));
    for peer in &served {
        assert_eq!(peer.next().await["documents"][0]["text"], "short");
    }
    let growth = daemon.heap_memory().unwrap().saturating_sub(before);
    assert!(growth < 45_000_000, "{growth} bytes more, where all results would take 60 MB");

    let waiting = turned_away.pop().unwrap();
    for peer in turned_away.iter().chain(&served[..1]) {
        assert_eq!(peer.remove().await["kind"], "removed");
    }
    assert_eq!(waiting.next().await["documents"].as_array().map(Vec::len), Some(100));
    for peer in served[1..].iter().chain([&waiting, &small]) {
        peer.remove().await;
    }
    eventually("the memory to be free", async || daemon.metric("result_bytes").await == 0.0).await;
}

#[tokio::test]
async fn a_query_whose_runs_are_always_interrupted_is_told_why() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let site = site_on(&mongo, Rabbit::shared().await).await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    site.database.create_collection("orders").await.unwrap();
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({ "mode": "diff" })).await;

    // QueryPlanKilled, which normally passes.
    let data = doc! {
        "failCommands": ["find"], "namespace": orders.namespace().to_string(), "errorCode": 175,
    };
    let fail =
        |mode: &str| doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &data };
    mongo.admin(fail("alwaysOn")).await;
    orders.insert_one(doc! { "_id": 1 }).await.unwrap();
    let reply = peer.next().await;
    assert!(
        reply["code"] == "query_failed" && reply.to_string().contains("failCommand"),
        "{reply}"
    );
    assert!(daemon.metric("run_failures_total").await > 1.0);

    mongo.admin(fail("off")).await;
    assert_eq!(peer.next().await["documents"], json!([{ "_id": 1 }]));
}

#[tokio::test]
async fn queries_beyond_their_own_memory_limit_are_refused_and_stored_ones_are_kept() {
    let mut site = site().await;
    let daemon = site.set("limits.max_total_query_size", "1MiB").start().await;
    let long = |first: i32| json!({ "query": { "n": { "$in": Vec::from_iter(first..2500) } } });
    let (first, twin) = (Peer::private(&site, "q").await, Peer::private(&site, "q").await);
    let (second, short) = (Peer::private(&site, "q").await, Peer::new(&site, "short").await);
    for (peer, request) in [(&first, long(0)), (&twin, long(0)), (&short, json!({}))] {
        assert_eq!(peer.register(request).await["kind"], "results");
    }
    let refusal = second.register(long(1)).await;
    assert!(refusal["code"] == "too_many_queries" && refusal["refused"] == true, "{refusal}");
    assert!(refusal.to_string().contains("limits.max_total_query_size"), "{refusal}");
    twin.remove().await;
    assert_eq!(first.register(long(2)).await["kind"], "results");
    first.remove().await;
    assert_eq!(second.register(long(1)).await["kind"], "results");

    assert!(daemon.terminate().await.success());
    let _daemon = site.set("limits.max_total_query_size", "100KiB").start().await;
    assert_eq!(second.next().await["code"], "too_many_queries");
    assert_eq!(short.next().await["kind"], "results");
    assert_eq!(registry(&site, "cqcoll").count_documents(doc! {}).await.unwrap(), 2);
}

#[tokio::test]
async fn a_database_that_cannot_be_looked_at_holds_up_no_request_for_another() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    let daemon =
        site.set("queries.allow", format!("{}.*,away.*", site.database.name())).start().await;
    // FailedToSatisfyReadPreference, as when the database's shard is down.
    let data = doc! { "failCommands": ["listCollections"], "namespace": "away", "errorCode": 133 };
    let fail =
        |mode: &str| doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &data };
    mongo.admin(fail("alwaysOn")).await;

    let (away, healthy) = (Peer::new(&site, "away").await, Peer::new(&site, "healthy").await);
    away.send("register", away.request(json!({ "database": "away" }))).await;
    assert_eq!(healthy.register(json!({})).await["kind"], "results");
    daemon.wait_for_metric("run_failures_total", 1.0).await;
    away.assert_silent().await;

    mongo.admin(fail("off")).await;
    away.wait_for(json!([])).await;
    assert_eq!(daemon.output().matches("serving queries").count(), 1);
}

#[tokio::test]
async fn a_deleted_reply_exchange_is_declared_again_and_a_watch_binds_to_it_again() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let _daemon = site.start().await;
    let (amqp, exchange) = (rabbit.client().await, site.name("cq.client.callback.ex"));
    // No reply is due, and no client can bind.
    amqp.delete_exchange(&exchange).await;
    eventually("the exchange", async || amqp.exchange_exists(&exchange).await).await;

    let query = Query::new("q", site.database.name(), "orders").ttl(Duration::from_secs(6));
    let mut watch = rust_client(&site, &rabbit.uri()).watch(query);
    assert_eq!(in_time("results", watch.next()).await, Some(Ok(vec![])));
    amqp.delete_exchange(&exchange).await;
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    while in_time("results", watch.next()).await.unwrap() != Ok(vec![doc! { "_id": 1 }]) {}
}
