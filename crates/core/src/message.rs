//! What is published, and the record that it was made from.

use std::borrow::Cow;
use std::fmt;

use bson::Bson;
use bytes::Bytes;
use uuid::Uuid;

use crate::raw::Value;
use crate::{Fault, id};

/// One message, ready for a [`Publisher`](crate::Publisher).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Never empty, and the same on every delivery, so that consumers can deduplicate on it.
    pub id: String,
    /// The payload. A clone shares it.
    pub body: Bytes,
    /// The body's media type.
    pub content_type: Cow<'static, str>,
    /// The message's type, for the envelopes that name one.
    pub message_type: Option<String>,
    /// What ties the message to others of its conversation.
    pub correlation_id: CorrelationId,
    /// May be empty.
    pub routing_key: String,
    /// A durable fanout exchange that takes this message in place of the publisher's own.
    pub exchange: Option<String>,
    /// No name appears twice.
    pub headers: Vec<Header>,
}

impl Message {
    /// A JSON message with no headers and an empty routing key.
    pub fn new(id: impl Into<String>, body: impl Into<Bytes>) -> Self {
        Self {
            id: id.into(),
            body: body.into(),
            content_type: "application/json".into(),
            message_type: None,
            correlation_id: CorrelationId::Automatic,
            routing_key: String::new(),
            exchange: None,
            headers: Vec::new(),
        }
    }
}

/// A message's correlation id.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CorrelationId {
    /// A new random id with each attempt if the content type is `application/json`, as the Node
    /// dispatcher sends, and otherwise none.
    Automatic,
    /// It has none.
    None,
    /// The writer's own.
    Text(String),
}

/// A header's name and value.
pub type Header = (Cow<'static, str>, HeaderValue);

/// The value of a message header. It is displayed and serialized as the bare value.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum HeaderValue {
    /// A string.
    Text(String),
    /// A whole number.
    Integer(i64),
    /// Any other number.
    Float(f64),
    /// `true` or `false`.
    Bool(bool),
}

impl From<Value<'_>> for HeaderValue {
    /// Numbers and booleans keep their kind, so that a headers exchange can match them.
    fn from(value: Value<'_>) -> Self {
        match (id::whole_number(value), value) {
            (Some(number), _) => Self::Integer(number),
            (_, Value::Double(number)) if number.is_finite() => Self::Float(number),
            (_, Value::Bool(flag)) => Self::Bool(flag),
            _ => Self::Text(id::text(value).into_owned()),
        }
    }
}

impl fmt::Display for HeaderValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Float(number) => number.fmt(f),
            Self::Bool(flag) => flag.fmt(f),
        }
    }
}

/// A source document after encoding: a commit, an outbox document or a change.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// How to name the record and find it again.
    pub reference: RecordRef,
    /// The commit's UUIDv7 token, where it has one.
    pub token: Option<Uuid>,
    /// The messages to publish, in order, or the reason why the record can never be published. A
    /// record with no messages is skipped.
    pub messages: Result<Vec<Message>, Fault>,
    /// A barrier, such as a resync, goes after all earlier records and before all later ones. Its
    /// messages are copies for different bindings, so it is delivered once any has reached a queue.
    pub is_barrier: bool,
    /// A shorter message that replaces the record's only message if that is too large to send.
    pub substitute: Option<Box<Message>>,
    /// Whether the source can give this record again with a later state of its document, so that
    /// only its message ids tell it from other records.
    pub body_can_change: bool,
}

impl Record {
    /// A record with no token.
    pub fn new(reference: RecordRef, messages: Result<Vec<Message>, Fault>) -> Self {
        Self {
            reference,
            token: None,
            messages,
            is_barrier: false,
            substitute: None,
            body_can_change: false,
        }
    }
}

/// Names a record without holding its content.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RecordRef {
    /// The commit's `id`, or a substitute if it has none. The id of a record that cannot be
    /// published may be of any length.
    pub id: String,
    /// Records with the same key are delivered in order. For a commit it is the stream id as text.
    /// A record without a key waits for no other.
    pub ordering_key: Option<String>,
    /// The stored document's `_id`, or null.
    pub document_id: Bson,
}

impl RecordRef {
    /// For a record that is delivered in order with the others of its key.
    pub fn new(id: impl Into<String>, ordering_key: impl Into<String>, document_id: Bson) -> Self {
        Self { id: id.into(), ordering_key: Some(ordering_key.into()), document_id }
    }

    /// For a record with no ordering key.
    pub fn unordered(id: impl Into<String>, document_id: Bson) -> Self {
        Self { id: id.into(), ordering_key: None, document_id }
    }

    /// The stream that logs and the quarantine show: the ordering key, or else the id.
    pub fn stream(&self) -> &str {
        self.ordering_key.as_deref().unwrap_or(&self.id)
    }
}
