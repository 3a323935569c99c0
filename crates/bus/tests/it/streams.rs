//! Reading RabbitMQ streams.

use std::time::{Duration, SystemTime};

use amqprs::BasicProperties;
use dispatcher_bus::{
    Broker, Connector, Consumer, Error, ErrorKind, EventKind, Failure, Message, Retry, Start,
    Stream, StreamSubscription, Subscriber, Tapeworm,
};
use dispatcher_testkit::{Rabbit, RabbitOptions, eventually, in_time};
use futures_util::FutureExt;
use serde_json::{Value, json};

use crate::app::{App, Gate, Log, quickly};

/// Declares `app.queue` as a stream that gets all that the application publishes.
async fn declare(app: &App, mut arguments: Value) {
    arguments["x-queue-type"] = json!("stream");
    app.amqp.declare_queue_with(&app.queue, arguments).await;
    app.amqp.bind(&app.queue, &app.name("publish"), "#").await;
}

async fn app_with(numbers: impl IntoIterator<Item = u32>) -> App {
    let app = App::new().await;
    declare(&app, json!({})).await;
    app.publish(numbers).await;
    app
}

async fn read(app: &App, subscriber: Subscriber, start: Start) -> StreamSubscription {
    subscriber.start_stream(&app.broker, Stream::new(&app.queue).start(start)).await.unwrap()
}

async fn refusal(broker: &Broker, stream: impl Into<Stream>) -> Error {
    Log::new().subscriber().start_stream(broker, stream).await.unwrap_err()
}

async fn outage(subscription: &StreamSubscription, kind: ErrorKind, words: &str) -> Error {
    eventually(words, async || match subscription.outage() {
        Some(error) if error.kind() == kind && error.to_string().contains(words) => Ok(error),
        other => Err(other),
    })
    .await
}

/// Logs each number, and then waits at the gate if the number is `held`.
fn holding(seen: &Log<u32>, held: u32, gate: &Gate) -> Subscriber {
    let (seen, gate) = (seen.clone(), gate.clone());
    Subscriber::new().on("n", async move |n: u32, _| {
        seen.push(n);
        if n == held {
            gate.pass().await;
        }
        Ok(())
    })
}

#[tokio::test]
async fn a_stream_is_read_in_order_from_the_first_message_or_after_an_offset() {
    let (app, all, rest) = (app_with(0..600).await, Log::new(), Log::new());
    // The byte limit makes it connect again with a lower prefetch.
    read(&app, all.subscriber().prefetch_bytes(2000), Start::First).await;
    read(&app, rest.subscriber().prefetch(1), Start::After(596)).await;
    app.publish([600]).await;
    assert_eq!(all.wait_for(601).await, Vec::from_iter(0..=600));
    assert_eq!(rest.wait_for(4).await, [597, 598, 599, 600]);
}

#[tokio::test]
async fn a_start_at_a_time_continues_after_the_last_handled_message_when_the_link_is_cut() {
    let (direct, rabbit) = (app_with(0..3).await, Rabbit::shared().await);
    let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    let published = seconds(SystemTime::now());
    eventually("the next second", async || seconds(SystemTime::now()) > published).await;
    let time = SystemTime::now();
    direct.publish(3..7).await;

    let (proxy, seen, gate) = (rabbit.proxy(), Log::new(), Gate::default());
    let broker = Broker::connect(&rabbit.uri_via(&proxy), "reader", "app").await.unwrap();
    let stream = Stream::new(&direct.queue).start(Start::Time(time));
    let subscription = holding(&seen, 4, &gate).start_stream(&broker, stream).await.unwrap();
    seen.wait_for(2).await;
    proxy.refuse();
    proxy.cut();
    eventually("the cut", async || proxy.counts().open == 0).await;
    gate.open();
    eventually("an outage", async || subscription.outage()).await;
    direct.publish(7..9).await;
    proxy.heal();
    assert_eq!(seen.wait_for(6).await, [3, 4, 5, 6, 7, 8]);
    assert!(subscription.is_consuming());
}

#[tokio::test]
async fn a_failing_message_keeps_its_place_and_halts_the_stream_until_it_is_skipped() {
    let (app, seen) = (app_with(0..5).await, Log::new());
    let subscriber = || {
        let (seen, events) = (seen.clone(), app.events.clone());
        let subscriber = Subscriber::new().on("n", async move |n: u32, message: Message| {
            let is_new = !seen.all().contains(&n);
            seen.push(n);
            match n {
                0 if is_new => Err(Failure::requeue()),
                1 if message.attempt() == 1 => std::future::pending().await,
                3 => Err("no such account".into()),
                _ => Ok(()),
            }
        });
        let subscriber = subscriber.retry(quickly(2)).handler_timeout(Duration::from_millis(20));
        subscriber.observe(move |event| events.push((event.kind, event.message.attempt())))
    };
    let subscription = read(&app, subscriber(), Start::First).await;
    let halt = outage(&subscription, ErrorKind::Stalled, "no such account").await;
    assert!(halt.fix().unwrap().contains("Stream::skip(3)"), "{halt:?}");
    subscription.stop().await;
    assert_eq!(seen.all(), [0, 0, 1, 1, 2, 3, 3]);
    let retry = (EventKind::Retry, 1);
    assert_eq!(app.events.all(), [retry, retry, (EventKind::UnhandledError, 2)]);

    let stream = Stream::new(&app.queue).start(Start::After(2)).skip(3);
    subscriber().start_stream(&app.broker, stream).await.unwrap();
    assert_eq!(seen.wait_for(8).await[7..], [4]);
}

#[tokio::test]
async fn endless_retries_are_a_stall_and_do_not_delay_a_stop() {
    let app = app_with([0]).await;
    let subscriber = Subscriber::new().on("n", async |_: u32, _| Err("down".into()));
    let hour = Duration::from_secs(3600);
    let subscriber = subscriber.retry(Retry::forever().backoff(hour, hour));
    let subscriber = subscriber.stall_timeout(Duration::from_millis(1));
    let subscription = read(&app, subscriber, Start::First).await;
    outage(&subscription, ErrorKind::Stalled, "has stalled").await;
    in_time("the stop", subscription.stop()).await;
}

#[tokio::test]
async fn a_shutdown_waits_for_the_running_handler_and_starts_no_other() {
    let (app, seen, gate) = (app_with(0..3).await, Log::new(), Gate::default());
    let (finished, subscriber) = (Log::new(), holding(&seen, 1, &gate));
    let log = finished.clone();
    let subscriber = subscriber.middleware(async move |it: Message, next: dispatcher_bus::Next| {
        next.run(it.clone()).await.map(|()| log.push(it.stream_offset()))
    });
    let subscription = read(&app, subscriber, Start::First).await;
    seen.wait_for(2).await;
    assert!(app.broker.shutdown().now_or_never().is_none());
    app.amqp.consumers(&app.queue).await;
    gate.open();
    app.broker.shutdown().await;
    assert_eq!((seen.all(), finished.all()), (vec![0, 1], vec![Some(0), Some(1)]));
    assert_eq!(subscription.outage().unwrap().kind(), ErrorKind::Closed);
    assert_eq!(refusal(&app.broker, app.queue.clone()).await.kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_missing_stream_and_a_queue_are_refused_with_a_fix() {
    let app = App::new().await;
    let missing = refusal(&app.broker, app.queue.clone()).await;
    assert!(missing.fix().unwrap().contains("NAME-0"), "{missing:?}");
    for kind in ["classic", "quorum"] {
        app.amqp.declare_queue_with(&app.name(kind), json!({"x-queue-type": kind})).await;
        let error = refusal(&app.broker, app.name(kind)).await;
        assert!(error.to_string().contains("not a stream") && error.fix().is_some(), "{error:?}");
    }
    let bound = Log::new().subscriber().bind(app.route(), "n");
    assert_eq!(bound.start_stream(&app.broker, "s").await.unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test]
async fn commits_are_read_whole_or_by_event_and_a_senders_offset_header_is_ignored() {
    let (app, commits, events) = (app_with([]).await, Log::new(), Log::new());
    let commit = json!({"id": "c", "streamId": "s", "events": [{"type": "a"}, {"type": "b"}]});
    let mut properties = BasicProperties::default();
    properties.with_content_type("application/json");
    properties.with_headers(dispatcher_testkit::Amqp::table(&json!({"x-stream-offset": 99})));
    app.amqp.publish("", &app.queue, properties, commit.to_string()).await;

    let logger = |log: Log<(Value, Option<u64>)>| {
        async move |data: Value, message: Message| {
            log.push((data, message.stream_offset()));
            Ok(())
        }
    };
    let consumer = Consumer::new(logger(commits.clone())).envelope(Tapeworm);
    consumer.start_stream(&app.broker, app.queue.as_str()).await.unwrap();
    let subscriber = Subscriber::new().envelope(Tapeworm).on("b", logger(events.clone()));
    read(&app, subscriber, Start::First).await;
    assert_eq!(commits.wait_for(1).await, [(commit, Some(0))]);
    assert_eq!(events.wait_for(1).await, [(json!({"type": "b"}), Some(0))]);

    let wrong_envelope = read(&app, Log::new().subscriber(), Start::First).await;
    outage(&wrong_envelope, ErrorKind::Stalled, "no handler takes").await;
}

#[tokio::test]
async fn messages_that_retention_has_removed_are_an_error_at_the_start_and_while_reading() {
    let (app, seen, gate) = (App::new().await, Log::new(), Gate::default());
    declare(&app, json!({"x-stream-max-segment-size-bytes": 500, "x-max-length-bytes": 1000}))
        .await;
    app.publish([0]).await;
    let slow = read(&app, holding(&seen, 0, &gate).prefetch(1), Start::First).await;
    seen.wait_for(1).await;
    for n in 1..40 {
        app.publish([n]).await;
    }
    let stream = Stream::new(&app.queue).start(Start::After(20));
    let error = eventually("the retention", async || {
        match Log::new().subscriber().start_stream(&app.broker, stream.clone()).await {
            Ok(subscription) => subscription.stop().map(|()| None).await,
            Err(error) => Some(error),
        }
    });
    let error = error.await;
    assert_eq!(error.kind(), ErrorKind::PositionLost, "{error:?}");

    gate.open();
    outage(&slow, ErrorKind::PositionLost, "retention").await;
    let seen = seen.all();
    assert_eq!(seen, Vec::from_iter(0..seen.len() as u32));
}

#[tokio::test]
async fn a_stream_that_was_created_again_is_an_error_whether_it_is_shorter_or_longer() {
    let (app, seen) = (app_with(0..3).await, Log::new());
    let connector = Connector::from_uri(&Rabbit::shared().await.uri()).unwrap();
    let connector = connector.timeout(Duration::from_secs(2));
    let connect = async || Broker::builder(connector.clone(), "reader", "app").connect().await;
    let broker = eventually("a connection", connect).await;
    let start = async || seen.subscriber().start_stream(&broker, app.queue.as_str()).await;
    let subscription = eventually("a subscription", start).await;
    seen.wait_for(3).await;
    let idle = read(&app, seen.subscriber(), Start::After(2)).await;

    app.amqp.delete_queue(&app.queue).await;
    declare(&app, json!({})).await;
    app.publish([10]).await;
    outage(&subscription, ErrorKind::PositionLost, "seems to end before offset 2").await;
    app.publish(11..15).await;
    outage(&subscription, ErrorKind::PositionLost, "expected message at offset 2").await;
    outage(&idle, ErrorKind::PositionLost, "expected message at offset 2").await;
    assert_eq!(seen.all(), [0, 1, 2]);
}

#[tokio::test]
async fn the_offsets_that_tracking_entries_take_are_no_gap() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (app, offsets) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
    declare(&app, json!({})).await;
    app.publish([0]).await;
    // What a stream client does to store its offset on the broker.
    let name = format!(r#"rabbit_misc:r(<<"/">>, queue, <<"{}">>)"#, app.queue);
    let track =
        r#"P = amqqueue:get_pid(Q), osiris:write_tracking(P, <<"a">>, 0), sys:get_state(P)"#;
    rabbit
        .ctl(&["eval", &format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), {track}, ok.")])
        .await;
    app.publish(1..4).await;

    let log = offsets.clone();
    let subscriber = Subscriber::new().on("n", async move |_: u32, message: Message| {
        log.push(message.stream_offset().unwrap());
        Ok(())
    });
    let subscription = read(&app, subscriber.prefetch(1), Start::After(0)).await;
    assert_eq!(offsets.wait_for(3).await, [2, 3, 4]);
    app.publish([4]).await;
    assert_eq!(offsets.wait_for(4).await, [2, 3, 4, 5]);
    assert!(subscription.is_consuming());
    let at_entry = refusal(&app.broker, Stream::new(&app.queue).start(Start::After(1))).await;
    assert_eq!(at_entry.kind(), ErrorKind::PositionLost);
}
