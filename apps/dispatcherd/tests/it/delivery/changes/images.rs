//! `full_document` and `before`.

use bson::doc;
use dispatcher_testkit::{Feed, Rabbit};
use serde_json::{Value, json};

use super::{
    another_feed, create_with_images, delete, findings, insert, orders, shared_feed, update,
};
use crate::delivery::stop;

fn images(message: &Value) -> Value {
    json!([message["before"]["n"], message["document"]["n"], message.get("unavailable")])
}

/// Gives the feed a checkpoint, so that it reads the next writes only after all are done.
async fn start_and_stop(feed: &mut Feed) {
    stop(&feed.set("feed.start", "now").start().await).await;
}

#[tokio::test]
async fn a_post_image_is_exact_and_a_lookup_gives_the_present_document() {
    let (mut exact, mut exact_messages) = shared_feed("orders").await;
    let (mut lookup, mut lookup_messages) = another_feed(&exact, Rabbit::shared().await).await;
    create_with_images(&exact.database, "orders").await;
    insert(&exact, "orders", [1, 2].map(|id| doc! { "_id": id, "n": 0 })).await;
    start_and_stop(exact.set("feed.full_document", "post_image").set("feed.before", true)).await;
    start_and_stop(lookup.set("feed.full_document", "lookup")).await;
    for id in [1, 2] {
        update(&exact, id, doc! { "$inc": { "n": 1 } }).await;
    }
    orders(&exact).replace_one(doc! { "_id": 1 }, doc! { "n": 2 }).await.unwrap();
    delete(&exact, 2).await;

    let _daemons = tokio::join!(exact.start(), lookup.start());

    for (op, from_images, from_lookup) in [
        ("update", json!([0, 1, null]), json!([null, 2, null])),
        ("update", json!([0, 1, null]), json!([null, null, ["document"]])),
        ("replace", json!([1, 2, null]), json!([null, 2, null])),
        ("delete", json!([1, null, null]), json!([null, null, null])),
    ] {
        assert_eq!(images(&exact_messages.next(op).await), from_images);
        assert_eq!(images(&lookup_messages.next(op).await), from_lookup);
    }
}

#[tokio::test]
async fn check_names_a_collection_without_images_and_their_absence_is_marked() {
    let (mut feed, mut messages) = shared_feed("*").await;
    create_with_images(&feed.database, "ready").await;
    insert(&feed, "orders", [doc! { "_id": 1, "n": 0 }]).await;
    for (key, value) in [("feed.before", json!(true)), ("feed.full_document", json!("post_image"))]
    {
        let found = findings(feed.clone().set(key, value), "images").await;
        let [(result, text)] = &found[..] else { panic!("{found:?}") };
        assert_eq!(result, "fail");
        let words = ["collMod", "orders", "changeStreamPreAndPostImages"];
        assert!(words.iter().all(|word| text.contains(word)) && !text.contains("ready"), "{text}");
    }
    start_and_stop(feed.set("feed.full_document", "post_image").set("feed.before", true)).await;
    update(&feed, 1, doc! { "$inc": { "n": 1 } }).await;
    let enable = doc! { "collMod": "orders", "changeStreamPreAndPostImages": { "enabled": true } };
    feed.database.run_command(enable).await.unwrap();
    update(&feed, 1, doc! { "$inc": { "n": 1 } }).await;

    let _daemon = feed.start().await;

    let bare = messages.next("update").await;
    assert_eq!(images(&bare), json!([null, null, ["document", "before"]]));
    assert_eq!(bare["updated"], json!({ "n": 1 }));
    assert_eq!(images(&messages.next("update").await), json!([1, 2, null]));
    assert!(findings(&feed, "images").await.iter().all(|(result, _)| result == "ok"));
}
