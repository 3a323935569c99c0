//! Where an outbox document keeps the parts of its message.

use bson::DateTime;
use uuid::Uuid;

use crate::raw::{Fields, Value};
use crate::{Pointer, token_time};

/// The fields of an outbox's documents. The default is the shape that Debezium's outbox router
/// reads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutboxFields {
    /// The message id; `/_id` by default.
    pub id: Pointer,
    /// The ordering key; `/aggregateid` by default.
    pub key: Option<Pointer>,
    /// The message's type; `/type` by default.
    pub message_type: Option<Pointer>,
    /// The body; `/payload` by default.
    pub body: Pointer,
    /// The body's media type; `/contentType` by default.
    pub content_type: Option<Pointer>,
    /// The correlation id; `/correlationId` by default.
    pub correlation_id: Option<Pointer>,
    /// A value that rises with each document of a key. A scan follows it. Without one, a scan
    /// follows the order of insertion, where that is known.
    pub order: Option<Pointer>,
    /// Whether a scan goes ahead where it cannot keep each key's order. By default it halts.
    pub accept_unordered_replay: bool,
}

impl Default for OutboxFields {
    fn default() -> Self {
        Self {
            id: Pointer::field("_id"),
            key: Some(Pointer::field("aggregateid")),
            message_type: Some(Pointer::field("type")),
            body: Pointer::field("payload"),
            content_type: Some(Pointer::field("contentType")),
            correlation_id: Some(Pointer::field("correlationId")),
            order: None,
            accept_unordered_replay: false,
        }
    }
}

impl OutboxFields {
    /// A document's ordering key. An empty string is no key.
    pub fn key_of<'a>(&self, document: Fields<'a>) -> Option<Value<'a>> {
        self.key.as_ref()?.get_in(document).filter(|key| *key != Value::Text(&[]))
    }

    /// When a document was made, by its `order` field or else its id. A date, a timestamp, an
    /// ObjectId and a UUIDv7 hold a time.
    pub fn time_of(&self, document: Fields<'_>) -> Option<DateTime> {
        let fields = self.order.iter().chain([&self.id]).map(|field| field.get_in(document));
        fields.chain(std::iter::once_with(|| document.pick(["_id"])[0])).flatten().find_map(time_in)
    }
}

fn time_in(value: Value<'_>) -> Option<DateTime> {
    let uuid = match value {
        Value::Date(millis) => return Some(DateTime::from_millis(millis)),
        Value::Timestamp(bits) => return Some(DateTime::from_millis((bits >> 32) as i64 * 1000)),
        Value::ObjectId(id) => return Some(bson::oid::ObjectId::from_bytes(*id).timestamp()),
        // Without its hyphens, any hash could pass for a UUID.
        Value::Text(text) if text.len() == 36 => Uuid::try_parse_ascii(text).ok()?,
        _ => value.as_uuid()?,
    };
    let is_v7 = uuid.get_version_num() == 7 && uuid.get_variant() == uuid::Variant::RFC4122;
    is_v7.then(|| token_time(uuid))
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, Timestamp, rawdoc};

    use super::*;

    #[test]
    fn a_documents_time_comes_from_its_order_field_or_its_id() {
        let fields = OutboxFields { order: Some(Pointer::field("at")), ..OutboxFields::default() };
        let millis = |document: RawDocumentBuf| {
            fields.time_of(Fields::of(&document)).map(DateTime::timestamp_millis)
        };
        let v7 = "00000000-1388-7000-8000-000000000000";
        assert_eq!(millis(rawdoc! { "_id": v7, "at": 3 }), Some(5000));
        assert_eq!(millis(rawdoc! { "_id": v7, "at": DateTime::from_millis(7) }), Some(7));
        assert_eq!(millis(rawdoc! { "at": Timestamp { time: 9, increment: 4 } }), Some(9000));
        assert_eq!(millis(rawdoc! { "_id": "00000000-1388-4000-8000-000000000000" }), None);
    }
}
