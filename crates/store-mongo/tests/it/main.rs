//! The store against a real MongoDB.
#![cfg(test)]

mod fitness;
mod format;
mod leases;
mod node;
mod privileges;
mod quarantine;

use bson::{Document, RawDocumentBuf, doc};
use dispatcher_store_mongo::MongoStore;
use dispatcher_testkit::Mongo;
use mongodb::{Collection, Database};

/// A new database, with one feed's checkpoint in the default location.
struct Site(Database);

impl Site {
    async fn new() -> Self {
        Self(Mongo::shared().await.database("store").await)
    }

    fn store(&self) -> MongoStore {
        MongoStore::new(self.0.client().clone(), self.0.name()).feed("commits", "events")
    }

    fn checkpoints(&self) -> Collection<Document> {
        self.0.collection("tw_dispatcher_state")
    }

    async fn document(&self) -> Document {
        self.checkpoints().find_one(doc! {}).await.unwrap().unwrap()
    }

    async fn bytes(&self) -> RawDocumentBuf {
        self.checkpoints().clone_with_type().find_one(doc! {}).await.unwrap().unwrap()
    }

    /// Writes as the Node tool does.
    async fn set(&self, fields: Document) {
        let checkpoints = self.checkpoints();
        let id = doc! { "_id": "dispatcher_resume" };
        checkpoints.update_one(id, doc! { "$set": fields }).upsert(true).await.unwrap();
    }

    async fn clear(&self) {
        self.checkpoints().delete_many(doc! {}).await.unwrap();
    }
}
