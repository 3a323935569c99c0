//! The MongoDB URI's options, and a server that an operator works on while the daemon runs.

use dispatcher_testkit::{Feed, Ledger, Mongo, MongoOptions, Rabbit};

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
