//! What is sent, and what becomes of it.

use dispatcher_core::{FaultClass, HeaderValue, Message, Outcome, Publisher, Tag};
use dispatcher_testkit::{Rabbit, check_publisher, outcomes_of, unique};
use serde_json::json;

use crate::fixture::*;

#[tokio::test]
async fn the_publisher_keeps_the_ports_contract() {
    let rabbit = Rabbit::shared().await;
    let (exchange, queue) = tapped(rabbit).await;
    let consumer = rabbit.consume(&queue);
    let bodies = async || consumer.received().into_iter().map(|message| message.body).collect();
    check_publisher(publisher(&rabbit.uri(), &exchange), bodies).await;
}

#[tokio::test]
async fn a_message_arrives_persistent_with_its_properties_and_headers() {
    let rabbit = Rabbit::shared().await;
    let (exchange, queue) = tapped(rabbit).await;
    let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;
    let mut sent = Message::new("é-1", vec![b'7'; 300_000]);
    sent.routing_key = "a.b".into();
    sent.message_type = Some("placed".into());
    sent.headers = vec![
        ("text".into(), HeaderValue::Text("replaced".into())),
        ("text".into(), HeaderValue::Text("ü".into())),
        ("whole".into(), HeaderValue::Integer(i64::MIN)),
        ("part".into(), HeaderValue::Float(0.5)),
        ("nan".into(), HeaderValue::Float(f64::NAN)),
        ("flag".into(), HeaderValue::Bool(true)),
    ];
    assert_eq!(outcome(&mut publisher, &sent).await, Outcome::Confirmed);

    let got = rabbit.client().await.next(&queue).await;
    assert_eq!((got.id(), &*got.routing_key, &*got.body), ("é-1", "a.b", &*sent.body));
    assert_eq!(
        got.headers(),
        json!({"text": "ü", "whole": i64::MIN, "part": 0.5, "nan": null, "flag": true})
    );
    assert_eq!(got.properties.delivery_mode(), Some(2));
    assert_eq!(got.properties.content_type().unwrap(), "application/json");
    assert_eq!(got.properties.message_type().unwrap(), "placed");
    assert!(got.properties.timestamp().unwrap() > 1_700_000_000);
}

#[tokio::test]
async fn a_return_is_matched_to_its_message_among_many_in_flight() {
    let rabbit = Rabbit::shared().await;
    let exchange = unique("direct");
    let queue = rabbit.client().await.tap(&exchange, "direct").await;
    let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;
    let mut expected = Vec::new();
    for n in 0..300 {
        let (mut message, lost) = (message(n), n % 3 == 1);
        message.routing_key = if lost { "nowhere" } else { "" }.into();
        publisher.publish(Tag(n), &message).await.unwrap();
        expected.push((Tag(n), if lost { Outcome::Unroutable } else { Outcome::Confirmed }));
    }
    assert_eq!(outcomes_of(&mut publisher, 300).await, expected);
    assert_eq!(rabbit.client().await.count(&queue).await, 200);
}

#[tokio::test]
async fn a_full_queue_refuses_while_another_keeps_its_copy() {
    let rabbit = Rabbit::shared().await;
    let (client, (exchange, roomy), full) =
        (rabbit.client().await, tapped(rabbit).await, unique("full"));
    client
        .declare_queue_with(&full, json!({"x-max-length": 1, "x-overflow": "reject-publish"}))
        .await;
    client.bind(&full, &exchange, "").await;
    let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;

    assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed);
    assert_eq!(outcome(&mut publisher, &message(2)).await, Outcome::Refused);
    assert_eq!(client.next(&full).await.id(), "1");
    assert_eq!(outcome(&mut publisher, &message(3)).await, Outcome::Confirmed);
    assert_eq!(client.count(&roomy).await, 3);
}

#[tokio::test]
async fn the_size_limit_is_learnt_from_the_refusal_and_is_exact() {
    let rabbit = configured().await;
    let (exchange, _) = tapped(rabbit).await;
    let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;
    let large = Message::new("large", vec![0; MAX_MESSAGE_SIZE + 1]);
    assert_eq!(publisher.max_message_size(), None);

    publisher.publish(Tag(1), &large).await.unwrap();
    let fault = failure(&mut publisher).await;
    assert_eq!(fault.class(), FaultClass::Transient, "the link's end blames no message");
    assert_says(&fault, "406");

    let mut publisher = connected(publisher).await;
    assert_eq!(publisher.max_message_size(), Some(MAX_MESSAGE_SIZE));
    let fault = publisher.publish(Tag(2), &large).await.unwrap_err();
    assert_eq!(fault.class(), FaultClass::Poison);
    assert_says(&fault, "max_message_size");
    let largest = Message::new("largest", vec![0; MAX_MESSAGE_SIZE]);
    assert_eq!(outcome(&mut publisher, &largest).await, Outcome::Confirmed);
}

#[tokio::test]
async fn a_name_over_255_bytes_is_poison_and_keeps_the_link() {
    let rabbit = Rabbit::shared().await;
    let (exchange, _) = tapped(rabbit).await;
    let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;
    type Change = fn(&mut Message, String);
    let changes: [(&str, Change); 4] = [
        ("message id", |message, name| message.id = name),
        ("routing key", |message, name| message.routing_key = name),
        ("message type", |message, name| message.message_type = Some(name)),
        ("header name", |message, name| {
            message.headers = vec![(name.into(), HeaderValue::Bool(true))]
        }),
    ];
    for (what, change) in changes {
        let mut message = message(what);
        change(&mut message, "é".repeat(128));
        let fault = publisher.publish(Tag(1), &message).await.unwrap_err();
        assert_eq!(fault.class(), FaultClass::Poison);
        assert_says(&fault, what);

        change(&mut message, "e".repeat(255));
        assert_eq!(outcome(&mut publisher, &message).await, Outcome::Confirmed, "{what}");
    }
}

#[tokio::test]
async fn headers_may_fill_a_frame_and_one_byte_more_is_poison() {
    let rabbit = Rabbit::shared().await;
    let (exchange, _) = tapped(rabbit).await;
    let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;
    let mut message = message("wide");
    let mut length = 128 * 1024;
    let mut refused = 0;
    loop {
        message.headers = vec![("streamId".into(), HeaderValue::Text("s".repeat(length)))];
        let Err(fault) = publisher.publish(Tag(1), &message).await else { break };
        assert_eq!(fault.class(), FaultClass::Poison);
        assert_says(&fault, "frame_max");
        (length, refused) = (length - 1, refused + 1);
    }
    assert!((1..140).contains(&refused), "{refused} sizes were refused");
    assert_eq!(outcomes_of(&mut publisher, 1).await, [(Tag(1), Outcome::Confirmed)]);
}
