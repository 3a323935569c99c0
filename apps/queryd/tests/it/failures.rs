use bson::{Bson, doc};
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, RabbitOptions, eventually};
use serde_json::json;

use crate::commands::output;
use crate::peer::Peer;
use crate::{site, site_on};

#[tokio::test]
async fn a_failing_query_is_told_why_and_recovers_by_itself() {
    let mut site = site().await;
    let (_daemon, orders) =
        (site.set("limits.max_result_size", "1KiB").start().await, site.collection("orders"));
    orders.insert_one(doc! { "_id": 1, "note": "red" }).await.unwrap();
    let peer = Peer::private(&site, "q").await;

    let reply = peer.register(json!({ "query": { "a": { "$nonsense": 1 } } })).await;
    assert!(reply["code"] == "query_failed" && reply.to_string().contains("$nonsense"), "{reply}");

    let search = json!({ "query": { "$text": { "$search": "red" } }, "mode": "diff" });
    assert_eq!(peer.register(search).await["code"], "query_failed");
    let index = doc! { "key": { "note": "text" }, "name": "notes" };
    site.database
        .run_command(doc! { "createIndexes": "orders", "indexes": [index] })
        .await
        .unwrap();
    assert_eq!(peer.next().await["documents"], json!([{ "_id": 1, "note": "red" }]));

    orders.insert_one(doc! { "_id": 2, "note": "red ".repeat(300) }).await.unwrap();
    assert_eq!(peer.next().await["code"], "result_too_large");
    orders.delete_one(doc! { "_id": 2 }).await.unwrap();
    assert_eq!(peer.next().await["documents"], json!([{ "_id": 1, "note": "red" }]));
}

#[tokio::test]
async fn a_query_that_runs_too_long_is_stopped() {
    let mut site = site().await;
    let _daemon = site.set("limits.max_run_time", "50ms").start().await;
    site.collection("orders").insert_many((0..2000).map(|n| doc! { "n": n })).await.unwrap();
    let costly = json!({ "$expr": { "$in": [-1, { "$range": ["$n", 200_000] }] } });
    let reply = Peer::new(&site, "q").await.register(json!({ "query": costly })).await;
    assert_eq!(reply["code"], "query_timed_out", "{reply}");
}

#[tokio::test]
async fn queries_that_hang_delay_no_other() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    // Its creation by the first insert would be a change of its own, and could cause a third run.
    site.database.create_collection("orders").await.unwrap();
    let daemon = site.set("limits.max_run_time", "10m").start().await;
    let (slow, quick) = (Peer::new(&site, "slow").await, Peer::new(&site, "quick").await);
    let data = doc! {
        "failCommands": ["find"],
        "namespace": format!("{}.slow", site.database.name()),
        "blockConnection": true,
        "blockTimeMS": 600_000,
    };
    let hang = doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": data };
    mongo.admin(hang).await;

    for limit in 0..30 {
        let fields =
            json!({ "name": format!("slow-{limit}"), "collection": "slow", "limit": limit });
        slow.send("register", slow.request(fields)).await;
    }
    let hanging = doc! { "currentOp": 1, "command.find": "slow" };
    eventually("30 runs to hang", async || {
        mongo.admin(hanging.clone()).await.get_array("inprog").unwrap().len() == 30
    })
    .await;

    quick.register(json!({})).await;
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    quick.wait_for(json!([{ "_id": 1 }])).await;
    assert_eq!(daemon.metric("runs_total").await, 2.0);
    assert!(daemon.terminate().await.success());
}

#[tokio::test]
async fn a_reply_that_a_full_queue_refuses_is_made_good_with_full_results() {
    let site = site().await;
    let daemon = site.start().await;
    let peer = Peer::new(&site, "q").await;
    peer.amqp.delete_queue(&peer.queue).await;
    let one_only = json!({ "x-max-length": 1, "x-overflow": "reject-publish" });
    peer.amqp.declare_queue_with(&peer.queue, one_only).await;
    peer.amqp.bind(&peer.queue, &site.name("cq.client.callback.ex"), "q").await;
    let witness = Peer::new(&site, "q").await;
    witness.register(json!({ "mode": "diff" })).await;

    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(witness.next().await["kind"], "diff");
    assert_eq!(witness.next().await["kind"], "results");
    assert_eq!(daemon.metric("replies_total").await, 1.0);

    assert_eq!(peer.next().await["sequence"], 1);
    assert_eq!(peer.next().await["documents"], json!([{ "_id": 1 }]));
}

#[tokio::test]
async fn a_frozen_queue_fails_readiness_and_silences_no_other_client_of_its_query() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let site = site_on(Mongo::shared().await, &rabbit).await;
    let daemon = site.start().await;
    let peer = async |name| Peer::at(&rabbit.uri(), &site, name).await;
    let (healthy, busy) = (peer("a").await, peer("b").await);
    healthy.register(json!({})).await;
    busy.register(json!({ "collection": "other" })).await;
    let frozen = peer("a").await;
    rabbit.suspend_queue(&frozen.queue, true).await;

    let orders = site.collection("orders");
    orders.insert_one(doc! { "_id": 1 }).await.unwrap();
    healthy.wait_for(json!([{ "_id": 1 }])).await;
    orders.insert_one(doc! { "_id": 2 }).await.unwrap();
    let other_replies_are_confirmed = async {
        loop {
            site.collection("other").insert_one(doc! {}).await.unwrap();
            busy.next().await;
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    };
    let latest = json!([{ "_id": 1 }, { "_id": 2 }]);
    tokio::select! {
        () = other_replies_are_confirmed => {}
        _ = async { tokio::join!(daemon.wait_until_unready("stalled"), healthy.wait_for(latest)) } => {}
    }

    // The reply that is in flight fails with its connection, and the queue is as frozen as before.
    close_connection_for_replies(&rabbit).await;
    daemon.wait_for_output("reconnected").await;
    assert_eq!(daemon.metric("ready").await, 0.0);

    rabbit.suspend_queue(&frozen.queue, false).await;
    daemon.wait_until_ready().await;
}

#[tokio::test]
async fn a_lost_connection_for_replies_costs_neither_the_lease_nor_a_removal() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let site = site_on(Mongo::shared().await, &rabbit).await;
    let daemon = site.start().await;
    let peer = Peer::at(&rabbit.uri(), &site, "q").await;
    peer.register(json!({})).await;

    close_connection_for_replies(&rabbit).await;
    daemon.wait_for_output("reconnected").await;
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(peer.next().await["documents"], json!([{ "_id": 1 }]));

    // The alarm holds the notice up, so that it is lost with the connection.
    rabbit.alarm(true).await;
    assert_eq!(output(&daemon, &["remove", "q"]).await, "removed 1 query\n");
    close_connection_for_replies(&rabbit).await;
    peer.assert_silent().await;
    rabbit.alarm(false).await;
    assert_eq!(peer.next().await["reason"], "requested");
    assert_eq!(daemon.output().matches("serving queries").count(), 1);
}

#[tokio::test]
async fn a_replica_that_cannot_connect_for_its_replies_gives_the_lease_up() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    rabbit.add_user("first", "old", "/", [".*"; 3]).await;
    let site = site_on(Mongo::shared().await, &rabbit).await;
    let uri = format!("amqp://first:old@{}", rabbit.address());
    let first = site.clone().set("rabbitmq.uri", uri).start().await;
    let peer = Peer::at(&rabbit.uri(), &site, "q").await;
    peer.register(json!({})).await;

    // Its other connections stay open.
    rabbit.ctl(&["change_password", "first", "new"]).await;
    close_connection_for_replies(&rabbit).await;
    first.wait_for_output("reconnecting").await;
    let _second = site.spawn();
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    peer.wait_for(json!([{ "_id": 1 }])).await;
    assert_eq!(first.metric("leader").await, 0.0);
}

async fn close_connection_for_replies(rabbit: &Rabbit) {
    let list = rabbit.ctl(&["list_connections", "pid", "client_properties"]).await;
    let line = list.lines().find(|line| line.contains("queryd replies")).unwrap();
    rabbit.ctl(&["close_connection", line.split('\t').next().unwrap(), "a test"]).await;
}

#[tokio::test]
async fn a_broker_with_a_small_size_limit_or_an_alarm_wedges_nothing() {
    let rabbit = Rabbit::start(RabbitOptions::new().config("max_message_size = 65536")).await;
    let site = site_on(Mongo::shared().await, &rabbit).await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    let ids = Peer::at(&rabbit.uri(), &site, "ids").await;
    ids.register(json!({ "projection": { "_id": 1 } })).await;

    orders.insert_one(doc! { "_id": 1, "text": "x".repeat(100_000) }).await.unwrap();
    ids.wait_for(json!([{ "_id": 1 }])).await;
    let whole = Peer::at(&rabbit.uri(), &site, "whole").await;
    assert_eq!(whole.register(json!({})).await["code"], "result_too_large");

    rabbit.alarm(true).await;
    orders.delete_many(doc! {}).await.unwrap();
    daemon.wait_until_unready("stalled").await;
    rabbit.alarm(false).await;
    whole.wait_for(json!([])).await;
    ids.wait_for(json!([])).await;
}

#[tokio::test]
async fn the_documented_privileges_suffice_and_a_missing_one_is_named() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    let (database, registry) = (site.database.name().to_owned(), site.name("cqdb"));
    let on = |database: &str, collection: &str, actions: &[&str]| {
        let resource = doc! { "db": database, "collection": collection };
        Bson::from(doc! { "resource": resource, "actions": actions })
    };
    let privileges = vec![
        on(&database, "orders", &["find"]),
        on(&registry, "cqcoll", &["find", "insert", "update", "remove"]),
        on(&registry, "cqstate", &["find", "insert", "update"]),
    ];
    mongo.admin(doc! { "createRole": "queryd", "privileges": privileges, "roles": [] }).await;
    mongo.admin(doc! { "createUser": "queryd", "pwd": "hunter2", "roles": ["queryd"] }).await;
    let daemon = site.set("mongodb.uri", mongo.uri_as("queryd", "hunter2")).start().await;
    let peer = Peer::private(&site, "q").await;

    let reply = peer.register(json!({})).await;
    assert!(
        reply["code"] == "feed_failed" && reply.to_string().contains("changeStream"),
        "{reply}"
    );
    daemon.wait_until_unready("feed").await;

    let feed = [on(&database, "", &["find", "changeStream"])].to_vec();
    mongo.admin(doc! { "grantPrivilegesToRole": "queryd", "privileges": feed }).await;
    peer.wait_for(json!([])).await;
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    peer.wait_for(json!([{ "_id": 1 }])).await;
    site.database.run_command(doc! { "create": "view", "viewOn": "orders" }).await.unwrap();
    assert_eq!(peer.register(json!({ "collection": "view" })).await["code"], "not_a_collection");
    assert_eq!(peer.remove().await["kind"], "removed");
    assert!(!daemon.output().contains("hunter2"));
}

#[tokio::test]
async fn deleted_queues_and_exchanges_are_declared_again() {
    let mut site = site().await;
    let daemon = site.set("queries.feed", "external").start().await;
    let (orders, peer) = (site.collection("orders"), Peer::new(&site, "q").await);
    site.database.create_collection("orders").await.unwrap();
    peer.register(json!({})).await;
    let assert_changes_arrive = async || {
        daemon.wait_until_leading().await;
        let before = daemon.metric("changes_total").await;
        orders.delete_many(doc! {}).await.unwrap();
        peer.announce("orders", json!({ "op": "delete", "id": 1 })).await;
        daemon.wait_for_metric("changes_total", before + 1.0).await;
        peer.wait_for(json!([])).await;
    };

    // Nothing announces these inserts, as if their messages had been lost with the queue.
    orders.insert_one(doc! { "_id": 1 }).await.unwrap();
    peer.amqp.delete_queue(&site.name("cq.executor.queue")).await;
    peer.wait_for(json!([{ "_id": 1 }])).await;
    assert_changes_arrive().await;

    orders.insert_one(doc! { "_id": 1 }).await.unwrap();
    peer.amqp.delete_exchange(&site.name("log.publisher.ex")).await;
    peer.wait_for(json!([{ "_id": 1 }])).await;
    assert_changes_arrive().await;

    let marker = site.name("cq.client.register.ex.owner");
    peer.amqp.delete_exchange(&marker).await;
    eventually("the marker", async || peer.amqp.exchange_exists(&marker).await).await;
    daemon.wait_until_leading().await;
    peer.register(json!({})).await;

    peer.amqp.delete_queue(&site.name("cq.register.queue")).await;
    daemon.wait_for_output("cannot read requests").await;
    daemon.wait_until_ready().await;
    peer.send("remove", r#"{"name":"q"}"#).await;
    while peer.next().await["kind"] != "removed" {}
}

#[tokio::test]
async fn a_deleted_request_exchange_is_declared_and_bound_again() {
    let site = site().await;
    let _daemon = site.start().await;
    let peer = Peer::new(&site, "q").await;
    let (register, remove) = (site.name("cq.client.register.ex"), site.name("cq.client.remove.ex"));

    peer.amqp.delete_exchange(&remove).await;
    eventually("the exchange", async || peer.amqp.exchange_exists(&remove).await).await;

    // A client that declares the exchange itself gets no error for a request that goes nowhere.
    peer.amqp.delete_exchange(&register).await;
    peer.amqp.declare_exchange(&register, "fanout").await;
    eventually("a reply", async || {
        peer.send("register", peer.request(json!({}))).await;
        peer.amqp.get(&peer.queue).await
    })
    .await;
    peer.send("remove", r#"{"name":"q"}"#).await;
    peer.until("removed").await;
}
