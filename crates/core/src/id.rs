//! Ids and keys from BSON values of any type.
//!
//! ```
//! use dispatcher_core::id;
//! use dispatcher_core::raw::Value;
//!
//! assert_eq!(id::text(Value::Double(7.0)), id::text(Value::Int32(7)));
//! ```

use std::borrow::Cow;

use bson::oid::ObjectId;
use bson::{Bson, Decimal128, RawDocument};
use uuid::Uuid;

use crate::json::{JsonStyle, write_json};
use crate::raw::{Fields, Value};

/// As much of an id or a key as a log line or an error shows. Either may be of any length.
pub fn abbreviate(text: &str) -> &str {
    text.char_indices().nth(80).map_or(text, |(end, _)| &text[..end])
}

/// A value as text. Equal numbers give the same text whatever their types, as MongoDB takes them
/// for the same key. A UUID has dashes, an ObjectId is hex, and any other type is Extended JSON.
pub fn text(value: Value<'_>) -> Cow<'_, str> {
    if let Some(number) = whole_number(value) {
        return number.to_string().into();
    }
    if let Some(uuid) = value.as_uuid() {
        return uuid.to_string().into();
    }
    match value {
        Value::Text(text) | Value::Symbol(text) => String::from_utf8_lossy(text),
        Value::ObjectId(id) => ObjectId::from_bytes(*id).to_hex().into(),
        Value::Double(number) => number.to_string().into(),
        Value::Decimal(bytes) => plain_decimal(bytes).into(),
        _ => {
            let mut json = Vec::new();
            // A value that fails here makes its record poison, and a part will do to name that.
            let _ = write_json(&mut json, value, JsonStyle::Extended);
            String::from_utf8_lossy(&json).into_owned().into()
        }
    }
}

/// A short id that depends on the bytes alone.
pub fn digest(bytes: &[u8]) -> String {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, bytes).to_string()
}

/// `id`, which is the `_id` of `document`, as an owned value; null if `Bson` cannot hold it.
pub fn document_id(document: &RawDocument, id: Option<Value<'_>>) -> Bson {
    if let Some(Value::ObjectId(id)) = id {
        return ObjectId::from_bytes(*id).into();
    }
    let Ok(Some(raw)) = document.get("_id") else { return Bson::Null };
    // The conversion recurses with no limit of its own.
    let mut fields = Fields::of(document).flatten();
    let bounded = fields
        .find(|(key, _)| key == b"_id")
        .is_some_and(|(_, first)| write_json(&mut Vec::new(), first, JsonStyle::Extended).is_ok());
    if bounded { Bson::try_from(raw).unwrap_or(Bson::Null) } else { Bson::Null }
}

/// The value, if it is a whole number of any numeric type that fits in 64 bits.
pub fn whole_number(value: Value<'_>) -> Option<i64> {
    const RANGE: std::ops::Range<f64> = i64::MIN as f64..i64::MAX as f64;
    match value {
        Value::Int32(number) => Some(number.into()),
        Value::Int64(number) => Some(number),
        Value::Double(n) if n.fract() == 0.0 && RANGE.contains(&n) => Some(n as i64),
        Value::Decimal(bytes) => plain_decimal(bytes).parse().ok(),
        _ => None,
    }
}

/// A decimal spelt as Rust spells a float: with no exponent and no trailing zero after the point.
fn plain_decimal(bytes: &[u8; 16]) -> String {
    let shown = Decimal128::from_bytes(*bytes).to_string();
    let (sign, unsigned) = shown.split_at(usize::from(shown.starts_with('-')));
    let (mantissa, exponent) = unsigned.split_once('E').unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let (Ok(mut digits), Ok(exponent)) =
        ([whole, fraction].concat().parse::<u128>(), exponent.parse::<isize>())
    else {
        return shown.parse().unwrap_or(f64::NAN).to_string();
    };
    if digits == 0 {
        return "0".into();
    }
    let mut exponent = exponent - fraction.len() as isize;
    while digits % 10 == 0 {
        digits /= 10;
        exponent += 1;
    }
    let places = exponent.unsigned_abs();
    if exponent >= 0 {
        return format!("{sign}{digits}{}", "0".repeat(places));
    }
    let mut plain = format!("{sign}{digits:0width$}", width = places + 1);
    plain.insert(plain.len() - places, '.');
    plain
}
