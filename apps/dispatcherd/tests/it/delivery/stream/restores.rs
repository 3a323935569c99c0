//! A restore of either server loses nothing.

use bson::doc;
use dispatcher_testkit::{Daemon, Feed, Ledger, Mongo, MongoOptions, Rabbit, RabbitOptions};
use futures_util::future::join_all;

use super::{Stream, shared_feed};
use crate::delivery::{Mode, insert_many, stop};
use crate::program::run;

const BACKED_UP: usize = 20;
/// How many commits reach the stream after the backup.
const UNDONE: usize = 30;

/// The checkpoint goes back with the data, so the feed finds what a crash would leave: messages
/// beyond its checkpoint. Fewer, as many or more commits then follow, and all of them are different.
#[tokio::test]
async fn commits_that_follow_a_restore_of_mongodb_are_not_taken_for_repeats() {
    let (mongo, rabbit) = tokio::join!(Mongo::start(MongoOptions::new()), Rabbit::shared());
    let cases = [
        (Mode::ChangeStream, None, UNDONE / 3),
        (Mode::ChangeStream, None, UNDONE),
        (Mode::ChangeStream, Some(3), UNDONE * 2),
        (Mode::Oplog, None, UNDONE),
    ];
    let mut feeds = join_all(cases.map(async |(mode, partitions, following)| {
        let (mut feed, ledger) = (mode.feed(&mongo, rabbit).await, Ledger::new(20));
        let stream = Stream::of(&mut feed, rabbit, partitions);
        deliver(&feed, &stream, &ledger, BACKED_UP).await;
        (feed, stream, ledger, following)
    }))
    .await;
    let backup = mongo.back_up().await;
    join_all(feeds.iter().map(|(feed, stream, ledger, _)| deliver(feed, stream, ledger, UNDONE)))
        .await;

    mongo.restore_backup(&backup).await;

    // A client that has seen the higher term refuses the restored primary.
    let client = mongo.client().await;
    join_all(feeds.iter_mut().map(async |(feed, stream, ledger, following)| {
        feed.commits = client.database(feed.database.name()).collection(feed.commits.name());
        assert_eq!(feed.commits.count_documents(doc! {}).await.unwrap(), BACKED_UP as u64);
        insert_many(feed, ledger.batch(*following)).await;
        let daemon = feed.start().await;
        stream.assert_delivered(ledger).await;
        assert!(!daemon.output().contains("already in the stream"), "{}", daemon.output());
    }))
    .await;
}

#[tokio::test]
async fn a_restored_broker_halts_the_feed_and_a_reset_sends_what_is_missing() {
    let options = RabbitOptions::new().streams();
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::start(options));
    let (mut feed, ledger) = (Mode::ChangeStream.feed(mongo, &rabbit).await, Ledger::new(5));
    let stream = Stream::of(&mut feed, &rabbit, None);
    deliver(&feed, &stream, &ledger, BACKED_UP).await;
    let backup = rabbit.back_up().await;
    deliver(&feed, &stream, &ledger, UNDONE).await;

    rabbit.restore_backup(&backup).await;

    let restored = rabbit.read_stream(&stream.name);
    assert_halts_for_a_reset(&feed, &feed.spawn()).await;
    assert_eq!(restored.wait_for(BACKED_UP).await.len(), BACKED_UP);
    let _daemon = reset(&feed).await;
    assert_eq!(ledger.assert_delivered(&restored).await.duplicated, BACKED_UP);
}

#[tokio::test]
async fn a_stream_that_is_deleted_under_a_feed_halts_it_and_a_reset_fills_a_new_one() {
    let ((feed, stream), ledger) = (shared_feed(Mode::Oplog, None).await, Ledger::new(5));
    let (rabbit, daemon) = (Rabbit::shared().await, feed.start().await);
    insert_many(&feed, ledger.batch(20)).await;
    daemon.wait_for_metric("published_total", 20.0).await;

    rabbit.client().await.delete_queue(&stream.name).await;

    insert_many(&feed, ledger.batch(20)).await;
    assert_halts_for_a_reset(&feed, &daemon).await;
    let _daemon = reset(&feed).await;
    assert_eq!(ledger.assert_delivered(&rabbit.read_stream(&stream.name)).await.duplicated, 0);
}

/// Runs the feed until `count` new commits are in the stream, and stops it.
async fn deliver(feed: &Feed, stream: &Stream, ledger: &Ledger, count: usize) {
    let daemon = feed.start().await;
    insert_many(feed, ledger.batch(count)).await;
    stream.wait_for(ledger.written()).await;
    stop(&daemon).await;
}

/// Asserts that `daemon` halts, and that a restart does not hide the cause.
async fn assert_halts_for_a_reset(feed: &Feed, daemon: &Daemon) {
    let fix = "dispatcherd checkpoint reset";
    assert_eq!(daemon.wait().await.code(), Some(1));
    assert!(daemon.output().contains(fix), "{}", daemon.output());
    run(feed, &[]).await.assert(1, &[fix, "beginning"]);
}

async fn reset(feed: &Feed) -> Daemon {
    run(feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    feed.start().await
}
