//! A retry outlasts a full queue, a crash and a lost node, and keeps its sender and its expiry.

use std::{collections::HashSet, time::Duration};

use amqprs::BasicProperties;
use dispatcher_bus::{Broker, EventKind, Message, Retry, Subscriber, Subscription};
use dispatcher_testkit::{Amqp, Rabbit, RabbitOptions, eventually};
use serde_json::json;

use crate::app::{App, Log, quickly, reason};

/// Fails each message once, and logs those that come again.
fn failing_once(retried: &Log<u32>, wait: Duration) -> Subscriber {
    let log = retried.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, message: Message| {
        if message.attempt() == 1 {
            return Err("not yet".into());
        }
        log.push(n);
        Ok(())
    });
    subscriber.retry(Retry::attempts(2).backoff(wait, wait))
}

/// Stops the subscription once it has failed `count` messages, and before any is due.
async fn stop_while_waiting(app: &App, subscription: Subscription, count: usize) {
    app.events.wait_for(count).await;
    subscription.stop().await;
}

async fn wait_for_all(log: &Log<u32>, count: usize) {
    log.wait_until(|all| HashSet::<&u32>::from_iter(all).len() == count).await;
}

#[tokio::test]
async fn due_retries_are_kept_while_their_queue_is_full() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let limit = r#"{"max-length": 10, "overflow": "reject-publish"}"#;
    rabbit.ctl(&["set_policy", "limit", r"\.subscribe$", limit]).await;
    // For an outage that is long enough for them to move on to the full queue. By default they do
    // so after 30 s, and the broker offers a refused message again after three minutes.
    rabbit
        .ctl(&[
            "set_policy",
            "sooner",
            r"long\.subscribe\.retry\.ready$",
            r#"{"message-ttl": 100}"#,
        ])
        .await;
    let sooner = "application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, 500).";

    for (route, waiting) in [("short.subscribe", 30), ("long.subscribe", 10)] {
        let (app, retried) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
        if waiting == 10 {
            rabbit.ctl(&["eval", sooner]).await;
        }
        let subscriber = || failing_once(&retried, Duration::from_secs(3)).route(route);
        let subscription = app.start(subscriber()).await;
        for n in 0..30 {
            eventually("room", async || app.publisher.publish("n", &n).await).await;
        }
        stop_while_waiting(&app, subscription, 30).await;

        // On a slow machine, some have been retried already.
        let waiting = waiting.min(30 - retried.all().len() as u32);
        let (queue, ready) = (app.name(route), app.name(&format!("{route}.retry.ready")));
        eventually("all to be due", async || {
            app.amqp.count(&app.name(&format!("{route}.retry.wait.3000"))).await == 0
                && app.amqp.count(&queue).await + app.amqp.count(&ready).await == waiting
        })
        .await;
        while app.publisher.publish("n", &0).await.is_ok() {
            assert!(app.amqp.count(&queue).await <= 10, "the queue does not fill");
        }
        app.start(subscriber()).await;
        wait_for_all(&retried, 30).await;
    }
}

#[tokio::test]
async fn retries_that_have_just_fallen_due_outlast_a_crash_of_the_broker() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (app, retried) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
    // They move on to the route's classic queue at once, and not after 30 s.
    rabbit.ctl(&["set_policy", "sooner", r"\.retry\.ready$", r#"{"message-ttl": 100}"#]).await;
    let subscriber = || failing_once(&retried, Duration::from_secs(4)).bind(app.route(), "#");
    let subscription = app.start(subscriber()).await;
    app.publish(0..400).await;
    stop_while_waiting(&app, subscription, 400).await;

    let due = 400 - retried.all().len() as u32;
    assert!(due > 0);
    eventually("the retries", async || app.amqp.count(&app.queue).await == due).await;
    rabbit.kill().await;
    rabbit.restart().await;
    eventually("a start", async || subscriber().start(&app.broker).await).await;
    wait_for_all(&retried, 400).await;
}

#[tokio::test]
async fn retries_go_on_when_the_node_that_declared_their_queue_is_lost() {
    let rabbit = Rabbit::start(RabbitOptions::new().three_nodes()).await;
    rabbit.ctl(&["update_vhost_metadata", "/", "--default-queue-type", "quorum"]).await;
    let (first, retried) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
    let subscriber = || failing_once(&retried, Duration::from_millis(100));
    first.start(subscriber()).await.stop().await;
    let types = rabbit.ctl(&["list_queues", "-s", "name", "type"]).await;
    assert!(types.contains(".retry.") && !types.contains("classic"), "{types}");

    rabbit.kill_node(0).await;
    let second = Broker::connect(&rabbit.uris()[1], &first.domain, "app").await.unwrap();
    eventually("a start", async || subscriber().start(&second).await).await;
    let publisher = second.publisher().await.unwrap();
    eventually("a publish", async || publisher.publish("n", &1).mandatory().await).await;
    wait_for_all(&retried, 1).await;
}

#[tokio::test]
async fn a_retry_that_waits_in_a_queue_of_version_0_1_comes_back() {
    let (app, seen) = (App::new().await, Log::new());
    let (exchange, queue) = (app.name("subscribe.retry"), app.name("subscribe.retry.2000"));
    app.amqp.declare_exchange(&exchange, "direct").await;
    let arguments = json!({
        "x-queue-type": "classic",
        "x-message-ttl": 2000,
        "x-dead-letter-exchange": exchange,
        "x-dead-letter-routing-key": "due",
    });
    app.amqp.declare_queue_with(&queue, arguments).await;
    app.amqp.bind(&queue, &exchange, "2000").await;
    let log = seen.clone();
    app.start(Subscriber::new().on("n", async move |_: u32, message: Message| {
        log.push((message.attempt(), message.claimed_sender().map(str::to_owned)));
        Ok(())
    }))
    .await;

    let fixture = include_str!("format-1.json").replace("shop.billing.subscribe", &app.queue);
    let headers = Amqp::table(&serde_json::from_str(&fixture).unwrap());
    let properties =
        BasicProperties::default().with_message_type("n").with_headers(headers).finish();
    app.amqp.publish(&exchange, "2000", properties, "7").await;
    assert_eq!(seen.wait_for(1).await, [(4, Some("orders".into()))]);
}

#[tokio::test]
async fn a_retry_keeps_its_sender_and_a_forged_one_is_never_shown_as_checked() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    rabbit.add_user("orders", "secret", "/", [".*"; 3]).await;
    let (app, seen) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
    let log = seen.clone();
    let subscriber = Subscriber::new().on("n", async move |_: u32, message: Message| {
        let checked = message.properties().user_id.as_deref();
        log.push(json!([checked, message.claimed_sender()]));
        Err("down".into())
    });
    let failed = app.start(subscriber.retry(quickly(2))).await.failed();
    let orders = Amqp::connect(&rabbit.uri().replace("guest:guest", "orders:secret")).await;
    let forged = Amqp::table(&json!({"bus-queue": app.queue, "bus-user-id": "admin"}));
    let typed = || BasicProperties::default().with_message_type("n").finish();

    for (properties, expected) in [
        (typed().with_user_id("orders").finish(), json!(["orders", "orders"])),
        (typed(), json!([null, null])),
        (typed().with_headers(forged.clone()).finish(), json!([null, "admin"])),
        (typed().with_headers(forged).with_user_id("orders").finish(), json!([null, "admin"])),
    ] {
        let before = seen.all().len();
        orders.publish("", &app.queue, properties, "1").await;
        app.wait_for_count(&app.failed, 1).await;
        assert_eq!(failed.redrive().await.unwrap(), 1);
        assert_eq!(seen.wait_for(before + 4).await[before..], vec![expected; 4]);
        app.next_failed().await;
    }
}

#[tokio::test]
async fn a_retry_that_has_expired_goes_to_the_failure_queue() {
    for is_in_place in [false, true] {
        let (app, retried) = (App::new().await, Log::new());
        let subscriber = failing_once(&retried, Duration::from_millis(1100));
        app.start(if is_in_place { subscriber.order_by(|_| None) } else { subscriber }).await;
        app.publisher.publish("n", &1).expiration(Duration::from_secs(1)).await.unwrap();
        app.publisher.publish("n", &2).expiration(Duration::from_secs(600)).await.unwrap();

        let failed = app.next_failed().await;
        assert_eq!(reason(&failed), "it expired before its retry, after: not yet");
        assert_eq!((failed.text(), &failed.headers()["bus-attempts"]), ("1", &json!(1)));
        assert_eq!(retried.wait_for(1).await, [2]);
        assert!(app.events.all().contains(&(EventKind::UnhandledError, 1)));
    }
}
