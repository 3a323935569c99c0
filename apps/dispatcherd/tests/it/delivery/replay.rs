//! The oplog loses a feed's position, and the collection makes up for it.

use std::time::{Duration, Instant, SystemTime};

use bson::doc;
use dispatcher_testkit::{
    Commit, Consumer, Daemon, Feed, Ledger, Mongo, MongoOptions, Rabbit, eventually,
};

use super::{
    HOUR, Mode, SHORT_LEASE, insert_many, limit_queue, stop, wait_for_queued, wait_for_save,
};

in_every_mode!(
    commits_with_late_and_disordered_tokens_survive_a_rolled_oplog,
    a_boundary_that_expires_during_the_replay_starts_another,
    a_running_reader_that_is_overtaken_replays,
    a_quiet_feed_keeps_its_position_and_rests_while_the_oplog_rolls,
);
in_both_modes!(
    a_kill_in_mid_replay_continues_the_scan,
    a_checkpoint_restored_into_another_replica_set_replays,
    starting_at_the_beginning_sends_commits_without_tokens_and_logs_progress,
    starting_at_a_time_sends_exactly_the_commits_since,
);

async fn commits_with_late_and_disordered_tokens_survive_a_rolled_oplog(mode: Mode) {
    let (mongo, feed, rabbit) = mode.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 20).await;
    feed.assert_delivered(&ledger, &consumer).await;
    stop(&daemon).await;

    let stopped = SystemTime::now();
    // Every third writer's clock is behind, by up to 90 s.
    let waiting = (0..300).map(|n| match n % 3 {
        0 => ledger.draft().at(stopped - Duration::from_secs(n * 7 % 91)),
        _ => ledger.draft(),
    });
    insert_many(&feed, waiting.map(|commit| ledger.record(commit)).collect()).await;
    mongo.roll_oplog().await;
    let daemon = feed.spawn();
    for _ in 0..200 {
        ledger.insert(&feed.commits, ledger.draft()).await;
    }

    feed.assert_delivered(&ledger, &consumer).await;
    assert_eq!(daemon.metric("replays_total").await, 1.0);
}

/// Starts a replay of 3,000 commits, which a full queue holds after the first 1,500.
async fn replay_halfway(mongo: &Mongo, feed: &Feed, rabbit: &Rabbit, ledger: &Ledger) -> Daemon {
    limit_queue(feed, rabbit, 1500).await;
    stop(&feed.start().await).await;
    insert_many(feed, ledger.batch(3000)).await;
    mongo.roll_oplog().await;
    let daemon = feed.spawn();
    wait_for_queued(&rabbit.client().await, feed, 1500).await;
    daemon.wait_for_metric("nacked_total", 1.0).await;
    assert_eq!(daemon.metric("replays_total").await, 1.0);
    daemon
}

async fn a_kill_in_mid_replay_continues_the_scan(mode: Mode) {
    let (mongo, mut feed, rabbit) = mode.feed_with_small_oplog().await;
    feed.set("lease.ttl", SHORT_LEASE);
    let ledger = Ledger::new(100);
    let daemon = replay_halfway(&mongo, &feed, rabbit, &ledger).await;
    let thousandth = feed.commits.find_one(doc! {}).sort(doc! { "token": 1 }).skip(999).await;
    let token = thousandth.unwrap().unwrap().remove("token").unwrap();
    let token = bson::deserialize_from_bson::<bson::Uuid>(token).unwrap().to_string();
    let scanning = doc! { "changeStreamToken": null, "lastCommitToken": { "$gt": token } };
    eventually("the scan's progress to be saved", async || {
        feed.checkpoints().find_one(scanning.clone()).await.unwrap()
    })
    .await;

    daemon.kill().await;
    ledger.write(&feed.commits, 50).await;
    let _daemon = feed.spawn();

    let audit = ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    assert!(audit.duplicated < 1000, "it began again: {audit}");
}

async fn a_boundary_that_expires_during_the_replay_starts_another(mode: Mode) {
    let (mongo, mut feed, rabbit) = mode.feed_with_small_oplog().await;
    // With a wide window the reader would finish its scan and go live.
    feed.set("feed.max_in_flight", 16).set("feed.max_in_flight_bytes", "16KiB");
    let ledger = Ledger::new(100);
    let daemon = replay_halfway(&mongo, &feed, rabbit, &ledger).await;

    ledger.write(&feed.commits, 100).await;
    mongo.roll_oplog().await;

    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
    assert_eq!(daemon.metric("replays_total").await, 2.0);
}

async fn a_running_reader_that_is_overtaken_replays(mode: Mode) {
    let (mongo, mut feed, rabbit) = mode.feed_with_small_oplog().await;
    limit_queue(&feed, rabbit, 10).await;
    feed.set("feed.max_in_flight", 16).set("feed.max_in_flight_bytes", "64KiB");
    let (ledger, daemon) = (Ledger::new(20), feed.start().await);

    // The full queue stops the reader, once its own buffers are full too.
    for _ in 0..300 {
        ledger.insert(&feed.commits, ledger.draft().size(10_000)).await;
    }
    mongo.roll_oplog().await;
    assert_eq!(daemon.metric("published_total").await, 10.0);

    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
    assert_eq!(daemon.metric("replays_total").await, 1.0);
}

async fn a_checkpoint_restored_into_another_replica_set_replays(mode: Mode) {
    // The new set's oplog reaches back past the checkpoint, so nothing there looks like a gap.
    let (restored, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&restored.queue));
    ledger.write(&restored.commits, 50).await;
    let mongo = Mongo::start(MongoOptions::new()).await;
    let program = env!("CARGO_BIN_EXE_dispatcherd");
    let mut original = Feed::named(program, &mongo, rabbit, restored.database.name()).await;
    stop(&original.set("feed.watch_mode", mode.name()).start().await).await;

    restored.checkpoints().insert_one(original.checkpoint().await).await.unwrap();
    let daemon = restored.start().await;
    ledger.write(&restored.commits, 10).await;

    ledger.assert_delivered(&consumer).await;
    assert_eq!(daemon.metric("replays_total").await, 1.0);
}

async fn starting_at_the_beginning_sends_commits_without_tokens_and_logs_progress(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    limit_queue(&feed, rabbit, 10).await;
    let (ledger, long_ago) = (Ledger::new(10), SystemTime::now() - 1000 * HOUR);
    let early = (0..100).map(|n| ledger.draft().at(long_ago + n * HOUR).without("token"));
    insert_many(&feed, early.map(|commit| ledger.record(commit)).collect()).await;
    insert_many(&feed, ledger.batch(400)).await;

    let daemon = feed.set("feed.start", "beginning").spawn();

    let slow = Consumer::paced(rabbit.uris(), &feed.queue, Duration::from_millis(20));
    daemon.wait_for_output("replaying").await;
    ledger.write(&feed.commits, 10).await;
    assert_eq!(ledger.assert_delivered(&slow).await.duplicated, 0);
}

async fn starting_at_a_time_sends_exactly_the_commits_since(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    let start = SystemTime::now() - 100 * HOUR;
    let both_kinds = |n: u32, commit: Commit| if n < 10 { commit.without("token") } else { commit };
    let earlier =
        (0..20).map(|n| both_kinds(n, ledger.draft().at(start - (20 - n) * HOUR)).build());
    insert_many(&feed, earlier.collect()).await;
    let since = (0..20).map(|n| ledger.record(both_kinds(n, ledger.draft().at(start + n * HOUR))));
    insert_many(&feed, since.collect()).await;

    let start = bson::DateTime::from(start).try_to_rfc3339_string().unwrap();
    let _daemon = feed.set("feed.start", start).start().await;
    ledger.write(&feed.commits, 5).await;

    ledger.assert_delivered(&consumer).await;
}

async fn a_quiet_feed_keeps_its_position_and_rests_while_the_oplog_rolls(mode: Mode) {
    let (mongo, feed, rabbit) = mode.feed_with_small_oplog().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 5).await;
    feed.assert_delivered(&ledger, &consumer).await;

    mongo.roll_oplog().await;
    wait_for_save(&feed).await;
    let (since, before) = (Instant::now(), daemon.cpu_time());
    tokio::time::sleep(Duration::from_secs(3)).await;
    if cfg!(target_os = "linux") {
        let used = daemon.cpu_time().unwrap() - before.unwrap();
        assert!(used < since.elapsed() / 20, "it used {used:?} while idle");
    }
    assert_eq!(daemon.metric("replays_total").await, 0.0);
    stop(&daemon).await;
    ledger.write(&feed.commits, 5).await;
    let daemon = feed.start().await;

    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
    assert_eq!(daemon.metric("replays_total").await, 0.0);
}
