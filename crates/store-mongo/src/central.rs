//! One database that holds the state of all feeds. docs/reference/formats.md describes its collections.

use std::collections::{BTreeSet, HashMap};

use bson::{Document, doc};
use dispatcher_core::{ClusterTime, Control, Fault, SnapshotRequest};
use dispatcher_mongo_link::{MongoLink, Privilege, whole_number};

use crate::checkpoint::{Stored, end_lease};
use crate::inspection::Inspection;
use crate::location::{INSTANCES, Location};

const CHECKPOINTS: &str = "checkpoints";
const DISCOVERIES: &str = "discoveries";
const DISCOVERY_FORMAT: i32 = 1;
const POOL_SIZE: u32 = 32;

/// The database of `[state]`.
#[derive(Clone, Debug)]
pub struct CentralState {
    link: MongoLink,
    database: String,
}

/// What the instances need to know of one checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckpointView {
    /// The instance that took the lease and has not released it. That instance may have ended.
    pub holder: Option<String>,
    /// What operators have asked.
    pub control: Control,
    /// Whether the feed halted when it last ran.
    pub has_halted: bool,
    /// The position, unless the feed is new or in a replay.
    pub position: Option<ClusterTime>,
    pub(crate) requests: Vec<SnapshotRequest>,
    epoch: i64,
}

impl CentralState {
    /// It has a pool of its own, so that saves do not wait for the reads of `link`.
    pub fn new(link: &MongoLink, database: impl Into<String>) -> Self {
        Self { link: link.separate().pool_size(POOL_SIZE), database: database.into() }
    }

    /// The database's name.
    pub fn database(&self) -> &str {
        &self.database
    }

    /// The database of the feed whose checkpoint has this `_id`.
    pub fn database_of(id: &str) -> &str {
        id.split_once('.').map_or(id, |(database, _)| database)
    }

    /// What the MongoDB user needs.
    pub fn privileges(&self) -> Vec<Privilege> {
        vec![Privilege::new(&self.database, "", &["find", "insert", "update", "remove"])]
    }

    /// Every checkpoint, by its `_id`.
    pub async fn checkpoints(&self) -> Result<HashMap<String, CheckpointView>, Fault> {
        let fields =
            ["epoch", "paused", "retry", "snapshotRequests", "lease.instance", "lease.shared"];
        let fields = fields.into_iter().chain(["halt.at", "state.progress.time.seconds"]);
        let projection = fields.map(|field| (format!("dispatcherd.{field}"), 1.into())).collect();
        let all = self.checkpoint("").find_all("read the checkpoints", doc! {}, projection).await?;
        let view = |document: Document| {
            let (id, stored) =
                (document.get_str("_id").ok()?.to_owned(), Stored::undated(document));
            let time = stored.own("state").and_then(|state| {
                let progress = state.as_document()?.get_document("progress").ok()?;
                whole_number(progress.get_document("time").ok()?.get("seconds")?)?.try_into().ok()
            });
            let view = CheckpointView {
                holder: stored.shared_holder().map(str::to_owned),
                control: stored.control(),
                has_halted: stored.own("halt").is_some(),
                position: time.map(|seconds| ClusterTime { seconds, increment: 0 }),
                requests: stored.requests(),
                epoch: stored.epoch(),
            };
            Some((id, view))
        };
        Ok(all.into_iter().filter_map(view).collect())
    }

    /// Like [`MongoStore::summary`](crate::MongoStore::summary), for each feed that has run with
    /// this state, by its checkpoint's `_id`.
    pub async fn summaries(&self) -> Result<HashMap<String, Inspection>, Fault> {
        let (checkpoints, instances) = (self.checkpoint(""), self.location(INSTANCES, ""));
        let now = checkpoints.server_time().await?;
        let all = checkpoints.find_all("read the checkpoints", doc! {}, doc! {}).await?;
        let expiries = instances.find_all("read the instances", doc! {}, doc! { "expiresAt": 1 });
        let expiries = expiries.await?;
        let summary = |document: Document| {
            let id = document.get_str("_id").ok()?.to_owned();
            let mut stored = Stored { now, ..Stored::undated(document) };
            let holder =
                expiries.iter().find(|it| it.get_str("_id").ok() == stored.shared_holder());
            stored.holder_expiry = holder.and_then(|it| it.get_datetime("expiresAt").ok().copied());
            stored.is_in_use().then(|| (id, Inspection::summary(Some(&stored), &checkpoints, now)))
        };
        Ok(all.into_iter().filter_map(summary).collect())
    }

    /// Ends the lease that was `seen`, for a feed that ended before it could do that itself.
    pub async fn release(&self, id: &str, seen: &CheckpointView) -> Result<(), Fault> {
        let unchanged = doc! { "dispatcherd.epoch": seen.epoch };
        self.checkpoint(id).update("release the lease", unchanged, end_lease()).await.map(drop)
    }

    /// Deletes a checkpoint with its quarantine records and replay jobs, unless its feed has started or was paused
    /// since it was `seen`. It says whether it did.
    pub async fn delete(&self, id: &str, seen: &CheckpointView) -> Result<bool, Fault> {
        let location = self.checkpoint(id);
        let unchanged = doc! { "_id": id, "dispatcherd.epoch": seen.epoch, "dispatcherd.paused": { "$ne": true } };
        if !location.delete("delete the checkpoint", unchanged).await? {
            return Ok(false);
        }
        // Its replay jobs are kept under keys that begin with this.
        let jobs =
            doc! { "_id": { "$gt": format!("{id}.replay."), "$lt": format!("{id}.replay/") } };
        location.delete("delete replay jobs", jobs).await?;
        let records = doc! { "checkpointKey": id };
        location.quarantine().delete("delete quarantine records", records).await.map(|_| true)
    }

    /// The databases that existed when the discovery `name` first ran, if it has run.
    pub async fn existing(&self, name: &str) -> Result<Option<BTreeSet<String>>, Fault> {
        let location = self.location(DISCOVERIES, name);
        let found = location.find_all("read the discovery", doc! { "_id": name }, doc! {}).await?;
        let Some(stored) = found.first() else { return Ok(None) };
        let format = stored.get("format").and_then(whole_number);
        let names =
            stored.get_array("existing").ok().filter(|_| format == Some(DISCOVERY_FORMAT.into()));
        let names = names.ok_or_else(|| {
            let place = format!("{}.{DISCOVERIES}", self.database);
            Fault::fatal(format!("the discovery {name:?} in {place} is unreadable"))
                .with_fix("run the release that wrote it")
        })?;
        Ok(Some(names.iter().filter_map(|name| name.as_str().map(str::to_owned)).collect()))
    }

    /// Like [`existing`](Self::existing), for a discovery that runs and has found `databases`. A
    /// database that has gone is forgotten, so that another of its name counts as new.
    pub async fn record_discovery(
        &self,
        name: &str,
        databases: &BTreeSet<String>,
    ) -> Result<BTreeSet<String>, Fault> {
        let (location, verb) = (self.location(DISCOVERIES, name), "record the discovery");
        let existing = match self.existing(name).await? {
            Some(existing) => existing,
            None => {
                let first =
                    doc! { "format": DISCOVERY_FORMAT, "existing": Vec::from_iter(databases) };
                location.upsert(verb, doc! { "$setOnInsert": first }).await?;
                self.existing(name).await?.unwrap_or_default()
            }
        };
        let gone = Vec::from_iter(existing.difference(databases));
        if !gone.is_empty() {
            location.update(verb, doc! {}, doc! { "$pullAll": { "existing": gone } }).await?;
        }
        Ok(&existing & databases)
    }

    pub(crate) fn checkpoint(&self, id: &str) -> Location {
        self.location(CHECKPOINTS, id)
    }

    pub(crate) fn location(&self, collection: &str, key: &str) -> Location {
        let (link, database) = (self.link.clone(), self.database.clone());
        Location { link, database, collection: collection.to_owned(), key: key.to_owned() }
    }
}
