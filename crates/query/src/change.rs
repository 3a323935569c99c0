//! An event of the change feed, as far as it decides which queries run.

use std::collections::BTreeMap;

use bson::{RawDocument, RawDocumentBuf, Timestamp};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::extended_json;
use crate::matching::LookupId;

/// A change to a collection, or to all collections of a database.
#[derive(Debug)]
pub struct Change {
    pub(crate) database: String,
    pub(crate) collection: Option<String>,
    pub(crate) event: Event,
}

#[derive(Debug)]
pub(crate) enum Event {
    Write(Box<Write>),
    /// Any other event, after which the collection's name may stand for anything.
    Definition,
    /// Changes may have been missed.
    Resync,
}

/// A write to one document. What the feed has not told is `None`.
#[derive(Debug)]
pub(crate) struct Write {
    pub(crate) operation: Operation,
    pub(crate) time: Timestamp,
    pub(crate) id: Option<LookupId>,
    /// The fields that an update touches.
    pub(crate) paths: Option<Vec<String>>,
    /// All of the document after an insert or a replace, and the new values of an update.
    pub(crate) after: Option<RawDocumentBuf>,
    pub(crate) before: Option<RawDocumentBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operation {
    Insert,
    Update,
    Replace,
    Delete,
}

/// A message of dispatcherd. Its documents are not used, since its settings can hide their fields.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message<'a> {
    op: String,
    database: String,
    collection: Option<String>,
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    updated: Option<BTreeMap<String, IgnoredAny>>,
    removed: Option<Vec<String>>,
    truncated: Option<Vec<Truncated>>,
    cluster_time: Option<ClusterTime>,
}

#[derive(Deserialize)]
struct Truncated {
    field: String,
}

#[derive(Deserialize)]
enum ClusterTime {
    #[serde(rename = "$timestamp")]
    Timestamp { t: u32, i: u32 },
}

impl Change {
    /// Reads the body of a message from a dispatcherd feed of changes.
    pub fn parse(body: &[u8]) -> Result<Self, serde_json::Error> {
        let Message { op, database, collection, id, updated, removed, truncated, cluster_time } =
            serde_json::from_slice(body)?;
        let time =
            cluster_time.map(|ClusterTime::Timestamp { t, i }| Timestamp { time: t, increment: i });
        let mut event = Event::new(&op, time.filter(|_| collection.is_some()));
        if let Event::Write(write) = &mut event {
            // That character may stand for bytes that are not UTF-8.
            let id = id.filter(|json| !json.get().contains(char::REPLACEMENT_CHARACTER));
            write.id = id.and_then(|json| LookupId::new(extended_json::value(json).ok()?));
            let truncated = truncated.into_iter().flatten().map(|array| array.field);
            let others = truncated.chain(removed.into_iter().flatten());
            let updated = updated.filter(|_| write.operation == Operation::Update);
            write.paths = updated.map(|fields| fields.into_keys().chain(others).collect());
        }
        Ok(Self { database, collection, event })
    }

    /// Reads an event of `ChangeStreamSource::invalidations`. A rename can be two changes.
    pub fn of_event(database: &str, event: &RawDocument) -> Vec<Self> {
        let op = event.get_str("operationType").unwrap_or("resync");
        let document = |field| event.get_document(field).ok().map(RawDocument::to_owned);
        let change = |collection: Option<String>| {
            let mut read = Event::new(op, event.get_timestamp("clusterTime").ok());
            if let Event::Write(write) = &mut read {
                let is_update = write.operation == Operation::Update;
                write.id = event.get_document("key").ok().and_then(LookupId::of_key);
                write.paths = texts(event, "paths").filter(|_| is_update);
                write.after = document(if is_update { "updated" } else { "document" });
                write.before = document("before");
            }
            Self { database: database.into(), collection, event: read }
        };
        match op {
            "resync" | "dropDatabase" => vec![change(None)],
            _ => texts(event, "collections").into_iter().flatten().map(Some).map(change).collect(),
        }
    }
}

impl Event {
    fn new(op: &str, time: Option<Timestamp>) -> Self {
        let (operation, time) = match (op, time) {
            ("resync", _) => return Self::Resync,
            ("insert" | "read", Some(time)) => (Operation::Insert, time),
            ("update", Some(time)) => (Operation::Update, time),
            ("replace", Some(time)) => (Operation::Replace, time),
            ("delete", Some(time)) => (Operation::Delete, time),
            _ => return Self::Definition,
        };
        let write = Write { operation, time, id: None, paths: None, after: None, before: None };
        Self::Write(Box::new(write))
    }
}

/// `None` unless the field is an array of readable strings.
fn texts(event: &RawDocument, field: &str) -> Option<Vec<String>> {
    let items = event.get_array(field).ok()?.into_iter();
    items.map(|item| Some(item.ok()?.as_str()?.to_owned())).collect()
}
