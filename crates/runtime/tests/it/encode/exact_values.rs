use bson::{Bson, RawDocumentBuf, doc};
use dispatcher_core::json::JsonStyle;
use dispatcher_core::{HeaderValue, Message};
use dispatcher_runtime::encode::{Encoder, Envelope, Events};
use serde_json::{Value, json};

use super::{body, commits, header, only_message, record};

fn exact_values(message: &Message) -> Option<Value> {
    let HeaderValue::Text(text) = header(message, "exactValues")? else { unreachable!() };
    assert!(text.len() <= 1024, "{text}");
    Some(text.parse().unwrap())
}

#[test]
fn each_lost_value_is_listed_under_its_json_pointer() {
    let commit =
        doc! { "a/b~c.d": -0.0, "": [Bson::Undefined, Bson::MinKey], "gone": Bson::Undefined };
    let expected = json!({
        "/a~1b~0c.d": -0.0, "//0": { "$undefined": true }, "//1": { "$minKey": 1 },
        "/gone": { "$undefined": true },
    });
    assert_eq!(exact_values(&only_message(commits(), commit.clone())), Some(expected));
    assert_eq!(exact_values(&only_message(commits().json(JsonStyle::Extended), commit)), None);
}

#[test]
fn a_body_that_holds_every_value_has_no_such_header() {
    let commit = doc! { "zero": 0.0, "large": i64::MAX, "at": bson::DateTime::from_millis(-1), "none": null };
    assert_eq!(exact_values(&only_message(commits(), commit)), None);
}

#[test]
fn text_that_is_not_utf8_is_listed_as_its_bytes_in_either_style() {
    let mut bytes = doc! { "name": "~" }.to_vec().unwrap();
    bytes.iter_mut().filter(|byte| **byte == b'~').for_each(|byte| *byte = 0xff);
    let commit = RawDocumentBuf::from_bytes(bytes).unwrap();
    for style in [JsonStyle::Node, JsonStyle::Extended] {
        let messages = commits().json(style).encode(&commit).messages.unwrap();
        let expected = json!({ "/name": { "$binary": { "base64": "/w==", "subType": "00" } } });
        assert_eq!(exact_values(&messages[0]), Some(expected));
    }
}

#[test]
fn an_events_pointers_lead_into_its_own_envelope() {
    for envelope in [Envelope::Magicbus, Envelope::CloudEvents, Envelope::MassTransit] {
        let commit =
            doc! { "id": "c", "events": [{ "type": "a" }, { "type": "b", "n": f64::NAN }] };
        let messages = record(Events::new(commits(), envelope), commit).messages.unwrap();
        assert_eq!(exact_values(&messages[0]), None);
        let listed = exact_values(&messages[1]).unwrap();
        let pointer = listed.as_object().unwrap().keys().next().unwrap();
        assert_eq!(body(&messages[1]).pointer(pointer), Some(&Value::Null), "{pointer}");
    }
}

#[test]
fn the_header_keeps_to_its_limit_whatever_the_values_and_their_paths() {
    for (key_bytes, count) in (1..1100).step_by(7).flat_map(|bytes| [(bytes, 1), (bytes, 40)]) {
        let commit = doc! { "k".repeat(key_bytes): vec![f64::NAN; count] };
        let listed = exact_values(&only_message(commits(), commit)).unwrap();
        assert!(listed["count"] == count || listed.as_object().unwrap().len() == count, "{listed}");
    }
}
