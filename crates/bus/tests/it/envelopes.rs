//! The envelopes' wire forms, as their projects' documents give them, and serializers.

use std::borrow::Cow;

use dispatcher_bus::{
    Binding, BoxError, CloudEvents, Consumer, Envelope, ErrorKind, Failure, MassTransit, Message,
    Properties, Publisher, Serializer, Subscriber, Tapeworm, Types, testing::Outcome,
};
use dispatcher_testkit::unique;
use serde_json::{Value, json};

use crate::app::{App, Log, reason};

const GUID: &str = "0b1f0000-5a3c-4c5d-9e21-08dc00000007";

/// What a consumer makes of a body, or why it cannot.
async fn read(envelope: impl Envelope, body: impl ToString) -> Result<(Value, Message), String> {
    let seen = Log::new();
    let log = seen.clone();
    let consumer = Consumer::new(async move |data: Value, message| {
        log.push((data, message));
        Ok(())
    });
    let offline = consumer.envelope(envelope).offline().unwrap();
    match offline.deliver_raw(Properties::default(), body.to_string()).await {
        Outcome::Failed { reason, .. } => Err(reason),
        _ => Ok(seen.all().remove(0)),
    }
}

fn is_utc_time(time: &Value) -> bool {
    let form = regex::Regex::new(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z$").unwrap();
    time.as_str().is_some_and(|time| form.is_match(time))
}

#[tokio::test]
async fn a_masstransit_message_goes_in_its_envelope_to_its_types_fanout() {
    let (app, seen) = (App::new().await, Log::new());
    let name = format!("{}:OrderPlaced", unique("Shop"));
    let publisher = Publisher::builder().envelope(MassTransit).start(&app.broker).await.unwrap();
    publisher.publish(&name, &()).await.unwrap();
    assert!(app.amqp.exchange_exists(&name).await);

    let (queue, log) = (app.amqp.tap(&name, "fanout").await, seen.clone());
    let subscriber = Subscriber::new().on(&*name, async move |order: Value, _| {
        log.push(order);
        Ok(())
    });
    let subscriber =
        subscriber.envelope(MassTransit).bind(MassTransit::route(&name), Binding::all());
    subscriber.start(&app.broker).await.unwrap();
    let call = publisher.publish(&name, &json!({"orderId": 7})).header("tenant", "acme");
    call.message_id("order-7").correlation_id(GUID).await.unwrap();

    let sent = app.amqp.next(&queue).await;
    let mut body = sent.json();
    assert!(is_utc_time(&body.as_object_mut().unwrap().remove("sentTime").unwrap()));
    let id = uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_URL, b"order-7").to_string();
    let expected = json!({
        "messageId": id,
        "correlationId": GUID,
        "messageType": [format!("urn:message:{name}")],
        "headers": {"tenant": "acme"},
        "message": {"orderId": 7},
    });
    assert_eq!((body, sent.id()), (expected, &*id));
    assert_eq!(sent.properties.content_type().unwrap(), "application/vnd.masstransit+json");
    assert_eq!(seen.wait_for(1).await, [json!({"orderId": 7})]);

    for refused in [publisher.publish(&name, &7), publisher.send(&json!({}))] {
        assert_eq!(refused.await.unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[tokio::test]
async fn a_generic_masstransit_type_goes_to_the_exchange_that_its_consumers_bind() {
    let (app, namespace) = (App::new().await, unique("Shop"));
    let queue = app.amqp.tap(&format!("{namespace}:Event--Paid--"), "fanout").await;
    let publisher = Publisher::builder().envelope(MassTransit).start(&app.broker).await.unwrap();
    let name = format!("{namespace}:Event[[{namespace}:Paid]]");
    publisher.publish(&name, &json!({})).mandatory().await.unwrap();
    assert_eq!(app.amqp.next(&queue).await.json()["messageType"][0], format!("urn:message:{name}"));
}

#[tokio::test]
async fn a_customised_masstransit_exchange_is_used_as_it_is() {
    let (app, seen, name) = (App::new().await, Log::new(), format!("{}:Paid", unique("Shop")));
    app.amqp.declare_exchange(&name, "direct").await;
    let log = seen.clone();
    let subscriber =
        Subscriber::new().envelope(MassTransit).on(&*name, async move |paid: Value, _| {
            log.push(paid);
            Ok(())
        });
    let route = MassTransit::route(&name);
    let subscriber = subscriber.bind(route.clone(), Binding::all()).bind(route, "card");
    subscriber.start(&app.broker).await.unwrap();

    let publisher = Publisher::builder().envelope(MassTransit).start(&app.broker).await.unwrap();
    let publish = |key: &str| publisher.publish(&name, &json!({})).routing_key(key).mandatory();
    publish("card").await.unwrap();
    assert_eq!(publish("cash").await.unwrap_err().kind(), ErrorKind::Unroutable);
    assert_eq!(seen.wait_for(1).await, [json!({})]);
}

#[tokio::test]
async fn a_masstransit_envelope_is_read_in_any_letter_case() {
    let types = ["urn:message:Shop:OrderPlaced", "urn:message:Shop:IEvent"];
    let body = json!({
        "MessageId": GUID,
        "requestId": null,
        "correlationId": null,
        "conversationId": GUID,
        "sourceAddress": "rabbitmq://localhost/orders",
        "MESSAGETYPE": types,
        "Message": {"orderId": "7"},
        "sentTime": "2024-05-01T10:00:00.1234567Z",
        "Headers": {"tenant": "acme"},
        "host": {"machineName": "one", "processId": 1},
    });
    let (data, message) = read(MassTransit, format!("\u{feff}{body}")).await.unwrap();
    assert_eq!(
        (data, message.id(), message.types()),
        (json!({"orderId": "7"}), Some(GUID), &types.map(String::from)[..])
    );
    assert_eq!(message.header("tenant"), Some(&json!("acme")));
    assert_eq!(message.envelope::<Value>().unwrap(), body);

    let ran = Log::new();
    let mut subscriber = Subscriber::new().envelope(MassTransit);
    for name in ["Shop:IEvent", types[0]] {
        let log = ran.clone();
        subscriber = subscriber.on(name, async move |_: Value, _| {
            log.push(name);
            Ok(())
        });
    }
    subscriber.offline().unwrap().deliver_raw(Properties::default(), body.to_string()).await;
    assert_eq!(ran.all(), ["Shop:IEvent"], "one handler runs, though two types match");

    assert!(read(MassTransit, json!({"message": {}})).await.unwrap_err().contains("messageType"));
}

#[tokio::test]
async fn a_cloudevent_has_the_required_attributes_and_json_data() {
    let app = App::new().await;
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    let publisher = Publisher::builder().envelope(CloudEvents).start(&app.broker).await.unwrap();
    publisher.publish("shop.order.placed", &json!({"order": 7})).message_id("7").await.unwrap();

    let sent = app.amqp.next(&queue).await;
    let mut body = sent.json();
    assert!(is_utc_time(&body.as_object_mut().unwrap().remove("time").unwrap()));
    let expected = json!({
        "specversion": "1.0",
        "id": "7",
        "source": format!("/{}/app", app.domain),
        "type": "shop.order.placed",
        "datacontenttype": "application/json",
        "data": {"order": 7},
    });
    assert_eq!((body, &*sent.routing_key), (expected, "shop.order.placed"));
    assert_eq!(sent.properties.content_type().unwrap(), "application/cloudevents+json");
    assert_eq!(publisher.send(&1).await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn each_form_of_a_cloudevents_data_is_read() {
    let event = |more: Value| {
        let mut event = json!({"specversion": "1.0", "id": "7", "source": "/s", "type": "t"});
        event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        event
    };
    for (more, expected) in [
        (json!({"subject": null, "extension": 5, "data": {"a": 1}}), json!({"a": 1})),
        (json!({"data": "{\"stays\": \"text\"}"}), json!("{\"stays\": \"text\"}")),
        (json!({"datacontenttype": "application/xml", "data": "<a/>"}), json!("<a/>")),
        (json!({"data_base64": "AP8Q"}), json!([0, 255, 16])),
        (json!({}), Value::Null),
    ] {
        let (data, message) = read(CloudEvents, event(more)).await.unwrap();
        assert_eq!(
            (data, message.id(), message.message_type()),
            (expected, Some("/s 7"), Some("t"))
        );
    }
    for more in [json!({"specversion": "0.3"}), json!({"id": ""}), json!({"source": null})] {
        assert!(read(CloudEvents, event(more)).await.unwrap_err().contains("not a CloudEvent"));
    }
    assert!(read(CloudEvents, json!(["1.0", "7", "/s", "t", 1, null])).await.is_err());
}

#[tokio::test]
async fn a_commits_events_are_handled_in_order_and_it_is_settled_once() {
    let (app, seen) = (App::new().await, Log::new());
    let log = seen.clone();
    let subscriber = Subscriber::new().on(
        Types::regex("^order"),
        async move |event: Value, message: Message| {
            if event["payload"] == "bad" {
                return Err(Failure::permanent("a bad event"));
            }
            let sequence = message.envelope::<Value>()?["commitSequence"].clone();
            let (id, key) = (message.id(), message.ordering_key());
            log.push(json!([id, key, sequence, message.event_index(), event["payload"]]));
            Ok(())
        },
    );
    let subscription = app.start(subscriber.envelope(Tapeworm)).await;
    let publisher = Publisher::builder().envelope(Tapeworm).start(&app.broker).await.unwrap();
    let event = |name: &str, payload: &str| json!({"type": name, "payload": payload});
    let commits = [
        json!([
            event("order.placed", "a"),
            event("other", "b"),
            event("", ""),
            event("order.paid", "c")
        ]),
        json!([]),
        json!([event(&"t".repeat(300), "d")]),
        json!([event("order.lost", "bad"), event("order.found", "e")]),
    ];
    for (n, events) in commits.iter().enumerate() {
        let commit =
            json!({"id": format!("c{n}"), "streamId": 42, "commitSequence": n, "events": events});
        publisher.send(&commit).await.unwrap();
    }

    let failed = app.next_failed().await;
    assert_eq!((failed.id(), &*reason(&failed)), ("c3", "a bad event"));
    assert_eq!(seen.all(), [json!(["c0", "42", 0, 0, "a"]), json!(["c0", "42", 0, 3, "c"])]);
    assert_eq!(app.left_after(&subscription).await, (0, 0));
    assert!(read(Tapeworm, json!({"order": 7})).await.unwrap_err().contains("not a commit"));
}

#[tokio::test]
async fn a_type_over_255_bytes_in_a_body_ends_in_the_failure_queue() {
    let app = App::new().await;
    let mut subscription = app.start(Log::new().subscriber().envelope(CloudEvents)).await;
    let name = "t".repeat(200_000);
    app.inject(json!({"specversion": "1.0", "id": name, "source": "/s", "type": name}).to_string())
        .await;

    assert!(reason(&app.next_failed().await).starts_with("no handler"));
    assert_eq!(app.left_after(&subscription).await, (0, 0));
    assert!(!subscription.resumed().await, "the connection was lost");
}

#[tokio::test]
async fn a_serializer_decides_the_bytes_and_the_content_types_suffix() {
    struct Backwards;
    impl Serializer for Backwards {
        fn suffix(&self) -> &str {
            "backwards"
        }

        fn serialize(&self, json: String) -> Result<Vec<u8>, BoxError> {
            Ok(json.bytes().rev().collect())
        }

        fn deserialize<'a>(&self, body: &'a [u8]) -> Result<Cow<'a, str>, BoxError> {
            Ok(String::from_utf8(body.iter().rev().copied().collect())?.into())
        }
    }
    let (app, seen) = (App::new().await, Log::new());
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    app.start(seen.subscriber().serializer(Backwards)).await;
    let publisher = Publisher::builder().serializer(Backwards).start(&app.broker).await.unwrap();
    publisher.publish("n", &123).await.unwrap();

    let sent = app.amqp.next(&queue).await;
    assert_eq!(sent.text(), "321");
    assert_eq!(sent.properties.content_type().unwrap(), "application/prs.magicbus+backwards");
    assert_eq!(seen.wait_for(1).await, [123]);
}
