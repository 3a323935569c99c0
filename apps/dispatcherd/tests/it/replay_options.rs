//! `replay` with `--id`, `--sequence`, `--dry-run` and `--rate`.

use std::time::{Duration, Instant};

use bson::doc;
use dispatcher_testkit::{Commit, Feed, Rabbit, unique};
use serde_json::{Value, json};

use crate::program::{run, shared_feed};

/// The streams `a` and `b`, each with the commits 0 to 5, whose ids are `a0` and so on.
async fn with_two_streams() -> (Feed, &'static Rabbit) {
    let (feed, rabbit) = shared_feed().await;
    let commit = |n, stream| Commit::new(stream, n).set("id", format!("{stream}{n}")).build();
    feed.commits.insert_many((0..6).flat_map(|n| [commit(n, "a"), commit(n, "b")])).await.unwrap();
    (feed, rabbit)
}

async fn drained(feed: &Feed, rabbit: &Rabbit) -> String {
    let messages = rabbit.client().await.drain(&feed.queue).await;
    Vec::from_iter(messages.iter().map(|message| message.id())).join(" ")
}

#[tokio::test]
async fn ids_and_ranges_choose_the_commits_which_keep_their_streams_order() {
    let (feed, rabbit) = with_two_streams().await;
    for (args, expected) in [
        ("--id=a4 --id=b0 --id=a1 --id=a4", "a1 a4 b0"),
        ("--stream=a --sequence=3", "a3"),
        ("--stream=b --sequence=1..3", "b1 b2 b3"),
        ("--stream=a --sequence=4..", "a4 a5"),
        ("--stream=a --sequence=..1", "a0 a1"),
    ] {
        let args = Vec::from_iter(["replay"].into_iter().chain(args.split(' ')));
        run(&feed, &args).await.assert(0, &[]);
        assert_eq!(drained(&feed, rabbit).await, expected);
    }
}

#[tokio::test]
async fn a_wrong_selection_is_refused_and_sends_nothing() {
    let (mut feed, rabbit) = with_two_streams().await;
    for (args, status, text) in [
        ("--id=a1 --id=zz", 1, r#"has the id ["zz"], so nothing was sent"#),
        (r#"--id={"$ne":null}"#, 1, "nothing was sent"),
        ("--stream=a --sequence=6..", 1, "its last commitSequence is 5"),
        ("--id=a1 --stream=a", 2, "cannot be combined"),
        ("--sequence=1", 2, "add --stream"),
        ("--stream=a --sequence=3..1", 2, "ends before it starts"),
        ("--stream=a --sequence=..", 2, "such as 5, 5..9"),
        ("--stream=a --sequence=1-3", 2, "such as 5, 5..9"),
        ("--rate=0", 2, "from 1 up"),
        ("--job=../other", 2, "invalid name"),
    ] {
        let args = Vec::from_iter(["replay"].into_iter().chain(args.split(' ')));
        run(&feed, &args).await.assert(status, &[text]);
    }
    let of_outbox = ["replay", "--stream=a", "--sequence=1"];
    run(feed.set("feed.publish", "outbox"), &of_outbox).await.assert(2, &["no commitSequence"]);
    assert_eq!(drained(&feed, rabbit).await, "");
}

#[tokio::test]
async fn an_outboxs_documents_are_chosen_by_their_id_field_and_sent_by_their_order_field() {
    let (mut feed, rabbit) = shared_feed().await;
    let event = |n: i32| doc! { "_id": -n, "event": format!("e{n}"), "version": n, "payload": 1 };
    feed.database.collection("outbox").insert_many((1..5).map(event)).await.unwrap();
    feed.set("feed.collection", "outbox").make_outbox(rabbit, "keep").await;
    feed.set("feed.outbox.id", "/event").set("feed.outbox.order", "/version");

    run(&feed, &["replay", "--id=e3", "--id=e1"]).await.assert(0, &[]);

    assert_eq!(drained(&feed, rabbit).await, "e1 e3");
}

#[tokio::test]
async fn a_dry_run_names_what_the_replay_then_sends_and_leaves_no_trace() {
    let (mut feed, rabbit) = with_two_streams().await;
    feed.commits.insert_many((0..100).map(|n| Commit::new("c", n).build())).await.unwrap();
    let (amqp, missing) = (rabbit.client().await, unique("missing"));

    let ran = run(&feed, &["replay", "--dry-run", "--job=j", "--json"]).await;
    let texts = ["and 12 more", "Would publish 112 messages"];
    run(&feed, &["replay", "--dry-run", "--exchange", &missing]).await.assert(0, &texts);

    assert_eq!(amqp.count(&feed.queue).await, 0);
    assert!(!amqp.exchange_exists(&missing).await);
    assert_eq!(feed.database.list_collection_names().await.unwrap(), [feed.commits.name()]);
    run(&feed, &["replay"]).await.assert(0, &[]);
    let (sent, preview) = (amqp.drain(&feed.queue).await, ran.assert(0, &[]).json());
    let first = sent[..100].iter().map(|message| {
        json!({
            "id": message.id(),
            "stream": message.headers()["streamId"],
            "exchange": message.exchange,
            "routing_key": message.routing_key,
            "bytes": message.body.len(),
        })
    });
    assert_eq!(preview["first"], Value::from_iter(first));
    assert_eq!(preview["messages"], sent.len());
    assert_eq!(preview["bytes"], sent.iter().map(|message| message.body.len()).sum::<usize>());

    run(&feed, &["replay", "--dry-run", "--to-queue", &missing]).await.assert(1, &["not exist"]);
    feed.commits.insert_one(Commit::new("a", 6).set("id", "a6").size(9000).build()).await.unwrap();
    feed.set("feed.max_message_size", "4KiB");
    for (policy, text) in [("halt", "would halt at \"a6\""), ("quarantine", "1 poison commit")] {
        let ran = run(feed.set("feed.on_poison", policy), &["replay", "--dry-run", "--stream=a"]);
        ran.await.assert(1, &["Would publish 6 messages", text]);
    }
}

#[tokio::test]
async fn a_rate_counts_messages_and_not_commits() {
    let (mut feed, rabbit) = shared_feed().await;
    let events = vec![doc! { "type": "order.changed" }; 10];
    let commits = (0..7).map(|n| Commit::new("s", n).set("events", events.clone()).build());
    feed.commits.insert_many(commits).await.unwrap();
    feed.set("feed.publish", "events").set("feed.exchange_type", "headers");

    let started = Instant::now();
    run(&feed, &["replay", "--rate=20"]).await.assert(0, &["Published 70 messages"]);

    // The last commit waits for the 60 messages before it. A slow machine only adds to that.
    assert!(started.elapsed() >= Duration::from_millis(2900), "{:?}", started.elapsed());
    assert_eq!(rabbit.client().await.count(&feed.queue).await, 70);
}
