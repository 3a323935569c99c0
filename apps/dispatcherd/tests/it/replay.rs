//! `replay`.

use std::time::{Duration, SystemTime};

use dispatcher_testkit::{Commit, Delivery, Ledger, Process, Scratch, eventually, unique};
use serde_json::json;

use crate::program::{dispatcherd, run, shared_feed};

fn ids(messages: &[Delivery]) -> Vec<&str> {
    messages.iter().map(Delivery::id).collect()
}

#[tokio::test]
async fn a_replay_to_a_queue_sends_all_in_order_beside_the_daemon_and_to_nobody_else() {
    let (mut feed, rabbit) = shared_feed().await;
    let (ledger, queue, amqp) = (Ledger::new(7), unique("rebuild"), rabbit.client().await);
    feed.commits.insert_many(ledger.batch(300)).await.unwrap();
    amqp.declare_queue(&queue).await;
    let daemon = feed.set("feed.start", "now").start().await;

    let ran = run(&feed, &["replay", "--to-queue", &queue, "--json"]).await;

    assert_eq!(ran.assert(0, &["\"finished\": true"]).json()["published"], 300);
    let consumer = rabbit.consume(&queue);
    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
    assert!(consumer.received().iter().all(|message| message.headers()["replayed"] == true));
    assert_eq!(amqp.count(&feed.queue).await, 0);
    daemon.wait_until_leading().await;
}

#[tokio::test]
async fn times_and_a_stream_choose_the_commits_and_no_checkpoint_is_made() {
    let (feed, rabbit) = shared_feed().await;
    let amqp = rabbit.client().await;
    let commit = |number: i32| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * number as u64 + 60);
        Commit::new(number % 2, number).set("id", format!("c{number}")).at(time).build()
    };
    feed.commits.insert_many((0..5).map(commit)).await.unwrap();
    let (since, until) = ("--since=1970-01-02T00:00:00Z", "--until=1970-01-04T12:00:00Z");

    for (args, expected) in [
        (&["replay", since, until][..], &["c1", "c2", "c3"][..]),
        (&["replay", "--stream=0"], &["c0", "c2", "c4"]),
        (&["replay", "--stream=0", since, until], &["c2"]),
    ] {
        run(&feed, args).await.assert(0, &[&format!("Published {} message", expected.len())]);
        assert_eq!(ids(&amqp.drain(&feed.queue).await), expected);
    }

    let exchange = unique("elsewhere");
    let queue = amqp.tap(&exchange, "fanout").await;
    run(&feed, &["replay", "--to-exchange", &exchange]).await.assert(0, &[]);
    assert_eq!((amqp.count(&queue).await, amqp.count(&feed.queue).await), (5, 0));
    assert_eq!(feed.database.list_collection_names().await.unwrap(), [feed.commits.name()]);
}

#[tokio::test]
async fn a_replay_that_would_reach_nobody_fails() {
    let (mut feed, rabbit) = shared_feed().await;
    Ledger::new(1).write(&feed.commits, 2).await;
    let (missing, amqp) = (unique("missing"), rabbit.client().await);

    for flag in ["--to-queue", "--to-exchange", "--collection"] {
        run(&feed, &["replay", flag, &missing]).await.assert(1, &[&missing, "does not exist"]);
    }
    assert!(!amqp.exchange_exists(&missing).await);
    amqp.delete_queue(&feed.queue).await;
    feed.set("feed.on_unroutable", "warn");
    run(&feed, &["replay"]).await.assert(1, &["no message reached a queue"]);
    let backwards = ["replay", "--since=2025-01-02T00:00:00Z", "--until=2025-01-01T00:00:00Z"];
    run(&feed, &backwards).await.assert(2, &["later than"]);
}

#[tokio::test]
async fn a_replay_of_which_a_part_reached_nobody_fails() {
    let (mut feed, rabbit) = shared_feed().await;
    let (amqp, exchange) = (rabbit.client().await, unique("streams"));
    feed.commits.insert_many((0..10).map(|n| Commit::new(n, 0).build())).await.unwrap();
    amqp.declare_exchange(&exchange, "topic").await;
    amqp.bind(&feed.queue, &exchange, "3").await;
    feed.set("feed.exchange", exchange).set("feed.routing_key", "{streamId}");

    for policy in ["warn", "ignore"] {
        let ran = run(feed.set("feed.on_unroutable", policy), &["replay"]).await;
        ran.assert(1, &["Published 1 message; 9 matched no queue"]);
    }
}

#[tokio::test]
async fn poison_halts_a_replay_or_is_passed_over_and_either_way_it_fails() {
    let (mut feed, rabbit) = shared_feed().await;
    let amqp = rabbit.client().await;
    let commit = |(n, size)| Commit::new("s", n).set("id", format!("c{n}")).size(size).build();
    feed.commits.insert_many([(0, 0), (1, 9000), (2, 0)].map(commit)).await.unwrap();
    feed.set("feed.max_message_size", "4KiB");

    for (policy, sent) in [("halt", &["c0"][..]), ("quarantine", &["c0", "c2"])] {
        run(feed.set("feed.on_poison", policy), &["replay"]).await.assert(1, &["c1"]);
        assert_eq!(ids(&amqp.drain(&feed.queue).await), sent);
    }
}

#[tokio::test]
async fn an_interrupted_replay_does_not_claim_success() {
    let (feed, rabbit) = shared_feed().await;
    feed.redeclare_queue(rabbit, json!({ "x-max-length": 1, "x-overflow": "reject-publish" }))
        .await;
    Ledger::new(1).write(&feed.commits, 5).await;
    let folder = Scratch::new("config");
    let config = folder.write("dispatcher.toml", feed.config());
    let replay = Process::spawn(dispatcherd(&["replay", "--json", "--config"]).arg(config));
    eventually("a refusal", async || replay.stderr().contains("refuses")).await;

    assert_eq!(replay.terminate().await.code(), Some(1));
    assert!(replay.stdout().contains("\"finished\": false"), "{}", replay.output());
}

#[tokio::test]
async fn a_held_replay_succeeds_once_a_queue_is_bound() {
    let (feed, rabbit) = shared_feed().await;
    rabbit.client().await.delete_queue(&feed.queue).await;
    Ledger::new(1).write(&feed.commits, 1).await;
    let folder = Scratch::new("config");
    let config = folder.write("dispatcher.toml", feed.config());
    let replay = Process::spawn(dispatcherd(&["replay", "--config"]).arg(config));
    replay.wait_for_output("no queue").await;

    feed.redeclare_queue(rabbit, json!({})).await;

    assert!(replay.wait().await.success());
    assert_eq!(replay.stdout(), "Published 1 message.\n");
}
