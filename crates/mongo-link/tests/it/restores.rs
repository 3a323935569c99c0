//! Change streams across a restore whose clock is behind.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::ClusterTime;
use dispatcher_mongo_link::{Cursor, LastEvent, MongoLink, Scope, WriteWatcher, Writes};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};

const HOUR: Duration = Duration::from_secs(3600);

fn scope(number: usize) -> Scope {
    ("shop".to_owned(), Some(format!("c{number}")))
}

/// A client that has seen a later time would pass it on to the restored server.
async fn insert(mongo: &Mongo, collection: &str) -> ClusterTime {
    let orders = mongo.client().await.database("shop").collection::<Document>(collection);
    orders.insert_one(doc! {}).await.unwrap();
    mongo.advance_clock(Duration::ZERO).await.into()
}

async fn writes_since(link: &MongoLink, from: ClusterTime) -> Option<Writes> {
    Some(link.wait_for_write(&scope(0), link.watcher_generation()?, from, Duration::ZERO).await)
}

async fn wait_until_quiet(link: &MongoLink, from: ClusterTime, until: ClusterTime) {
    eventually("the watcher to pass the time", async || match writes_since(link, from).await {
        Some(Writes::NoneBefore(time)) if time >= until => Ok(()),
        other => Err(other),
    })
    .await;
}

async fn assert_a_write_before_the_watchers_time_is_seen(kept_event: bool, undone_event: bool) {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let proxy = mongo.proxy();
    let link = MongoLink::from_uri(&(mongo.uri_via(&proxy) + "&serverSelectionTimeoutMS=500"));
    let link = link.unwrap();
    let mut watcher = WriteWatcher::new(&link);
    // With fewer scopes, a watcher that seems to lag would skip to the present.
    watcher.watch(&BTreeSet::from_iter((0..41).map(scope)), None);
    eventually("the watcher", async || link.watcher_generation()).await;
    if kept_event {
        insert(&mongo, "c1").await;
    }
    let position = mongo.advance_clock(Duration::from_secs(1)).await.into();
    let backup = mongo.back_up().await;

    let mut later = mongo.advance_clock(HOUR).await.into();
    if undone_event {
        later = insert(&mongo, "c1").await;
    }
    // The link has then connected again, and has read all there is.
    wait_until_quiet(&link, position, later).await;

    proxy.refuse();
    mongo.restore_backup(&backup).await;
    let written_by = insert(&mongo, "c0").await;
    assert!(written_by < later, "{written_by:?} is not before {later:?}");
    mongo.advance_clock(2 * HOUR).await;
    eventually("the interruption", async || link.watcher_generation().is_none()).await;
    proxy.heal();

    let seen =
        eventually("the watcher's answer", async || match writes_since(&link, position).await {
            Some(Writes::NoneBefore(time)) if time <= written_by => None,
            answer => answer,
        });
    let seen = seen.await;
    assert!(matches!(seen, Writes::From(time) if time <= written_by), "{seen:?}");
}

#[tokio::test]
async fn a_restore_that_undoes_the_last_event_hides_no_write() {
    assert_a_write_before_the_watchers_time_is_seen(true, true).await;
}

#[tokio::test]
async fn a_restore_that_undoes_only_idle_time_hides_no_write() {
    for kept_event in [true, false] {
        assert_a_write_before_the_watchers_time_is_seen(kept_event, false).await;
    }
}

#[tokio::test]
async fn another_write_at_the_same_cluster_time_is_not_taken_for_the_last_event() {
    let database = Mongo::shared().await.database("last").await;
    let link = MongoLink::from(database.client().clone());
    for (wall_time, is_undone) in [("$wallTime".into(), false), (Bson::from(DateTime::MIN), true)] {
        let mut cursor = Cursor::new(&link, database.name(), "read".to_owned());
        let pipeline = [doc! { "$changeStream": {} }, doc! { "$set": { "wallTime": wall_time } }];
        let command = doc! { "aggregate": "orders", "pipeline": &pipeline[..], "cursor": {} };
        cursor.open(command).await.unwrap();
        let orders = database.collection::<Document>("orders");
        orders.insert_one(doc! {}).await.unwrap();
        let last = eventually("the event", async || {
            LastEvent::of(&cursor.more(1, Some(Duration::from_secs(1))).await.unwrap())
        })
        .await;
        orders.insert_one(doc! {}).await.unwrap();
        let answer = last.is_undone(cursor.sibling(), "orders".into(), doc! {}).await;
        assert_eq!(answer.unwrap(), is_undone);
    }
}
