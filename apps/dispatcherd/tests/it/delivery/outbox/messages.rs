//! What an outbox's documents become, and which of them are deleted.

use bson::spec::BinarySubtype;
use bson::{Binary, Document, doc};
use dispatcher_testkit::{Ledger, Mongo, MongoOptions, eventually};
use serde_json::json;

use super::{outbox, shared_outbox, stored, write};
use crate::delivery::{Mode, insert_many, privilege, stop, use_narrow_user};
use crate::program::run;

const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[tokio::test]
async fn debeziums_documents_need_no_further_keys() {
    let (feed, rabbit) = shared_outbox("keep").await;
    let (_daemon, consumer) = (feed.start().await, rabbit.consume(&feed.queue));
    let bytes = Binary { subtype: BinarySubtype::Generic, bytes: vec![0, 255] };
    let event = |id: &str, mut own: Document| {
        own.extend(
            doc! { "_id": id, "aggregatetype": "order", "aggregateid": "1042", "type": "Paid" },
        );
        own
    };

    let traced = doc! { "payload": { "n": i64::MAX }, "traceparent": TRACE, "tracestate": "a=1" };
    let text = doc! { "payload": "{ \"total\": 5 }", "correlationId": "request-9" };
    insert_many(
        &feed,
        vec![event("a", traced), event("b", text), event("c", doc! { "payload": bytes })],
    )
    .await;

    let [document, text, binary] = consumer.wait_for(3).await.try_into().unwrap();
    assert_eq!((document.id(), &*document.routing_key), ("a", "outbox.event.order"));
    assert_eq!(document.properties.message_type().unwrap(), "Paid");
    assert_eq!(document.properties.correlation_id(), None);
    assert_eq!(document.json(), json!({ "n": i64::MAX }));
    let headers = json!({
        "collection": "outbox", "aggregateType": "order", "aggregateId": "1042",
        "traceparent": TRACE, "tracestate": "a=1",
    });
    assert_eq!(document.headers(), headers);
    assert_eq!(text.text(), "{ \"total\": 5 }");
    assert_eq!(text.properties.correlation_id().unwrap(), "request-9");
    assert_eq!(binary.body, [0, 255]);
    assert_eq!(binary.properties.content_type().unwrap(), "application/octet-stream");
    assert_eq!(stored(&feed).await, 3);
}

#[tokio::test]
async fn another_shape_is_read_by_config() {
    let (mut feed, rabbit) = shared_outbox("keep").await;
    feed.set("feed.outbox.id", "/meta/id").set("feed.outbox.body", "data");
    feed.set("feed.outbox.type", "meta.name").set("feed.routing_key", "{/meta/tenant}.{eventType}");
    feed.set("feed.headers.attempt", "{/meta/attempt}").set("feed.headers.\"x-*\"", "{/extra}");
    let (_daemon, consumer) = (feed.start().await, rabbit.consume(&feed.queue));

    let meta = doc! { "id": 7, "name": "paid", "tenant": "acme", "attempt": 2 };
    insert_many(&feed, vec![doc! { "meta": meta, "data": [1], "extra": { "by": "web" } }]).await;

    let [message] = consumer.wait_for(1).await.try_into().unwrap();
    assert_eq!((message.id(), &*message.routing_key, message.text()), ("7", "acme.paid", "[1]"));
    assert_eq!(message.headers(), json!({ "collection": "outbox", "attempt": 2, "x-by": "web" }));
}

#[tokio::test]
async fn pointers_and_headers_work_in_a_feed_of_commits() {
    let (mut feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    feed.set("feed.headers.First", "{/events/0/type}");
    let (_daemon, consumer) = (feed.start().await, rabbit.consume(&feed.queue));

    Ledger::new(1).write(&feed.commits, 1).await;

    assert_eq!(consumer.wait_for(1).await[0].headers()["First"], "order.changed");
}

#[tokio::test]
async fn a_quarantined_document_is_kept_and_can_be_corrected_and_redriven() {
    let (mut feed, rabbit) = shared_outbox("delete").await;
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    stop(&feed.start().await).await;
    insert_many(&feed, vec![doc! { "_id": "bad", "aggregatetype": "order", "data": 1 }]).await;
    write(&feed, &ledger, 20).await;
    run(&feed, &[]).await.assert(1, &["\"bad\"", "/payload is missing", "outbox.body"]);

    let _daemon = feed.set("feed.on_poison", "quarantine").start().await;
    feed.assert_delivered(&ledger, &consumer).await;
    eventually("the record", async || {
        run(&feed, &["quarantine", "list"]).await.stdout.contains("bad")
    })
    .await;
    feed.commits.update_one(doc! {}, doc! { "$rename": { "data": "payload" } }).await.unwrap();
    run(&feed, &["quarantine", "redrive", "bad"]).await.assert(0, &[]);

    assert_eq!(consumer.wait_for(21).await[20].id(), "bad");
    assert_eq!(stored(&feed).await, 1);
}

#[tokio::test]
async fn a_document_that_matches_no_queue_is_deleted_only_once_a_queue_takes_it() {
    let (mut feed, rabbit) = shared_outbox("delete").await;
    let amqp = rabbit.client().await;
    amqp.delete_queue(&feed.queue).await;
    let daemon = feed.set("feed.on_unroutable", "ignore").start().await;
    write(&feed, &Ledger::new(3), 10).await;
    daemon.wait_for_metric("unroutable_total", 10.0).await;
    stop(&daemon).await;

    let (ledger, daemon) = (Ledger::new(3), feed.set("feed.on_unroutable", "hold").start().await);
    write(&feed, &ledger, 5).await;
    daemon.wait_for_metric("unroutable_total", 1.0).await;
    assert_eq!(stored(&feed).await, 15);
    feed.redeclare_queue(rabbit, json!({})).await;

    feed.assert_delivered(&ledger, &rabbit.consume(&feed.queue)).await;
    daemon.wait_for_metric("deleted_total", 5.0).await;
    assert_eq!(stored(&feed).await, 10);
}

#[tokio::test]
async fn a_feed_that_may_not_delete_halts_and_leaves_nothing_behind_once_it_may() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let (mut feed, rabbit) = outbox(&mongo, "delete").await;
    use_narrow_user(&mongo, &mut feed).await;
    let remove = vec![privilege(&feed, "outbox", &["remove"])];
    run(&feed, &["check"]).await.assert(1, &["lacks", "remove"]);
    run(feed.clone().set("feed.after_delivery", "keep"), &["check"]).await.assert(0, &[]);

    let (ledger, consumer, daemon) =
        (Ledger::new(3), rabbit.consume(&feed.queue), feed.start().await);
    write(&feed, &ledger, 30).await;
    assert_eq!(daemon.wait().await.code(), Some(1));
    assert!(daemon.output().contains("the action remove"));
    consumer.wait_for(1).await;
    assert_eq!(stored(&feed).await, 30);
    mongo.admin(doc! { "grantPrivilegesToRole": "narrow", "privileges": remove }).await;
    let _daemon = feed.start().await;

    feed.assert_delivered(&ledger, &consumer).await;
    assert_eq!(stored(&feed).await, 0);
}
