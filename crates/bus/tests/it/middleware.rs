//! Each action of producer and consumer middleware.

use std::error::Error as _;

use dispatcher_bus::{
    ErrorKind,
    EventKind::{Retry, UnhandledError, UnhandledMiddlewareError},
    Failure, Message, Next, Publisher, Subscriber,
    testing::Outcome,
};
use serde_json::json;

use crate::app::{App, Log, quickly, reason};

#[tokio::test]
async fn producer_middleware_changes_a_message_or_stops_it() {
    let app = App::new().await;
    let queue = app.amqp.tap(&app.name("publish"), "topic").await;
    let builder = Publisher::builder()
        .middleware(async |mut message| {
            let after_envelope = message.properties.content_type.clone();
            message.properties.headers.insert("saw".into(), after_envelope.into());
            message.json = (message.data::<u32>()? + 1).to_string();
            Ok(message)
        })
        .middleware(async |message| match message.data()? {
            13 => Err(std::fmt::Error.into()),
            _ => Ok(message),
        });
    let publisher = builder.start(&app.broker).await.unwrap();

    let error = publisher.publish("n", &12).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Middleware);
    assert!(error.source().unwrap().is::<std::fmt::Error>());
    publisher.publish("n", &1).await.unwrap();

    let [sent] = &app.amqp.drain(&queue).await[..] else { panic!("not one message") };
    assert_eq!(
        (sent.text(), sent.headers()),
        ("2", json!({"saw": "application/prs.magicbus+json"}))
    );
}

#[tokio::test]
async fn each_action_of_consumer_middleware_shows_in_the_queues() {
    let (app, seen) = (App::new().await, Log::new());
    let decide = async |mut message: Message, next: Next| {
        let action = message.header("action").unwrap().as_str().unwrap().to_owned();
        match &*action {
            "ack" => Ok(()),
            "nack" if !message.is_redelivered() => Err(Failure::requeue()),
            "reject" => Err(Failure::reject()),
            "error" => Err("no tenant".into()),
            "panic" => panic!("in middleware"),
            _ => {
                message.set_data(&(message.data::<u32>()? + 100))?;
                next.run(message).await
            }
        }
    };
    let subscription = app.start(seen.subscriber().middleware(decide).retry(quickly(2))).await;
    let publish = |action: &str, n: u32| app.publisher.publish("n", &n).header("action", action);

    publish("ack", 0).await.unwrap();
    publish("next", 1).await.unwrap();
    publish("nack", 2).await.unwrap();
    assert_eq!(seen.wait_for(2).await, [101, 102]);

    for (action, why) in
        [("reject", "rejected"), ("error", "no tenant"), ("panic", "panicked: in middleware")]
    {
        publish(action, 3).await.unwrap();
        assert_eq!(reason(&app.next_failed().await), why);
    }
    assert_eq!(
        app.events.all(),
        [(Retry, 1), (UnhandledMiddlewareError, 2), (UnhandledMiddlewareError, 1)]
    );
    assert_eq!(app.left_after(&subscription).await, (0, 0));
    assert_eq!(seen.all(), [101, 102]);
}

#[tokio::test]
async fn middleware_wraps_the_handler_hands_it_a_value_and_can_run_it_again() {
    struct Transaction(u32);
    let (steps, kinds) = (Log::new(), Log::new());
    let (outer, handler, observer) = (steps.clone(), steps.clone(), kinds.clone());
    let subscriber = Subscriber::new()
        .middleware(async move |message: Message, next: Next| {
            outer.push("before".to_owned());
            let handled = next.run(message).await;
            outer.push("after".to_owned());
            handled
        })
        .middleware(async |mut message: Message, next: Next| {
            message.insert(Transaction(1));
            let conflict = next.run(message.clone()).await.unwrap_err();
            assert!(conflict.downcast_ref::<std::fmt::Error>().is_some());
            message.insert(Transaction(2));
            next.run(message).await
        })
        .on("n", async move |(): (), message: Message| {
            let Transaction(number) = message.get().unwrap();
            handler.push(format!("transaction {number}"));
            Err(if *number == 1 { std::fmt::Error.into() } else { Failure::permanent("no") })
        })
        .observe(move |event| observer.push(event.kind));

    let outcome = subscriber.offline().unwrap().deliver("n", &()).await.unwrap();
    assert_eq!(outcome, Outcome::Failed { attempts: 1, reason: "no".into() });
    assert_eq!(steps.all(), ["before", "transaction 1", "transaction 2", "after"]);
    assert_eq!(kinds.all(), [UnhandledError]);
}
