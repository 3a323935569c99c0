//! The commands, for a feed that publishes to a stream.

use bson::Document;
use dispatcher_testkit::{Commit, Ledger, Rabbit, free_port, unique};

use super::shared_feed;
use crate::delivery::{Mode, insert_many, stop};
use crate::program::run;

fn commit(id: &str, bytes: usize) -> Document {
    Commit::new(id, 0).set("id", id).size(bytes).build()
}

#[tokio::test]
async fn poison_halts_or_is_quarantined_and_a_redrive_appends_it() {
    let (mut feed, stream) = shared_feed(Mode::ChangeStream, None).await;
    let daemon = feed.start().await;
    // The broker's frame is too small for the first, and the feed's later limit for the second.
    let large = [commit("huge", 1_100_000), commit("large", 9000)];
    insert_many(&feed, [&[commit("a", 0)], &large[..], &[commit("b", 0)]].concat()).await;
    assert_eq!(daemon.wait().await.code(), Some(1));
    assert!(["\"huge\"", "on_poison"].iter().all(|text| daemon.output().contains(text)));

    feed.set("feed.on_poison", "quarantine").set("feed.max_message_size", "4KiB");
    let daemon = feed.start().await;
    daemon.wait_for_metric("quarantined_total", 2.0).await;
    stream.wait_for(2).await;
    feed.set("feed.max_message_size", "");
    run(&feed, &["quarantine", "redrive", "huge"]).await.assert(1, &["failed"]);
    run(&feed, &["quarantine", "redrive", "large"]).await.assert(0, &["published"]);
    insert_many(&feed, vec![commit("c", 0)]).await;

    stream.wait_for(4).await;
    assert_eq!(stream.reader().ids(), ["a", "b", "large", "c"]);
}

#[tokio::test]
async fn a_replay_is_not_taken_for_a_repeat_and_does_not_disturb_the_feed() {
    let ((feed, stream), ledger) = (shared_feed(Mode::ChangeStream, None).await, Ledger::new(5));
    let (rabbit, queue) = (Rabbit::shared().await, unique("rebuild"));
    rabbit.client().await.declare_queue(&queue).await;
    let daemon = feed.start().await;
    insert_many(&feed, ledger.batch(20)).await;
    stream.wait_for(20).await;

    run(&feed, &["replay"]).await.assert(0, &["Published 20 messages"]);
    run(&feed, &["replay", "--to-queue", &queue]).await.assert(0, &["Published 20 messages"]);

    assert_eq!(ledger.assert_delivered(&rabbit.consume(&queue)).await.duplicated, 0);
    stop(&daemon).await;
    let _daemon = feed.start().await;
    insert_many(&feed, ledger.batch(20)).await;
    assert_eq!(ledger.assert_delivered(stream.reader()).await.duplicated, 20);
    let replayed =
        stream.reader().received().into_iter().map(|it| it.headers()["replayed"] == true);
    assert_eq!(Vec::from_iter(replayed), [[false; 20], [true; 20], [false; 20]].concat());
}

#[tokio::test]
async fn check_declares_nothing_and_trace_follows_a_commit() {
    let (mut feed, stream) = shared_feed(Mode::ChangeStream, None).await;
    let amqp = Rabbit::shared().await.client().await;
    run(&feed, &["check"]).await.assert(0, &[&stream.name]);
    assert!(!amqp.queue_exists(&stream.name).await);

    let daemon = feed.start().await;
    insert_many(&feed, vec![commit("sent", 0)]).await;
    let arrived = stream.reader().wait_for(1).await.remove(0);
    stop(&daemon).await;
    insert_many(&feed, vec![commit("waiting", 0)]).await;

    let checked = run(&feed, &["check"]).await;
    assert!(!checked.assert(0, &[&stream.name]).output().contains("WARN"), "{checked:?}");
    let traced = run(&feed, &["trace", "sent", "--json"]).await.assert(0, &["passed"]).json();
    assert_eq!(traced["found"][0]["messages"][0]["body"], arrived.text());
    run(&feed, &["trace", "waiting"]).await.assert(1, &["has yet to send it"]);

    feed.set("rabbitmq.stream_uri", format!("rabbitmq-stream://127.0.0.1:{}", free_port()));
    run(&feed, &["check"]).await.assert(1, &["rabbitmq-plugins enable rabbitmq_stream"]);
}

#[tokio::test]
async fn check_warns_of_deleting_documents_whose_messages_have_no_replica() {
    let (mut feed, _) = shared_feed(Mode::ChangeStream, None).await;
    feed.set("feed.collection", "outbox").set("feed.publish", "outbox");
    let kept = run(&feed, &["check"]).await;
    assert!(!kept.assert(0, &[]).output().contains("no replica"), "{kept:?}");

    run(feed.set("feed.after_delivery", "delete"), &["check"]).await.assert(0, &["no replica"]);
}

#[tokio::test]
async fn without_deduplication_a_feed_goes_on_in_a_new_stream() {
    let ((mut feed, stream), ledger) =
        (shared_feed(Mode::ChangeStream, None).await, Ledger::new(5));
    let (rabbit, daemon) =
        (Rabbit::shared().await, feed.set("feed.deduplicate", false).start().await);
    insert_many(&feed, ledger.batch(20)).await;
    stream.assert_exactly_once(&feed, &ledger).await;
    stop(&daemon).await;
    rabbit.client().await.delete_queue(&stream.name).await;

    let _daemon = feed.start().await;
    insert_many(&feed, vec![commit("next", 0)]).await;

    assert_eq!(rabbit.read_stream(&stream.name).wait_for(1).await[0].id(), "next");
}
