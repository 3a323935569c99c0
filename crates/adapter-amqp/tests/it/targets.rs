//! Finding and declaring where messages go.

use dispatcher_adapter_amqp::{AmqpPublisher, Connector, TargetState};
use dispatcher_core::{FaultClass, Outcome, Publisher, Tag};
use dispatcher_testkit::{Rabbit, unique};

use crate::fixture::*;

#[tokio::test]
async fn an_existing_exchange_of_any_type_is_used_as_it_is() {
    let rabbit = Rabbit::shared().await;
    let client = rabbit.client().await;
    for kind in ["direct", "fanout", "topic", "headers"] {
        let exchange = unique(kind);
        let queue = client.tap(&exchange, kind).await;
        let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;
        assert_eq!(outcome(&mut publisher, &message(kind)).await, Outcome::Confirmed);
        assert_eq!(client.next(&queue).await.id(), kind);
    }
}

#[tokio::test]
async fn a_missing_or_deleted_exchange_is_declared_durable() {
    let rabbit = Rabbit::shared().await;
    let (client, exchange) = (rabbit.client().await, unique("missing"));
    let publisher = publisher(&rabbit.uri(), &exchange);
    assert_eq!(publisher.probe().await.unwrap().target, TargetState::Missing);
    assert!(!client.exchange_exists(&exchange).await, "a probe declares nothing");

    let mut publisher = connected(publisher).await;
    assert_eq!(publisher.probe().await.unwrap().target, TargetState::Exists);
    // The broker would refuse this if the type or the durability differed.
    client.declare_exchange(&exchange, "headers").await;

    client.delete_exchange(&exchange).await;
    publisher.publish(Tag(1), &message(1)).await.unwrap();
    assert_says(&failure(&mut publisher).await, "404");
    let mut publisher = connected(publisher).await;
    assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Unroutable);
}

#[tokio::test]
async fn a_target_that_cannot_be_made_is_fatal() {
    let uri = Rabbit::shared().await.uri();
    let no_queue = AmqpPublisher::to_queue(Connector::from_uri(&uri).unwrap(), unique("missing"));
    for (publisher, words) in [
        (publisher(&uri, &unique("odd")).exchange_type("fanin"), "use direct, fanout"),
        (publisher(&uri, &"x".repeat(256)), "AMQP allows 255"),
        (publisher(&uri, "line\nbreak"), "line break"),
        (publisher(&uri, ""), "empty"),
        (no_queue, "does not exist"),
    ] {
        let fault = refusal(publisher).await;
        assert_eq!(fault.class(), FaultClass::Fatal, "{fault}");
        assert_says(&fault, words);
    }
}

#[tokio::test]
async fn a_queue_can_be_the_target() {
    let rabbit = Rabbit::shared().await;
    let (client, queue) = (rabbit.client().await, unique("rebuild"));
    client.declare_queue(&queue).await;
    let connector = Connector::from_uri(&rabbit.uri()).unwrap();
    let mut publisher = connected(AmqpPublisher::to_queue(connector, &queue)).await;
    let mut message = message(1);
    (message.routing_key, message.exchange) = ("ignored".into(), Some("ignored".into()));
    assert_eq!(outcome(&mut publisher, &message).await, Outcome::Confirmed);
    assert_eq!(client.next(&queue).await.id(), "1");
}

#[tokio::test]
async fn a_messages_own_exchange_is_declared_as_a_fanout() {
    let rabbit = Rabbit::shared().await;
    let (client, fanout) = (rabbit.client().await, unique("Shop:Placed"));
    let mut publisher = connected(publisher(&rabbit.uri(), &unique("unused"))).await;
    let mut message = message(1);
    message.exchange = Some(fanout.clone());
    assert_eq!(outcome(&mut publisher, &message).await, Outcome::Unroutable);
    assert!(client.exchange_exists(&fanout).await);

    let queue = client.tap(&fanout, "fanout").await;
    assert_eq!(outcome(&mut publisher, &message).await, Outcome::Confirmed);
    assert_eq!(client.count(&queue).await, 1);
}

#[tokio::test]
async fn a_user_that_may_only_write_publishes_to_an_existing_exchange() {
    let rabbit = configured().await;
    let uri = format!("amqp://writer:writer@{}", rabbit.address());
    let (exchange, _) = tapped(rabbit).await;
    for declare in [false, true] {
        let mut publisher = connected(publisher(&uri, &exchange).declare(declare)).await;
        assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed);
    }

    let fault = refusal(publisher(&uri, &unique("missing"))).await;
    assert_eq!(fault.class(), FaultClass::Transient);
    assert_says(&fault, "permissions");
}
