//! The replay after lost history is complete, or the feed halts.

use std::time::{Duration, SystemTime};

use bson::{Document, doc};
use dispatcher_testkit::{Commit, Consumer, Feed, Ledger, commits_collection, eventually};
use mongodb::IndexModel;
use mongodb::options::IndexOptions;

use super::{HOUR, Mode, assert_halts, insert_many, make_clustered, stop, write_backdated};
use crate::program::run;

in_both_modes!(
    commits_from_a_slow_clock_or_with_no_time_are_replayed_in_order,
    a_collection_that_was_archived_during_the_outage_halts_the_feed,
    a_deletion_does_not_overtake_its_stream,
    a_checkpoint_of_format_1_finds_its_last_commit_by_token_or_halts,
);

const CHOICES: [&str; 2] = ["checkpoint reset --to beginning", "set replay_lookback"];

/// Runs the feed until it has delivered `count` more commits, which are a day old.
async fn deliver_and_stop(feed: &Feed, ledger: &Ledger, consumer: &Consumer, count: usize) {
    let daemon = feed.start().await;
    write_backdated(feed, ledger, count, 24 * HOUR).await;
    ledger.assert_delivered(consumer).await;
    stop(&daemon).await;
}

async fn replace_index(feed: &Feed, name: &str, keys: Document, options: IndexOptions) {
    feed.commits.drop_index(name).await.unwrap();
    feed.commits
        .create_index(IndexModel::builder().keys(keys).options(options).build())
        .await
        .unwrap();
}

async fn commits_from_a_slow_clock_or_with_no_time_are_replayed_in_order(mode: Mode) {
    let (mongo, feed, rabbit) = mode.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(1), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 1).await;
    ledger.assert_delivered(&consumer).await;
    stop(&daemon).await;

    write_backdated(&feed, &ledger, 4, Duration::from_secs(12 * 60)).await;
    ledger.write(&feed.commits, 1).await;
    ledger.insert(&feed.commits, ledger.draft().without("token").without("createDateTime")).await;
    write_backdated(&feed, &ledger, 1, 9000 * HOUR).await;
    ledger.write(&feed.commits, 1).await;
    mongo.roll_oplog().await;
    let daemon = feed.start().await;

    ledger.assert_delivered(&consumer).await;
    assert_eq!(daemon.metric("replays_total").await, 1.0);
}

#[tokio::test]
async fn a_replay_costs_what_was_missed_and_sends_nothing_that_start_skipped() {
    let (mongo, mut feed, rabbit) = Mode::ChangeStream.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(50), rabbit.consume(&feed.queue));
    let old = |_| ledger.draft().at(SystemTime::now() - 100 * HOUR);
    insert_many(&feed, (0..20).map(old).map(Commit::build).collect()).await;
    stop(&feed.set("feed.start", "now").start().await).await;

    for (missed, most_repeated) in [(2500, 0), (10, 1000)] {
        write_backdated(&feed, &ledger, missed, 50 * HOUR).await;
        mongo.roll_oplog().await;
        let daemon = feed.start().await;
        ledger.assert_delivered(&consumer).await;
        // The last delivered commit's own time must not drag the next window back.
        write_backdated(&feed, &ledger, 1, 200 * HOUR).await;
        let audit = ledger.assert_delivered(&consumer).await;
        assert!(audit.duplicated <= most_repeated, "{audit}");
        assert_eq!(daemon.metric("replays_total").await, 1.0);
        stop(&daemon).await;
    }
}

async fn a_collection_that_was_archived_during_the_outage_halts_the_feed(mode: Mode) {
    let (mongo, mut feed, rabbit) = mode.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(12), rabbit.consume(&feed.queue));
    stop(&feed.start().await).await;
    ledger.write(&feed.commits, 12).await;
    let (from, to) = (feed.commits.namespace(), format!("{}.commits_2026", feed.database.name()));
    mongo.admin(doc! { "renameCollection": from.to_string(), "to": to }).await;
    commits_collection(&feed.database, feed.commits.name()).await;
    mongo.roll_oplog().await;

    // A window is a choice about clocks, and not about which collection to read.
    feed.set("feed.replay_lookback", "1h");
    assert_halts(&feed, &["not the collection that the position belongs to", "commits_2026"]).await;

    run(&feed, &["replay", "--collection", "commits_2026"]).await.assert(0, &[]);
    run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    let _daemon = feed.start().await;
    ledger.write(&feed.commits, 1).await;
    ledger.assert_delivered(&consumer).await;
}

async fn a_deletion_does_not_overtake_its_stream(mode: Mode) {
    let (mongo, feed, rabbit) = mode.feed_with_small_oplog().await;
    let commit = |n| Commit::new("s", n).set("id", format!("c{n}")).build();
    stop(&feed.start().await).await;
    feed.commits.drop_index("token_1").await.unwrap();
    insert_many(&feed, vec![commit(0), commit(1)]).await;
    mongo.roll_oplog().await;
    run(&feed, &[]).await.assert(1, &["createIndex"]);

    insert_many(&feed, vec![commit(2), commit(3)]).await;
    feed.commits.delete_many(doc! { "streamId": "s" }).await.unwrap();
    let deletion = Commit::new("s", 0).set("id", "deletion").event_type("$stream.deleted.event");
    insert_many(&feed, vec![deletion.build(), Commit::new("other", 0).set("id", "end").build()])
        .await;
    feed.commits
        .create_index(IndexModel::builder().keys(doc! { "token": 1 }).build())
        .await
        .unwrap();
    let (_daemon, consumer) = (feed.start().await, rabbit.consume(&feed.queue));

    let ids = eventually("the live history", async || {
        Some(consumer.ids())
            .filter(|ids| ids.ends_with(&["deletion", "end"].map(String::from)) && ids.len() > 2)
    });
    let mut ids = ids.await;
    ids.retain(|id| id != "end");
    assert_eq!(ids, ["c2", "c3", "deletion"]);
}

async fn a_checkpoint_of_format_1_finds_its_last_commit_by_token_or_halts(mode: Mode) {
    let (mongo, feed, rabbit) = mode.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(2), rabbit.consume(&feed.queue));
    let (checkpoints, all) = (feed.checkpoints(), Document::new());
    deliver_and_stop(&feed, &ledger, &consumer, 3).await;
    let to_format_1 = doc! {
        "$set": { "dispatcherd.format": 1, "dispatcherd.state.format": 1 },
        "$unset": { "dispatcherd.state.progress.history": 1, "dispatcherd.state.extensions": 1 },
    };
    checkpoints.update_one(all.clone(), to_format_1).await.unwrap();
    let whole = feed.checkpoint().await;
    write_backdated(&feed, &ledger, 3, 48 * HOUR).await;
    mongo.roll_oplog().await;

    let no_token =
        doc! { "$set": { "lastCommitToken": null, "dispatcherd.state.lastToken": null } };
    checkpoints.update_one(all.clone(), no_token).await.unwrap();
    assert_halts(&feed, &CHOICES).await;

    checkpoints.replace_one(all, whole).await.unwrap();
    let _daemon = feed.start().await;
    ledger.assert_delivered(&consumer).await;
}

#[tokio::test]
async fn a_clustered_collection_halts_with_the_choices_and_a_written_lookback_is_one() {
    let (mongo, mut feed, rabbit) = Mode::ChangeStream.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(2), rabbit.consume(&feed.queue));
    make_clustered(&feed).await;
    commits_collection(&feed.database, feed.commits.name()).await;
    deliver_and_stop(&feed, &ledger, &consumer, 3).await;
    ledger.write(&feed.commits, 3).await;
    mongo.roll_oplog().await;

    assert_halts(&feed, &[&["is clustered"], &CHOICES[..]].concat()).await;
    assert_eq!(consumer.count(), 3);

    let _daemon = feed.set("feed.replay_lookback", "5m").start().await;
    ledger.assert_delivered(&consumer).await;
}

#[tokio::test]
async fn an_index_that_leaves_commits_out_halts_every_replay() {
    let partial = || {
        IndexOptions::builder().partial_filter_expression(doc! { "isDispatched": false }).build()
    };
    for (name, keys, options, flaw) in [
        ("token_1", doc! { "token": 1 }, partial(), "partial"),
        ("createDateTime_1", doc! { "createDateTime": 1 }, partial(), "partial"),
        (
            "streamId_1_commitSequence_1",
            doc! { "streamId": 1, "commitSequence": 1 },
            partial(),
            "partial",
        ),
        (
            "createDateTime_1",
            doc! { "createDateTime": 1 },
            IndexOptions::builder().sparse(true).build(),
            "sparse",
        ),
    ] {
        let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
        replace_index(&feed, name, keys, options).await;
        let hidden = Commit::new("s", 1).set("isDispatched", true);
        let undated = Commit::new("s", 2).without("token").without("createDateTime");
        insert_many(&feed, [Commit::new("s", 0), hidden, undated].map(Commit::build).to_vec())
            .await;
        let texts = [&*format!("its index {name:?} is {flaw}"), "createIndex", "_replay'"];

        assert_halts(feed.set("feed.start", "beginning"), &texts).await;
        run(&feed, &["replay"]).await.assert(1, &texts);
        if name.starts_with("streamId") {
            run(&feed, &["replay", "--stream=s"]).await.assert(1, &texts);
        }
        assert_eq!(rabbit.client().await.count(&feed.queue).await, 0);
    }
}
