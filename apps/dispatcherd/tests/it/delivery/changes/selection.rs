//! `collections`, `exclude_collections` and `operations`.

use bson::{Document, doc};

use super::{
    delete, each, ends_database, findings, insert, numbered, orders, outline, rename, shared_feed,
    update,
};

#[tokio::test]
async fn only_the_chosen_collections_are_read_and_followed() {
    let (mut feed, mut messages) = shared_feed("*").await;
    let names = ["log_1", "log_22", "logs", "order.s", "orderXs", "tmp", "users", "users_old"];
    for name in names {
        insert(&feed, name, numbered(1)).await;
    }
    feed.set("feed.collections", ["log_?,order.s", "users*", "absent*"]);
    feed.set("feed.exclude_collections", ["*_old"]);
    let found = findings(&feed, "collections").await;
    assert!(found.iter().any(|(result, text)| result == "warn" && text.contains("absent*")));
    assert!(found.iter().any(|(_, text)| text.contains("log_1")), "{found:?}");
    let _daemon = feed.start().await;

    let chosen = ["log_1", "order.s", "users"];
    assert_eq!(each(&messages.until(ends_database).await, "read", "collection"), chosen);
    for name in names {
        insert(&feed, name, [doc! { "_id": 1 }]).await;
    }
    insert(&feed, "users_new", [doc! { "_id": "last" }]).await;
    let live = messages.until(|message| message["id"] == "last").await;
    assert_eq!(each(&live, "insert", "collection"), [&chosen[..], &["users_new"]].concat());
}

#[tokio::test]
async fn a_rename_into_the_watched_set_is_followed_by_a_snapshot_and_one_out_of_it_is_not() {
    for (collection, list) in [("orders", None), ("*", Some(["ord*"]))] {
        let (mut feed, mut messages) = shared_feed(collection).await;
        if let Some(list) = list {
            feed.set("feed.collections", list);
        }
        insert(&feed, "staging", numbered(1)).await;
        let _daemon = feed.set("feed.start", "now").start().await;

        rename(&feed.database, "staging", "orders").await;
        let entered = outline(&messages.until_op("snapshotEnd").await);
        let expected =
            ["rename orders", "snapshotStart orders", "read orders 0", "snapshotEnd orders"];
        assert!(entered.ends_with(&expected.map(String::from)), "{collection}: {entered:?}");

        rename(&feed.database, "orders", "archive").await;
        insert(&feed, "orders", numbered(1)).await;
        let left = messages.until_op("insert").await;
        assert_eq!(left[0]["to"]["collection"], "archive");
        assert!(left.iter().all(|it| it["op"] == "rename" || it["op"] == "insert"), "{left:?}");
    }
}

#[tokio::test]
async fn operations_hide_other_writes_and_neither_reads_nor_drops() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    insert(&feed, "orders", numbered(1)).await;
    let _daemon = feed.set("feed.operations", ["replace", "delete"]).start().await;
    assert_eq!(each(&messages.until_op("snapshotEnd").await, "read", "id"), [0]);

    insert(&feed, "orders", [doc! { "_id": 1 }]).await;
    update(&feed, 1, doc! { "$set": { "n": 1 } }).await;
    orders(&feed).replace_one(doc! { "_id": 1 }, Document::new()).await.unwrap();
    delete(&feed, 1).await;
    orders(&feed).drop().await.unwrap();

    let live = outline(&messages.until_op("drop").await);
    assert_eq!(live, ["replace orders 1", "delete orders 1", "drop orders"]);
}
