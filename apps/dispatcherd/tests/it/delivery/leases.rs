//! Instances share a feed: one publishes, and another takes over.

use std::time::{Duration, Instant};

use bson::Bson;
use dispatcher_testkit::{Daemon, Feed, Ledger, Signal};

use super::{Mode, stop, wait_for_save};

in_every_mode!(
    two_daemons_publish_each_commit_once_and_hand_over_at_once,
    a_killed_owner_is_replaced_within_one_and_a_half_leases,
    a_frozen_owner_is_replaced_and_changes_nothing_when_it_thaws,
);

/// The default.
const LEASE: Duration = Duration::from_secs(6);
const PACE: Duration = Duration::from_millis(5);

async fn two_daemons_publish_each_commit_once_and_hand_over_at_once(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let [mut owner, mut standby] = [feed.spawn(), feed.spawn()];
    tokio::join!(owner.wait_until_ready(), standby.wait_until_ready());
    if owner.metric("leader").await == 0.0 {
        std::mem::swap(&mut owner, &mut standby);
    }
    let load = ledger.load(&feed.commits, PACE);
    owner.wait_for_metric("published_total", 200.0).await;
    assert_eq!(standby.metric("published_total").await, 0.0);

    stop(&owner).await;

    assert_takes_over(&standby, Duration::from_secs(2)).await;
    load.stop().await;
    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
}

async fn a_killed_owner_is_replaced_within_one_and_a_half_leases(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let (owner, standby) = pair(&feed).await;
    let load = ledger.load(&feed.commits, PACE);
    consumer.wait_for(50).await;

    owner.kill().await;

    assert_takes_over(&standby, LEASE * 3 / 2).await;
    load.stop().await;
    feed.assert_delivered(&ledger, &consumer).await;
}

async fn a_frozen_owner_is_replaced_and_changes_nothing_when_it_thaws(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let (owner, standby) = pair(&feed).await;
    ledger.write(&feed.commits, 50).await;
    owner.wait_for_metric("published_total", 50.0).await;
    wait_for_save(&feed).await;

    owner.signal(Signal::SIGSTOP);
    // The first of these wait in the frozen owner's socket.
    let load = ledger.load(&feed.commits, PACE);
    assert_takes_over(&standby, LEASE * 3 / 2).await;
    load.stop().await;
    feed.assert_delivered(&ledger, &consumer).await;
    wait_for_save(&feed).await;
    let taken = standing(&feed).await;
    owner.signal(Signal::SIGCONT);
    owner.wait_for_output("on standby").await;

    assert_eq!(standing(&feed).await, taken);
    ledger.write(&feed.commits, 10).await;
    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
    assert_eq!(owner.metric("published_total").await, 50.0);
}

async fn pair(feed: &Feed) -> (Daemon, Daemon) {
    let (owner, standby) = (feed.start().await, feed.spawn());
    standby.wait_until_ready().await;
    assert_eq!(standby.metric("leader").await, 0.0);
    (owner, standby)
}

async fn assert_takes_over(standby: &Daemon, limit: Duration) {
    let since = Instant::now();
    standby.wait_for_metric("leader", 1.0).await;
    assert!(since.elapsed() < limit, "it took over after {:?}", since.elapsed());
}

/// The epoch of the last save, and the last commits that it covers.
async fn standing(feed: &Feed) -> (i64, Option<Bson>) {
    let checkpoint = feed.checkpoint().await;
    let state = checkpoint.get_document("dispatcherd").unwrap().get_document("state").unwrap();
    (
        state.get_document("version").unwrap().get_i64("epoch").unwrap(),
        state
            .get_document("progress")
            .unwrap()
            .get_document("history")
            .unwrap()
            .get("commits")
            .cloned(),
    )
}
