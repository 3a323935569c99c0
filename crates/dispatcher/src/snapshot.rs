//! Asks a feed of changes for a snapshot.

use dispatcher_core::bson::oid::ObjectId;
use dispatcher_core::{Fault, SnapshotRequest};

use crate::adapters::StoredCheckpoint;
use crate::feed::Feed;

impl Feed {
    /// Has the feed send the documents of one collection, or with `None` of all that it watches. A
    /// running feed begins within seconds, and any other at its next start. It returns the
    /// checkpoint, which tells whether the feed runs.
    pub async fn request_snapshot(
        &self,
        collection: Option<&str>,
    ) -> Result<StoredCheckpoint, Fault> {
        self.store_request(collection).await.map_err(|fault| self.named(fault))
    }

    async fn store_request(&self, collection: Option<&str>) -> Result<StoredCheckpoint, Fault> {
        if !self.publishes_changes() {
            return Err(Fault::config("only a feed of changes has snapshots").with_fix(
                "to send stored commits or outbox documents again, run `dispatcherd replay`",
            ));
        }
        if let Some(name) = collection {
            self.require_watched(name).await?;
        }
        let mut store = self.new_store();
        let saved = store.inspect().await?;
        if saved.state.clone()?.is_none() {
            return Err(Fault::fatal("it has no checkpoint, since it has never run")
                .with_fix("start the feed, which begins with a snapshot unless start = \"now\""));
        }
        let request = SnapshotRequest {
            id: ObjectId::new().to_hex(),
            collection: collection.map(str::to_owned),
        };
        store.request_snapshot(&request).await.map(|()| saved)
    }

    async fn require_watched(&self, name: &str) -> Result<(), Fault> {
        if !self.watches(name) {
            return Err(Fault::config(format!("it does not watch the collection {name:?}"))
                .with_fix(
                    "give one collection's name, without its database, or leave --collection out",
                ));
        }
        // The markers of a misspelt name would match no queue, and hold the feed up.
        let database = &self.keys.database;
        self.mongo.require_collection(database, name).await?;
        match self
            .mongo
            .missing_collection(database, name)
            .await
            .filter(|_| self.one_collection().is_none())
        {
            Some(why) => {
                Err(Fault::config(why).with_fix("correct the name, or leave --collection out"))
            }
            None => Ok(()),
        }
    }
}
