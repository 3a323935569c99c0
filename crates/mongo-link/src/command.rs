//! Commands that have one reply, run on the primary.

use std::time::Duration;

use bson::{Bson, Document, doc};
use mongodb::Client;
use mongodb::options::ReadPreference;

use crate::{LinkError, MongoLink};

pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

impl MongoLink {
    /// The first result of a `find` command.
    pub async fn find_one(
        &self,
        action: &str,
        database: &str,
        mut find: Document,
    ) -> Result<Option<Document>, LinkError> {
        find.extend(doc! { "limit": 1, "singleBatch": true });
        self.first_of(action, database, find).await
    }

    /// The first result of a command whose cursor has one at most.
    pub async fn first_of(
        &self,
        action: &str,
        database: &str,
        command: Document,
    ) -> Result<Option<Document>, LinkError> {
        let reply = self.probe(action, database, command).await?;
        Ok(first_batch(&reply).next().cloned())
    }

    /// Runs a command that answers at once, on the primary.
    pub async fn probe(
        &self,
        action: &str,
        database: &str,
        command: Document,
    ) -> Result<Document, LinkError> {
        self.run_on_primary(action, PROBE_TIMEOUT, database, command).await
    }

    pub(crate) async fn run_on_primary(
        &self,
        action: &str,
        limit: Duration,
        database: &str,
        command: Document,
    ) -> Result<Document, LinkError> {
        let run = async |client: Client| {
            let database = client.database(database);
            database.run_command(command).selection_criteria(ReadPreference::Primary.into()).await
        };
        self.call(action, limit, run).await
    }
}

/// The documents in the reply that opens a cursor. Any other reply has none.
pub fn first_batch(reply: &Document) -> impl Iterator<Item = &Document> {
    let batch = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch"));
    batch.into_iter().flatten().filter_map(Bson::as_document)
}
