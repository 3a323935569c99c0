//! What a publish sends, and what its result means.

use std::time::Duration;

use dispatcher_bus::{Broker, ErrorKind, Message, Publisher, Subscriber, Topology, WorkerPattern};
use dispatcher_testkit::{Rabbit, eventually, free_port};
use futures_util::{FutureExt, future::join_all};
use serde_json::{Value, json};

use crate::app::{App, Log};

#[tokio::test]
async fn a_message_has_magicbuss_form_with_an_id_even_with_no_data_or_type() {
    let app = App::new().await;
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    app.publisher.publish("order.placed", &json!({"order": 7})).await.unwrap();
    app.publisher.publish("day.closed", &()).await.unwrap();
    app.publisher.send("plain").message_id("").await.unwrap();
    app.publisher.send(&1).routing_key("elsewhere").message_type("typed").await.unwrap();

    let sent = app.amqp.drain(&queue).await;
    let forms =
        sent.iter().map(|it| json!([it.routing_key, it.properties.message_type(), it.json()]));
    let expected = json!([
        ["order.placed", "order.placed", {"order": 7}],
        ["day.closed", "day.closed", null],
        ["", null, "plain"],
        ["elsewhere", "typed", 1],
    ]);
    assert_eq!(forms.collect::<Value>(), expected);
    for message in &sent {
        assert_eq!(message.properties.content_type().unwrap(), "application/prs.magicbus+json");
        assert_eq!(message.properties.delivery_mode(), Some(2));
        assert_eq!(sent.iter().filter(|other| other.id() == message.id()).count(), 1);
        uuid::Uuid::try_parse(message.id()).unwrap();
    }
}

#[tokio::test]
async fn every_property_of_a_call_reaches_the_handler() {
    let (app, seen, mut given) = (App::new().await, Log::new(), None);
    let log = seen.clone();
    app.start(Subscriber::new().on("n", async move |(): (), message: Message| {
        log.push(message.properties().clone());
        Ok(())
    }))
    .await;
    let call = app.publisher.publish("n", &()).message_id("id").correlation_id("c").reply_to("r");
    let call = call.user_id("guest").expiration(Duration::from_secs(600));
    let call = call.header("all", json!({"list": [1, -2.5, "é", null, true, {"deep": []}]}));
    let call = call.properties(|properties| {
        (properties.priority, properties.transient) = (Some(3), true);
        properties.app_id = Some("shop".into());
        properties.content_encoding = Some("identity".into());
        properties.content_type = Some("application/prs.magicbus+json".into());
        properties.timestamp = Some(std::time::UNIX_EPOCH + Duration::from_secs(1_700_000_000));
        given = Some(properties.clone());
    });
    call.await.unwrap();
    assert_eq!(seen.wait_for(1).await, [given.unwrap()]);
}

#[tokio::test]
async fn a_publish_resolves_on_its_confirm_and_calls_are_pipelined_in_order() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    app.publish([0]).await;

    proxy.swallow_replies();
    let mut calls = Box::pin(app.publish(1..200));
    tokio::select! {
        () = &mut calls => panic!("resolved with no confirm"),
        () = app.wait_for_count(&queue, 200) => {}
    }
    assert!((&mut calls).now_or_never().is_none());

    proxy.heal();
    proxy.cut();
    calls.await;
    let ids: Vec<u32> =
        app.amqp.drain(&queue).await.iter().map(|it| it.id().parse().unwrap()).collect();
    assert_eq!(ids, Vec::from_iter((0..200).chain(1..200)), "each is sent again, with its id");
}

#[tokio::test]
async fn a_confirmed_message_is_not_kept() {
    let app = App::new().await;
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    // More than the window holds, which a message leaves only by being dropped.
    let body = "x".repeat(1 << 20);
    for _ in 0..40 {
        app.publisher.publish("n", &body).await.unwrap();
    }
    assert_eq!(app.amqp.count(&queue).await, 40);
    app.amqp.delete_queue(&queue).await;
}

#[tokio::test]
async fn a_nack_and_a_return_are_errors_of_their_own() {
    let app = App::new().await;
    let unbound = app.publisher.publish("n", &1).mandatory().await.unwrap_err();
    assert_eq!(unbound.kind(), ErrorKind::Unroutable);

    let full = app.name("full");
    app.amqp
        .declare_queue_with(&full, json!({"x-max-length": 1, "x-overflow": "reject-publish"}))
        .await;
    app.amqp.bind(&full, &app.name("publish"), "#").await;
    app.publisher.publish("n", &1).mandatory().await.unwrap();
    assert_eq!(app.publisher.publish("n", &2).await.unwrap_err().kind(), ErrorKind::Nacked);
}

#[tokio::test]
async fn a_connection_that_has_nacked_is_replaced() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let (full, limit) =
        (app.name("full"), json!({"x-max-length": 0, "x-overflow": "reject-publish"}));
    app.amqp.declare_queue_with(&full, limit).await;
    app.amqp.bind(&full, &app.name("publish"), "#").await;
    let kind = async || app.publisher.publish("n", &1).await.unwrap_err().kind();
    assert_eq!(kind().await, ErrorKind::Nacked);

    let connections = proxy.counts().accepted;
    eventually("a new connection", async || {
        assert_eq!(kind().await, ErrorKind::Nacked);
        proxy.counts().accepted > connections
    })
    .await;
}

#[tokio::test]
async fn what_the_protocol_cannot_carry_is_refused_with_the_connection_alive() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    app.publish([1]).await;
    let (connections, long) = (proxy.counts().accepted, "x".repeat(256));
    let call = || app.publisher.publish("n", &1);
    for (call, words) in [
        (app.publisher.publish(&long, &1), "message type"),
        (call().routing_key(&long), "routing key"),
        (call().message_id(&long), "message id"),
        (call().header("nested", json!({&long: 1})), "header name"),
        (call().header("wide", "w".repeat(200_000)), "frame_max"),
        (app.publisher.send(&std::collections::BTreeMap::from([((), ())])), "key must be a string"),
    ] {
        let error = call.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains(words), "{error}");
    }
    app.publish([2]).await;
    assert_eq!(proxy.counts().accepted, connections);
}

#[tokio::test]
async fn a_message_that_closes_the_channel_fails_alone() {
    let app = App::new().await;
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    let nowhere = Publisher::builder().pattern(Topology::new().publish_to(app.name("missing")));
    let nowhere = nowhere.start(&app.broker).await.unwrap();
    let calls = (0..60).map(|n| match n {
        20 => app.publisher.publish("n", &n).user_id("someone else"),
        40 | 41 => nowhere.publish("n", &n),
        _ => app.publisher.publish("n", &n),
    });

    let results = join_all(calls).await;
    let failed =
        results.iter().enumerate().filter_map(|(n, it)| Some((n, it.clone().err()?.kind())));
    assert_eq!(failed.collect::<Vec<_>>(), [20, 40, 41].map(|n| (n, ErrorKind::Refused)));
    assert!(results[20].clone().unwrap_err().to_string().contains("user_id"));
    let arrived = app.amqp.drain(&queue).await;
    let arrived: std::collections::BTreeSet<_> = arrived.iter().map(|it| it.text()).collect();
    assert_eq!(arrived.len(), 57);
}

#[tokio::test]
async fn a_destination_that_cannot_be_declared_holds_up_no_other() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let other = Publisher::builder().route("other").start(&app.broker).await.unwrap();
    app.publish([0]).await;

    // Declaring takes a new connection.
    proxy.refuse();
    let (stuck, ()) = tokio::join!(biased; other.publish("n", &1), app.publish([2]));
    assert_eq!(stuck.unwrap_err().kind(), ErrorKind::Connection);
    proxy.heal();
    eventually("a publish", async || other.publish("n", &1).await).await;
}

#[tokio::test]
async fn a_command_goes_straight_to_a_workers_queue_even_after_it_was_deleted() {
    let app = App::new().await;
    let commands = Publisher::builder().route("subscribe").pattern(WorkerPattern::new());
    let commands = commands.start(&app.broker).await.unwrap();
    for n in 0..2 {
        commands.send(&n).message_type("n").await.unwrap();
        assert_eq!(app.amqp.next(&app.queue).await.json(), n);
        app.amqp.delete_queue(&app.queue).await;
    }
}

#[tokio::test]
async fn in_an_outage_a_publish_times_out_with_the_cause_and_is_not_sent_later() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let limit = Duration::from_secs(3);
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |it| it.publish_timeout(limit)).await;
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    proxy.refuse();
    proxy.cut();
    eventually("the loss", async || !app.broker.is_connected()).await;

    let error = app.publisher.publish("n", &1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.to_string().contains("cannot connect"), "{error}");
    assert!(!format!("{error:?} {:?}", app.broker).contains("guest:guest"));

    proxy.heal();
    eventually("a publish", async || app.publisher.publish("n", &2).await).await;
    assert_eq!(app.amqp.next(&queue).await.text(), "2");
}

#[tokio::test]
async fn a_first_connection_that_fails_says_why_and_hides_the_password() {
    let unreachable = format!("amqp://app:hunter2@127.0.0.1:{}", free_port());
    for (uri, kind) in
        [(&*unreachable, ErrorKind::Connection), ("amqp://app:hunter2#@host", ErrorKind::Config)]
    {
        let error = Broker::connect(uri, "shop", "app").await.unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
    }
}
