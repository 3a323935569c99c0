use bson::{DateTime, Document, doc};
use dispatcher_core::HeaderValue;
use dispatcher_runtime::encode::{Encoder, Envelope, Events};
use serde_json::json;

use super::{body, commits, only_message, poison, record, tapeworm_commits, text};

fn events(envelope: Envelope) -> Events {
    Events::new(commits(), envelope)
}

fn paid() -> Document {
    doc! {
        "id": "c1", "streamId": 42, "commitSequence": 3,
        "events": [{ "type": "Paid", "payload": { "total": 5 } }],
        "createDateTime": DateTime::from_millis(1),
    }
}

#[test]
fn each_event_of_a_tapeworm_commit_is_a_magicbus_message() {
    for (document, json) in tapeworm_commits() {
        let stored: serde_json::Value = serde_json::from_str(&json).unwrap();
        let id = stored["id"].as_str().unwrap();
        let whole = commits().encode(&document);
        let mut headers = whole.messages.unwrap().remove(0).headers;
        let sequence = HeaderValue::Integer(stored["commitSequence"].as_i64().unwrap());
        headers.extend([("commitId".into(), text(id)), ("commitSequence".into(), sequence)]);

        let record = events(Envelope::Magicbus).encode(&document);
        assert_eq!((record.reference, record.token), (whole.reference, whole.token));
        let messages = record.messages.unwrap();
        assert_eq!(messages.len(), stored["events"].as_array().unwrap().len());
        for (index, message) in messages.iter().enumerate() {
            let event = &stored["events"][index];
            assert_eq!(message.id, format!("{id}:{index}"));
            assert_eq!(message.body, event.to_string().as_bytes());
            assert_eq!(message.routing_key, event["type"]);
            assert_eq!(message.message_type.as_deref(), event["type"].as_str());
            assert_eq!(message.content_type, "application/prs.magicbus+json");
            assert_eq!(message.headers, headers);
        }
    }
}

#[test]
fn a_masstransit_message_goes_to_the_fanout_of_its_type() {
    for template in ["Shop:{eventType}", "urn:message:Shop:{eventType}"] {
        let encoder = events(Envelope::MassTransit).message_type(template.parse().unwrap());
        let message = only_message(encoder, paid());
        assert_eq!(message.id, "d7f08bfb-f1e6-57ce-95ac-98dc4b8a5886");
        assert_eq!(message.exchange.as_deref(), Some("Shop:Paid"));
        assert_eq!(message.content_type, "application/vnd.masstransit+json");
        let expected = json!({
            "messageId": message.id,
            "messageType": ["urn:message:Shop:Paid"],
            "sentTime": "1970-01-01T00:00:00.001Z",
            "headers": {
                "collection": "commits", "streamId": 42, "aggregateType": "Paid",
                "commitId": "c1", "commitSequence": 3,
            },
            "message": { "type": "Paid", "payload": { "total": 5 } },
        });
        assert_eq!(body(&message), expected);
    }
}

#[test]
fn a_cloudevent_names_its_collection_and_its_stream() {
    let message = only_message(events(Envelope::CloudEvents), paid());
    assert_eq!((&*message.id, &*message.routing_key), ("c1:0", "Paid"));
    assert_eq!(message.content_type, "application/cloudevents+json");
    let expected = json!({
        "specversion": "1.0", "id": "c1:0", "source": "/shop/commits", "type": "Paid",
        "subject": "42", "time": "1970-01-01T00:00:00.001Z", "datacontenttype": "application/json",
        "data": { "type": "Paid", "payload": { "total": 5 } },
    });
    assert_eq!(body(&message), expected);
}

#[test]
fn a_commit_with_an_empty_list_of_events_has_no_messages() {
    let commit = doc! { "id": "c", "events": [] };
    assert_eq!(record(events(Envelope::Magicbus), commit).messages, Ok(vec![]));
}

#[test]
fn events_that_are_not_an_array_are_poison_rather_than_passed_over() {
    let reason = poison(events(Envelope::Magicbus), doc! { "events": { "type": "a" } });
    assert!(reason.contains("not an array"), "{reason}");
    for document in [doc! { "id": "c" }, doc! { "id": "c", "events": null }] {
        let reason = poison(events(Envelope::Magicbus), document);
        assert!(reason.contains("has no `events`"), "{reason}");
    }
}

#[test]
fn one_poison_event_makes_its_commit_poison_and_is_named() {
    let commit = doc! { "events": [{ "type": "a" }, { "type": "x".repeat(256) }] };
    let reason = poison(events(Envelope::Magicbus), commit);
    assert!(reason.starts_with("event 1: the message type is 256 bytes"), "{reason}");
}

#[test]
fn an_untyped_event_is_poison_only_where_the_envelope_needs_a_type() {
    let commit = || doc! { "events": [{ "payload": 1 }] };
    let message = only_message(events(Envelope::Magicbus), commit());
    assert_eq!((message.message_type, &*message.routing_key), (None, ""));
    assert!(poison(events(Envelope::CloudEvents), commit()).contains("no type"));
    let masstransit = events(Envelope::MassTransit).message_type("A:{eventType}".parse().unwrap());
    assert!(poison(masstransit, commit()).contains("no type"));
}

#[test]
fn what_masstransit_or_the_broker_would_refuse_is_poison() {
    for name in ["amq.topic", "a\nb"] {
        let reason = poison(events(Envelope::MassTransit), doc! { "events": [{ "type": name }] });
        assert!(reason.contains("cannot name an exchange"), "{reason}");
    }
    let fixed = events(Envelope::MassTransit).message_type("A:B".parse().unwrap());
    assert!(poison(fixed, doc! { "events": [5] }).contains("only objects"));
}

#[test]
fn a_commit_whose_messages_would_fill_memory_is_poison() {
    let commit =
        doc! { "id": "c", "streamId": "s".repeat(1 << 20), "events": vec![doc! {}; 10_000] };
    assert!(poison(events(Envelope::Magicbus), commit).contains("MiB of messages"));
}
