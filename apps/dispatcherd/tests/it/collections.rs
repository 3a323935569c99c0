//! Names that are not an ordinary collection, or not yet.

use bson::{Document, doc};
use dispatcher_testkit::{Feed, Ledger, Mongo, MongoOptions, Rabbit, eventually};
use futures_util::future::join_all;

use crate::indexes::{assert_a_replaced_index_is_not_used, narrow_feed};
use crate::mongosh::paste_fix;
use crate::program::{DISPATCHERD, run, shared_feed};

/// Each way to read a collection, as `watch_mode` and `publish`.
const READERS: [(&str, &str); 3] =
    [("changeStream", "commits"), ("oplog", "commits"), ("changeStream", "changes")];

/// The options of each kind that cannot be followed, and what is said of it.
fn unfit_kinds() -> [(Document, &'static str); 2] {
    [
        (doc! { "viewOn": "raw", "pipeline": [] }, "is a view"),
        (doc! { "timeseries": { "timeField": "createDateTime" } }, "is a time series collection"),
    ]
}

/// Replaces the feed's collection with one that has these options.
async fn recreate(feed: &Feed, options: Document) {
    feed.commits.drop().await.unwrap();
    let mut create = doc! { "create": feed.commits.name() };
    create.extend(options);
    feed.database.run_command(create).await.unwrap();
}

#[tokio::test]
async fn a_view_or_a_time_series_collection_halts_every_command_of_a_narrow_user() {
    let mongo = &Mongo::start(MongoOptions::new().auth()).await;
    for (options, cause) in unfit_kinds() {
        let mut feed = narrow_feed(mongo).await;
        feed.set("feed.exchange_type", "headers");
        recreate(&feed, options).await;
        run(&feed, &["replay"]).await.assert(1, &[cause]);
        for (mode, publish) in READERS {
            feed.set("feed.watch_mode", mode).set("feed.publish", publish);
            let checked = run(&feed, &["check"]).await;
            assert!(!checked.assert(1, &[cause, "1 check failed"]).output().contains("index"));
            run(&feed, &[]).await.assert(1, &[cause]);
        }
    }
}

#[tokio::test]
async fn a_view_or_a_time_series_collection_that_takes_the_name_later_halts_the_feed() {
    let cases = READERS.into_iter().flat_map(|reader| {
        [false, true].into_iter().zip(unfit_kinds()).map(move |kind| (reader, kind))
    });
    join_all(cases.map(async |((mode, publish), (starts_missing, (options, cause)))| {
        let (mut feed, _) = shared_feed().await;
        feed.set("feed.exchange_type", "headers");
        if starts_missing {
            feed.commits.drop().await.unwrap();
        }
        let daemon = feed.set("feed.watch_mode", mode).set("feed.publish", publish).start().await;

        recreate(&feed, options).await;

        assert_eq!(daemon.wait().await.code(), Some(1));
        assert!(daemon.stderr().contains(cause), "{}", daemon.stderr());
    }))
    .await;
}

#[tokio::test]
async fn a_name_that_is_reserved_or_can_never_exist_is_refused() {
    let (mut feed, _) = shared_feed().await;
    let database = feed.database.name().to_owned();
    let upper = database.to_uppercase();
    feed.set("feed.watch_mode", "oplog");
    for (args, cause) in [
        (["--database", "local"], "is reserved"),
        (["--database", "config"], "is reserved"),
        (["--collection", "system.profile"], "is reserved"),
        (["--database", &upper], &*format!("set database = {database:?}")),
    ] {
        for command in ["check", "replay"] {
            run(&feed, &[command, args[0], args[1]]).await.assert(1, &[cause]);
        }
    }
    run(&feed, &["--collection", "system.profile"]).await.assert(1, &["is reserved"]);
}

#[tokio::test]
async fn a_missing_collection_is_warned_of_once_by_check_and_again_and_again_by_the_daemon() {
    let (mut feed, rabbit) = shared_feed().await;
    let meant = feed.commits.namespace().to_string();
    let database = feed.database.client().database(&format!("{}x", feed.database.name()));
    database.create_collection("TW_master_commits").await.unwrap();
    feed.set("feed.database", database.name()).set("feed.exchange_type", "headers");
    let warning = format!("does not exist yet; similar names: TW_master_commits, {meant}");

    for publish in ["changes", "commits"] {
        let output = run(feed.set("feed.publish", publish), &["check"])
            .await
            .assert(0, &[&warning])
            .output();
        assert_eq!(output.matches("does not exist").count(), 1, "{output}");
    }
    let daemon = feed.start().await;
    eventually("a second warning", async || daemon.stderr().matches(&warning).count() >= 2).await;

    let ledger = Ledger::new(1);
    ledger.write(&database.collection(feed.commits.name()), 2).await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    daemon.wait_for_output("a replay would halt").await;
}

#[tokio::test]
async fn a_feed_of_a_whole_database_says_what_it_will_not_send() {
    let (mut feed, _) = shared_feed().await;
    let [_, (time_series, _)] = unfit_kinds();
    recreate(&feed, time_series).await;
    feed.set("feed.publish", "changes")
        .set("feed.collection", "*")
        .set("feed.exchange_type", "headers");

    let warning = "no changes of time series collections";
    run(&feed, &["check"]).await.assert(0, &[warning, "tw_master_commits"]);
    feed.start().await.wait_for_output(warning).await;

    let meant = feed.database.name().to_owned();
    let misspelt = run(&feed, &["check", "--database", &format!("{meant}x")]).await;
    misspelt.assert(0, &[&format!("has no collection to watch yet; similar names: {meant}")]);
}

#[tokio::test]
async fn encrypted_fields_are_warned_of() {
    let (feed, _) = shared_feed().await;
    let field = doc! { "path": "events", "keyId": bson::Uuid::new(), "bsonType": "array" };
    recreate(&feed, doc! { "encryptedFields": { "fields": [field] } }).await;
    dispatcher_testkit::commits_collection(&feed.database, feed.commits.name()).await;
    run(&feed, &["check"]).await.assert(0, &["has encrypted fields"]);
}

#[tokio::test]
async fn lost_history_halts_a_feed_whose_unsent_commits_mongodb_may_have_deleted() {
    let options = MongoOptions::new().small_oplog().arg("--setParameter=ttlMonitorSleepSecs=1");
    let (mongo, rabbit) = tokio::join!(Mongo::start(options), Rabbit::shared());
    let stopped_feed = async |options: Document, expiry: Option<i32>, cause: &str| {
        let feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
        recreate(&feed, options).await;
        dispatcher_testkit::commits_collection(&feed.database, feed.commits.name()).await;
        if let Some(seconds) = expiry {
            let index = doc! { "name": "createDateTime_1", "expireAfterSeconds": seconds };
            let expire = doc! { "collMod": feed.commits.name(), "index": index };
            feed.database.run_command(expire).await.unwrap();
        }
        let daemon = feed.start().await;
        daemon.wait_for_output(&format!("{cause}, so MongoDB deletes commits")).await;
        daemon.terminate().await;
        let ledger = Ledger::new(1);
        ledger.write(&feed.commits, 5).await;
        (feed, ledger)
    };
    let ((capped, _), (expiring, _), (lasting, ledger)) = tokio::join!(
        stopped_feed(doc! { "capped": true, "size": 100_000, "max": 2 }, None, "is capped"),
        stopped_feed(doc! {}, Some(1), "has a TTL of 1 s"),
        stopped_feed(doc! {}, Some(86_400), "has a TTL of 86400 s"),
    );
    for feed in [&capped, &expiring] {
        let count = async || feed.commits.count_documents(doc! {}).await.unwrap();
        eventually("commits to be deleted", async || count().await < 5).await;
    }
    mongo.roll_oplog().await;

    for feed in [&capped, &expiring] {
        for command in [&["check"][..], &[]] {
            run(feed, command).await.assert(1, &["may have deleted commits that were not sent"]);
        }
    }
    let _daemon = lasting.start().await;
    ledger.assert_delivered(&rabbit.consume(&lasting.queue)).await;
}

#[tokio::test]
async fn a_router_shows_views_and_indexes_too_and_one_shard_alone_is_refused() {
    let (mongo, rabbit) =
        tokio::join!(Mongo::start(MongoOptions::new().sharded()), Rabbit::shared());
    let mut feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
    let name = feed.commits.name().to_owned();
    feed.commits.drop_index("id_1").await.unwrap();
    let shard = doc! { "shardCollection": feed.commits.namespace().to_string(), "key": { "streamId": "hashed" } };
    mongo.admin(shard).await;
    let keys = doc! { "streamId": 1, "commitSequence": 1 };
    let second = doc! { "key": keys, "name": "ci", "collation": { "locale": "en" } };
    feed.database.run_command(doc! { "createIndexes": &name, "indexes": [second] }).await.unwrap();
    let hide = doc! { "collMod": &name, "index": { "name": "token_1", "hidden": true } };
    feed.database.run_command(hide).await.unwrap();
    Ledger::new(5).write(&feed.commits, 10).await;

    paste_fix(&mongo, &run(&feed, &["check"]).await.assert(1, &["is hidden"]).stdout).await;
    run(&feed, &["replay"]).await.assert(0, &["Published 10 messages"]);
    feed.database.run_command(doc! { "create": "view", "viewOn": name }).await.unwrap();
    run(&feed, &["check", "--collection=view"]).await.assert(1, &["is a view, and"]);

    assert_a_replaced_index_is_not_used(&Feed::create(DISPATCHERD, &mongo, rabbit).await).await;

    let shards = mongo.admin(doc! { "listShards": 1 }).await;
    let shard = shards.get_array("shards").unwrap()[0].as_document().unwrap();
    let (set, host) = shard.get_str("host").unwrap().split_once('/').unwrap();
    feed.set("mongodb.uri", format!("mongodb://{host}/?replicaSet={set}"));
    for command in ["check", "replay"] {
        run(&feed, &[command]).await.assert(1, &["is part of a sharded cluster", "mongos"]);
    }
}
