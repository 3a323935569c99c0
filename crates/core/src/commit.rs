//! The only parser of a stored commit.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::mem::{Discriminant, discriminant};

use bson::oid::ObjectId;
use bson::{Binary, Bson, DateTime, Decimal128, RawDocument, Timestamp};
use uuid::Uuid;

use crate::raw::{Fields, Value};
use crate::{Fault, Message, Record, RecordRef, id};

/// A borrowed view of a commit as tapeworm stores it.
///
/// Reading never fails, since a stored document may lack any field or give it another type.
///
/// ```
/// use dispatcher_core::Commit;
/// use dispatcher_core::bson::rawdoc;
///
/// let stored = rawdoc! {
///     "id": "c1",
///     "streamId": 42.0,
///     "commitSequence": 0,
///     "events": [{ "type": "order.paid" }],
/// };
/// let commit = Commit::read(&stored);
///
/// assert_eq!((commit.id(), commit.sequence()), ("c1", Some(0)));
/// assert_eq!(commit.stream_id().unwrap().text(), "42");
/// for event in commit.events()? {
///     assert_eq!(event?.event_type(), "order.paid");
/// }
/// # Ok::<(), dispatcher_core::Fault>(())
/// ```
#[derive(Clone, Debug)]
pub struct Commit<'a> {
    document: &'a RawDocument,
    document_id: Option<Value<'a>>,
    stored_id: Option<Value<'a>>,
    id: OnceCell<Cow<'a, str>>,
    partition_id: Option<Value<'a>>,
    stream_id: Option<Value<'a>>,
    sequence: Option<Value<'a>>,
    events: Option<Value<'a>>,
    first_event_type: OnceCell<Cow<'a, str>>,
    token: Option<Value<'a>>,
    created: Option<Value<'a>>,
}

impl<'a> Commit<'a> {
    /// Finds the commit's fields in one pass, and copies nothing.
    pub fn read(document: &'a RawDocument) -> Self {
        let [document_id, stored_id, partition_id, stream_id, sequence, events, token, created] =
            Fields::of(document).pick([
                "_id",
                "id",
                "partitionId",
                "streamId",
                "commitSequence",
                "events",
                "token",
                "createDateTime",
            ]);
        Self {
            document,
            document_id,
            stored_id,
            id: OnceCell::new(),
            partition_id,
            stream_id,
            sequence,
            events,
            first_event_type: OnceCell::new(),
            token,
            created,
        }
    }

    /// The whole stored document.
    pub fn document(&self) -> &'a RawDocument {
        self.document
    }

    /// Its `id` as text, or else its `_id`, or else a digest of the document. It is never empty.
    pub fn id(&self) -> &str {
        self.id.get_or_init(|| {
            let mut ids = [self.stored_id, self.document_id].into_iter().flatten().map(id::text);
            ids.find(|id| !id.is_empty())
                .unwrap_or_else(|| id::digest(self.document.as_bytes()).into())
        })
    }

    /// Its `partitionId`.
    pub fn partition_id(&self) -> Option<Value<'a>> {
        self.partition_id
    }

    /// Its `streamId`.
    pub fn stream_id(&self) -> Option<StreamId<'a>> {
        self.stream_id.map(StreamId)
    }

    /// Its `commitSequence`, if that is a whole number of any numeric type.
    pub fn sequence(&self) -> Option<i64> {
        id::whole_number(self.sequence?)
    }

    /// Its `commitSequence` as it is stored.
    pub fn raw_sequence(&self) -> Option<Value<'a>> {
        self.sequence
    }

    /// Its UUIDv7 `token`. See [`token_time`].
    pub fn token(&self) -> Option<Uuid> {
        self.token?.as_uuid()
    }

    /// Its `createDateTime`.
    pub fn created(&self) -> Option<DateTime> {
        match self.created? {
            Value::Date(millis) => Some(DateTime::from_millis(millis)),
            _ => None,
        }
    }

    /// Its events, in order.
    ///
    /// # Errors
    ///
    /// A poison fault, if the document is malformed, or has no array `events`.
    pub fn events(
        &self,
    ) -> Result<impl Iterator<Item = Result<CommitEvent<'a>, Fault>> + use<'a>, Fault> {
        // Without this check, a malformed field before `events` would look like an empty commit.
        Fields::of(self.document).try_for_each(|field| field.map(drop))?;
        let problem = match self.events {
            Some(Value::Array(events)) => return Ok(events.map(|field| Ok(CommitEvent(field?.1)))),
            Some(_) => "the commit's `events` is not an array",
            None => "the document has no `events`, so it is not a commit",
        };
        Err(Fault::poison(problem).with_fix(
            "check the feed's collection, or set publish = \"outbox\" for an outbox, or publish = \
             \"commits\" to send whole documents",
        ))
    }

    /// The type of its first event. It is empty if there is none.
    pub fn first_event_type(&self) -> &str {
        self.first_event_type.get_or_init(|| {
            let Some(Value::Array(events)) = self.events else { return Cow::default() };
            let first = events.flatten().next();
            first.map(|(_, event)| CommitEvent(event).event_type()).unwrap_or_default()
        })
    }

    /// The first event's type up to its first dot: `order` for `order.paid`.
    pub fn aggregate_type(&self) -> &str {
        self.first_event_type().split('.').next().unwrap_or_default()
    }

    /// A record of these messages, named by this commit and ordered by its stream.
    pub fn to_record(&self, messages: Result<Vec<Message>, Fault>) -> Record {
        let document_id = id::document_id(self.document, self.document_id);
        let mut reference = RecordRef::unordered(self.id(), document_id);
        reference.ordering_key = self.stream_id().map(|stream| stream.text().into_owned());
        let mut record = Record::new(reference, messages);
        record.token = self.token();
        record
    }
}

/// One event of a [`Commit`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CommitEvent<'a>(Value<'a>);

impl<'a> CommitEvent<'a> {
    /// The whole event, which is normally a document.
    pub fn value(self) -> Value<'a> {
        self.0
    }

    /// Its `type`. It is empty if that is missing or is not a string.
    pub fn event_type(self) -> Cow<'a, str> {
        let Value::Document(fields) = self.0 else { return Cow::default() };
        match fields.pick(["type"]) {
            [Some(name @ (Value::Text(_) | Value::Symbol(_)))] => id::text(name),
            _ => Cow::default(),
        }
    }
}

/// A commit's `streamId`, which may be of any BSON type.
#[derive(Clone, Copy, Debug)]
pub struct StreamId<'a>(Value<'a>);

/// Identifies a stream, as a key for a map. See [`StreamId::key`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StreamKey {
    kind: Discriminant<Value<'static>>,
    text: String,
}

impl<'a> StreamId<'a> {
    /// The id as it is stored.
    pub fn value(self) -> Value<'a> {
        self.0
    }

    /// The id by the rule of [`id::text`]. This is also the ordering key of the stream's records.
    pub fn text(self) -> Cow<'a, str> {
        id::text(self.0)
    }

    /// The text together with the kind of value, which tells streams apart as MongoDB does: `17`
    /// and `17.0` are one stream, and `"17"` is another.
    pub fn key(self) -> StreamKey {
        let kind = match self.0 {
            Value::Text(_) | Value::Symbol(_) => Value::Text(&[]),
            value if id::whole_number(value).is_some() => Value::Int64(0),
            Value::Double(_) => Value::Double(0.0),
            Value::Decimal(_) => Value::Decimal(&[0; 16]),
            Value::ObjectId(_) => Value::ObjectId(&[0; 12]),
            _ => Value::Null,
        };
        StreamKey { kind: discriminant(&kind), text: self.text().into_owned() }
    }

    /// The id as a value for a query. It is `None` unless the id is a scalar that `$eq` matches
    /// exactly.
    pub fn to_bson(self) -> Option<Bson> {
        Some(match self.0 {
            Value::Text(text) | Value::Symbol(text) => str::from_utf8(text).ok()?.into(),
            Value::Int32(number) => number.into(),
            Value::Int64(number) => number.into(),
            Value::Double(number) => number.into(),
            Value::Decimal(bytes) => Decimal128::from_bytes(*bytes).into(),
            Value::ObjectId(id) => ObjectId::from_bytes(*id).into(),
            Value::Binary { subtype, bytes } => {
                Binary { subtype: subtype.into(), bytes: bytes.into() }.into()
            }
            Value::Bool(flag) => flag.into(),
            Value::Date(millis) => DateTime::from_millis(millis).into(),
            Value::Timestamp(bits) => {
                Timestamp { time: (bits >> 32) as u32, increment: bits as u32 }.into()
            }
            _ => return None,
        })
    }

    /// The string, number, ObjectId and UUID whose [`text`](Self::text) is `text`, where each exists.
    pub fn values_of(text: &str) -> Vec<Bson> {
        fn exact<T: std::str::FromStr + ToString>(text: &str) -> Option<T> {
            text.parse().ok().filter(|value: &T| value.to_string() == text)
        }
        let number =
            exact::<i64>(text).map(Bson::from).or_else(|| exact::<f64>(text).map(Bson::from));
        let uuid = exact::<Uuid>(text).map(|uuid| bson::Uuid::from(uuid).into());
        let object_id = exact::<ObjectId>(text).map(Bson::from);
        [Some(text.into()), number, object_id, uuid].into_iter().flatten().collect()
    }
}

impl StreamKey {
    /// The id's text.
    pub fn text(&self) -> &str {
        &self.text
    }
}

/// When a commit's UUIDv7 token was made, by its writer's clock.
pub fn token_time(token: Uuid) -> DateTime {
    DateTime::from_millis((token.as_u128() >> 80) as i64)
}

/// The lowest UUIDv7 token that can be made at `time`.
pub fn token_floor(time: DateTime) -> Uuid {
    const VERSION_AND_VARIANT: u128 = 0x7000_8000 << 48;
    let millis = time.timestamp_millis().clamp(0, (1 << 48) - 1) as u128;
    Uuid::from_u128(millis << 80 | VERSION_AND_VARIANT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_of_a_tokens_time_is_the_lowest_token_of_that_millisecond() {
        let token = uuid::uuid!("01a2ab25-b0ba-731c-9a25-e28ed2588c0a");
        assert_eq!(token_time(token).timestamp_millis(), 0x01a2_ab25_b0ba);
        assert_eq!(
            token_floor(token_time(token)).to_string(),
            "01a2ab25-b0ba-7000-8000-000000000000"
        );
    }

    #[test]
    fn times_outside_a_tokens_range_are_clamped() {
        assert_eq!(token_time(token_floor(DateTime::MIN)).timestamp_millis(), 0);
        assert_eq!(token_time(token_floor(DateTime::MAX)).timestamp_millis(), (1 << 48) - 1);
    }
}
