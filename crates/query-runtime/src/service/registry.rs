//! The stored queries. docs/reference/formats.md describes them.

use std::time::Duration;

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::{LinkError, MongoLink, durable_database};
use dispatcher_query::{Code, Namespace, request};
use dispatcher_store_mongo::MongoStore;
use futures_util::TryStreamExt;
use mongodb::Collection;
use serde::{Deserialize, Serialize};

pub(super) const FORMAT: i32 = 2;
/// The most queries that one command writes.
pub(super) const MAX_STATEMENTS: usize = 1000;
const CALL_LIMIT: Duration = Duration::from_secs(30);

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
    /// As of the last [`Registry::refresh_statistics`], if it was being served then.
    pub statistics: Option<Statistics>,
    /// The routing key of its replies.
    #[serde(rename = "_id")]
    pub(super) key: String,
    pub(super) sequence: i64,
    pub(super) state_collection: Option<String>,
    /// Whether an operator has removed it, and it waits for an instance to tell its clients.
    #[serde(rename = "removed", default)]
    pub(super) is_removed: bool,
}

/// What a query has cost since its instance became active. Identical queries have the same figures.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Statistics {
    /// How often it has run.
    pub runs: u64,
    /// When its last run ended.
    pub last_run_at: Option<DateTime>,
    /// How long that run took, in microseconds.
    pub last_run_micros: Option<u64>,
    /// The documents in its result, or the groups of a count. `None` while it has no result.
    pub documents: Option<u64>,
    /// The bytes of their JSON.
    pub bytes: Option<u64>,
    /// Why it has no result, if it has failed.
    pub error: Option<Code>,
    /// Whether it is matched by value. Otherwise a change to any document can make it run.
    #[serde(rename = "byValue")]
    pub is_by_value: bool,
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
        let mut stored = self.read_all(mongo).await?;
        stored.retain(|query| !query.is_removed);
        stored.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(stored)
    }

    pub(super) async fn read_all(&self, mongo: &MongoLink) -> Result<Vec<Registration>, Fault> {
        let found = self.call(mongo, "read the queries", &self.collection, async |queries| {
            let found = queries.find(doc! {}).sort(doc! { "_id": 1 }).await?;
            found.map_ok(|document| self.read(document)).try_collect::<Vec<_>>().await
        });
        found.await?.into_iter().collect()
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

    /// Holds the lease of the active instance.
    pub(super) fn lease(&self, mongo: &MongoLink) -> MongoStore {
        self.store(mongo, "queryd")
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
