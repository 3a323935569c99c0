//! `dispatcherd snapshot`, and the progress that `status` and the metrics show.

use std::collections::BTreeSet;

use dispatcher_testkit::{Delivery, Feed, eventually};
use serde_json::Value;

use super::{
    Messages, each, ends_database, insert, numbered, outline, shared_feed, snapshot_status,
    version, wait_for_progress,
};
use crate::delivery::stop;
use crate::program::run;

/// Asserts that a running and a stopped feed each serve a request once, with new message ids.
async fn assert_serves_requests(feed: &Feed, mut messages: Messages) {
    insert(feed, "orders", numbered(2)).await;
    insert(feed, "users", numbered(1)).await;
    let daemon = feed.start().await;
    let mut all = messages.deliveries_until(ends_database).await;

    run(feed, &["snapshot", "--collection", "users", "--json"]).await.assert(0, &[]).json();
    let one = messages.deliveries_until(|message| message["op"] == "snapshotEnd").await;
    let bodies: Vec<Value> = one.iter().map(Delivery::json).collect();
    assert_eq!(outline(&bodies), ["snapshotStart users", "read users 0", "snapshotEnd users"]);
    all.extend(one);

    stop(&daemon).await;
    run(feed, &["snapshot"]).await.assert(0, &[]);
    run(feed, &["status"]).await.assert(0, &["SNAPSHOT", "requested"]);
    let daemon = feed.start().await;
    all.extend(messages.deliveries_until(ends_database).await);

    let bodies: Vec<Value> = all.iter().map(Delivery::json).collect();
    let expected = ["orders", "orders", "users", "users", "orders", "orders", "users"];
    assert_eq!(each(&bodies, "read", "collection"), expected);
    assert_eq!(all.iter().map(Delivery::id).collect::<BTreeSet<_>>().len(), all.len());
    let users = bodies.iter().filter(|it| it["op"] == "read" && it["collection"] == "users");
    assert!(users.map(version).is_sorted());

    // The last message has a copy for each collection, and a stop between them would repeat it.
    eventually("no snapshot in the status", async || snapshot_status(feed).await.is_null()).await;
    stop(&daemon).await;
    let _daemon = feed.start().await;
    insert(feed, "other", numbered(1)).await;
    messages.next("insert").await;
}

#[tokio::test]
async fn a_request_reaches_the_feed_through_its_checkpoint_document() {
    let (feed, messages) = shared_feed("*").await;
    assert_serves_requests(&feed, messages).await;
}

#[cfg(feature = "store-file")]
#[tokio::test]
async fn a_request_reaches_the_feed_through_its_checkpoint_file() {
    let (mut feed, messages) = shared_feed("*").await;
    let folder = dispatcher_testkit::Scratch::new("checkpoint");
    feed.set("feed.checkpoint_file", folder.path().join("feed.json").to_str());
    assert_serves_requests(&feed, messages).await;
}

#[tokio::test]
async fn a_request_that_no_feed_would_serve_is_refused() {
    let assert_refused = async |feed: &Feed, args: &[&str], reason: &str| {
        let ran = run(feed, &[&["snapshot"], args].concat()).await;
        assert!(matches!(ran.status, Some(1 | 2)) && ran.output().contains(reason), "{ran:?}");
    };
    let (mut feed, _messages) = shared_feed("orders").await;
    assert_refused(&feed, &[], "checkpoint").await;
    stop(&feed.set("feed.start", "now").start().await).await;
    assert_refused(&feed, &["--collection", "users"], "users").await;
    assert_eq!(snapshot_status(&feed).await, Value::Null);

    assert_refused(&crate::program::shared_feed().await.0, &[], "changes").await;
}

#[tokio::test]
async fn a_reset_to_the_beginning_gives_a_resync_and_a_snapshot() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    insert(&feed, "orders", numbered(1)).await;
    stop(&feed.set("feed.start", "now").start().await).await;

    run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    let _daemon = feed.start().await;

    for op in ["resync", "snapshotStart", "read", "snapshotEnd"] {
        messages.next(op).await;
    }
}

#[tokio::test]
async fn status_and_the_metrics_show_the_progress_while_live_changes_go_on() {
    let (mut feed, mut messages) = shared_feed("*").await;
    insert(&feed, "orders", numbered(1000)).await;
    insert(&feed, "users", numbered(1)).await;
    let daemon = feed.set("feed.snapshot_rate", 5).start().await;

    let status = wait_for_progress(&feed, "orders").await;
    assert_eq!([&status["estimate"], &status["collections_waiting"]], [1000, 1]);
    run(&feed, &["status"]).await.assert(0, &["SNAPSHOT", " live ", "/1000, 1 more"]);
    daemon.wait_for_metric("snapshot_documents", 1.0).await;
    assert_eq!(daemon.metric("snapshot_collections").await, 2.0);
    assert_eq!(daemon.metric("snapshot_estimated_documents").await, 1000.0);
    daemon.wait_for_output(&format!("began the snapshot of {}.orders", feed.database.name())).await;
    insert(&feed, "users", [bson::doc! { "_id": 1 }]).await;
    let mut all = messages.until_op("insert").await;
    assert!(all.iter().all(|message| message["op"] != "snapshotEnd"));

    stop(&daemon).await;
    let daemon = feed.set("feed.snapshot_rate", 100_000).start().await;
    all.extend(messages.until_op("snapshotEnd").await);

    assert_eq!(each(&all, "read", "id"), Vec::from_iter(0..1000), "a clean stop repeats nothing");
    daemon.wait_for_output("read the last document of the snapshot of").await;
    eventually("no snapshot", async || daemon.metric("snapshot_collections").await == 0.0).await;
    eventually("no snapshot in the status", async || snapshot_status(&feed).await.is_null()).await;
    assert!(!run(&feed, &["status"]).await.assert(0, &[]).stdout.contains("SNAPSHOT"));
}
