//! A feed with no checkpoint skips nothing unasked, and sends no old history unasked.

use dispatcher_testkit::{Commit, Ledger, commits_collection, unique};

use super::{HOUR, Mode, assert_halts, insert_many, stop, write_backdated};
use crate::program::run;

in_both_modes!(
    commits_from_just_before_the_first_start_are_sent,
    a_database_dropped_under_a_stopped_feed_is_sent_from_its_beginning,
);

async fn commits_from_just_before_the_first_start_are_sent(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let ledger = Ledger::new(3);
    run(&feed, &["check"]).await.assert(0, &["begins now, since nothing is stored"]);
    ledger.write(&feed.commits, 12).await;
    run(&feed, &["check"]).await.assert(0, &["begins with all stored commits"]);

    let _daemon = feed.start().await;
    ledger.write(&feed.commits, 1).await;

    assert_eq!(ledger.assert_delivered(&rabbit.consume(&feed.queue)).await.duplicated, 0);
}

async fn a_database_dropped_under_a_stopped_feed_is_sent_from_its_beginning(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 1).await;
    ledger.assert_delivered(&consumer).await;
    stop(&daemon).await;
    feed.database.drop().await.unwrap();
    commits_collection(&feed.database, feed.commits.name()).await;
    ledger.write(&feed.commits, 12).await;

    let _daemon = feed.start().await;
    ledger.write(&feed.commits, 1).await;

    ledger.assert_delivered(&consumer).await;
}

#[tokio::test]
async fn a_new_checkpoint_key_for_a_new_exchange_keeps_the_backlog() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (ledger, exchange) = (Ledger::new(3), unique("moved"));
    stop(&feed.start().await).await;
    ledger.write(&feed.commits, 12).await;
    let queue = rabbit.client().await.tap(&exchange, "headers").await;
    let saved = serde_json::to_value(feed.checkpoint().await).unwrap();
    let seconds = saved["dispatcherd"]["state"]["progress"]["time"]["seconds"].as_i64().unwrap();
    let position = bson::DateTime::from_millis(seconds * 1000).try_to_rfc3339_string().unwrap();
    let advice = ["checkpoint_key of its own", &position];
    run(feed.set("feed.exchange", exchange), &[]).await.assert(1, &advice);

    let _daemon = feed.set("feed.checkpoint_key", "v2").start().await;
    ledger.write(&feed.commits, 1).await;

    ledger.assert_delivered(&rabbit.consume(&queue)).await;
}

#[tokio::test]
async fn older_commits_halt_a_new_feed_until_start_is_set() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    ledger.write(&feed.commits, 2).await;
    write_backdated(&feed, &ledger, 1, 2 * HOUR).await;

    assert_halts(&feed, &["no checkpoint", "start = \"beginning\"", "start = \"now\""]).await;
    run(&feed, &["status"]).await.assert(1, &["halted", "--start"]);
    run(&feed, &["check", "--start", "now"]).await.assert(0, &["skips what is stored"]);
    run(&feed, &["check", "--start=beginning"]).await.assert(0, &["from the beginning"]);
    assert_eq!(consumer.count(), 0);

    let _daemon = feed.set("feed.start", "beginning").start().await;
    ledger.assert_delivered(&consumer).await;
}

#[tokio::test]
async fn a_commit_with_no_time_is_not_taken_for_a_recent_one() {
    let (feed, _) = Mode::ChangeStream.shared_feed().await;
    let undated = Commit::new("s", 0).without("token").without("createDateTime");
    insert_many(&feed, vec![undated.build()]).await;
    assert_halts(&feed, &["no checkpoint", "--start"]).await;
}

#[tokio::test]
async fn start_now_skips_what_is_stored() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let ledger = Ledger::new(3);
    insert_many(&feed, vec![ledger.draft().build()]).await;

    let _daemon = feed.set("feed.start", "now").start().await;
    ledger.write(&feed.commits, 1).await;

    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}
