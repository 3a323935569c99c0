//! Listing and redriving, and the stored form of a failed message.

use std::time::{Duration, UNIX_EPOCH};

use amqprs::{BasicProperties, channel::BasicGetArguments};
use dispatcher_bus::{
    ErrorKind, Failure, ListenerPattern, Message, Route, Subscriber, WorkerPattern,
};
use dispatcher_testkit::{Amqp, Rabbit, RabbitOptions, eventually};
use serde_json::{Value, json};

use crate::app::{App, Log, quickly};

/// Logs each number with its attempt and routing key.
fn recording(seen: &Log<(u32, u32, String)>) -> Subscriber {
    let log = seen.clone();
    Subscriber::new().concurrency(1).on("n", async move |n: u32, message: Message| {
        log.push((n, message.attempt(), message.routing_key().to_owned()));
        Ok(())
    })
}

#[tokio::test]
async fn failed_messages_are_listed_in_place_and_redriven_to_their_queue_alone() {
    for pattern in [WorkerPattern::new(), WorkerPattern::new().quorum()] {
        let (app, seen) = (App::new().await, Log::new());
        let other = app.amqp.tap(&app.name("publish"), "topic").await;
        let broken = Subscriber::new().on("n", async |n: u32, _| Err(format!("no {n}").into()));
        let broken = app.start(broken.pattern(pattern.clone()).retry(quickly(2))).await;
        for n in 1..=4 {
            app.publish([n]).await;
            app.wait_for_count(&app.failed, n).await;
        }
        broken.stop().await;

        // As a tool would, which does not know the route's options.
        let failed = app.broker.failed(&Route::subscriber(&app.domain, "app"));
        // A quorum queue would by default drop a message at its twentieth listing.
        for _ in 0..22 {
            app.wait_for_count(&app.failed, 4).await;
            assert_eq!(failed.list(3).await.unwrap().len(), 3);
        }
        app.wait_for_count(&app.failed, 4).await;
        let listed = failed.list(10).await.unwrap();
        let first = listed.iter().find(|message| message.body == b"1").unwrap();
        assert_eq!((&*first.reason, first.attempts, &*first.routing_key), ("no 1", 2, "n"));
        assert!(first.failed_at.unwrap().elapsed().unwrap() < Duration::from_secs(600));

        let fixed = app.start(recording(&seen).pattern(pattern)).await;
        app.wait_for_count(&app.failed, 4).await;
        assert_eq!(failed.redrive_if(|message| message.reason == "no 3").await.unwrap(), 1);
        assert_eq!(seen.wait_for(1).await, [(3, 1, "n".into())]);
        app.wait_for_count(&app.failed, 3).await;
        assert_eq!(failed.redrive().await.unwrap(), 3);
        seen.wait_for(4).await;
        assert_eq!(app.left_after(&fixed).await, (0, 0));
        assert_eq!(app.amqp.count(&other).await, 4);
    }
}

#[tokio::test]
async fn a_redrive_of_messages_that_fail_again_ends_and_loses_none() {
    let app = App::new().await;
    let broken = Subscriber::new().on("n", async |_: u32, _| Err(Failure::permanent("no")));
    let failed = app.start(broken).await.failed();
    app.publish(0..20).await;
    app.wait_for_count(&app.failed, 20).await;

    assert_eq!(failed.redrive().await.unwrap(), 20);
    app.wait_for_count(&app.failed, 20).await;
    assert_eq!((failed.count().await.unwrap(), failed.purge().await.unwrap()), (20, 20));
    let listener = Route::subscriber(&app.domain, "app").pattern(ListenerPattern::new());
    let none = app.broker.failed(&listener).count().await.unwrap_err();
    assert_eq!(none.kind(), ErrorKind::Config);
}

#[tokio::test]
async fn copies_in_format_1_are_read_and_their_headers_are_still_written() {
    let (app, seen) = (App::new().await, Log::new());
    let fixture =
        include_str!("format-1.json").replace("shop.billing", &format!("{}.app", app.domain));
    let fixture: Value = serde_json::from_str(&fixture).unwrap();
    let put = async |queue: &str, headers: &Value| {
        let mut properties = BasicProperties::default();
        properties.with_message_type("n").with_headers(Amqp::table(headers));
        app.amqp.publish("", queue, properties, "7").await;
    };
    let subscription = app.start(recording(&seen)).await;

    put(&app.failed, &fixture).await;
    app.wait_for_count(&app.failed, 1).await;
    let listed = subscription.failed().list(1).await.unwrap().remove(0);
    assert_eq!((&*listed.reason, listed.attempts), ("the ledger is down", 3));
    assert_eq!(listed.failed_at, Some(UNIX_EPOCH + Duration::from_millis(1_714_557_600_000)));

    // As a retry that is due, and as a message whose headers another queue's handler passed on.
    put(&app.queue, &fixture).await;
    put(&app.queue, &json!({"bus-queue": "another", "bus-attempts": 3})).await;
    assert_eq!(seen.wait_for(2).await, [(7, 4, "order.placed".into()), (7, 1, app.queue.clone())]);

    app.wait_for_count(&app.failed, 1).await;
    app.next_failed().await;
    app.publisher.publish("unknown", &()).user_id("guest").await.unwrap();
    let names = |headers: &Value| {
        headers.as_object().unwrap().keys().cloned().collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(names(&app.next_failed().await.headers()), names(&fixture));
}

#[tokio::test]
async fn looking_at_a_quorum_failure_queue_keeps_its_order() {
    let app = App::new().await;
    let quorum = Log::new().subscriber().pattern(WorkerPattern::new().quorum());
    let failed = app.start(quorum.retry(quickly(1))).await.failed();
    let all = Vec::from_iter(0..100u8);
    for &body in &all {
        app.amqp.publish("", &app.failed, BasicProperties::default(), [body]).await;
    }
    app.wait_for_count(&app.failed, 100).await;
    for limit in [2, 2, 50, 100] {
        let bodies = failed.list(limit).await.unwrap().into_iter().map(|message| message.body[0]);
        assert_eq!(bodies.collect::<Vec<_>>(), all[..limit as usize]);
        assert_eq!(failed.redrive_if(|_| false).await.unwrap(), 0);
    }

    let way_back = format!("{}.retry", app.queue);
    app.amqp.delete_exchange(&way_back).await;
    app.amqp.declare_exchange(&way_back, "fanout").await;
    let error = failed.redrive_if(|message| message.body[0] == 50).await.unwrap_err();
    assert!(error.to_string().contains(&way_back), "{error}");
    let bodies = failed.list(100).await.unwrap().into_iter().map(|message| message.body[0]);
    assert_eq!(bodies.collect::<Vec<_>>(), all);
}

#[tokio::test]
async fn a_quorum_failure_queue_that_is_slow_to_answer_is_not_taken_for_empty() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let app = App::at(&rabbit, &rabbit.uri(), |options| options).await;
    let quorum = Log::new().subscriber().pattern(WorkerPattern::new().quorum());
    let failed = app.start(quorum).await.failed();
    for body in 0..3 {
        app.amqp.publish("", &app.failed, BasicProperties::default(), [body]).await;
    }
    app.wait_for_count(&app.failed, 3).await;

    rabbit.suspend_queue(&app.failed, true).await;
    assert_eq!(app.amqp.count(&app.failed).await, 0, "the broker's count is not false");
    let resume = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        rabbit.suspend_queue(&app.failed, false).await;
    };
    let (listed, ()) = tokio::join!(failed.list(10), resume);

    assert_eq!(Vec::from_iter(listed.unwrap().iter().map(|message| message.body[0])), [0, 1, 2]);
}

#[tokio::test]
async fn looking_at_a_failure_queue_with_a_delivery_limit_drops_nothing() {
    let app = App::new().await;
    let (failed, plain) =
        (app.broker.failed(&Route::subscriber(&app.domain, "app")), app.name("plain"));
    let fixture = include_str!("format-1.json").replace("shop.billing.subscribe", &app.queue);
    let headers = Amqp::table(&serde_json::from_str(&fixture).unwrap());
    // What a worker's declare makes on a vhost whose default queue type is quorum.
    for queue in [&app.failed, &plain] {
        let arguments = json!({"x-queue-type": "quorum", "x-delivery-limit": 20});
        app.amqp.declare_queue_with(queue, arguments).await;
    }
    for (queue, body) in [(&app.failed, "0"), (&app.failed, "1"), (&app.failed, "2"), (&plain, "")]
    {
        let properties = BasicProperties::default().with_headers(headers.clone()).finish();
        app.amqp.publish("", queue, properties, body).await;
    }
    let look = async |limit| {
        app.wait_for_count(&app.failed, 3).await;
        let listed = failed.list(limit).await.unwrap().into_iter();
        Vec::from_iter(listed.map(|m| (m.body, m.reason, m.attempts, m.failed_at, m.routing_key)))
    };
    let first = look(3).await;
    assert_eq!((&*first[0].1, first[0].2), ("the ledger is down", 3));

    for _ in 0..21 {
        app.wait_for_count(&plain, 1).await;
        let other = Rabbit::shared().await.client().await;
        other.channel().basic_get(BasicGetArguments::new(&plain)).await.unwrap().unwrap();
        other.channel().clone().close().await.unwrap();
        assert_eq!(look(3).await, first);
    }
    for _ in 0..21 {
        app.wait_for_count(&app.failed, 3).await;
        assert_eq!(failed.redrive_if(|_| false).await.unwrap(), 0);
    }
    for _ in 0..21 {
        assert_eq!(look(1).await.len(), 1);
    }

    assert_eq!(app.amqp.count(&plain).await, 0, "the limit dropped nothing");
    assert_eq!(look(3).await, first);
}

#[tokio::test]
async fn renewing_an_old_failed_message_keeps_it_ahead_of_newer_ones() {
    let app = App::new().await;
    let quorum = Log::new().subscriber().pattern(WorkerPattern::new().quorum());
    let failed = app.start(quorum).await.failed();
    let mut renewed = false;
    for count in 1..=24 {
        app.amqp.publish("", &app.failed, BasicProperties::default(), [count as u8]).await;
        app.wait_for_count(&app.failed, count).await;
        let listed = failed.list(count).await.unwrap();
        renewed |= listed[0].properties.headers.contains_key("bus-format");
        let bodies = Vec::from_iter(listed.iter().map(|message| u32::from(message.body[0])));
        assert_eq!(bodies, Vec::from_iter(1..=count));
        app.wait_for_count(&app.failed, count).await;
    }
    assert!(renewed);
}

#[tokio::test]
async fn a_message_waits_unacked_while_its_failure_queue_cannot_be_declared() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    app.start(Log::new().subscriber()).await;
    app.amqp.delete_exchange(&app.failed).await;
    app.amqp.declare_exchange(&app.failed, "direct").await;

    let connections = proxy.counts().accepted;
    app.inject("not JSON").await;
    eventually("two refused declares", async || proxy.counts().accepted >= connections + 2).await;
    app.amqp.delete_exchange(&app.failed).await;
    assert_eq!(app.next_failed().await.text(), "not JSON");
}
