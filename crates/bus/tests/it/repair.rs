//! A subscription restores what is deleted, with no help from a publisher in its process.

use amqprs::channel::QueueUnbindArguments;
use dispatcher_bus::{
    Binding, Broker, ErrorKind, ExistingPattern, ListenerPattern, Route, Subscriber,
};
use dispatcher_testkit::{Rabbit, RabbitOptions, eventually, in_time};
use serde_json::json;

use crate::app::{App, Log};

/// Another process of the same domain.
async fn remote(app: &App) -> Broker {
    Broker::connect(&Rabbit::shared().await.uri(), &app.domain, "app").await.unwrap()
}

/// Waits until a publish is routed, and then until it is handled.
async fn arrives(app: &App, seen: &Log<u32>, n: u32) {
    eventually("a binding", async || app.publisher.publish("n", &n).mandatory().await).await;
    seen.wait_until(|all| all.contains(&n)).await;
}

#[tokio::test]
async fn a_deleted_exchange_or_binding_is_restored() {
    for is_listener in [false, true] {
        let (app, seen) = (App::new().await, Log::new());
        let (broker, exchange) = (remote(&app).await, app.name("publish"));
        let subscriber = seen.subscriber().bind(app.route(), "n");
        let subscriber =
            if is_listener { subscriber.pattern(ListenerPattern::new()) } else { subscriber };
        let mut subscription = subscriber.start(&broker).await.unwrap();
        arrives(&app, &seen, 1).await;

        app.amqp.delete_exchange(&exchange).await;
        assert!(in_time("the repair", subscription.resumed()).await);
        assert!(app.amqp.exchange_exists(&exchange).await);
        arrives(&app, &seen, 2).await;

        // As a publisher does at its next message, before the subscription has looked.
        app.amqp.delete_exchange(&exchange).await;
        app.amqp.declare_exchange(&exchange, "topic").await;
        arrives(&app, &seen, 3).await;

        if !is_listener {
            let outage = eventually("the outage", async || subscription.outage()).await;
            assert!(outage.to_string().contains(&exchange), "{outage}");
            let unbind = QueueUnbindArguments::new(&app.queue, &exchange, "n");
            app.amqp.channel().queue_unbind(unbind).await.unwrap();
            arrives(&app, &seen, 4).await;
        }
    }
}

#[tokio::test]
async fn a_missing_exchange_of_another_program_is_an_outage_until_it_is_back() {
    let (app, seen, theirs) = (App::new().await, Log::new(), dispatcher_testkit::unique("commits"));
    app.amqp.declare_exchange(&theirs, "headers").await;
    let subscriber = seen.subscriber().bind(Route::exchange(&theirs), Binding::all());
    let mut subscription = app.start(subscriber).await;

    app.amqp.delete_exchange(&theirs).await;
    let outage = eventually("the outage", async || subscription.outage()).await;
    assert!(outage.to_string().contains(&theirs), "{outage}");
    arrives(&app, &seen, 1).await;

    app.amqp.declare_exchange(&theirs, "headers").await;
    assert!(in_time("the repair", subscription.resumed()).await);
    let properties = amqprs::BasicProperties::default().with_message_type("n").finish();
    app.amqp.publish(&theirs, "", properties, "2").await;
    assert_eq!(seen.wait_for(2).await, [1, 2]);
}

#[tokio::test]
async fn a_deleted_queue_is_restored_while_every_handler_is_busy() {
    let (app, started) = (App::new().await, Log::new());
    let log = started.clone();
    let stuck = Subscriber::new().concurrency(2).on("n", async move |n: u32, _| {
        log.push(n);
        std::future::pending().await
    });
    let mut subscription = app.start(stuck).await;
    app.publish(0..10).await;
    started.wait_for(2).await;

    app.amqp.delete_queue(&app.queue).await;
    assert!(in_time("the repair", subscription.resumed()).await);
    app.publisher.publish("n", &10).mandatory().await.unwrap();
}

#[tokio::test]
async fn a_command_that_no_queue_takes_is_an_error() {
    let app = App::new().await;
    assert_eq!(app.publisher.send(&1).await.unwrap_err().kind(), ErrorKind::Unroutable);
    app.publisher.send(&1).allow_unroutable().await.unwrap();
    app.publisher.publish("n", &1).await.unwrap();
}

#[tokio::test]
async fn a_stream_is_refused_at_the_start() {
    let app = App::new().await;
    app.amqp.declare_queue_with(&app.queue, json!({"x-queue-type": "stream"})).await;
    let subscriber = Log::new().subscriber().pattern(ExistingPattern::queue(&app.queue));
    let error = subscriber.start(&app.broker).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("is a stream"), "{error}");
}

#[tokio::test]
async fn the_documented_permissions_are_enough_to_restore_a_binding() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let (app, seen) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
    let (own, exchange) = (format!("^{}", app.queue), app.name("publish"));
    rabbit.add_user("billing", "secret", "/", [&own, &own, &format!("{own}|^{exchange}$")]).await;
    let uri = rabbit.uri().replace("guest:guest", "billing:secret");
    let broker = Broker::connect(&uri, &app.domain, "app").await.unwrap();
    let subscriber = seen.subscriber().order_by(|_| None).bind(Route::exchange(&exchange), "n");
    subscriber.start(&broker).await.unwrap();

    app.amqp.delete_exchange(&exchange).await;
    arrives(&app, &seen, 1).await;
    assert!(!rabbit.ctl(&["list_exchanges"]).await.contains(".watch."));
}
