//! The memory that large messages leave behind.
#![cfg(target_os = "linux")]

use dispatcher_testkit::{Commit, commits_collection, eventually};

use crate::program::shared_feed;

const FEEDS: u32 = 8;
const COMMIT_BYTES: usize = 12_000_000;

#[tokio::test]
async fn memory_falls_back_after_a_large_commit_through_each_feed() {
    let (mut feed, rabbit) = shared_feed().await;
    let mut collections = Vec::new();
    for name in (0..FEEDS).map(|n| format!("f{n}")) {
        collections.push(commits_collection(&feed.database, &name).await);
        feed.set(&format!("feeds.{name}.collection"), &*name);
        feed.set(&format!("feeds.{name}.checkpoint_key"), &*name);
    }
    let (daemon, amqp) = (feed.start().await, rabbit.client().await);
    daemon.wait_for_metric("leader", FEEDS.into()).await;
    daemon.wait_until_ready().await;
    let idle = daemon.heap_memory().unwrap();

    for (commits, count) in collections.iter().zip(1..) {
        commits.insert_one(Commit::new("s", 0).size(COMMIT_BYTES).build()).await.unwrap();
        daemon.wait_for_metric("published_total", count.into()).await;
    }

    eventually("memory to fall back", async || {
        let kept = daemon.heap_memory().unwrap().saturating_sub(idle);
        if kept < COMMIT_BYTES as u64 { Ok(()) } else { Err(kept) }
    })
    .await;
    assert_eq!(amqp.count(&feed.queue).await, FEEDS);
    amqp.delete_queue(&feed.queue).await;
    feed.database.drop().await.unwrap();
}
