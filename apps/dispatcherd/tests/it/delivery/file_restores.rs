//! A restore from files under a running feed. The restored server accepts the feed's resume token,
//! although it has new commits with earlier cluster times.

use std::time::Duration;

use bson::{Document, Timestamp, doc};
use dispatcher_testkit::{Daemon, Feed, Ledger, Mongo, MongoOptions, Rabbit, Signal, eventually};
use mongodb::Database;

use super::Mode;

const HOUR: Duration = Duration::from_secs(3600);
const CHECKPOINT_RESTORED: &str = "has gone back to an earlier state";

/// A client that has seen the later time would pass it on to the restored server.
async fn database(mongo: &Mongo, feed: &Feed) -> Database {
    mongo.client().await.database(feed.database.name())
}

async fn wait_for_checkpoint_at(mongo: &Mongo, feed: &Feed, time: Timestamp) {
    let checkpoints = database(mongo, feed).await.collection::<Document>(feed.checkpoints().name());
    let is_there = doc! { "dispatcherd.state.progress.time.seconds": { "$gte": time.time } };
    eventually("a checkpoint at the later time", async || {
        checkpoints.find_one(is_there.clone()).await.unwrap()
    })
    .await;
}

/// Of three reads, the second began after this call, and the feed has its reply.
async fn wait_for_idle_reads(mongo: &Mongo, feed: &Feed) {
    let database = database(mongo, feed).await;
    database.run_command(doc! { "profile": 2 }).await.unwrap();
    let profile = database.collection::<Document>("system.profile");
    eventually("three reads", async || {
        profile.count_documents(doc! { "op": "getmore" }).await.unwrap() >= 3
    })
    .await;
}

/// After the backup the feed reads on to a time an hour later, and delivers `undone` commits there.
/// `saves` says whether it saves its checkpoint meanwhile. Returns once all commits have arrived.
async fn deliver_across_a_restore(mode: Mode, saves: bool, undone: usize) -> (Mongo, Feed, Daemon) {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let rabbit = Rabbit::shared().await;
    let mut feed = mode.feed(&mongo, rabbit).await;
    if !saves {
        feed.set("feed.checkpoint_interval", "1h");
    }
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    let write = async |count| {
        ledger.write(&database(&mongo, &feed).await.collection(feed.commits.name()), count).await;
    };
    let daemon = feed.start().await;
    write(10).await;
    ledger.assert_delivered(&consumer).await;
    let backup = mongo.back_up().await;

    let position = mongo.advance_clock(HOUR).await;
    write(undone).await;
    ledger.assert_delivered(&consumer).await;
    if saves {
        wait_for_checkpoint_at(&mongo, &feed, position).await;
    } else if undone == 0 {
        wait_for_idle_reads(&mongo, &feed).await;
    }

    daemon.signal(Signal::SIGSTOP);
    mongo.restore_backup(&backup).await;
    write(10).await;
    let written_by = mongo.advance_clock(Duration::ZERO).await;
    assert!(written_by < position, "{written_by} is not before {position}");
    mongo.advance_clock(2 * HOUR).await;
    daemon.signal(Signal::SIGCONT);

    ledger.assert_delivered(&consumer).await;
    (mongo, feed, daemon)
}

async fn assert_goes_on_from_the_restored_checkpoint(mode: Mode, undone: usize) {
    let (_mongo, _feed, daemon) = deliver_across_a_restore(mode, true, undone).await;
    daemon.wait_for_output(CHECKPOINT_RESTORED).await;
    assert_eq!(daemon.metric("replays_total").await, 0.0, "{}", daemon.output());
}

#[tokio::test]
async fn an_idle_feed_goes_on_from_its_restored_checkpoint() {
    assert_goes_on_from_the_restored_checkpoint(Mode::ChangeStream, 0).await;
}

#[tokio::test]
async fn a_restored_checkpoint_spares_the_replay_for_undone_commits() {
    assert_goes_on_from_the_restored_checkpoint(Mode::ChangeStream, 10).await;
    assert_goes_on_from_the_restored_checkpoint(Mode::Oplog, 10).await;
}

#[tokio::test]
async fn an_idle_feed_that_has_not_saved_since_the_backup_reads_the_idle_time_again() {
    let (_mongo, _feed, daemon) = deliver_across_a_restore(Mode::ChangeStream, false, 0).await;
    assert!(!daemon.output().contains(CHECKPOINT_RESTORED), "{}", daemon.output());
    assert_eq!(daemon.metric("replays_total").await, 0.0, "{}", daemon.output());
}

#[tokio::test]
async fn a_feed_that_has_not_saved_since_the_backup_misses_its_last_commit_and_replays() {
    for mode in [Mode::ChangeStream, Mode::Oplog] {
        let (_mongo, _feed, daemon) = deliver_across_a_restore(mode, false, 10).await;
        assert!(!daemon.output().contains(CHECKPOINT_RESTORED), "{}", daemon.output());
        assert_eq!(daemon.metric("replays_total").await, 1.0, "{}", daemon.output());
    }
}
