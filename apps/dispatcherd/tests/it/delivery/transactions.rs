//! Inserts that the oplog holds inside other entries.

use bson::{Document, doc};
use dispatcher_testkit::{Feed, Ledger, Mongo, MongoOptions, Rabbit};
use mongodb::ClientSession;

use super::{Mode, SHORT_LEASE, insert_many, limit_queue, oplog, stop};

in_every_mode!(
    transactions_of_every_shape_arrive_once_they_commit,
    a_batched_insert_arrives_whole,
    a_kill_inside_one_oplog_entry_loses_none_of_it,
);

async fn transactions_of_every_shape_arrive_once_they_commit(mode: Mode) {
    let split = "--setParameter=maxNumberOfTransactionOperationsInSingleOplogEntry=10";
    let mongo = Mongo::start(MongoOptions::new().test_commands().arg(split)).await;
    let rabbit = Rabbit::shared().await;
    let feed = mode.feed(&mongo, rabbit).await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let unrecorded = |count| (0..count).map(|_| ledger.draft().build()).collect();
    let others = feed.database.collection::<Document>("others");
    others.insert_one(doc! {}).await.unwrap();
    let daemon = feed.start().await;

    begin(&feed, ledger.batch(3)).await.commit_transaction().await.unwrap();
    begin(&feed, unrecorded(25)).await.abort_transaction().await.unwrap();

    // It spans entries, and the last of them hold none of the commits.
    let mut long = begin(&feed, ledger.batch(25)).await;
    others.insert_many(vec![doc! {}; 25]).session(&mut long).await.unwrap();
    long.commit_transaction().await.unwrap();

    let mut aborted = begin(&feed, unrecorded(15)).await;
    admin(&mut aborted, doc! { "prepareTransaction": 1 }).await;
    admin(&mut aborted, doc! { "abortTransaction": 1 }).await;
    ledger.write(&feed.commits, 1).await;
    feed.assert_delivered(&ledger, &consumer).await;

    // The checkpoint passes its entries while it is prepared, and it commits after a restart.
    let waiting = Ledger::new(1);
    let late: Vec<_> = (0..15).map(|_| waiting.draft().set("streamId", "prepared")).collect();
    let mut prepared =
        begin(&feed, late.iter().map(|commit| commit.clone().build()).collect()).await;
    let time =
        admin(&mut prepared, doc! { "prepareTransaction": 1 }).await.remove("prepareTimestamp");
    ledger.write(&feed.commits, 1).await;
    feed.assert_delivered(&ledger, &consumer).await;
    stop(&daemon).await;
    let _daemon = feed.start().await;
    late.into_iter().for_each(|commit| drop(ledger.record(commit)));
    admin(&mut prepared, doc! { "commitTransaction": 1, "commitTimestamp": time }).await;
    ledger.write(&feed.commits, 1).await;

    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
    for shape in ["o.partialTxn", "o.prepare", "o.commitTransaction", "o.abortTransaction"] {
        let found = oplog(&feed).find_one(doc! { shape: { "$exists": true } }).await.unwrap();
        assert!(found.is_some(), "the oplog has no {shape}");
    }
}

async fn a_batched_insert_arrives_whole(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(50), rabbit.consume(&feed.queue));
    let _daemon = feed.start().await;

    insert_many(&feed, ledger.batch(1015)).await;

    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
    let build = Mongo::shared().await.admin(doc! { "buildInfo": 1 }).await;
    if build.get_array("versionArray").unwrap()[0].as_i32().unwrap() >= 8 {
        let batched = doc! { "o.applyOps.ns": feed.commits.namespace().to_string() };
        assert!(
            oplog(&feed).find_one(batched).sort(doc! { "$natural": -1 }).await.unwrap().is_some()
        );
    }
}

async fn a_kill_inside_one_oplog_entry_loses_none_of_it(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    limit_queue(&feed, rabbit, 100).await;
    let (ledger, daemon) = (Ledger::new(50), feed.set("lease.ttl", SHORT_LEASE).start().await);
    ledger.write(&feed.commits, 10).await;
    begin(&feed, ledger.batch(400)).await.commit_transaction().await.unwrap();
    // By then it has had every chance to save a position inside the entry.
    daemon.wait_until_unready("stalled: the broker refuses").await;
    assert_eq!(daemon.metric("published_total").await, 100.0);

    daemon.kill().await;
    let _daemon = feed.spawn();

    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
}

/// An open transaction that has inserted `commits`.
async fn begin(feed: &Feed, commits: Vec<Document>) -> ClientSession {
    let mut session = feed.database.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    feed.commits.insert_many(commits).session(&mut session).await.unwrap();
    session
}

/// Runs a step of two-phase commit, as a shard's coordinator would.
async fn admin(session: &mut ClientSession, mut command: Document) -> Document {
    command.insert("writeConcern", doc! { "w": "majority" });
    session.client().database("admin").run_command(command).session(session).await.unwrap()
}
