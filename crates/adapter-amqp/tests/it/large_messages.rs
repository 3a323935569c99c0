//! The broker's limit on a message's size, and the connection that a large message leaves swollen.

use dispatcher_adapter_amqp::AmqpPublisher;
use dispatcher_amqp_link::{Confirm, Connector, ErrorKind, Publication};
use dispatcher_core::publishing::Resend;
use dispatcher_core::{Message, Outcome, Publisher, Tag};
use dispatcher_testkit::{Proxy, Rabbit, Scratch, eventually, in_time, outcomes_of};

use crate::fixture::*;

/// More than the process keeps in write buffers.
const LARGE: usize = 5 << 20;

async fn reconnecting(uri: &str) -> dispatcher_amqp_link::Publisher {
    let connector = Connector::from_uri(uri).unwrap();
    dispatcher_amqp_link::Publisher::open(&connector, "test", Resend::Always, ()).await.unwrap()
}

fn publication(exchange: &str, id: impl ToString, size: usize) -> Publication {
    Publication {
        exchange: exchange.to_owned(),
        routing_key: String::new(),
        mandatory: true,
        properties: amqprs::BasicProperties::default().with_message_id(&id.to_string()).finish(),
        body: vec![0; size],
    }
}

fn is_replaced(proxy: &Proxy) -> bool {
    let counts = proxy.counts();
    counts.accepted == 2 && counts.open == 1
}

async fn assert_arrived_once_in_order(rabbit: &Rabbit, queue: &str, count: u64) {
    let arrived = rabbit.client().await.drain(queue).await;
    let ids: Vec<u64> = arrived.iter().map(|message| message.id().parse().unwrap()).collect();
    assert_eq!(ids, Vec::from_iter(0..count));
}

#[tokio::test]
async fn a_limit_is_forgotten_when_the_broker_may_have_restarted() {
    let rabbit = configured().await;
    let (proxy, (exchange, _)) = (rabbit.proxy(), tapped(rabbit).await);
    let large = Message::new("large", vec![0; MAX_MESSAGE_SIZE + 1]);
    for misses_an_attempt in [false, true] {
        let mut publisher = connected(publisher(&rabbit.uri_via(&proxy), &exchange)).await;
        publisher.publish(Tag(1), &large).await.unwrap();
        assert_says(&failure(&mut publisher).await, "406");

        proxy.refuse();
        proxy.cut();
        eventually("the connection to end", async || proxy.counts().open == 0).await;
        if misses_an_attempt {
            publisher.connect().await.unwrap_err();
        }
        proxy.heal();

        let mut publisher = connected(publisher).await;
        assert_eq!(publisher.max_message_size(), None);
        publisher.publish(Tag(2), &large).await.unwrap();
        assert_says(&failure(&mut publisher).await, "406");
    }
}

#[tokio::test]
async fn the_reconnecting_publisher_asks_the_broker_again_after_an_outage() {
    let rabbit = configured().await;
    let (proxy, (exchange, _)) = (rabbit.proxy(), tapped(rabbit).await);
    let publisher = reconnecting(&rabbit.uri_via(&proxy)).await;
    proxy.refuse();
    let answer = publisher.publish(publication(&exchange, 0, MAX_MESSAGE_SIZE + 1));
    eventually("a failed attempt to connect", async || proxy.counts().refused > 0).await;
    let before = proxy.counts().forwarded;

    proxy.heal();

    let error = in_time("the refusal", answer).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unpublishable);
    assert!(proxy.counts().forwarded - before > MAX_MESSAGE_SIZE as u64, "it was not sent again");
}

#[tokio::test]
async fn a_busy_link_is_replaced_after_a_large_message_with_no_loss_repeat_or_reordering() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, queue)) = (rabbit.proxy(), tapped(rabbit).await);
    let mut publisher = connected(publisher(&rabbit.uri_via(&proxy), &exchange)).await;
    publisher.publish(Tag(0), &Message::new("0", vec![0; LARGE])).await.unwrap();

    // Outcomes are collected only at the end, so it is `publish` that replaces the connection.
    let mut sent = 1;
    eventually("a new connection", async || {
        for _ in 0..5 {
            publisher.publish(Tag(sent), &message(sent)).await.unwrap();
            sent += 1;
        }
        is_replaced(&proxy)
    })
    .await;

    let expected: Vec<_> = (0..sent).map(|n| (Tag(n), Outcome::Confirmed)).collect();
    assert_eq!(outcomes_of(&mut publisher, expected.len()).await, expected);
    assert_arrived_once_in_order(rabbit, &queue, sent).await;
}

#[tokio::test]
async fn an_idle_link_is_replaced_and_goes_on_while_no_other_can_be_opened() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, queue)) = (rabbit.proxy(), tapped(rabbit).await);
    let publisher = reconnecting(&rabbit.uri_via(&proxy)).await;
    let publish = async |n: u64, size| {
        let answer = in_time("a confirm", publisher.publish(publication(&exchange, n, size))).await;
        assert_eq!(answer, Ok(Confirm::Taken));
    };
    proxy.refuse();
    publish(0, LARGE).await;
    eventually("a failed attempt to connect", async || proxy.counts().refused > 0).await;
    publish(1, 2).await;

    proxy.heal();

    eventually("a new connection", async || is_replaced(&proxy)).await;
    publish(2, 2).await;
    assert_arrived_once_in_order(rabbit, &queue, 3).await;
}

/// A feed checks its lease before each `publish`, so a message that waited could go out too late.
#[tokio::test]
async fn the_pause_for_a_replacement_holds_no_message_back() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, queue)) = (rabbit.proxy(), tapped(rabbit).await);
    let mut publisher = connected(publisher(&rabbit.uri_via(&proxy), &exchange)).await;
    proxy.swallow_replies();
    publisher.publish(Tag(0), &message(0)).await.unwrap();
    eventually("a lost confirm", async || proxy.counts().swallowed > 0).await;
    proxy.heal();
    publisher.publish(Tag(1), &Message::new("1", vec![0; LARGE])).await.unwrap();

    let mut sent = 2;
    eventually("a pause", async || {
        let (tag, message) = (Tag(sent), message(sent));
        sent += 1;
        tokio::select! {
            biased;
            result = publisher.publish(tag, &message) => result.map(|()| false).unwrap(),
            () = std::future::ready(()) => true,
        }
    })
    .await;

    let amqp = rabbit.client().await;
    eventually("every message", async || u64::from(amqp.count(&queue).await) == sent).await;
    assert_eq!(proxy.counts().accepted, 2);
    assert_arrived_once_in_order(rabbit, &queue, sent).await;
}

/// What was declared, verified and learnt on connecting may not hold for another broker or vhost.
#[tokio::test]
async fn a_replacement_that_reaches_another_uri_makes_the_owner_connect_anew() {
    let rabbit = Rabbit::shared().await;
    let (old, new, (exchange, queue)) = (rabbit.proxy(), rabbit.proxy(), tapped(rabbit).await);
    let folder = Scratch::new("uri");
    let connector = Connector::from_uri_file(folder.write("uri", rabbit.uri_via(&old))).unwrap();
    let mut publisher = connected(AmqpPublisher::new(connector, &exchange)).await;
    folder.write("uri", rabbit.uri_via(&new));

    let large = Message::new("0", vec![0; LARGE]);
    assert_eq!(outcome(&mut publisher, &large).await, Outcome::Confirmed);

    assert_says(&failure(&mut publisher).await, &new.address());
    assert_eq!(outcome(&mut connected(publisher).await, &message(1)).await, Outcome::Confirmed);
    assert_arrived_once_in_order(rabbit, &queue, 2).await;
}
