//! Deletes an outbox's delivered documents.

use std::time::Duration;

use bson::{Bson, Document, doc};
use dispatcher_core::{Deleter, Fault};
use dispatcher_mongo_link::{MongoLink, Privilege, durable_database};
use mongodb::Client;

/// How long a deletion waits for a majority of the replica set.
const MAJORITY_WAIT: Duration = Duration::from_secs(20);
const CALL_LIMIT: Duration = Duration::from_secs(30);

/// A [`Deleter`] for one MongoDB collection.
#[derive(Debug)]
pub struct MongoDeleter {
    link: MongoLink,
    database: String,
    collection: String,
}

impl MongoDeleter {
    /// It asks the server nothing yet.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        Self { link: link.into(), database: database.to_owned(), collection: collection.to_owned() }
    }

    /// What the MongoDB user needs.
    pub fn privileges(database: &str, collection: &str) -> Vec<Privilege> {
        vec![Privilege::new(database, collection, &["remove"])]
    }
}

impl Deleter for MongoDeleter {
    async fn delete(&mut self, ids: &[Bson]) -> Result<(), Fault> {
        let Self { link, database, collection } = &*self;
        let delete = async |client: Client| {
            let database = durable_database(&client, database, Some(MAJORITY_WAIT));
            let outbox = database.collection::<Document>(collection);
            outbox.delete_many(doc! { "_id": { "$in": ids } }).await
        };
        let action = format!("delete delivered documents from {database}.{collection}");
        link.call(&action, CALL_LIMIT, delete).await.map(drop).map_err(|error| {
            error.needing(&format!("the action remove on {database}.{collection}")).into()
        })
    }
}
