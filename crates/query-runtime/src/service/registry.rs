//! The stored queries, format 1. docs/formats.md describes them.

use std::time::Duration;

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::{LinkError, MongoLink};
use dispatcher_query::Namespace;
use dispatcher_query::engine::SEQUENCE_BLOCK;
use dispatcher_store_mongo::MongoStore;
use futures_util::TryStreamExt;
use mongodb::Collection;
use mongodb::options::{CollectionOptions, ReadConcern, ReadPreference, WriteConcern};
use serde::Deserialize;

use super::Setup;

const FORMAT: i32 = 1;
const CALL_LIMIT: Duration = Duration::from_secs(30);
const DUPLICATE_KEY: i32 = 11000;
const FLOOR_KEY: &str = "sequence";

/// Where the service keeps its data. Start from `Registry::default()` and set the fields that
/// differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registry {
    /// `cqdb` by default.
    pub database: String,
    /// Holds the queries; `cqcoll` by default.
    pub collection: String,
    /// Holds the lease and the feeds' checkpoints; `cqstate` by default.
    pub state_collection: String,
}

/// A stored query.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registration {
    /// Its name.
    pub name: String,
    /// The body of the request that registered it last.
    pub request: String,
    /// The only AMQP user who may replace or remove it.
    pub owner: Option<String>,
    /// When it was registered last.
    pub registered_at: DateTime,
    /// When it expires unless it is registered again.
    pub expires_at: Option<DateTime>,
    pub(super) sequence: i64,
}

/// Keeps the stored form out of the public API.
#[derive(Deserialize)]
#[serde(remote = "Registration", rename_all = "camelCase")]
struct Stored {
    #[serde(rename = "_id")]
    name: String,
    request: String,
    owner: Option<String>,
    registered_at: DateTime,
    expires_at: Option<DateTime>,
    sequence: i64,
}

impl Default for Registry {
    fn default() -> Self {
        let [database, collection, state_collection] =
            ["cqdb", "cqcoll", "cqstate"].map(Into::into);
        Self { database, collection, state_collection }
    }
}

impl Registry {
    /// The stored queries, by name. It needs no running service.
    pub async fn list(&self, mongo: &MongoLink) -> Result<Vec<Registration>, Fault> {
        let found = self.call(mongo, "read the queries", &self.collection, async |queries| {
            queries.find(doc! {}).sort(doc! { "_id": 1 }).await?.try_collect::<Vec<_>>().await
        });
        found.await?.into_iter().map(|document| self.read(document)).collect()
    }

    /// Fails if both collections have one name.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Fault> {
        if self.collection == self.state_collection {
            return Err(Fault::fatal("the registry's two collections need different names"));
        }
        Ok(())
    }

    pub(super) fn namespaces(&self) -> [Namespace; 2] {
        [&self.collection, &self.state_collection]
            .map(|name| Namespace { database: self.database.clone(), collection: name.clone() })
    }

    pub(super) fn store(&self, mongo: &MongoLink, key: &str) -> MongoStore {
        MongoStore::new(mongo, &self.database).collection(&self.state_collection).key(key)
    }

    fn read(&self, document: Document) -> Result<Registration, Fault> {
        let id = document.get("_id").map(Bson::to_string).unwrap_or_default();
        let unreadable = |why: &dyn std::fmt::Display| {
            let Self { database, collection, .. } = self;
            Fault::fatal(format!("the query {id} in {database}.{collection} is unreadable: {why}"))
                .with_fix("run the release that wrote it, delete it, or use another collection")
        };
        if document.get_i32("format").ok() != Some(FORMAT) {
            return Err(unreadable(&"its format is not 1"));
        }
        let read = Stored::deserialize(bson::Deserializer::new(document.into()))
            .map_err(|error| unreadable(&error))?;
        // Far beyond what replies can reach, and far from overflowing.
        if read.name.len() > 255 || !(0..1 << 60).contains(&read.sequence) {
            return Err(unreadable(&"its name or its sequence is out of range"));
        }
        Ok(read)
    }

    async fn call<T, F>(
        &self,
        mongo: &MongoLink,
        verb: &str,
        collection: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, LinkError>
    where
        F: Future<Output = mongodb::error::Result<T>>,
    {
        let options = CollectionOptions::builder()
            .read_concern(ReadConcern::local())
            .selection_criteria(Some(ReadPreference::Primary.into()))
            .write_concern(WriteConcern::majority())
            .build();
        let namespace = format!("{}.{collection}", self.database);
        let action = format!("{verb} in {namespace}");
        let call = mongo.call(&action, CALL_LIMIT, |client| {
            work(client.database(&self.database).collection_with_options(collection, options))
        });
        call.await
            .map_err(|e| e.needing(&format!("find, insert, update and remove on {namespace}")))
    }
}

/// The registry as one term writes it. Each query carries the epoch of the term that has claimed
/// it, so a replica that was deposed can neither alter it nor get more sequence numbers.
pub(super) struct Records {
    mongo: MongoLink,
    registry: Registry,
    epoch: i64,
}

impl Records {
    pub(super) fn new(setup: &Setup, epoch: i64) -> Self {
        Self { mongo: setup.mongo.clone(), registry: setup.registry.clone(), epoch }
    }

    /// Takes every query, each with a new block of sequence numbers, and gives them with the
    /// highest number of those that are gone.
    pub(super) async fn claim(&self) -> Result<(Vec<Registration>, i64), Fault> {
        // A collection with anything unreadable in it is left untouched.
        self.registry.list(&self.mongo).await?;
        let change =
            doc! { "$set": { "epoch": self.epoch }, "$inc": { "sequence": SEQUENCE_BLOCK } };
        self.on_queries("claim the queries", async |queries| {
            queries.update_many(doc! { "format": FORMAT }, change).await
        })
        .await?;
        let stored = self.registry.list(&self.mongo).await?;
        let floor = self.on_state("read the sequence", async |state| {
            state.find_one(doc! { "_id": FLOOR_KEY }).await
        });
        let floor = floor.await?.and_then(|floor| match floor.get("floor")? {
            Bson::Int32(floor) => Some((*floor).into()),
            floor => floor.as_i64(),
        });
        Ok((stored, floor.unwrap_or(0)))
    }

    pub(super) async fn save(
        &self,
        name: &str,
        request: &str,
        owner: Option<&str>,
        expires_at: Option<DateTime>,
        reserved: i64,
    ) -> Result<(), Fault> {
        let change = doc! {
            "$set": { "format": FORMAT, "request": request, "owner": owner, "expiresAt": expires_at },
            "$currentDate": { "registeredAt": true },
            "$max": { "sequence": reserved },
        };
        let saved = self.on_queries("store a query", async |queries| {
            queries.update_one(self.ours(name), change).upsert(true).await
        });
        match saved.await {
            Err(error) if error.code() == Some(DUPLICATE_KEY) => Err(self.taken_over()),
            saved => Ok(saved.map(drop)?),
        }
    }

    /// Says whether the query is still there, and ours.
    pub(super) async fn reserve(&self, name: &str, up_to: i64) -> Result<bool, Fault> {
        let result = self.on_queries("reserve sequence numbers", async |queries| {
            queries.update_one(self.ours(name), doc! { "$max": { "sequence": up_to } }).await
        });
        Ok(result.await?.matched_count > 0)
    }

    pub(super) async fn delete(&self, name: &str, floor: i64) -> Result<(), Fault> {
        let raise = doc! { "$set": { "format": FORMAT }, "$max": { "floor": floor } };
        self.on_state("store the sequence", async |state| {
            state.update_one(doc! { "_id": FLOOR_KEY }, raise).upsert(true).await
        })
        .await?;
        let left = self.on_queries("delete a query", async |queries| {
            match queries.delete_one(self.ours(name)).await?.deleted_count {
                0 => queries.count_documents(doc! { "_id": name }).await,
                _ => Ok(0),
            }
        });
        if left.await? == 0 { Ok(()) } else { Err(self.taken_over()) }
    }

    /// Stores each query's last sequence number, so that the next term goes on with no gap.
    pub(super) async fn return_unused(&self, used: &[(String, i64)]) -> Result<(), Fault> {
        for batch in used.chunks(1000) {
            let update = |(name, last): &(String, i64)| {
                doc! { "q": self.ours(name), "u": { "$set": { "sequence": last } } }
            };
            // The driver has no bulk update for servers before 8.0.
            let command = doc! {
                "update": &self.registry.collection,
                "updates": batch.iter().map(update).collect::<Vec<_>>(),
            };
            self.on_queries("store the sequences", async |queries| {
                queries.client().database(&self.registry.database).run_command(command).await
            })
            .await?;
        }
        Ok(())
    }

    pub(super) fn taken_over(&self) -> Fault {
        Fault::deposed("another replica, or an operator, has changed the registry")
    }

    fn ours(&self, name: &str) -> Document {
        doc! { "_id": name, "epoch": self.epoch }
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
