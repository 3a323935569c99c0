//! What `JSON.stringify` makes of the objects that Node's driver builds.

use super::output::Output;
use crate::raw::Value;

/// The driver keeps a 64-bit integer beyond this as an object of two halves.
const MAX_PLAIN_INTEGER: u64 = 1 << 53;
/// A JavaScript date further than this from 1970 is invalid.
const MAX_DATE_MILLIS: u64 = 8_640_000_000_000_000;

/// Whether the value cannot be recovered from what [`write`] makes of it.
#[inline]
pub(super) fn loses(value: Value<'_>) -> bool {
    match value {
        Value::Double(number) => !number.is_finite() || number == 0.0 && number.is_sign_negative(),
        Value::Date(millis) => millis.unsigned_abs() > MAX_DATE_MILLIS,
        Value::Regex { .. } | Value::MinKey | Value::MaxKey | Value::Undefined => true,
        _ => false,
    }
}

pub(super) fn write(out: &mut Vec<u8>, value: Value<'_>) {
    match value {
        Value::Double(number) if number.is_finite() => {
            out.raw(ryu_js::Buffer::new().format_finite(number));
        }
        Value::Int64(number) if number.unsigned_abs() <= MAX_PLAIN_INTEGER => out.integer(number),
        Value::Int64(number) => {
            out.wrapped(r#"{"low":"#, |out| out.integer(number as i32), r#","high":"#);
            out.integer(number >> 32);
            out.raw(r#","unsigned":false}"#);
        }
        Value::Date(millis) if millis.unsigned_abs() <= MAX_DATE_MILLIS => out.date(millis, true),
        Value::Double(_) | Value::Date(_) | Value::Undefined => out.raw("null"),
        Value::ObjectId(id) => out.hex(id),
        Value::Binary { bytes, .. } => match value.as_uuid() {
            Some(uuid) => out.uuid(uuid),
            None => out.base64(bytes),
        },
        Value::Timestamp(bits) => {
            out.wrapped(r#"{"$timestamp":""#, |out| out.integer(bits), r#""}"#);
        }
        Value::Symbol(text) => out.string(text),
        Value::DbPointer { namespace, id } => {
            let mut parts = namespace.split(|&byte| byte == b'.');
            let (database, collection) = match (parts.next(), parts.next(), parts.next()) {
                (database, Some(collection), None) => (database, collection),
                _ => (None, namespace),
            };
            out.wrapped(r#"{"$ref":"#, |out| out.string(collection), r#","$id":"#);
            out.hex(id);
            if let Some(database) = database {
                out.raw(r#","$db":"#);
                out.string(database);
            }
            out.push(b'}');
        }
        // Regular expressions and the min and max keys have no enumerable properties.
        _ => out.raw("{}"),
    }
}
