//! Shutting down.

use std::time::Duration;

use dispatcher_bus::{ErrorKind, Subscriber};
use dispatcher_testkit::{Rabbit, eventually, in_time};
use futures_util::FutureExt;

use crate::app::{App, Gate, Log};

#[tokio::test]
async fn a_shutdown_lets_handlers_finish_and_publish_and_can_be_repeated() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let (started, gate, replies) = (Log::new(), Gate::default(), app.name("replies"));
    app.amqp.declare_queue(&replies).await;
    app.amqp.bind(&replies, &app.name("publish"), "done").await;
    let (log, held, publisher) = (started.clone(), gate.clone(), app.publisher.clone());
    let subscriber = Subscriber::new().concurrency(3).on("n", async move |n: u32, _| {
        log.push(n);
        held.pass().await;
        Ok(publisher.publish("done", &n).await?)
    });
    let subscription = subscriber.bind(app.route(), "n").start(&app.broker).await.unwrap();
    app.publish(0..10).await;
    started.wait_for(3).await;

    assert!(app.broker.shutdown().now_or_never().is_none());
    gate.open();
    tokio::join!(app.broker.shutdown(), app.broker.shutdown());
    app.broker.shutdown().await;

    assert_eq!((started.all(), app.amqp.count(&replies).await), (vec![0, 1, 2], 3));
    assert_eq!(app.left_after(&subscription).await, (7, 0));
    assert_eq!(app.publisher.publish("n", &1).await.unwrap_err().kind(), ErrorKind::Closed);
    let late = started.subscriber().start(&app.broker).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Closed);
    assert!(!app.broker.is_connected() && !subscription.is_consuming());
    eventually("every connection to close", async || proxy.counts().open == 0).await;
}

#[tokio::test]
async fn a_handler_that_outlasts_the_drain_is_cancelled_and_its_message_returns() {
    let rabbit = Rabbit::shared().await;
    let limit = Duration::from_millis(100);
    let app = App::at(rabbit, &rabbit.uri(), |options| options.drain_timeout(limit)).await;
    let (started, cancelled) = (Log::new(), tokio_util::sync::CancellationToken::new());
    let (log, token) = (started.clone(), cancelled.clone());
    let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
        let _on_drop = token.drop_guard();
        log.push(n);
        std::future::pending().await
    });
    let subscription = app.start(subscriber).await;
    app.publish([1]).await;
    started.wait_for(1).await;

    assert_eq!(app.left_after(&subscription).await, (1, 0));
    in_time("the cancellation", cancelled.cancelled()).await;
}

#[tokio::test]
async fn a_shutdown_in_an_outage_ends_and_fails_the_waiting_publishes() {
    let rabbit = Rabbit::shared().await;
    let (proxy, limit) = (rabbit.proxy(), Duration::from_millis(100));
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |it| it.drain_timeout(limit)).await;
    let subscription = app.start(Log::new().subscriber()).await;
    proxy.refuse();
    proxy.cut();
    eventually("the loss", async || subscription.outage()).await;

    let both =
        async { tokio::join!(biased; app.publisher.publish("n", &1), app.broker.shutdown()) };
    assert_eq!(in_time("the shutdown", both).await.0.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn dropping_every_handle_closes_every_connection() {
    let rabbit = Rabbit::shared().await;
    let (proxy, seen) = (rabbit.proxy(), Log::new());
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    drop(app.start(seen.subscriber()).await);
    app.publish([1]).await;
    assert_eq!(seen.wait_for(1).await, [1]);

    drop(app);
    eventually("every connection to close", async || proxy.counts().open == 0).await;
}
