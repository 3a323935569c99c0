//! One message for each change to a collection or a database.

mod event;

use bson::{Bson, RawDocument};
use dispatcher_core::bytes::Bytes;
use dispatcher_core::raw::Value;
use dispatcher_core::{Encoder, Fault, Message, Record, RecordRef, id};
use tracing::warn;

use self::event::{Change, Namespace};
use super::template::Values;
use super::{Headers, Template, headers, poison};

const OF_A_DOCUMENT: [&str; 5] = ["insert", "update", "replace", "delete", "read"];
const BARRIERS: [&str; 6] =
    ["drop", "rename", "dropDatabase", "resync", "snapshotStart", "snapshotEnd"];
/// A larger message gets a substitute, in case the broker's limit turns out to be lower.
const LARGE_MESSAGE_BYTES: usize = 64 << 10;

/// Publishes change stream events in relaxed Extended JSON, ordered by document.
///
/// The routing key is `<database>.<collection>`. A resync, and any event of a whole database, goes to
/// `<database>`, with a copy for each collection that it concerns. A rename gives one message for each
/// of its two namespaces. Any one of those that reaches a queue is a delivery.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    routing_key: Option<Template>,
    tenant: String,
    headers: Headers,
    max_message_size: Option<usize>,
}

impl Changes {
    /// With the default routing keys and no tenant.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the default routing key. Only `{database}`, `{collection}`, `{tenant}` and JSON
    /// Pointers have values. A pointer looks in the change's whole document or else in the earlier
    /// one, where it has those, and then in the document's key. For a change with no collection, dots
    /// at the end of the key are dropped.
    #[must_use]
    pub fn routing_key(mut self, template: Template) -> Self {
        self.routing_key = Some(template);
        self
    }

    /// Sets the `tenant` header and placeholder.
    #[must_use]
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.tenant = tenant.into();
        self
    }

    /// Adds headers to every message.
    #[must_use]
    pub fn headers(mut self, headers: Headers) -> Self {
        self.headers = self.headers.merge(headers);
        self
    }

    /// Sends only the key of a change whose body is larger. Without this, the feed does the same at
    /// the publisher's limit, if that is at least 64 KiB.
    #[must_use]
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.max_message_size = Some(bytes);
        self
    }

    /// The messages, and a substitute if there is one large message.
    fn messages(&self, change: &Change<'_>) -> Result<(Vec<Message>, Option<Message>), Fault> {
        change.fields.into_iter().try_for_each(|field| field.map(drop))?;
        let Change { id, op, namespace, to, .. } = change;
        if OF_A_DOCUMENT.contains(&&**op) {
            return self.of_document(change).map(|(message, other)| (vec![message], other));
        }
        let body = |namespace, other| change.body(namespace, other);
        let messages = match to {
            _ if !BARRIERS.contains(&&**op) => Vec::new(),
            _ if op == "resync" || namespace.collection.is_empty() => {
                self.copies(change, body(namespace, None)?.into())?
            }
            None => vec![self.message(change, id.clone(), namespace, body(namespace, None)?)?],
            Some(to) => vec![
                self.message(change, id.clone(), namespace, body(namespace, Some(("to", to)))?)?,
                self.message(change, format!("{id}:to"), to, body(to, Some(("from", namespace)))?)?,
            ],
        };
        Ok((messages, None))
    }

    fn of_document(&self, change: &Change<'_>) -> Result<(Message, Option<Message>), Fault> {
        let message = |body| self.message(change, change.id.clone(), &change.namespace, body);
        let body = change.body(&change.namespace, None)?;
        let bytes = body.len();
        if change.is_too_large || self.max_message_size.is_some_and(|most| bytes > most) {
            let Namespace { database, collection } = &change.namespace;
            warn!(%database, %collection, bytes, "a change is too large, so only its key is sent");
            return Ok((message(change.short_body()?)?, None));
        }
        let substitute = (bytes > LARGE_MESSAGE_BYTES).then(|| message(change.short_body()?));
        Ok((message(body)?, substitute.transpose()?))
    }

    /// One message for the database's key, and the same for each collection's.
    fn copies(&self, change: &Change<'_>, body: Bytes) -> Result<Vec<Message>, Fault> {
        let Change { id, namespace, .. } = change;
        let listed = match change.collections {
            Some(Value::Array(names)) => Some(names.flatten().map(|(_, name)| id::text(name))),
            _ => None,
        };
        let named = listed.into_iter().flatten().chain([namespace.collection.clone()]);
        let copy = |collection| {
            let namespace = Namespace { database: namespace.database.clone(), collection };
            self.message(change, id.clone(), &namespace, body.clone())
        };
        // No queue can be bound to a key that is too long to send.
        let others = named.filter(|name| !name.is_empty()).filter_map(|name| copy(name).ok());
        Ok([copy("".into())?].into_iter().chain(others).collect())
    }

    fn message(
        &self,
        change: &Change<'_>,
        id: String,
        Namespace { database, collection }: &Namespace<'_>,
        body: impl Into<Bytes>,
    ) -> Result<Message, Fault> {
        let values = Values {
            database,
            collection,
            tenant: &self.tenant,
            documents: [change.document.or(change.before), change.key],
            ..Values::default()
        };
        let mut message = Message::new(id, body);
        message.routing_key = match &self.routing_key {
            Some(template) => template.render(&values),
            None => format!("{database}.{collection}"),
        };
        if collection.is_empty() {
            message.routing_key.truncate(message.routing_key.trim_end_matches('.').len());
        }
        let standard = [
            headers::text("op", &change.op),
            headers::text("database", database),
            headers::text("collection", collection),
            headers::text("tenant", &self.tenant),
        ];
        message.headers = standard.into_iter().flatten().collect();
        self.headers.apply(&mut message.headers, &values)?;
        poison::check_names(message)
    }
}

impl Encoder for Changes {
    fn encode(&mut self, document: &RawDocument) -> Record {
        let change = Change::read(document);
        let mut encoded = self.messages(&change);
        let substitute = encoded.as_mut().ok().and_then(|(_, substitute)| substitute.take());
        let is_barrier = encoded.is_ok() && BARRIERS.contains(&&*change.op);
        let Namespace { database, collection } = &change.namespace;
        let key = change.document_id.map(id::text).unwrap_or_default();
        let document_id = match document.get_document("documentKey") {
            Ok(key) => id::document_id(key, change.document_id),
            Err(_) => Bson::Null,
        };
        let key = format!("{database}.{collection}/{key}");
        let messages = encoded.map(|(messages, _)| messages);
        let mut record = Record::new(RecordRef::new(change.id, key, document_id), messages);
        (record.is_barrier, record.substitute) = (is_barrier, substitute.map(Box::new));
        // The source may have looked the document up.
        record.body_can_change = change.op == "update";
        record
    }

    fn uses_routing_keys(&self) -> bool {
        true
    }
}
