//! One message for each change to a collection or a database.

use std::borrow::Cow;

use bson::{Bson, RawDocument};
use dispatcher_core::bytes::Bytes;
use dispatcher_core::json::{JsonStyle, write_json};
use dispatcher_core::raw::{self, Fields, Value};
use dispatcher_core::{Encoder, Fault, Message, Record, RecordRef, id};
use tracing::error;

use super::template::Values;
use super::{Headers, Template, headers, poison};

const WRITES: [&str; 4] = ["insert", "update", "replace", "delete"];
const BARRIERS: [&str; 4] = ["drop", "rename", "dropDatabase", "resync"];

/// Publishes change stream events in relaxed Extended JSON, ordered by document.
///
/// The routing key is `<database>.<collection>`. A resync or a dropped database goes to `<database>`,
/// with a copy for each collection that it concerns, and a rename gives one message for each of its
/// two namespaces. Any one of those that reaches a queue is a delivery.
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
    /// Pointers have values. A pointer looks in the change's whole document, which an update and a
    /// delete lack, and then in the document's key. For a change with no collection, dots at the
    /// end of the key are dropped.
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

    /// Sends a `resync` in place of a change whose body is larger. Such a change is otherwise
    /// poison, and halts its feed.
    #[must_use]
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.max_message_size = Some(bytes);
        self
    }

    /// The messages, and whether they are a barrier.
    fn messages(&self, change: &Change<'_>) -> Result<(Vec<Message>, bool), Fault> {
        change.fields.into_iter().try_for_each(|field| field.map(drop))?;
        let Change { id, op, namespace, to, .. } = change;
        let is_write = WRITES.contains(&&**op);
        if !is_write && !BARRIERS.contains(&&**op) {
            return Ok((Vec::new(), false));
        }
        let body = |namespace, other| change.body(namespace, other);
        let messages = match to {
            _ if op == "resync" || op == "dropDatabase" => {
                return Ok((self.copies(change, body(namespace, None)?.into())?, true));
            }
            None => vec![self.message(change, id.clone(), namespace, body(namespace, None)?)?],
            Some(to) => vec![
                self.message(change, id.clone(), namespace, body(namespace, Some(("to", to)))?)?,
                self.message(change, format!("{id}:to"), to, body(to, Some(("from", namespace)))?)?,
            ],
        };
        let bytes = messages.iter().map(|message| message.body.len()).max().unwrap_or_default();
        if self.max_message_size.is_some_and(|most| bytes > most) {
            let Namespace { database, collection } = namespace;
            error!(%database, %collection, bytes, "a change is too large, so a resync replaces it");
            return self.messages(&change.resync());
        }
        Ok((messages, !is_write))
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
            documents: [change.document, change.key],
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
        let messages = self.messages(&change);
        let is_barrier = matches!(messages, Ok((_, true)));
        let Namespace { database, collection } = &change.namespace;
        let key = change.document_id.map(id::text).unwrap_or_default();
        let document_id = match document.get_document("documentKey") {
            Ok(key) => id::document_id(key, change.document_id),
            Err(_) => Bson::Null,
        };
        let key = format!("{database}.{collection}/{key}");
        let messages = messages.map(|(messages, _)| messages);
        let mut record = Record::new(RecordRef::new(change.id, key, document_id), messages);
        record.is_barrier = is_barrier;
        record
    }

    fn uses_routing_keys(&self) -> bool {
        true
    }
}

struct Change<'a> {
    fields: Fields<'a>,
    id: String,
    op: Cow<'a, str>,
    namespace: Namespace<'a>,
    to: Option<Namespace<'a>>,
    key: Option<Value<'a>>,
    document_id: Option<Value<'a>>,
    document: Option<Value<'a>>,
    description: Option<Value<'a>>,
    cluster_time: Option<Value<'a>>,
    /// The names of those that a change to the whole database concerns.
    collections: Option<Value<'a>>,
}

impl<'a> Change<'a> {
    fn read(event: &'a RawDocument) -> Self {
        let fields = Fields::of(event);
        let [token, op, namespace, to, key, document, description, cluster_time, collections] =
            fields.pick([
                "_id",
                "operationType",
                "ns",
                "to",
                "documentKey",
                "fullDocument",
                "updateDescription",
                "clusterTime",
                "collections",
            ]);
        let op = op.map(id::text).unwrap_or_default();
        // A token holds the document's key, which can be of any length. A resync's is not the
        // server's, so two databases may share it.
        let id = match pick(token, ["_data"]) {
            [Some(data)] if op != "resync" => id::digest(id::text(data).as_bytes()),
            _ => id::digest(event.as_bytes()),
        };
        Self {
            fields,
            id,
            op,
            namespace: Namespace::read(namespace),
            to: to.is_some().then(|| Namespace::read(to)),
            key,
            // Null is a legal `_id`.
            document_id: key.map(|_| pick(key, ["_id"])[0].unwrap_or(Value::Null)),
            document,
            description,
            cluster_time,
            collections,
        }
    }

    /// What tells consumers that they have missed this change.
    fn resync(&self) -> Self {
        Self {
            id: self.id.clone(),
            op: "resync".into(),
            namespace: self.namespace.clone(),
            to: None,
            key: None,
            document_id: None,
            document: None,
            description: None,
            ..*self
        }
    }

    fn body(
        &self,
        namespace: &Namespace<'_>,
        other: Option<(&str, &Namespace<'_>)>,
    ) -> Result<Vec<u8>, raw::Error> {
        let [updated, removed, truncated] =
            pick(self.description, ["updatedFields", "removedFields", "truncatedArrays"]);
        let truncated = truncated
            .filter(|list| !matches!(list, Value::Array(list) if list.as_bytes().is_empty()));

        let mut body = Object(Vec::with_capacity(self.fields.as_bytes().len()));
        body.member("op", Some(Value::Text(self.op.as_bytes())))?;
        namespace.write(&mut body)?;
        if let Some((name, other)) = other {
            let mut inner = Object(Vec::new());
            other.write(&mut inner)?;
            body.key(name).extend(inner.finish());
        }
        body.member("id", self.document_id)?;
        body.member("document", self.document)?;
        body.member("updated", updated)?;
        body.member("removed", removed)?;
        body.member("truncated", truncated)?;
        body.member("clusterTime", self.cluster_time)?;
        Ok(body.finish())
    }
}

#[derive(Clone)]
struct Namespace<'a> {
    database: Cow<'a, str>,
    /// Empty for a change to the whole database.
    collection: Cow<'a, str>,
}

impl<'a> Namespace<'a> {
    fn read(value: Option<Value<'a>>) -> Self {
        let [database, collection] =
            pick(value, ["db", "coll"]).map(|name| name.map(id::text).unwrap_or_default());
        Self { database, collection }
    }

    fn write(&self, object: &mut Object) -> Result<(), raw::Error> {
        let collection = Some(self.collection.as_bytes()).filter(|name| !name.is_empty());
        object.member("database", Some(Value::Text(self.database.as_bytes())))?;
        object.member("collection", collection.map(Value::Text))
    }
}

/// A JSON object that is being written. It must get at least one member.
struct Object(Vec<u8>);

impl Object {
    fn key(&mut self, name: &str) -> &mut Vec<u8> {
        let opening = if self.0.is_empty() { "{\"" } else { ",\"" };
        for text in [opening, name, "\":"] {
            self.0.extend_from_slice(text.as_bytes());
        }
        &mut self.0
    }

    fn member(&mut self, name: &str, value: Option<Value<'_>>) -> Result<(), raw::Error> {
        value.map_or(Ok(()), |value| write_json(self.key(name), value, JsonStyle::Extended))
    }

    fn finish(mut self) -> Vec<u8> {
        self.0.push(b'}');
        self.0
    }
}

fn pick<'a, const N: usize>(value: Option<Value<'a>>, keys: [&str; N]) -> [Option<Value<'a>>; N] {
    match value {
        Some(Value::Document(fields)) => fields.pick(keys),
        _ => [None; N],
    }
}
