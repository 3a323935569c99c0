//! Indexes that have the right keys and other options, and the fixes that are printed for them.

use std::time::{Duration, SystemTime};

use bson::{Bson, Document, doc};
use dispatcher_testkit::{Commit, Feed, Ledger, Mongo, MongoOptions, Rabbit, eventually, unique};
use futures_util::future::join_all;

use crate::mongosh::paste_fix;
use crate::program::{DISPATCHERD, run, shared_feed};

const STREAM: &str = "streamId_1_commitSequence_1";

fn stream_keys() -> Document {
    doc! { "streamId": 1, "commitSequence": 1 }
}

fn ignoring_case() -> Document {
    doc! { "locale": "en", "strength": 2 }
}

/// Drops the indexes of these names, and creates those with these specifications.
async fn change_indexes(feed: &Feed, dropped: &[&str], created: &[Document]) {
    for name in dropped {
        feed.commits.drop_index(*name).await.unwrap();
    }
    for index in created {
        let create = doc! { "createIndexes": feed.commits.name(), "indexes": [index] };
        feed.database.run_command(create).await.unwrap();
    }
}

async fn hide(feed: &Feed, name: &str) {
    let hide = doc! { "collMod": feed.commits.name(), "index": { "name": name, "hidden": true } };
    feed.database.run_command(hide).await.unwrap();
}

/// Stores ten commits whose clocks run backwards, so that only the streams' index can order them.
async fn write_backwards(feed: &Feed) -> Ledger {
    let (ledger, now) = (Ledger::new(2), SystemTime::now());
    let commit = |n| ledger.record(ledger.draft().at(now - Duration::from_secs(n)));
    feed.commits.insert_many((0..10).map(commit)).await.unwrap();
    ledger
}

async fn assert_replayed(feed: &Feed, ledger: &Ledger) {
    run(feed, &["replay"]).await.assert(0, &["Published 10 messages"]);
    ledger.assert_delivered(&Rabbit::shared().await.consume(&feed.queue)).await;
}

/// A feed whose user has what the docs list for every feed, and `changeStream`.
pub(crate) async fn narrow_feed(mongo: &Mongo) -> Feed {
    let mut feed = Feed::create(DISPATCHERD, mongo, Rabbit::shared().await).await;
    let privilege = |database: &str, collection: &str, actions: &[&str]| {
        doc! { "resource": { "db": database, "collection": collection }, "actions": actions }
    };
    let (database, name) = (feed.database.name(), unique("narrow"));
    let privileges = vec![
        privilege(database, feed.commits.name(), &["find", "changeStream"]),
        privilege(database, "tw_dispatcher_state", &["find", "insert", "update"]),
        privilege("local", "oplog.rs", &["find"]),
    ];
    mongo.admin(doc! { "createRole": &name, "privileges": privileges, "roles": [] }).await;
    mongo.admin(doc! { "createUser": &name, "pwd": "secret", "roles": [&name] }).await;
    feed.set("mongodb.uri", mongo.uri_as(&name, "secret"));
    feed
}

#[tokio::test]
async fn a_second_index_with_the_same_keys_stops_no_replay() {
    let (mut feed, rabbit) = shared_feed().await;
    let second = doc! { "key": stream_keys(), "name": "ci", "collation": ignoring_case() };
    change_indexes(&feed, &[], &[second]).await;
    let ledger = write_backwards(&feed).await;

    run(&feed, &["check"]).await.assert(0, &["the collection has the indexes that a replay needs"]);
    run(&feed, &["replay"]).await.assert(0, &["Published 10 messages"]);
    assert_eq!(rabbit.client().await.drain(&feed.queue).await.len(), 10);
    let _daemon = feed.set("feed.start", "beginning").start().await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}

#[tokio::test]
async fn descending_indexes_serve_a_replay() {
    let (feed, _) = shared_feed().await;
    let descending = [
        doc! { "key": { "token": -1 }, "name": "a" },
        doc! { "key": { "createDateTime": -1 }, "name": "b" },
        doc! { "key": { "streamId": 1, "commitSequence": -1 }, "name": "c" },
    ];
    change_indexes(&feed, &["token_1", "createDateTime_1", STREAM], &descending).await;
    assert_replayed(&feed, &write_backwards(&feed).await).await;
}

#[tokio::test]
async fn a_hidden_index_is_named_and_its_fix_works() {
    let (feed, _) = shared_feed().await;
    let ledger = write_backwards(&feed).await;
    hide(&feed, "token_1").await;

    let texts = ["its index \"token_1\" is hidden", "unhideIndex('token_1')"];
    run(&feed, &["replay"]).await.assert(1, &texts);
    paste_fix(Mongo::shared().await, &run(&feed, &["check"]).await.assert(1, &texts).stdout).await;
    assert_replayed(&feed, &ledger).await;
}

#[tokio::test]
async fn one_fix_mends_every_unfit_index_and_drops_none() {
    let (mut feed, _) = shared_feed().await;
    let unfit = [
        doc! { "key": { "token": 1 }, "name": "token_1", "partialFilterExpression": { "a": 1 } },
        doc! { "key": { "createDateTime": 1 }, "name": "createDateTime_1", "sparse": true },
        doc! { "key": stream_keys(), "name": STREAM, "collation": ignoring_case() },
    ];
    change_indexes(&feed, &["token_1", "createDateTime_1", STREAM], &unfit).await;
    let ledger = write_backwards(&feed).await;
    let (database, odd) = (feed.database.name().to_owned(), "it's \"odd\" \\ name");
    let (from, to) = (feed.commits.namespace().to_string(), format!("{database}.{odd}"));
    let mongo = Mongo::shared().await;
    mongo.admin(doc! { "renameCollection": from, "to": to }).await;

    let ran = run(feed.set("feed.collection", odd), &["check"]).await;
    paste_fix(mongo, &ran.assert(1, &["is partial", "is sparse", "has a collation"]).stdout).await;

    assert_replayed(&feed, &ledger).await;
    let indexes = feed.database.collection::<Document>(odd).list_index_names().await.unwrap();
    assert_eq!(indexes.len(), 8);
}

#[tokio::test]
async fn a_store_with_no_token_index_is_warned_of_at_the_start_and_goes_live() {
    let (feed, rabbit) = shared_feed().await;
    change_indexes(&feed, &["token_1"], &[]).await;

    let (daemon, ledger) = (feed.start().await, Ledger::new(1));
    ledger.write(&feed.commits, 2).await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    daemon.terminate().await;

    assert_eq!(daemon.stderr().matches("a replay would halt").count(), 1, "{}", daemon.stderr());
    paste_fix(Mongo::shared().await, &daemon.stderr()).await;
    run(&feed, &["check"]).await.assert(0, &["the collection has the indexes that a replay needs"]);
}

#[tokio::test]
async fn a_collation_of_the_collection_does_not_mix_streams_that_its_index_tells_apart() {
    let (feed, rabbit) = shared_feed().await;
    feed.commits.drop().await.unwrap();
    let create = doc! { "create": feed.commits.name(), "collation": ignoring_case() };
    feed.database.run_command(create).await.unwrap();
    let indexes = [
        doc! { "key": { "token": 1 }, "name": "a" },
        doc! { "key": { "createDateTime": 1 }, "name": "b" },
        doc! { "key": stream_keys(), "name": "c", "unique": true, "collation": { "locale": "simple" } },
    ];
    change_indexes(&feed, &[], &indexes).await;
    store_in_time_order(&feed, [("A", 0), ("a", 1), ("a", 0)].map(|(id, n)| (id.into(), n))).await;

    for (args, expected) in
        [(&["replay"][..], &["c0", "c2", "c1"][..]), (&["replay", "--stream=a"], &["c2", "c1"])]
    {
        run(&feed, args).await.assert(0, &[]);
        assert_eq!(drained_ids(&feed, rabbit).await, expected);
    }
}

#[tokio::test]
async fn a_stream_whose_id_is_a_document_is_replayed_in_order() {
    let (feed, rabbit) = shared_feed().await;
    store_in_time_order(&feed, [2, 1, 0].map(|n| (doc! { "order": 1 }.into(), n))).await;
    run(&feed, &["replay"]).await.assert(0, &[]);
    assert_eq!(drained_ids(&feed, rabbit).await, ["c2", "c1", "c0"]);
}

/// Stores commits with the ids `c0`, `c1` and so on, a second apart.
async fn store_in_time_order(feed: &Feed, commits: [(Bson, i32); 3]) {
    let commits = (0..).zip(commits).map(|(n, (stream, sequence))| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1000 + n);
        Commit::new(stream, sequence).set("id", format!("c{n}")).at(time).build()
    });
    feed.commits.insert_many(commits).await.unwrap();
}

async fn drained_ids(feed: &Feed, rabbit: &Rabbit) -> Vec<String> {
    let messages = rabbit.client().await.drain(&feed.queue).await;
    messages.iter().map(|message| message.id().to_owned()).collect()
}

#[tokio::test]
async fn an_array_of_tokens_hides_no_commit_from_a_replay() {
    let (feed, _) = shared_feed().await;
    let ledger = Ledger::new(2);
    ledger.write(&feed.commits, 9).await;
    let highest = bson::Uuid::from_bytes([0xf0; 16]);
    ledger.insert(&feed.commits, ledger.draft().set("token", vec![highest])).await;
    assert_replayed(&feed, &ledger).await;
}

#[tokio::test]
async fn a_user_who_may_not_list_indexes_gets_the_right_one_or_a_fix_that_works() {
    let mongo = &Mongo::start(MongoOptions::new().auth().test_commands()).await;
    let partial =
        doc! { "key": { "token": 1 }, "name": "p", "partialFilterExpression": { "a": 1 } };
    let collated = doc! { "key": stream_keys(), "name": "ci", "collation": ignoring_case() };
    let own_names = [
        partial.clone(),
        collated.clone(),
        doc! { "key": { "token": 1 }, "name": "by_token", "sparse": true },
        doc! { "key": stream_keys(), "name": "by_stream", "unique": true },
    ];
    let cases: [(&[&str], &[Document], _, _); 5] = [
        (&["token_1", STREAM], &own_names, None, None),
        (&[], &[], Some("token_1"), Some("hidden")),
        (&["token_1", STREAM], &[], None, Some("it has no index")),
        (&["token_1"], &[partial], None, Some("is partial")),
        (&[], &[collated], Some(STREAM), Some("has a collation")),
    ];
    join_all(cases.map(async |(dropped, created, hidden, cause)| {
        let feed = narrow_feed(mongo).await;
        change_indexes(&feed, dropped, created).await;
        let ledger = write_backwards(&feed).await;
        if let Some(name) = hidden {
            hide(&feed, name).await;
        }
        if let Some(cause) = cause {
            paste_fix(mongo, &run(&feed, &["check"]).await.assert(1, &[cause]).stdout).await;
        }
        run(&feed, &["check"]).await.assert(0, &["a TTL index cannot be seen without listIndexes"]);
        assert_replayed(&feed, &ledger).await;
    }))
    .await;
}

#[tokio::test]
async fn an_index_build_is_waited_for_and_a_ban_on_table_scans_is_not() {
    let (mongo, rabbit) =
        tokio::join!(Mongo::start(MongoOptions::new().test_commands()), Rabbit::shared());
    let mut feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
    let ledger = write_backwards(&feed).await;
    change_indexes(&feed, &["token_1"], &[]).await;
    let hold = |mode| doc! { "configureFailPoint": "hangAfterStartingIndexBuild", "mode": mode };
    mongo.admin(hold("alwaysOn")).await;
    feed.set("feed.start", "beginning");

    let index = [doc! { "key": { "token": 1 }, "name": "token_1" }];
    let watch = async {
        eventually("the build to begin", async || {
            feed.commits.list_index_names().await.unwrap().contains(&"token_1".to_owned())
        })
        .await;
        let daemon = feed.spawn();
        daemon.wait_for_output("its index \"token_1\" is still being built").await;
        assert!(daemon.readiness().await.is_err());
        mongo.admin(hold("off")).await;
        ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    };
    tokio::join!(change_indexes(&feed, &[], &index), watch);

    mongo.admin(doc! { "setParameter": 1, "notablescan": true }).await;
    feed.set("feed.start", "").set("feed.checkpoint_key", "new");
    paste_fix(&mongo, &run(&feed, &[]).await.assert(1, &["notablescan"]).stderr).await;
    run(&feed, &["check"]).await.assert(0, &[]);

    mongo.admin(doc! { "setParameter": 1, "requireApiVersion": true }).await;
    run(&feed, &["check"]).await.assert(1, &["turn off the server's requireApiVersion"]);
}

/// The replay's boundary, and so its snapshot, is from when the index was still partial.
pub(crate) async fn assert_a_replaced_index_is_not_used(feed: &Feed) {
    let mut feed = feed.clone();
    let partial =
        doc! { "key": { "token": 1 }, "name": "token_1", "partialFilterExpression": { "a": 1 } };
    change_indexes(&feed, &["token_1"], &[partial]).await;
    let ledger = write_backwards(&feed).await;
    run(feed.set("feed.start", "beginning"), &[]).await.assert(1, &["is partial"]);
    assert!(feed.checkpoint().await.to_string().contains("replay"));

    change_indexes(&feed, &["token_1"], &[doc! { "key": { "token": 1 }, "name": "token_1" }]).await;
    let _daemon = feed.start().await;

    ledger.assert_delivered(&Rabbit::shared().await.consume(&feed.queue)).await;
}

#[tokio::test]
async fn a_replay_does_not_use_the_partial_index_that_its_snapshot_still_has() {
    assert_a_replaced_index_is_not_used(&shared_feed().await.0).await;
}
