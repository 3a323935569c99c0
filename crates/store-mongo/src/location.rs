//! The calls to the server, all on the primary and with majority concern for writes.

use std::time::Duration;

use bson::{Bson, DateTime, Document, RawDocumentBuf, Utf8Lossy, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::{LinkError, MongoLink, durable_database};
use mongodb::Collection;
use mongodb::options::UpdateModifications;

use crate::checkpoint::Stored;

const CALL_LIMIT: Duration = Duration::from_secs(5);
/// Shorter than the call's limit, so that a lost majority is reported as such.
const MAJORITY_LIMIT: Duration = Duration::from_secs(4);
const DUPLICATE_KEY: i32 = 11000;
const SHARD_KEY_NOT_FOUND: i32 = 61;

/// Where a checkpoint document is.
#[derive(Clone, Debug)]
pub(crate) struct Location {
    pub(crate) link: MongoLink,
    pub(crate) database: String,
    pub(crate) collection: String,
    pub(crate) key: String,
}

impl Location {
    /// The same key in the collection of quarantine records.
    pub(crate) fn quarantine(&self) -> Self {
        Self { collection: format!("{}_quarantine", self.collection), ..self.clone() }
    }

    /// `cause` is the end of a sentence that begins with the collection.
    pub(crate) fn unfit(&self, cause: &str) -> Fault {
        Fault::fatal(format!(
            "{}.{} cannot hold the feed's state: it {cause}",
            self.database, self.collection
        ))
        .with_fix(
            "set resume_collection (in queryd, state_collection) to an ordinary collection, and \
             copy any checkpoint there",
        )
        .with_summary("its checkpoint's collection is unfit")
    }

    pub(crate) async fn call<T, F: Future<Output = mongodb::error::Result<T>>>(
        &self,
        verb: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, LinkError> {
        let namespace = format!("{}.{}", self.database, self.collection);
        let action = format!("{verb} in {namespace}");
        // A state is true from the moment it is sent, so one that is not yet replicated is safe to
        // read, while a majority read could miss the first save just after a failover.
        let call = self.link.call(&action, CALL_LIMIT, |client| {
            let database = durable_database(&client, &self.database, Some(MAJORITY_LIMIT));
            work(database.collection(&self.collection))
        });
        call.await.map_err(|e| e.needing(&format!("find, insert and update on {namespace}")))
    }

    pub(crate) async fn read(&self) -> Result<Option<Stored>, Fault> {
        let pipeline = [
            doc! { "$match": { "_id": &self.key } },
            doc! { "$project": { "document": "$$ROOT", "now": "$$NOW" } },
        ];
        let row = self.call("read the checkpoint", async |collection| {
            let mut rows = collection.aggregate(pipeline).with_type::<RawDocumentBuf>().await?;
            if !rows.advance().await? {
                return Ok(None);
            }
            Ok(Some(Utf8Lossy::<Document>::try_from(rows.current())?.0))
        });
        let Some(mut row) = row.await? else { return Ok(None) };
        match (row.remove("document"), row.remove("now")) {
            (Some(Bson::Document(document)), _)
                if document.get_str("_id").ok() != Some(&self.key) =>
            {
                let id = document.get("_id").unwrap_or(&Bson::Null);
                let cause = format!("has a collation under which {:?} is the key {id}", self.key);
                Err(self.unfit(&cause).with_fix("give this feed another checkpoint_key"))
            }
            (Some(Bson::Document(document)), Some(Bson::DateTime(now))) => {
                Ok(Some(Stored { document, now }))
            }
            _ => Err(Fault::transient("MongoDB sent the checkpoint without its own time")),
        }
    }

    /// Says whether the document matched `condition`.
    pub(crate) async fn update(
        &self,
        verb: &str,
        mut condition: Document,
        change: impl Into<UpdateModifications>,
    ) -> Result<bool, Fault> {
        condition.insert("_id", &self.key);
        let result = self.call(verb, async |all| all.update_one(condition, change).await);
        Ok(result.await?.matched_count > 0)
    }

    /// Runs `stages` on the document, or on a new one, unless our part differs from what was
    /// `seen`. Each renewal alters that part, so a lease that was seen to have ended still has.
    pub(crate) async fn compare_and_swap(
        &self,
        verb: &str,
        seen: Option<&Stored>,
        stages: Vec<Document>,
    ) -> Result<bool, Fault> {
        let ours = seen.and_then(|stored| stored.document.get("dispatcherd"));
        let unchanged = ours.map_or(doc! { "$exists": false }, |ours| doc! { "$eq": ours });
        let condition = doc! { "_id": &self.key, "dispatcherd": unchanged };
        let result = self.call(verb, async |collection| {
            collection.update_one(condition, stages).upsert(seen.is_none()).await
        });
        match result.await {
            Ok(result) => Ok(result.matched_count > 0 || result.upserted_id.is_some()),
            // Another instance has created the document, unless the index is not that of `_id`.
            Err(error) if error.code() == Some(DUPLICATE_KEY) => {
                if self.read().await?.is_some() {
                    return Ok(false);
                }
                Err(self.unfit(&format!("has a unique index that refuses it: {}", error.cause())))
            }
            Err(error) if error.code() == Some(SHARD_KEY_NOT_FOUND) => {
                Err(self.unfit("is sharded by another key than _id"))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) async fn server_time(&self) -> Result<DateTime, Fault> {
        let hello = self.link.call("read the server's clock", CALL_LIMIT, async |client| {
            let hello = client.database("admin").run_command(doc! { "isMaster": 1 }).await?;
            Ok(*hello.get_datetime("localTime")?)
        });
        Ok(hello.await?)
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the checkpoint {:?} in {}.{}", self.key, self.database, self.collection)
    }
}
