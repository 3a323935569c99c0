//! Links that end, fall silent or stall.

use std::time::Duration;

use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
use dispatcher_core::{FaultClass, Message, Outcome, Publisher, Tag};
use dispatcher_testkit::{Rabbit, RabbitOptions, eventually};

use crate::fixture::*;

#[tokio::test]
async fn a_cut_link_is_noticed_with_nothing_in_flight() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, _)) = (rabbit.proxy(), tapped(rabbit).await);
    let mut publisher = connected(publisher(&rabbit.uri_via(&proxy), &exchange)).await;
    proxy.cut();
    assert_eq!(failure(&mut publisher).await.class(), FaultClass::Transient);
    let late = publisher.publish(Tag(1), &message(1)).await;
    assert_eq!(late.unwrap_err().class(), FaultClass::Transient);
}

#[tokio::test]
async fn a_silent_link_ends_by_heartbeat_and_its_messages_get_no_outcome() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, queue)) = (rabbit.proxy(), tapped(rabbit).await);
    let connector = Connector::from_uri(&rabbit.uri_via(&proxy)).unwrap();
    let connector = connector.heartbeat(Duration::from_secs(3));
    let mut publisher = connected(AmqpPublisher::new(connector, exchange)).await;

    proxy.swallow();
    publisher.publish(Tag(1), &message("swallowed")).await.unwrap();
    assert_says(&publisher.outcomes().await.unwrap_err(), "lost");
    assert!(proxy.counts().swallowed > 0);

    proxy.heal();
    let mut publisher = connected(publisher).await;
    assert_eq!(outcome(&mut publisher, &message("next")).await, Outcome::Confirmed);
    assert_eq!(rabbit.client().await.next(&queue).await.id(), "next");
}

#[tokio::test]
async fn a_broker_that_never_greets_times_out() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    proxy.hold();
    let connector = Connector::from_uri(&rabbit.uri_via(&proxy)).unwrap();
    let publisher = AmqpPublisher::new(connector.timeout(Duration::from_millis(300)), "any");
    assert_says(&refusal(publisher).await, "no answer in 300ms");
}

#[tokio::test]
async fn closing_dropping_and_reconnecting_leave_no_connection_behind() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, _)) = (rabbit.proxy(), tapped(rabbit).await);
    let start = || connected(publisher(&rabbit.uri_via(&proxy), &exchange));
    connected(start().await).await.close().await;
    drop(start().await);
    // Being told "not found" ends a channel and leaves its connection.
    let missing = format!("{exchange}.missing");
    connected(publisher(&rabbit.uri_via(&proxy), &missing)).await.close().await;

    assert_eq!(proxy.counts().accepted, 5);
    eventually("every connection to end", async || proxy.counts().open == 0).await;
}

#[tokio::test]
async fn links_that_the_broker_reads_but_never_confirms_are_no_bar_to_another() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (exchange, queue) = tapped(&rabbit).await;
    let mut publisher = connected(publisher(&rabbit.uri(), &exchange)).await;
    rabbit.suspend_queue(&queue, true).await;

    for n in 0..4 {
        publisher.publish(Tag(n), &message(n)).await.unwrap();
        let confirm = tokio::time::timeout(Duration::from_millis(200), publisher.outcomes()).await;
        assert!(confirm.is_err(), "the queue is not suspended: {confirm:?}");
        eventually("a connection", async || publisher.connect().await).await;
    }

    rabbit.suspend_queue(&queue, false).await;
    assert_eq!(outcome(&mut publisher, &message(4)).await, Outcome::Confirmed);
}

#[tokio::test]
async fn an_alarm_piles_up_no_connections_and_a_shutdown_is_named() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (proxy, (exchange, _)) = (rabbit.proxy(), tapped(&rabbit).await);
    let connector = Connector::from_uri(&rabbit.uri_via(&proxy)).unwrap();
    let mut publisher = AmqpPublisher::new(connector.timeout(Duration::from_secs(4)), exchange);
    rabbit.alarm(true).await;

    // The caller gives up on one link, and on the other a publish times out behind a full queue.
    publisher.connect().await.unwrap();
    publisher.publish(Tag(0), &message(0)).await.unwrap();
    publisher.connect().await.unwrap();
    let mut numbers = 1..100_000;
    let fault = loop {
        let n = numbers.next().expect("a publish that times out");
        let message = Message::new(n.to_string(), vec![0; 2048]);
        if let Err(fault) = publisher.publish(Tag(n), &message).await {
            break fault;
        }
    };
    assert_says(&fault, "did not answer");
    for _ in 0..5 {
        assert_says(&publisher.connect().await.unwrap_err(), "memory or disk alarm");
    }
    assert_eq!(proxy.counts().accepted, 2);

    rabbit.alarm(false).await;
    eventually("a connection", async || publisher.connect().await).await;
    assert_eq!(outcome(&mut publisher, &message(3)).await, Outcome::Confirmed);

    rabbit.stop().await;
    assert_says(&failure(&mut publisher).await, "the broker closed the connection");
}
