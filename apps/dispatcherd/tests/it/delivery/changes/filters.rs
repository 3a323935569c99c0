//! `filter`.

use bson::{Document, doc};
use dispatcher_testkit::{Feed, Mongo, MongoOptions, Rabbit, eventually};
use serde_json::{Value, json};

use super::{
    Messages, assert_refused, create_with_images, delete, each, feed_on, insert, numbered, orders,
    outline, shared_feed, update,
};
use crate::delivery::{privilege, stop};
use crate::program::run;

const OPEN: &str = "{'fullDocument.status': 'open'}";

fn order(id: i32, status: &str) -> Document {
    doc! { "_id": id, "status": status, "note": "" }
}

/// Fills the collection with an open order 1 and a closed order 2.
async fn insert_open_and_closed(feed: &Feed) {
    insert(feed, "orders", [order(1, "open"), order(2, "closed")]).await;
}

async fn assert_only_open_is_read(messages: &mut Messages) {
    assert_eq!(each(&messages.until_op("snapshotEnd").await, "read", "id"), [1]);
}

fn verdict(message: &Value) -> Value {
    json!([message.get("matches"), message["document"]])
}

#[tokio::test]
async fn without_pre_images_whatever_may_take_a_document_out_of_the_set_is_sent() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    insert_open_and_closed(&feed).await;
    let _daemon = feed.set("feed.filter", OPEN).start().await;
    assert_only_open_is_read(&mut messages).await;

    insert(&feed, "orders", [order(3, "closed")]).await;
    update(&feed, 2, doc! { "$set": { "note": "hidden" } }).await;
    update(&feed, 1, doc! { "$set": { "note": "seen" } }).await;
    let inside = messages.next("update").await;
    assert_eq!(inside["document"], json!({ "_id": 1, "status": "open", "note": "seen" }));
    assert_ne!(inside["matches"], false);

    update(&feed, 1, doc! { "$set": { "status": "closed", "note": "private" } }).await;
    let left = messages.next("update").await;
    assert_eq!(verdict(&left), json!([false, { "_id": 1, "status": "closed" }]));
    assert_eq!(left["updated"], json!({ "status": "closed" }));

    update(&feed, 2, doc! { "$set": { "status": "open" } }).await;
    let entered = messages.next("update").await;
    assert_eq!(entered["document"], json!({ "_id": 2, "status": "open", "note": "hidden" }));

    orders(&feed).replace_one(doc! { "_id": 2 }, order(2, "void")).await.unwrap();
    let replaced = messages.next("replace").await;
    assert_eq!(verdict(&replaced), json!([false, { "_id": 2, "status": "void" }]));

    delete(&feed, 3).await;
    assert_eq!(messages.next("delete").await["id"], 3);
}

#[tokio::test]
async fn with_pre_images_only_changes_that_touch_the_set_are_sent() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    create_with_images(&feed.database, "orders").await;
    insert_open_and_closed(&feed).await;
    feed.set("feed.filter", format!("[{{$match: {OPEN}}}]")).set("feed.before", true);
    let _daemon = feed.set("feed.full_document", "post_image").start().await;
    assert_only_open_is_read(&mut messages).await;

    update(&feed, 2, doc! { "$set": { "status": "void" } }).await;
    orders(&feed).replace_one(doc! { "_id": 2 }, order(2, "closed")).await.unwrap();
    delete(&feed, 2).await;
    update(&feed, 1, doc! { "$set": { "status": "closed" } }).await;
    update(&feed, 1, doc! { "$set": { "status": "open" } }).await;
    delete(&feed, 1).await;

    let left = messages.next("update").await;
    assert_eq!(verdict(&left), json!([false, { "_id": 1, "status": "closed", "note": "" }]));
    assert_eq!(left["before"]["status"], "open");
    assert_ne!(messages.next("update").await["matches"], false);
    assert_eq!(messages.next("delete").await["id"], 1);
}

#[tokio::test]
async fn an_update_whose_document_is_gone_is_cut_down_and_has_no_verdict() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    insert_open_and_closed(&feed).await;
    stop(&feed.set("feed.filter", OPEN).set("feed.start", "now").start().await).await;
    update(&feed, 1, doc! { "$set": { "status": "closed", "note": "private" } }).await;
    delete(&feed, 1).await;

    let _daemon = feed.start().await;

    let message = messages.next("update").await;
    assert_eq!((&message["unavailable"], message.get("matches")), (&json!(["document"]), None));
    assert_eq!(message["updated"], json!({ "status": "closed" }));
    messages.next("delete").await;
}

#[tokio::test]
async fn a_filter_sees_hidden_fields_and_extended_json_and_ignores_the_collation() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    let collation = doc! { "locale": "en", "strength": 2 };
    feed.database.run_command(doc! { "create": "orders", "collation": collation }).await.unwrap();
    let dated = |id: i32, status: &str, millis: i64| {
        doc! { "_id": id, "status": status, "at": bson::DateTime::from_millis(millis) }
    };
    let three =
        |id| [dated(id, "OPEN", 2000), dated(id + 1, "open", 0), dated(id + 2, "open", 2000)];
    insert(&feed, "orders", three(0)).await;
    let filter = "{$match: {operationType: 'insert', 'fullDocument.status': 'open', \
        'fullDocument.at': {$gt: {$date: '1970-01-01T00:00:01Z'}}}}";
    feed.set("feed.filter", filter).set("feed.exclude_fields", ["status", "at"]);
    let _daemon = feed.start().await;

    let snapshot = messages.until_op("snapshotEnd").await;
    assert_eq!(each(&snapshot, "read", "document"), [json!({ "_id": 2 })]);
    delete(&feed, 2).await;
    insert(&feed, "orders", three(3)).await;
    assert_eq!(messages.next("insert").await["document"], json!({ "_id": 5 }));
}

#[tokio::test]
async fn a_filter_that_matches_nothing_moves_the_checkpoint_and_lets_a_drop_through() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    insert(&feed, "orders", [doc! { "_id": "stored" }]).await;
    let _daemon = feed.set("feed.filter", "{'documentKey._id': 'none'}").start().await;
    let snapshot = outline(&messages.until_op("snapshotEnd").await);
    assert_eq!(snapshot[1..], ["snapshotStart orders", "snapshotEnd orders"]);

    let hello = Mongo::shared().await.admin(doc! { "hello": 1 }).await;
    let now = hello.get_timestamp("operationTime").unwrap().time;
    insert(&feed, "orders", numbered(5)).await;
    let is_past = doc! { "dispatcherd.state.progress.time.seconds": { "$gt": now + 1 } };
    eventually("the checkpoint to move", async || {
        insert(&feed, "orders", [doc! {}]).await;
        feed.checkpoints().find_one(is_past.clone()).await.unwrap()
    })
    .await;

    orders(&feed).drop().await.unwrap();
    messages.next("drop").await;
}

#[tokio::test]
async fn a_bad_filter_is_refused_at_the_start() {
    let (feed, _) = shared_feed("orders").await;
    for (filter, reason) in [
        ("{'fullDocument.n': {$near_to: 1}}", "unknown operator: $near_to"),
        ("{operationType: {$in: 'insert'}}", "$in needs an array"),
        ("{status: 'open'}", "fullDocument.status"),
        ("{operationType: ", "filter"),
    ] {
        assert_refused(feed.clone().set("feed.filter", filter), reason).await;
    }
}

#[tokio::test]
async fn a_user_who_may_only_read_and_watch_gets_a_filtered_snapshot() {
    let (mongo, rabbit) = tokio::join!(Mongo::start(MongoOptions::new().auth()), Rabbit::shared());
    let (mut feed, mut messages) = feed_on(&mongo, rabbit, "orders").await;
    let privileges = vec![
        privilege(&feed, "orders", &["find", "changeStream"]),
        privilege(&feed, feed.checkpoints().name(), &["find", "insert", "update"]),
    ];
    mongo.admin(doc! { "createRole": "reader", "privileges": privileges, "roles": [] }).await;
    mongo.admin(doc! { "createUser": "reader", "pwd": "secret", "roles": ["reader"] }).await;
    insert_open_and_closed(&feed).await;

    feed.set("mongodb.uri", mongo.uri_as("reader", "secret")).set("feed.filter", OPEN);
    run(feed.set("feed.exclude_fields", ["note"]), &["check"]).await.assert(0, &[]);
    let _daemon = feed.start().await;

    assert_only_open_is_read(&mut messages).await;
    update(&feed, 1, doc! { "$set": { "status": "closed" } }).await;
    assert_eq!(messages.next("update").await["matches"], false);
}
