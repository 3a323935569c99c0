//! Each message reaches a queue, and each queue gets what its binding asks for.

use dispatcher_testkit::{
    Commit, Feed, Ledger, Rabbit, Scratch, commits_collection, eventually, unique,
};

use super::{Mode, assert_halts, insert_many, stop};
use crate::program::{dispatcherd, finish, run};

in_both_modes!(
    an_unroutable_commit_is_counted_and_passed_if_the_feed_is_told_to,
    an_unroutable_commit_is_held_until_a_queue_is_bound,
);

async fn an_unroutable_commit_is_counted_and_passed_if_the_feed_is_told_to(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    let amqp = rabbit.client().await;
    amqp.delete_queue(&feed.queue).await;
    let (ledger, daemon) = (Ledger::new(5), feed.set("feed.on_unroutable", "warn").start().await);

    insert_many(&feed, (0..30).map(|_| ledger.draft().build()).collect()).await;

    daemon.wait_for_metric("unroutable_total", 30.0).await;
    let consumer = rabbit.consume(&amqp.tap(&feed.exchange, "headers").await);
    ledger.write(&feed.commits, 5).await;
    ledger.assert_delivered(&consumer).await;
    assert_eq!(daemon.metric("unroutable_total").await, 30.0);
    assert_eq!(daemon.output().matches("matched no queue").count(), 1);
}

async fn an_unroutable_commit_is_held_until_a_queue_is_bound(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let amqp = rabbit.client().await;
    amqp.delete_queue(&feed.queue).await;
    let (ledger, daemon) = (Ledger::new(5), feed.start().await);
    ledger.write(&feed.commits, 30).await;
    daemon.wait_for_metric("unroutable_total", 1.0).await;
    // What is held is not covered by the checkpoint.
    stop(&daemon).await;
    let daemon = feed.spawn();
    daemon.wait_for_metric("unroutable_total", 1.0).await;

    let consumer = rabbit.consume(&amqp.tap(&feed.exchange, "headers").await);

    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
}

#[tokio::test]
async fn a_backlog_waits_for_a_deleted_exchange_to_get_its_queue_back() {
    let (feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (ledger, amqp) = (Ledger::new(20), rabbit.client().await);
    stop(&feed.start().await).await;
    insert_many(&feed, ledger.batch(200)).await;
    amqp.delete_exchange(&feed.exchange).await;

    let daemon = feed.spawn();
    daemon.wait_for_metric("unroutable_total", 1.0).await;

    let reason = daemon.readiness().await.unwrap_err();
    assert!(
        reason.contains("stalled: a message matches no queue") && !reason.contains("order-"),
        "{reason}"
    );
    for text in [&*feed.exchange, "streamId=\"order-", "bind a queue", "on_unroutable = "] {
        daemon.wait_for_output(text).await;
    }
    amqp.bind(&feed.queue, &feed.exchange, "").await;
    ledger.write(&feed.commits, 1).await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    daemon.wait_until_ready().await;
}

#[tokio::test]
async fn an_event_that_nobody_subscribes_to_is_held() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (amqp, exchange) = (rabbit.client().await, unique("events"));
    let daemon = feed.set("feed.publish", "events").set("feed.exchange", &*exchange).start().await;
    insert_many(&feed, vec![Commit::new("s", 0).event_type("order.paid").build()]).await;

    daemon.wait_for_output("with the routing key \"order.paid\"").await;
    amqp.bind(&feed.queue, &exchange, "order.*").await;

    assert_eq!(amqp.next(&feed.queue).await.routing_key, "order.paid");
}

#[tokio::test]
async fn a_routing_key_declares_a_topic_exchange_so_that_tenants_stay_apart() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (amqp, exchange) = (rabbit.client().await, unique("tenants"));
    let other = feed.database.client().database(&unique("globex"));
    let tenants = [
        ("globex", commits_collection(&other, feed.commits.name()).await),
        ("acme", feed.commits.clone()),
    ];
    feed.set("feed.exchange", &*exchange)
        .set("feed.routing_key", "{tenant}.{aggregateType}.{streamId}");
    feed.set("feeds.acme.tenant", "acme").set("feeds.globex.tenant", "globex");
    let daemon = feed.set("feeds.globex.database", other.name()).start().await;

    let mut queues = Vec::new();
    for (tenant, _) in &tenants {
        queues.push(unique(tenant));
        amqp.declare_queue(&queues[queues.len() - 1]).await;
        amqp.bind(&queues[queues.len() - 1], &exchange, &format!("{tenant}.#")).await;
    }
    for (_, commits) in &tenants {
        commits.insert_many((0..3).map(|n| Commit::new("s", n).build())).await.unwrap();
    }

    daemon.wait_for_metric("published_total", 6.0).await;
    for ((tenant, _), queue) in tenants.iter().zip(queues) {
        let keys = amqp.drain(&queue).await.into_iter().map(|message| message.routing_key);
        assert_eq!(Vec::from_iter(keys), vec![format!("{tenant}.order.s"); 3]);
    }
}

/// A feed with these keys, on an existing exchange whose name takes `name_bytes`.
async fn feed_on(kind: &str, name_bytes: usize, keys: &[(&str, &str)]) -> (Feed, &'static Rabbit) {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    feed.exchange = format!("{:x<name_bytes$}", unique(kind));
    feed.queue = rabbit.client().await.tap(&feed.exchange, kind).await;
    let exchange = feed.exchange.clone();
    for (key, value) in [("exchange", &*exchange)].iter().chain(keys) {
        feed.set(&format!("feed.{key}"), *value);
    }
    (feed, rabbit)
}

#[tokio::test]
async fn an_exchange_of_another_type_or_one_that_ignores_the_keys_halts_the_feed() {
    let key = ("routing_key", "{aggregateType}.{streamId}");
    for (kind, name_bytes, keys, text) in [
        (
            "fanout",
            0,
            &[key, ("exchange_type", "topic")][..],
            "the type fanout, and exchange_type is topic",
        ),
        (
            "topic",
            0,
            &[("exchange_type", "headers")],
            "the type topic, and exchange_type is headers",
        ),
        ("fanout", 0, &[key], "the type fanout, which ignores"),
        ("headers", 0, &[("publish", "events")], "the type headers, which ignores"),
        ("headers", 0, &[("publish", "changes")], "the type headers, which ignores"),
        // The broker cuts its reply short, before the type.
        ("headers", 250, &[key], "the type headers, which ignores"),
    ] {
        let (feed, rabbit) = feed_on(kind, name_bytes, keys).await;
        insert_many(&feed, vec![Commit::new("s", 0).build()]).await;
        assert_halts(&feed, &[text]).await;
        assert_eq!(rabbit.client().await.count(&feed.queue).await, 0);
    }
}

#[tokio::test]
async fn an_exchange_that_routes_by_key_or_whose_type_was_written_is_used() {
    let key = ("routing_key", "{tenant}");
    for (kind, name_bytes, keys) in [
        ("direct", 0, &[key][..]),
        ("direct", 250, &[key]),
        ("fanout", 0, &[key, ("exchange_type", "fanout")]),
        ("topic", 0, &[]),
    ] {
        let (feed, rabbit) = feed_on(kind, name_bytes, keys).await;
        let (ledger, _daemon) = (Ledger::new(1), feed.start().await);
        ledger.write(&feed.commits, 1).await;
        ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    }
}

#[tokio::test]
async fn an_exchange_with_arguments_of_its_own_is_judged_by_its_type_alone() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (amqp, exchange) = (rabbit.client().await, unique("alternating"));
    let mut declare = amqprs::channel::ExchangeDeclareArguments::new(&exchange, "topic");
    declare.arguments(dispatcher_testkit::Amqp::table(
        &serde_json::json!({ "alternate-exchange": feed.exchange }),
    ));
    amqp.channel().exchange_declare(declare).await.unwrap();
    feed.set("feed.exchange", exchange).set("feed.publish", "events");

    run(&feed, &["check"]).await.assert(0, &[]);
    let _daemon = feed.start().await;
    insert_many(&feed, vec![Commit::new("s", 0).build()]).await;
    eventually("the event", async || amqp.count(&feed.queue).await == 1).await;
}

#[tokio::test]
async fn a_leftover_tenant_variable_labels_no_second_database() {
    let base = "mongodb.uri = 'mongodb://127.0.0.1'\nrabbitmq.uri = 'amqp://127.0.0.1'\n\
                feed = { collection = 'c', exchange = 'x' }\nfeeds.acme.database = 'acme'\n";
    for (more, status) in [
        ("feeds.globex.database = 'globex'", 2),
        ("feeds.acme.tenant = 'acme'\nfeeds.globex.database = 'globex'", 2),
        ("feeds.globex = { database = 'globex', tenant = 'globex' }", 0),
        ("feeds.audit = { database = 'acme', checkpoint_key = 'audit' }", 0),
    ] {
        let folder = Scratch::new("config");
        let config = folder.write("dispatcher.toml", format!("{base}{more}"));
        let ran =
            finish(dispatcherd(&["config", "--config"]).arg(config).env("TENANT", "acme")).await;
        ran.assert(
            status,
            if status == 0 { &[] } else { &["variable TENANT", "globex", "unset TENANT"] },
        );
    }
}
