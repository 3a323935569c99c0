//! The collection goes away and comes back.

use bson::doc;
use dispatcher_testkit::{Feed, Ledger};

use super::{Mode, assert_halts, stop};
use crate::program::run;

in_every_mode!(
    a_drop_is_logged_and_survived,
    a_rename_is_logged_and_survived,
    a_dropped_database_is_logged_and_survived,
);
in_both_modes!(a_collection_replaced_by_out_halts_the_feed_until_the_operator_chooses,);

async fn a_drop_is_logged_and_survived(mode: Mode) {
    survive(mode, "a drop affected", async |feed| feed.commits.drop().await.unwrap()).await;
}

async fn a_rename_is_logged_and_survived(mode: Mode) {
    survive(mode, "a rename affected", async |feed| {
        let (from, to) = (feed.commits.namespace(), format!("{}.archive", feed.database.name()));
        let rename = doc! { "renameCollection": from.to_string(), "to": to, "dropTarget": true };
        feed.database.client().database("admin").run_command(rename).await.unwrap();
        // It is no longer the feed's collection.
        let archive = feed.database.collection("archive");
        archive.insert_one(dispatcher_testkit::Commit::new("archived", 0).build()).await.unwrap();
    })
    .await;
}

async fn a_dropped_database_is_logged_and_survived(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;

    ledger.write(&feed.commits, 20).await;
    feed.database.drop().await.unwrap();
    ledger.write(&feed.commits, 20).await;
    feed.assert_delivered(&ledger, &consumer).await;
    daemon.wait_for_output("a drop affected").await;

    // The running daemon wrote its checkpoint back.
    stop(&daemon).await;
    ledger.write(&feed.commits, 20).await;
    let daemon = feed.start().await;
    feed.assert_delivered(&ledger, &consumer).await;
    assert!(daemon.output().contains("resumed"));
}

async fn a_collection_replaced_by_out_halts_the_feed_until_the_operator_chooses(mode: Mode) {
    let (mongo, feed, rabbit) = mode.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 20).await;
    let legacy: Vec<_> = (0..13).map(|_| ledger.draft()).collect();
    let stored = legacy[..12].iter().map(|commit| commit.clone().build());
    feed.database.collection("legacy").insert_many(stored).await.unwrap();

    let pipeline = [doc! { "$unionWith": "legacy" }, doc! { "$out": feed.commits.name() }];
    feed.commits.aggregate(pipeline).await.unwrap();
    feed.commits.insert_one(legacy[12].clone().build()).await.unwrap();

    assert_eq!(daemon.wait().await.code(), Some(1));
    ledger.assert_delivered(&consumer).await;
    let texts = ["a rename or $out replaced it", "checkpoint reset --to beginning"];
    assert_halts(&feed, &texts).await;
    mongo.roll_oplog().await;
    assert_halts(&feed, &texts).await;

    legacy.into_iter().for_each(|commit| drop(ledger.record(commit)));
    run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    let _daemon = feed.start().await;
    ledger.assert_delivered(&consumer).await;
}

/// Makes `change` between two runs of commits, first under a running daemon and then a stopped one.
async fn survive(mode: Mode, logged: &str, change: impl AsyncFn(&Feed)) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let write_around_the_change = async || {
        ledger.write(&feed.commits, 20).await;
        change(&feed).await;
        ledger.write(&feed.commits, 20).await;
    };

    let daemon = feed.start().await;
    write_around_the_change().await;
    feed.assert_delivered(&ledger, &consumer).await;
    daemon.wait_for_output(logged).await;
    stop(&daemon).await;

    write_around_the_change().await;
    let daemon = feed.start().await;
    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
    daemon.wait_for_output(logged).await;
}
