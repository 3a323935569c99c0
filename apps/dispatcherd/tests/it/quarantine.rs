//! `quarantine list`, `redrive` and `drop`.

use bson::doc;
use dispatcher_testkit::{Commit, Feed, Rabbit};
use serde_json::{Value, json};

use crate::program::{Ran, run, shared_feed};

/// A stopped feed that has found the commits `a`, `b` and `c` too large.
async fn with_three_in_quarantine() -> (Feed, &'static Rabbit) {
    let (mut feed, rabbit) = shared_feed().await;
    feed.set("feed.on_poison", "quarantine").set("feed.max_message_size", "4KiB");
    let daemon = feed.start().await;
    let large = |id| Commit::new(id, 0).set("id", id).size(9000).build();
    feed.commits.insert_many(["a", "b", "c"].map(large)).await.unwrap();
    daemon.wait_for_metric("quarantined_total", 3.0).await;
    daemon.terminate().await;
    (feed, rabbit)
}

/// One field of each row, by commit id.
fn column(ran: &Ran, field: &str) -> Value {
    let cell = |row: &Value| (row["id"].as_str().unwrap().to_owned(), row[field].clone());
    ran.json().as_array().unwrap().iter().map(cell).collect()
}

async fn listed(feed: &Feed) -> Value {
    column(run(feed, &["quarantine", "list", "--json"]).await.assert(0, &[]), "stream_id")
}

#[tokio::test]
async fn quarantined_commits_are_listed_counted_and_dropped() {
    let (feed, rabbit) = with_three_in_quarantine().await;
    assert_eq!(listed(&feed).await, json!({ "a": "a", "b": "b", "c": "c" }));
    assert_eq!(run(&feed, &["status", "--json"]).await.json()[0]["quarantined"], 3);
    run(&feed, &["quarantine", "list", "--limit=2"]).await.assert(0, &["4096", "raise --limit"]);
    let keys = column(&run(&feed, &["quarantine", "list", "--json"]).await, "key");

    for name in ["a", keys["b"].as_str().unwrap()] {
        run(&feed, &["quarantine", "drop", name]).await.assert(0, &["dropped"]);
    }

    run(&feed, &["quarantine", "drop", "a"]).await.assert(1, &["no \"a\" in quarantine"]);
    assert_eq!(listed(&feed).await, json!({ "c": "c" }));
    assert_eq!(rabbit.client().await.count(&feed.queue).await, 0);
}

#[tokio::test]
async fn a_redrive_releases_only_what_reached_a_queue() {
    let (mut feed, rabbit) = with_three_in_quarantine().await;
    let amqp = rabbit.client().await;
    run(&feed, &["quarantine", "redrive", "a"]).await.assert(1, &["failed", "4096"]);

    feed.set("feed.max_message_size", "1MiB");
    amqp.delete_queue(&feed.queue).await;
    run(&feed, &["quarantine", "redrive", "a"]).await.assert(1, &["unroutable"]);

    feed.redeclare_queue(rabbit, json!({})).await;
    run(&feed, &["quarantine", "redrive", "a"]).await.assert(0, &["published"]);

    feed.commits.delete_one(doc! { "id": "b" }).await.unwrap();
    let rest = run(&feed, &["quarantine", "redrive", "--all", "--json"]).await;
    rest.assert(1, &["no longer exists", "1 commit left"]);
    assert_eq!(column(&rest, "result"), json!({ "b": "missing", "c": "published" }));

    let arrived = amqp.drain(&feed.queue).await;
    assert_eq!(arrived.iter().map(|message| message.id()).collect::<Vec<_>>(), ["a", "c"]);
    assert_eq!(listed(&feed).await, json!({ "b": "b" }));
}

#[tokio::test]
async fn another_feeds_config_cannot_take_the_records() {
    let (mut feed, rabbit) = with_three_in_quarantine().await;
    feed.set("feed.max_message_size", "1MiB");
    let (other, amqp) = (dispatcher_testkit::unique("other"), rabbit.client().await);
    let queue = amqp.tap(&other, "fanout").await;

    for (verb, flag) in [("redrive", "--exchange"), ("drop", "--collection")] {
        run(&feed, &["quarantine", verb, "a", flag, &other]).await.assert(1, &["belongs to"]);
    }

    assert_eq!(listed(&feed).await, json!({ "a": "a", "b": "b", "c": "c" }));
    assert_eq!(amqp.count(&queue).await, 0);
}

#[tokio::test]
async fn a_commit_stays_in_quarantine_if_one_of_its_events_reached_nobody() {
    let (mut feed, rabbit) = shared_feed().await;
    let (amqp, exchange) = (rabbit.client().await, dispatcher_testkit::unique("events"));
    feed.set("feed.publish", "events").set("feed.exchange", &*exchange);
    feed.set("feed.on_poison", "quarantine").set("feed.on_unroutable", "ignore");
    let daemon = feed.set("feed.max_message_size", "8").start().await;
    amqp.bind(&feed.queue, &exchange, "wanted").await;
    let events = vec![doc! { "type": "wanted" }, doc! { "type": "unwanted" }];
    feed.commits
        .insert_one(Commit::new("s", 0).set("id", "a").set("events", events).build())
        .await
        .unwrap();
    daemon.wait_for_metric("quarantined_total", 1.0).await;

    feed.set("feed.max_message_size", "1MiB");
    run(&feed, &["quarantine", "redrive", "a"]).await.assert(1, &["unroutable"]);

    assert_eq!(listed(&feed).await, json!({ "a": "s" }));
}
