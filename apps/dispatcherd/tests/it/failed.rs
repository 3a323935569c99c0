//! `failed list`, `redrive` and `purge`.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Arc, Mutex};

use amqprs::BasicProperties;
use dispatcher_bus::{Broker, Consumer, ExistingPattern, Failure, Message, WorkerPattern};
use dispatcher_testkit::{Amqp, Process, Rabbit, Signal, eventually, unique};
use serde_json::{Value, json};

use crate::program::{Ran, dispatcherd, finish};

/// The program with the broker's address and no other setting.
fn command(uri: &str, args: &[&str]) -> Command {
    dispatcherd(&[&["failed"], args, &["--rabbitmq-uri", uri]].concat())
}

async fn failed(args: &[&str]) -> Ran {
    finish(&mut command(&Rabbit::shared().await.uri(), args)).await
}

async fn listed(queue: &str) -> Vec<String> {
    let report = failed(&["list", queue, "--limit=1000", "--json"]).await.assert(0, &[]).json();
    let id = |message: &Value| message["id"].as_str().unwrap().to_owned();
    report["messages"].as_array().unwrap().iter().map(id).collect()
}

async fn publish(amqp: &Amqp, queue: &str, ids: &[String]) {
    for id in ids {
        amqp.publish("", queue, BasicProperties::default().with_message_id(id).finish(), "{}")
            .await;
    }
}

fn ids(count: u32) -> Vec<String> {
    (0..count).map(|n| format!("m{n}")).collect()
}

/// An empty queue, whose failure queue of this type holds the messages `m0` and so on.
async fn with_failed(kind: &str, count: u32) -> (String, String, Amqp) {
    let (queue, amqp) = (unique("work"), Rabbit::shared().await.client().await);
    let failures = format!("{queue}.failed");
    amqp.declare_queue(&queue).await;
    amqp.declare_queue_with(&failures, json!({ "x-queue-type": kind })).await;
    publish(&amqp, &failures, &ids(count)).await;
    eventually("the failed messages", async || amqp.count(&failures).await == count).await;
    (queue, failures, amqp)
}

#[tokio::test]
async fn what_a_subscriber_failed_on_is_listed_and_then_redriven_to_it() {
    let rabbit = Rabbit::shared().await;
    let (amqp, broker) = (rabbit.client().await, Broker::connect(&rabbit.uri(), "t", "t").await);
    let broker = broker.unwrap();
    for suffix in ["failed", "failures"] {
        let (queue, seen) = (unique("work"), Arc::new(Mutex::new(Vec::new())));
        let log = seen.clone();
        let consumer = Consumer::new(move |_: Value, message: Message| {
            let (mut log, id) = (log.lock().unwrap(), message.id().unwrap().to_owned());
            let is_first = !log.contains(&id);
            log.push(id);
            std::future::ready(if is_first { Err(Failure::permanent("no stock")) } else { Ok(()) })
        });
        let consumer = if suffix == "failed" {
            consumer.pattern(WorkerPattern::new().queue(&queue))
        } else {
            amqp.declare_queue(&queue).await;
            consumer.pattern(ExistingPattern::queue(&queue))
        };
        let _subscription = consumer.start(&broker).await.unwrap();
        publish(&amqp, &queue, &ids(2)).await;
        let failures = format!("{queue}.{suffix}");
        eventually("two failures", async || amqp.count(&failures).await == 2).await;

        let report = failed(&["list", &queue, "--json"]).await.assert(0, &[]).json();
        assert_eq!((&report["queue"], &report["total"]), (&json!(failures), &json!(2)));
        let first = &report["messages"][0];
        assert_eq!((&first["reason"], &first["attempts"]), (&json!("no stock"), &json!(1)));
        assert_eq!((&first["body"], first["failed_at"].is_string()), (&json!("{}"), true));
        failed(&["list", &failures, "--limit=1"]).await.assert(0, &["no stock", "1 of 2 messages"]);

        failed(&["redrive", &failures]).await.assert(0, &["Moved 2 messages"]);
        eventually("both again", async || seen.lock().unwrap().len() == 4).await;
        failed(&["list", &queue]).await.assert(0, &["is empty"]);
    }
    broker.shutdown().await;
}

#[tokio::test]
async fn listing_and_a_redrive_by_id_keep_the_other_messages_in_order() {
    for kind in ["classic", "quorum"] {
        let (queue, _, amqp) = with_failed(kind, 60).await;
        for _ in 0..3 {
            failed(&["list", &queue, "--limit=5"]).await.assert(0, &["Listed 5 of 60 messages"]);
        }
        assert_eq!(listed(&queue).await, ids(60));

        let ran = failed(&["redrive", &queue, "--id=m9", "--id=m3", "--id=nothing"]).await;

        ran.assert(1, &["Moved 2 messages", "no message with the id", "nothing"]);
        let moved = amqp.drain(&queue).await;
        assert_eq!(Vec::from_iter(moved.iter().map(|message| message.id())), ["m3", "m9"]);
        let rest = ids(60).into_iter().filter(|id| id != "m3" && id != "m9");
        assert_eq!(listed(&queue).await, Vec::from_iter(rest));
    }
}

#[tokio::test]
async fn an_interrupted_redrive_loses_nothing() {
    const COUNT: u32 = 600;
    let rabbit = Rabbit::shared().await;
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let ((queue, failures, amqp), proxy) = (with_failed("quorum", COUNT).await, rabbit.proxy());
        let redrive = Process::spawn(&mut command(&rabbit.uri_via(&proxy), &["redrive", &queue]));
        // With no pause between the counts, the redrive is held long before its end.
        dispatcher_testkit::in_time("a moved message", async {
            while amqp.count(&queue).await == 0 {}
        })
        .await;
        proxy.hold();
        redrive.signal(signal);
        if signal == Signal::SIGINT {
            redrive.wait_for_output("a second signal").await;
        }
        proxy.heal();
        assert!(!redrive.wait().await.success(), "{}", redrive.output());
        let moved = amqp.count(&queue).await;
        assert!(moved < COUNT, "the redrive was not interrupted");
        eventually("the rest to return", async || {
            amqp.count(&failures).await + amqp.count(&queue).await >= COUNT
        })
        .await;

        failed(&["redrive", &queue]).await.assert(0, &[]);

        let arrived = amqp.drain(&queue).await;
        let arrived = Vec::from_iter(arrived.iter().map(|message| message.id().to_owned()));
        assert_eq!(BTreeSet::from_iter(arrived.clone()), BTreeSet::from_iter(ids(COUNT)));
        if signal == Signal::SIGINT {
            assert!(redrive.stdout().contains(&format!("Moved {moved} ")), "{}", redrive.output());
            assert_eq!(arrived, ids(COUNT));
        }
    }
}

#[tokio::test]
async fn a_redrive_to_a_deleted_queue_fails_and_loses_nothing() {
    let (queue, failures, amqp) = with_failed("classic", 3).await;
    amqp.delete_queue(&queue).await;

    failed(&["redrive", &failures]).await.assert(1, &["no message is lost", &queue]);

    assert_eq!(listed(&failures).await, ids(3));
}

#[tokio::test]
async fn a_purge_needs_yes_and_never_touches_the_subscribers_own_queue() {
    let (queue, failures, amqp) = with_failed("classic", 3).await;
    publish(&amqp, &queue, &ids(1)).await;

    failed(&["purge", &queue]).await.assert(2, &["would delete 3 messages", "--yes"]);
    assert_eq!(amqp.count(&failures).await, 3);
    let ran = failed(&["purge", &queue, "--yes", "--json"]).await;
    assert_eq!(ran.assert(0, &[]).json(), json!({ "queue": failures, "purged": 3 }));

    amqp.delete_queue(&failures).await;
    failed(&["purge", &queue, "--yes"]).await.assert(1, &["has no failure queue"]);
    assert_eq!(amqp.count(&queue).await, 1);
}

#[tokio::test]
async fn a_missing_or_ambiguous_queue_and_a_wrong_login_are_named() {
    let (queue, failures, amqp) = with_failed("classic", 1).await;
    amqp.declare_queue(&format!("{queue}.failures")).await;
    let missing = format!("{}.failed", unique("missing"));

    failed(&["list", &queue]).await.assert(1, &["both", "the failure queue that you mean"]);
    failed(&["list", &missing]).await.assert(1, &[&missing, "does not exist"]);
    failed(&["list", &"q".repeat(255)]).await.assert(1, &["has no failure queue"]);
    finish(&mut dispatcherd(&["failed", "list", &queue])).await.assert(2, &["--rabbitmq-uri"]);
    let wrong = format!("amqp://nobody:s3cret@{}", Rabbit::shared().await.address());
    let output = finish(&mut command(&wrong, &["list", &queue])).await.assert(1, &[]).output();

    assert!(output.contains("nobody") && !output.contains("s3cret"), "{output}");
    assert_eq!(listed(&failures).await, ids(1));
    assert!(!amqp.queue_exists(&missing).await);
}
