//! Changes and documents that are too large for a message, or for a change event.

use bson::doc;
use dispatcher_testkit::{Feed, Mongo, Rabbit, RabbitOptions};
use serde_json::{Value, json};

use super::{
    Messages, another_feed, create_with_images, each, feed_on, insert, outline, shared_feed, update,
};

fn assert_key_alone(message: &Value, id: i32) {
    let mut fields: Vec<_> = message.as_object().unwrap().keys().collect();
    fields.sort();
    let expected =
        ["clusterTime", "collection", "database", "id", "key", "op", "tooLarge", "version"];
    assert_eq!(fields, expected);
    assert_eq!(json!([message["tooLarge"], message["key"]]), json!([true, { "_id": id }]));
}

/// Asserts that 100 KB go as a key with a mark, whether read or written, and that nothing else does.
async fn assert_marks_what_is_too_large(feed: &Feed, mut messages: Messages) {
    let large = |id: i32| doc! { "_id": id, "text": "x".repeat(100_000) };
    insert(feed, "orders", [large(1), doc! { "_id": 2 }]).await;
    let daemon = feed.start().await;

    messages.until_op("snapshotStart").await;
    assert_key_alone(&messages.next("read").await, 1);
    // A broker closes the channel over a large message, so the messages around it can be repeated.
    let snapshot = messages.until_op("snapshotEnd").await;
    assert_eq!(each(&snapshot, "read", "document").last(), Some(&json!({ "_id": 2 })));

    insert(feed, "orders", [large(3)]).await;
    assert_key_alone(&messages.next("insert").await, 3);
    update(feed, 2, doc! { "$set": { "text": "y".repeat(100_000) } }).await;
    assert_key_alone(&messages.next("update").await, 2);
    update(feed, 1, doc! { "$set": { "n": 1 } }).await;
    assert_eq!(messages.next("update").await["updated"], json!({ "n": 1 }));
    daemon.wait_for_output("too large").await;
    assert_eq!(daemon.metric("snapshot_collections").await, 0.0);
}

#[tokio::test]
async fn what_is_over_the_feeds_limit_goes_as_its_key() {
    let (mut feed, messages) = shared_feed("orders").await;
    assert_marks_what_is_too_large(feed.set("feed.max_message_size", "1KiB"), messages).await;
}

#[tokio::test]
async fn what_is_over_the_brokers_limit_goes_as_its_key() {
    let options = RabbitOptions::new().config("max_message_size = 65536");
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::start(options));
    let (feed, messages) = feed_on(mongo, &rabbit, "orders").await;
    assert_marks_what_is_too_large(&feed, messages).await;
}

#[tokio::test]
async fn an_event_over_16_mib_is_read_in_parts() {
    let (mut whole, mut whole_messages) = shared_feed("orders").await;
    create_with_images(&whole.database, "orders").await;
    insert(&whole, "orders", [doc! { "_id": 1, "n": 0, "text": "x".repeat(9 << 20) }]).await;
    whole.set("feed.full_document", "post_image").set("feed.before", true);
    whole.set("feed.start", "now").set("feed.max_message_size", "1MiB");
    let (mut slim, mut slim_messages) = another_feed(&whole, Rabbit::shared().await).await;
    let _daemons = tokio::join!(whole.start(), slim.set("feed.exclude_fields", ["text"]).start());

    update(&whole, 1, doc! { "$inc": { "n": 1 } }).await;
    insert(&whole, "orders", [doc! { "_id": 2 }]).await;

    assert_key_alone(&whole_messages.next("update").await, 1);
    let joined = slim_messages.next("update").await;
    assert_eq!(
        json!([joined["before"], joined["updated"], joined["document"]]),
        json!([{ "_id": 1, "n": 0 }, { "n": 1 }, { "_id": 1, "n": 1 }])
    );
    tokio::join!(whole_messages.next("insert"), slim_messages.next("insert"));
    whole.database.drop().await.unwrap();
}

#[tokio::test]
async fn a_delta_over_16_mib_gives_a_resync_and_a_snapshot() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    // The delta repeats this name in the path of each element.
    let name = "x".repeat(10_000);
    // For small elements the server would record the whole array, and not each path.
    let element = doc! { "n": 0, "text": "y".repeat(100) };
    insert(&feed, "orders", [doc! { "_id": 1, &name: vec![element; 2000] }]).await;
    let _daemon = feed.set("feed.start", "now").start().await;

    let increased = doc! { "$mergeObjects": ["$$this", { "n": 1 }] };
    let each_element = doc! { "$map": { "input": format!("${name}"), "in": increased } };
    update(&feed, 1, vec![doc! { "$set": { &name: each_element } }]).await;

    assert_eq!(messages.next("resync").await["snapshot"], true);
    let snapshot = messages.until_op("snapshotEnd").await;
    assert_eq!(outline(&snapshot), ["snapshotStart orders", "read orders 1", "snapshotEnd orders"]);
    assert_eq!(snapshot[1]["document"][&name][1999]["n"], 1);
}
