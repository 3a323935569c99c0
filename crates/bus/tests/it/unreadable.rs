//! A message that cannot be read goes to the failure queue, alone, and without its values.

use amqprs::BasicProperties;
use dispatcher_bus::{
    Broker, Connector, Consumer, Failure, Subscriber, Tapeworm, Tls, Types, WorkerPattern,
    testing::Outcome,
};
use dispatcher_testkit::{Amqp, Rabbit, RabbitOptions};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::app::{App, Log, reason};

/// A client whose `from` reaches the broker as `to`, which amqprs cannot write.
async fn spoiling_client(rabbit: &Rabbit, from: &'static [u8; 8], to: &'static [u8; 8]) -> Amqp {
    let (relay, address) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), rabbit.address());
    let uri = rabbit.uri().replace(&address, &relay.local_addr().unwrap().to_string());
    tokio::spawn(async move {
        let (mut client, _) = relay.accept().await?;
        let mut server = TcpStream::connect(address).await?;
        let ((mut requests, mut to_client), (mut replies, mut to_server)) =
            (client.split(), server.split());
        let spoil = async {
            let mut buffer = [0; 4096];
            while let length @ 1.. = requests.read(&mut buffer).await? {
                let mark = buffer[..length].windows(8).position(|bytes| bytes == from);
                mark.into_iter().for_each(|at| buffer[at..at + 8].copy_from_slice(to));
                to_server.write_all(&buffer[..length]).await?;
            }
            Ok(())
        };
        tokio::try_join!(spoil, tokio::io::copy(&mut replies, &mut to_client))
    });
    Amqp::connect(&uri).await
}

/// Publishes three messages with a spoilt header, correlation id and routing key.
async fn publish_spoilt(rabbit: &Rabbit, app: &App) {
    let client = spoiling_client(rabbit, b"SPOIL-ME", b"\xffPOIL-ME").await;
    let typed = || BasicProperties::default().with_message_type("n").finish();
    let headers = Amqp::table(&json!({"name": "SPOIL-ME"}));
    let exchange = app.name("publish");
    client.publish(&exchange, "n", typed().with_headers(headers).finish(), "101").await;
    client.publish(&exchange, "n", typed().with_correlation_id("SPOIL-ME").finish(), "102").await;
    client.publish(&exchange, "SPOIL-ME", typed(), "103").await;
}

#[tokio::test]
async fn a_property_that_is_not_utf_8_costs_no_other_message() {
    let rabbit = Rabbit::shared().await;
    for (pattern, is_running) in
        [(WorkerPattern::new(), false), (WorkerPattern::new().quorum(), true)]
    {
        let (app, seen) = (App::new().await, Log::new());
        let subscriber = || seen.subscriber().concurrency(1).pattern(pattern.clone());
        let mut subscription = app.start(subscriber()).await;
        if !is_running {
            subscription.stop().await;
        }
        publish_spoilt(rabbit, &app).await;
        app.publish(1..=5).await;
        if !is_running {
            subscription = app.start(subscriber()).await;
        }

        assert_eq!(seen.wait_for(5).await, [1, 2, 3, 4, 5]);
        app.wait_for_count(&app.failed, 3).await;
        let mut failed = subscription.failed().list(9).await.unwrap();
        failed.sort_by_key(|message| message.body.clone());
        assert!(failed.iter().all(|message| message.reason.contains("not UTF-8")), "{failed:?}");
        assert_eq!(failed[0].properties.headers["name"], "?POIL-ME");
        assert_eq!(failed[1].properties.correlation_id.as_deref(), Some("?POIL-ME"));
        assert_eq!(failed[2].routing_key, "?POIL-ME");
        for message in &failed {
            let original = &message.properties.headers["original-properties"];
            let original = Vec::<u8>::deserialize(original).unwrap();
            assert!(original.windows(8).any(|bytes| bytes == b"\xffPOIL-ME"));
        }

        app.wait_for_count(&app.failed, 3).await;
        assert_eq!(subscription.failed().redrive().await.unwrap(), 3);
        assert_eq!(seen.wait_for(8).await[5..].iter().sum::<u32>(), 101 + 102 + 103);
    }
}

#[tokio::test]
async fn headers_that_are_nested_deep_overflow_no_stack() {
    let (rabbit, app, seen) = (Rabbit::shared().await, App::new().await, Log::new());
    app.start(seen.subscriber()).await;
    // The header is sent as bytes, and its type is changed to an array on the way.
    let client = spoiling_client(rabbit, b"nestingx", b"nestingA").await;
    for depth in [20_000_u32, 62] {
        let arrays =
            (0..depth).rev().flat_map(|inner| [&b"A"[..], &(inner * 5).to_be_bytes()].concat());
        let mut headers = amqprs::FieldTable::new();
        let arrays = amqprs::FieldValue::x(Vec::from_iter(arrays).try_into().unwrap());
        headers.insert("nesting".try_into().unwrap(), arrays);
        let properties =
            BasicProperties::default().with_message_type("n").with_headers(headers).finish();
        client.publish("", &app.queue, properties, depth.to_string()).await;
    }

    assert_eq!(seen.wait_for(1).await, [62]);
    let failed = app.next_failed().await;
    assert_eq!(failed.text(), "20000");
    assert!(reason(&failed).contains("nested too deep"));
}

#[tokio::test]
async fn a_property_that_is_not_utf_8_is_repaired_over_tls_too() {
    let rabbit = Rabbit::start(RabbitOptions::new().tls()).await;
    let (app, seen) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
    let tls = Tls::new().ca_file(rabbit.authority().ca_file());
    let connector = Connector::from_uri(&rabbit.tls_uri()).unwrap().tls(tls).unwrap();
    let broker = Broker::builder(connector, &app.domain, "app").connect().await.unwrap();
    seen.subscriber().bind(app.route(), "#").start(&broker).await.unwrap();

    publish_spoilt(&rabbit, &app).await;
    app.publish([1]).await;
    assert_eq!(seen.wait_for(1).await, [1]);
    app.wait_for_count(&app.failed, 3).await;
}

#[tokio::test]
async fn a_commit_whose_events_cannot_be_read_fails_and_holds_its_stream() {
    let (app, seen) = (App::new().await, Log::new());
    let log = seen.clone();
    let subscriber = Subscriber::new().envelope(Tapeworm).prefetch(1);
    app.start(subscriber.on(Types::regex("^order"), async move |event: Value, _| {
        log.push(event["n"].clone());
        Ok(())
    }))
    .await;
    let good = |n: u32| json!({"type": "order.placed", "n": n});
    for (commit, words) in [
        (
            json!({"streamId": 1, "events": [good(1), {"Type": "order.paid"}]}),
            "index 1 has no `type`",
        ),
        (json!({"streamId": 2, "events": [good(2).to_string()]}), "index 0 has no `type`"),
        (json!({"streamId": 3, "Events": [good(3)]}), "no array `events`"),
        (json!({"streamId": 4, "events": good(4)}), "no array `events`"),
    ] {
        app.inject(commit.to_string()).await;
        let reason = reason(&app.next_failed().await);
        assert!(reason.contains(words), "{reason}");
    }
    app.inject(json!({"streamId": 4, "events": [good(5)]}).to_string()).await;
    app.inject(json!({"streamId": 5, "events": []}).to_string()).await;
    app.inject(json!({"streamId": 5, "events": [{"type": "user"}, good(6)]}).to_string()).await;
    assert_eq!(seen.wait_for(1).await, [6]);
    assert_eq!(app.amqp.count(&app.failed).await, 0);
}

#[derive(Deserialize)]
struct Card {
    number: u64,
}

#[tokio::test]
async fn a_reason_names_the_field_and_the_type_and_not_the_value() {
    let (app, card) = (App::new().await, json!({"number": "4000 0566 5566 5556"}));
    let consumer = Consumer::new(async |card: Card, _| Err(card.number.to_string().into()));
    consumer.route("subscribe").start(&app.broker).await.unwrap();
    app.inject(card.to_string()).await;
    let reason = reason(&app.next_failed().await);
    assert!(reason.ends_with("Card: field `number`: invalid type, expected u64"), "{reason}");

    let parsing = Consumer::new(async |card: Value, _| {
        serde_json::from_value::<Card>(card).map(drop).map_err(Failure::permanent)
    });
    let outcome = parsing.offline().unwrap().deliver("card", &card).await.unwrap();
    assert_eq!(
        outcome,
        Outcome::Failed { attempts: 1, reason: "invalid type, expected u64".into() }
    );
}
