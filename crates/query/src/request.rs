//! Reads the bodies of requests.

use std::time::Duration;

use bson::{Bson, Document};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::find::number;
use crate::{Code, Failure, Find, Mode, Namespace, Query};

/// The most levels of objects and arrays, the request's own included.
pub const MAX_DEPTH: usize = 64;
/// Names and namespaces are routing keys.
const MAX_KEY_BYTES: usize = 255;
/// A reply key must be too long to guess.
pub const MIN_REPLY_KEY_BYTES: usize = 32;
const TTL: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(10 * 366 * 24 * 3600);

/// Which query a request is about, and where its replies go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The query's name.
    pub name: String,
    /// The secret of a private query.
    pub reply_key: Option<String>,
}

impl Address {
    /// The routing key of the replies, which also identifies the query.
    pub fn routing_key(&self) -> &str {
        self.reply_key.as_ref().unwrap_or(&self.name)
    }
}

/// The request's address, however long, deep or wrong its other fields are.
pub fn address(body: &[u8]) -> Result<Address, Failure> {
    #[derive(Deserialize)]
    struct Addressed<'a> {
        #[serde(borrow)]
        name: Option<&'a RawValue>,
        reply_key: Option<&'a RawValue>,
    }
    let body = without_bom(body);
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(Failure::invalid("the request must be a JSON object"));
    }
    let Addressed { name, reply_key } = serde_json::from_slice(body).map_err(not_json)?;
    let key =
        |json: &RawValue| serde_json::from_str(json.get()).ok().filter(|k: &String| is_key(k));
    let name = name.and_then(key).ok_or_else(|| {
        Failure::invalid("\"name\" must be a string of 1 to 255 bytes with no control characters")
    })?;
    let reply_key = reply_key.map(|json| key(json).ok_or_else(bad_reply_key)).transpose()?;
    Ok(Address { name, reply_key })
}

/// Checks the form of a request to register. [`Policy`](crate::Policy) says if it is allowed.
pub fn parse(body: &[u8]) -> Result<Query, Failure> {
    let Address { name, reply_key } = address(body)?;
    if reply_key.as_ref().is_some_and(|key| key.len() < MIN_REPLY_KEY_BYTES) {
        return Err(bad_reply_key());
    }
    let mut fields = Fields(object(without_bom(body))?);
    fields.0.shift_remove("name");
    fields.0.shift_remove("reply_key");
    let namespace =
        Namespace { database: fields.text("database")?, collection: fields.text("collection")? };
    let mode = fields.take("mode", r#""results", "diff" or "count""#, mode)?.unwrap_or_default();
    let find = Find {
        namespace,
        filter: fields.take("query", "an object, such as {}", document)?.ok_or(missing("query"))?,
        projection: fields.take("projection", "an object", document)?.unwrap_or_default(),
        sort: fields.take("sort", "an object of fields with 1 or -1", sort)?.unwrap_or_default(),
        limit: fields.take("limit", "a whole number, 0 or more", limit)?.unwrap_or(0),
        number_long: fields
            .take("number_long", "true or false", |flag| flag.as_bool())?
            .unwrap_or(false),
        is_count: mode == Mode::Count,
        group_by: fields.take("group_by", r#"a field, such as "status" or "to.city""#, path)?,
    };
    let ttl = fields.take("ttl", "a duration from \"1s\" to \"10y\", such as \"10m\"", ttl)?;
    if let Some(unknown) = fields.0.keys().next() {
        return Err(Failure::invalid(format!(
            "a request has the fields name, reply_key, database, \
             collection, query, projection, sort, limit, mode, group_by, number_long \
             and ttl; the field {unknown:?} is unknown"
        )));
    }
    check_namespace(&find.namespace)?;
    find.identity().map_err(|error| {
        Failure::invalid(format!(
            "the query, projection or sort cannot be converted to BSON: {error}"
        ))
    })?;
    check_mode(mode, &find)?;
    Ok(Query { name, reply_key, find, mode, ttl })
}

/// The same request in the default mode, `results`.
pub fn without_mode(body: &[u8]) -> Result<String, Failure> {
    let mut fields = object(without_bom(body))?;
    fields.shift_remove("mode");
    Ok(Value::Object(fields).to_string())
}

struct Fields(serde_json::Map<String, Value>);

impl Fields {
    fn take<T>(
        &mut self,
        key: &str,
        expected: &str,
        read: fn(Bson) -> Option<T>,
    ) -> Result<Option<T>, Failure> {
        let Some(value) = self.0.shift_remove(key).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        let value = Bson::try_from(value).map_err(|error| {
            Failure::invalid(format!("{key:?} is not valid Extended JSON: {error}"))
        })?;
        read(value).map(Some).ok_or_else(|| Failure::invalid(format!("{key:?} must be {expected}")))
    }

    fn text(&mut self, key: &str) -> Result<String, Failure> {
        self.take(key, "a string", |value| value.as_str().map(Into::into))?.ok_or(missing(key))
    }
}

fn object(body: &[u8]) -> Result<serde_json::Map<String, Value>, Failure> {
    let too_deep = || {
        let message = format!("the request is nested more than {MAX_DEPTH} levels deep");
        Failure::new(Code::RequestTooDeep, message)
    };
    match serde_json::from_slice::<serde_json::Map<_, _>>(body) {
        Ok(object) if object.values().all(|value| depth(value) < MAX_DEPTH) => Ok(object),
        Ok(_) => Err(too_deep()),
        // The parser guards its own stack, at a depth beyond ours.
        Err(error) if error.to_string().starts_with("recursion limit") => Err(too_deep()),
        Err(error) => Err(not_json(error)),
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn document(value: Bson) -> Option<Document> {
    value.as_document().cloned()
}

fn sort(value: Bson) -> Option<Document> {
    let is_direction = |value: &Bson| match value {
        Bson::Document(meta) => *meta == bson::doc! { "$meta": "textScore" },
        _ => number(value).is_some_and(|number| number.abs() == 1.0),
    };
    let is_valid = |(key, value): (&String, &Bson)| !key.starts_with('$') && is_direction(value);
    document(value).filter(|sort| sort.iter().all(is_valid))
}

fn limit(value: Bson) -> Option<u32> {
    // No result can hold more documents than the cast keeps.
    number(&value).filter(|limit| *limit >= 0.0 && limit.fract() == 0.0).map(|limit| limit as u32)
}

fn mode(value: Bson) -> Option<Mode> {
    let mut modes = [Mode::Results, Mode::Diff, Mode::Count].into_iter();
    modes.find(|mode| value.as_str() == Some(mode.name()))
}

/// After a `$`, MongoDB reads such a text as a field and as nothing else.
fn path(value: Bson) -> Option<String> {
    let is_name = |step: &str| !step.is_empty() && !step.starts_with('$') && !step.contains('\0');
    value.as_str().filter(|path| path.split('.').all(is_name)).map(Into::into)
}

fn ttl(value: Bson) -> Option<Duration> {
    humantime::parse_duration(&value.as_str()?.to_lowercase()).ok().filter(|ttl| TTL.contains(ttl))
}

fn check_namespace(namespace: &Namespace) -> Result<(), Failure> {
    let Namespace { database, collection } = namespace;
    let problem = if !(1..64).contains(&database.len()) || database.contains(NOT_IN_A_DATABASE) {
        "\"database\" must be 1 to 63 bytes with no space and none of / \\ . \" $"
    } else if collection.is_empty() || collection.starts_with('.') || collection.contains('$') {
        "\"collection\" must not be empty, begin with a dot or hold a $"
    } else if !is_key(&namespace.to_string()) {
        "database.collection must be at most 255 bytes with no control characters"
    } else {
        return Ok(());
    };
    Err(Failure::invalid(problem))
}

const NOT_IN_A_DATABASE: [char; 6] = ['/', '\\', '.', ' ', '"', '$'];

fn check_mode(mode: Mode, find: &Find) -> Result<(), Failure> {
    let shapes_documents = !find.projection.is_empty() || !find.sort.is_empty() || find.limit > 0;
    Err(Failure::invalid(match mode {
        Mode::Diff if find.hides_id() || find.computes_id() => {
            "diff mode tells documents apart by _id, so the projection must leave _id as it is"
        }
        Mode::Count if shapes_documents => {
            "a count sends no documents, so it can have no projection, sort or limit"
        }
        Mode::Results | Mode::Diff if find.group_by.is_some() => {
            r#""group_by" needs "mode": "count""#
        }
        _ => return Ok(()),
    }))
}

fn is_key(text: &str) -> bool {
    (1..=MAX_KEY_BYTES).contains(&text.len()) && !text.contains(char::is_control)
}

fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

fn bad_reply_key() -> Failure {
    Failure::invalid(
        "\"reply_key\" must be a random string of 32 to 255 bytes with no control characters, such \
         as a UUID",
    )
}

fn missing(key: &str) -> Failure {
    Failure::invalid(format!("{key:?} is required"))
}

fn not_json(error: serde_json::Error) -> Failure {
    Failure::invalid(format!("the request is not valid JSON: {error}"))
}
