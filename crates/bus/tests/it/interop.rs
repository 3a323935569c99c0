//! The real npm package magicbus on the other side.

use dispatcher_bus::{Binding, Message, Route, Subscriber, Types};
use dispatcher_testkit::{Process, Rabbit, eventually, magicbus};
use serde_json::{Value, json};

use crate::app::{App, Log};

const PUBLISH: &str = "
    const publisher = magicbus.createPublisher(broker)
    const options = { publishOptions: { headers: { tier: 1 } } }
    await publisher.publish('order.placed', { order: 7, note: 'é😀' }, options)
    await publisher.send({ order: 8 }, 'order.cancel')
    await publisher.send({ order: 9 })";

const SUBSCRIBE: &str = "
    const subscriber = magicbus.createSubscriber(broker)
    subscriber.on('bad', () => { throw new Error('bad') })
    subscriber.on(/./, (event, data, raw) => print({ event, data, id: raw.properties.messageId }))
    await subscriber.startSubscription()";

async fn peer(app: &App, name: &str, script: &str) -> Process {
    magicbus(&Rabbit::shared().await.uri(), &app.domain, name, script).await
}

fn handled(peer: &Process) -> Vec<Value> {
    let lines = peer.stdout();
    lines
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .filter(Value::is_object)
        .collect()
}

#[tokio::test]
async fn what_magicbus_publishes_reaches_a_subscriber() {
    let (app, seen) = (App::new().await, Log::new());
    let log = seen.clone();
    let subscriber =
        Subscriber::new().on(Types::any(), async move |data: Value, message: Message| {
            let properties = message.properties();
            let unset = [&properties.correlation_id, &properties.reply_to, &properties.app_id];
            assert_eq!((message.id(), unset), (None, [&None; 3]));
            log.push(json!([message.message_type(), data, message.header("tier")]));
            Ok(())
        });
    let subscriber = subscriber.bind(Route::publisher(&app.domain, "node"), Binding::all());
    subscriber.start(&app.broker).await.unwrap();
    let _peer = peer(&app, "node", PUBLISH).await;

    let expected = [
        json!(["order.placed", {"order": 7, "note": "é😀"}, 1]),
        json!(["order.cancel", {"order": 8}, null]),
        json!([null, {"order": 9}, null]),
    ];
    assert_eq!(seen.wait_for(3).await, expected);
}

#[tokio::test]
async fn magicbus_handles_what_is_published_and_its_failures_can_be_redriven() {
    let app = App::new().await;
    let peer = peer(&app, "node", SUBSCRIBE).await;
    let theirs = Route::subscriber(&app.domain, "node");
    app.broker.binder().bind(&app.route(), &theirs, "#").await.unwrap();
    let order = json!({"order": 7, "note": "é😀"});
    app.publisher.publish("order.placed", &order).message_id("a").await.unwrap();
    app.publisher.publish("day.closed", &()).message_id("b").await.unwrap();
    app.publisher.publish("bad", &1).await.unwrap();

    eventually("two events", async || handled(&peer).len() == 2).await;
    let expected = [
        json!({"event": "order.placed", "data": order, "id": "a"}),
        json!({"event": "day.closed", "data": null, "id": "b"}),
    ];
    assert_eq!(handled(&peer), expected);

    let failed = app.broker.failed(&theirs);
    let listed = eventually("the rejected one", async || failed.list(1).await.unwrap().pop()).await;
    assert_eq!((&*listed.reason, listed.attempts, &*listed.routing_key), ("rejected", 0, "bad"));
    peer.kill().await;
    eventually("a redrive", async || failed.redrive().await.unwrap() == 1).await;
    let queue = format!("{}.node.subscribe", app.domain);
    eventually("the redriven one", async || app.amqp.next(&queue).await.text() == "1").await;
}

#[tokio::test]
async fn both_share_one_worker_route_whichever_declares_it_first() {
    for node_first in [true, false] {
        let (app, seen) = (App::new().await, Log::new());
        let peer = peer(&app, "app", SUBSCRIBE);
        let ours = app.start(seen.subscriber());
        let (peer, _) = match node_first {
            true => (peer.await, ours.await),
            false => {
                let ours = ours.await;
                (peer.await, ours)
            }
        };
        app.publish(0..20).await;

        eventually("all 20", async || seen.all().len() + handled(&peer).len() == 20).await;
        assert!(!seen.all().is_empty() && !handled(&peer).is_empty());
    }
}
