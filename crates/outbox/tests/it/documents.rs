//! What is stored, which is what dispatcherd reads.

use std::net::Ipv4Addr;

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, RawDocumentBuf, doc, rawdoc};
use dispatcher_outbox::{Event, Outbox};
use serde_json::json;

use crate::fixture::{Shop, placed, with_payload};

#[tokio::test]
async fn an_event_gets_a_uuid_v7_and_only_the_fields_that_it_has() {
    let shop = Shop::new().await;
    let id: uuid::Uuid = shop.emit(placed()).await.unwrap().parse().unwrap();
    assert_eq!(id.get_version_num(), 7);

    let mut stored = shop.stored().await.remove(0);
    stored.remove("insertedAt").unwrap();
    let expected = doc! {
        "_id": bson::Uuid::from(id),
        "aggregatetype": "order",
        "aggregateid": "order-7",
        "type": "order.placed",
        "payload": { "total": 30 },
    };
    assert_eq!(stored, expected);
}

#[tokio::test]
async fn each_option_is_stored_in_its_field_of_the_named_collection() {
    let mut shop = Shop::new().await;
    shop.outbox = Outbox::named(shop.database.name(), "events");
    let event = Event::text("order", "", "order.noted", "<note/>").without_key().id("note-1");
    let event = event.correlation_id("request-19").content_type("text/xml").field("tenant", "acme");
    assert_eq!(shop.emit(event).await.unwrap(), "note-1");

    let events = shop.database.collection::<Document>("events");
    let stored = events.find_one(doc! {}).projection(doc! { "insertedAt": 0 }).await.unwrap();
    let expected = doc! {
        "_id": "note-1",
        "aggregatetype": "order",
        "type": "order.noted",
        "payload": "<note/>",
        "contentType": "text/xml",
        "correlationId": "request-19",
        "tenant": "acme",
    };
    assert_eq!(stored, Some(expected));
}

#[tokio::test]
async fn bytes_are_stored_as_binary_data() {
    let shop = Shop::new().await;
    shop.emit(Event::bytes("order", "order-7", "order.scanned", [0, 255])).await.unwrap();
    assert_eq!(shop.stored().await[0].get_binary_generic("payload").unwrap(), &[0, 255]);
}

#[tokio::test]
async fn a_payload_keeps_the_form_that_it_has_in_json() {
    let shop = Shop::new().await;
    let (uuid, limit) = (uuid::Uuid::now_v7(), i64::MAX);
    let payload = (uuid, Ipv4Addr::LOCALHOST, limit as u64, -limit, json!({ "$numberLong": "5" }));
    shop.emit(with_payload(&payload)).await.unwrap();

    let outbox = shop.database.collection::<RawDocumentBuf>("outbox");
    let stored = outbox.find_one(doc! {}).await.unwrap().unwrap();
    let expected = rawdoc! { "payload": [uuid.to_string(), "127.0.0.1", limit, -limit, { "$numberLong": "5" }] };
    assert_eq!(stored.get("payload").unwrap(), expected.get("payload").unwrap());
}

#[tokio::test]
async fn a_payload_keeps_its_bson_types() {
    let shop = Shop::new().await;
    let payload = doc! {
        "id": ObjectId::new(),
        "at": DateTime::now(),
        "uuid": bson::Uuid::new(),
        "scan": bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: vec![1, 2] },
        "note": Bson::Null,
    };
    let mut with_decimal = payload.clone();
    with_decimal.insert("price", "0.10".parse::<bson::Decimal128>().unwrap());
    for payload in [payload, with_decimal] {
        shop.emit(with_payload(&payload)).await.unwrap();
        assert_eq!(shop.stored().await.pop().unwrap().get_document("payload").unwrap(), &payload);
    }
}
