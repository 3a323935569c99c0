//! Writes the bodies of replies.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::value::RawValue;

use crate::Failure;

/// More than a reply adds to its documents, with the longest name.
pub const OVERHEAD: usize = 1024;

/// One document of a result.
#[derive(Clone, Debug)]
pub struct Row {
    /// Its `_id` as JSON, unless the projection left that out.
    pub id: Option<Box<RawValue>>,
    /// All of it as JSON.
    pub document: Box<RawValue>,
}

/// Why a query was removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// A client asked for it.
    Requested,
    /// Its `ttl` ran out.
    Expired,
    /// Its registration was refused, so it never began.
    Refused,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Body<'a> {
    Results {
        name: &'a str,
        sequence: i64,
        documents: Vec<&'a RawValue>,
    },
    Diff {
        name: &'a str,
        sequence: i64,
        added: Vec<&'a RawValue>,
        changed: Vec<&'a RawValue>,
        removed: Vec<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        order: Option<Vec<&'a RawValue>>,
    },
    Error {
        name: Option<&'a str>,
        #[serde(flatten)]
        failure: &'a Failure,
    },
    Removed {
        name: &'a str,
        reason: Reason,
    },
}

/// An `error` reply. It has no name where the request had no usable one.
pub fn error(name: Option<&str>, failure: &Failure) -> Vec<u8> {
    Body::Error { name, failure }.write()
}

/// A `removed` reply.
pub fn removed(name: &str, reason: Reason) -> Vec<u8> {
    Body::Removed { name, reason }.write()
}

pub(crate) fn results(name: &str, sequence: i64, rows: &[Row]) -> Vec<u8> {
    let documents = rows.iter().map(|row| &*row.document).collect();
    Body::Results { name, sequence, documents }.write()
}

/// `None` where ids do not tell the documents apart, as can happen across shards.
pub(crate) fn diff(
    name: &str,
    sequence: i64,
    [old, new]: [&[Row]; 2],
    is_ordered: bool,
) -> Option<Vec<u8>> {
    let (before, after) = (by_id(old)?, by_id(new)?);
    let (mut added, mut changed) = (Vec::new(), Vec::new());
    for (id, row) in ids(new).zip(new) {
        match before.get(id.get()) {
            None => added.push(&*row.document),
            Some(was) if *was != row => changed.push(&*row.document),
            Some(_) => {}
        }
    }
    let removed = ids(old).filter(|id| !after.contains_key(id.get())).collect();
    let order = is_ordered.then(|| ids(new).collect());
    Some(Body::Diff { name, sequence, added, changed, removed, order }.write())
}

fn ids(rows: &[Row]) -> impl Iterator<Item = &RawValue> {
    rows.iter().filter_map(|row| row.id.as_deref())
}

fn by_id(rows: &[Row]) -> Option<HashMap<&str, &Row>> {
    let map: HashMap<_, _> = ids(rows).map(RawValue::get).zip(rows).collect();
    (map.len() == rows.len()).then_some(map)
}

impl Body<'_> {
    fn write(&self) -> Vec<u8> {
        // Only a map with keys that are not strings could fail.
        serde_json::to_vec(self).unwrap_or_default()
    }
}

impl PartialEq for Row {
    fn eq(&self, other: &Self) -> bool {
        self.document.get() == other.document.get()
    }
}
