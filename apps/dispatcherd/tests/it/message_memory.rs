//! The memory that large messages leave behind.
#![cfg(target_os = "linux")]

use dispatcher_testkit::{Commit, Signal, commits_collection, eventually};

use crate::program::shared_feed;

const FEEDS: u32 = 5;
const COMMIT_BYTES: usize = 12_000_000;

#[tokio::test]
async fn memory_falls_back_after_large_commits_in_turn_and_at_once() {
    let (mut feed, rabbit) = shared_feed().await;
    let mut collections = Vec::new();
    for name in (0..FEEDS).map(|n| format!("f{n}")) {
        collections.push(commits_collection(&feed.database, &name).await);
        feed.set(&format!("feeds.{name}.collection"), &*name);
        feed.set(&format!("feeds.{name}.checkpoint_key"), &*name);
    }
    let (daemon, amqp) = (feed.set("lease.ttl", "60s").start().await, rabbit.client().await);
    daemon.wait_for_metric("leader", FEEDS.into()).await;
    daemon.wait_until_ready().await;
    let idle = daemon.heap_memory().unwrap();

    let commit = |sequence| Commit::new("s", sequence).size(COMMIT_BYTES).build();
    let fall_back = async || {
        eventually("memory to fall back", async || {
            let kept = daemon.heap_memory().unwrap().saturating_sub(idle);
            if kept < COMMIT_BYTES as u64 { Ok(()) } else { Err(kept) }
        })
        .await;
    };

    for (commits, count) in collections.iter().zip(1..) {
        commits.insert_one(commit(0)).await.unwrap();
        daemon.wait_for_metric("published_total", count.into()).await;
    }
    fall_back().await;

    // Large blocks that live at the same time are what an allocator is apt to keep.
    daemon.signal(Signal::SIGSTOP);
    for commits in &collections {
        commits.insert_one(commit(1)).await.unwrap();
    }
    daemon.signal(Signal::SIGCONT);
    daemon.wait_for_metric("published_total", (2 * FEEDS).into()).await;
    fall_back().await;

    assert_eq!(amqp.count(&feed.queue).await, 2 * FEEDS);
    amqp.delete_queue(&feed.queue).await;
    feed.database.drop().await.unwrap();
}
