//! A message of the change feed, as far as it decides which queries run.

use std::collections::BTreeMap;

use bson::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// One event of the change feed. Its document is never looked at, since MongoDB alone evaluates
/// queries.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub(crate) op: String,
    pub(crate) database: String,
    pub(crate) collection: Option<String>,
    /// The embedded feed sends this in place of the next three.
    paths: Option<Vec<String>>,
    updated: Option<BTreeMap<String, IgnoredAny>>,
    removed: Option<Vec<String>>,
    truncated: Option<Vec<Truncated>>,
    cluster_time: Option<ClusterTime>,
}

#[derive(Debug, Deserialize)]
struct Truncated {
    field: String,
}

#[derive(Debug, Deserialize)]
enum ClusterTime {
    #[serde(rename = "$timestamp")]
    Timestamp { t: u32, i: u32 },
}

impl Change {
    /// Reads a message's body.
    pub fn parse(body: &[u8]) -> Result<Self, serde_json::Error> {
        serde_json::from_slice(body)
    }

    /// `None` for a change to a whole collection, after which the name may stand for anything.
    pub(crate) fn time(&self) -> Option<Timestamp> {
        let is_write = matches!(&*self.op, "insert" | "update" | "replace" | "delete");
        let ClusterTime::Timestamp { t, i } = self.cluster_time.as_ref().filter(|_| is_write)?;
        Some(Timestamp { time: *t, increment: *i })
    }

    /// The fields that it touches, if it is an update that lists them.
    pub(crate) fn paths(&self) -> Option<impl Iterator<Item = &String>> {
        let is_listed = self.op == "update" && (self.paths.is_some() || self.updated.is_some());
        let updated = self.updated.iter().flat_map(BTreeMap::keys);
        let truncated = self.truncated.iter().flatten().map(|array| &array.field);
        let others = self.paths.iter().chain(&self.removed).flatten();
        is_listed.then(|| updated.chain(truncated).chain(others))
    }
}
