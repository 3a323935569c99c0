//! What the inbox verifies of a collection and its indexes before it uses them.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_inbox::{Error, ErrorKind, Outcome};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};
use futures_util::TryStreamExt;
use futures_util::future::join_all;

use crate::fixture::{EVENT, HOUR, Inbox, Writer, count, with};

fn create(collection: &str, options: Document) -> Document {
    with(doc! { "create": collection }, options)
}

/// An index named `theirs`, unless `options` has a name.
fn index(collection: &str, key: Document, options: Document) -> Document {
    let index = with(doc! { "key": key, "name": "theirs" }, options);
    doc! { "createIndexes": collection, "indexes": [index] }
}

/// A new inbox after `commands`, and the collection that they name.
async fn after(commands: &[Document]) -> (Inbox, &str) {
    let inbox = Inbox::new().await;
    for command in commands {
        inbox.database.run_command(command.clone()).await.unwrap();
    }
    (inbox, commands[0].values().next().unwrap().as_str().unwrap())
}

async fn start(inbox: &Inbox, collection: &str) -> Result<(), Error> {
    match collection {
        "messages" => inbox.store.ensure_indexes().await,
        "checkpoints" => inbox.checkpoints.ensure_indexes().await,
        _ => inbox.receipts.ensure_indexes().await,
    }
}

/// Makes each kind of query that the collection gets.
async fn use_fully(inbox: &Inbox, collection: &str) -> Result<(), Error> {
    let Inbox { store, checkpoints, receipts, .. } = inbox;
    match collection {
        "messages" => {
            store.append(EVENT, b"a").await?;
            store.append(EVENT, b"b").await?;
            for is_duplicate in [false, true] {
                assert_eq!(store.append_unique(EVENT, "k", b"c").await?.duplicate, is_duplicate);
            }
            store.wait(EVENT).await?;
            store.nack(&store.fetch(EVENT).await?.unwrap()).await?;
            store.complete_batch(&store.fetch_batch(EVENT, 9).await?, async |_| Ok(())).await?;
            assert_eq!(store.stats(None).await?.acked, 3);
        }
        "checkpoints" => {
            for consumer in ["a", "b", "a"] {
                checkpoints.save(EVENT, consumer, "1").await?;
            }
            assert_eq!(checkpoints.list(None).await?.len(), 2);
        }
        _ => {
            for id in ["a", "b", "a"] {
                receipts.once("c", id, |it| count(it, "n")).await?;
            }
            assert_eq!(inbox.counted("n").await, 2);
        }
    }
    Ok(())
}

async fn listed(inbox: &Inbox, collection: &str) -> Vec<Document> {
    let cursor = inbox.database.run_cursor_command(doc! { "listIndexes": collection }).await;
    cursor.unwrap().try_collect().await.unwrap()
}

fn is_unfit(outcome: &Result<(), Error>, words: &str) -> bool {
    outcome.as_ref().is_err_and(|error| {
        error.kind() == ErrorKind::Config
            && error.to_string().contains(words)
            && error.fix().is_some()
    })
}

#[tokio::test]
async fn an_unfit_collection_or_index_is_refused_at_the_start_with_the_fix() {
    let by_status =
        |options| index("messages", doc! { "event_name": 1, "status": 1, "timestamp": 1 }, options);
    let by_key = |options| index("messages", doc! { "event_name": 1, "dedup_key": 1 }, options);
    let validator = |collection, rules: Document| create(collection, doc! { "validator": rules });
    let ttl = || doc! { "expireAfterSeconds": 60 };
    let clustered = doc! { "clusteredIndex": { "key": { "_id": 1 }, "unique": true } };
    let closed = doc! { "additionalProperties": false, "properties": { "_id": {} } };
    let cases = [
        (vec![create("receipts", doc! { "viewOn": "other", "pipeline": [] })], "is a view"),
        (vec![create("receipts", doc! { "timeseries": { "timeField": "t" } })], "time series"),
        (vec![create("messages", doc! { "capped": true, "size": 4096 })], "is capped"),
        (vec![create("messages", with(clustered, ttl()))], "has a TTL"),
        (vec![validator("receipts", doc! { "$jsonSchema": { "required": ["t"] } })], "requires"),
        (vec![validator("checkpoints", doc! { "t": { "$exists": true } })], "requires"),
        (vec![validator("receipts", doc! { "$jsonSchema": closed })], "forbids the field"),
        (vec![index("messages", doc! { "timestamp": 1 }, ttl())], "TTL on the index \"theirs\""),
        (vec![index("receipts", doc! { "applied_at": -1 }, ttl())], "has a TTL"),
        (vec![index("receipts", doc! { "expires_at": 1 }, doc! { "unique": true })], "unique"),
        (vec![index("receipts", doc! { "other": 1 }, doc! { "unique": true })], "unique"),
        (vec![by_status(doc! { "unique": true })], "unique index \"theirs\""),
        (vec![by_status(doc! { "hidden": true })], "hidden"),
        (vec![by_status(doc! { "collation": { "locale": "en" } })], "has a collation"),
        (vec![by_status(doc! { "partialFilterExpression": { "status": "dead" } })], "partial"),
        (vec![by_status(doc! {}), by_status(doc! { "name": "b", "sparse": true })], "same keys"),
        (vec![by_key(doc! {})], "is not unique"),
        (vec![by_key(doc! { "unique": true, "sparse": true })], "not duplicates"),
    ];
    let wrong = join_all(cases.iter().map(async |(commands, words)| {
        let (inbox, collection) = after(commands).await;
        let outcome = start(&inbox, collection).await;
        let error = outcome.as_ref().err().map(Error::to_string);
        (!is_unfit(&outcome, words)).then(|| format!("{}: {error:?}", commands[0]))
    }));
    let wrong = Vec::from_iter(wrong.await.into_iter().flatten());
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn a_collection_or_index_that_differs_harmlessly_is_used() {
    let expiry = |options| {
        index("receipts", doc! { "expires_at": 1 }, with(doc! { "name": "expires_at_1" }, options))
    };
    let by_status =
        |options| index("messages", doc! { "event_name": 1, "status": 1, "timestamp": 1 }, options);
    let by_due_time = doc! { "event_name": 1, "due_at": 1, "timestamp": 1, "_id": 1 };
    let sparse = doc! { "name": "event_name_1_status_1_timestamp_1", "sparse": true };
    let only = |status| doc! { "partialFilterExpression": { "status": { "$eq": status } } };
    let acked_ttl = with(only("acked"), doc! { "expireAfterSeconds": 3600 });
    let pair = doc! { "event_name": 1, "consumer_id": 1 };
    let clustered = doc! { "clusteredIndex": { "key": { "_id": 1 }, "unique": true } };
    let cases = [
        vec![expiry(doc! { "expireAfterSeconds": 0 })],
        vec![expiry(doc! {})],
        vec![expiry(doc! { "expireAfterSeconds": 0, "hidden": true })],
        vec![create("receipts", clustered.clone())],
        vec![create("receipts", doc! { "validator": { "t": 1 }, "validationAction": "warn" })],
        vec![by_status(sparse.clone())],
        vec![by_status(sparse), by_status(doc! { "hidden": true })],
        vec![index("messages", by_due_time.clone(), only("pending"))],
        vec![index("messages", by_due_time, doc! { "sparse": true })],
        vec![index("messages", doc! { "timestamp": 1 }, acked_ttl)],
        vec![create("messages", clustered)],
        vec![create("messages", doc! { "validator": { "event_name": { "$in": [EVENT] } } })],
        vec![index("checkpoints", pair, doc! { "unique": true })],
    ];
    let wrong = join_all(cases.iter().map(async |commands| {
        let (inbox, collection) = after(commands).await;
        if let Err(error) = use_fully(&inbox, collection).await {
            return Some(format!("{}: {error}", commands[0]));
        }
        if collection == "receipts" {
            let indexes = listed(&inbox, collection).await;
            let with_ttl = indexes.iter().filter(|it| it.contains_key("expireAfterSeconds"));
            assert_eq!(with_ttl.count(), 1, "{indexes:?}");
        }
        // A second process finds what the first has made.
        start(&inbox, collection).await.err().map(|error| format!("{}: {error}", commands[0]))
    }));
    let wrong = Vec::from_iter(wrong.await.into_iter().flatten());
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn each_of_two_ttl_indexes_with_the_same_keys_is_changed_and_removed() {
    let ttl = |options| {
        index("messages", doc! { "acked_at": 1 }, with(doc! { "expireAfterSeconds": 5 }, options))
    };
    let (inbox, _) = after(&[ttl(doc! {}), ttl(doc! { "name": "b", "sparse": true })]).await;
    let ttls = async || {
        let indexes = listed(&inbox, "messages").await;
        Vec::from_iter(
            indexes.iter().filter_map(|it| Some(it.get("expireAfterSeconds")?.to_string())),
        )
    };
    inbox.store.clone().ttl(HOUR).ensure_indexes().await.unwrap();
    assert_eq!(ttls().await, ["3600"; 2]);
    inbox.store.remove_ttl().await.unwrap();
    assert_eq!(ttls().await, [""; 0]);
}

#[tokio::test]
async fn a_change_of_the_ttl_waits_for_an_index_build() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let inbox = Inbox::at(&mongo.uri()).await;
    inbox.append_as(Writer::Go, "a").await;
    let hang =
        |mode| doc! { "configureFailPoint": "hangAfterStartingIndexBuildUnlocked", "mode": mode };
    mongo.admin(hang("alwaysOn")).await;
    let theirs = index("messages", doc! { "acked_at": 1 }, doc! { "expireAfterSeconds": 5 });
    let build = async { inbox.database.run_command(theirs).await.unwrap() };
    let change = async {
        eventually("the build", async || listed(&inbox, "messages").await.len() == 2).await;
        inbox.store.clone().ttl(HOUR).ensure_indexes().await.unwrap();
    };
    let release = async {
        eventually("a refused change", async || inbox.sent("collMod") > 1).await;
        mongo.admin(hang("off")).await;
    };
    tokio::join!(build, change, release);
    let theirs = &listed(&inbox, "messages").await[1];
    assert_eq!(theirs.get("expireAfterSeconds").unwrap().to_string(), "3600");
}

#[tokio::test]
async fn the_indexes_are_built_while_one_member_is_down() {
    let mongo = Mongo::start(MongoOptions::new().three_nodes()).await;
    let inbox = Inbox::at(&format!("{}&w=3", mongo.uri())).await;
    // An index of an empty collection is made at once, with no vote.
    inbox.database.collection("receipts").insert_one(doc! { "_id": 1 }).await.unwrap();
    mongo.kill_node((mongo.primary().await + 1) % 3).await;

    let receipts = inbox.receipts.clone().timeout(Duration::from_secs(30));
    let outcome = receipts.once("c", "m", |it| count(it, "n")).await;
    assert_eq!(outcome.unwrap(), Outcome::Applied(()));
    receipts.ensure_indexes().await.unwrap();
    assert_eq!(listed(&inbox, "receipts").await.len(), 2);
}

#[tokio::test]
async fn only_receipts_and_checkpoints_may_be_sharded_and_only_by_id() {
    let mongo = Mongo::start(MongoOptions::new().sharded().auth()).await;
    let user = doc! { "createUser": "app", "pwd": "secret", "roles": ["readWriteAnyDatabase"] };
    mongo.admin(user).await;
    let is_old = mongo.admin(doc! { "hello": 1 }).await.get_i32("maxWireVersion").unwrap() < 22;
    let cases = [
        ("messages", None, false, None),
        ("messages", Some(doc! { "_id": "hashed" }), false, Some("is sharded")),
        ("receipts", Some(doc! { "_id": "hashed" }), false, None),
        ("receipts", Some(doc! { "_id": "hashed" }), true, is_old.then_some("has a collation")),
        ("receipts", Some(doc! { "applied_at": 1 }), true, Some("another key than _id")),
        ("checkpoints", Some(doc! { "_id": 1 }), false, None),
        ("checkpoints", Some(doc! { "event_name": 1 }), false, Some("another key than _id")),
    ];
    for (collection, key, has_collation, refusal) in cases {
        let inbox = Inbox::at(&mongo.uri_as("app", "secret")).await;
        if let Some(key) = &key {
            // A transaction that spans shards cannot create a collection.
            inbox.database.create_collection("counts").await.unwrap();
            if has_collation {
                let collation = doc! { "collation": { "locale": "en", "strength": 2 } };
                inbox.database.run_command(create(collection, collation)).await.unwrap();
            }
            let namespace = format!("{}.{collection}", inbox.database.name());
            let shard = doc! { "shardCollection": namespace, "key": key };
            mongo.admin(with(shard, doc! { "collation": { "locale": "simple" } })).await;
        }
        let outcome = start(&inbox, collection).await;
        match refusal {
            Some(words) => assert!(is_unfit(&outcome, words), "{collection} {key:?}: {outcome:?}"),
            None => outcome.and(use_fully(&inbox, collection).await).unwrap(),
        }
    }
}
