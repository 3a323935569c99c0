//! What becomes of a message, as the queues show it.

use std::time::{Duration, Instant};

use amqprs::BasicProperties;
use dispatcher_bus::{
    EventKind::{Retry as Retried, UnhandledError, UnhandledEvent},
    ExistingPattern, Failure, Message, Retry, Route, Subscriber, WorkerPattern,
};
use dispatcher_testkit::{Amqp, Rabbit, eventually};
use serde_json::json;

use crate::app::{App, Gate, Log, quickly, reason};

fn failing(failure: fn() -> Failure) -> Subscriber {
    Subscriber::new().on("n", async move |_: u32, _| Err(failure()))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handled_message_is_acked() {
    let (app, seen) = (App::new().await, Log::new());
    let subscription = app.start(seen.subscriber()).await;
    app.publish(0..2000).await;

    let mut all = seen.wait_for(2000).await;
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..2000));
    assert_eq!(app.left_after(&subscription).await, (0, 0));
    assert_eq!(app.events.all(), []);
}

#[tokio::test]
async fn a_slow_handler_holds_back_no_other_ack() {
    let (app, seen, gate) = (App::new().await, Log::new(), Gate::default());
    let (log, held) = (seen.clone(), gate.clone());
    let subscriber = Subscriber::new().prefetch(2).on("n", async move |n: u32, _| {
        if n == 0 {
            held.pass().await;
        }
        log.push(n);
        Ok(())
    });
    let subscription = app.start(subscriber).await;
    app.publish(0..50).await;

    // With a prefetch of 2, each of these arrives only after the one before is acked.
    assert_eq!(seen.wait_for(49).await, Vec::from_iter(1..50));
    gate.open();
    assert_eq!(app.left_after(&subscription).await, (0, 0));
}

#[tokio::test]
async fn a_retry_waits_in_a_durable_queue_and_returns_to_this_queue_alone() {
    let (app, seen) = (App::new().await, Log::new());
    let other = app.amqp.tap(&app.name("publish"), "topic").await;
    let log = seen.clone();
    let subscriber = Subscriber::new().on("n", async move |_: u32, message: Message| {
        log.push((Instant::now(), message.clone()));
        if message.attempt() < 3 { Err("not yet".into()) } else { Ok(()) }
    });
    let retry = Retry::attempts(3).backoff(Duration::from_millis(200), Duration::from_secs(1));
    let subscription = app.start(subscriber.retry(retry)).await;
    let call = app.publisher.publish("n", &7).message_id("seven").header("tenant", "acme");
    call.user_id("guest").await.unwrap();

    let seen = seen.wait_for(3).await;
    assert!(seen[1].0 - seen[0].0 >= Duration::from_millis(195));
    assert!(seen[2].0 - seen[1].0 >= Duration::from_millis(395));
    let last = &seen[2].1;
    assert_eq!((last.id(), last.header("tenant")), (Some("seven"), Some(&json!("acme"))));
    assert_eq!((last.exchange(), last.routing_key()), (&*app.name("publish"), "n"));
    assert_eq!(last.header("bus-user-id"), Some(&json!("guest")));

    assert_eq!(app.left_after(&subscription).await, (0, 0));
    assert_eq!(app.amqp.count(&other).await, 1);
    assert_eq!(app.events.all(), [(Retried, 1), (Retried, 2)]);
    // The broker would refuse this if any argument, or the durability, differed.
    let arguments = json!({
        "x-queue-type": "quorum",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
        "x-message-ttl": 400,
        "x-dead-letter-exchange": app.name("subscribe.retry"),
        "x-dead-letter-routing-key": "ready",
    });
    app.amqp.declare_queue_with(&app.name("subscribe.retry.wait.400"), arguments).await;
}

#[tokio::test]
async fn a_waiting_retry_is_acked_and_outlives_the_subscription() {
    let app = App::new().await;
    let slowly = Retry::attempts(2).backoff(Duration::from_secs(3600), Duration::MAX);
    let subscription = app.start(failing(|| "down".into()).retry(slowly)).await;
    app.publish([1]).await;

    app.wait_for_count(&app.name("subscribe.retry.wait.3600000"), 1).await;
    assert_eq!(app.left_after(&subscription).await, (0, 0));
}

#[tokio::test]
async fn the_last_attempt_leads_to_the_failure_queue() {
    let app = App::new().await;
    let subscription = app.start(failing(|| "down".into()).retry(quickly(3))).await;
    let call = app.publisher.publish("n", &7).message_id("seven");
    call.expiration(Duration::from_secs(100)).await.unwrap();

    let failed = app.next_failed().await;
    assert_eq!((failed.id(), failed.text(), &*reason(&failed)), ("seven", "7", "down"));
    assert_eq!(failed.headers()["bus-attempts"], 3);
    assert_eq!(
        (failed.properties.expiration(), failed.properties.delivery_mode()),
        (None, Some(2))
    );
    assert_eq!(app.left_after(&subscription).await, (0, 0));
    assert_eq!(app.events.all(), [(Retried, 1), (Retried, 2), (UnhandledError, 3)]);
}

#[tokio::test]
async fn what_no_retry_can_mend_goes_straight_to_the_failure_queue() {
    let app = App::new().await;
    let subscriber = Subscriber::new().on("n", async |n: u32, _| match n {
        0 => Err(Failure::permanent("never")),
        _ => panic!("number {n}"),
    });
    let subscription = app.start(subscriber).await;
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    for (body, words) in [
        (&b"0"[..], "never"),
        (b"1", "panicked: number 1"),
        (b"", "cannot be decoded"),
        (b"<xml/>", "not JSON"),
        (b"\"\xff\"", "utf-8"),
        (b"\"seven\"", "not a u32"),
        (deep.as_bytes(), "not a u32"),
    ] {
        app.inject(body).await;
        let failed = app.next_failed().await;
        assert!(reason(&failed).contains(words), "{}", reason(&failed));
        assert_eq!((&*failed.body, &failed.headers()["bus-attempts"]), (body, &json!(1)));
    }
    app.publisher.publish("unknown", &1).await.unwrap();
    assert!(reason(&app.next_failed().await).contains(r#"no handler takes the types ["unknown"]"#));

    assert_eq!(
        app.events.all(),
        [vec![(UnhandledError, 1); 7], vec![(UnhandledEvent, 1)]].concat()
    );
    assert_eq!(app.left_after(&subscription).await, (0, 0));
}

#[tokio::test]
async fn oversized_reasons_and_headers_leave_the_connections_alive() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let subscriber = failing(|| "é".repeat(100_000).into()).retry(quickly(2));
    let subscription = app.start(subscriber).await;
    app.publish([1]).await;
    let cut = reason(&app.next_failed().await);
    assert!(cut.len() <= 4096 && cut.starts_with("éé") && cut.ends_with('…'), "{}", cut.len());
    let connections = proxy.counts().accepted;

    app.publisher.publish("n", &2).header("wide", "w".repeat(127_000)).await.unwrap();
    let cut = reason(&app.next_failed().await);
    assert!((1..3000).contains(&cut.len()), "{}", cut.len());

    // No header of ours fits beside this one, so it is retried in place and then copied as it is.
    let widest = Amqp::table(&json!({"wide": "w".repeat(131_000)}));
    let properties =
        BasicProperties::default().with_message_type("n").with_headers(widest).finish();
    app.amqp.publish("", &app.queue, properties, "3").await;
    app.wait_for_count(&app.failed, 1).await;

    assert_eq!(app.events.all(), [[(Retried, 1), (UnhandledError, 2)]; 3].concat());
    assert_eq!(proxy.counts().accepted, connections);
    assert_eq!(app.left_after(&subscription).await, (0, 1));

    app.amqp.publish("", &app.failed, BasicProperties::default(), "4").await;
    app.wait_for_count(&app.failed, 2).await;
    assert_eq!(subscription.failed().redrive().await.unwrap(), 1, "it holds up none behind it");
    app.wait_for_count(&app.failed, 1).await;
}

#[tokio::test]
async fn a_long_reason_leaves_a_retry_readable_with_the_smallest_frames() {
    let app = App::new().await;
    let once = Retry::attempts(2).backoff(Duration::from_secs(1), Duration::MAX);
    let subscription = app.start(failing(|| "x".repeat(5000).into()).retry(once)).await;
    // This takes the copy once the broker has added its own headers, and keeps it.
    let retries = app.name("retries");
    app.amqp.declare_queue(&retries).await;
    app.amqp.bind(&retries, &app.name("subscribe.retry"), "ready").await;
    app.publish([1]).await;

    let copy = app.amqp.next(&retries).await;
    let size = dispatcher_amqp_link::header_frame_size(&copy.properties);
    assert!(copy.headers()["x-death"].is_array() && reason(&copy).len() > 1000);
    // The way on to the route's queue adds one more entry to `x-death`.
    assert!(size <= 4096 - 512, "{size}");
    subscription.stop().await;
}

#[tokio::test]
async fn with_dead_letter_only_a_message_is_retried_in_place_and_then_rejected() {
    let app = App::new().await;
    let dead = app.amqp.tap(&app.name("dead"), "fanout").await;
    app.amqp
        .declare_queue_with(&app.queue, json!({"x-dead-letter-exchange": app.name("dead")}))
        .await;
    let existing = ExistingPattern::queue(&app.queue).dead_letter_only();
    app.start(failing(|| "down".into()).pattern(existing).retry(quickly(2))).await;
    app.publish([1]).await;

    assert_eq!(app.amqp.next(&dead).await.headers()["x-first-death-reason"], "rejected");
    assert_eq!(app.events.all(), [(Retried, 1), (UnhandledError, 2)]);
    assert!(!app.amqp.queue_exists(&app.name("subscribe.failures")).await);
    assert!(!app.amqp.exchange_exists(&app.name("subscribe.retry")).await);
}

#[tokio::test]
async fn what_fails_on_an_existing_queue_is_kept_and_still_dead_lettered() {
    for has_dead_letter_exchange in [false, true] {
        let app = App::new().await;
        let dead = app.amqp.tap(&app.name("dead"), "fanout").await;
        let arguments = json!({"x-dead-letter-exchange": app.name("dead")});
        let arguments = if has_dead_letter_exchange { arguments } else { json!({}) };
        app.amqp.declare_queue_with(&app.queue, arguments).await;
        let existing = || ExistingPattern::queue(&app.queue);
        let broken =
            app.start(failing(|| "down".into()).pattern(existing()).retry(quickly(2))).await;
        app.inject("not json").await;
        app.wait_for_count(&app.name("subscribe.failures"), 1).await;
        app.publish([1]).await;
        app.wait_for_count(&app.name("subscribe.failures"), 2).await;
        broken.stop().await;

        let failed = app.broker.failed(&Route::queue(&app.queue));
        let listed = Vec::from_iter(failed.list(9).await.unwrap().into_iter().map(|it| it.body));
        assert_eq!(listed, [&b"not json"[..], b"1"]);
        app.wait_for_count(&dead, if has_dead_letter_exchange { 2 } else { 0 }).await;
        assert_eq!(failed.redrive_if(|message| message.reason == "down").await.unwrap(), 1);
        assert_eq!(app.amqp.next(&app.queue).await.text(), "1");
    }
}

#[tokio::test]
async fn a_no_ack_route_gives_one_attempt_and_no_redelivery() {
    let app = App::new().await;
    let subscriber = failing(|| "down".into()).pattern(WorkerPattern::new().no_ack(true));
    let subscription = app.start(subscriber).await;
    app.publish([1]).await;
    assert_eq!(reason(&app.next_failed().await), "down");
    assert_eq!(app.events.all(), [(UnhandledError, 1)]);
    assert_eq!(app.left_after(&subscription).await, (0, 0));
}

#[tokio::test]
async fn the_original_is_acked_only_once_its_copy_is_confirmed() {
    let rabbit = Rabbit::shared().await;
    let app = App::at(rabbit, &rabbit.uri(), |options| options.drain_timeout(Duration::ZERO)).await;
    let subscription = app.start(failing(|| Failure::permanent("never"))).await;
    // A full queue beside the failure queue makes the broker nack every copy.
    let full = app.name("full");
    app.amqp
        .declare_queue_with(&full, json!({"x-max-length": 0, "x-overflow": "reject-publish"}))
        .await;
    app.amqp.bind(&full, &app.failed, "").await;
    app.publish([1]).await;

    eventually("a second copy", async || app.amqp.count(&app.failed).await >= 2).await;
    assert_eq!(app.left_after(&subscription).await.0, 1);
}

#[tokio::test]
async fn deleted_retry_and_failure_queues_are_declared_again() {
    let app = App::new().await;
    let subscription = app.start(failing(|| "down".into()).retry(quickly(2))).await;
    app.publish([1]).await;
    app.next_failed().await;

    app.amqp.delete_queue(&app.name("subscribe.retry.wait.10")).await;
    app.amqp.delete_exchange(&app.failed).await;
    app.publish([2]).await;
    let failed = app.next_failed().await;
    assert_eq!((failed.id(), &failed.headers()["bus-attempts"]), ("2", &json!(2)));
    assert_eq!(app.left_after(&subscription).await, (0, 0));
}

#[tokio::test]
async fn on_a_quorum_route_25_failures_end_handled_or_in_the_failure_queue() {
    let (app, seen) = (App::new().await, Log::new());
    let log = seen.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, message: Message| {
        log.push(n);
        let requeues = log.all().iter().filter(|seen| **seen == 3).count();
        match n {
            1 if message.attempt() > 25 => Ok(()),
            3 if requeues <= 25 => Err(Failure::requeue()),
            3 => Err(Failure::permanent("given up")),
            _ => Err("down".into()),
        }
    });
    let subscriber = subscriber.pattern(WorkerPattern::new().quorum()).retry(quickly(26));
    let subscription = app.start(subscriber).await;
    app.publish([1, 2, 3]).await;

    let runs = |all: &[u32], n| all.iter().filter(|seen| **seen == n).count();
    seen.wait_until(|all| (1..=3).all(|n| runs(all, n) == 26)).await;
    let mut failed =
        [app.next_failed().await.id().to_owned(), app.next_failed().await.id().to_owned()];
    failed.sort();
    assert_eq!(failed, ["2", "3"]);
    assert_eq!(app.left_after(&subscription).await, (0, 0));
    let arguments = json!({
        "x-queue-type": "quorum",
        "x-message-ttl": 20,
        "x-dead-letter-exchange": app.name("subscribe.retry"),
        "x-dead-letter-routing-key": "ready",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    });
    app.amqp.declare_queue_with(&app.name("subscribe.retry.wait.20"), arguments).await;
}
