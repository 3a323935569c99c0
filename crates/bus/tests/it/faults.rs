//! Restarts, cut links, deleted topology and alarms.

use std::{collections::HashSet, time::Duration};

use dispatcher_bus::{Broker, Connector, ErrorKind, Failure, ListenerPattern, Message, Subscriber};
use dispatcher_testkit::{Rabbit, RabbitOptions, eventually, in_time};
use futures_util::{StreamExt, future::join_all, stream};

use crate::app::{App, Gate, Log, reason};

/// Publishes without pause from before `fault` until after it, and then checks that every publish
/// was confirmed and handled.
async fn under_load(app: &App, seen: &Log<u32>, first: u32, fault: impl Future<Output = ()>) {
    let (confirmed, over) = (Log::new(), Gate::default());
    let numbers = stream::iter(first..first + 1_000_000).take_until(over.pass());
    let load = numbers.for_each_concurrent(20, async |n| {
        app.publisher.publish("n", &n).await.unwrap();
        confirmed.push(n);
        tokio::time::sleep(Duration::from_millis(10)).await;
    });
    tokio::join!(load, async {
        confirmed.wait_for(100).await;
        fault.await;
        confirmed.wait_for(confirmed.all().len() + 100).await;
        over.open();
    });
    let confirmed = HashSet::<u32>::from_iter(confirmed.all());
    seen.wait_until(|all| HashSet::from_iter(all.iter().copied()).is_superset(&confirmed)).await;
}

#[tokio::test]
async fn no_confirmed_publish_is_lost_to_a_cut_link_or_one_that_swallows_bytes() {
    let rabbit = Rabbit::shared().await;
    let (proxy, seen) = (rabbit.proxy(), Log::new());
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let mut subscription = app.start(seen.subscriber()).await;

    under_load(&app, &seen, 0, async {
        proxy.cut();
        assert!(subscription.resumed().await);
        eventually("the publisher", async || app.publisher.publish("n", &0).await).await;
        proxy.swallow();
        eventually("lost bytes", async || proxy.counts().swallowed > 100).await;
        proxy.heal();
        proxy.cut();
        assert!(subscription.resumed().await);
    })
    .await;
    assert!(proxy.counts().cut >= 4);
    assert_eq!(app.amqp.count(&app.failed).await, 0);
}

#[tokio::test]
async fn a_stale_tag_is_never_acked_on_the_new_connection() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |it| it.drain_timeout(Duration::ZERO)).await;
    let (steps, full) = (Log::new(), app.name("full"));
    let log = steps.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, message: Message| {
        log.push(n);
        match n {
            // It has tag 1 on both connections, and only the first run has an outcome to settle.
            1 if message.is_redelivered() => std::future::pending().await,
            1 => Err(Failure::permanent("once")),
            _ => Ok(()),
        }
    });
    let subscription = app.start(subscriber.prefetch(2)).await;
    // While a full queue has its copy nacked, the first run's ack is still to come.
    let arguments = serde_json::json!({"x-max-length": 0, "x-overflow": "reject-publish"});
    app.amqp.declare_queue_with(&full, arguments).await;
    app.amqp.bind(&full, &app.failed, "").await;
    app.publish([1]).await;
    eventually("a copy", async || app.amqp.count(&app.failed).await > 0).await;
    proxy.cut();
    steps.wait_for(2).await;

    app.amqp.delete_queue(&full).await;
    app.publish([2, 3]).await;
    steps.wait_until(|all| all.contains(&3)).await;
    subscription.stop().await;
    assert_eq!(app.amqp.next(&app.queue).await.id(), "1");
}

#[tokio::test]
async fn a_deleted_queue_or_exchange_comes_back_with_its_bindings() {
    let (app, seen) = (App::new().await, Log::new());
    let mut subscription =
        seen.subscriber().bind(app.route(), "n").start(&app.broker).await.unwrap();
    let (binder, route) = (app.broker.binder(), subscription.route().clone());
    for key in ["kept", "dropped"] {
        binder.bind(&app.route(), &route, key).await.unwrap();
    }
    binder.unbind(&app.route(), &route, "dropped").await.unwrap();
    let check = async |n: u32| {
        let send = |key: &str| app.publisher.publish("n", &n).routing_key(key).mandatory();
        send("n").await.unwrap();
        send("kept").await.unwrap();
        assert_eq!(send("dropped").await.unwrap_err().kind(), ErrorKind::Unroutable);
        seen.wait_until(|all| all.ends_with(&[n, n])).await;
    };
    check(0).await;

    app.amqp.delete_queue(&app.queue).await;
    assert!(in_time("the consumer", subscription.resumed()).await);
    check(1).await;

    app.amqp.delete_exchange(&app.name("publish")).await;
    check(2).await;
}

#[tokio::test]
async fn a_consumer_of_an_existing_queue_waits_until_it_is_created_again() {
    let (app, seen) = (App::new().await, Log::new());
    app.amqp.declare_queue(&app.queue).await;
    let existing = dispatcher_bus::ExistingPattern::queue(&app.queue);
    let mut subscription = app.start(seen.subscriber().pattern(existing)).await;

    app.amqp.delete_queue(&app.queue).await;
    eventually("the reason", async || {
        subscription.outage().filter(|it| it.to_string().contains("404"))
    })
    .await;
    app.amqp.declare_queue(&app.queue).await;
    assert!(subscription.resumed().await);
    app.publish([1]).await;
    assert_eq!(seen.wait_for(1).await, [1]);
}

#[tokio::test]
async fn publishers_and_consumers_go_on_after_a_restart_and_a_kill() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (app, seen, heard) =
        (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new(), Log::new());
    let mut subscription = app.start(seen.subscriber()).await;
    let mut listener =
        app.start(heard.subscriber().route("news").pattern(ListenerPattern::new())).await;

    under_load(&app, &seen, 0, rabbit.restart()).await;
    assert!(subscription.resumed().await && listener.resumed().await);

    // A killed classic queue can forget what it has confirmed, so this is a quorum route.
    subscription.stop().await;
    let quorum = dispatcher_bus::WorkerPattern::new().quorum();
    let mut subscription = app.start(seen.subscriber().route("safe").pattern(quorum)).await;
    under_load(&app, &seen, 1_000_000, async {
        rabbit.kill().await;
        rabbit.restart().await;
    })
    .await;
    assert!(subscription.resumed().await && listener.resumed().await);
    eventually("the listener", async || {
        app.publish([7_000_000]).await;
        heard.all().contains(&7_000_000)
    })
    .await;
}

#[tokio::test]
async fn an_unconfirmed_publish_and_a_nack_stop_no_other_publish() {
    let rabbit = &Rabbit::start(RabbitOptions::new()).await;
    let proxy = rabbit.proxy();
    let limit = Duration::from_secs(5);
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |it| it.publish_timeout(limit)).await;
    let full = serde_json::json!({"x-max-length": 0, "x-overflow": "reject-publish"});
    for (key, arguments) in [("stuck", serde_json::json!({})), ("full", full)] {
        app.amqp.declare_queue_with(&app.name(key), arguments).await;
        app.amqp.bind(&app.name(key), &app.name("publish"), key).await;
    }
    let send = async |key: &str| app.publisher.publish(key, &1).await.map_err(|it| it.kind());
    rabbit.suspend_queue(&app.name("stuck"), true).await;
    assert_eq!(send("stuck").await, Err(ErrorKind::Timeout));
    assert_eq!(send("full").await, Err(ErrorKind::Nacked));

    let connections = proxy.counts().accepted;
    eventually("the connection to be replaced", async || {
        assert_eq!(send("good").await, Ok(()));
        proxy.counts().accepted > connections
    })
    .await;
    assert_eq!(send("good").await, Ok(()));
    assert!(app.broker.is_connected());
    eventually("the old connection to close", async || proxy.counts().open == 1).await;
}

#[tokio::test]
async fn an_alarm_holds_up_publishes_and_copies_and_no_ack() {
    let rabbit = Rabbit::start(RabbitOptions::new().config("max_message_size = 65536")).await;
    let proxy = rabbit.proxy();
    let app = App::at(&rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let (seen, gate) = (Log::new(), Gate::default());
    let (log, held) = (seen.clone(), gate.clone());
    let subscriber = Subscriber::new().prefetch(2).on("n", async move |n: u32, _| {
        held.pass().await;
        log.push(n);
        if n == 0 { Err(Failure::permanent("never")) } else { Ok(()) }
    });
    let subscription = app.start(subscriber).await;
    app.publish(0..20).await;
    let hasty = Broker::builder(Connector::from_uri(&rabbit.uri()).unwrap(), &app.domain, "hasty");
    let hasty = hasty.publish_timeout(Duration::from_millis(500)).connect().await.unwrap();

    rabbit.alarm(true).await;
    let late = hasty.publisher().await.unwrap().publish("n", &0).await.unwrap_err();
    assert_eq!(late.fix(), Some("check the broker for a memory or disk alarm"));
    gate.open();
    // More than the window holds.
    tokio::join!(app.publish(20..3000), async {
        assert_eq!(seen.wait_for(20).await.len(), 20, "acks went on");
        assert_eq!(app.amqp.count(&app.failed).await, 0);
        assert!(app.broker.is_connected());
        rabbit.alarm(false).await;
    });
    assert_eq!(seen.wait_for(3000).await.len(), 3000);
    assert_eq!(reason(&app.next_failed().await), "never");
    assert_eq!(app.left_after(&subscription).await, (0, 0));

    // This broker is at hand, and its size limit is small.
    let sized = |bytes: usize| app.publisher.publish("other", &"x".repeat(bytes));
    let results = join_all([sized(1), sized(70_000), sized(1), sized(80_000), sized(1)]).await;
    let kinds: Vec<_> = results.iter().map(|it| it.as_ref().err().map(|it| it.kind())).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::Invalid), None, Some(ErrorKind::Invalid), None]);
}
