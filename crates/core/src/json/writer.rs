//! Writes a document's structure, and leaves its scalars to the style.

use bson::RawDocument;

use super::extended::{self, NumberLong};
use super::node;
use super::output::Output;
use crate::raw::{Error, Fields, MAX_DEPTH, Value};

/// How the BSON types that JSON lacks are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum JsonStyle {
    /// As `JSON.stringify` writes what Node's MongoDB driver has read. Dates and ids are strings.
    #[default]
    Node,
    /// The same, but a 64-bit integer of any size is a number.
    Plain,
    /// Relaxed Extended JSON, which keeps the types.
    Extended,
}

/// The document as UTF-8 JSON, with fields in stored order. Invalid UTF-8 becomes U+FFFD.
pub fn to_json(document: &RawDocument, style: JsonStyle) -> Result<Vec<u8>, Error> {
    Ok(to_body(Value::Document(Fields::of(document)), style)?.0)
}

/// The value as JSON, and whether that has lost something, which [`lost_values`](super::lost_values) then lists.
pub fn to_body(value: Value<'_>, style: JsonStyle) -> Result<(Vec<u8>, bool), Error> {
    let size = if let Value::Document(fields) = value { fields.as_bytes().len() } else { 0 };
    // Ids and dates grow as text, while lengths and array keys vanish.
    let mut out = Vec::with_capacity(size + size / 16 + 96);
    let mut writer = Writer::new(&mut out, style);
    writer.value(value)?;
    let is_lossy = writer.is_lossy;
    Ok((out, is_lossy))
}

/// Appends one value. After an error `out` holds a part of it.
pub fn write_json(out: &mut Vec<u8>, value: Value<'_>, style: JsonStyle) -> Result<(), Error> {
    Writer::new(out, style).value(value)
}

/// Like [`write_json`] in the style [`JsonStyle::Extended`], with a choice for 64-bit integers.
pub fn write_extended(
    out: &mut Vec<u8>,
    value: Value<'_>,
    number_long: NumberLong,
) -> Result<(), Error> {
    Writer { number_long, ..Writer::new(out, JsonStyle::Extended) }.value(value)
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    style: JsonStyle,
    number_long: NumberLong,
    depth: usize,
    is_lossy: bool,
}

impl<'a> Writer<'a> {
    fn new(out: &'a mut Vec<u8>, style: JsonStyle) -> Self {
        Self { out, style, number_long: NumberLong::Never, depth: 0, is_lossy: false }
    }

    #[inline]
    fn value(&mut self, value: Value<'_>) -> Result<(), Error> {
        match (value, self.style) {
            (Value::Text(text), _) => self.is_lossy |= !self.out.checked_string(text),
            (Value::Int32(number), _) => self.out.integer(number),
            (Value::Bool(flag), _) => self.out.raw(if flag { "true" } else { "false" }),
            (Value::Null, _) => self.out.raw("null"),
            (Value::Document(fields), _) => self.nested::<true>(fields)?,
            (Value::Array(fields), _) => self.nested::<false>(fields)?,
            (Value::Decimal(bytes), _) => {
                let digits = bson::Decimal128::from_bytes(*bytes).to_string();
                self.out.wrapped(r#"{"$numberDecimal":"#, |out| out.string(digits), "}");
            }
            (Value::Code(code), _) => self.code(code, None)?,
            (Value::CodeWithScope { code, scope }, _) => self.code(code, Some(scope))?,
            (Value::Int64(number), JsonStyle::Plain) => self.out.integer(number),
            (_, JsonStyle::Node | JsonStyle::Plain) => {
                self.is_lossy |= node::loses(value);
                node::write(self.out, value);
            }
            (_, JsonStyle::Extended) => extended::write(self.out, value, self.number_long),
        }
        Ok(())
    }

    fn nested<const KEYED: bool>(&mut self, fields: Fields<'_>) -> Result<(), Error> {
        if self.depth == MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        self.depth += 1;
        self.out.push(if KEYED { b'{' } else { b'[' });
        let start = self.out.len();
        for field in fields {
            let (key, value) = field?;
            if KEYED && matches!(value, Value::Undefined) && self.style != JsonStyle::Extended {
                self.is_lossy = true;
                continue;
            }
            if self.out.len() > start {
                self.out.push(b',');
            }
            if KEYED {
                self.out.string(key);
                self.out.push(b':');
            }
            self.value(value)?;
        }
        self.out.push(if KEYED { b'}' } else { b']' });
        self.depth -= 1;
        Ok(())
    }

    /// JavaScript code, under the style's names for its two parts.
    fn code(&mut self, code: &[u8], scope: Option<Fields<'_>>) -> Result<(), Error> {
        let [code_key, scope_key] = match self.style {
            JsonStyle::Node | JsonStyle::Plain => ["code", "scope"],
            JsonStyle::Extended => ["$code", "$scope"],
        };
        self.out.wrapped("{", |out| out.string(code_key), ":");
        self.out.string(code);
        if let Some(scope) = scope {
            self.out.wrapped(",", |out| out.string(scope_key), ":");
            self.nested::<true>(scope)?;
        }
        self.out.push(b'}');
        Ok(())
    }
}
