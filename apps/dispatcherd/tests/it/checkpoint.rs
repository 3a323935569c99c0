//! `checkpoint show` and `checkpoint reset`.

use std::time::{Duration, SystemTime};

use bson::doc;
use dispatcher_testkit::{Commit, Feed, Rabbit, Scratch};

use crate::program::{run, shared_feed};

/// The ids that a new daemon sends before it goes on to a new commit.
async fn resent(feed: &Feed, rabbit: &Rabbit) -> Vec<String> {
    let (daemon, amqp) = (feed.start().await, rabbit.client().await);
    let last = Commit::new("last", 0).set("id", "last").build();
    feed.commits.insert_one(last).await.unwrap();
    let mut ids = Vec::new();
    while ids.last().is_none_or(|id| id != "last") {
        ids.push(amqp.next(&feed.queue).await.id().to_owned());
    }
    assert!(daemon.terminate().await.success());
    feed.commits.delete_one(doc! { "id": "last" }).await.unwrap();
    amqp.drain(&feed.queue).await;
    ids.pop();
    ids
}

#[tokio::test]
async fn a_reset_moves_the_feed_to_the_beginning_a_time_or_now() {
    let (feed, rabbit) = shared_feed().await;
    let day = |day: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + day * 86_400);
    let commits = [0, 1].map(|n| Commit::new("s", n).set("id", format!("c{n}")).at(day(n as u64)));
    feed.commits.insert_many(commits.map(Commit::build)).await.unwrap();
    let reset = async |to| run(&feed, &["checkpoint", "reset", "--to", to]).await;

    reset("beginning").await.assert(0, &["nothing is saved", "a replay from the beginning"]);
    assert_eq!(resent(&feed, rabbit).await, ["c0", "c1"]);

    reset("2023-11-15T12:00:00+02:00").await.assert(0, &["a replay from 2023-11-15T10:00:00Z"]);
    assert_eq!(resent(&feed, rabbit).await, ["c1"]);

    feed.commits.insert_one(Commit::new("s", 2).build()).await.unwrap();
    reset("now").await.assert(0, &["The checkpoint was", "now resumes at"]);
    assert_eq!(resent(&feed, rabbit).await, [""; 0]);

    reset("2999-01-01T00:00:00Z").await.assert(2, &["later than"]);
}

#[tokio::test]
async fn a_reset_is_refused_while_the_lease_is_held() {
    let (mut feed, _) = shared_feed().await;
    let daemon = feed.set("lease.ttl", "60s").start().await;
    let owner = format!(":{}", daemon.pid());

    let refused = run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await;

    refused.assert(1, &[&owner, "stop every instance"]);
    let shown = run(&feed, &["checkpoint", "show", "--json"]).await;
    assert_eq!(shown.assert(0, &[&owner]).json()[0]["state"]["progress"]["phase"], "live");
}

#[tokio::test]
async fn a_refused_checkpoint_halts_the_feed_until_it_is_reset() {
    let (feed, _) = shared_feed().await;
    let foreign = doc! { "_id": "dispatcher_resume", "dispatcherd": { "format": 3 } };
    feed.checkpoints().insert_one(&foreign).await.unwrap();

    run(&feed, &[]).await.assert(1, &["format 3", "checkpoint reset"]);
    run(&feed, &["checkpoint", "show"]).await.assert(1, &["format 3"]);
    assert_eq!(feed.checkpoint().await, foreign);

    let reset = run(&feed, &["checkpoint", "reset", "--to", "now", "--json"]).await;
    assert!(reset.assert(0, &[]).json()["old"]["error"].as_str().unwrap().contains("format 3"));
    feed.start().await;
}

#[tokio::test]
async fn a_reset_prints_all_of_another_feeds_checkpoint() {
    let (feed, _) = shared_feed().await;
    feed.start().await.terminate().await;
    let stored = feed.checkpoint().await.to_string();

    let reset = run(&feed, &["checkpoint", "reset", "--to=now", "--exchange=other"]).await;

    reset.assert(0, &["belongs to", &stored]);
}

#[tokio::test]
async fn only_a_forced_reset_replaces_the_checkpoint_of_another_collection() {
    let folder = Scratch::new("checkpoint");
    for file in [String::new(), folder.path().join("feed.json").display().to_string()] {
        let (mut feed, rabbit) = shared_feed().await;
        feed.set("feed.checkpoint_file", file).start().await.terminate().await;
        feed.commits.insert_one(Commit::new("s", 0).set("id", "c0").build()).await.unwrap();
        let reset = ["checkpoint", "reset", "--to=now", "--collection=tw_audit_commits", "--force"];

        run(&feed, &reset[..4]).await.assert(1, &["belongs to", "tw_master_commits", "--force"]);
        assert_eq!(resent(&feed, rabbit).await, ["c0"]);

        run(&feed, &reset).await.assert(0, &["now resumes at"]);
        run(&feed, &[]).await.assert(1, &["belongs to", "tw_audit_commits"]);
    }
}
