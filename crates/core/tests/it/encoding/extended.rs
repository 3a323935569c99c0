use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, JavaScriptCodeWithScope, Regex, Timestamp, doc, oid::ObjectId};
use dispatcher_core::json::JsonStyle::Extended;
use dispatcher_core::json::to_json;
use dispatcher_testkit::Mutator;
use serde_json::Value;

use super::{framed, written};

#[test]
fn each_type_has_the_form_of_the_specification() {
    let date = |millis| Bson::from(DateTime::from_millis(millis));
    let regex = Regex { pattern: "a\"".try_into().unwrap(), options: "mi".try_into().unwrap() };
    let scoped = JavaScriptCodeWithScope { code: "x".into(), scope: doc! { "x": 1 } };
    let cases: [(Bson, &str); 22] = [
        (1.0.into(), "1.0"),
        ((-0.0).into(), "-0.0"),
        (1e21.into(), "1e+21"),
        (f64::NAN.into(), r#"{"$numberDouble":"NaN"}"#),
        (f64::INFINITY.into(), r#"{"$numberDouble":"Infinity"}"#),
        (f64::NEG_INFINITY.into(), r#"{"$numberDouble":"-Infinity"}"#),
        (i64::MAX.into(), "9223372036854775807"),
        (date(0), r#"{"$date":"1970-01-01T00:00:00Z"}"#),
        (date(1500), r#"{"$date":"1970-01-01T00:00:01.500Z"}"#),
        (date(-1), r#"{"$date":{"$numberLong":"-1"}}"#),
        (date(253_402_300_800_000), r#"{"$date":{"$numberLong":"253402300800000"}}"#),
        (ObjectId::from_bytes([1; 12]).into(), r#"{"$oid":"010101010101010101010101"}"#),
        (
            Binary { subtype: BinarySubtype::UserDefined(0x80), bytes: vec![255] }.into(),
            r#"{"$binary":{"base64":"/w==","subType":"80"}}"#,
        ),
        (
            Timestamp { time: u32::MAX, increment: 2 }.into(),
            r#"{"$timestamp":{"t":4294967295,"i":2}}"#,
        ),
        (regex.into(), r#"{"$regularExpression":{"pattern":"a\"","options":"im"}}"#),
        (Bson::Decimal128("1.50".parse().unwrap()), r#"{"$numberDecimal":"1.50"}"#),
        (Bson::Symbol("s".into()), r#"{"$symbol":"s"}"#),
        (Bson::JavaScriptCode("x".into()), r#"{"$code":"x"}"#),
        (scoped.into(), r#"{"$code":"x","$scope":{"x":1}}"#),
        (Bson::MinKey, r#"{"$minKey":1}"#),
        (Bson::MaxKey, r#"{"$maxKey":1}"#),
        (Bson::Undefined, r#"{"$undefined":true}"#),
    ];
    for (value, json) in cases {
        assert_eq!(written(value, Extended), json);
    }
}

#[test]
fn a_db_pointer_keeps_its_type() {
    let document = framed(&[&b"\x0cv\0\x04\0\0\0a.b\0"[..], &[0; 12]].concat());
    let id = "0".repeat(24);
    let expected = format!(r#"{{"v":{{"$dbPointer":{{"$ref":"a.b","$id":{{"$oid":"{id}"}}}}}}}}"#);
    assert_eq!(to_json(&document, Extended).unwrap(), expected.as_bytes());
}

#[test]
fn any_value_keeps_its_shape_and_its_plain_parts() {
    fn agree(value: &Bson, json: &Value) -> bool {
        match (value, json) {
            (Bson::Document(fields), Value::Object(members)) => {
                fields.keys().eq(members.keys())
                    && fields.values().zip(members.values()).all(|(a, b)| agree(a, b))
            }
            (Bson::Array(items), Value::Array(elements)) => {
                items.len() == elements.len()
                    && items.iter().zip(elements).all(|(a, b)| agree(a, b))
            }
            (Bson::Null, Value::Null) => true,
            (Bson::String(text), _) => json == text,
            (Bson::Boolean(flag), _) => json == flag,
            (Bson::Int32(number), _) => json == number,
            (Bson::Int64(number), _) => json == number,
            (Bson::Double(number), _) if number.is_finite() => json.is_f64(),
            (_, Value::Object(members)) => members.keys().all(|key| key.starts_with('$')),
            _ => false,
        }
    }
    let mut mutator = Mutator::new(4);
    for value in (0..10_000).map(|_| mutator.value(4)) {
        let json = written(value.clone(), Extended);
        assert!(agree(&value, &serde_json::from_str(&json).unwrap()), "{value:?} became {json}");
    }
}
