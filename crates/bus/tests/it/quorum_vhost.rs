//! A vhost whose default queue type is quorum, where each queue has a delivery limit of 20.

use std::time::Duration;

use amqprs::channel::BasicGetArguments;
use dispatcher_bus::{Broker, Connector, ExistingPattern, Failure, Subscriber};
use dispatcher_testkit::{Rabbit, RabbitOptions, eventually};
use serde_json::json;

use crate::app::{App, Log};

async fn start() -> Rabbit {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    rabbit.ctl(&["update_vhost_metadata", "/", "--default-queue-type", "quorum"]).await;
    rabbit
}

#[tokio::test]
async fn looks_by_another_client_do_not_drop_a_failed_message() {
    let rabbit = start().await;
    let app = App::at(&rabbit, &rabbit.uri(), |it| it).await;
    app.start(Subscriber::new().on("n", async |_: u32, _| Err(Failure::permanent("no")))).await;
    app.publish([1]).await;

    for _ in 0..25 {
        app.wait_for_count(&app.failed, 1).await;
        let other = rabbit.client().await;
        other.channel().basic_get(BasicGetArguments::new(&app.failed)).await.unwrap().unwrap();
        other.channel().clone().close().await.unwrap();
    }
    assert_eq!(app.next_failed().await.headers()["x-delivery-count"], 25);
}

#[tokio::test]
async fn restarts_cost_no_waiting_message_its_place() {
    type Variant = fn(Subscriber, &App) -> Subscriber;
    let variants: [(Variant, bool); 3] = [
        (|it, _| it, false),
        (|it, app| it.pattern(ExistingPattern::queue(&app.queue)), false),
        (|it, _| it.order_by(|_| Some("one".into())), true),
    ];
    let rabbit = start().await;
    let check = async |(variant, is_ordered): (Variant, bool)| {
        let app = App::at(&rabbit, &rabbit.uri(), |it| it).await;
        // As version 0.1.0 and magicbus declare them.
        app.amqp.declare_queue(&app.failed).await;
        app.amqp
            .declare_queue_with(&app.queue, json!({"x-dead-letter-exchange": app.failed}))
            .await;
        for n in 0..105 {
            app.inject(n.to_string()).await;
        }
        for _ in 0..22 {
            let broker =
                Broker::builder(Connector::from_uri(&rabbit.uri()).unwrap(), &app.domain, "app");
            let broker = broker.drain_timeout(Duration::ZERO).connect().await.unwrap();
            let started = Log::new();
            let log = started.clone();
            let slow = Subscriber::new().on("n", async move |n: u32, _| {
                log.push(n);
                std::future::pending().await
            });
            variant(slow, &app).start(&broker).await.unwrap();
            started.wait_for(if is_ordered { 1 } else { 64 }).await;
            broker.shutdown().await;
        }

        let seen = Log::new();
        let subscription = variant(seen.subscriber(), &app).start(&app.broker).await.unwrap();
        let mut firsts = eventually("every message", async || {
            let mut known = std::collections::HashSet::new();
            let firsts = Vec::from_iter(seen.all().into_iter().filter(|n| known.insert(*n)));
            if firsts.len() == 105 { Ok(firsts) } else { Err(firsts.len()) }
        })
        .await;
        if !is_ordered {
            firsts.sort_unstable();
        }
        assert_eq!(firsts, Vec::from_iter(0..105));
        assert_eq!(app.left_after(&subscription).await.1, 0);
    };
    futures_util::future::join_all(variants.map(check)).await;
}
