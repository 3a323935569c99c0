//! The active instance's writes to the registry.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::codes::DUPLICATE_KEY;
use dispatcher_mongo_link::{LinkError, MongoLink, check_write_errors, whole_number};
use dispatcher_query::engine::SEQUENCE_BLOCK;
use futures_util::TryStreamExt;
use mongodb::Collection;
use mongodb::error::{ErrorKind, WriteFailure};

use super::installation;
use super::registry::{FORMAT, MAX_STATEMENTS, Registration, Registry, Statistics};

const FLOOR_FORMAT: i32 = 1;
const FLOOR_KEY: &str = "sequence";

/// Changes to queries, by routing key. They take effect in the order of these fields.
#[derive(Default)]
pub(super) struct Writes {
    pub(super) deleted: HashSet<String>,
    pub(super) saved: HashMap<String, Saved>,
    pub(super) conflicts: HashSet<String>,
}

pub(super) struct Saved {
    pub(super) request: String,
    pub(super) owner: Option<String>,
    pub(super) expires_at: Option<DateTime>,
    /// The highest sequence number that replies may use.
    pub(super) reserved: i64,
}

/// The registry as one session writes it. Each query carries the epoch of the session that has claimed
/// it, so an instance that has lost the lease can neither alter it nor get more sequence numbers.
pub(super) struct FencedRegistry {
    pub(super) mongo: MongoLink,
    pub(super) registry: Registry,
    pub(super) epoch: i64,
}

impl FencedRegistry {
    /// Takes every query, each with a new block of sequence numbers, and gives them with the
    /// highest number of those that are gone.
    pub(super) async fn claim(&self) -> Result<(Vec<Registration>, i64), Fault> {
        // A collection with anything unreadable in it is left untouched.
        installation::check_queries(&self.registry, &self.registry.read_all(&self.mongo).await?)?;
        let state_collection = &self.registry.state_collection;
        let change = doc! {
            "$set": { "format": FORMAT, "epoch": self.epoch, "stateCollection": state_collection },
            "$inc": { "sequence": SEQUENCE_BLOCK },
        };
        self.on_queries("claim the queries", async |queries| {
            queries.update_many(doc! { "format": { "$lte": FORMAT } }, change).await
        })
        .await?;
        let stored = self.registry.read_all(&self.mongo).await?;
        let floor = self.on_state("read the sequence", async |state| {
            state.find_one(doc! { "_id": FLOOR_KEY }).await
        });
        let floor = floor.await?.and_then(|stored| whole_number(stored.get("floor")?));
        Ok((stored, floor.unwrap_or(0)))
    }

    /// No deleted query has had a higher sequence number than `floor`.
    pub(super) async fn write(&self, writes: &Writes, floor: i64) -> Result<(), Fault> {
        match self.write_once(writes, floor).await {
            // The driver retries only writes of one document, and these too are safe to repeat.
            Err(fault) if fault.class() == FaultClass::Transient => {
                self.write_once(writes, floor).await
            }
            written => written,
        }
    }

    /// Says whether the query is still there, and ours.
    pub(super) async fn reserve(&self, key: &str, up_to: i64) -> Result<bool, Fault> {
        let result = self.on_queries("reserve sequence numbers", async |queries| {
            queries.update_one(self.ours(key), doc! { "$max": { "sequence": up_to } }).await
        });
        Ok(result.await?.matched_count > 0)
    }

    /// Stores each query's last sequence number, so that the next session goes on with no gap.
    pub(super) async fn return_unused(&self, used: &[(Arc<str>, i64)]) -> Result<(), Fault> {
        for batch in used.chunks(MAX_STATEMENTS) {
            let statements = batch.iter().map(|(key, last)| {
                doc! { "q": self.ours(&**key), "u": { "$set": { "sequence": last } } }
            });
            self.update("store the sequences", statements.collect()).await?;
        }
        Ok(())
    }

    pub(super) async fn store_statistics(
        &self,
        all: &[(String, Option<Statistics>)],
    ) -> Result<(), Fault> {
        for batch in all.chunks(MAX_STATEMENTS) {
            let statements = batch.iter().map(|(key, statistics)| {
                let statistics = bson::serialize_to_bson(statistics).unwrap_or(Bson::Null);
                doc! { "q": self.ours(key), "u": { "$set": { "statistics": statistics } } }
            });
            self.update("store the statistics", statements.collect()).await?;
        }
        Ok(())
    }

    /// The keys of the queries that an operator has removed.
    pub(super) async fn marked(&self) -> Result<Vec<String>, Fault> {
        let found = self.on_queries("read the removals", async |queries| {
            let found =
                queries.find(doc! { "removed": true }).projection(doc! { "_id": 1 }).await?;
            found.try_collect::<Vec<_>>().await
        });
        Ok(found.await?.iter().filter_map(|it| Some(it.get_str("_id").ok()?.into())).collect())
    }

    pub(super) fn taken_over(&self) -> Fault {
        Fault::deposed("another instance, or an operator, has changed the registry")
    }

    async fn write_once(&self, writes: &Writes, floor: i64) -> Result<(), Fault> {
        self.delete(&writes.deleted, floor).await?;
        self.save(&writes.saved).await?;
        self.mark_conflicts(&writes.conflicts).await
    }

    async fn save(&self, saved: &HashMap<String, Saved>) -> Result<(), Fault> {
        let statements =
            saved.iter().map(|(key, Saved { request, owner, expires_at, reserved })| {
                let change = doc! {
                    "$set": {
                        "format": FORMAT,
                        "request": request,
                        "owner": owner,
                        "expiresAt": expires_at,
                        "stateCollection": &self.registry.state_collection,
                    },
                    "$currentDate": { "registeredAt": true },
                    "$max": { "sequence": reserved },
                };
                doc! { "q": self.ours(key), "u": change, "upsert": true }
            });
        match self.update("store a query", statements.collect()).await {
            Err(error) if error.code() == Some(DUPLICATE_KEY) => Err(self.taken_over()),
            saved => Ok(saved?),
        }
    }

    async fn mark_conflicts(&self, keys: &HashSet<String>) -> Result<(), Fault> {
        for key in keys {
            let result = self.on_queries("store a conflict", async |queries| {
                queries.update_one(self.ours(key), doc! { "$set": { "conflict": true } }).await
            });
            if result.await?.matched_count == 0 {
                return Err(self.taken_over());
            }
        }
        Ok(())
    }

    async fn delete(&self, keys: &HashSet<String>, floor: i64) -> Result<(), Fault> {
        for batch in Vec::from_iter(keys).chunks(MAX_STATEMENTS) {
            let raise = doc! { "$set": { "format": FLOOR_FORMAT }, "$max": { "floor": floor } };
            self.on_state("store the sequence", async |state| {
                state.update_one(doc! { "_id": FLOOR_KEY }, raise).upsert(true).await
            })
            .await?;
            let left = self.on_queries("delete a query", async |queries| {
                let ids = doc! { "$in": batch };
                match queries.delete_many(self.ours(&ids)).await?.deleted_count {
                    deleted if deleted == batch.len() as u64 => Ok(0),
                    _ => queries.count_documents(doc! { "_id": ids }).await,
                }
            });
            if left.await? > 0 {
                return Err(self.taken_over());
            }
        }
        Ok(())
    }

    /// The driver has no bulk update for servers before 8.0.
    async fn update(&self, verb: &str, updates: Vec<Document>) -> Result<(), LinkError> {
        if updates.is_empty() {
            return Ok(());
        }
        self.on_queries(verb, async |queries| {
            let concern = bson::serialize_to_bson(&queries.write_concern())?;
            let command =
                doc! { "update": queries.name(), "updates": updates, "writeConcern": concern };
            let database = queries.client().database(&self.registry.database);
            check_write_concern(&check_write_errors(database.run_command(command).await?)?)
        })
        .await
    }

    fn ours(&self, id: impl Into<Bson>) -> Document {
        doc! { "_id": id.into(), "epoch": self.epoch }
    }

    async fn on_queries<T, F: Future<Output = mongodb::error::Result<T>>>(
        &self,
        verb: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, LinkError> {
        self.registry.call(&self.mongo, verb, &self.registry.collection, work).await
    }

    async fn on_state<T, F: Future<Output = mongodb::error::Result<T>>>(
        &self,
        verb: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, LinkError> {
        self.registry.call(&self.mongo, verb, &self.registry.state_collection, work).await
    }
}

/// A raw write command also reports success where a majority does not have the write.
fn check_write_concern(reply: &Document) -> mongodb::error::Result<()> {
    let Some(error) = reply.get("writeConcernError") else { return Ok(()) };
    let error = bson::deserialize_from_bson(error.clone())?;
    Err(ErrorKind::Write(WriteFailure::WriteConcernError(error)).into())
}
