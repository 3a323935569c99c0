//! What is sent, and what a consumer sees of it.

use dispatcher_adapter_amqp::AmqpPublisher;
use dispatcher_adapter_rabbitmq_stream::Connector;
use dispatcher_core::{CorrelationId, FaultClass, HeaderValue, Message, Publisher, Tag};
use dispatcher_testkit::{Delivery, Rabbit, check_publisher, outcomes_of, unique};
use serde_json::{Value, json};

use crate::fixture::*;

#[tokio::test]
async fn the_publisher_keeps_the_ports_contract() {
    let (rabbit, stream) = (Rabbit::shared().await, unique("contract"));
    let reader = rabbit.read_stream(&stream);
    let bodies = async || reader.received().into_iter().map(|message| message.body).collect();
    check_publisher(publisher(&rabbit.stream_uri(), &stream), bodies).await;
}

#[tokio::test]
async fn a_consumer_over_amqp_sees_the_same_message_as_from_the_amqp_publisher() {
    let (rabbit, stream, exchange) = (Rabbit::shared().await, unique("same"), unique("same"));
    let consumer = rabbit.consume(&rabbit.client().await.tap(&exchange, "fanout").await);
    let mut over_amqp = AmqpPublisher::new(Connector::from_uri(&rabbit.uri()).unwrap(), exchange);
    over_amqp.connect().await.unwrap();
    let mut to_stream = connected(publisher(&rabbit.stream_uri(), &stream)).await;

    let messages = messages_of_every_kind();
    for message in &messages {
        assert_confirmed(&mut over_amqp, message).await;
        assert_confirmed(&mut to_stream, message).await;
    }

    let expected = consumer.wait_for(messages.len()).await;
    let arrived = rabbit.read_stream(&stream).wait_for(messages.len()).await;
    for ((arrived, expected), sent) in arrived.iter().zip(&expected).zip(&messages) {
        assert_eq!(properties(arrived, sent), properties(expected, sent));
        assert!(arrived.body == expected.body, "the body of {}", sent.id);
        assert!(arrived.properties.timestamp().unwrap() > 1_700_000_000);
        assert!(arrived.properties.timestamp().unwrap() < 10_000_000_000, "it is in seconds");
    }
}

fn messages_of_every_kind() -> [Message; 3] {
    let mut full = Message::new("é-1", vec![b'7'; 300_000]);
    full.routing_key = "a.b".into();
    full.message_type = Some("placed".into());
    full.correlation_id = CorrelationId::Text("conversation-ü".into());
    full.headers = vec![
        ("text".into(), HeaderValue::Text("ü".into())),
        ("empty".into(), HeaderValue::Text(String::new())),
        ("long text".into(), HeaderValue::Text("t".repeat(300))),
        ("zero".into(), HeaderValue::Integer(0)),
        ("small".into(), HeaderValue::Integer(-7)),
        ("medium".into(), HeaderValue::Integer(70_000)),
        ("large".into(), HeaderValue::Integer(i64::MIN)),
        ("part".into(), HeaderValue::Float(0.5)),
        ("yes".into(), HeaderValue::Bool(true)),
        ("no".into(), HeaderValue::Bool(false)),
        ("x-own".into(), HeaderValue::Text("a name with the broker's prefix".into())),
    ];
    let mut binary = Message::new("i".repeat(255), vec![0, 0xff, 0x53]);
    binary.content_type = "application/octet-stream".into();
    let mut empty = Message::new("7c9e6679-7425-40de-944b-e07fc1f90ae7", Vec::new());
    empty.correlation_id = CorrelationId::None;
    [full, binary, empty]
}

fn properties(delivery: &Delivery, sent: &Message) -> Value {
    let mut headers = delivery.headers();
    headers.as_object_mut().unwrap().remove("x-stream-offset");
    let correlation_id = delivery.properties.correlation_id();
    json!({
        "id": delivery.id(),
        "type": delivery.properties.message_type(),
        "content type": delivery.properties.content_type(),
        "correlation id": correlation_id.filter(|_| sent.correlation_id != CorrelationId::Automatic),
        "has a correlation id": correlation_id.is_some(),
        "routing key": delivery.routing_key,
        "delivery mode": delivery.properties.delivery_mode(),
        "headers": headers,
    })
}

#[tokio::test]
async fn a_message_may_fill_a_frame_and_one_byte_more_is_poison_that_keeps_the_link() {
    let (rabbit, stream) = (configured().await, unique("large"));
    let mut publisher = connected(publisher(&rabbit.stream_uri(), &stream)).await;
    let mut length = FRAME_MAX;
    let largest = loop {
        let message = Message::new("large", vec![0; length]);
        let Err(fault) = publisher.publish(Tag(0), &message).await else { break message };
        assert_eq!(fault.class(), FaultClass::Poison);
        assert_says(&fault, "frame_max");
        length -= 1;
    };
    assert!((1..500).contains(&(FRAME_MAX - length)), "the largest body has {length} bytes");

    // Together they need several frames.
    for tag in 1..4 {
        publisher.publish(Tag(tag), &largest).await.unwrap();
    }
    assert_eq!(outcomes_of(&mut publisher, 4).await.len(), 4);
    let arrived = rabbit.read_stream(&stream).wait_for(4).await;
    assert!(arrived.iter().all(|message| message.body.len() == length));
}
