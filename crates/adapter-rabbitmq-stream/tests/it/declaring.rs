//! The stream is declared if it is missing, and refused if it is something else.

use std::time::Duration;

use dispatcher_core::{FaultClass, Message};
use dispatcher_testkit::{Rabbit, eventually, unique};
use serde_json::json;

use crate::fixture::*;

#[tokio::test]
async fn a_new_stream_gets_the_retention_and_an_existing_one_keeps_its_own() {
    let rabbit = Rabbit::shared().await;
    let (uri, amqp) = (rabbit.stream_uri(), rabbit.client().await);
    let [single, several, existing] = ["single", "several", "existing"].map(unique);
    declare_stream(&amqp, &existing).await;

    for publisher in
        [publisher(&uri, &single), partitioned(&uri, &several, 2), publisher(&uri, &existing)]
    {
        let limited = publisher.max_age(Duration::from_secs(90)).max_bytes(5_000_000_000);
        assert_confirmed(&mut connected(limited).await, &message(1)).await;
    }

    // The broker refuses a declare whose retention differs from the stream's.
    let mut limited = json!({
        "x-queue-type": "stream", "x-max-age": "90s", "x-max-length-bytes": 5_000_000_000_i64,
    });
    assert!(amqp.queue_exists(&single).await);
    amqp.declare_queue_with(&single, limited.clone()).await;
    // The broker adds this to the partitions of a super stream.
    limited["x-queue-leader-locator"] = "balanced".into();
    for partition in [0, 1].map(|number| format!("{several}-{number}")) {
        assert!(amqp.queue_exists(&partition).await, "{partition}");
        amqp.declare_queue_with(&partition, limited.clone()).await;
    }
    declare_stream(&amqp, &existing).await;
}

/// With the broker's own segment size, the stream would reach 500 MB and then lose all of it.
#[tokio::test]
async fn a_small_size_limit_removes_the_oldest_messages_and_keeps_the_rest() {
    let (rabbit, stream) = (Rabbit::shared().await, unique("small"));
    let limited = publisher(&rabbit.stream_uri(), &stream).max_bytes(50_000_000);
    let mut limited = connected(limited).await;
    for number in 0..65 {
        assert_confirmed(&mut limited, &Message::new(number.to_string(), vec![0; 1_000_000])).await;
    }

    let oldest = eventually("the retention", async || {
        let first = rabbit.read_stream(&stream).wait_for(1).await.remove(0);
        first.id().parse::<u32>().ok().filter(|number| *number > 0)
    });
    assert!(oldest.await <= 25);
    rabbit.client().await.delete_queue(&stream).await;
}

#[tokio::test]
async fn a_name_or_a_limit_that_would_harm_the_broker_or_the_stream_is_refused() {
    let uri = Rabbit::shared().await.stream_uri();
    assert_says(&refusal(publisher(&uri, &"n".repeat(201))).await, "200 bytes");
    assert_says(&refusal(publisher(&uri, "tiny").max_bytes(49_999_999)).await, "50MB");

    let longest = format!("{:n<200}", unique("long"));
    assert_confirmed(&mut connected(partitioned(&uri, &longest, 2)).await, &message(1)).await;
}

#[tokio::test]
async fn a_queue_that_is_no_stream_is_refused() {
    let (rabbit, queue) = (Rabbit::shared().await, unique("classic"));
    rabbit.client().await.declare_queue(&queue).await;

    let fault = refusal(publisher(&rabbit.stream_uri(), &queue)).await;

    assert_eq!(fault.class(), FaultClass::Transient, "it can be repaired while the feed waits");
    assert_says(&fault, &queue);
}

#[tokio::test]
async fn a_super_stream_with_another_number_of_partitions_is_refused() {
    let (rabbit, stream) = (Rabbit::shared().await, unique("three"));
    let uri = rabbit.stream_uri();
    for _ in 0..2 {
        connected(partitioned(&uri, &stream, 3)).await;
    }

    for partitions in [2, 4] {
        let fault = refusal(partitioned(&uri, &stream, partitions)).await;
        assert_eq!(fault.class(), FaultClass::Transient, "it can be repaired while the feed waits");
        assert_says(&fault, "3 partitions");
        assert_says(&fault, "if a partition was deleted");
    }
    assert!(!rabbit.client().await.queue_exists(&format!("{stream}-3")).await);
}

#[tokio::test]
async fn only_a_missing_stream_needs_the_permission_to_configure() {
    let (rabbit, stream) = (configured().await, unique("guarded"));
    let uri = |user| format!("rabbitmq-stream://{user}:{user}@{}", rabbit.stream_address());
    assert_says(&refusal(publisher(&uri("writer"), &stream)).await, "configure");

    declare_stream(&rabbit.client().await, &stream).await;

    assert_confirmed(&mut connected(publisher(&uri("writer"), &stream)).await, &message(1)).await;
    assert_says(&refusal(publisher(&uri("reader"), &stream)).await, "write");
}

#[tokio::test]
async fn deleting_the_stream_ends_an_idle_link() {
    let (rabbit, stream) = (Rabbit::shared().await, unique("deleted"));
    let mut publisher = connected(publisher(&rabbit.stream_uri(), &stream)).await;

    rabbit.client().await.delete_queue(&stream).await;

    assert_eq!(failure(&mut publisher).await.class(), FaultClass::Transient);
}
