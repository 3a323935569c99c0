//! The calls to the server, all on the primary and with majority concern for writes.

use std::time::Duration;

use bson::{Bson, DateTime, Document, RawDocumentBuf, Utf8Lossy, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::codes::DUPLICATE_KEY;
use dispatcher_mongo_link::{LinkError, MongoLink, durable_database};
use futures_util::TryStreamExt;
use mongodb::Collection;
use mongodb::options::UpdateModifications;

use crate::checkpoint::Stored;

/// The collection of the instances, beside the checkpoints of a central state.
pub(crate) const INSTANCES: &str = "instances";
const CALL_LIMIT: Duration = Duration::from_secs(5);
/// Shorter than the call's limit, so that a lost majority is reported as such.
const MAJORITY_LIMIT: Duration = Duration::from_secs(4);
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

    pub(crate) fn namespace(&self) -> String {
        format!("{}.{}", self.database, self.collection)
    }

    /// `cause` is the end of a sentence that begins with the collection.
    pub(crate) fn unfit(&self, cause: &str) -> Fault {
        Fault::fatal(format!("{} cannot hold the feed's state: it {cause}", self.namespace()))
            .with_fix(
                "set resume_collection (in queryd, state_collection) to an ordinary collection, \
                 and copy any checkpoint there",
            )
            .with_summary("its checkpoint's collection is unfit")
    }

    pub(crate) async fn call<T, F: Future<Output = mongodb::error::Result<T>>>(
        &self,
        verb: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, LinkError> {
        let namespace = self.namespace();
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
                let mut stored = Stored { document, now, holder_expiry: None };
                if let Some(id) = stored.shared_holder() {
                    let (instances, expiry) = (self.instances(), doc! { "expiresAt": 1 });
                    let found = instances.find_all("read the lease", doc! { "_id": id }, expiry);
                    let found = found.await?.pop();
                    stored.holder_expiry =
                        found.and_then(|it| it.get_datetime("expiresAt").ok().copied());
                }
                Ok(Some(stored))
            }
            _ => Err(Fault::transient("MongoDB sent the checkpoint without its own time")),
        }
    }

    /// Who holds the lease on `stored`. After `None`, only a write to that document can give it an owner.
    pub(crate) async fn owner_of(&self, stored: Option<&Stored>) -> Result<Option<String>, Fault> {
        let Some(stored) = stored else { return Ok(None) };
        if let Some((owner, _)) = stored.live_lease() {
            return Ok(Some(owner.to_owned()));
        }
        match stored.shared_holder().filter(|_| stored.holder_expiry.is_some()) {
            Some(id) if !self.instances().end_instance(id).await? => {
                Ok(stored.last_owner().map(str::to_owned))
            }
            _ => Ok(None),
        }
    }

    /// Deletes an instance's document from this collection if it has expired, so that no late
    /// renewal can succeed. It says whether the document has gone.
    pub(crate) async fn end_instance(&self, id: &str) -> Result<bool, Fault> {
        let verb = "end an expired lease";
        let expired = doc! { "_id": id, "renewals": { "$exists": true }, "$expr": { "$lte": ["$expiresAt", "$$NOW"] } };
        Ok(self.delete(verb, expired).await?
            || self.find_all(verb, doc! { "_id": id }, doc! { "_id": 1 }).await?.is_empty())
    }

    /// An empty `projection` gives whole documents.
    pub(crate) async fn find_all(
        &self,
        verb: &str,
        filter: Document,
        projection: Document,
    ) -> Result<Vec<Document>, Fault> {
        let found = self.call(verb, async |all| {
            all.find(filter).projection(projection).batch_size(10_000).await?.try_collect().await
        });
        Ok(found.await?)
    }

    /// Says whether any document matched.
    pub(crate) async fn delete(&self, verb: &str, filter: Document) -> Result<bool, Fault> {
        let result = self.call(verb, async |all| all.delete_many(filter).await).await;
        let needed = format!("the action remove on {}", self.namespace());
        Ok(result.map_err(|error| error.needing(&needed))?.deleted_count > 0)
    }

    pub(crate) async fn upsert(
        &self,
        verb: &str,
        change: impl Into<UpdateModifications>,
    ) -> Result<(), Fault> {
        let id = doc! { "_id": &self.key };
        let result = self.call(verb, async |all| all.update_one(id, change).upsert(true).await);
        Ok(result.await.map(drop)?)
    }

    fn instances(&self) -> Self {
        Self { collection: INSTANCES.to_owned(), ..self.clone() }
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
        write!(f, "the checkpoint {:?} in {}", self.key, self.namespace())
    }
}
