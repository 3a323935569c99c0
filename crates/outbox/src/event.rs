//! An event, and the outbox document that it becomes.

use bson::raw::cstr;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, RawBson, RawDocumentBuf, Timestamp, doc};
use serde::Serialize;

use crate::{Error, payload};

const STANDARD_FIELDS: [&str; 10] = [
    "_id",
    "aggregatetype",
    "aggregateid",
    "type",
    "payload",
    "contentType",
    "correlationId",
    "traceparent",
    "tracestate",
    "insertedAt",
];
/// The limit of a short string in AMQP.
const MAX_NAME_BYTES: usize = 255;
const ROUTING_KEY_PREFIX: &str = "outbox.event.";
/// The change event that carries the document must also fit in MongoDB's 16 MiB.
const MAX_DOCUMENT_BYTES: usize = 15 << 20;

/// An event for [`Outbox::emit`](crate::Outbox::emit), which reports anything that is wrong with it.
///
/// ```
/// use dispatcher_outbox::Event;
/// use mongodb::bson::doc;
///
/// let event = Event::new("order", "order-7", "order.placed", &doc! { "total": 30 })
///     .correlation_id("request-19")
///     .field("tenant", "acme");
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is stored until it is passed to `Outbox::emit`"]
pub struct Event {
    id: Option<String>,
    aggregate_type: String,
    aggregate_id: Option<String>,
    event_type: String,
    payload: Result<RawBson, Error>,
    content_type: Option<String>,
    correlation_id: Option<String>,
    extra_fields: Document,
}

impl Event {
    /// An event whose body is `payload` as JSON. The payload must be a struct, a map or a sequence.
    ///
    /// `aggregate_type` is the kind of thing that has changed, and gives the routing key
    /// `outbox.event.<aggregate_type>`. `aggregate_id` says which one has changed, and is the
    /// ordering key. `event_type` is the message type that subscribers match on.
    pub fn new(
        aggregate_type: impl Into<String>,
        aggregate_id: impl Into<String>,
        event_type: impl Into<String>,
        payload: &(impl Serialize + ?Sized),
    ) -> Self {
        let payload = payload::serialize(payload);
        Self::with_payload(aggregate_type.into(), aggregate_id.into(), event_type.into(), payload)
    }

    /// Like [`Self::new`], for a body that is exactly `text`.
    pub fn text(
        aggregate_type: impl Into<String>,
        aggregate_id: impl Into<String>,
        event_type: impl Into<String>,
        text: impl Into<String>,
    ) -> Self {
        let payload = Ok(RawBson::String(text.into()));
        Self::with_payload(aggregate_type.into(), aggregate_id.into(), event_type.into(), payload)
    }

    /// Like [`Self::new`], for a body that is exactly `bytes`.
    pub fn bytes(
        aggregate_type: impl Into<String>,
        aggregate_id: impl Into<String>,
        event_type: impl Into<String>,
        bytes: impl Into<Vec<u8>>,
    ) -> Self {
        let binary = Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() };
        let payload = Ok(RawBson::Binary(binary));
        Self::with_payload(aggregate_type.into(), aggregate_id.into(), event_type.into(), payload)
    }

    /// Sets the message id, in place of a new UUIDv7. Consumers deduplicate on it, and the insert
    /// fails if the outbox already has an event with this id.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Sets the message's correlation id.
    pub fn correlation_id(self, id: impl Into<String>) -> Self {
        Self { correlation_id: Some(id.into()), ..self }
    }

    /// Sets the message's content type, such as `application/xml`. It does not change the body.
    pub fn content_type(self, content_type: impl Into<String>) -> Self {
        Self { content_type: Some(content_type.into()), ..self }
    }

    /// Leaves the aggregate id out, so that the event has no ordering key.
    pub fn without_key(self) -> Self {
        Self { aggregate_id: None, ..self }
    }

    /// Adds a top-level field to the outbox document. It is not part of the body, and it cannot
    /// have the name of a standard field.
    pub fn field(mut self, name: impl Into<String>, value: impl Into<Bson>) -> Self {
        self.extra_fields.insert(name, value);
        self
    }

    fn with_payload(
        aggregate_type: String,
        aggregate_id: String,
        event_type: String,
        payload: Result<RawBson, Error>,
    ) -> Self {
        Self {
            id: None,
            aggregate_type,
            aggregate_id: Some(aggregate_id),
            event_type,
            payload,
            content_type: None,
            correlation_id: None,
            extra_fields: Document::new(),
        }
    }

    /// The message id and the document.
    pub(crate) fn into_document(self) -> Result<(String, RawDocumentBuf), Error> {
        self.check_names()?;
        let (id, stored_id) = match self.id {
            Some(id) => (id.clone(), Bson::String(id)),
            None => {
                let id = uuid::Uuid::now_v7();
                (id.to_string(), bson::Uuid::from(id).into())
            }
        };
        let mut fields = doc! {
            "_id": stored_id,
            "aggregatetype": self.aggregate_type,
            "type": self.event_type,
            // The server replaces an empty timestamp with its own logical time.
            "insertedAt": Timestamp { time: 0, increment: 0 },
        };
        let optional = [
            ("aggregateid", self.aggregate_id),
            ("contentType", self.content_type),
            ("correlationId", self.correlation_id),
        ];
        let present = optional.into_iter().filter_map(|(name, value)| Some((name, value?)));
        #[cfg(feature = "opentelemetry")]
        let present = present.chain(dispatcher_trace::TraceContext::current().into_fields());
        fields.extend(present.map(|(name, value)| (name.to_owned(), Bson::String(value))));
        fields.extend(self.extra_fields);

        let mut document = RawDocumentBuf::try_from(&fields).map_err(|error| {
            let cause = format!("an extra field cannot be stored as BSON ({error})");
            Error::invalid(cause, "remove any NUL character from its names")
        })?;
        document.append(cstr!("payload"), self.payload?);
        match document.as_bytes().len() {
            ..=MAX_DOCUMENT_BYTES => Ok((id, document)),
            size => Err(Error::invalid(
                format!("the document has {size} bytes, and the limit is 15 MiB"),
                "store the data elsewhere, and put a reference to it in the payload",
            )),
        }
    }

    fn check_names(&self) -> Result<(), Error> {
        let aggregate_type_limit = MAX_NAME_BYTES - ROUTING_KEY_PREFIX.len();
        for (what, name, limit) in [
            ("id", self.id.as_ref(), MAX_NAME_BYTES),
            ("aggregate type", Some(&self.aggregate_type), aggregate_type_limit),
            ("event type", Some(&self.event_type), MAX_NAME_BYTES),
            ("content type", self.content_type.as_ref(), MAX_NAME_BYTES),
            ("correlation id", self.correlation_id.as_ref(), MAX_NAME_BYTES),
        ] {
            let cause = match name.map(String::len) {
                Some(0) => format!("the {what} is empty"),
                Some(size) if size > limit => {
                    format!("the {what} has {size} bytes, which is too long for an AMQP message")
                }
                _ => continue,
            };
            return Err(Error::invalid(cause, &format!("give it between 1 and {limit} bytes")));
        }
        if self.aggregate_id.as_deref() == Some("") {
            let fix = "give it a value, or call `without_key` if the event needs no order";
            return Err(Error::invalid("the aggregate id is empty", fix));
        }
        match STANDARD_FIELDS.iter().find(|name| self.extra_fields.contains_key(name)) {
            Some(name) => Err(Error::invalid(
                format!("the extra field `{name}` has the name of a standard field"),
                "choose another name",
            )),
            None => Ok(()),
        }
    }
}
