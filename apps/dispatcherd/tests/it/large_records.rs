//! Commits that are large, or have very many events.

use std::collections::BTreeSet;

use bson::doc;
use dispatcher_testkit::{
    Commit, Daemon, Feed, Mongo, Rabbit, RabbitOptions, commits_collection, eventually,
};

use crate::program::{DISPATCHERD, shared_feed};

const FEEDS: usize = 24;
const COMMIT_BYTES: usize = 4 << 20;

/// Gives each of many feeds, which share 8 MiB, a checkpoint and then a backlog of one large commit.
/// It returns the memory that they take with no backlog.
async fn with_large_backlogs(feed: &mut Feed) -> u64 {
    feed.set("limits.max_in_flight_bytes", "8MiB");
    for number in 0..FEEDS {
        let name = format!("f{number}");
        commits_collection(&feed.database, &name).await;
        for key in ["collection", "checkpoint_key"] {
            feed.set(&format!("feeds.{name}.{key}"), &*name);
        }
    }
    let daemon = feed.start().await;
    let idle = daemon.peak_memory().unwrap();
    daemon.terminate().await;
    for number in 0..FEEDS {
        insert_large(feed, &format!("f{number}")).await;
    }
    idle
}

async fn insert_large(feed: &Feed, collection: &str) {
    let commit = Commit::new("s", 0).size(COMMIT_BYTES).build();
    feed.database.collection(collection).insert_one(commit).await.unwrap();
}

fn assert_within_limit(daemon: &Daemon, idle: u64) {
    let grown = daemon.peak_memory().unwrap().saturating_sub(idle) as usize;
    assert!(grown < FEEDS * COMMIT_BYTES * 3 / 4, "it grew by {} MiB", grown >> 20);
}

#[tokio::test]
async fn feeds_with_large_commits_take_turns_while_the_broker_is_blocked() {
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::start(RabbitOptions::new()));
    let mut feed = Feed::create(DISPATCHERD, mongo, &rabbit).await;
    let idle = with_large_backlogs(&mut feed).await;
    rabbit.alarm(true).await;

    let daemon = feed.spawn();
    daemon.wait_until_unready("stopped confirming").await;
    assert_within_limit(&daemon, idle);

    rabbit.alarm(false).await;
    daemon.wait_for_metric("published_total", FEEDS as f64).await;
    assert_eq!(rabbit.client().await.count(&feed.queue).await as usize, FEEDS);
    assert_within_limit(&daemon, idle);
}

#[tokio::test]
async fn a_feed_whose_large_commit_has_no_queue_does_not_keep_the_memory_from_another() {
    let (mut feed, _) = shared_feed().await;
    feed.set("limits.max_in_flight_bytes", "1MiB");
    let unbound = format!("{}.unbound", feed.exchange);
    feed.set("feeds.held.collection", "held").set("feeds.held.exchange", unbound);
    let daemon = feed.set("feeds.other.checkpoint_key", "other").start().await;
    insert_large(&feed, "held").await;
    daemon.wait_until_unready("no queue").await;

    insert_large(&feed, feed.commits.name()).await;

    daemon.wait_for_metric("published_total", 1.0).await;
    assert!(daemon.readiness().await.unwrap_err().contains("no queue"));
}

#[tokio::test]
async fn clean_stops_within_a_commit_repeat_none_of_its_events() {
    const EVENTS: usize = 600;
    let (mut feed, rabbit) = shared_feed().await;
    let amqp = rabbit.client().await;
    feed.set("feed.publish", "events").set("feed.exchange_type", "headers");
    // The queue takes a third of the events, so that each stop comes within the commit.
    let limited = serde_json::json!({ "x-max-length": EVENTS / 3, "x-overflow": "reject-publish" });
    feed.redeclare_queue(rabbit, limited).await;
    let commit =
        Commit::new("s", 0).set("id", "c").set("events", vec![doc! { "type": "a" }; EVENTS]);
    feed.commits.insert_one(commit.build()).await.unwrap();

    let mut ids = Vec::new();
    for _ in 0..3 {
        let daemon = feed.start().await;
        eventually("a full queue", async || amqp.count(&feed.queue).await as usize == EVENTS / 3)
            .await;
        assert!(daemon.terminate().await.success());
        ids.extend(amqp.drain(&feed.queue).await.iter().map(|message| message.id().to_owned()));
    }

    assert_eq!(ids, Vec::from_iter((0..EVENTS).map(|index| format!("c:{index}"))));
}

#[tokio::test]
async fn replays_that_take_turns_send_each_commit_once() {
    let (mut feed, rabbit) = shared_feed().await;
    let consumer = rabbit.consume(&feed.queue);
    feed.set("limits.max_in_flight_bytes", "64KiB").set("feed.start", "beginning");
    for name in ["a", "b", "c"] {
        let commits = (0..6).map(|sequence| Commit::new("s", sequence).size(700 << 10).build());
        commits_collection(&feed.database, name).await.insert_many(commits).await.unwrap();
        feed.set(&format!("feeds.{name}.collection"), name);
        feed.set(&format!("feeds.{name}.checkpoint_key"), name);
    }

    let daemon = feed.spawn();
    eventually("every commit", async || BTreeSet::from_iter(consumer.ids()).len() == 18).await;

    daemon.wait_for_metric("published_total", 18.0).await;
    assert_eq!(consumer.count(), 18);
}
