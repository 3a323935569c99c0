//! Finds a stream by its id as a message's header shows it.

use bson::{Bson, Decimal128, Document, RawDocumentBuf, doc};
use dispatcher_core::{Commit, StreamId};

/// Matches the commits whose `streamId`, of whatever type, is shown as `text`.
pub(crate) fn of(text: &str) -> Document {
    let mut values = StreamId::values_of(text);
    let decimal = text.parse::<Decimal128>().ok().map(Bson::from);
    values.extend(decimal.filter(|decimal| is_shown_as(decimal, text)));
    let other = from_extended_json(text);
    let is_array = matches!(other, Some(Bson::Array(_)));
    let listed = doc! { "streamId": { "$in": values } };
    let wanted = match other {
        // In `$in`, a regular expression would be a pattern and a document could be an operator.
        Some(other) => doc! { "$or": [listed, { "streamId": { "$eq": other } }] },
        None => listed,
    };
    // The caller's own filter may have an `$or` too.
    let mut filter = doc! { "$and": [wanted] };
    // A query for a value also matches an array that holds it.
    if !is_array {
        filter.insert("$nor", [doc! { "streamId": { "$type": "array" } }].to_vec());
    }
    filter
}

/// The value of a type that has no plainer text. Null and `undefined` are no stream's id.
fn from_extended_json(text: &str) -> Option<Bson> {
    let json: serde_json::Value = serde_json::from_str(text).ok()?;
    let is_plain = json.is_string() || json.is_number();
    Bson::try_from(json).ok().filter(|value| {
        !is_plain
            && !matches!(value, Bson::Null | Bson::Undefined)
            && doc! { "streamId": value }.to_vec().is_ok()
    })
}

fn is_shown_as(value: &Bson, text: &str) -> bool {
    RawDocumentBuf::try_from(&doc! { "streamId": value })
        .is_ok_and(|commit| Commit::read(&commit).stream_id().is_some_and(|id| id.text() == text))
}
