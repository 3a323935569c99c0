//! Order holds across copies of a service, and across a message that fails for good.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use dispatcher_bus::{
    Broker, ExistingPattern, Failure, Message, Retry, Subscriber, Subscription, WorkerPattern,
};
use dispatcher_testkit::{Amqp, Consumer, Rabbit, RabbitOptions, eventually, in_time};
use tokio::time::sleep;

use crate::{
    app::{App, Log, quickly},
    ordering::{assert_in_order, key},
};

/// An ordered subscriber that fails the numbers in `broken`, and logs the others.
#[derive(Clone)]
struct Service {
    handled: Log<u32>,
    broken: Arc<Mutex<HashSet<u32>>>,
}

impl Service {
    fn failing(broken: impl IntoIterator<Item = u32>) -> Self {
        Self { handled: Log::new(), broken: Arc::new(Mutex::new(broken.into_iter().collect())) }
    }

    fn subscriber(&self) -> Subscriber {
        let this = self.clone();
        let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
            if this.broken.lock().unwrap().contains(&n) {
                return Err("down".into());
            }
            this.handled.push(n);
            Ok(())
        });
        subscriber.order_by(key).retry(quickly(2))
    }

    fn fix(&self, n: u32) {
        self.broken.lock().unwrap().remove(&n);
    }

    fn of_key(&self, key: u32) -> Vec<u32> {
        self.handled.all().into_iter().filter(|n| n % 10 == key).collect()
    }

    async fn wait_for(&self, n: u32) {
        self.handled.wait_until(|all| all.contains(&n)).await;
    }
}

async fn redrive(subscription: &Subscription) {
    eventually("a redrive", async || subscription.failed().redrive().await.unwrap() > 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn of_two_copies_one_consumes_and_the_other_takes_over() {
    for pattern in [WorkerPattern::new(), WorkerPattern::new().quorum()] {
        let (app, handled) = (App::new().await, Log::new());
        let copy = async |name: &'static str| {
            let (log, uri) = (handled.clone(), Rabbit::shared().await.uri());
            let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
                sleep(Duration::from_millis(u64::from(5 + n * 7 % 30))).await;
                log.push((n, name));
                Ok(())
            });
            let subscriber = subscriber.order_by(|_| Some("one".into())).pattern(pattern.clone());
            let broker = Broker::connect(&uri, &app.domain, "app").await.unwrap();
            subscriber.bind(app.route(), "#").start(&broker).await.unwrap()
        };
        let (a, b) = tokio::join!(copy("a"), copy("b"));
        app.publish(0..20).await;
        let first = handled.wait_for(20).await[0].1;
        assert_eq!(handled.all(), Vec::from_iter((0..20).map(|n| (n, first))));
        let (active, standby) = if first == "a" { (a, b) } else { (b, a) };
        assert!(standby.is_standby() && standby.outage().is_none() && !active.is_standby());

        app.publish(20..40).await;
        active.stop().await;
        let all = handled.wait_for(40).await;
        assert_eq!(Vec::from_iter(all.iter().map(|(n, _)| *n)), Vec::from_iter(0..40));
        assert!(all[39].1 != first && !standby.is_standby());
    }
}

#[tokio::test]
async fn an_ordered_subscriber_makes_way_for_a_consumer_that_does_not_stand_by() {
    let (rabbit, app, service) = (Rabbit::shared().await, App::new().await, Service::failing([]));
    let mut subscription = app.start(service.subscriber()).await;
    let other = Consumer::start(vec![rabbit.uri()], &app.queue);
    let outage = eventually("the outage", async || subscription.outage()).await;
    assert!(outage.to_string().contains("has joined"), "{outage}");

    drop(other);
    assert!(in_time("the return", subscription.resumed()).await);
    app.publish([1]).await;
    service.wait_for(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn later_messages_wait_for_a_failed_one_and_follow_its_redrive() {
    type Variant = fn(Subscriber, &App) -> Subscriber;
    let variants: [Variant; 3] = [
        |it, _| it,
        |it, _| it.pattern(WorkerPattern::new().quorum()),
        |it, app| it.pattern(ExistingPattern::queue(&app.queue)),
    ];
    for (index, variant) in variants.into_iter().enumerate() {
        let (app, service) = (App::new().await, Service::failing([10, 11, 50]));
        if index == 2 {
            app.amqp.declare_queue(&app.queue).await;
        }
        // Far more wait than the prefetch has room for.
        let subscription = app.start(variant(service.subscriber(), &app).prefetch(5)).await;
        app.publish(0..300).await;
        service.handled.wait_for(242).await;
        assert_eq!((service.of_key(0), service.of_key(1)), (vec![0], vec![1]));
        assert_eq!(subscription.failed().list(10).await.unwrap().len(), 2);

        // 11 fails again, and so does 50 when its turn comes.
        service.fix(10);
        redrive(&subscription).await;
        service.wait_for(40).await;
        eventually("both", async || subscription.failed().count().await.unwrap() == 2).await;
        assert_eq!((service.of_key(0), service.of_key(1)), (vec![0, 10, 20, 30, 40], vec![1]));

        service.fix(11);
        service.fix(50);
        tokio::join!(redrive(&subscription), app.publish(300..400));
        assert_in_order(&service.handled.wait_for(400).await, 400);
        subscription.stop().await;
        assert_eq!(app.amqp.count(&app.name("subscribe.held")).await, 0);
    }
}

#[tokio::test]
async fn a_key_stays_held_through_a_restart_and_a_redrive_behind_a_backlog() {
    let (app, service) = (App::new().await, Service::failing([0]));
    let subscription = app.start(service.subscriber().prefetch(1)).await;
    app.publish([0, 10, 1]).await;
    service.wait_for(1).await;
    subscription.stop().await;

    service.fix(0);
    let subscription = app.start(service.subscriber().prefetch(1)).await;
    app.publish([20, 11]).await;
    service.wait_for(11).await;
    assert_eq!(service.of_key(0), [0; 0]);
    subscription.stop().await;

    app.publish([30]).await;
    redrive(&subscription).await;
    app.start(service.subscriber()).await;
    service.wait_for(30).await;
    assert_eq!(service.of_key(0), [0, 10, 20, 30]);
}

#[tokio::test]
async fn a_purge_lets_a_key_go_on_without_its_failed_message() {
    let (app, service) = (App::new().await, Service::failing([0, 2]));
    let subscription = app.start(service.subscriber().prefetch(1)).await;
    app.publish([0, 10, 2, 12, 1]).await;
    service.wait_for(1).await;

    // Another tool takes the first.
    assert_eq!(app.next_failed().await.text(), "0");
    assert_eq!(subscription.failed().purge().await.unwrap(), 1);
    service.handled.wait_for(3).await;
    assert_eq!((service.of_key(0), service.of_key(2)), (vec![10], vec![12]));
}

#[tokio::test(flavor = "multi_thread")]
async fn order_holds_when_connections_are_cut_among_failures_and_redrives() {
    const COUNT: u32 = 400;
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let (app, handled) = (App::new().await, Log::new());
    let broker = Broker::connect(&rabbit.uri_via(&proxy), &app.domain, "app").await.unwrap();
    let (log, failures) = (handled.clone(), Log::new());
    let failed = failures.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, _: Message| {
        if n % 37 == 5 && !failed.all().contains(&n) {
            failed.push(n);
            return Err(Failure::permanent("once"));
        }
        log.push(n);
        Ok(())
    });
    let subscriber = subscriber.order_by(key).prefetch(20).bind(app.route(), "#");
    let mut subscription = subscriber.start(&broker).await.unwrap();
    let failure_queue = app.broker.failed(subscription.route());
    app.publish(0..COUNT).await;

    let done = || HashSet::<u32>::from_iter(handled.all()).len();
    for goal in [50, 150, 250, 350, COUNT as usize] {
        eventually("progress", async || {
            failure_queue.redrive().await.unwrap();
            if done() >= goal { Ok(()) } else { Err(done()) }
        })
        .await;
        proxy.cut();
        assert!(subscription.resumed().await);
    }
    assert_eq!(failures.all().len(), 11);
    // A cut can leave a copy in the failure queue of a message that is then handled after all.
    let without_their_repeats = || {
        let (mut all, mut seen) = (handled.all(), HashSet::new());
        all.retain(|n| seen.insert(*n) || n % 37 != 5);
        all
    };
    let all = eventually("the repeats to end on each key's newest", async || {
        let all = without_their_repeats();
        (390..COUNT).all(|n| all.iter().rfind(|it| *it % 10 == n % 10) == Some(&n)).then_some(all)
    })
    .await;
    assert_in_order(&all, COUNT);
}

#[tokio::test]
async fn a_key_that_is_retried_for_ever_does_not_fill_the_prefetch() {
    let (app, service) = (App::new().await, Service::failing([0]));
    let pause = Duration::from_millis(20);
    app.start(service.subscriber().prefetch(8).retry(Retry::forever().backoff(pause, pause))).await;
    app.publish((0..300).step_by(10).chain([1])).await;
    service.wait_for(1).await;

    service.fix(0);
    service.wait_for(290).await;
    assert_eq!(service.of_key(0), Vec::from_iter((0..300).step_by(10)));
}

#[tokio::test]
async fn a_start_that_an_alarm_holds_up_shows_an_outage() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (app, service) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Service::failing([0]));
    let subscription = app.start(service.subscriber().prefetch(1)).await;
    app.publish([0, 10, 1]).await;
    service.wait_for(1).await;
    subscription.stop().await;
    app.publish([2]).await;

    rabbit.alarm(true).await;
    let mut subscription = app.start(service.subscriber()).await;
    let outage = eventually("the outage", async || subscription.outage()).await;
    assert!(outage.fix().unwrap().contains("alarm"), "{outage:?}");
    rabbit.alarm(false).await;
    assert!(in_time("the recovery", subscription.resumed()).await);
    assert_eq!(service.handled.wait_for(2).await, [1, 2]);
}

#[tokio::test]
async fn held_messages_in_format_2_are_read() {
    let (app, service) = (App::new().await, Service::failing([]));
    app.start(service.subscriber()).await.stop().await;
    let fixture = include_str!("format-2.json").replace("shop.billing.subscribe", &app.queue);
    let fixture: serde_json::Value = serde_json::from_str(&fixture).unwrap();
    let held = app.name("subscribe.held");
    for (queue, kind, body) in
        [(&app.failed, "failed", "0"), (&held, "marker", ""), (&held, "held", "10")]
    {
        let mut properties = amqprs::BasicProperties::default();
        properties.with_message_type("n").with_headers(Amqp::table(&fixture[kind]));
        app.amqp.publish("", queue, properties, body).await;
    }
    app.wait_for_count(&held, 2).await;

    let subscription = app.start(service.subscriber().prefetch(1)).await;
    app.publish([20, 1]).await;
    service.wait_for(1).await;
    redrive(&subscription).await;
    assert_eq!(service.handled.wait_for(4).await, [1, 0, 10, 20]);
}
