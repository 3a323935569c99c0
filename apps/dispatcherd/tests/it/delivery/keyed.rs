//! `ordering = "keyed"`: a stream waits for its own confirms, and for nothing else.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_testkit::{Commit, Consumer, Feed, Ledger, Rabbit, unique};
use serde_json::json;

use super::{Mode, SHORT_LEASE, insert_many, limit_queue, stop};

in_both_modes!(
    a_held_stream_blocks_no_other_and_survives_a_kill,
    a_refused_stream_blocks_no_other,
    a_full_queue_keeps_each_stream_in_order,
    cut_links_and_kills_keep_each_stream_in_order,
    a_clean_stop_sends_what_was_overtaken_and_repeats_nothing,
);

async fn keyed_feed(mode: Mode) -> (Feed, &'static Rabbit) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    feed.set("feed.ordering", "keyed");
    (feed, rabbit)
}

/// Stores `count` commits. Every `nth` is of the stream `busy`, and the rest are spread over others.
async fn write_skewed(feed: &Feed, ledger: &Ledger, count: i32, nth: i32) {
    let commit = |n| if n % nth == 0 { Commit::new("busy", n / nth) } else { ledger.draft() };
    for first in (0..count).step_by(50) {
        let numbers = first..count.min(first + 50);
        insert_many(feed, numbers.map(|n| ledger.record(commit(n))).collect()).await;
    }
}

/// Routes by stream on a topic exchange, where the feed's queue gets every stream but `busy`.
async fn route_by_stream(feed: &mut Feed, rabbit: &Rabbit, streams: usize) {
    let (amqp, exchange) = (rabbit.client().await, unique("by-stream"));
    amqp.declare_exchange(&exchange, "topic").await;
    for stream in 0..streams {
        amqp.bind(&feed.queue, &exchange, &format!("order-{stream}")).await;
    }
    feed.set("feed.exchange", &*exchange).set("feed.routing_key", "{streamId}");
    feed.exchange = exchange;
}

async fn a_held_stream_blocks_no_other_and_survives_a_kill(mode: Mode) {
    let (mut feed, rabbit) = keyed_feed(mode).await;
    route_by_stream(feed.set("lease.ttl", SHORT_LEASE), rabbit, 10).await;
    let (ledger, consumer) = (Ledger::new(10), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    write_skewed(&feed, &ledger, 1000, 10).await;

    consumer.wait_for(900).await;
    daemon.wait_until_unready("matches no queue").await;
    assert_eq!(ledger.audit(consumer.ids()).lost.len(), 100);
    daemon.kill().await;
    rabbit.client().await.bind(&feed.queue, &feed.exchange, "busy").await;
    let _daemon = feed.spawn();

    ledger.assert_delivered(&consumer).await;
}

async fn a_refused_stream_blocks_no_other(mode: Mode) {
    let (mut feed, rabbit) = keyed_feed(mode).await;
    route_by_stream(&mut feed, rabbit, 10).await;
    let (amqp, small) = (rabbit.client().await, unique("small"));
    let limit = json!({ "x-max-length": 3, "x-overflow": "reject-publish" });
    amqp.declare_queue_with(&small, limit).await;
    amqp.bind(&small, &feed.exchange, "busy").await;
    let (ledger, others) = (Ledger::new(10), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    write_skewed(&feed, &ledger, 1000, 10).await;

    others.wait_for(900).await;
    daemon.wait_until_unready("refuses messages").await;
    assert_eq!(amqp.count(&small).await, 3);
    let busy = rabbit.consume(&small);
    busy.wait_for(100).await;

    let audit = ledger.audit([others.ids(), busy.ids()].concat());
    assert_eq!(
        audit.to_string(),
        "written 1000, lost 0, duplicated 0, out of order 0, unexpected 0"
    );
    daemon.wait_until_ready().await;
}

async fn a_full_queue_keeps_each_stream_in_order(mode: Mode) {
    let (feed, rabbit) = keyed_feed(mode).await;
    limit_queue(&feed, rabbit, 10).await;
    let (ledger, daemon) = (Ledger::new(20), feed.start().await);
    write_skewed(&feed, &ledger, 300, 3).await;
    daemon.wait_for_metric("nacked_total", 1.0).await;

    let consumer = Consumer::paced(rabbit.uris(), &feed.queue, Duration::from_millis(10));

    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
}

async fn cut_links_and_kills_keep_each_stream_in_order(mode: Mode) {
    let (mut feed, rabbit) = keyed_feed(mode).await;
    let proxy = rabbit.proxy();
    feed.set("rabbitmq.uri", rabbit.uri_via(&proxy)).set("lease.ttl", SHORT_LEASE);
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;

    proxy.swallow_replies();
    write_skewed(&feed, &ledger, 2000, 2).await;
    daemon.wait_for_metric("in_flight", 21.0).await;
    consumer.wait_for(21).await;
    proxy.heal();
    proxy.cut();
    daemon.wait_for_metric("published_total", 300.0).await;
    daemon.kill().await;
    let _daemon = feed.spawn();

    assert!(ledger.assert_delivered(&consumer).await.duplicated >= 21);
}

async fn a_clean_stop_sends_what_was_overtaken_and_repeats_nothing(mode: Mode) {
    let (mut feed, rabbit) = keyed_feed(mode).await;
    // A stopping feed publishes only while its lease lasts.
    route_by_stream(feed.set("lease.ttl", "20s"), rabbit, 10).await;
    let (ledger, consumer) = (Ledger::new(10), rabbit.consume(&feed.queue));
    let (amqp, daemon) = (rabbit.client().await, feed.start().await);
    write_skewed(&feed, &ledger, 100, 20).await;
    daemon.wait_for_metric("published_total", 95.0).await;

    // The held stream gets its queue only once the stop has begun.
    let bind = async {
        daemon.wait_until_unready("stop").await;
        amqp.bind(&feed.queue, &feed.exchange, "busy").await;
    };
    tokio::join!(stop(&daemon), bind);
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 10).await;

    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
    stop(&daemon).await;
}

#[tokio::test]
async fn a_replay_keeps_each_stream_in_order() {
    let (mut feed, rabbit) = keyed_feed(Mode::ChangeStream).await;
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    write_skewed(&feed, &ledger, 1000, 3).await;

    let _daemon = feed.set("feed.start", "beginning").start().await;

    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
}

#[tokio::test]
async fn no_change_passes_a_drop() {
    let (mut feed, rabbit) = keyed_feed(Mode::ChangeStream).await;
    let (amqp, exchange) = (rabbit.client().await, unique("changes"));
    let queue = amqp.tap(&exchange, "topic").await;
    feed.set("feed.publish", "changes").set("feed.collection", "orders").set("feed.start", "now");
    stop(&feed.set("feed.exchange", exchange).start().await).await;
    let orders = feed.database.collection::<Document>("orders");
    orders.insert_one(doc! { "_id": 0 }).await.unwrap();
    for _ in 0..30 {
        orders.update_one(doc! {}, doc! { "$inc": { "n": 1 } }).await.unwrap();
    }
    orders.drop().await.unwrap();
    orders.insert_many(vec![Document::new(); 10]).await.unwrap();

    let _daemon = feed.start().await;

    for operation in [&["insert"][..], &["update"; 30], &["drop"], &["insert"; 10]].concat() {
        assert_eq!(amqp.next(&queue).await.json()["op"], operation);
    }
}

#[tokio::test]
async fn a_feed_that_is_behind_one_stream_says_so_once_and_names_the_setting() {
    let (feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let proxy = rabbit.proxy();
    let daemon = feed.clone().set("rabbitmq.uri", rabbit.uri_via(&proxy)).start().await;
    proxy.hold();
    write_skewed(&feed, &Ledger::new(1), 5000, 1).await;

    // A broker that answers for a moment in every second makes the feed slow, and not stalled.
    let slow_broker = async {
        loop {
            proxy.heal();
            tokio::time::sleep(Duration::from_millis(20)).await;
            proxy.hold();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        () = daemon.wait_for_output("waiting for one key's confirm") => {}
        () = slow_broker => {}
    }

    assert_eq!(daemon.output().matches("set ordering = ").count(), 1);
    assert!(daemon.metric("key_wait_seconds_total").await > 4.0);
}
