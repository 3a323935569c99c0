//! The broker fails, refuses or stalls, and nothing is lost.

use std::time::{Duration, Instant};

use dispatcher_testkit::{
    Consumer, Daemon, Feed, Ledger, Mongo, MongoOptions, Proxy, Rabbit, RabbitOptions, eventually,
};

use super::{Mode, SHORT_LEASE, insert_many, limit_queue, stop};

in_every_mode!(
    a_broker_restart_under_load_loses_nothing,
    a_link_that_swallows_messages_loses_nothing,
    a_link_that_swallows_confirms_repeats_and_loses_nothing,
    a_full_queue_keeps_each_stream_in_order,
    an_outage_on_the_first_run_skips_nothing,
    a_uri_list_fails_over,
    a_memory_alarm_is_reported_and_outlasted,
    a_frozen_broker_is_reported_and_outlasted,
);

const PACE: Duration = Duration::from_millis(2);

async fn a_broker_restart_under_load_loses_nothing(mode: Mode) {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let feed = mode.feed(Mongo::shared().await, &rabbit).await;
    let (ledger, daemon) = (Ledger::new(20), feed.start().await);
    let load = ledger.load(&feed.commits, PACE);
    daemon.wait_for_metric("published_total", 100.0).await;

    rabbit.restart().await;

    daemon.wait_for_metric("reconnects_total", 1.0).await;
    load.stop().await;
    // With no consumer until now, the first hundred had to survive on the broker's disk.
    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
}

async fn a_link_that_swallows_messages_loses_nothing(mode: Mode) {
    swallow_and_cut(mode, Proxy::swallow).await;
}

async fn a_link_that_swallows_confirms_repeats_and_loses_nothing(mode: Mode) {
    assert!(swallow_and_cut(mode, Proxy::swallow_replies).await > 0);
}

/// Returns how many deliveries were duplicates.
async fn swallow_and_cut(mode: Mode, swallow: fn(&Proxy)) -> usize {
    let (mut feed, rabbit) = mode.shared_feed().await;
    let proxy = rabbit.proxy();
    feed.set("rabbitmq.uri", rabbit.uri_via(&proxy)).set("feed.on_poison", "quarantine");
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 50).await;
    daemon.wait_for_metric("published_total", 50.0).await;

    swallow(&proxy);
    ledger.write(&feed.commits, 100).await;
    daemon.wait_until_unready("stalled").await;
    assert!(proxy.counts().swallowed > 0);
    assert_eq!(daemon.metric("published_total").await, 50.0);
    proxy.heal();
    proxy.cut();

    let audit = feed.assert_delivered(&ledger, &consumer).await;
    assert_eq!(daemon.metric("quarantined_total").await, 0.0);
    audit.duplicated
}

async fn a_full_queue_keeps_each_stream_in_order(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    limit_queue(&feed, rabbit, 10).await;
    let (ledger, daemon) =
        (Ledger::new(20), feed.set("feed.on_poison", "quarantine").start().await);
    insert_many(&feed, ledger.batch(300)).await;
    daemon.wait_for_metric("nacked_total", 1.0).await;

    let consumer = Consumer::paced(rabbit.uris(), &feed.queue, Duration::from_millis(10));

    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
    assert_eq!(daemon.metric("quarantined_total").await, 0.0);
}

async fn an_outage_on_the_first_run_skips_nothing(mode: Mode) {
    let mongo = Mongo::start(MongoOptions::new().small_oplog()).await;
    let rabbit = Rabbit::shared().await;
    let (mut feed, proxy) = (mode.feed(&mongo, rabbit).await, rabbit.proxy());
    feed.set("rabbitmq.uri", rabbit.uri_via(&proxy)).set("lease.ttl", SHORT_LEASE);
    // The outage outlasts both the oplog and the look-back, as a long one would.
    feed.set("feed.replay_lookback", "1s");
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    proxy.refuse();
    let daemon = feed.spawn();
    let has_position = bson::doc! { "changeStreamToken": { "$type": "object" } };
    eventually("a first checkpoint", async || {
        feed.checkpoints().find_one(has_position.clone()).await.unwrap()
    })
    .await;

    ledger.write(&feed.commits, 150).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    mongo.roll_oplog().await;
    daemon.wait_until_unready("connecting").await;
    daemon.kill().await;
    let daemon = feed.spawn();
    ledger.write(&feed.commits, 60).await;
    daemon.wait_for_metric("leader", 1.0).await;
    assert!(proxy.counts().refused > 1 && consumer.count() == 0);
    proxy.heal();

    feed.assert_delivered(&ledger, &consumer).await;
}

async fn a_uri_list_fails_over(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    let proxies = [rabbit.proxy(), rabbit.proxy()];
    feed.set("rabbitmq.uri", proxies.each_ref().map(|proxy| rabbit.uri_via(proxy)).to_vec());
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    proxies[1].refuse();
    let _daemon = feed.start().await;
    let load = ledger.load(&feed.commits, PACE);

    for (failing, next) in [(0, 1), (1, 0)] {
        consumer.wait_for(consumer.count() + 50).await;
        let accepted = proxies[next].counts().accepted;
        proxies[next].heal();
        proxies[failing].refuse();
        proxies[failing].cut();
        eventually("the other URI", async || proxies[next].counts().accepted > accepted).await;
    }
    load.stop().await;

    feed.assert_delivered(&ledger, &consumer).await;
}

async fn a_memory_alarm_is_reported_and_outlasted(mode: Mode) {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    outlast(mode, &rabbit, rabbit.alarm(true), rabbit.alarm(false)).await;
}

async fn a_frozen_broker_is_reported_and_outlasted(mode: Mode) {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    outlast(mode, &rabbit, rabbit.freeze(), rabbit.thaw()).await;
}

async fn outlast(mode: Mode, rabbit: &Rabbit, fault: impl Future, cure: impl Future) {
    let feed = mode.feed(Mongo::shared().await, rabbit).await;
    let (ledger, daemon) = (Ledger::new(100), feed.start().await);

    fault.await;
    ledger.write(&feed.commits, 1).await;
    daemon.wait_until_unready("stalled").await;
    assert_memory_is_bounded(&feed, &ledger, &daemon).await;
    assert!(daemon.metric("lag_seconds").await > 1.0);
    let asked = Instant::now();
    stop(&daemon).await;
    assert!(asked.elapsed() < Duration::from_secs(10), "it took {:?} to stop", asked.elapsed());
    let _daemon = feed.spawn();
    cure.await;

    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
    feed.database.drop().await.unwrap();
}

/// Writes 150 MB behind a stalled daemon, which must not take in more than half of that.
async fn assert_memory_is_bounded(feed: &Feed, ledger: &Ledger, daemon: &Daemon) {
    let before = daemon.peak_memory();
    for _ in 0..15 {
        let batch = (0..100).map(|_| ledger.record(ledger.draft().size(100_000)));
        insert_many(feed, batch.collect()).await;
    }
    let mut peak = None;
    eventually("the daemon to stop reading", async || {
        tokio::time::sleep(Duration::from_millis(500)).await;
        peak.replace(daemon.peak_memory()) == peak
    })
    .await;
    if cfg!(target_os = "linux") {
        let growth = daemon.peak_memory().unwrap() - before.unwrap();
        assert!(growth < 75_000_000, "it grew by {growth} bytes");
    }
}
