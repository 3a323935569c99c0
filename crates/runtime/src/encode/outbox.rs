//! One message for each document of an outbox.

use std::borrow::Cow;

use bson::RawDocument;
use dispatcher_core::envelope::cloudevents;
use dispatcher_core::json::JsonStyle;
use dispatcher_core::raw::{Fields, Value};
use dispatcher_core::{
    CorrelationId, Encoder, Fault, Message, OutboxFields, Pointer, Record, RecordRef, id,
};

use super::body::BodyWriter;
use super::envelope::{Attributes, Payload, is_valid_json};
use super::template::Values;
use super::{Envelope, Headers, Template, headers, poison};

/// Publishes each document of an outbox, ordered by its key.
///
/// A body that is a string is sent as it stands, binary as bytes, and anything else as JSON. The
/// routing key is `outbox.event.<aggregatetype>`. The headers are `collection`, `tenant`,
/// `aggregateType`, `aggregateId`, `traceparent` and `tracestate`, each where there is a value.
///
/// ```
/// use bson::rawdoc;
/// use dispatcher_runtime::encode::{Encoder, Outbox};
///
/// let event = rawdoc! { "_id": "e1", "aggregatetype": "order", "payload": { "total": 5 } };
/// let messages = Outbox::new("shop", "outbox").encode(&event).messages?;
///
/// assert_eq!(messages[0].routing_key, "outbox.event.order");
/// assert_eq!(messages[0].body, r#"{"total":5}"#);
/// # Ok::<(), dispatcher_core::Fault>(())
/// ```
#[derive(Clone, Debug)]
pub struct Outbox {
    database: String,
    collection: String,
    source: String,
    fields: OutboxFields,
    tenant: String,
    routing_key: Option<Template>,
    message_type: Option<Template>,
    envelope: Option<Envelope>,
    headers: Headers,
    body: BodyWriter,
    has_warned_of_key: bool,
}

impl Outbox {
    /// For one collection of the default [shape](OutboxFields), with no envelope.
    pub fn new(database: impl Into<String>, collection: impl Into<String>) -> Self {
        let (database, collection) = (database.into(), collection.into());
        let encoder = Self {
            source: cloudevents::source(&[&database, &collection]),
            database,
            collection,
            fields: OutboxFields::default(),
            tenant: String::new(),
            routing_key: None,
            message_type: None,
            envelope: None,
            headers: Headers::new(),
            body: BodyWriter::default(),
            has_warned_of_key: false,
        };
        encoder.json(JsonStyle::Plain)
    }

    /// Replaces the default shape.
    #[must_use]
    pub fn fields(mut self, fields: OutboxFields) -> Self {
        self.fields = fields;
        self
    }

    /// Sets the `tenant` header and placeholder.
    #[must_use]
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.tenant = tenant.into();
        self
    }

    /// Replaces the default routing key. `{aggregateId}` is the ordering key.
    #[must_use]
    pub fn routing_key(mut self, template: Template) -> Self {
        self.routing_key = Some(template);
        self
    }

    /// Replaces the document's own type, which is `{eventType}`, as the message's type.
    #[must_use]
    pub fn message_type(mut self, template: Template) -> Self {
        self.message_type = Some(template);
        self
    }

    /// Puts each body into an envelope.
    #[must_use]
    pub fn envelope(mut self, envelope: Envelope) -> Self {
        self.envelope = Some(envelope);
        self
    }

    /// Replaces [`JsonStyle::Plain`].
    #[must_use]
    pub fn json(mut self, style: JsonStyle) -> Self {
        self.body.style = style;
        self
    }

    /// Adds headers to every message.
    #[must_use]
    pub fn headers(mut self, headers: Headers) -> Self {
        self.headers = self.headers.merge(headers);
        self
    }

    fn message(&self, document: Fields<'_>, id: &str, key: &str) -> Result<Message, Fault> {
        // Without this check, the fields after a malformed one would only look missing.
        document.into_iter().try_for_each(|field| field.map(drop))?;
        if id.is_empty() {
            return Err(missing("id", &self.fields.id));
        }
        let (mut message, payload) = self.with_body(document, id)?;
        let [aggregate_type, traceparent, tracestate] = document
            .pick(["aggregatetype", "traceparent", "tracestate"])
            .map(|value| value.map(id::text).unwrap_or_default());
        let event_type = text_of(self.fields.message_type.as_ref(), document);
        let values = Values {
            database: &self.database,
            collection: &self.collection,
            stream_id: key,
            aggregate_type: &aggregate_type,
            event_type: &event_type,
            tenant: &self.tenant,
            documents: [Some(Value::Document(document)), None],
            ..Values::default()
        };
        message.routing_key = match &self.routing_key {
            Some(template) => template.render(&values),
            None => format!("outbox.event.{aggregate_type}"),
        };
        let name = self.message_type.as_ref().map(|template| template.render(&values));
        message.message_type =
            Some(name.unwrap_or_else(|| event_type.to_string())).filter(|name| !name.is_empty());
        message.correlation_id = match text_of(self.fields.correlation_id.as_ref(), document) {
            id if id.is_empty() => CorrelationId::None,
            id => CorrelationId::Text(id.into_owned()),
        };
        let standard = [
            headers::text("collection", &self.collection),
            headers::text("tenant", &self.tenant),
            headers::text("aggregateType", &aggregate_type),
            self.fields.key_of(document).map(|key| ("aggregateId".into(), key.into())),
            headers::text("traceparent", &traceparent),
            headers::text("tracestate", &tracestate),
        ];
        message.headers.extend(standard.into_iter().flatten());
        self.headers.apply(&mut message.headers, &values)?;
        if let Some(envelope) = self.envelope {
            let time = self.fields.time_of(document);
            let about = Attributes { payload, source: &self.source, subject: key, time };
            envelope.wrap(&mut message, &about)?;
        }
        poison::check_names(message)
    }

    /// A message that has its id, its body and its content type.
    fn with_body(&self, document: Fields<'_>, id: &str) -> Result<(Message, Payload), Fault> {
        let body = self.fields.body.get_in(document);
        let (mut message, payload) = match body.ok_or_else(|| missing("body", &self.fields.body))? {
            Value::Text(text) if is_json(text) => (Message::new(id, text.to_vec()), Payload::Json),
            Value::Text(text) => (Message::new(id, text.to_vec()), Payload::Text),
            Value::Binary { bytes, .. } => (Message::new(id, bytes.to_vec()), Payload::Bytes),
            value => {
                let root = self.envelope.map_or("", Envelope::root);
                let (json, exact_values) = self.body.write(value, root, id)?;
                let mut message = Message::new(id, json);
                message.headers.extend(exact_values);
                (message, Payload::Json)
            }
        };
        match (text_of(self.fields.content_type.as_ref(), document), payload) {
            (own, _) if !own.is_empty() => message.content_type = own.into_owned().into(),
            (_, Payload::Text) => message.content_type = "text/plain; charset=utf-8".into(),
            (_, Payload::Bytes) => message.content_type = "application/octet-stream".into(),
            (_, Payload::Json) => {}
        }
        Ok((message, payload))
    }
}

impl Encoder for Outbox {
    fn encode(&mut self, document: &RawDocument) -> Record {
        let fields = Fields::of(document);
        let [stored_id] = fields.pick(["_id"]);
        let id = text_of(Some(&self.fields.id), fields);
        let key = self.fields.key_of(fields).map(id::text);
        let message = self.message(fields, &id, key.as_deref().unwrap_or_default());
        // The quarantine needs a name even for a document that has no id.
        let name =
            [Some(id), stored_id.map(id::text)].into_iter().flatten().find(|id| !id.is_empty());
        let name = name.map_or_else(|| id::digest(document.as_bytes()), Cow::into_owned);
        let mut reference = RecordRef::unordered(name, id::document_id(document, stored_id));
        reference.ordering_key = key.map(Cow::into_owned);
        if let (None, Some(field), Ok(_)) = (&reference.ordering_key, &self.fields.key, &message)
            && !std::mem::replace(&mut self.has_warned_of_key, true)
        {
            tracing::warn!(
                id = id::abbreviate(&reference.id),
                fix = "if the documents have their key in another field, set outbox.key",
                "documents that lack {field}, such as this one, are sent in no particular order"
            );
        }
        Record::new(reference, message.map(|message| vec![message]))
    }

    fn uses_routing_keys(&self) -> bool {
        self.envelope.is_none_or(Envelope::uses_routing_keys)
    }
}

/// Empty if the field is not set or the document lacks it.
fn text_of<'a>(field: Option<&Pointer>, document: Fields<'a>) -> Cow<'a, str> {
    field.and_then(|field| field.get_in(document)).map(id::text).unwrap_or_default()
}

/// Whether the text is a JSON object or array, as many writers store their payloads.
fn is_json(text: &[u8]) -> bool {
    matches!(text.trim_ascii_start(), [b'{' | b'[', ..]) && is_valid_json(text)
}

fn missing(key: &str, field: &Pointer) -> Fault {
    Fault::poison(format!("the document has no {key}: its field {field} is missing, null or empty"))
        .with_fix(format!(
            "if the documents have it in another field, set outbox.{key}; otherwise correct the \
             writer (the feed reads this document as it was inserted, so changing it does not help)"
        ))
}
