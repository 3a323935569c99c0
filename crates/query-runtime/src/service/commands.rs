//! How an operator's commands reach the active instance through the registry.
//!
//! A command raises the number `requested` in a document that the instance polls. The instance then
//! removes the queries that are marked, stores each query's statistics, and raises `done` to match.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::{MongoLink, whole_number};
use mongodb::options::ReturnDocument;
use tokio::time::{Instant, sleep};

use super::registry::{MAX_STATEMENTS, Registry};

const KEY: &str = "commands";
const FORMAT: i32 = 1;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_POLL: Duration = Duration::from_millis(50);

/// What [`Registry::remove`] has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Removal {
    /// How many queries had the name.
    pub queries: usize,
    /// Whether an instance has removed them. Otherwise the next instance to be active does so.
    pub is_done: bool,
}

impl Registry {
    /// Removes every query of this name, whoever owns it. Their clients get the reply `removed`.
    pub async fn remove(&self, mongo: &MongoLink, name: &str) -> Result<Removal, Fault> {
        let named = self.read_all(mongo).await?.into_iter().filter(|query| query.name == name);
        let keys = Vec::from_iter(named.map(|query| query.key));
        for batch in keys.chunks(MAX_STATEMENTS) {
            self.call(mongo, "remove a query", &self.collection, async |queries| {
                let mark = doc! { "$set": { "removed": true } };
                queries.update_many(doc! { "_id": { "$in": batch } }, mark).await
            })
            .await?;
        }
        let is_done = keys.is_empty() || self.ask(mongo).await?;
        Ok(Removal { queries: keys.len(), is_done })
    }

    /// Has the active instance store the statistics that [`Self::list`] gives, and says whether they
    /// are up to date. It waits for 5 seconds at most.
    pub async fn refresh_statistics(&self, mongo: &MongoLink) -> Result<bool, Fault> {
        let any = self.call(mongo, "read the queries", &self.collection, async |queries| {
            queries.find_one(doc! {}).await
        });
        Ok(any.await?.is_none() || self.ask(mongo).await?)
    }

    /// The number of the latest command, unless it has been carried out.
    pub(super) async fn open_command(&self, mongo: &MongoLink) -> Result<Option<i64>, Fault> {
        let stored = self.read_commands(mongo).await?;
        Ok(Some(number(&stored, "requested")).filter(|latest| *latest > number(&stored, "done")))
    }

    pub(super) async fn close_command(&self, mongo: &MongoLink, number: i64) -> Result<(), Fault> {
        let closed = self.call(mongo, "answer a command", &self.state_collection, async |state| {
            state.update_one(doc! { "_id": KEY }, doc! { "$max": { "done": number } }).await
        });
        Ok(closed.await.map(drop)?)
    }

    async fn ask(&self, mongo: &MongoLink) -> Result<bool, Fault> {
        let raised = self.call(mongo, "store a command", &self.state_collection, async |state| {
            let raise = doc! { "$set": { "format": FORMAT }, "$inc": { "requested": 1_i64 } };
            let update = state.find_one_and_update(doc! { "_id": KEY }, raise).upsert(true);
            update.return_document(ReturnDocument::After).await
        });
        let ours = number(&raised.await?.unwrap_or_default(), "requested");
        let is_active = self.lease(mongo).inspect().await?.owner.is_some();
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        while is_active && Instant::now() < deadline {
            sleep(ANSWER_POLL).await;
            if number(&self.read_commands(mongo).await?, "done") >= ours {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn read_commands(&self, mongo: &MongoLink) -> Result<Document, Fault> {
        let found = self.call(mongo, "read the commands", &self.state_collection, async |state| {
            state.find_one(doc! { "_id": KEY }).await
        });
        Ok(found.await?.unwrap_or_default())
    }
}

fn number(commands: &Document, field: &str) -> i64 {
    commands.get(field).and_then(whole_number).unwrap_or(0)
}
