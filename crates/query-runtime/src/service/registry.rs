//! The stored queries. docs/reference/formats.md describes them.

use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::{LinkError, MongoLink, durable_database, whole_number};
use dispatcher_query::engine::SEQUENCE_BLOCK;
use dispatcher_query::{Namespace, request};
use dispatcher_store_mongo::MongoStore;
use futures_util::TryStreamExt;
use mongodb::Collection;
use serde::Deserialize;

const FORMAT: i32 = 2;
const FLOOR_FORMAT: i32 = 1;
const CALL_LIMIT: Duration = Duration::from_secs(30);
pub(super) const DUPLICATE_KEY: i32 = 11000;
const FLOOR_KEY: &str = "sequence";

/// Where the service keeps its data. Start from `Registry::default()` and set the fields that
/// differ.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Registry {
    /// `cqdb` by default.
    pub database: String,
    /// Holds the queries; `cqcoll` by default.
    pub collection: String,
    /// Holds the lease, the feeds' checkpoints and which broker is served; `cqstate` by default.
    pub state_collection: String,
}

/// A stored query.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Registration {
    /// Its name.
    #[serde(skip)]
    pub name: String,
    /// The body of the request that registered it last. A `reply_key` in it is a secret.
    pub request: String,
    /// Whether it has a reply key.
    #[serde(skip)]
    pub is_private: bool,
    /// Whether it is stopped because another query was asked for under its name.
    #[serde(rename = "conflict", default)]
    pub is_in_conflict: bool,
    /// The `user_id` of the request that registered it last.
    pub owner: Option<String>,
    /// When it was registered last.
    pub registered_at: DateTime,
    /// When it expires unless it is registered again.
    pub expires_at: Option<DateTime>,
    /// The routing key of its replies.
    #[serde(rename = "_id")]
    pub(super) key: String,
    pub(super) sequence: i64,
    state_collection: Option<String>,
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
        let stored = found.await?.into_iter().map(|document| self.read(document));
        let mut stored = stored.collect::<Result<Vec<_>, _>>()?;
        stored.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(stored)
    }

    /// Fails if `collection` and `state_collection` are the same.
    pub fn check(&self) -> Result<(), Fault> {
        if self.collection == self.state_collection {
            return Err(Fault::fatal(
                "registry.collection and registry.state_collection need different names",
            ));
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
        let id = match document.get("_id") {
            // It may be a reply key, which is a secret.
            Some(Bson::String(key)) if key.len() >= request::MIN_REPLY_KEY_BYTES => {
                format!("whose _id begins with {:?}", &key[..key.floor_char_boundary(8)])
            }
            id => id.map(Bson::to_string).unwrap_or_default(),
        };
        let unreadable = |why: &dyn std::fmt::Display| {
            let Self { database, collection, .. } = self;
            Fault::fatal(format!("the query {id} in {database}.{collection} is unreadable: {why}"))
                .with_fix(
                    "run the release of queryd that wrote it, delete that \
                     document, or set another registry.collection",
                )
        };
        if !document.get_i32("format").is_ok_and(|format| (1..=FORMAT).contains(&format)) {
            return Err(unreadable(&"its format is not 1 or 2"));
        }
        let mut read: Registration =
            bson::deserialize_from_document(document).map_err(|error| unreadable(&error))?;
        // Far beyond what replies can reach, and far from overflowing.
        if read.key.len() > 255 || !(0..1 << 60).contains(&read.sequence) {
            return Err(unreadable(&"its name or its sequence is out of range"));
        }
        let address = request::address(read.request.as_bytes()).ok();
        let private = address.filter(|address| address.reply_key.is_some());
        read.is_private = private.is_some();
        read.name = private.map_or_else(|| read.key.clone(), |address| address.name);
        Ok(read)
    }

    pub(super) async fn call<T, F: Future<Output = mongodb::error::Result<T>>>(
        &self,
        mongo: &MongoLink,
        verb: &str,
        collection: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, LinkError> {
        let namespace = format!("{}.{collection}", self.database);
        let action = format!("{verb} in {namespace}");
        let call = mongo.call(&action, CALL_LIMIT, |client| {
            work(durable_database(&client, &self.database, None).collection(collection))
        });
        call.await
            .map_err(|e| e.needing(&format!("find, insert, update and remove on {namespace}")))
    }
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
        let Registry { database, collection, state_collection } = &self.registry;
        let found = self.registry.list(&self.mongo).await?;
        let mut leases = found.into_iter().filter_map(|query| query.state_collection);
        if let Some(other) = leases.find(|other| other != state_collection) {
            return Err(Fault::fatal(format!(
                "the queries in {database}.{collection} belong to the queryd whose \
                 registry.state_collection is {other:?}"
            ))
            .with_fix(
                "set registry.state_collection to that name, or set another registry.collection",
            ));
        }
        let change = doc! {
            "$set": { "format": FORMAT, "epoch": self.epoch, "stateCollection": state_collection },
            "$inc": { "sequence": SEQUENCE_BLOCK },
        };
        self.on_queries("claim the queries", async |queries| {
            queries.update_many(doc! { "format": { "$lte": FORMAT } }, change).await
        })
        .await?;
        let stored = self.registry.list(&self.mongo).await?;
        let floor = self.on_state("read the sequence", async |state| {
            state.find_one(doc! { "_id": FLOOR_KEY }).await
        });
        let floor = floor.await?.and_then(|stored| whole_number(stored.get("floor")?));
        Ok((stored, floor.unwrap_or(0)))
    }

    pub(super) async fn save(
        &self,
        key: &str,
        request: &str,
        owner: Option<&str>,
        expires_at: Option<DateTime>,
        reserved: i64,
    ) -> Result<(), Fault> {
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
        let saved = self.on_queries("store a query", async |queries| {
            queries.update_one(self.ours(key), change).upsert(true).await
        });
        match saved.await {
            Err(error) if error.code() == Some(DUPLICATE_KEY) => Err(self.taken_over()),
            saved => Ok(saved.map(drop)?),
        }
    }

    pub(super) async fn mark_conflict(&self, key: &str) -> Result<(), Fault> {
        let result = self.on_queries("store a conflict", async |queries| {
            queries.update_one(self.ours(key), doc! { "$set": { "conflict": true } }).await
        });
        if result.await?.matched_count > 0 { Ok(()) } else { Err(self.taken_over()) }
    }

    /// Says whether the query is still there, and ours.
    pub(super) async fn reserve(&self, key: &str, up_to: i64) -> Result<bool, Fault> {
        let result = self.on_queries("reserve sequence numbers", async |queries| {
            queries.update_one(self.ours(key), doc! { "$max": { "sequence": up_to } }).await
        });
        Ok(result.await?.matched_count > 0)
    }

    pub(super) async fn delete(&self, key: &str, floor: i64) -> Result<(), Fault> {
        let raise = doc! { "$set": { "format": FLOOR_FORMAT }, "$max": { "floor": floor } };
        self.on_state("store the sequence", async |state| {
            state.update_one(doc! { "_id": FLOOR_KEY }, raise).upsert(true).await
        })
        .await?;
        let left = self.on_queries("delete a query", async |queries| {
            match queries.delete_one(self.ours(key)).await?.deleted_count {
                0 => queries.count_documents(doc! { "_id": key }).await,
                _ => Ok(0),
            }
        });
        if left.await? == 0 { Ok(()) } else { Err(self.taken_over()) }
    }

    /// Stores each query's last sequence number, so that the next session goes on with no gap.
    pub(super) async fn return_unused(&self, used: &[(Arc<str>, i64)]) -> Result<(), Fault> {
        for batch in used.chunks(1000) {
            let update = |(key, last): &(Arc<str>, i64)| {
                doc! { "q": self.ours(key), "u": { "$set": { "sequence": last } } }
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
        Fault::deposed("another instance, or an operator, has changed the registry")
    }

    fn ours(&self, key: &str) -> Document {
        doc! { "_id": key, "epoch": self.epoch }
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
