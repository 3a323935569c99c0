//! Converts a payload to BSON, and refuses one whose JSON body would not hold the same values.

use bson::serde_helpers::HumanReadable;
use bson::{RawBson, RawBsonRef, RawDocumentBuf};
use serde::Serialize;

use crate::Error;

/// The range of a JavaScript date, on either side of 1970.
const MAX_DATE_MILLIS: u64 = 8_640_000_000_000_000;
const OWN_JSON: &str = "serialize that value as a string, or pass your own JSON to `Event::text`";

#[derive(Serialize)]
struct Wrapper<T> {
    payload: T,
}

pub(crate) fn serialize(payload: &(impl Serialize + ?Sized)) -> Result<RawBson, Error> {
    // `HumanReadable` gives a UUID or an IP address the form that it has in JSON.
    let wrapper = Wrapper { payload: HumanReadable(payload) };
    // The first serializer fails on a `Decimal128` in that form. The second is only a fallback,
    // because it reads a map with a key such as `$date` as Extended JSON.
    let wrapper = bson::serialize_to_raw_document_buf(&wrapper)
        .or_else(|_| RawDocumentBuf::try_from(&bson::serialize_to_document(&wrapper)?))
        .map_err(unserializable)?;
    let fix = match wrapper.get("payload").map_err(unserializable)? {
        Some(payload @ (RawBsonRef::Document(_) | RawBsonRef::Array(_))) => {
            check(payload, &mut vec!["payload".to_owned()])?;
            return Ok(payload.into());
        }
        None | Some(RawBsonRef::Null) => {
            let fix = "pass an empty document, `&doc! {}`, for an event with no data";
            return Err(Error::invalid("the payload is null", fix));
        }
        Some(RawBsonRef::String(_)) => {
            "put it in a struct, or use `Event::text` to send it as it is"
        }
        Some(RawBsonRef::Binary(_)) => {
            "put it in a struct, or use `Event::bytes` to send it as it is"
        }
        Some(_) => "put it in a struct",
    };
    Err(Error::invalid("the payload is a single value, and not an object or an array", fix))
}

/// An error has the path to a value, and never the value, which may be personal data.
fn check(value: RawBsonRef<'_>, path: &mut Vec<String>) -> Result<(), Error> {
    let mut check_child = |name: String, child| {
        path.push(name);
        check(child, path)?;
        path.pop();
        Ok(())
    };
    let what = match value {
        RawBsonRef::Document(document) => {
            return document.into_iter().try_for_each(|field| {
                let (name, child) = field.map_err(unserializable)?;
                check_child(name.to_string(), child)
            });
        }
        RawBsonRef::Array(array) => {
            return array.into_iter().enumerate().try_for_each(|(index, child)| {
                check_child(index.to_string(), child.map_err(unserializable)?)
            });
        }
        RawBsonRef::Double(n) if !n.is_finite() => "NaN or an infinity",
        RawBsonRef::DateTime(at) if at.timestamp_millis().unsigned_abs() > MAX_DATE_MILLIS => {
            "a date beyond JavaScript's range"
        }
        RawBsonRef::RegularExpression(_) => "a regular expression",
        RawBsonRef::MinKey | RawBsonRef::MaxKey => "a min key or a max key",
        RawBsonRef::Undefined => "undefined",
        _ => return Ok(()),
    };
    let path = path.join(".");
    Err(Error::invalid(format!("`{path}` is {what}, which the JSON body would not keep"), OWN_JSON))
}

fn unserializable(error: bson::error::Error) -> Error {
    let cause = match error.kind {
        // The driver's text quotes the number.
        bson::error::ErrorKind::TooLargeUnsignedInteger { .. } => {
            "the payload has an integer above i64::MAX, which BSON cannot store".to_owned()
        }
        _ => format!("the payload cannot be stored as BSON ({error})"),
    };
    Error::invalid(cause, OWN_JSON)
}
