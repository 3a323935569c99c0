//! Bus subscribers at the far end of a real dispatcherd.

use std::sync::{Arc, Mutex};

use bson::doc;
use dispatcher_bus::{Binder, Binding, Broker, Connector, Message, Route, Subscriber, Tapeworm};
use dispatcher_testkit::{Commit, Feed, Mongo, Rabbit, eventually, magicbus, unique};
use serde_json::Value;

const STREAMS: i64 = 5;
const COMMITS: i64 = 20;

async fn feed() -> Feed {
    Feed::create(env!("CARGO_BIN_EXE_dispatcherd"), Mongo::shared().await, Rabbit::shared().await)
        .await
}

/// Writes commits of two events each. An event's payload is its stream and its place in that.
async fn write(feed: &Feed) {
    let commit = |n: i64| {
        let (stream, sequence) = (n % STREAMS, n / STREAMS);
        let event = |name, place| doc! { "type": name, "payload": [stream, 2 * sequence + place] };
        let events = vec![event("order.changed", 0), event("order.priced", 1)];
        Commit::new(format!("order-{stream}"), sequence as i32).set("events", events).build()
    };
    feed.commits.insert_many((0..STREAMS * COMMITS).map(commit)).await.unwrap();
}

async fn assert_all_arrive_in_order(events: impl Fn() -> Vec<Value>) {
    eventually("every event", async || events().len() as i64 >= 2 * STREAMS * COMMITS).await;
    let events = events();
    for stream in 0..STREAMS {
        let of_stream = events.iter().filter(|event| event["payload"][0] == stream);
        let places: Vec<_> = of_stream.map(|event| event["payload"][1].as_i64().unwrap()).collect();
        assert_eq!(places, Vec::from_iter(0..2 * COMMITS));
    }
}

#[tokio::test]
async fn an_unchanged_magicbus_subscriber_gets_the_stores_events_in_order() {
    let (uri, domain) = (Rabbit::shared().await.uri(), unique("shop"));
    let script = "
        const subscriber = magicbus.createSubscriber(broker)
        subscriber.on(['order.changed', 'order.priced'], (name, event) => print(event))
        await subscriber.startSubscription()";
    let peer = magicbus(&uri, &domain, "billing", script).await;
    let (mut feed, exchange) = (feed().await, format!("{domain}.events"));
    let _daemon = feed.set("feed.publish", "events").set("feed.exchange", &*exchange).start().await;
    let (from, to) = (Route::exchange(exchange), Route::subscriber(&domain, "billing"));
    Binder::new(Connector::from_uri(&uri).unwrap()).bind(&from, &to, "order.*").await.unwrap();

    write(&feed).await;
    assert_all_arrive_in_order(|| {
        peer.stdout().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    })
    .await;
}

#[tokio::test]
async fn a_bus_subscriber_gets_each_commits_events_in_order() {
    let (feed, seen) = (feed().await, Arc::new(Mutex::new(Vec::new())));
    let broker = Broker::connect(&Rabbit::shared().await.uri(), &unique("shop"), "billing").await;
    let log = seen.clone();
    let _subscription = Subscriber::new()
        .envelope(Tapeworm)
        .bind(Route::exchange(&feed.exchange), Binding::all())
        .on(["order.changed", "order.priced"], async move |event: Value, message: Message| {
            assert_eq!(message.id(), message.envelope::<Value>()?["id"].as_str());
            tokio::task::yield_now().await;
            log.lock().unwrap().push(event);
            Ok(())
        })
        .start(&broker.unwrap())
        .await
        .unwrap();
    let _daemon = feed.start().await;

    write(&feed).await;
    assert_all_arrive_in_order(|| seen.lock().unwrap().clone()).await;
}
