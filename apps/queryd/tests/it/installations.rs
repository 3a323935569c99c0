//! Two installations that share a registry or a virtual host by mistake.

use bson::doc;
use dispatcher_testkit::{Mongo, MongoOptions, QuerySite, Rabbit, RabbitOptions, eventually};
use serde_json::json;

use crate::peer::Peer;
use crate::{registry, site, site_on};

async fn assert_refused(site: &QuerySite, words: &str) {
    let daemon = site.spawn();
    assert_eq!(daemon.wait().await.code(), Some(1));
    assert!(
        daemon.stderr().contains(words) && !daemon.stderr().contains("guest"),
        "{}",
        daemon.stderr()
    );
}

/// As when the shared broker loses its definitions.
async fn lose_markers(site: &QuerySite) {
    let amqp = Rabbit::shared().await.client().await;
    for exchange in ["register", "remove", "callback"] {
        amqp.delete_exchange(&site.name(&format!("cq.client.{exchange}.ex.owner"))).await;
    }
    for queue in ["register", "executor"] {
        amqp.delete_exchange(&site.name(&format!("cq.{queue}.queue.owner"))).await;
    }
}

#[tokio::test]
async fn a_registry_is_refused_to_another_vhost_broker_or_set_of_exchanges() {
    let other = Rabbit::start(RabbitOptions::new()).await;
    other.add_vhost("b").await;
    let site = site_on(Mongo::shared().await, &other).await;
    let daemon = site.start().await;
    let peer = Peer::at(&other.uri(), &site, "q").await;
    peer.register(json!({})).await;

    let mistakes = [
        ("rabbitmq.uri", other.uri().replace("%2f", "b")),
        ("rabbitmq.uri", Rabbit::shared().await.uri()),
        ("topology.reply_exchange", site.name("other.ex")),
        ("registry.collection", "others".into()),
    ];
    for is_running in [true, false] {
        if !is_running {
            assert!(daemon.terminate().await.success());
        }
        for (key, value) in &mistakes {
            assert_refused(site.clone().set(key, &**value), "belongs to another installation")
                .await;
        }
    }

    // The same broker under another address is the same installation.
    let proxy = other.proxy();
    let _daemon = site.clone().set("rabbitmq.uri", other.uri_via(&proxy)).start().await;
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    peer.wait_for(json!([{ "_id": 1 }])).await;
}

#[tokio::test]
async fn names_on_a_vhost_are_refused_to_another_registry() {
    let site = site().await;
    let daemon = site.start().await;
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({})).await;
    let mut second = site.clone();
    second.set("registry.database", site.name("other"));
    assert_refused(&second, "in use by a queryd with another registry").await;

    let mut one_in_common = crate::site().await;
    one_in_common.set("topology.changes_queue", site.name("cq.executor.queue"));
    assert_refused(&one_in_common, "cq.executor.queue\" is in use").await;
    let mut same_queries = crate::site().await;
    same_queries
        .set("registry.database", site.name("cqdb"))
        .set("registry.state_collection", "own");
    assert_refused(&same_queries, "registry.state_collection is \"cqstate\"").await;

    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(peer.next().await["sequence"], 2);
    assert!(daemon.terminate().await.success());
    assert_refused(&second, "in use by a queryd with another registry").await;

    // A registry that was deleted is still the same installation.
    site.database.client().database(&site.name("cqdb")).drop().await.unwrap();
    let _daemon = site.start().await;
    assert_eq!(peer.register(json!({})).await["sequence"], 1);
}

#[tokio::test]
async fn the_embedded_feed_deletes_its_own_left_over_queue_of_changes_and_no_other() {
    let (site, amqp) = (site().await, Rabbit::shared().await.client().await);
    let queue = site.name("cq.executor.queue");
    let external = site.clone().set("queries.feed", "external").start().await;
    assert!(external.terminate().await.success());

    let mut other = crate::site().await;
    assert_refused(other.set("topology.changes_queue", &*queue), "is in use").await;
    assert!(amqp.queue_exists(&queue).await);

    let _daemon = site.start().await;
    eventually("the queue to go", async || !amqp.queue_exists(&queue).await).await;
}

#[tokio::test]
async fn a_broker_with_no_markers_is_adopted_at_the_same_address_unless_another_leads() {
    let mut site = site().await;
    let daemon = site.start().await;
    // To a second instance, this looks like another broker with the same address.
    daemon.signal(dispatcher_testkit::Signal::SIGSTOP);
    lose_markers(&site).await;
    assert_refused(site.clone().set("lease.ttl", "1s"), "another broker").await;

    let state = registry(&site, "cqstate");
    let id = async || state.distinct("id", doc! { "_id": "installation" }).await.unwrap();
    let before = id().await;
    daemon.signal(dispatcher_testkit::Signal::SIGCONT);
    eventually("a new id", async || id().await != before).await;
    daemon.wait_until_leading().await;
    site.set("lease.ttl", "1s").spawn().wait_until_ready().await;
    assert_eq!(Peer::new(&site, "q").await.register(json!({})).await["kind"], "results");
}

#[tokio::test]
async fn a_broker_with_no_markers_is_adopted_at_the_address_of_any_earlier_leader() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let (proxy, mut other_node) = (rabbit.proxy(), site.clone());
    other_node.set("rabbitmq.uri", rabbit.uri_via(&proxy));
    for instance in [&site, &other_node] {
        assert!(instance.start().await.terminate().await.success());
    }

    lose_markers(&site).await;
    let _daemon = site.start().await;
    assert_eq!(Peer::new(&site, "q").await.register(json!({})).await["kind"], "results");
}

#[tokio::test]
async fn a_slow_mongodb_is_not_taken_for_a_leader_on_another_broker() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    assert!(site.start().await.terminate().await.success());
    lose_markers(&site).await;

    // The first read is of the installation, and the second of the lease.
    let data = doc! {
        "failCommands": ["find", "aggregate"], "namespace": format!("{}.cqstate", site.name("cqdb")),
        "blockConnection": true, "blockTimeMS": 4500,
    };
    let mode = doc! { "times": 2 };
    mongo.admin(doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data }).await;
    let _daemon = site.set("lease.ttl", "2s").start().await;
}

#[tokio::test]
async fn a_registry_moves_with_its_queries_once_its_installation_is_deleted() {
    let mut site = site().await;
    let daemon = site.start().await;
    let peer = Peer::new(&site, "q").await;
    peer.register(json!({})).await;
    assert!(daemon.terminate().await.success());

    registry(&site, "cqstate").delete_one(doc! { "_id": "installation" }).await.unwrap();
    let exchange = site.name("other.ex");
    let _daemon = site.set("topology.register_exchange", exchange).start().await;
    assert_eq!(peer.next().await["kind"], "results");
}
