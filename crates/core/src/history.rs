//! What a position knows about the data that it belongs to.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{ClusterTime, DocumentId, Snapshots};

/// How many delivered commits a position remembers, one for each minute that had any.
const REMEMBERED_COMMITS: usize = 4;
/// A longer `_id` is not remembered, since every save would repeat it.
const MAX_REMEMBERED_ID_BYTES: usize = 1024;

/// The collection and the shards that a [`Position`](crate::Position) belongs to, and the commits
/// that it follows. A source fills it in, and uses it to prove that nothing was missed. By default
/// nothing is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct History {
    /// Which collection had the feed's name.
    pub collection: CollectionId,
    /// The last commits before the position, newest first. It is empty if there were none. The
    /// older ones stand in when the newest has been deleted or rolled back.
    pub commits: Option<Arc<[LastCommit]>>,
    /// The newest commit that the operator chose to start after. Recovery goes no further back in
    /// storage order.
    pub skipped_through: Option<DocumentId>,
    /// The shards, on a sharded cluster.
    pub shards: Option<Arc<[Shard]>>,
    /// The collections whose consumers a feed of a whole database has to tell of a resync.
    pub collections: Option<Arc<BTreeSet<String>>>,
    /// For a feed of changes, how far it has come with the documents that already exist.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Arc<Snapshots>>,
    /// For an outbox, what is known of the order in which its undelivered documents are stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_order: Option<StorageOrder>,
    /// Whether one transaction has both inserted and deleted documents of an outbox. Such a writer
    /// leaves nothing for a replay to find.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deletes_on_insert: bool,
}

/// A primary stores documents in the order of their insertion. A secondary does not, and neither
/// does the recovery from a crash or a restore from a dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
#[non_exhaustive]
pub enum StorageOrder {
    /// The undelivered documents were inserted in this election term or a later one.
    SinceTerm {
        /// While it is still the present term, one primary has stored them all.
        term: i64,
    },
    /// The documents were restored from a dump.
    Restored,
}

impl History {
    /// Notes that the commit with this `_id` was inserted at `time`.
    pub fn note_commit(&mut self, id: DocumentId, time: ClusterTime) {
        if id.size() > MAX_REMEMBERED_ID_BYTES {
            return;
        }
        let minute = time.seconds / 60;
        let earlier = self.commits.as_deref().unwrap_or_default();
        let earlier = earlier.iter().filter(|commit| commit.minute != minute).cloned();
        let commits = std::iter::once(LastCommit { id, minute }).chain(earlier);
        self.commits = Some(commits.take(REMEMBERED_COMMITS).collect());
    }

    /// The `_id` of the last commit before the position.
    pub fn last_commit(&self) -> Option<&DocumentId> {
        Some(&self.commits.as_deref()?.first()?.id)
    }
}

/// Tells a collection from another one of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
#[non_exhaustive]
pub enum CollectionId {
    /// The server did not say.
    #[default]
    Unknown,
    /// No collection had the name.
    Missing,
    /// The server's id for the collection.
    Known {
        /// It survives a rename and a restore from files.
        #[serde(with = "uuid::serde::hyphenated")]
        uuid: Uuid,
    },
    /// Another collection was renamed to the name, with commits that the feed has not seen. A feed
    /// does not go on from such a position.
    Replaced,
}

/// A commit that a position follows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LastCommit {
    /// Its `_id`.
    pub id: DocumentId,
    /// When it was inserted, in minutes since the Unix epoch by the server's clock.
    pub minute: u32,
}

/// One shard of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Shard {
    /// Its name in the cluster.
    pub name: String,
    /// A time that its oplog had an event at. An oplog that was started anew by a restore lacks it.
    pub oplog_mark: Option<ClusterTime>,
    /// The shard's `topologyTime` in `listShards`, which changes when another shard is removed.
    pub topology_time: Option<ClusterTime>,
    /// When the feed first listed an added shard. The shard's oplog need not reach back any further.
    pub first_seen: Option<ClusterTime>,
}

impl Shard {
    /// A shard of which only the name is known.
    pub fn new(name: String) -> Self {
        Self { name, oplog_mark: None, topology_time: None, first_seen: None }
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn the_last_commit_of_each_of_the_last_active_minutes_is_remembered() {
        let mut history = History::default();
        for (id, seconds) in [(1, 0), (2, 60), (3, 61), (4, 600), (5, 6000), (6, 9000), (7, 9001)] {
            let id = DocumentId::of(&rawdoc! { "_id": id }).unwrap();
            history.note_commit(id, ClusterTime { seconds, increment: 0 });
        }
        let long = DocumentId::of(&rawdoc! { "_id": "x".repeat(2000) }).unwrap();
        history.note_commit(long, ClusterTime { seconds: 9002, increment: 0 });

        let commits = history.commits.unwrap();
        let ids = commits.iter().map(|commit| commit.id.value().unwrap().as_i32().unwrap());
        assert_eq!(Vec::from_iter(ids), [7, 5, 4, 3]);
    }
}
