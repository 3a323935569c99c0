//! RabbitMQ's own stream client for Node reads the messages, and agrees on their partitions.

use std::collections::HashSet;

use bson::Bson;
use dispatcher_testkit::{Commit, Delivery, Rabbit, node, unique};
use serde_json::{Value, json};

use super::shared_feed;
use crate::delivery::{Mode, insert_many};

#[tokio::test]
async fn it_reads_a_super_stream_and_routes_the_same_keys_to_the_same_partitions() {
    let (feed, stream) = shared_feed(Mode::ChangeStream, Some(3)).await;
    let (rabbit, copy) = (Rabbit::shared().await, unique("copy"));
    let (node, _daemon) = tokio::join!(node(&["rabbitmq-stream-js-client@1.0.0"]), feed.start());
    // The hash takes four bytes at a time, so the keys have every length.
    let texts = (1..=24).flat_map(|n| ["k".repeat(n), format!("ü-{}", n * 37)]).map(Bson::from);
    let keys = Vec::from_iter(texts.chain([7, 70_000].map(Bson::from)));
    let commit = |(n, key)| Commit::new(key, 0).size(n * 100).build();
    insert_many(&feed, keys.iter().cloned().enumerate().map(commit).collect()).await;
    stream.wait_for(keys.len()).await;

    let args = [&rabbit.stream_uri(), &stream.name, &keys.len().to_string(), &copy];
    let script = node.spawn(include_str!("node_client.js"), &args.map(String::as_str)).await;
    script.wait_for_output("sent\n").await;

    let read: HashSet<Value> = script.stdout().lines().map(|line| line.parse().unwrap()).collect();
    let written = stream.partitions.iter().flat_map(|partition| partition.received());
    assert_eq!(read, written.map(|message| as_node_prints(&message)).collect());
    for (number, partition) in stream.partitions.iter().enumerate() {
        let theirs = rabbit.read_stream(&format!("{copy}-{number}"));
        theirs.wait_for(partition.count()).await;
        assert!(partition.count() > 0 && theirs.ids() == partition.ids(), "partition {number}");
    }
}

fn as_node_prints(message: &Delivery) -> Value {
    let mut headers = message.headers();
    headers.as_object_mut().unwrap().retain(|name, _| !name.starts_with("x-"));
    let content_type = message.properties.content_type();
    json!({ "id": message.id(), "contentType": content_type, "headers": headers, "body": message.text() })
}
