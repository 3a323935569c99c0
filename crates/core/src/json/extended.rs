//! Relaxed Extended JSON, version 2.

use super::output::{LAST_MILLIS_OF_9999, Output};
use crate::raw::Value;

/// Which 64-bit integers Extended JSON writes as `{"$numberLong": "…"}` rather than as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberLong {
    /// None, which is the relaxed form.
    Never,
    /// Those beyond ±(2⁵³ − 1), which JavaScript would round.
    BeyondDouble,
    /// All, so that a reader can tell them from 32-bit integers.
    Always,
}

pub(super) fn write(out: &mut Vec<u8>, value: Value<'_>, number_long: NumberLong) {
    match value {
        Value::Double(number) => double(out, number),
        Value::Int64(number) => match number_long {
            NumberLong::Never => out.integer(number),
            NumberLong::BeyondDouble if number.unsigned_abs() < 1 << 53 => out.integer(number),
            _ => out.wrapped(r#"{"$numberLong":""#, |out| out.integer(number), r#""}"#),
        },
        Value::Date(millis @ 0..=LAST_MILLIS_OF_9999) => {
            out.wrapped(r#"{"$date":"#, |out| out.date(millis, millis % 1000 != 0), "}");
        }
        Value::Date(millis) => {
            out.wrapped(r#"{"$date":{"$numberLong":""#, |out| out.integer(millis), r#""}}"#);
        }
        Value::ObjectId(id) => out.wrapped(r#"{"$oid":"#, |out| out.hex(id), "}"),
        Value::Binary { subtype, bytes } => {
            out.wrapped(r#"{"$binary":{"base64":"#, |out| out.base64(bytes), ",");
            out.wrapped(r#""subType":"#, |out| out.hex(&[subtype]), "}}");
        }
        Value::Timestamp(bits) => {
            out.wrapped(r#"{"$timestamp":{"t":"#, |out| out.integer(bits >> 32), ",");
            out.wrapped(r#""i":"#, |out| out.integer(bits as u32), "}}");
        }
        Value::Regex { pattern, options } => {
            let mut options: Vec<char> = String::from_utf8_lossy(options).chars().collect();
            options.sort_unstable();
            out.wrapped(r#"{"$regularExpression":{"pattern":"#, |out| out.string(pattern), ",");
            out.wrapped(r#""options":"#, |out| out.string(String::from_iter(options)), "}}");
        }
        Value::Symbol(text) => out.wrapped(r#"{"$symbol":"#, |out| out.string(text), "}"),
        Value::DbPointer { namespace, id } => {
            out.wrapped(r#"{"$dbPointer":{"$ref":"#, |out| out.string(namespace), ",");
            out.wrapped(r#""$id":{"$oid":"#, |out| out.hex(id), "}}}");
        }
        Value::MinKey => out.raw(r#"{"$minKey":1}"#),
        Value::MaxKey => out.raw(r#"{"$maxKey":1}"#),
        _ => out.raw(r#"{"$undefined":true}"#),
    }
}

fn double(out: &mut Vec<u8>, number: f64) {
    let mut buffer = ryu_js::Buffer::new();
    let digits = buffer.format(number);
    if !number.is_finite() {
        return out.wrapped(r#"{"$numberDouble":"#, |out| out.string(digits), "}");
    }
    if number == 0.0 && number.is_sign_negative() {
        out.push(b'-');
    }
    out.raw(digits);
    // Without a point or an exponent it would be read back as an integer.
    if !digits.contains(['.', 'e']) {
        out.raw(".0");
    }
}
