//! A BSON reader that borrows and leaves text as bytes.
//!
//! MongoDB stores keys and strings that are not UTF-8, and the `bson` crate's iterators end at the
//! first such key.
//!
//! ```
//! use dispatcher_core::bson::rawdoc;
//! use dispatcher_core::raw::{Fields, Value};
//!
//! let document = rawdoc! { "total": 5 };
//! assert_eq!(Fields::of(&document).pick(["total", "tax"]), [Some(Value::Int32(5)), None]);
//! ```

use bson::RawDocument;
use bson::spec::ElementType;

use crate::Fault;

/// The most levels that a document may have, itself included. It is MongoDB's own default limit,
/// and keeps recursion within a small stack.
pub const MAX_DEPTH: usize = 200;

/// Why a document cannot be read to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It has more than [`MAX_DEPTH`] levels.
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    /// The bytes break the BSON grammar in the way that the text says.
    #[error("it is not valid BSON: {0}")]
    Malformed(&'static str),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Fault::poison(format!("the document cannot be written as JSON: {error}"))
            .with_fix("correct the program that wrote it")
    }
}

const CUT_SHORT: Error = Error::Malformed("a value runs past the end of its document");
const BAD_LENGTH: Error = Error::Malformed("a length is impossible");
const UNTERMINATED: Error = Error::Malformed("a closing zero byte is missing");

/// One BSON value. Documents and arrays are checked only as they are read.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the variants are BSON's own types")]
pub enum Value<'a> {
    Double(f64),
    Text(&'a [u8]),
    Document(Fields<'a>),
    Array(Fields<'a>),
    Binary { subtype: u8, bytes: &'a [u8] },
    Undefined,
    ObjectId(&'a [u8; 12]),
    Bool(bool),
    Date(i64),
    Null,
    Regex { pattern: &'a [u8], options: &'a [u8] },
    DbPointer { namespace: &'a [u8], id: &'a [u8; 12] },
    Code(&'a [u8]),
    Symbol(&'a [u8]),
    CodeWithScope { code: &'a [u8], scope: Fields<'a> },
    Int32(i32),
    Timestamp(u64),
    Int64(i64),
    Decimal(&'a [u8; 16]),
    MinKey,
    MaxKey,
}

impl Value<'_> {
    /// The UUID that a binary of subtype 4 and 16 bytes holds.
    pub fn as_uuid(self) -> Option<uuid::Uuid> {
        match self {
            Self::Binary { subtype: 4, bytes } => uuid::Uuid::from_slice(bytes).ok(),
            _ => None,
        }
    }
}

/// The keys and values of a document or an array, in stored order. It ends after an error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fields<'a> {
    rest: &'a [u8],
}

impl<'a> Fields<'a> {
    /// The top-level fields.
    pub fn of(document: &'a RawDocument) -> Self {
        // A `RawDocument` has had its length and its closing byte checked.
        let bytes = document.as_bytes();
        Self { rest: bytes.get(4..bytes.len().saturating_sub(1)).unwrap_or_default() }
    }

    /// The bytes not yet read.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.rest
    }

    /// Finds several fields in one pass. Of a repeated key the last counts, as in `JSON.parse`.
    /// Null counts as missing, and so does what follows a malformed field.
    pub fn pick<const N: usize>(self, keys: [&str; N]) -> [Option<Value<'a>>; N] {
        let mut found = [None; N];
        for (key, value) in self.flatten() {
            if let Some(index) = keys.iter().position(|wanted| wanted.as_bytes() == key) {
                found[index] = Some(value).filter(|v| !matches!(v, Value::Null | Value::Undefined));
            }
        }
        found
    }

    #[inline]
    fn field(&mut self) -> Result<(&'a [u8], Value<'a>), Error> {
        let [tag] = *self.fixed()?;
        let kind = ElementType::from(tag).ok_or(Error::Malformed("a field's type is unknown"))?;
        let key = self.c_string()?;
        let value = match kind {
            ElementType::Double => Value::Double(f64::from_le_bytes(*self.fixed()?)),
            ElementType::String => Value::Text(self.string()?),
            ElementType::EmbeddedDocument => Value::Document(self.document()?),
            ElementType::Array => Value::Array(self.document()?),
            ElementType::Binary => self.binary()?,
            ElementType::Undefined => Value::Undefined,
            ElementType::ObjectId => Value::ObjectId(self.fixed()?),
            ElementType::Boolean => Value::Bool(*self.fixed()? != [0]),
            ElementType::DateTime => Value::Date(i64::from_le_bytes(*self.fixed()?)),
            ElementType::Null => Value::Null,
            ElementType::RegularExpression => {
                Value::Regex { pattern: self.c_string()?, options: self.c_string()? }
            }
            ElementType::DbPointer => {
                Value::DbPointer { namespace: self.string()?, id: self.fixed()? }
            }
            ElementType::JavaScriptCode => Value::Code(self.string()?),
            ElementType::Symbol => Value::Symbol(self.string()?),
            ElementType::JavaScriptCodeWithScope => {
                let mut inner = Self { rest: self.sized()? };
                Value::CodeWithScope { code: inner.string()?, scope: inner.document()? }
            }
            ElementType::Int32 => Value::Int32(i32::from_le_bytes(*self.fixed()?)),
            ElementType::Timestamp => Value::Timestamp(u64::from_le_bytes(*self.fixed()?)),
            ElementType::Int64 => Value::Int64(i64::from_le_bytes(*self.fixed()?)),
            ElementType::Decimal128 => Value::Decimal(self.fixed()?),
            ElementType::MinKey => Value::MinKey,
            ElementType::MaxKey => Value::MaxKey,
        };
        Ok((key, value))
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        self.rest.split_off(..length).ok_or(CUT_SHORT)
    }

    fn fixed<const N: usize>(&mut self) -> Result<&'a [u8; N], Error> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(CUT_SHORT)?;
        self.rest = rest;
        Ok(bytes)
    }

    fn length(&mut self) -> Result<usize, Error> {
        usize::try_from(i32::from_le_bytes(*self.fixed()?)).map_err(|_| BAD_LENGTH)
    }

    /// What follows a length that counts its own four bytes.
    fn sized(&mut self) -> Result<&'a [u8], Error> {
        let length = self.length()?.checked_sub(4).ok_or(BAD_LENGTH)?;
        self.take(length)
    }

    fn c_string(&mut self) -> Result<&'a [u8], Error> {
        // Keys are short, and for those this is quicker than `CStr`'s search.
        let text = self.take(self.rest.iter().position(|byte| *byte == 0).ok_or(UNTERMINATED)?)?;
        self.take(1)?;
        Ok(text)
    }

    fn string(&mut self) -> Result<&'a [u8], Error> {
        let length = self.length()?;
        self.take(length)?.strip_suffix(&[0]).ok_or(UNTERMINATED)
    }

    fn document(&mut self) -> Result<Self, Error> {
        Ok(Self { rest: self.sized()?.strip_suffix(&[0]).ok_or(UNTERMINATED)? })
    }

    fn binary(&mut self) -> Result<Value<'a>, Error> {
        let length = self.length()?;
        let [subtype] = *self.fixed()?;
        let mut bytes = self.take(length)?;
        // The old subtype repeats the length. The server does not insist on it, so one that does
        // not is passed on whole.
        let mut inner = Self { rest: bytes };
        if subtype == 2 && inner.length().is_ok_and(|length| length == inner.rest.len()) {
            bytes = inner.rest;
        }
        Ok(Value::Binary { subtype, bytes })
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(&'a [u8], Value<'a>), Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        Some(self.field().inspect_err(|_| self.rest = &[]))
    }
}
