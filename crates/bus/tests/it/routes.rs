//! What the patterns declare, and how routes are bound.

use std::time::Duration;

use amqprs::channel::QueueBindArguments;
use dispatcher_bus::{
    Binder, Binding, Broker, Connector, Consumer, ErrorKind, ExistingPattern, ListenerPattern,
    Message, Publisher, PublisherPattern, Retry, Route, Subscriber, Tapeworm, WorkerPattern,
};
use dispatcher_testkit::{Amqp, Rabbit, eventually};
use serde_json::json;

use crate::app::{App, Log};

async fn binder() -> Binder {
    Binder::new(Connector::from_uri(&Rabbit::shared().await.uri()).unwrap())
}

async fn bodies(app: &App, queue: &str) -> Vec<String> {
    app.amqp.drain(queue).await.iter().map(|message| message.text().to_owned()).collect()
}

#[tokio::test]
async fn a_consumer_has_a_worker_route_with_no_inbound_binding() {
    let (app, seen) = (App::new().await, Log::new());
    let log = seen.clone();
    let consumer = Consumer::new(async move |n: u32, message: Message| {
        log.push((n, message.types().to_vec()));
        Ok(())
    });
    let subscription = consumer.start(&app.broker).await.unwrap();
    let (queue, failed) = (app.name("receive"), app.name("receive.failed"));
    assert_eq!(app.amqp.consumers(&queue).await, 1);
    // The broker would refuse any of these that differed from what is there.
    app.amqp.declare_queue_with(&queue, json!({"x-dead-letter-exchange": failed})).await;
    app.amqp.declare_queue(&failed).await;
    app.amqp.declare_exchange(&failed, "fanout").await;

    app.publish([1]).await;
    app.broker.binder().bind(&app.route(), subscription.route(), "#").await.unwrap();
    app.publisher.send(&2).await.unwrap();
    assert_eq!(seen.wait_for(1).await, [(2, vec![])]);
}

#[tokio::test]
async fn a_binder_declares_both_routes_and_keeps_every_pattern_of_a_pair() {
    let (app, binder) = (App::new().await, binder().await);
    let from = Route::publisher(&app.domain, "app").named("second");
    let to = Route::subscriber(&app.domain, "app");
    for pattern in ["a.*", "b", "c"] {
        binder.bind(&from, &to, pattern).await.unwrap();
    }
    binder.unbind(&from, &to, "c").await.unwrap();

    let publisher = Publisher::builder().route("second").start(&app.broker).await.unwrap();
    for (n, event) in ["a.1", "b", "c", "d"].into_iter().enumerate() {
        publisher.publish(event, &n).await.unwrap();
    }
    assert_eq!(bodies(&app, &app.queue).await, ["0", "1"]);
    publisher.publish("b", &4).await.unwrap();
    assert_eq!(app.broker.purge(&to).await.unwrap(), 1);
}

#[tokio::test]
async fn a_headers_exchange_is_bound_by_all_or_any_of_some_headers() {
    let (app, binder) = (App::new().await, binder().await);
    let headers = PublisherPattern::new().exchange_type("headers");
    let publisher = Publisher::builder().route("headers").pattern(headers);
    let publisher = publisher.start(&app.broker).await.unwrap();
    let wanted = [("tenant", json!("acme")), ("tier", json!(1))];
    let cases = [
        ("both", Binding::all_headers(wanted.clone()), &["0"][..]),
        ("either", Binding::any_header(wanted), &["0", "1"]),
        ("every", Binding::all(), &["0", "1", "2"]),
    ];
    for (name, binding, _) in cases.clone() {
        let to = Route::consumer(&app.domain, "app").named(name);
        binder.bind(&Route::exchange(app.name("headers")), &to, binding).await.unwrap();
    }
    publisher.send(&0).header("tenant", "acme").header("tier", 1).await.unwrap();
    publisher.send(&1).header("tenant", "acme").await.unwrap();
    publisher.send(&2).await.unwrap();
    for (name, _, expected) in cases {
        assert_eq!(bodies(&app, &app.name(name)).await, expected);
    }
}

#[tokio::test]
async fn every_listener_gets_every_message_and_leaves_nothing_behind() {
    let (app, logs) = (App::new().await, [Log::new(), Log::new()]);
    let mut listeners = Vec::new();
    for log in &logs {
        let listener = log.subscriber().route("news").pattern(ListenerPattern::new());
        listeners.push(listener.start(&app.broker).await.unwrap());
    }
    let news = Publisher::builder().route("news").pattern(ListenerPattern::new());
    let news = news.start(&app.broker).await.unwrap();
    news.publish("n", &1).await.unwrap();
    binder().await.bind(&app.route(), listeners[0].route(), "n").await.unwrap();
    app.publish([2]).await;

    for (log, listener) in logs.iter().zip(listeners) {
        assert_eq!(log.wait_for(2).await, [1, 2]);
        listener.stop().await;
    }
    eventually("the queues to go", async || news.publish("n", &3).mandatory().await.is_err()).await;
    app.amqp.declare_exchange(&app.name("news"), "fanout").await;
}

#[tokio::test]
async fn an_exclusive_worker_is_bound_and_fails_on_its_own_connection() {
    let (app, seen) = (App::new().await, Log::new());
    let pattern = WorkerPattern::new().exclusive(true).durable(false).auto_delete(true);
    let subscription = app.start(seen.subscriber().pattern(pattern).prefetch(1)).await;
    app.publisher.publish("unknown", &0).await.unwrap();
    app.publish([1]).await;
    assert_eq!(seen.wait_for(1).await, [1]);

    let error = binder().await.bind(&app.route(), subscription.route(), "#").await.unwrap_err();
    assert_eq!(error.fix(), Some("call `bind` on the subscriber"));
}

#[tokio::test]
async fn priority_and_sole_use_of_a_queue_reach_the_broker() {
    let (app, low, high) = (App::new().await, Log::new(), Log::new());
    app.start(low.subscriber()).await;
    app.start(high.subscriber().priority(5)).await;
    app.publish(0..10).await;
    assert_eq!((high.wait_for(10).await.len(), low.all().len()), (10, 0));

    let sole = low.subscriber().sole_consumer().start(&app.broker).await.unwrap_err();
    assert!(sole.to_string().contains("exclusive use"), "{sole}");
}

#[tokio::test]
async fn a_route_that_cannot_work_is_refused_and_disturbs_no_other() {
    let (app, seen) = (App::new().await, Log::new());
    let mut running = app.start(seen.subscriber()).await;
    let other = || seen.subscriber().route("other");
    let hours = Retry::attempts(3).backoff(Duration::from_secs(3600), Duration::MAX);
    for (subscriber, kind, words) in [
        (
            seen.subscriber().pattern(WorkerPattern::new().argument("x-max-length", 5)),
            ErrorKind::Refused,
            "first declared with",
        ),
        (
            other().pattern(ExistingPattern::queue(app.name("no"))),
            ErrorKind::Refused,
            "create it first",
        ),
        (other().bind(Route::exchange(app.name("no")), "#"), ErrorKind::Refused, "create it first"),
        (other().bind(running.route().clone(), "#"), ErrorKind::Config, "no exchange"),
        (other().bind(app.route(), "k".repeat(256)), ErrorKind::Config, "AMQP allows 255"),
        (other().pattern(PublisherPattern::new()), ErrorKind::Config, "no queue"),
        (other().route("r".repeat(256)), ErrorKind::Config, "AMQP allows 255"),
        (other().route("line\nbreak"), ErrorKind::Config, "line break"),
        (other().prefetch(0), ErrorKind::Config, "at least 1"),
        (other().order_by(|_| None).retry(hours), ErrorKind::Config, "consumer_timeout"),
    ] {
        let error = subscriber.start(&app.broker).await.unwrap_err();
        assert!(error.kind() == kind && format!("{error:#}").contains(words), "{error:?}");
    }
    let clash = Publisher::builder().pattern(PublisherPattern::new().exchange_type("fanout"));
    assert_eq!(clash.start(&app.broker).await.unwrap_err().kind(), ErrorKind::Refused);
    let nameless = Broker::connect("amqp://127.0.0.1:1", "", "app").await.unwrap_err();
    assert_eq!(nameless.kind(), ErrorKind::Config);

    app.publish([1]).await;
    assert_eq!(seen.wait_for(1).await, [1]);
    running.stop().await;
    assert!(!running.resumed().await, "its connection was lost");
}

#[tokio::test]
async fn a_binding_on_a_header_that_starts_with_x_filters() {
    let (app, binder) = (App::new().await, binder().await);
    let headers = PublisherPattern::new().exchange_type("headers");
    let publisher = Publisher::builder().route("headers").pattern(headers);
    let publisher = publisher.start(&app.broker).await.unwrap();
    let wanted = [("x-tenant", "acme")];
    let to = |name| Route::consumer(&app.domain, "app").named(name);
    binder.bind(publisher.route(), &to("any"), Binding::any_header(wanted)).await.unwrap();

    // What version 0.1.0 has left on the broker.
    binder.bind(&app.route(), &to("all"), "other").await.unwrap();
    let mut old = QueueBindArguments::new(&app.name("all"), &app.name("headers"), "");
    old.arguments(Amqp::table(&json!({"x-match": "all", "x-tenant": "acme"})));
    app.amqp.channel().queue_bind(old).await.unwrap();
    binder.bind(publisher.route(), &to("all"), Binding::all_headers(wanted)).await.unwrap();

    for tenant in ["acme", "globex"] {
        publisher.publish("n", tenant).header("x-tenant", tenant).await.unwrap();
    }
    for name in ["all", "any"] {
        assert_eq!(bodies(&app, &app.name(name)).await, [r#""acme""#]);
    }
}

#[tokio::test]
async fn two_different_subscribers_cannot_share_a_queue() {
    let app = App::new().await;
    let on = |name: &str, pattern: &str| {
        let subscriber = Subscriber::new().envelope(Tapeworm).bind(app.route(), pattern);
        subscriber.on(name, async |_: u32, _| Ok(()))
    };
    let first = on("order.placed", "#").start(&app.broker).await.unwrap();
    for second in [on("user.joined", "#"), on("order.placed", "eu.#")] {
        let error = second.start(&app.broker).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(&app.queue));
    }

    on("user.joined", "#").route("users").start(&app.broker).await.unwrap();
    on("order.placed", "#").start(&app.broker).await.unwrap().stop().await;
    first.stop().await;
    on("user.joined", "#").start(&app.broker).await.unwrap();
}
