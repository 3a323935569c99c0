//! The process ends, cleanly or not, and the next one goes on where it should.

use std::time::Duration;

use dispatcher_testkit::{Ledger, Mongo, MongoOptions, Rabbit};

use super::{Mode, SHORT_LEASE, insert_many, stop};

in_every_mode!(
    repeated_kills_under_load_lose_nothing,
    a_kill_before_the_first_commit_loses_nothing,
    clean_stops_under_load_repeat_nothing,
    changing_the_watch_mode_keeps_the_position,
);
in_both_modes!(a_standalone_server_is_refused_with_the_fix,);

async fn repeated_kills_under_load_lose_nothing(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    feed.set("lease.ttl", SHORT_LEASE);
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    stop(&feed.start().await).await;

    for round in 1..=5 {
        insert_many(&feed, ledger.batch(1000)).await;
        let load = ledger.load(&feed.commits, Duration::from_millis(2));
        let daemon = feed.spawn();
        daemon.wait_for_metric("published_total", f64::from(round * 150)).await;
        daemon.kill().await;
        load.stop().await;
    }
    let cut_short = ledger.audit(consumer.ids());
    assert!(cut_short.duplicated + cut_short.lost.len() > 0, "no kill met unfinished work");

    let _daemon = feed.start().await;
    feed.assert_delivered(&ledger, &consumer).await;
}

async fn a_kill_before_the_first_commit_loses_nothing(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    feed.set("lease.ttl", SHORT_LEASE);
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    // It is from before the first start, and so must never be sent.
    feed.set("feed.start", "now");
    insert_many(&feed, vec![ledger.draft().build()]).await;

    feed.start().await.kill().await;
    ledger.write(&feed.commits, 50).await;
    let _daemon = feed.start().await;

    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
}

async fn clean_stops_under_load_repeat_nothing(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let mut daemon = feed.start().await;
    let load = ledger.load(&feed.commits, Duration::ZERO);

    for _ in 0..3 {
        daemon.wait_for_metric("published_total", 50.0).await;
        stop(&daemon).await;
        daemon = feed.start().await;
    }
    load.stop().await;

    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
}

async fn changing_the_watch_mode_keeps_the_position(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 20).await;
    feed.assert_delivered(&ledger, &consumer).await;
    stop(&daemon).await;
    ledger.write(&feed.commits, 20).await;

    let daemon = feed.set("feed.watch_mode", mode.other().name()).start().await;

    // It resumes inclusively.
    assert!(feed.assert_delivered(&ledger, &consumer).await.duplicated <= 1);
    assert_eq!(daemon.metric("replays_total").await, 0.0);
}

async fn a_standalone_server_is_refused_with_the_fix(mode: Mode) {
    let mongo = Mongo::start(MongoOptions::new().standalone()).await;
    let daemon = mode.feed(&mongo, Rabbit::shared().await).await.spawn();

    assert_eq!(daemon.wait().await.code(), Some(1));
    assert!(daemon.output().contains("--replSet"));
}
