//! The collection goes away and comes back.

use bson::doc;
use dispatcher_testkit::{Feed, Ledger};

use super::{Mode, insert_many, stop};

in_both_modes!(
    a_drop_is_logged_and_survived,
    a_rename_is_logged_and_survived,
    a_dropped_database_is_logged_and_survived,
);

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
    ledger.assert_delivered(&consumer).await;
    daemon.wait_for_output("a drop affected").await;

    // The running daemon wrote its checkpoint back.
    stop(&daemon).await;
    ledger.write(&feed.commits, 20).await;
    let daemon = feed.start().await;
    ledger.assert_delivered(&consumer).await;

    // A stopped one cannot, so its next run is a first run, which `start` governs.
    stop(&daemon).await;
    feed.database.drop().await.unwrap();
    dispatcher_testkit::commits_collection(&feed.database, feed.commits.name()).await;
    insert_many(&feed, ledger.batch(20)).await;
    let daemon = feed.clone().set("feed.start", "beginning").start().await;
    ledger.assert_delivered(&consumer).await;
    assert!(daemon.output().contains("started"));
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
    ledger.assert_delivered(&consumer).await;
    daemon.wait_for_output(logged).await;
    stop(&daemon).await;

    write_around_the_change().await;
    let daemon = feed.start().await;
    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
    daemon.wait_for_output(logged).await;
}
