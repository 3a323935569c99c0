//! One client's requests take effect in the order in which it sent them.

use bson::doc;
use dispatcher_query_runtime::Query;
use dispatcher_testkit::{Rabbit, eventually};
use serde_json::json;

use crate::peer::Peer;
use crate::{registry, rust_client, site};

#[tokio::test]
async fn removals_and_registrations_keep_their_order() {
    let site = site().await;
    let daemon = site.start().await;
    let peer = Peer::new(&site, "last").await;
    let send = async |verb, name: &str| match verb {
        "remove" => peer.send(verb, json!({ "name": name }).to_string()).await,
        _ => peer.send(verb, peer.request(json!({ "name": name }))).await,
    };
    // Frozen, so that all the requests wait together.
    daemon.signal(dispatcher_testkit::Signal::SIGSTOP);
    for n in 10..40 {
        for verb in ["register", "remove", "register"] {
            send(verb, &format!("kept-{n}")).await;
        }
        for verb in ["register", "remove"] {
            send(verb, &format!("gone-{n}")).await;
        }
    }
    daemon.signal(dispatcher_testkit::Signal::SIGCONT);
    peer.register(json!({})).await;
    peer.remove().await;

    let names = registry(&site, "cqcoll").distinct("_id", doc! {}).await.unwrap();
    assert_eq!(names, Vec::from_iter((10..40).map(|n| format!("kept-{n}").into())));
}

#[tokio::test]
async fn no_request_overtakes_one_that_another_consumer_holds() {
    let site = site().await;
    assert!(site.start().await.terminate().await.success());
    let (peer, stuck) = (Peer::new(&site, "q").await, Rabbit::shared().await.client().await);
    let consume = amqprs::channel::BasicConsumeArguments::new(&site.name("cq.register.queue"), "");
    stuck.channel().basic_qos(amqprs::channel::BasicQosArguments::new(0, 1, false)).await.unwrap();
    let (_, mut held) = stuck.channel().basic_consume_rx(consume).await.unwrap();
    peer.send("register", peer.request(json!({}))).await;
    held.recv().await.unwrap();
    peer.send("remove", r#"{"name":"q"}"#).await;

    let daemon = site.spawn();
    daemon.wait_for_output("has another consumer").await;
    daemon.wait_until_unready("stalled").await;
    stuck.channel().clone().close().await.unwrap();
    peer.until("removed").await;
    assert_eq!(registry(&site, "cqcoll").count_documents(doc! {}).await.unwrap(), 0);
}

#[tokio::test]
async fn a_watchs_removal_does_not_overtake_its_registration() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let daemon = site.start().await;
    let proxy = rabbit.proxy();
    let mut watch = rust_client(&site, &rabbit.uri_via(&proxy)).watch(Query::new(
        "q",
        site.database.name(),
        "orders",
    ));
    watch.next().await.unwrap().unwrap();
    watch.remove().await.unwrap();
    // Only the same connection keeps the order.
    assert_eq!((proxy.counts().accepted, daemon.metric("queries").await), (1, 0.0));
}

#[tokio::test]
async fn requests_that_wait_in_the_queues_of_release_0_1_are_carried_out() {
    let (site, amqp) = (site().await, Rabbit::shared().await.client().await);
    amqp.declare_exchange(&site.name("cq.client.callback.ex"), "direct").await;
    for verb in ["register", "remove"] {
        let (exchange, queue) =
            (site.name(&format!("cq.client.{verb}.ex")), site.name(&format!("cq.{verb}.queue")));
        amqp.declare_exchange(&exchange, "fanout").await;
        amqp.declare_queue_with(
            &queue,
            json!({ "x-queue-type": "quorum", "x-delivery-limit": 10 }),
        )
        .await;
        amqp.bind(&queue, &exchange, "").await;
    }
    let (old, new) = (Peer::new(&site, "old").await, Peer::new(&site, "new").await);
    let stored = doc! {
        "_id": "old", "format": 1, "epoch": 1_i64, "sequence": 1_i64, "owner": null, "expiresAt": null,
        "registeredAt": bson::DateTime::now(), "request": old.request(json!({})),
    };
    registry(&site, "cqcoll").insert_one(stored).await.unwrap();
    old.send("remove", r#"{"name":"old"}"#).await;
    new.send("register", new.request(json!({}))).await;

    let _daemon = site.start().await;
    old.until("removed").await;
    assert_eq!(new.next().await["kind"], "results");
    assert_eq!(registry(&site, "cqcoll").distinct("_id", doc! {}).await.unwrap(), ["new".into()]);
    let queue = site.name("cq.remove.queue");
    eventually("the old queue to go", async || !amqp.queue_exists(&queue).await).await;
}
