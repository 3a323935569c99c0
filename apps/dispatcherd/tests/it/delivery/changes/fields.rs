//! `exclude_fields` and `include_fields`.

use bson::{Document, doc};
use dispatcher_testkit::Feed;
use mongodb::options::UpdateModifications;
use serde_json::{Value, json};

use super::replica::{Replica, by_id};
use super::{
    Messages, assert_refused, create_with_images, delete, insert, orders, shared_feed, stored,
    to_json, update,
};

/// Every value that must not be sent holds this.
const SECRET: &str = "s3cret";

fn order(id: i32) -> Document {
    doc! {
        "_id": id,
        "name": "Ada",
        "password": SECRET,
        "card": { "brand": "visa", "number": SECRET },
        "items": [{ "sku": "a", "cost": SECRET }, { "sku": "b", "cost": { "net": SECRET } }],
        "deep": { "rows": [[{ "open": 1, "pin": SECRET }]] },
        "keys": { "private": [SECRET], "public": "k" },
    }
}

/// Updates that reach the hidden fields through their own, their parents' and their children's paths.
fn updates() -> Vec<UpdateModifications> {
    let secret = |number: u8| format!("{SECRET}-{number}");
    let set = |fields: Document| UpdateModifications::from(doc! { "$set": fields });
    let cut = |path: &str| vec![doc! { "$set": { path: { "$slice": [format!("${path}"), 1] } } }];
    vec![
        set(doc! { "password": secret(1) }),
        set(doc! { "password": { "old": secret(2) }, "name": "Grace" }),
        set(doc! { format!("password.{SECRET}"): 1, "password.0": secret(3) }),
        doc! { "$unset": { format!("password.{SECRET}"): 1 } }.into(),
        set(doc! { "card.number": secret(4), "card.brand": "amex" }),
        set(doc! { "card": { "brand": "jcb", "number": { "last": secret(5) } } }),
        set(doc! { "card.number.last": secret(6) }),
        doc! { "$unset": { "card": 1 } }.into(),
        set(doc! { "card.number": secret(7) }),
        set(doc! { "card": [{ "brand": "visa", "number": secret(8) }] }),
        set(doc! { "card.0.number": secret(9) }),
        set(doc! { "card": "none" }),
        set(doc! { "items.0.cost": secret(10), "items.0.sku": "c" }),
        set(doc! { "items.1.cost.net": secret(11) }),
        set(doc! { "items.1": { "sku": "d", "cost": secret(12) } }),
        doc! { "$push": { "items": { "cost": secret(13) } } }.into(),
        set(doc! { "items.$[].cost": secret(14) }),
        cut("items").into(),
        set(doc! { "items": [{ "sku": "e", "cost": secret(15) }] }),
        set(doc! { "deep.rows.0.0.pin": secret(16) }),
        doc! { "$push": { "deep.rows.0": { "open": 2, "pin": secret(17) } } }.into(),
        set(doc! { "deep": { "rows": [{ "open": 3, "pin": secret(18) }] } }),
        doc! { "$push": { "keys.private": secret(19) } }.into(),
        cut("keys.private").into(),
        doc! { "$rename": { "password": "card2", "name": "keys.public" } }.into(),
    ]
}

/// Asserts after each kind of write that the copy from the deltas equals MongoDB's own projection,
/// and at the end that no part of a message holds a secret.
async fn assert_projects(mut feed: Feed, mut messages: Messages, projection: Document) {
    create_with_images(&feed.database, "orders").await;
    insert(&feed, "orders", [order(1)]).await;
    feed.set("feed.full_document", "post_image").set("feed.before", true);
    feed.set("feed.routing_key", "key.{/card/brand}.{/card/number}.{/password}.{/items/0/cost}");
    feed.set("feed.headers.brand", "{/card/brand}").set("feed.headers.number", "{/card/number}");
    feed.set("feed.headers.\"keys-*\"", "{/keys}").set("feed.headers.whole", "all {/keys}");
    let _daemon = feed.start().await;

    let mut replica = Replica::from_deltas();
    let mut follow = async |op: &str| -> Value {
        let mut taken = messages.until_op(op).await;
        taken.iter().for_each(|message| replica.apply(message));
        let expected =
            stored(&feed.database, "orders", vec![doc! { "$project": &projection }]).await;
        let last = taken.pop().unwrap();
        assert_eq!(replica.documents("orders"), by_id(expected), "after {last}");
        assert_eq!(replica.irregularities.first(), None);
        last
    };
    follow("snapshotEnd").await;
    insert(&feed, "orders", [order(2)]).await;
    let mut before = follow("insert").await["document"].take();
    for (index, change) in updates().into_iter().enumerate() {
        update(&feed, 2, change).await;
        let mut message = follow("update").await;
        if index == 0 {
            assert_eq!(json!([message["updated"], message["removed"]]), json!([{}, []]));
        }
        assert_eq!(message["before"], before);
        before = message["document"].take();
    }
    orders(&feed).replace_one(doc! { "_id": 2 }, order(2)).await.unwrap();
    follow("replace").await;
    delete(&feed, 2).await;
    assert_eq!(follow("delete").await["before"]["card"], to_json(doc! { "brand": "visa" }));

    let received = messages.consumer.received();
    for message in &received {
        let all = format!("{} {} {}", message.routing_key, message.headers(), message.text());
        assert!(
            !all.contains(SECRET) && !all.contains("password") && !all.contains("private"),
            "{all}"
        );
    }
    for op in ["read", "insert", "replace"] {
        let message = received.iter().find(|message| message.json()["op"] == op).unwrap();
        assert_eq!(message.routing_key, "key.visa...");
        let headers = message.headers();
        assert_eq!([&headers["brand"], &headers["keys-public"]], ["visa", "k"]);
    }
}

#[tokio::test]
async fn an_excluded_value_is_in_no_part_of_any_message() {
    let (mut feed, messages) = shared_feed("orders").await;
    let list = ["password,card2", "/card/number", "items.cost", "deep.rows.pin", "keys.private"];
    feed.set("feed.exclude_fields", &list[..]);
    let projection = doc! {
        "password": 0, "card2": 0, "card.number": 0, "items.cost": 0, "deep.rows.pin": 0,
        "keys.private": 0,
    };
    assert_projects(feed, messages, projection).await;
}

#[tokio::test]
async fn a_value_that_is_not_included_is_in_no_part_of_any_message() {
    let (mut feed, messages) = shared_feed("orders").await;
    let list = ["name", "/card/brand", "items.sku", "deep.rows.open", "keys"];
    feed.set("feed.include_fields", &list[..]).set("feed.exclude_fields", ["keys.private"]);
    let projection =
        doc! { "name": 1, "card.brand": 1, "items.sku": 1, "deep.rows.open": 1, "keys.public": 1 };
    assert_projects(feed, messages, projection).await;
}

#[tokio::test]
async fn a_scalar_among_included_elements_becomes_null_so_that_indexes_keep_their_meaning() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    feed.set("feed.include_fields", ["items.sku"]).set("feed.start", "now");
    let _daemon = feed.start().await;

    insert(&feed, "orders", [doc! { "_id": 1, "items": [SECRET, { "sku": "a" }] }]).await;
    update(&feed, 1, doc! { "$set": { "items.1": SECRET } }).await;

    let document = json!({ "_id": 1, "items": [null, { "sku": "a" }] });
    assert_eq!(messages.next("insert").await["document"], document);
    assert_eq!(messages.next("update").await["updated"], json!({ "items.1": null }));
}

#[tokio::test]
async fn a_bad_field_list_is_refused_at_the_start() {
    let (feed, _) = shared_feed("orders").await;
    for (key, list, reason) in [
        ("feed.exclude_fields", "card,card.number", "collision"),
        ("feed.include_fields", "card.number,card", "collision"),
        ("feed.exclude_fields", "_id", "_id"),
        ("feed.exclude_fields", "items.0.cost", "items.0.cost"),
        ("feed.include_fields", "card.*", "card.*"),
        ("feed.exclude_fields", "fullDocument.password", "fullDocument"),
    ] {
        assert_refused(feed.clone().set(key, [list]), reason).await;
    }
}
