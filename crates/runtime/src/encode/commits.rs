//! One message for each commit.

use std::borrow::Cow;

use bson::RawDocument;
use dispatcher_core::json::JsonStyle;
use dispatcher_core::raw::{Fields, Value};
use dispatcher_core::{Commit, Encoder, Fault, Header, HeaderValue, Message, Record, StreamId, id};

use super::body::BodyWriter;
use super::template::Values;
use super::{Template, poison};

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
    extra_headers: Vec<Header>,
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
    pub fn header(mut self, name: impl Into<Cow<'static, str>>, value: HeaderValue) -> Self {
        let name = name.into();
        self.extra_headers.retain(|(other, _)| *other != name);
        self.extra_headers.push((name, value));
        self
    }

    /// The commit's headers, then `more`, then the caller's own.
    pub(super) fn headers(
        &self,
        commit: &Commit<'_>,
        more: impl IntoIterator<Item = Header>,
    ) -> Vec<Header> {
        let text = |text: &str| (!text.is_empty()).then(|| HeaderValue::Text(text.into()));
        let standard = [
            ("collection", text(&self.collection)),
            ("partitionId", commit.partition_id().map(HeaderValue::from)),
            ("streamId", commit.stream_id().map(|stream| stream.value().into())),
            ("tenant", text(&self.tenant)),
            ("aggregateType", text(commit.aggregate_type())),
        ];
        let mut headers = Vec::with_capacity(standard.len() + self.extra_headers.len());
        let standard = standard.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        let is_free =
            |(name, _): &Header| self.extra_headers.iter().all(|(other, _)| other != name);
        headers.extend(standard.chain(more).filter(is_free));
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
            partition_id: &commit.partition_id().map(id::text).unwrap_or_default(),
            stream_id: &commit.stream_id().map(StreamId::text).unwrap_or_default(),
            aggregate_type: commit.aggregate_type(),
            event_type,
            tenant: &self.tenant,
        })
    }

    fn message(&self, commit: &Commit<'_>) -> Result<Message, Fault> {
        let document = Value::Document(Fields::of(commit.document()));
        let (body, exact_values) = self.body.write(document, "", commit.id())?;
        let mut message = Message::new(commit.id(), body);
        message.headers = self.headers(commit, exact_values);
        if let Some(template) = &self.routing_key {
            message.routing_key = self.render(template, commit, commit.first_event_type());
        }
        poison::check_names(message)
    }
}

impl Encoder for Commits {
    fn encode(&mut self, document: &RawDocument) -> Record {
        let commit = Commit::read(document);
        commit.to_record(self.message(&commit).map(|message| vec![message]))
    }
}
