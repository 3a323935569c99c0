//! One message for each commit.

use std::borrow::Cow;

use bson::RawDocument;
use dispatcher_core::json::JsonStyle;
use dispatcher_core::raw::{Fields, Value};
use dispatcher_core::{Commit, Encoder, Fault, Header, HeaderValue, Message, Record, StreamId, id};

use super::body::BodyWriter;
use super::template::Values;
use super::{Headers, Template, headers, poison};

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
    pub(super) headers: Headers,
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
            headers: Headers::new(),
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
    pub fn header(self, name: impl Into<Cow<'static, str>>, value: HeaderValue) -> Self {
        self.headers(Headers::new().value(name, value))
    }

    /// Adds headers to every message.
    #[must_use]
    pub fn headers(mut self, headers: Headers) -> Self {
        self.headers = self.headers.merge(headers);
        self
    }

    /// The headers that every message of this commit has.
    pub(super) fn standard_headers(&self, commit: &Commit<'_>) -> Vec<Header> {
        let standard = [
            headers::text("collection", &self.collection),
            commit.partition_id().map(|id| ("partitionId".into(), id.into())),
            commit.stream_id().map(|stream| ("streamId".into(), stream.value().into())),
            headers::text("tenant", &self.tenant),
            headers::text("aggregateType", commit.aggregate_type()),
        ];
        let mut headers = Vec::with_capacity(standard.len());
        headers.extend(standard.into_iter().flatten());
        headers
    }

    /// Calls `use_values` with what the placeholders stand for in this commit.
    pub(super) fn with_values<T>(
        &self,
        commit: &Commit<'_>,
        use_values: impl FnOnce(Values<'_>) -> T,
    ) -> T {
        use_values(Values {
            database: &self.database,
            collection: &self.collection,
            partition_id: &commit.partition_id().map(id::text).unwrap_or_default(),
            stream_id: &commit.stream_id().map(StreamId::text).unwrap_or_default(),
            aggregate_type: commit.aggregate_type(),
            event_type: commit.first_event_type(),
            tenant: &self.tenant,
            documents: [None, Some(Value::Document(Fields::of(commit.document())))],
        })
    }

    fn message(&self, commit: &Commit<'_>, values: &Values<'_>) -> Result<Message, Fault> {
        let document = Value::Document(Fields::of(commit.document()));
        let (body, exact_values) = self.body.write(document, "", commit.id())?;
        let mut message = Message::new(commit.id(), body);
        message.headers = self.standard_headers(commit);
        message.headers.extend(exact_values);
        self.headers.apply(&mut message.headers, values)?;
        if let Some(template) = &self.routing_key {
            message.routing_key = template.render(values);
        }
        poison::check_names(message)
    }
}

impl Encoder for Commits {
    fn encode(&mut self, document: &RawDocument) -> Record {
        let commit = Commit::read(document);
        let message = self.with_values(&commit, |values| self.message(&commit, &values));
        commit.to_record(message.map(|message| vec![message]))
    }

    fn uses_routing_keys(&self) -> bool {
        self.routing_key.is_some()
    }
}
