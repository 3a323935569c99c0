//! Two installations that share a registry or a virtual host by mistake.

use bson::doc;
use dispatcher_testkit::{Mongo, QuerySite, Rabbit, RabbitOptions, eventually};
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
async fn a_broker_with_no_markers_is_adopted_at_the_same_address_unless_another_leads() {
    let (mut site, amqp) = (site().await, Rabbit::shared().await.client().await);
    let lose_markers = async |site: &QuerySite| {
        for name in [
            "client.register.ex",
            "client.remove.ex",
            "client.callback.ex",
            "register.queue",
            "executor.queue",
        ] {
            amqp.delete_exchange(&site.name(&format!("cq.{name}.owner"))).await;
        }
    };
    let daemon = site.start().await;
    // To a second replica, this looks like another broker with the same address.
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
