//! What `check` proves about the broker's permissions, and an exchange that takes no publisher.

use amqprs::channel::ExchangeDeclareArguments;
use dispatcher_testkit::{Feed, Ledger, Mongo, Rabbit, RabbitOptions, Scratch, unique};
use serde_json::json;

use crate::program::{DISPATCHERD, run, shared_feed};

#[tokio::test]
async fn an_internal_exchange_is_named_and_loses_nothing() {
    let (mut feed, rabbit) = shared_feed().await;
    let (amqp, exchange, ledger) = (rabbit.client().await, unique("internal"), Ledger::new(1));
    let internal =
        ExchangeDeclareArguments::new(&exchange, "headers").durable(true).internal(true).finish();
    amqp.channel().exchange_declare(internal).await.unwrap();
    let fix = "use an exchange that is not internal";
    feed.set("feed.exchange", &*exchange);

    run(&feed, &["check"]).await.assert(1, &[fix]);
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 3).await;
    daemon.wait_for_output(fix).await;
    daemon.wait_until_unready("its exchange is internal").await;
    run(&feed, &["replay"]).await.assert(1, &[fix]);

    amqp.delete_exchange(&exchange).await;
    let queue = amqp.tap(&exchange, "headers").await;
    ledger.assert_delivered(&rabbit.consume(&queue)).await;
}

/// Each user's password is its name.
async fn broker_with_users() -> Rabbit {
    let users = [
        ("guest", ".*", ".*"),
        ("reader", ".*", "^$"),
        ("writer", "^$", ".*"),
        ("orders", ".*", ".*"),
        ("impersonator", ".*", ".*"),
    ];
    let definitions = json!({
        "vhosts": [{"name": "/"}],
        "users": users.map(|(name, ..)| {
            let tags = Vec::from_iter((name == "impersonator").then_some(name));
            json!({"name": name, "password": name, "tags": tags})
        }),
        "permissions": users.map(|(user, configure, write)| {
            json!({"user": user, "vhost": "/", "configure": configure, "write": write, "read": ".*"})
        }),
        "topic_permissions": [
            {"user": "orders", "vhost": "/", "exchange": "events", "write": "^order\\.", "read": ".*"},
        ],
    });
    let folder = Scratch::new("definitions");
    let file = folder.write("definitions.json", definitions.to_string());
    Rabbit::start(RabbitOptions::new().config(format!("load_definitions = {}", file.display())))
        .await
}

#[tokio::test]
async fn check_proves_permissions_and_leaves_no_message_or_exchange() {
    let rabbit = broker_with_users().await;
    let (amqp, feed) =
        (rabbit.client().await, Feed::create(DISPATCHERD, Mongo::shared().await, &rabbit).await);
    let (events, traced) = (amqp.tap("events", "topic").await, "traced");
    amqp.declare_queue(traced).await;
    amqp.bind(traced, "amq.rabbitmq.trace", "#").await;
    rabbit.ctl(&["trace_on"]).await;
    let run_as = async |user: &str, command, keys: &[(&str, &str)]| {
        let mut feed = feed.clone();
        feed.set("rabbitmq.uri", format!("amqp://{user}:{user}@{}", rabbit.address()));
        for (key, value) in keys {
            feed.set(&format!("feed.{key}"), *value);
        }
        run(&feed, &[command]).await
    };
    let check = async |user, keys: &[(&str, &str)]| run_as(user, "check", keys).await;
    let (missing, topic) = (("exchange", "missing"), ("exchange", "events"));
    let (publishes, denied) = ("the user may publish to it", "ACCESS_REFUSED");

    check("writer", &[]).await.assert(0, &[publishes]);
    check("reader", &[]).await.assert(1, &["cannot publish", denied, "permissions"]);
    run_as("reader", "replay", &[]).await.assert(1, &["cannot publish", denied]);
    check("guest", &[missing]).await.assert(0, &["may declare it", publishes, "not tested: topic"]);
    check("writer", &[missing]).await.assert(1, &["cannot declare", denied]);
    check("reader", &[missing]).await.assert(1, &["may declare it", "cannot publish", denied]);
    check("guest", &[("exchange", "amq.missing")]).await.assert(1, &["does not start with amq."]);

    let (fix, by_event) = ("set_topic_permissions", ("publish", "events"));
    check("orders", &[topic]).await.assert(1, &[publishes, fix]);
    check("orders", &[topic, ("routing_key", "invoice.all")])
        .await
        .assert(1, &["invoice.all", fix]);
    check("orders", &[topic, ("routing_key", "order.all")])
        .await
        .assert(0, &["no topic permission"]);
    check("orders", &[topic, by_event]).await.assert(0, &["WARN", "not tested: the feed's keys"]);
    check("guest", &[topic, by_event]).await.assert(0, &["sample routing key only"]);
    let by_type = [by_event, ("envelope", "masstransit")];
    check("reader", &by_type).await.assert(0, &["not tested: configure and write"]);

    assert_eq!(amqp.count(traced).await, 0);
    check("impersonator", &[topic]).await.assert(0, &[publishes]);
    assert_eq!([amqp.count(&feed.queue).await, amqp.count(&events).await], [0, 0]);
    assert!(!amqp.exchange_exists("missing").await);

    // A real message shows that both queues would have seen one.
    rabbit.client().await.publish("events", "order.all", Default::default(), "").await;
    amqp.next(&events).await;
    amqp.next(traced).await;

    rabbit.alarm(true).await;
    // The broker refuses a flawed message before it stops reading, but does not read a rollback.
    let untested = [publishes, "SKIP", "not tested: topic permissions", "memory or disk alarm"];
    check("impersonator", &[]).await.assert(0, &untested);
    rabbit.alarm(false).await;
    assert_eq!(amqp.count(&feed.queue).await, 0);
}
