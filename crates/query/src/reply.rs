//! Writes the bodies of replies.

use std::collections::HashMap;

use serde::Serialize;

use crate::{Failure, Find, Rows};

/// More than a reply adds to its documents, with the longest name.
pub const OVERHEAD: usize = 1024;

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

/// A reply without its lists, which are JSON already.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Head<'a> {
    Results {
        name: &'a str,
        sequence: i64,
    },
    Diff {
        name: &'a str,
        sequence: i64,
    },
    Count {
        name: &'a str,
        sequence: i64,
        count: u64,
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
    Head::Error { name, failure }.write(&[])
}

/// A `removed` reply.
pub fn removed(name: &str, reason: Reason) -> Vec<u8> {
    Head::Removed { name, reason }.write(&[])
}

/// A `results` or a `count`.
pub(crate) fn whole(name: &str, sequence: i64, rows: &Rows, find: &Find) -> Vec<u8> {
    if !find.is_count {
        return Head::Results { name, sequence }.write(&[("documents", rows.json())]);
    }
    let groups = find.group_by.as_ref().map(|_| ("groups", rows.json()));
    Head::Count { name, sequence, count: rows.total() }.write(groups.as_slice())
}

/// The difference between two results. Each list is JSON, separated by commas.
#[derive(Debug)]
pub(crate) struct Diff {
    added: Vec<u8>,
    changed: Vec<u8>,
    removed: Vec<u8>,
    order: Option<Vec<u8>>,
}

impl Diff {
    /// `None` where ids do not tell the documents apart, as can happen across shards.
    pub(crate) fn between(old: &Rows, new: &Rows, is_ordered: bool) -> Option<Self> {
        let (before, after) = (by_id(old)?, by_id(new)?);
        let (mut added, mut changed) = (Vec::new(), Vec::new());
        for (id, document) in new.iter() {
            match before.get(id) {
                None => added.push(document),
                Some(was) if *was != document => changed.push(document),
                Some(_) => {}
            }
        }
        let removed = old.iter().map(|(id, _)| id).filter(|id| !after.contains_key(id)).collect();
        let join = |items: Vec<&[u8]>| items.join(&b',');
        let order = is_ordered.then(|| join(new.iter().map(|(id, _)| id).collect()));
        Some(Self { added: join(added), changed: join(changed), removed: join(removed), order })
    }

    pub(crate) fn reply(&self, name: &str, sequence: i64) -> Vec<u8> {
        let Self { added, changed, removed, order } = self;
        let mut lists = vec![("added", &added[..]), ("changed", changed), ("removed", removed)];
        lists.extend(order.as_deref().map(|order| ("order", order)));
        Head::Diff { name, sequence }.write(&lists)
    }
}

fn by_id(rows: &Rows) -> Option<HashMap<&[u8], &[u8]>> {
    let map: HashMap<_, _> = rows.iter().filter(|(id, _)| !id.is_empty()).collect();
    (map.len() == rows.len()).then_some(map)
}

impl Head<'_> {
    /// Each list is a name, and items that are separated by commas.
    fn write(&self, lists: &[(&str, &[u8])]) -> Vec<u8> {
        // Only a map with keys that are not strings could fail.
        let head = serde_json::to_vec(self).unwrap_or_default();
        let mut parts = vec![head.strip_suffix(b"}").unwrap_or_default()];
        for (name, items) in lists {
            parts.extend([b",\"", name.as_bytes(), b"\":[", items, b"]"]);
        }
        parts.push(b"}");
        parts.concat()
    }
}
