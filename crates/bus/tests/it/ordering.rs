//! One key's messages run one at a time, in order.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use dispatcher_bus::{Broker, ErrorKind, Failure, Message, Retry, Subscriber, WorkerPattern};
use dispatcher_testkit::{Consumer, Rabbit, RabbitOptions, eventually};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::sleep,
};

use crate::app::{App, Gate, Log, quickly};

const KEYS: u32 = 10;

pub(crate) fn key(message: &Message) -> Option<String> {
    Some((message.data::<u32>().ok()? % KEYS).to_string())
}

/// Takes a key out of the set when its handler ends or is cancelled.
struct Running(Arc<Mutex<HashSet<u32>>>, u32);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.lock().unwrap().remove(&self.1);
    }
}

/// Each key's numbers, in the order in which they first succeeded. Repeats end on the newest.
#[track_caller]
pub(crate) fn assert_in_order(handled: &[u32], count: u32) {
    let mut seen = HashSet::new();
    let firsts: Vec<_> = handled.iter().copied().filter(|n| seen.insert(*n)).collect();
    for key in 0..KEYS {
        let of_key: Vec<_> = firsts.iter().copied().filter(|n| n % KEYS == key).collect();
        assert_eq!(handled.iter().rfind(|n| *n % KEYS == key), of_key.last());
        assert_eq!(of_key, Vec::from_iter((key..count).step_by(KEYS as usize)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn order_holds_under_concurrency_retries_and_reconnects() {
    const COUNT: u32 = 1000;
    let rabbit = Rabbit::shared().await;
    for pattern in [WorkerPattern::new(), WorkerPattern::new().quorum().single_active_consumer()] {
        let proxy = rabbit.proxy();
        let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
        let (handled, running) = (Log::new(), Arc::new(Mutex::new(HashSet::new())));
        let (log, overlaps) = (handled.clone(), Log::new());
        let (overlap, gates) = (overlaps.clone(), [(); 3].map(|()| Gate::default()));
        let stages = gates.clone();
        let subscriber = Subscriber::new().on("n", async move |n: u32, message: Message| {
            let alone = running.lock().unwrap().insert(n % KEYS);
            let _running = Running(running.clone(), n % KEYS);
            overlap.push((alone, running.lock().unwrap().len()));
            stages[(n / 400) as usize].pass().await;
            sleep(Duration::from_millis(u64::from(n * 7 % 3))).await;
            if n.is_multiple_of(13) && message.attempt() < 3 {
                return Err("not yet".into());
            }
            log.push(n);
            Ok(())
        });
        let subscriber = subscriber.order_by(key).pattern(pattern).retry(quickly(3)).concurrency(8);
        let mut subscription = app.start(subscriber).await;
        app.publish(0..COUNT).await;

        // The gates keep messages back for each new connection.
        for (stage, gate) in gates.iter().enumerate() {
            gate.open();
            if stage < 2 {
                // Keys at the next gate can hold every slot, so no one number is sure to be reached.
                let midway = stage * 400 + 200;
                handled.wait_until(|all| HashSet::<&u32>::from_iter(all).len() >= midway).await;
                proxy.cut();
                assert!(subscription.resumed().await);
            }
        }
        let all = handled.wait_until(|all| HashSet::<&u32>::from_iter(all).len() == 1000).await;
        assert_in_order(&all, COUNT);
        assert!(overlaps.all().iter().all(|(alone, _)| *alone), "one key ran twice at once");
        assert_eq!(overlaps.all().iter().map(|(_, running)| *running).max(), Some(8));
        assert!(app.events.all().len() >= 2 * 77);
        assert_eq!(app.amqp.count(&app.failed).await, 0);
    }
}

#[tokio::test]
async fn a_waiting_message_takes_no_slot_and_holds_up_its_own_key_alone() {
    let (app, handled) = (App::new().await, Log::new());
    let log = handled.clone();
    let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
        match n {
            0 => return Err("down".into()),
            1 => return Err(Failure::requeue()),
            2 => return Err(Failure::permanent("never")),
            _ => log.push(n),
        }
        Ok(())
    });
    let patiently = Retry::forever().backoff(Duration::from_secs(600), Duration::MAX);
    let subscription = app.start(subscriber.order_by(key).concurrency(1).retry(patiently)).await;
    app.publish([0, 10, 20, 1, 11, 2, 3, 13]).await;

    assert_eq!(handled.wait_for(2).await, [3, 13]);
    assert_eq!(app.left_after(&subscription).await, (5, 1));
    let left = app.amqp.drain(&app.queue).await;
    assert_eq!(left.iter().map(|it| it.id()).collect::<Vec<_>>(), ["0", "10", "20", "1", "11"]);
}

#[tokio::test]
async fn a_lost_connections_handler_is_cancelled_before_its_key_runs_again() {
    let rabbit = Rabbit::shared().await;
    let (proxy, steps, gate) = (rabbit.proxy(), Log::new(), Gate::default());
    let app = App::at(rabbit, &rabbit.uri_via(&proxy), |options| options).await;
    let (log, held) = (steps.clone(), gate.clone());
    let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
        log.push(("start", n));
        held.pass().await;
        log.push(("end", n));
        Ok(())
    });
    let subscription = app.start(subscriber.order_by(key)).await;
    app.publish([0, 10]).await;
    steps.wait_for(1).await;

    proxy.cut();
    steps.wait_for(2).await;
    gate.open();
    let once = [("start", 0), ("start", 0), ("end", 0), ("start", 10), ("end", 10)];
    assert_eq!(steps.wait_for(5).await, once);
    assert_eq!(app.left_after(&subscription).await, (0, 0));
}

#[tokio::test]
async fn a_new_connection_waits_until_the_broker_has_dropped_the_old_one() {
    let rabbit = Rabbit::shared().await;
    let (near, gate) = (rabbit.proxy(), Gate::default());
    let (app, handled, started) = (App::new().await, Log::new(), Log::new());
    let uri = rabbit.uri_via(&near);
    let remote = Broker::connect(&uri, &app.domain, "app").await.unwrap();
    let (log, start, held) = (handled.clone(), started.clone(), gate.clone());
    let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
        start.push(n);
        held.pass().await;
        log.push(n);
        Ok(())
    });
    let subscriber = subscriber.bind(app.route(), "#").order_by(|_| Some("one".into())).prefetch(2);
    let mut subscription = subscriber.start(&remote).await.unwrap();
    app.publish(0..6).await;
    started.wait_for(1).await;

    // Another consumer stands in for the half-open connection: it takes 0 and keeps it.
    near.refuse();
    near.cut();
    app.wait_for_count(&app.queue, 6).await;
    let ghost = Consumer::paced(vec![rabbit.uri()], &app.queue, Duration::MAX);
    ghost.wait_for(1).await;
    let (before, bytes) = (near.counts().accepted, near.counts().forwarded);
    near.heal();
    gate.open();
    eventually("some polls", async || {
        near.counts().accepted >= before + 2 && near.counts().forwarded > bytes + 5000
    })
    .await;
    assert!(!subscription.is_consuming());

    drop(ghost);
    assert!(subscription.resumed().await);
    assert_eq!(handled.wait_for(6).await, [0, 1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn a_takeover_waits_until_a_slow_quorum_queue_has_taken_its_messages_back() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (app, proxy) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, rabbit.proxy());
    let ordered = |subscriber: Subscriber| {
        subscriber.order_by(|_| Some("one".into())).pattern(WorkerPattern::new().quorum())
    };
    let (started, handled) = (Log::new(), Log::new());
    let log = started.clone();
    let hanging = Subscriber::new().on("n", async move |n: u32, _| {
        log.push(n);
        std::future::pending().await
    });
    let remote = Broker::connect(&rabbit.uri_via(&proxy), &app.domain, "app").await.unwrap();
    let _active = ordered(hanging).prefetch(2).start(&remote).await.unwrap();
    let standby = app.start(ordered(handled.subscriber())).await;
    assert!(standby.is_standby());
    app.publish(1..=4).await;
    started.wait_for(1).await;

    // The broker reports no consumer for the suspended queue, while 1 and 2 are still handed out.
    rabbit.suspend_queue(&app.queue, true).await;
    proxy.refuse();
    proxy.cut();
    sleep(Duration::from_secs(3)).await;
    rabbit.suspend_queue(&app.queue, false).await;
    assert_eq!(handled.wait_for(4).await, [1, 2, 3, 4]);

    standby.stop().await;
    rabbit.suspend_queue(&app.queue, true).await;
    let error = ordered(handled.subscriber()).start(&app.broker).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error:?}");
    assert!(
        error.to_string().contains(&format!("queue {:?} did not answer", app.queue)),
        "{error}"
    );
}

/// Relays a connection, and delays every reply by more than the broker waits for a queue's counts.
async fn relay_slowly(mut client: TcpStream, broker: String) -> io::Result<u64> {
    let mut broker = TcpStream::connect(broker).await?;
    let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) =
        (client.split(), broker.split());
    let replies = async {
        let mut bytes = vec![0; 64 << 10];
        while let length @ 1.. = from_broker.read(&mut bytes).await? {
            sleep(Duration::from_millis(300)).await;
            to_client.write_all(&bytes[..length]).await?;
        }
        Ok(0)
    };
    tokio::select! {
        ended = io::copy(&mut from_client, &mut to_broker) => ended,
        ended = replies => ended,
    }
}

#[tokio::test]
async fn a_distant_broker_is_not_taken_for_a_slow_queue() {
    let (rabbit, app, handled) = (Rabbit::shared().await, App::new().await, Log::new());
    let (listener, address) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), rabbit.address());
    let relayed = rabbit.uri().replace(&address, &listener.local_addr().unwrap().to_string());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay_slowly(client, address.clone()));
        }
    });
    let distant = Broker::connect(&relayed, &app.domain, "app").await.unwrap();
    let _subscription = handled.subscriber().order_by(key).start(&distant).await.unwrap();
    app.inject("1").await;
    assert_eq!(handled.wait_for(1).await, [1]);
}
