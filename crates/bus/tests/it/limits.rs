//! Handlers that hang or wait, stalls, the cost of crash counts, and the prefetch's limit in bytes.

use std::{collections::HashSet, future::pending, time::Duration};

use dispatcher_bus::{
    ErrorKind,
    EventKind::{Retry as Retried, UnhandledError},
    Failure, Message, Retry, Subscriber, WorkerPattern,
};
use dispatcher_testkit::{Rabbit, eventually};
use serde_json::json;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::{
    app::{App, Gate, Log, quickly, reason},
    ordering::{assert_in_order, key},
};

const BRIEFLY: Duration = Duration::from_millis(200);

/// Logs each number as its handler starts. The handler of 0 never returns.
fn hanging(started: &Log<u32>) -> Subscriber {
    let log = started.clone();
    Subscriber::new().on("n", async move |n: u32, _| {
        log.push(n);
        if n == 0 { pending().await } else { Ok(()) }
    })
}

#[tokio::test]
async fn a_handler_that_never_returns_fails_at_its_time_limit_and_frees_its_slot() {
    type Variant = fn(Subscriber) -> Subscriber;
    let variants: [(Variant, u32); 4] = [
        (|it| it, 2),
        (|it| it.order_by(key), 2),
        // A second attempt in place would outlast the hold limit.
        (|it| it.order_by(key).retry(quickly(2).hold_limit(BRIEFLY)), 1),
        (|it| it.pattern(WorkerPattern::new().no_ack(true)), 1),
    ];
    let check = async |(variant, attempts): (Variant, u32)| {
        let (app, started) = (App::new().await, Log::new());
        let subscriber = hanging(&started).concurrency(1).handler_timeout(BRIEFLY);
        app.start(variant(subscriber.retry(quickly(2)))).await;
        app.publish([0, 1]).await;

        let failed = app.next_failed().await;
        assert_eq!((failed.id(), &*reason(&failed)), ("0", "the handler did not finish in 200ms"));
        let retries = (1..attempts).map(|attempt| (Retried, attempt));
        assert_eq!(app.events.all(), Vec::from_iter(retries.chain([(UnhandledError, attempts)])));
        started.wait_until(|all| all.contains(&1)).await;
    };
    futures_util::future::join_all(variants.map(check)).await;
}

#[tokio::test]
async fn a_handler_whose_delivery_is_taken_back_gives_up_its_slot_and_is_no_crash() {
    let rabbit = Rabbit::shared().await;
    let (proxy, started) = (rabbit.proxy(), Log::new());
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |it| it.drain_timeout(Duration::ZERO)).await;
    // The low limit has each redelivery counted by itself.
    let pattern = WorkerPattern::new().quorum().argument("x-delivery-limit", 9);
    let subscription = app.start(hanging(&started).pattern(pattern).concurrency(2)).await;
    app.publish([0]).await;
    for runs in 1..=5 {
        started.wait_for(runs).await;
        proxy.cut();
    }
    started.wait_for(6).await;

    app.inject("1").await;
    assert_eq!(started.wait_for(7).await, [0, 0, 0, 0, 0, 0, 1]);
    assert_eq!(app.left_after(&subscription).await.1, 0);
}

#[tokio::test]
async fn a_handler_that_waits_without_its_slot_keeps_its_key_and_takes_a_slot_again() {
    let (app, steps) = (App::new().await, Log::new());
    let (log, gates) = (steps.clone(), [Gate::default(), Gate::default()]);
    let held = gates.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, message: Message| {
        log.push(("start", n));
        match n {
            0 => {
                let wait = async {
                    held[0].pass().await;
                    log.push(("waited", n));
                };
                message.without_slot(wait).await;
            }
            1 => held[1].pass().await,
            _ => {}
        }
        log.push(("end", n));
        Ok(())
    });
    app.start(subscriber.order_by(key).concurrency(1)).await;
    app.publish([0, 10, 1]).await;
    for (gate, steps_before) in gates.iter().zip([2, 3]) {
        steps.wait_for(steps_before).await;
        gate.open();
    }
    let expected =
        [("start", 0), ("start", 1), ("waited", 0), ("end", 1), ("end", 0), ("start", 10)];
    assert_eq!(steps.wait_for(6).await[..6], expected);
}

#[tokio::test]
async fn a_handler_with_several_waits_at_once_takes_only_one_slot_again() {
    let (app, handled) = (App::new().await, Log::new());
    let log = handled.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, message: Message| {
        let wait = || message.without_slot(sleep(Duration::from_millis(1)));
        tokio::join!(wait(), wait());
        message.without_slot(wait()).await;
        log.push(n);
        Ok(())
    });
    app.start(subscriber.concurrency(1)).await;
    app.publish(0..3).await;
    assert_eq!(HashSet::from_iter(handled.wait_for(3).await), HashSet::from([0, 1, 2]));
}

#[tokio::test]
async fn after_a_crash_only_the_first_redeliveries_get_queues_of_their_own() {
    let (app, runs) = (App::new().await, Log::new());
    // This is what a crash leaves, in the stored format.
    let crashes = format!("{}.crashes", app.queue);
    let arguments =
        json!({"x-queue-type": "classic", "x-expires": 86_400_000, "x-message-ttl": 3_600_000});
    app.amqp.declare_queue_with(&crashes, arguments).await;
    app.amqp.publish("", &crashes, Default::default(), "").await;
    app.wait_for_count(&crashes, 1).await;
    let hash = ["7", "n", "7"]
        .iter()
        .fold(Uuid::NAMESPACE_OID, |hash, part| Uuid::new_v5(&hash, part.as_bytes()));
    let own = format!("{crashes}.{:016x}", hash.as_u64_pair().0);

    let (log, gates) = (runs.clone(), [(); 7].map(|()| Gate::default()));
    let held = gates.clone();
    let subscriber = Subscriber::new().on("n", async move |_: u32, _| {
        let run = log.all().len();
        log.push(run);
        held[run].pass().await;
        if run < 6 { Err(Failure::requeue()) } else { Ok(()) }
    });
    app.start(subscriber.prefetch(2)).await;
    app.publish([7]).await;
    let mut has_queue = Vec::new();
    for gate in gates {
        runs.wait_for(has_queue.len() + 1).await;
        has_queue.push(app.amqp.queue_exists(&own).await);
        gate.open();
    }
    assert_eq!(has_queue, [false, true, true, true, true, false, false]);
}

#[tokio::test]
async fn the_time_without_a_connection_does_not_count_towards_a_stall() {
    let (rabbit, limit) = (Rabbit::shared().await, Duration::from_secs(3));
    let (proxy, started) = (rabbit.proxy(), Log::new());
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |it| it.drain_timeout(Duration::ZERO)).await;
    let log = started.clone();
    let subscriber = Subscriber::new().on("n", async move |_: u32, _| {
        log.push(Instant::now());
        pending().await
    });
    let subscription = app.start(subscriber.stall_timeout(limit)).await;
    proxy.refuse();
    proxy.cut();
    eventually("the outage", async || subscription.outage()).await;
    app.inject("1").await;
    sleep(limit).await;
    proxy.heal();

    let is_stalled = || subscription.outage().is_some_and(|it| it.kind() == ErrorKind::Stalled);
    eventually("the stall", async || is_stalled()).await;
    let ran_for = started.all()[0].elapsed();
    assert!(ran_for > limit / 3, "{ran_for:?}");
}

#[tokio::test]
async fn a_subscription_that_finishes_nothing_reports_a_stall_until_it_goes_on() {
    let (app, gate) = (App::new().await, Gate::default());
    let held = gate.clone();
    let subscriber = Subscriber::new().on("n", async move |_: u32, _| {
        held.pass().await;
        Ok(())
    });
    let subscription = app.start(subscriber.stall_timeout(BRIEFLY)).await;
    assert!(subscription.is_consuming());
    app.publish([1]).await;

    let stall = eventually("the stall", async || subscription.outage()).await;
    assert_eq!(stall.kind(), ErrorKind::Stalled);
    assert!(stall.to_string().contains("no message has been finished"), "{stall}");
    gate.open();
    eventually("the recovery", async || subscription.is_consuming()).await;
}

#[tokio::test]
async fn a_key_that_is_retried_for_ever_is_a_stall_while_other_keys_go_on() {
    let (app, gate) = (App::new().await, Gate::default());
    let held = gate.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
        if n == 0 && !held.is_open() { Err("down".into()) } else { Ok(()) }
    });
    let subscriber = subscriber.order_by(key).retry(Retry::forever().backoff(BRIEFLY, BRIEFLY));
    let subscription = app.start(subscriber.stall_timeout(BRIEFLY)).await;
    app.publish([0]).await;

    eventually("the stall", async || {
        app.publish([1]).await;
        subscription.outage().filter(|stall| stall.to_string().contains("retried in place"))
    })
    .await;
    gate.open();
    eventually("the recovery", async || subscription.is_consuming()).await;
}

#[tokio::test]
async fn the_prefetch_falls_for_large_messages_and_rises_for_small_ones_with_order_kept() {
    let check = async |pattern: WorkerPattern| {
        let rabbit = Rabbit::shared().await;
        let (proxy, handled, gate) = (rabbit.proxy(), Log::new(), Gate::default());
        let app = App::at(rabbit, &rabbit.uri_via(&proxy), |it| it.drain_timeout(BRIEFLY)).await;
        let (log, held) = (handled.clone(), gate.clone());
        let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
            if n == 0 {
                held.pass().await;
            }
            log.push(n);
            if n == 1_000_000 { pending().await } else { Ok(()) }
        });
        let subscriber = subscriber.order_by(key).pattern(pattern).prefetch(100);
        let subscription = app.start(subscriber.prefetch_bytes(100_000)).await;
        for n in 0..200 {
            app.inject(format!("{n}{}", " ".repeat(10_000))).await;
        }
        // The key of 0 alone has twice the limit, and four of its messages fill half of it.
        eventually("four unacked messages", async || {
            let done = HashSet::<u32>::from_iter(handled.all()).len() as u32;
            let unacked = 200_u32.saturating_sub(done + app.amqp.count(&app.queue).await);
            if unacked == 4 { Ok(()) } else { Err(unacked) }
        })
        .await;
        gate.open();
        let all = handled.wait_until(|all| (190..200).all(|n| all.contains(&n))).await;
        assert_in_order(&all, 200);
        assert!(subscription.is_consuming() && !subscription.is_standby());

        // The first publish makes a connection of its own, for its declare.
        app.publish([1001]).await;
        let connections = proxy.counts().accepted;
        eventually("another connection", async || {
            app.publish([1001; 5]).await;
            proxy.counts().accepted > connections
        })
        .await;
        // With the low prefetch, the waiting messages of one key would keep the last one out.
        app.publish([1_000_000; 50].into_iter().chain([7_777])).await;
        handled.wait_until(|all| all.contains(&7_777)).await;
    };
    tokio::join!(check(WorkerPattern::new()), check(WorkerPattern::new().quorum()));
}
