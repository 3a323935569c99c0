//! How far a feed of changes has come with sending the documents that already exist.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ClusterTime, DocumentId, Fault};

/// Every save repeats the waiting names. With more, the whole database is read instead.
const MAX_WAITING: usize = 1000;
const MAX_REQUESTS: usize = 100;

/// The snapshots that are under way or due at a [`Position`](crate::Position).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Snapshots {
    /// The collection that is being read.
    pub current: Option<CollectionSnapshot>,
    /// A pass over all collections, which goes on after `current`.
    pub database: Option<DatabaseSnapshot>,
    /// The collections that are read after those.
    pub waiting: Arc<BTreeSet<String>>,
    /// The ids of the stored [requests](SnapshotRequest) that have been accepted.
    pub requests: Arc<[String]>,
    /// No document is read as of an earlier time. Versions therefore never fall within a snapshot,
    /// and a later snapshot has higher versions and other message ids.
    pub earliest: ClusterTime,
}

/// The snapshot of one collection, in the order of `_id`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CollectionSnapshot {
    /// Its name.
    pub collection: Arc<str>,
    /// When the snapshot began.
    pub since: ClusterTime,
    /// The last `_id` that was read.
    pub after: Option<DocumentId>,
    /// The highest `_id` at the beginning. A higher one arrives as an insert.
    pub through: Option<DocumentId>,
    /// Whether only the end is left to announce.
    pub is_read: bool,
    /// How many documents have been read.
    pub documents: i64,
    /// About how many the collection had at the beginning.
    pub estimate: i64,
}

/// The snapshot of all of a feed's collections, in the order of their names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseSnapshot {
    /// When it began, if it has.
    pub since: Option<ClusterTime>,
    /// The last collection that it has begun.
    pub after: Option<Arc<str>>,
    /// How many collections follow that one.
    pub remaining: i64,
}

/// An operator's request for a snapshot, which a store keeps beside the checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotRequest {
    /// Unique, so that a request is accepted once.
    pub id: String,
    /// `None` for all that the feed watches.
    pub collection: Option<String>,
}

/// A summary of [`Snapshots`] for operators.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SnapshotProgress {
    /// The collection that is being read, if one is.
    pub collection: Option<Arc<str>>,
    /// How many of its documents have been read.
    pub documents: i64,
    /// About how many it has.
    pub estimate: i64,
    /// How many other collections are due.
    pub collections_waiting: i64,
}

impl SnapshotRequest {
    /// Adds it to the `stored` requests, and takes out those that the `saved` state has accepted.
    pub fn add_to(&self, stored: &mut Vec<Self>, saved: Option<&Snapshots>) -> Result<(), Fault> {
        stored.retain(|request| request.is_waiting(saved));
        if stored.len() >= MAX_REQUESTS {
            return Err(Fault::fatal(format!(
                "{MAX_REQUESTS} requests for snapshots wait already"
            ))
            .with_fix("start the feed, so that it accepts them"));
        }
        stored.push(self.clone());
        Ok(())
    }

    /// Whether the feed had yet to accept it at this state.
    pub fn is_waiting(&self, state: Option<&Snapshots>) -> bool {
        state.is_none_or(|state| !state.requests.contains(&self.id))
    }
}

impl Snapshots {
    /// Whether anything is left to send.
    pub fn is_active(&self) -> bool {
        self.current.is_some() || self.database.is_some() || !self.waiting.is_empty()
    }

    /// Adds a snapshot of a collection, or with `None` of the whole database. An unfinished
    /// snapshot that it covers is given up.
    pub fn add(&mut self, collection: Option<&str>) {
        self.earliest.increment = self.earliest.increment.saturating_add(1);
        match collection.filter(|_| self.waiting.len() < MAX_WAITING) {
            Some(name) => {
                self.current.take_if(|current| *current.collection == *name);
                Arc::make_mut(&mut self.waiting).insert(name.to_owned());
            }
            None => {
                (self.current, self.waiting) = (None, Arc::default());
                self.database = Some(DatabaseSnapshot::default());
            }
        }
    }

    /// Reads no more of a collection that has been dropped or renamed.
    pub fn cancel(&mut self, collection: &str) {
        if let Some(current) = self.current.as_mut().filter(|it| *it.collection == *collection) {
            current.is_read = true;
        }
        Arc::make_mut(&mut self.waiting).remove(collection);
    }

    /// `None` if nothing is left to send.
    pub fn progress(&self) -> Option<SnapshotProgress> {
        let current = self.current.as_ref();
        // The collections of a database are counted only once its snapshot begins.
        let remaining =
            self.database.as_ref().map_or(0, |it| it.remaining.max(current.is_none().into()));
        self.is_active().then(|| SnapshotProgress {
            collection: current.map(|it| Arc::clone(&it.collection)),
            documents: current.map_or(0, |it| it.documents),
            estimate: current.map_or(0, |it| it.estimate),
            collections_waiting: remaining.saturating_add(self.waiting.len() as i64),
        })
    }
}

impl fmt::Display for SnapshotProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(collection) = &self.collection else { return f.write_str("requested") };
        write!(f, "{} {}/{}", collection.escape_debug(), self.documents, self.estimate)?;
        match self.collections_waiting {
            0 => Ok(()),
            more => write!(f, ", {more} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(name: &str) -> Snapshots {
        let current = CollectionSnapshot {
            collection: name.into(),
            since: ClusterTime::default(),
            after: None,
            through: None,
            is_read: false,
            documents: 5,
            estimate: 9,
        };
        Snapshots { current: Some(current), ..Snapshots::default() }
    }

    #[test]
    fn a_collection_that_is_added_again_starts_over() {
        let mut snapshots = reading("orders");
        snapshots.add(Some("users"));
        assert_eq!(snapshots.progress().unwrap().to_string(), "orders 5/9, 1 more");
        snapshots.add(Some("orders"));
        assert_eq!((snapshots.current, snapshots.waiting.len()), (None, 2));
    }

    #[test]
    fn the_stored_form_opens_and_is_written_the_same() {
        let stored = serde_json::json!({
            "current": {
                "collection": "b", "since": { "seconds": 5, "increment": 1 },
                "after": "0e000000105f6964000700000000", "through": null,
                "isRead": false, "documents": 7, "estimate": 9,
            },
            "database": { "since": { "seconds": 4, "increment": 1 }, "after": "b", "remaining": 2 },
            "waiting": ["a"], "requests": ["r1"], "earliest": { "seconds": 6, "increment": 1 },
        });
        let snapshots: Snapshots = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(snapshots.progress().unwrap().to_string(), "b 7/9, 3 more");
        assert_eq!(serde_json::to_value(snapshots).unwrap(), stored);
    }

    #[test]
    fn only_accepted_requests_make_room_for_another() {
        let request = |id: usize| SnapshotRequest { id: id.to_string(), collection: None };
        let mut stored = Vec::from_iter((0..MAX_REQUESTS).map(request));
        assert!(request(1000).add_to(&mut stored, None).is_err());
        let saved = Snapshots { requests: ["0".to_owned()].into(), ..Snapshots::default() };
        request(1000).add_to(&mut stored, Some(&saved)).unwrap();
        assert_eq!(stored, Vec::from_iter((1..MAX_REQUESTS).chain([1000]).map(request)));
    }

    #[test]
    fn too_many_waiting_collections_become_one_snapshot_of_the_database() {
        let mut snapshots = reading("orders");
        (0..=MAX_WAITING).for_each(|number| snapshots.add(Some(&number.to_string())));
        assert!(snapshots.database.is_some() && snapshots.waiting.is_empty());
    }
}
