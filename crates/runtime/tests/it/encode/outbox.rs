use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, doc};
use dispatcher_core::envelope::masstransit;
use dispatcher_core::json::JsonStyle;
use dispatcher_core::{CorrelationId, HeaderValue, Message, OutboxFields};
use dispatcher_runtime::encode::{Encoder, Envelope, Outbox};
use serde_json::json;

use super::{body, header, only_message, poison, record, text};

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

pub(super) fn outbox() -> Outbox {
    Outbox::new("shop", "outbox")
}

/// A document of the default shape, with `changes` applied.
pub(super) fn event(changes: Document) -> Document {
    let mut event = doc! {
        "_id": "e1", "aggregatetype": "order", "aggregateid": 42, "type": "Shop:Paid",
        "payload": { "total": 5 },
    };
    event.extend(changes);
    event
}

fn without(field: &str) -> Document {
    let mut event = event(doc! {});
    event.remove(field);
    event
}

fn bytes(bytes: &[u8]) -> Bson {
    Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() }.into()
}

fn wrapped(envelope: Envelope, changes: Document) -> Message {
    only_message(outbox().envelope(envelope), event(changes))
}

#[test]
fn the_default_shape_gives_the_id_key_type_routing_key_and_body() {
    let record = record(outbox().tenant("acme"), event(doc! {}));
    assert_eq!((&*record.reference.id, record.reference.stream()), ("e1", "42"));
    assert_eq!(record.reference.document_id, "e1".into());

    let mut expected = Message::new("e1", r#"{"total":5}"#);
    expected.routing_key = "outbox.event.order".into();
    expected.message_type = Some("Shop:Paid".into());
    expected.correlation_id = CorrelationId::None;
    expected.headers = vec![
        ("collection".into(), text("outbox")),
        ("tenant".into(), text("acme")),
        ("aggregateType".into(), text("order")),
        ("aggregateId".into(), HeaderValue::Integer(42)),
    ];
    assert_eq!(record.messages.unwrap(), [expected]);
}

#[test]
fn a_string_is_sent_as_it_stands_binary_as_bytes_and_the_rest_as_json() {
    let cases: [(Bson, &[u8], &str); 8] = [
        (doc! { "å": [1] }.into(), r#"{"å":[1]}"#.as_bytes(), "application/json"),
        (vec![1, 2].into(), b"[1,2]", "application/json"),
        (false.into(), b"false", "application/json"),
        (r#" { "a" : 1.0 }"#.into(), br#" { "a" : 1.0 }"#, "application/json"),
        (r#"{ "a": "#.into(), br#"{ "a": "#, PLAIN_TEXT),
        ("paid \"å\"".into(), "paid \"å\"".as_bytes(), PLAIN_TEXT),
        ("".into(), b"", PLAIN_TEXT),
        (bytes(&[0, 255]), &[0, 255], "application/octet-stream"),
    ];
    for (payload, sent, content_type) in cases {
        let message = only_message(outbox(), event(doc! { "payload": &payload }));
        assert_eq!((&*message.body, &*message.content_type), (sent, content_type));
        let typed = doc! { "payload": payload, "contentType": "application/x-own" };
        let message = only_message(outbox(), event(typed));
        assert_eq!((&*message.body, &*message.content_type), (sent, "application/x-own"));
    }
}

#[test]
fn plain_json_is_the_default_and_writes_any_64_bit_integer_as_a_number() {
    let document = || event(doc! { "payload": { "n": i64::MAX, "at": DateTime::from_millis(1) } });
    let plain = only_message(outbox(), document());
    assert_eq!(plain.body, r#"{"n":9223372036854775807,"at":"1970-01-01T00:00:00.001Z"}"#);
    assert_eq!(header(&plain, "exactValues"), None);

    let styled = |style| body(&only_message(outbox().json(style), document()));
    assert!(!styled(JsonStyle::Node)["n"].is_number());
    assert_eq!(styled(JsonStyle::Extended)["at"], json!({ "$date": "1970-01-01T00:00:00.001Z" }));
}

#[test]
fn a_value_that_plain_json_loses_is_named_by_its_place_in_the_envelope() {
    for (envelope, place) in [
        (Envelope::Magicbus, "\"/n\""),
        (Envelope::MassTransit, "\"/message/n\""),
        (Envelope::CloudEvents, "\"/data/n\""),
    ] {
        let message = wrapped(envelope, doc! { "payload": { "n": f64::NAN } });
        let exact = header(&message, "exactValues").unwrap().to_string();
        assert!(exact.contains(place), "{exact}");
    }
}

#[test]
fn custom_fields_replace_the_default_shape_and_deletion_still_goes_by_the_stored_id() {
    let mut fields = OutboxFields::default();
    (fields.id, fields.body) = ("/meta/id".parse().unwrap(), "data.0".parse().unwrap());
    fields.key = Some("/meta/key".parse().unwrap());
    fields.message_type = Some("/name".parse().unwrap());
    fields.correlation_id = Some("/meta/cause".parse().unwrap());
    fields.content_type = None;
    let encoder = outbox()
        .fields(fields)
        .routing_key("{database}.{aggregateType}.{streamId}.{eventType}".parse().unwrap())
        .message_type("v1.{eventType}".parse().unwrap());
    let stored_id = ObjectId::from_bytes([7; 12]);
    let document = event(doc! {
        "_id": stored_id, "meta": { "id": 9, "key": "k", "cause": "c" }, "name": "Sent",
        "data": [{ "a": 1 }], "contentType": "text/csv",
    });
    let reference = record(encoder.clone(), document.clone()).reference;
    assert_eq!((reference.stream(), &reference.document_id), ("k", &stored_id.into()));

    let message = only_message(encoder, document);
    assert_eq!((&*message.id, &*message.routing_key), ("9", "shop.order.k.Sent"));
    assert_eq!(message.message_type.as_deref(), Some("v1.Sent"));
    assert_eq!(message.correlation_id, CorrelationId::Text("c".into()));
    assert_eq!((body(&message), &*message.content_type), (json!({ "a": 1 }), "application/json"));
}

#[test]
fn a_document_without_its_id_or_body_is_poison_that_names_the_field() {
    for (document, cause) in [
        (without("_id"), "no id: its field /_id"),
        (event(doc! { "_id": null }), "no id: its field /_id"),
        (event(doc! { "_id": "" }), "no id: its field /_id"),
        (without("payload"), "no body: its field /payload"),
        (event(doc! { "payload": null }), "no body: its field /payload"),
        (event(doc! { "_id": "x".repeat(256) }), "the message id is 256 bytes long"),
        (event(doc! { "aggregatetype": "x".repeat(243) }), "the routing key is 256 bytes long"),
        (event(doc! { "contentType": "x".repeat(256) }), "the content type is 256 bytes long"),
    ] {
        let why = poison(outbox(), document);
        assert!(why.contains(cause), "{why}");
    }
}

#[test]
fn a_document_without_its_custom_id_keeps_its_key_and_is_named_by_its_stored_id() {
    let mut fields = OutboxFields::default();
    fields.id = "/meta/id".parse().unwrap();
    let encoder = outbox().fields(fields);
    assert!(poison(encoder.clone(), event(doc! {})).contains("/meta/id"));
    let reference = record(encoder, event(doc! {})).reference;
    assert_eq!((&*reference.id, reference.stream()), ("e1", "42"));
}

#[test]
fn a_document_with_no_key_is_sent_with_no_ordering() {
    let [null, empty] = [Bson::Null, "".into()].map(|key| event(doc! { "aggregateid": key }));
    for document in [without("aggregateid"), null, empty] {
        assert_eq!(record(outbox(), document.clone()).reference.ordering_key, None);
        assert_eq!(header(&only_message(outbox(), document), "aggregateId"), None);
    }
}

#[test]
fn a_trace_travels_as_headers_with_every_envelope() {
    let traced = || doc! { "traceparent": TRACEPARENT, "tracestate": "a=1" };
    let envelopes = [Envelope::Magicbus, Envelope::MassTransit, Envelope::CloudEvents];
    let messages = envelopes.map(|envelope| wrapped(envelope, traced()));
    for message in messages.iter().chain([&only_message(outbox(), event(traced()))]) {
        assert_eq!(header(message, "traceparent"), Some(&text(TRACEPARENT)));
        assert_eq!(header(message, "tracestate"), Some(&text("a=1")));
    }
}

#[test]
fn magicbus_marks_json_as_its_own_and_leaves_other_bodies_alone() {
    let message = wrapped(Envelope::Magicbus, doc! {});
    assert_eq!(message.content_type, "application/prs.magicbus+json");
    assert_eq!(message.body, r#"{"total":5}"#);
    assert_eq!(message.message_type.as_deref(), Some("Shop:Paid"));
    assert_eq!(wrapped(Envelope::Magicbus, doc! { "payload": "hi" }).content_type, PLAIN_TEXT);
}

#[test]
fn masstransit_wraps_an_object_and_sends_it_to_the_fanout_of_its_type() {
    for payload in [Bson::from(doc! { "total": 5 }), r#" {"total": 5}"#.into()] {
        let changes = doc! { "payload": payload, "correlationId": "c" };
        let message = wrapped(Envelope::MassTransit, changes);
        let correlation_id = masstransit::guid("c").to_string();
        assert_eq!(message.correlation_id, CorrelationId::Text(correlation_id.clone()));
        let expected = json!({
            "messageId": message.id,
            "correlationId": correlation_id,
            "messageType": ["urn:message:Shop:Paid"],
            "headers": { "collection": "outbox", "aggregateType": "order", "aggregateId": 42 },
            "message": { "total": 5 },
        });
        assert_eq!((body(&message), message.exchange.as_deref()), (expected, Some("Shop:Paid")));
    }
    let encoder = outbox().envelope(Envelope::MassTransit);
    assert!(!encoder.uses_routing_keys() && outbox().uses_routing_keys());
    for payload in ["hi".into(), "[1]".into(), vec![1].into(), bytes(b"{}")] {
        let why = poison(encoder.clone(), event(doc! { "payload": payload }));
        assert!(why.contains("MassTransit reads only objects"), "{why}");
    }
}

#[test]
fn an_envelope_that_needs_a_type_makes_a_document_without_one_poison() {
    for envelope in [Envelope::MassTransit, Envelope::CloudEvents] {
        assert!(poison(outbox().envelope(envelope), without("type")).contains("has no type"));
    }
    assert_eq!(only_message(outbox(), without("type")).message_type, None);
}

#[test]
fn a_cloudevent_takes_its_attributes_from_the_document() {
    let id = ObjectId::from_parts(60, [0; 5], [0; 3]);
    let message = wrapped(Envelope::CloudEvents, doc! { "_id": id });
    let expected = json!({
        "specversion": "1.0", "id": id.to_hex(), "source": "/shop/outbox", "type": "Shop:Paid",
        "subject": "42", "time": "1970-01-01T00:01:00.000Z",
        "datacontenttype": "application/json", "data": { "total": 5 },
    });
    assert_eq!(body(&message), expected);
    assert!(message.content_type.starts_with("application/cloudevents+json"));
}

#[test]
fn a_cloudevents_data_is_json_only_if_its_content_type_says_so() {
    let cases = [
        (Bson::from("a \"b\""), None, "data", json!("a \"b\"")),
        ("[1]".into(), None, "data", json!([1])),
        ("42".into(), None, "data", json!("42")),
        ("[1]".into(), Some("text/plain"), "data", json!("[1]")),
        (doc! { "a": 1 }.into(), Some("text/plain"), "data", json!(r#"{"a":1}"#)),
        ("[1]".into(), Some("Application/Shop+JSON ; v=2"), "data", json!([1])),
        ("42".into(), Some("application/json"), "data", json!(42)),
        ("not json".into(), Some("application/json"), "data", json!("not json")),
        (bytes(&[0, 255]), None, "data_base64", json!("AP8=")),
        (bytes(b"{}"), Some("application/json"), "data_base64", json!("e30=")),
    ];
    for (payload, content_type, member, data) in cases {
        let changes = doc! { "payload": payload, "contentType": content_type };
        let event = body(&wrapped(Envelope::CloudEvents, changes));
        assert_eq!(event[member], data, "{event}");
        assert!(content_type.is_none_or(|own| event["datacontenttype"] == own), "{event}");
    }
}
