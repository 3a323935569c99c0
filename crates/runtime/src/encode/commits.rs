//! One message for each commit.

use std::borrow::Cow;

use bson::{DateTime, RawDocument};
use dispatcher_core::{Fault, HeaderValue, Message, Record, RecordRef};
use dispatcher_encoding::JsonStyle;
use dispatcher_encoding::raw::{Fields, Value};
use uuid::Uuid;

use super::body::BodyWriter;
use super::template::Values;
use super::{Encoder, Template, names, poison};

/// Publishes each tapeworm commit whole, ordered by its stream.
///
/// The message id is the commit's `id`, or else its `_id`. The headers are `collection`,
/// `partitionId`, `streamId`, `tenant` and `aggregateType`, each where there is a value, and
/// `exactValues` where the body cannot hold one.
#[derive(Clone, Debug)]
pub struct Commits {
    pub(super) database: String,
    pub(super) collection: String,
    tenant: String,
    pub(super) routing_key: Option<Template>,
    pub(super) body: BodyWriter,
    extra_headers: Vec<(&'static str, HeaderValue)>,
}

impl Commits {
    /// For the commits of one collection.
    pub fn new(database: impl Into<String>, collection: impl Into<String>) -> Self {
        Self {
            database: database.into(),
            collection: collection.into(),
            tenant: String::new(),
            routing_key: None,
            body: BodyWriter::default(),
            extra_headers: Vec::new(),
        }
    }

    /// Sets the `tenant` header and placeholder.
    #[must_use]
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.tenant = tenant.into();
        self
    }

    /// Replaces the empty routing key.
    #[must_use]
    pub fn routing_key(mut self, template: Template) -> Self {
        self.routing_key = Some(template);
        self
    }

    /// Replaces [`JsonStyle::Node`].
    #[must_use]
    pub fn json(mut self, style: JsonStyle) -> Self {
        self.body.style = style;
        self
    }

    /// Puts a header on every message, in place of any other of that name.
    #[must_use]
    pub fn header(mut self, name: &'static str, value: HeaderValue) -> Self {
        self.extra_headers.retain(|(other, _)| *other != name);
        self.extra_headers.push((name, value));
        self
    }

    /// The commit's headers, then `more`, then the caller's own.
    pub(super) fn headers(
        &self,
        commit: &Commit<'_>,
        more: impl IntoIterator<Item = (&'static str, Option<HeaderValue>)>,
    ) -> Vec<(&'static str, HeaderValue)> {
        let text = |text: &str| (!text.is_empty()).then(|| HeaderValue::Text(text.into()));
        let standard = [
            ("collection", text(&self.collection)),
            ("partitionId", commit.partition_id.map(names::header)),
            ("streamId", commit.stream_id.map(names::header)),
            ("tenant", text(&self.tenant)),
            ("aggregateType", text(commit.aggregate_type())),
        ];
        let mut headers = Vec::with_capacity(standard.len() + self.extra_headers.len());
        for (name, value) in standard.into_iter().chain(more) {
            if self.extra_headers.iter().all(|(other, _)| *other != name) {
                headers.extend(value.map(|value| (name, value)));
            }
        }
        headers.extend_from_slice(&self.extra_headers);
        headers
    }

    pub(super) fn render(
        &self,
        template: &Template,
        commit: &Commit<'_>,
        event_type: &str,
    ) -> String {
        template.render(&Values {
            database: &self.database,
            collection: &self.collection,
            partition_id: &commit.partition_id.map(names::text).unwrap_or_default(),
            stream_id: &commit.stream_id.map(names::text).unwrap_or_default(),
            aggregate_type: commit.aggregate_type(),
            event_type,
            tenant: &self.tenant,
        })
    }

    fn message(&self, commit: &Commit<'_>) -> Result<Message, Fault> {
        let (body, exact) =
            self.body.write(Value::Document(Fields::of(commit.document)), "", &commit.id)?;
        let mut message = Message::new(&*commit.id, body);
        message.headers = self.headers(commit, exact.map(|(name, value)| (name, Some(value))));
        if let Some(template) = &self.routing_key {
            message.routing_key = self.render(template, commit, &commit.first_type);
        }
        poison::check_names(message)
    }
}

impl Encoder for Commits {
    fn encode(&mut self, document: &RawDocument) -> Record {
        let commit = Commit::read(document);
        let messages = self.message(&commit).map(|message| vec![message]);
        commit.into_record(messages)
    }
}

/// The fields that publishing needs. A stored document may lack any of them.
pub(super) struct Commit<'a> {
    pub(super) document: &'a RawDocument,
    pub(super) id: Cow<'a, str>,
    document_id: Option<Value<'a>>,
    partition_id: Option<Value<'a>>,
    pub(super) stream_id: Option<Value<'a>>,
    pub(super) sequence: Option<Value<'a>>,
    pub(super) events: Option<Value<'a>>,
    pub(super) created: Option<DateTime>,
    token: Option<Uuid>,
    first_type: Cow<'a, str>,
}

impl<'a> Commit<'a> {
    pub(super) fn read(document: &'a RawDocument) -> Self {
        let [document_id, id, partition_id, stream_id, sequence, events, token, created] =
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
        let id = [id, document_id].into_iter().flatten().map(names::text).find(|id| !id.is_empty());
        let first_event = match events {
            Some(Value::Array(events)) => events.flatten().next(),
            _ => None,
        };
        Self {
            document,
            id: id.unwrap_or_else(|| names::digest(document.as_bytes()).into()),
            document_id,
            partition_id,
            stream_id,
            sequence,
            events,
            created: match created {
                Some(Value::Date(millis)) => Some(DateTime::from_millis(millis)),
                _ => None,
            },
            token: token.and_then(Value::as_uuid),
            first_type: first_event.map(|(_, event)| event_type(event)).unwrap_or_default(),
        }
    }

    pub(super) fn into_record(self, messages: Result<Vec<Message>, Fault>) -> Record {
        let ordering_key = self.stream_id.map_or_else(|| self.id.clone(), names::text);
        let document_id = names::document_id(self.document, self.document_id);
        let mut record = Record::new(RecordRef::new(self.id, ordering_key, document_id), messages);
        record.token = self.token;
        record
    }

    fn aggregate_type(&self) -> &str {
        self.first_type.split('.').next().unwrap_or_default()
    }
}

/// Empty for an event whose `type` is missing or is not a string.
pub(super) fn event_type(event: Value<'_>) -> Cow<'_, str> {
    let Value::Document(fields) = event else { return Cow::default() };
    match fields.pick(["type"]) {
        [Some(name @ (Value::Text(_) | Value::Symbol(_)))] => names::text(name),
        _ => Cow::default(),
    }
}
