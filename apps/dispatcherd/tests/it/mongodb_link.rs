//! The MongoDB URI's options, and a server that an operator works on while the daemon runs.

use std::time::Duration;

use bson::doc;
use dispatcher_testkit::{Feed, Ledger, Mongo, MongoOptions, Rabbit, Signal, eventually};

use crate::program::{DISPATCHERD, run, shared_feed};

#[tokio::test]
async fn check_names_each_option_of_the_uri_that_it_ignores_or_refuses() {
    let (mut feed, _) = shared_feed().await;
    let (uri, mut wrong) = (Mongo::shared().await.uri(), Vec::new());
    for (options, status, words) in [
        ("authMechanism=DEFAULT", 0, "connected to"),
        ("uuidRepresentation=standard", 0, "do not apply here: uuidRepresentation"),
        ("tlsInsecure=false", 0, "TLS is off: tlsInsecure"),
        ("tls=false&tlsInsecure=false", 0, "TLS is off: tlsInsecure"),
        ("bsonRegExp=true", 0, "do not apply here: bsonRegExp"),
        ("readPreference=secondaryPreferred", 0, "the primary is always read: readPreference"),
        ("foo=bar", 2, "the option foo is unknown"),
    ] {
        let ran = run(feed.set("mongodb.uri", format!("{uri}&{options}")), &["check"]).await;
        if ran.status != Some(status) || !ran.output().contains(words) {
            wrong.push((options, ran));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn a_feed_goes_on_after_standalone_maintenance_and_after_a_restore_of_the_files() {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let rabbit = Rabbit::shared().await;
    let mut feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
    feed.set("mongodb.uri", mongo.uri() + "&serverSelectionTimeoutMS=500");
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    let deliver = async || {
        // The test's own client would give up on the server as well.
        let database = mongo.client().await.database(feed.database.name());
        let commits = database.collection(feed.commits.name());
        ledger.write(&commits, 10).await;
        ledger.assert_delivered(&consumer).await;
    };
    deliver().await;

    mongo.while_standalone(daemon.wait_for_output("no MongoDB server is left")).await;
    deliver().await;

    // What is delivered between the backup and the restore is then missing from the server's history.
    let backup = mongo.back_up().await;
    deliver().await;
    mongo.restore_backup(&backup).await;
    deliver().await;
    let replaced = daemon.output().matches("reconnected to MongoDB with a new client").count();
    assert_eq!(replaced, 2, "{}", daemon.output());
}

/// The restored server accepts the running feed's resume token, although it has new commits with
/// earlier cluster times.
#[tokio::test]
async fn commits_are_delivered_that_a_restored_server_dates_before_the_feeds_position() {
    const HOUR: Duration = Duration::from_secs(3600);
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let rabbit = Rabbit::shared().await;
    let feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    // A client that has seen the later time would pass it on to the restored server.
    let database = async || mongo.client().await.database(feed.database.name());
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 10).await;
    ledger.assert_delivered(&consumer).await;
    let backup = mongo.back_up().await;

    let position = mongo.advance_clock(HOUR).await;
    let is_there = doc! { "dispatcherd.state.progress.time.seconds": { "$gte": position.time } };
    let checkpoints = database().await.collection::<bson::Document>(feed.checkpoints().name());
    eventually("a checkpoint at the later time", async || {
        checkpoints.find_one(is_there.clone()).await.unwrap()
    })
    .await;

    daemon.signal(Signal::SIGSTOP);
    mongo.restore_backup(&backup).await;
    ledger.write(&database().await.collection(feed.commits.name()), 10).await;
    let written_by = mongo.advance_clock(Duration::ZERO).await;
    assert!(written_by < position, "{written_by} is not before {position}");
    mongo.advance_clock(2 * HOUR).await;
    daemon.signal(Signal::SIGCONT);

    ledger.assert_delivered(&consumer).await;
    daemon.wait_for_output("has gone back to an earlier state").await;
    assert_eq!(daemon.metric("replays_total").await, 0.0);
}
