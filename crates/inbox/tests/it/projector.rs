//! The whole road: a commit, dispatcherd, the broker, the projector example and its totals.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use bson::{Bson, Document, doc};
use dispatcher_testkit::{
    Commit, Feed, Ledger, Mongo, MongoOptions, Process, Rabbit, Signal, eventually,
    eventually_within, unique,
};
use futures_util::TryStreamExt;

use crate::fixture::{WELL_WITHIN_LOCK_LIFETIME, open_transactions};

/// A program that `cargo test --workspace` has built.
pub(crate) fn built(path: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(path);
    let fix = "run `cargo xtask test`, or first `cargo build --bins --examples`";
    assert!(program.exists(), "{} is missing; {fix}", program.display());
    program
}

async fn projector(mongo: &Mongo, rabbit: &Rabbit, feed: &Feed) -> Process {
    let uri = format!("{}&appName={}", mongo.uri(), feed.database.name());
    let projector = Process::spawn(
        Command::new(built("examples/projector"))
            .args(["--mongodb-uri", &uri, "--database", feed.database.name()])
            .args(["--rabbitmq-uri", &rabbit.uri()])
            .args(["--exchange", &feed.exchange, "--queue", &feed.queue]),
    );
    projector.wait_for_output("projecting").await;
    projector
}

/// Each stream's number of events, from a `pipeline` that gives `_id` and `events`.
async fn per_stream(
    feed: &Feed,
    collection: &str,
    pipeline: Vec<Document>,
) -> BTreeMap<String, i64> {
    let rows = feed.database.collection::<Document>(collection).aggregate(pipeline).await.unwrap();
    let entry =
        |row: Document| (row.get("_id").unwrap().to_string(), row.get_i64("events").unwrap());
    rows.map_ok(entry).try_collect().await.unwrap()
}

async fn projected(feed: &Feed) -> BTreeMap<String, i64> {
    per_stream(feed, "stream_totals", vec![]).await
}

async fn written(feed: &Feed) -> BTreeMap<String, i64> {
    let events = doc! { "$sum": { "$toLong": { "$size": "$events" } } };
    let group = doc! { "$group": { "_id": "$streamId", "events": events } };
    per_stream(feed, feed.commits.name(), vec![group]).await
}

async fn receipts(feed: &Feed) -> usize {
    let receipts = feed.database.collection::<Document>("receipts");
    eventually("a count", async || receipts.count_documents(doc! {}).await).await as usize
}

async fn progress(feed: &Feed) {
    let before = receipts(feed).await;
    eventually("more commits to be applied", async || receipts(feed).await > before + 10).await;
}

#[tokio::test]
async fn totals_end_exact_through_kills_a_stepdown_and_a_replay() {
    // By default the server would hold a killed projector's locks for a minute.
    let options = MongoOptions::new().three_nodes().arg("--setParameter");
    let mongo = Mongo::start(options.arg("transactionLifetimeLimitSeconds=4")).await;
    let rabbit = Rabbit::shared().await;
    let (dispatcherd, amqp) = (built("dispatcherd"), rabbit.client().await);
    let mut feed = Feed::create(&dispatcherd, &mongo, rabbit).await;
    feed.set("lease.ttl", "3s");
    feed.queue = unique("totals");
    let tap = rabbit.consume(&amqp.tap(&feed.exchange, "headers").await);
    let start = async || projector(&mongo, rabbit, &feed).await;
    let (mut daemon, mut projectors) = (feed.start().await, [start().await, start().await]);

    let ledger = Ledger::new(30);
    for events in 0..5 {
        let commit =
            Commit::new(42, events).set("events", vec![doc! { "type": "e" }; events as usize]);
        ledger.insert(&feed.commits, commit).await;
    }
    let load = ledger.load(&feed.commits, Duration::from_millis(20));
    for round in 0..2 {
        progress(&feed).await;
        daemon.kill().await;
        daemon = feed.start().await;
        for projector in &mut projectors {
            progress(&feed).await;
            projector.kill().await;
            *projector = start().await;
        }
        if round == 0 {
            mongo.step_down().await;
        }
    }
    load.stop().await;
    let before_replay = ledger.assert_delivered(&tap).await.duplicated;

    let mut replay = Command::new(&dispatcherd);
    let replay =
        Process::spawn(replay.env_clear().arg("replay").arg("--config").arg(daemon.config_file()));
    assert!(replay.wait().await.success());
    tap.wait_for(2 * ledger.written() + before_replay).await;

    // A clean stop returns what is unacked, so an empty queue then means that all was handled.
    eventually("every delivery to be acked", async || {
        eventually("an empty queue", async || amqp.count(&feed.queue).await == 0).await;
        for projector in &projectors {
            projector.signal(Signal::SIGINT);
            assert!(projector.wait().await.success());
        }
        eventually("no consumer", async || amqp.consumers(&feed.queue).await == 0).await;
        let drained = amqp.count(&feed.queue).await == 0;
        if !drained {
            projectors = [start().await, start().await];
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        drained
    })
    .await;
    assert_eq!(receipts(&feed).await, ledger.written());
    let totals = projected(&feed).await;
    assert_eq!(totals, written(&feed).await);
    assert_eq!(totals[&Bson::from(42).to_string()], 10);
}

#[tokio::test]
async fn the_projector_binds_to_an_exchange_of_any_type_or_makes_it() {
    let (mongo, rabbit) = (Mongo::shared().await, Rabbit::shared().await);
    for kind in [None, Some("fanout"), Some("topic")] {
        let mut feed = Feed::create(built("dispatcherd"), mongo, rabbit).await;
        (feed.exchange, feed.queue) = (unique("commits"), unique("totals"));
        let exchange = feed.exchange.clone();
        feed.set("feed.exchange", exchange).set("feed.routing_key", "{eventType}");
        feed.set("feed.exchange_type", kind.unwrap_or("headers"));
        if let Some(kind) = kind {
            rabbit.client().await.declare_exchange(&feed.exchange, kind).await;
        }
        let _running = (projector(mongo, rabbit, &feed).await, feed.start().await);
        Ledger::new(2).write(&feed.commits, 5).await;
        eventually("the totals", async || projected(&feed).await == written(&feed).await).await;

        feed.commits.insert_one(doc! { "no": "commit" }).await.unwrap();
        let failed = rabbit.client().await.next(&format!("{}.failed", feed.queue)).await;
        assert_eq!(failed.json()["no"], "commit");
    }
}

/// A feed with a queue for the projector to declare.
async fn new_feed() -> (&'static Mongo, &'static Rabbit, Feed) {
    let (mongo, rabbit) = (Mongo::shared().await, Rabbit::shared().await);
    let mut feed = Feed::create(built("dispatcherd"), mongo, rabbit).await;
    feed.queue = unique("totals");
    (mongo, rabbit, feed)
}

#[tokio::test]
async fn a_commit_that_can_never_be_applied_waits_in_the_failure_queue_and_stops_no_other_stream() {
    let (mongo, rabbit, feed) = new_feed().await;
    let (projector, _daemon) = (projector(mongo, rabbit, &feed).await, feed.start().await);
    // As many as the prefetch holds.
    let bad = (0..500).map(|number| {
        doc! { "id": format!("bad{number}"), "streamId": ["order", 7], "commitSequence": number, "events": [] }
    });
    feed.database.collection(feed.commits.name()).insert_many(bad).await.unwrap();
    Ledger::new(10).write(&feed.commits, 10).await;

    eventually("the good commits", async || receipts(&feed).await == 10).await;
    let (amqp, queue) = (rabbit.client().await, |suffix| format!("{}.{suffix}", feed.queue));
    let first = amqp.next(&queue("failed")).await;
    let reason = first.headers()["bus-reason"].to_string();
    assert!(reason.contains("code 53: the _id has a type that is not allowed"), "{reason}");
    assert_eq!(first.id(), "bad0");
    projector.wait_for_output("the _id has a type").await;
    assert!(!projector.output().contains("a message is retried"));
}

#[tokio::test]
async fn a_wait_for_a_lock_is_logged_and_sigterm_leaves_no_transaction_open() {
    let (mongo, rabbit, feed) = new_feed().await;
    let (first, _daemon) = (projector(mongo, rabbit, &feed).await, feed.start().await);
    let ledger = Ledger::new(20);
    ledger.write(&feed.commits, 1).await;
    eventually("the first commit", async || receipts(&feed).await == 1).await;

    let totals = feed.database.collection::<Document>("stream_totals");
    let mut holder = feed.database.client().start_session().await.unwrap();
    holder.start_transaction().await.unwrap();
    let lock = totals.update_many(doc! {}, doc! { "$set": { "locked": true } });
    lock.session(&mut holder).await.unwrap();
    let load = ledger.load(&feed.commits, Duration::from_millis(10));
    first.wait_for_output("another operation holds a lock").await;
    holder.abort_transaction().await.unwrap();

    progress(&feed).await;
    assert!(first.terminate().await.success());
    assert_eq!(open_transactions(mongo, feed.database.name()).await, 0);
    let _second = projector(mongo, rabbit, &feed).await;
    load.stop().await;
    let is_exact = async || projected(&feed).await == written(&feed).await;
    eventually_within(WELL_WITHIN_LOCK_LIFETIME, "exact totals", is_exact).await;
}
