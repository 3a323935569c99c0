//! The main job: commits go from MongoDB to a consumer, across a crash.

use std::time::Duration;

use anyhow::{Result, ensure};
use dispatcher_testkit::{Commit, Delivery, Feed, Ledger};

use super::stage::{Stage, heading};

pub(super) async fn play(stage: &Stage) -> Result<Feed> {
    heading("dispatcherd publishes each commit from MongoDB to RabbitMQ");
    println!(
        "A commit is a document with new events. The Node.js event store tapeworm writes these."
    );
    let mut feed = stage.feed("demo").await;
    feed.set("lease.ttl", "2s");
    let consumer = stage.rabbit.consume(&feed.queue);
    let daemon = feed.start().await;
    let ledger = Ledger::new(20);
    let story = [
        ("order.created", r#"{"customer":7}"#),
        ("order.line.added", r#"{"sku":"A-1","price":19.95}"#),
        ("order.paid", r#"{"total":19.95}"#),
    ];
    let (uri, stream) = (stage.mongo.uri(), "order-1042");
    for (sequence, (kind, payload)) in (0..).zip(story) {
        let expected = ledger.record(Commit::new(stream, sequence));
        let args = [&uri, feed.database.name(), stream, expected.get_str("id")?, kind, payload];
        stage.tapeworm.run(include_str!("commit.js"), &args).await;
        println!("wrote     {stream} #{sequence} {kind}");
        let received = consumer.wait_for(ledger.written()).await;
        println!("received  {}", describe(&received[received.len() - 1]));
    }

    heading("dispatcherd is killed under load, and nothing is lost");
    let load = ledger.load(&feed.commits, Duration::from_millis(1));
    consumer.wait_for(200).await;
    daemon.kill().await;
    println!("SIGKILL after {} deliveries; the writer goes on", consumer.count());
    let daemon = feed.start().await;
    println!("started again, with {} commits written so far", ledger.written());
    load.stop().await;
    println!("{}", ledger.assert_delivered(&consumer).await);
    ensure!(daemon.terminate().await.success(), "dispatcherd failed:\n{}", daemon.output());
    Ok(feed)
}

/// Shows whatever arrives, until it is dropped.
pub(super) async fn keep_running(stage: &Stage, feed: Feed) -> Result<()> {
    let consumer = stage.rabbit.consume(&feed.queue);
    let daemon = feed.start().await;
    let (program, config) = (stage.dispatcherd.display(), daemon.config_file().display());
    heading("Still running; Ctrl-C stops everything");
    println!("dispatcherd answers on http://{}/metrics, and runs with\n", daemon.http_address());
    println!("{}", feed.config());
    println!("For a RabbitMQ stream, rabbitmq.stream_uri is {}\n", stage.rabbit.stream_uri());
    println!(
        "Insert into {} and it shows below. In another terminal, try",
        feed.commits.namespace()
    );
    println!("  {program} status --config {config}");
    println!("  {program} replay --config {config} --stream order-1042");
    println!("  {program} --config {config}    # a standby\n");
    let mut shown = 0;
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        ensure!(daemon.status().is_none(), "dispatcherd ended:\n{}", daemon.output());
        if consumer.count() > shown {
            for delivery in &consumer.received()[shown..] {
                println!("received  {}", describe(delivery));
                shown += 1;
            }
        }
    }
}

fn describe(delivery: &Delivery) -> String {
    let commit = delivery.json();
    let event = &commit["events"][0];
    match (commit["streamId"].as_str(), event["type"].as_str()) {
        (Some(stream), Some(kind)) => {
            format!("{stream} #{} {kind} {}", commit["commitSequence"], event["payload"])
        }
        _ => commit.to_string(),
    }
}
