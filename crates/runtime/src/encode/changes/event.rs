//! Reads a change event, and writes it as a message's body.

use std::borrow::Cow;

use bson::RawDocument;
use dispatcher_core::id;
use dispatcher_core::json::{JsonStyle, write_json};
use dispatcher_core::raw::{self, Fields, Value};

pub(super) struct Change<'a> {
    pub(super) fields: Fields<'a>,
    pub(super) id: String,
    pub(super) op: Cow<'a, str>,
    pub(super) namespace: Namespace<'a>,
    pub(super) to: Option<Namespace<'a>>,
    pub(super) key: Option<Value<'a>>,
    pub(super) document_id: Option<Value<'a>>,
    pub(super) document: Option<Value<'a>>,
    pub(super) before: Option<Value<'a>>,
    /// The names of those that a change to the whole database concerns.
    pub(super) collections: Option<Value<'a>>,
    /// Whether the source has found it too large to send.
    pub(super) is_too_large: bool,
}

impl<'a> Change<'a> {
    pub(super) fn read(event: &'a RawDocument) -> Self {
        let fields = Fields::of(event);
        let [token, op, namespace, to, key, document, before, collections, too_large] = fields
            .pick([
                "_id",
                "operationType",
                "ns",
                "to",
                "documentKey",
                "fullDocument",
                "fullDocumentBeforeChange",
                "collections",
                "tooLarge",
            ]);
        let op = op.map(id::text).unwrap_or_default();
        // A token holds the document's key, which can be of any length. A resync's is not the
        // server's, so two databases may share it.
        let id = match (token, pick(token, ["_data"])) {
            (_, [Some(data)]) if op != "resync" => id::digest(id::text(data).as_bytes()),
            (Some(Value::Document(identity)), _) if op == "read" => id::digest(identity.as_bytes()),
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
            before,
            collections,
            is_too_large: too_large.is_some(),
        }
    }

    /// `other` is the second namespace of a rename, with its name in the body.
    pub(super) fn body(
        &self,
        namespace: &Namespace<'_>,
        other: Option<(&str, &Namespace<'_>)>,
    ) -> Result<Vec<u8>, raw::Error> {
        let [description, unavailable, since, snapshot] =
            self.fields.pick(["updateDescription", "unavailable", "since", "snapshot"]);
        let [updated, removed, truncated, disambiguated] = pick(
            description,
            ["updatedFields", "removedFields", "truncatedArrays", "disambiguatedPaths"],
        );
        let mut body = Object(Vec::with_capacity(self.fields.as_bytes().len()));
        self.write_head(&mut body, namespace)?;
        if let Some((name, other)) = other {
            let mut inner = Object(Vec::new());
            other.write(&mut inner)?;
            body.key(name).extend(inner.finish());
        }
        body.member("document", self.document)?;
        body.member("before", self.before)?;
        body.member("updated", updated)?;
        body.member("removed", removed)?;
        body.member("truncated", truncated.filter(has_members))?;
        body.member("disambiguatedPaths", disambiguated.filter(has_members))?;
        body.member("unavailable", unavailable)?;
        body.member("since", since)?;
        body.member("snapshot", snapshot)?;
        self.finish(body)
    }

    /// The body that names the document, and has none of its content.
    pub(super) fn short_body(&self) -> Result<Vec<u8>, raw::Error> {
        let mut body = Object(Vec::new());
        self.write_head(&mut body, &self.namespace)?;
        body.member("tooLarge", Some(Value::Bool(true)))?;
        self.finish(body)
    }

    fn write_head(&self, body: &mut Object, namespace: &Namespace<'_>) -> Result<(), raw::Error> {
        let [is_key_partial] = self.fields.pick(["isKeyPartial"]);
        body.member("op", Some(Value::Text(self.op.as_bytes())))?;
        namespace.write(body)?;
        body.member("id", self.document_id)?;
        body.member("key", self.key.filter(|_| is_key_partial.is_none()))
    }

    fn finish(&self, mut body: Object) -> Result<Vec<u8>, raw::Error> {
        let [matches, time, version, session, number] =
            self.fields.pick(["matches", "clusterTime", "version", "lsid", "txnNumber"]);
        // A transaction that the server starts for a client's write has an id of its own.
        let [session, internal] = pick(session, ["id", "txnUUID"]);
        let transaction = (internal.or(session).zip(number))
            .map(|(session, number)| format!("{}:{}", id::text(session), id::text(number)));
        body.member("matches", matches)?;
        body.member("transaction", transaction.as_deref().map(|id| Value::Text(id.as_bytes())))?;
        body.member("clusterTime", time)?;
        body.member("version", version)?;
        Ok(body.finish())
    }
}

fn has_members(value: &Value<'_>) -> bool {
    !matches!(value, Value::Array(it) | Value::Document(it) if it.as_bytes().is_empty())
}

#[derive(Clone)]
pub(super) struct Namespace<'a> {
    pub(super) database: Cow<'a, str>,
    /// Empty for a change to the whole database.
    pub(super) collection: Cow<'a, str>,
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
