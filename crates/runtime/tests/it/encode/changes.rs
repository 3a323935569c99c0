use bson::{Bson, Document, Timestamp, doc};
use dispatcher_core::Message;
use dispatcher_runtime::encode::Changes;
use serde_json::{Value, json};

use super::{body, only_message, record, text};

pub(super) fn change(op: &str, rest: Document) -> Document {
    let mut event = doc! {
        "_id": { "_data": format!("82{op}") },
        "operationType": op,
        "clusterTime": Timestamp { time: 7, increment: 1 },
        "ns": { "db": "shop", "coll": "orders" },
    };
    event.extend(rest);
    event
}

/// The body without the cluster time, which every change has.
fn timeless(message: &Message) -> Value {
    let mut body = body(message);
    let time = body.as_object_mut().unwrap().remove("clusterTime");
    assert_eq!(time, Some(json!({ "$timestamp": { "t": 7, "i": 1 } })));
    body
}

#[test]
fn a_write_carries_its_id_and_what_changed_in_extended_json() {
    let document = || doc! { "fullDocument": { "_id": 1, "low": Bson::MinKey } };
    let written = json!({ "document": { "_id": 1, "low": { "$minKey": 1 } } });
    let update = |truncated: Vec<Document>| {
        doc! { "updateDescription": {
            "updatedFields": { "a.b": 2.0 }, "removedFields": ["c"], "truncatedArrays": truncated,
        } }
    };
    let cases = [
        ("insert", document(), written.clone()),
        ("replace", document(), written),
        ("update", update(vec![]), json!({ "updated": { "a.b": 2.0 }, "removed": ["c"] })),
        (
            "update",
            update(vec![doc! { "field": "d", "newSize": 1 }]),
            json!({
                "updated": { "a.b": 2.0 }, "removed": ["c"],
                "truncated": [{ "field": "d", "newSize": 1 }],
            }),
        ),
        ("delete", doc! {}, json!({})),
    ];
    for (op, mut event, mut expected) in cases {
        event.insert("documentKey", doc! { "region": "eu", "_id": 1 });
        let message = only_message(Changes::new(), change(op, event));
        for (key, value) in [("op", op), ("database", "shop"), ("collection", "orders")] {
            expected[key] = value.into();
        }
        expected["id"] = 1.into();
        expected["key"] = json!({ "region": "eu", "_id": 1 });
        assert_eq!(timeless(&message), expected);
        assert_eq!(message.routing_key, "shop.orders");
        let headers = [("op", op), ("database", "shop"), ("collection", "orders")];
        assert_eq!(message.headers, headers.map(|(name, value)| (name.into(), text(value))));
    }
}

#[test]
fn changes_are_ordered_by_document_and_each_has_a_short_id_of_its_own() {
    let reference = |op: &str, id: Bson| {
        record(Changes::new(), change(op, doc! { "documentKey": { "_id": id } })).reference
    };
    let (insert, update) = (reference("insert", 1.into()), reference("update", 1.0.into()));
    assert_eq!(insert.ordering_key, update.ordering_key);
    assert_ne!(insert.ordering_key, reference("insert", 2.into()).ordering_key);
    assert_ne!(insert.id, update.id);
    assert_eq!(insert, reference("insert", 1.into()));

    let long = doc! { "_id": { "_data": "8".repeat(2000) }, "documentKey": { "_id": null } };
    let message = only_message(Changes::new(), change("delete", long));
    assert_eq!((message.id.len(), body(&message).get("id")), (36, Some(&Value::Null)));
}

#[test]
fn a_rename_goes_to_both_namespaces() {
    let event = change("rename", doc! { "to": { "db": "old", "coll": "o2" } });
    let [from, to] = record(Changes::new(), event).messages.unwrap().try_into().unwrap();
    assert_eq!([&from.routing_key, &to.routing_key], ["shop.orders", "old.o2"]);
    assert_ne!(from.id, to.id);
    assert_eq!(timeless(&from)["to"], json!({ "database": "old", "collection": "o2" }));
    assert_eq!(timeless(&to)["from"], json!({ "database": "shop", "collection": "orders" }));
}

#[test]
fn a_resync_or_a_dropped_database_has_the_databases_key() {
    let templated = Changes::new().routing_key("{database}.{collection}".parse().unwrap());
    for (op, encoder) in [("resync", Changes::new()), ("dropDatabase", templated)] {
        let message = only_message(encoder, change(op, doc! { "ns": { "db": "shop" } }));
        assert_eq!(message.routing_key, "shop");
        assert_eq!(timeless(&message), json!({ "op": op, "database": "shop" }));
    }
    assert_eq!(only_message(Changes::new(), change("drop", doc! {})).routing_key, "shop.orders");
}

#[test]
fn a_resync_or_a_dropped_database_has_a_copy_for_each_collection() {
    for op in ["resync", "dropDatabase"] {
        let event = change(op, doc! { "ns": { "db": "shop" }, "collections": ["a", "b"] });
        let copies = record(Changes::new(), event).messages.unwrap();
        assert_eq!(
            Vec::from_iter(copies.iter().map(|copy| &*copy.routing_key)),
            ["shop", "shop.a", "shop.b"]
        );
        assert_eq!(super::header(&copies[2], "collection"), Some(&text("b")));
        assert!(
            copies.iter().all(|copy| (&copy.id, &copy.body) == (&copies[0].id, &copies[0].body))
        );
    }
}

#[test]
fn a_change_over_the_size_limit_goes_as_its_key() {
    let document = doc! { "_id": 1, "text": "x".repeat(70_000) };
    let event = change("insert", doc! { "documentKey": { "_id": 1 }, "fullDocument": document });
    let whole = only_message(Changes::new(), event.clone());
    let under = |limit| record(Changes::new().max_message_size(limit), event.clone());

    let fitting = under(whole.body.len());
    assert_eq!(fitting.messages.unwrap(), std::slice::from_ref(&whole));
    let short = *fitting.substitute.unwrap();
    let expected = json!({
        "op": "insert", "database": "shop", "collection": "orders",
        "id": 1, "key": { "_id": 1 }, "tooLarge": true,
    });
    assert_eq!((timeless(&short), &short.id), (expected, &whole.id));
    let too_large = under(whole.body.len() - 1);
    assert_eq!((too_large.is_barrier, too_large.messages.unwrap()), (false, vec![short]));
}

#[test]
fn the_ends_of_a_snapshot_are_barriers_and_its_reads_are_not() {
    for (op, is_barrier) in [("snapshotStart", true), ("read", false), ("snapshotEnd", true)] {
        let record = record(Changes::new(), change(op, doc! {}));
        assert_eq!(record.is_barrier, is_barrier);
        assert_eq!(record.messages.unwrap()[0].routing_key, "shop.orders");
    }
}

#[test]
fn other_operations_send_nothing() {
    for op in ["invalidate", "createIndexes"] {
        assert_eq!(record(Changes::new(), change(op, doc! {})).messages, Ok(vec![]));
    }
}
