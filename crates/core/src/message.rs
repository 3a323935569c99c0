//! What is published, and the record that it was made from.

use bson::Bson;
use uuid::Uuid;

use crate::Fault;

/// One message, ready for a [`Publisher`](crate::Publisher).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Never empty, and the same on every delivery, so that consumers can deduplicate on it.
    pub id: String,
    /// The payload.
    pub body: Vec<u8>,
    /// The body's media type.
    pub content_type: &'static str,
    /// The message's type, for the envelopes that name one.
    pub message_type: Option<String>,
    /// May be empty.
    pub routing_key: String,
    /// A durable fanout exchange that takes this message in place of the publisher's own.
    pub exchange: Option<String>,
    /// No name appears twice.
    pub headers: Vec<(&'static str, HeaderValue)>,
}

impl Message {
    /// A JSON message with no headers and an empty routing key.
    pub fn new(id: impl Into<String>, body: Vec<u8>) -> Self {
        Self {
            id: id.into(),
            body,
            content_type: "application/json",
            message_type: None,
            routing_key: String::new(),
            exchange: None,
            headers: Vec::new(),
        }
    }
}

/// The value of a message header.
#[derive(Clone, Debug, PartialEq)]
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

/// A source document after encoding: a commit, or a change.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// How to name the record and find it again.
    pub reference: RecordRef,
    /// The commit's UUIDv7 token, where it has one.
    pub token: Option<Uuid>,
    /// What to publish, in order, or why the record is poison. With no messages it settles at once.
    pub messages: Result<Vec<Message>, Fault>,
    /// Whether the messages are copies of one announcement, such as a resync, for different
    /// bindings. They go after all earlier records and before all later ones, and count as
    /// delivered once any of them has reached a queue.
    pub is_announcement: bool,
}

impl Record {
    /// A record with no token.
    pub fn new(reference: RecordRef, messages: Result<Vec<Message>, Fault>) -> Self {
        Self { reference, token: None, messages, is_announcement: false }
    }
}

/// Names a record without holding its content.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RecordRef {
    /// The commit's `id`, or what stands in for it. A poison record's may be of any length.
    pub id: String,
    /// Records with the same key are delivered in order. For a commit it is the stream id as text.
    pub ordering_key: String,
    /// The stored document's `_id`, or null.
    pub document_id: Bson,
}

impl RecordRef {
    /// Joins the three names of a record.
    pub fn new(id: impl Into<String>, ordering_key: impl Into<String>, document_id: Bson) -> Self {
        Self { id: id.into(), ordering_key: ordering_key.into(), document_id }
    }
}
