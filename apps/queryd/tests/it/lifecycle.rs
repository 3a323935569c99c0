use std::time::{Duration, Instant};

use bson::{Bson, doc};
use dispatcher_testkit::{Daemon, QuerySite, Rabbit, Signal, eventually};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::{registry, site};

fn sequence(reply: &Value) -> i64 {
    reply["sequence"].as_i64().unwrap()
}

/// Sends a change under `key` and then one to `marker`, which is bound, and counts the arrivals.
async fn is_bound(site: &QuerySite, daemon: &Daemon, marker: &Peer, key: &str) -> bool {
    let (before, database) = (daemon.metric("changes_total").await, site.database.name());
    let change = json!({ "op": "insert", "database": database, "collection": "other" }).to_string();
    let (amqp, exchange) = (Rabbit::shared().await.client().await, site.name("log.publisher.ex"));
    amqp.publish(&exchange, key, Default::default(), change).await;
    site.collection("markers").insert_one(doc! {}).await.unwrap();
    marker.announce("markers", json!({ "op": "insert" })).await;
    marker.next().await;
    daemon.metric("changes_total").await - before == 2.0
}

#[tokio::test]
async fn a_removed_or_expired_query_stops_and_the_last_one_unbinds_its_namespace() {
    let mut site = site().await;
    site.set("queries.feed", "external");
    // A query of a missing collection would run by itself, and not only for a change.
    site.database.create_collection("markers").await.unwrap();
    let (daemon, key) = (site.start().await, format!("{}.orders", site.database.name()));
    let [marker, removed, expiring] =
        [Peer::new(&site, "m").await, Peer::new(&site, "r").await, Peer::new(&site, "e").await];
    marker.register(json!({ "collection": "markers" })).await;
    assert!(!is_bound(&site, &daemon, &marker, &key).await);
    removed.register(json!({})).await;
    expiring.register(json!({ "ttl": "1h" })).await;

    assert_eq!(removed.remove().await["reason"], "requested");
    assert!(is_bound(&site, &daemon, &marker, &key).await);

    let renewed = Instant::now();
    let mut reply = expiring.register(json!({ "ttl": "2s" })).await;
    if reply["kind"] == "results" {
        reply = expiring.next().await;
    }
    assert_eq!(reply, json!({ "kind": "removed", "name": "e", "reason": "expired" }));
    assert!(renewed.elapsed() >= Duration::from_millis(1990));

    site.collection("orders").insert_one(doc! {}).await.unwrap();
    assert!(!is_bound(&site, &daemon, &marker, &key).await);
    assert!(is_bound(&site, &daemon, &marker, site.database.name()).await);
    removed.assert_silent().await;
    expiring.assert_silent().await;
    assert_eq!(registry(&site, "cqcoll").distinct("_id", doc! {}).await.unwrap(), ["m".into()]);
}

#[tokio::test]
async fn a_second_replica_takes_over_from_a_stopped_a_killed_and_a_frozen_one() {
    let mut site = site().await;
    let mut active = site.set("lease.ttl", "4s").start().await;
    let peer = Peer::new(&site, "q").await;
    let mut last = sequence(&peer.register(json!({})).await);

    for (id, signal) in (1..).zip([Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP]) {
        let standby = site.spawn();
        standby.wait_until_ready().await;
        assert_eq!(standby.metric("leader").await, 0.0);
        active.signal(signal);
        site.collection("orders").insert_one(doc! { "_id": id }).await.unwrap();
        standby.wait_until_leading().await;
        site.collection("orders").insert_one(doc! { "_id": -id }).await.unwrap();

        loop {
            let reply = peer.next().await;
            let step = sequence(&reply) - std::mem::replace(&mut last, sequence(&reply));
            assert!(step == 1 || step > 1 && signal != Signal::SIGTERM, "{step} after {signal}");
            if reply["documents"].as_array().unwrap().len() == 2 * id as usize {
                break;
            }
        }
        if signal == Signal::SIGSTOP {
            let standbys = || active.output().matches("standing by").count();
            let before = standbys();
            active.signal(Signal::SIGCONT);
            eventually("the thawed one to say so", async || standbys() > before).await;
            eventually("the thawed one to yield", async || active.metric("leader").await == 0.0)
                .await;
            site.collection("orders").delete_many(doc! {}).await.unwrap();
            assert!(sequence(&peer.wait_for(json!([])).await) > last);
        }
        active = standby;
    }
}

#[tokio::test]
async fn sequence_numbers_never_go_back_after_more_replies_than_one_reservation_covers() {
    let mut site = site().await;
    let daemon = site.set("queries.feed", "external").set("lease.ttl", "4s").start().await;
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({})).await;
    let replies = Rabbit::shared().await.consume(&peer.queue);
    let resync = json!({ "op": "resync", "database": site.database.name() }).to_string();
    let exchange = site.name("log.publisher.ex");
    for _ in 0..1_000_000 {
        peer.amqp.publish(&exchange, site.database.name(), Default::default(), &*resync).await;
        tokio::time::sleep(Duration::from_millis(3)).await;
        if replies.count() > 1010 {
            break;
        }
    }
    daemon.kill().await;

    let _daemon = site.start().await;
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    peer.amqp.publish(&exchange, site.database.name(), Default::default(), &*resync).await;
    let has_order = |reply: &dispatcher_testkit::Delivery| reply.text().contains("_id");
    eventually("the last reply", async || replies.received().iter().any(has_order)).await;
    let numbers: Vec<_> = replies.received().iter().map(|reply| sequence(&reply.json())).collect();
    assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
}

#[tokio::test]
async fn a_registry_of_format_1_opens_and_one_of_a_later_format_is_left_alone() {
    let site = site().await;
    let fixture = include_str!("registry-1.json").replace("shop", site.database.name());
    for (collection, document) in serde_json::from_str::<serde_json::Map<_, _>>(&fixture).unwrap() {
        let document = Bson::try_from(document).unwrap();
        registry(&site, &collection).insert_one(document.as_document().unwrap()).await.unwrap();
    }
    let amqp = Rabbit::shared().await.client().await;
    amqp.declare_exchange(&site.name("cq.client.callback.ex"), "direct").await;
    let (stored, new) = (Peer::new(&site, "open-orders").await, Peer::new(&site, "new").await);
    site.collection("orders")
        .insert_many([doc! { "_id": 1, "status": "open" }, doc! {}])
        .await
        .unwrap();

    let daemon = site.start().await;
    assert_eq!(stored.wait_for(json!([{ "_id": 1, "status": "open" }])).await["sequence"], 42);
    assert_eq!(stored.remove().await["code"], "not_owner");
    assert_eq!(new.register(json!({})).await["sequence"], 501);
    assert!(daemon.terminate().await.success());

    let queries = registry(&site, "cqcoll");
    let read = async |name| queries.find_one(doc! { "_id": name }).await.unwrap().unwrap();
    let (old, written) = (read("open-orders").await, read("new").await);
    assert!(old.len() == written.len() && old.keys().all(|key| written.contains_key(key)));
    queries.update_one(doc! { "_id": "new" }, doc! { "$set": { "format": 3 } }).await.unwrap();
    let refusing = site.spawn();
    assert_eq!(refusing.wait().await.code(), Some(1));
    assert!(refusing.stderr().contains("its format is not 1 or 2"), "{}", refusing.stderr());
    assert_eq!(read("open-orders").await, old);
}

#[tokio::test]
async fn a_registry_of_format_2_opens() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let fixture = (include_str!("registry-2.json").replace("shop", site.database.name()))
        .replace("cq.client.", &site.name("cq.client."))
        .replace("rabbitmq:5672", &rabbit.address());
    for (collection, documents) in serde_json::from_str::<serde_json::Map<_, _>>(&fixture).unwrap()
    {
        let documents = Bson::try_from(documents).unwrap();
        let documents = documents.as_array().unwrap().iter().filter_map(Bson::as_document);
        registry(&site, &collection).insert_many(documents).await.unwrap();
    }
    rabbit.client().await.declare_exchange(&site.name("cq.client.callback.ex"), "direct").await;
    let private = Peer::new(&site, "5f0c1d52-8f0e-4a4b-9d0e-3b1f6c2a7e19").await;
    let shared = Peer::new(&site, "board").await;

    let _daemon = site.start().await;
    let results = json!({ "kind": "results", "name": "mine", "sequence": 42, "documents": [] });
    assert_eq!(private.next().await, results);
    assert_eq!(shared.next().await["code"], "name_conflict");
}

#[tokio::test]
async fn a_stored_query_that_is_no_longer_allowed_is_kept_but_not_served() {
    let site = site().await;
    let daemon = site.start().await;
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({})).await;
    assert!(daemon.terminate().await.success());

    let mistyped = site.clone().set("queries.allow", "shpo.*").start().await;
    assert_eq!(peer.next().await["code"], "namespace_not_allowed");
    assert_eq!(mistyped.metric("runs_total").await, 0.0);
    assert!(mistyped.terminate().await.success());

    let _daemon = site.start().await;
    assert_eq!(peer.next().await["kind"], "results");
}
