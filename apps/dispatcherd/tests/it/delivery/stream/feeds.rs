//! Every kind of feed can publish to a stream.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use bson::{Document, doc};
use dispatcher_bus::{Broker, Message, Subscriber, Tapeworm, Types};
use dispatcher_testkit::{
    Commit, Delivery, Feed, Ledger, Mongo, Rabbit, commits_collection, eventually, unique,
};
use serde_json::{Value, json};

use super::shared_feed;
use crate::delivery::{Mode, insert_many, stop};
use crate::program::{DISPATCHERD, run};

in_every_mode!(stored_and_new_commits_arrive_once_and_in_order_through_a_clean_stop);
in_both_modes!(each_event_is_a_message_as_it_is_over_amqp);

async fn stored_and_new_commits_arrive_once_and_in_order_through_a_clean_stop(mode: Mode) {
    // One busy key, and more of its commits than may be in flight.
    let ((mut feed, stream), ledger) = (shared_feed(mode, None).await, Ledger::new(1));
    feed.set("feed.max_in_flight", 64).set("feed.start", "beginning");
    insert_many(&feed, ledger.batch(100)).await;
    let daemon = feed.start().await;
    feed.assert_delivered(&ledger, stream.reader()).await;
    stop(&daemon).await;
    insert_many(&feed, ledger.batch(300)).await;

    let _daemon = feed.start().await;

    assert_eq!(feed.assert_delivered(&ledger, stream.reader()).await.duplicated, 0);
}

async fn each_event_is_a_message_as_it_is_over_amqp(mode: Mode) {
    let ((mut feed, stream), rabbit) = (shared_feed(mode, None).await, Rabbit::shared().await);
    feed.set("feed.publish", "events").set("feed.tenant", "acme");
    let (mut over_amqp, exchange) = (feed.clone(), unique("events"));
    let consumer = rabbit.consume(&rabbit.client().await.tap(&exchange, "topic").await);
    over_amqp.set("feed.publisher", "amqp").set("feed.stream", "").set("feed.exchange", exchange);
    over_amqp.set("feed.checkpoint_key", "amqp");
    let _daemons = tokio::join!(feed.start(), over_amqp.start());

    let events = vec![doc! { "type": "order.placed", "n": 1 }, doc! { "type": "order.paid" }];
    insert_many(&feed, vec![Commit::new(7, 0).set("events", events).build()]).await;

    let seen = |message: &Delivery| {
        let mut headers = message.headers();
        for added in ["x-stream-offset", "x-opt-dispatcher-sequence"] {
            headers.as_object_mut().unwrap().remove(added);
        }
        let kind = message.properties.message_type();
        json!([message.id(), kind, message.routing_key, headers, message.text()])
    };
    let (arrived, expected) = tokio::join!(stream.reader().wait_for(2), consumer.wait_for(2));
    assert_eq!(
        Value::from_iter(arrived.iter().map(seen)),
        Value::from_iter(expected.iter().map(seen))
    );
}

#[tokio::test]
async fn the_bus_reads_a_partition_from_its_first_message() {
    let (feed, stream) = shared_feed(Mode::ChangeStream, Some(1)).await;
    let _daemon = feed.start().await;
    let event = |n| vec![doc! { "type": "order.paid", "n": n }];
    let commit = |n: i32| Commit::new(7, n).set("events", event(n)).build();
    insert_many(&feed, Vec::from_iter((0..3).map(commit))).await;
    stream.wait_for(3).await;

    let broker = Broker::connect(&Rabbit::shared().await.uri(), "test", "reader").await.unwrap();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let handler = move |event: Value, _: Message| {
        log.lock().unwrap().push(event["n"].clone());
        async { Ok(()) }
    };
    let subscriber = Subscriber::new().envelope(Tapeworm).on(Types::any(), handler);
    subscriber.start_stream(&broker, format!("{}-0", stream.name)).await.unwrap();

    eventually("three events", async || seen.lock().unwrap().len() >= 3).await;
    assert_eq!(*seen.lock().unwrap(), [0, 1, 2]);
    broker.shutdown().await;
}

#[tokio::test]
async fn a_change_goes_to_its_documents_partition_and_an_announcement_once_to_each() {
    let (mut feed, stream) = shared_feed(Mode::ChangeStream, Some(3)).await;
    feed.commits.drop().await.unwrap();
    feed.set("feed.publish", "changes").set("feed.collection", "*");
    let [orders, notes] =
        ["orders", "notes"].map(|name| feed.database.collection::<Document>(name));
    orders.insert_many((0..30).map(|id| doc! { "_id": id })).await.unwrap();
    notes.insert_one(doc! { "_id": "note" }).await.unwrap();
    let _daemon = feed.start().await;
    eventually("the snapshot's end", async || {
        let ends = |body: Value| body["op"] == "snapshotEnd" && body.get("collection").is_none();
        stream.partitions[0].received().iter().map(Delivery::json).any(ends)
    })
    .await;

    orders.update_many(doc! {}, doc! { "$set": { "paid": true } }).await.unwrap();
    orders.drop().await.unwrap();

    let mut documents = 0;
    for partition in &stream.partitions {
        let bodies = eventually("the drop", async || {
            let bodies = Vec::from_iter(partition.received().iter().map(Delivery::json));
            (bodies.last()?["op"] == "drop").then_some(bodies)
        })
        .await;
        let ids = |op: &str| {
            let wanted = |body: &&Value| body["op"] == op && body["collection"] == "orders";
            HashSet::<_>::from_iter(bodies.iter().filter(wanted).map(|body| &body["id"]))
        };
        let count = |op: &str| bodies.iter().filter(|body| body["op"] == op).count();
        assert_eq!(bodies[0]["op"], "resync");
        assert_eq!(["resync", "drop"].map(count), [1, 1]);
        assert!(!ids("read").is_empty() && ids("read") == ids("update"), "{bodies:?}");
        documents += count("update");
    }
    assert_eq!(documents, 30);
}

#[tokio::test]
async fn the_masstransit_envelope_is_refused() {
    let (mut feed, stream) = shared_feed(Mode::ChangeStream, None).await;
    feed.set("feed.publish", "events").set("feed.envelope", "masstransit");

    run(&feed, &[]).await.assert(2, &["masstransit", "exchange"]);

    assert!(!Rabbit::shared().await.client().await.queue_exists(&stream.name).await);
}

#[tokio::test]
async fn each_discovered_database_gets_the_stream_that_its_capture_names() {
    let ((mongo, rabbit), prefix) =
        (tokio::join!(Mongo::shared(), Rabbit::shared()), unique("site"));
    let mut config = Feed::named(DISPATCHERD, mongo, rabbit, &format!("{prefix}_state")).await;
    config.make_stream(rabbit);
    config.set("state.database", format!("{prefix}_state"));
    config.set("discover.tenants.database", format!("{prefix}_{{tenant}}"));
    config.set("discover.tenants.stream", format!("{prefix}.{{tenant}}"));
    let tenants = ["acme", "globex"].map(|tenant| (tenant, Ledger::new(3)));
    for (tenant, ledger) in &tenants {
        let database = config.database.client().database(&format!("{prefix}_{tenant}"));
        ledger.write(&commits_collection(&database, config.commits.name()).await, 10).await;
    }

    let _daemon = config.spawn();

    for (tenant, ledger) in &tenants {
        ledger.assert_delivered(&rabbit.read_stream(&format!("{prefix}.{tenant}"))).await;
    }
}
