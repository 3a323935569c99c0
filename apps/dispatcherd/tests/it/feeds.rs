//! Several feeds in one process.

use bson::doc;
use dispatcher_testkit::{Commit, Feed, Ledger, Mongo, eventually};
use serde_json::json;

use crate::delivery::wait_for_save;
use crate::program::{run, shared_feed};

/// The config of `host`, with each of `feeds` under its name.
fn together(host: &Feed, feeds: &[(&str, &Feed)]) -> Feed {
    let mut all = host.clone();
    for (name, feed) in feeds {
        all.set(&format!("feeds.{name}.database"), feed.database.name());
        all.set(&format!("feeds.{name}.exchange"), &*feed.exchange);
    }
    all
}

#[tokio::test]
async fn a_feeds_own_key_wins_over_the_shared_one() {
    let ((a, rabbit), (b, _)) = tokio::join!(shared_feed(), shared_feed());
    let mut both = together(&a, &[("a", &a), ("b", &b)]);
    both.set("feed.tenant", "shared")
        .set("feeds.b.tenant", "own")
        .set("feeds.b.watch_mode", "oplog");
    let _daemon = both.start().await;

    for (feed, tenant) in [(&a, "shared"), (&b, "own")] {
        feed.commits.insert_one(Commit::new("s", 0).set("id", tenant).build()).await.unwrap();
        let message = rabbit.client().await.next(&feed.queue).await;
        assert_eq!((message.id(), &message.headers()["tenant"]), (tenant, &json!(tenant)));
    }
}

#[tokio::test]
async fn a_halted_feed_stops_no_other_and_the_last_one_ends_the_process() {
    let ((a, rabbit), (b, _)) = tokio::join!(shared_feed(), shared_feed());
    let daemon = together(&a, &[("a", &a), ("b", &b)]).start().await;
    let poison = || Commit::new("poison", 0).set("id", "x".repeat(300)).build();

    a.commits.insert_one(poison()).await.unwrap();
    daemon.wait_until_unready("feed \"a\" is halted").await;
    let ledger = Ledger::new(3);
    ledger.write(&b.commits, 20).await;
    ledger.assert_delivered(&rabbit.consume(&b.queue)).await;
    assert_eq!(daemon.metric("halted").await, 1.0);

    b.commits.insert_one(poison()).await.unwrap();
    assert_eq!(daemon.wait().await.code(), Some(1));
}

#[tokio::test]
async fn a_stalled_feed_that_holds_the_whole_budget_stops_no_other() {
    let ((full, rabbit), (free, _)) = tokio::join!(shared_feed(), shared_feed());
    full.redeclare_queue(rabbit, json!({ "x-max-length": 1, "x-overflow": "reject-publish" }))
        .await;
    let mut both = together(&full, &[("full", &full), ("free", &free)]);
    let daemon = both.set("limits.max_in_flight_bytes", "64KiB").start().await;
    let large = (0..10).map(|stream| Commit::new(stream, 0).size(100_000).build());

    full.commits.insert_many(large).await.unwrap();
    daemon.wait_for_metric("nacked_total", 1.0).await;
    let ledger = Ledger::new(20);
    free.commits.insert_many(ledger.batch(500)).await.unwrap();

    ledger.assert_delivered(&rabbit.consume(&free.queue)).await;
    daemon.wait_for_metric("published_total", 501.0).await;
    daemon.wait_until_unready("feed \"full\" is stalled").await;
    assert!(daemon.metric("in_flight").await <= 1.0);
}

#[tokio::test]
async fn idle_feeds_of_both_modes_share_a_cursor_and_still_move_and_deliver() {
    let ((a, rabbit), (b, _)) = tokio::join!(shared_feed(), shared_feed());
    let mut all = together(&a, &[("a", &a), ("b", &b)]);
    all.set("feeds.b.watch_mode", "oplog");
    for number in 0..14 {
        all.set(&format!("feeds.f{number}.collection"), "quiet");
        all.set(&format!("feeds.f{number}.resume_collection"), "quiet_state");
        all.set(&format!("feeds.f{number}.checkpoint_key"), number.to_string());
    }
    let daemon = all.start().await;

    let namespaces = [&a, &b].map(|feed| feed.commits.namespace().to_string());
    let listens =
        doc! { "cursor.originatingCommand.filter.$or.ns.$in": { "$all": namespaces.to_vec() } };
    let admin = a.database.client().database("admin");
    eventually("one cursor for both namespaces", async || {
        let pipeline =
            [doc! { "$currentOp": { "idleCursors": true } }, doc! { "$match": &listens }];
        admin.aggregate(pipeline).await.unwrap().advance().await.unwrap()
    })
    .await;

    // A save takes seconds to come, by when the feed has left the waiting to that cursor.
    tokio::join!(wait_for_save(&a), wait_for_save(&b));
    for feed in [&a, &b] {
        let ledger = Ledger::new(3);
        ledger.write(&feed.commits, 10).await;
        assert_eq!(ledger.assert_delivered(&rabbit.consume(&feed.queue)).await.duplicated, 0);
    }
    assert_eq!(daemon.metric("replays_total").await, 0.0);
}

#[tokio::test]
async fn a_hundred_feeds_share_one_pool_and_all_deliver() {
    const FEEDS: u64 = 100;
    let (mut feed, rabbit) = shared_feed().await;
    let mongo = Mongo::shared().await;
    let proxy = mongo.proxy();
    feed.set("mongodb.uri", mongo.uri_via(&proxy)).set("lease.ttl", "60s");
    for number in 0..FEEDS {
        for key in ["checkpoint_key", "tenant"] {
            feed.set(&format!("feeds.f{number}.{key}"), number.to_string());
        }
    }
    let daemon = feed.start().await;

    feed.commits.insert_one(Commit::new("s", 0).build()).await.unwrap();

    let consumer = rabbit.consume(&feed.queue);
    eventually("a message from each feed", async || {
        let tenants = consumer.received().into_iter().map(|m| m.headers()["tenant"].to_string());
        tenants.collect::<std::collections::BTreeSet<_>>().len() as u64 == FEEDS
    })
    .await;
    // Only a feed that has had a commit lately waits on a connection of its own.
    let mut sequence = 0;
    eventually("a connection for each busy feed", async || {
        sequence += 1;
        feed.commits.insert_one(Commit::new("s", sequence).build()).await.unwrap();
        proxy.counts().open >= FEEDS
    })
    .await;
    // A client for each feed would add two monitors to each feed's two connections.
    let open = proxy.counts().open;
    assert!(open <= 2 * FEEDS + 6, "{open} connections");
    assert!(daemon.terminate().await.success());
    assert_eq!(feed.checkpoints().count_documents(doc! {}).await.unwrap(), FEEDS);
    let status = run(&feed, &["status", "--json", "--feed", "f7"]).await.json();
    assert_eq!(
        json!([status[0]["feed"], status[0]["phase"], status[1]]),
        json!(["f7", "stopped", null])
    );
}
