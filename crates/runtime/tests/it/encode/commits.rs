use bson::oid::ObjectId;
use bson::{Bson, DateTime, doc};
use dispatcher_core::HeaderValue;
use dispatcher_core::json::JsonStyle;
use dispatcher_runtime::encode::Encoder;

use super::{commits, header, only_message, poison, record, tapeworm_commits, text};

#[test]
fn each_tapeworm_commit_gives_the_node_tools_message() {
    let order = || text("order-123");
    let expected = [
        (order(), "order-123", "order"),
        (order(), "order-123", "order"),
        (HeaderValue::Integer(42), "42", "ping"),
        (order(), "order-123", "$stream"),
    ];
    let rows = tapeworm_commits();
    assert_eq!(rows.len(), expected.len());
    for ((document, json), (stream, key, aggregate)) in rows.into_iter().zip(expected) {
        let stored: serde_json::Value = serde_json::from_str(&json).unwrap();
        let record = commits().tenant("acme").encode(&document);
        assert_eq!(record.reference.stream(), key);
        assert_eq!(record.reference.document_id, document.get_object_id("_id").unwrap().into());
        assert_eq!(record.token.unwrap().to_string(), stored["token"]);

        let [message] = record.messages.unwrap().try_into().unwrap();
        assert_eq!(message.body, json.as_bytes());
        assert_eq!(message.id, stored["id"]);
        assert_eq!((&*message.content_type, &*message.routing_key), ("application/json", ""));
        assert_eq!((message.message_type, message.exchange), (None, None));
        let headers = [
            ("collection".into(), text("commits")),
            ("partitionId".into(), text("master")),
            ("streamId".into(), stream),
            ("tenant".into(), text("acme")),
            ("aggregateType".into(), text(aggregate)),
        ];
        assert_eq!(message.headers, headers);
    }
}

#[test]
fn a_document_that_lacks_fields_is_published_without_their_headers() {
    let id = ObjectId::new();
    for events in
        [Bson::Null, 5.into(), bson::bson!([]), bson::bson!([{ "type": 7 }, { "type": "a" }])]
    {
        let commit = doc! { "_id": id, "streamId": null, "events": events };
        let message = only_message(commits(), commit);
        assert_eq!(message.id, id.to_hex());
        assert_eq!(message.headers, [("collection".into(), text("commits"))]);
    }
}

#[test]
fn the_message_id_is_never_empty_and_never_changes() {
    let id = |commit| only_message(commits(), commit).id;
    assert_eq!(id(doc! { "_id": "x", "id": 7 }), "7");
    assert_eq!(id(doc! { "_id": "x", "id": "" }), "x");
    assert_eq!(id(doc! { "_id": { "a": 1 }, "id": null }), r#"{"a":1}"#);
    assert_eq!(id(doc! { "_id": null, "n": 1 }), id(doc! { "_id": null, "n": 1 }));
    assert_ne!(id(doc! { "_id": "", "n": 1 }), id(doc! { "_id": "", "n": 2 }));
}

#[test]
fn stream_ids_that_mongodb_takes_for_equal_share_an_ordering_key() {
    let decimal = |text: &str| Bson::Decimal128(text.parse().unwrap());
    let cases = [
        (vec![40.into(), 40_i64.into(), 40.0.into(), decimal("40.00"), decimal("4E+1")], "40"),
        (vec![0.into(), (-0.0).into(), decimal("-0.0")], "0"),
        (vec![(-0.25).into(), decimal("-0.250")], "-0.25"),
        (vec![1e20.into(), decimal("1E+20")], "100000000000000000000"),
        (vec![f64::NAN.into(), decimal("NaN")], "NaN"),
    ];
    for (ids, key) in cases {
        for id in ids {
            let record = record(commits(), doc! { "id": "c", "streamId": &id });
            assert_eq!(record.reference.stream(), key, "{id:?}");
        }
    }
}

#[test]
fn a_numeric_stream_id_stays_a_number() {
    for (id, expected) in [
        (Bson::from(3e9), HeaderValue::Integer(3_000_000_000)),
        (i64::MIN.into(), HeaderValue::Integer(i64::MIN)),
        (1.5.into(), HeaderValue::Float(1.5)),
        ("007".into(), text("007")),
    ] {
        let message = only_message(commits(), doc! { "id": "c", "streamId": id });
        assert_eq!(header(&message, "streamId"), Some(&expected));
    }
}

#[test]
fn an_added_header_replaces_any_of_its_name() {
    let encoder = commits()
        .header("collection", text("first"))
        .header("collection", text("second"))
        .header("replayed", HeaderValue::Bool(true));
    let headers = only_message(encoder, doc! { "id": "c" }).headers;
    assert_eq!(
        headers,
        [("collection".into(), text("second")), ("replayed".into(), HeaderValue::Bool(true))]
    );
}

#[test]
fn extended_json_keeps_the_types() {
    let commit = doc! { "id": "c", "at": DateTime::from_millis(0) };
    let message = only_message(commits().json(JsonStyle::Extended), commit);
    assert_eq!(*message.body, *br#"{"id":"c","at":{"$date":"1970-01-01T00:00:00Z"}}"#);
}

#[test]
fn an_id_or_a_routing_key_over_255_bytes_is_poison() {
    let (fits, long) = ("x".repeat(255), "å".repeat(128));
    let keyed = || commits().routing_key("{streamId}".parse().unwrap());
    assert_eq!(only_message(keyed(), doc! { "id": &fits, "streamId": &fits }).routing_key, fits);
    assert!(poison(keyed(), doc! { "id": &long }).contains("message id is 256 bytes"));
    assert!(poison(keyed(), doc! { "streamId": long }).contains("routing key is 256 bytes"));
}

#[test]
fn a_commit_nested_too_deep_is_poison_and_can_still_be_found() {
    let deep = (0..200).fold(Bson::Null, |inner, _| vec![inner].into());
    let commit = doc! { "_id": 9, "id": "c", "streamId": "s", "deep": deep };
    let reference = record(commits(), commit.clone()).reference;
    assert_eq!((&*reference.id, reference.stream()), ("c", "s"));
    assert_eq!(reference.document_id, 9.into());
    assert!(poison(commits(), commit).contains("more than 200 levels"));
}
