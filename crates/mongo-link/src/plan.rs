//! Query plans. They show a user who may only read what the catalog shows to an administrator.

use std::time::Duration;

use bson::{Bson, Document, Timestamp, doc};
use dispatcher_core::ClusterTime;

use crate::codes::NAMESPACE_NOT_FOUND;
use crate::{LinkError, MongoLink, whole_number};

/// Enough to read a whole oplog.
const EXECUTION_TIMEOUT: Duration = Duration::from_secs(1800);

/// The reply to `explain`. Its layout differs by version and behind `mongos`, so it is searched.
#[derive(Debug, Default)]
pub struct Plan(Document);

impl MongoLink {
    /// Plans a `find` or an `aggregate`, and does not run it.
    pub async fn explain(
        &self,
        action: &str,
        database: &str,
        command: Document,
    ) -> Result<Plan, LinkError> {
        self.plan(action, database, doc! { "explain": command, "verbosity": "queryPlanner" }).await
    }

    /// Like [`explain`](Self::explain), with the indexes that the collection had at `time`.
    pub async fn explain_at(
        &self,
        action: &str,
        database: &str,
        command: Document,
        time: ClusterTime,
    ) -> Result<Plan, LinkError> {
        // The server ignores a read concern inside the explained command.
        let concern = doc! { "level": "snapshot", "atClusterTime": Timestamp::from(time) };
        let explain =
            doc! { "explain": command, "verbosity": "queryPlanner", "readConcern": concern };
        self.plan(action, database, explain).await
    }

    async fn plan(
        &self,
        action: &str,
        database: &str,
        explain: Document,
    ) -> Result<Plan, LinkError> {
        match self.probe(action, database, explain).await {
            // Before 8.0, a router has no plan for a database that does not exist.
            Err(error) if error.code() == Some(NAMESPACE_NOT_FOUND) => Ok(Plan::default()),
            reply => reply.map(Plan),
        }
    }

    /// Runs a `find` or an `aggregate` to its end, and gives how many documents it looked at.
    pub async fn count_examined(
        &self,
        action: &str,
        database: &str,
        command: Document,
    ) -> Result<i64, LinkError> {
        let explain = doc! { "explain": command, "verbosity": "executionStats" };
        let reply = self.run_on_primary(action, EXECUTION_TIMEOUT, database, explain).await?;
        let parts = documents(&reply, |_| true).into_iter();
        Ok(parts.filter_map(|part| whole_number(part.get("totalDocsExamined")?)).sum())
    }
}

impl From<Document> for Plan {
    fn from(explained: Document) -> Self {
        Self(explained)
    }
}

impl Plan {
    /// Every stage of this name, such as `IXSCAN`.
    pub fn stages(&self, name: &str) -> Vec<&Document> {
        stages(&self.0, name)
    }

    /// The collation of a `find`, which is the collection's unless it names one. `None` is the
    /// simple one.
    pub fn collation(&self) -> Option<&Document> {
        let planners = documents(&self.0, |part| part.contains_key("winningPlan"));
        planners.into_iter().find_map(|planner| planner.get_document("collation").ok())
    }

    /// The shards that an `aggregate` would run on.
    pub fn shards(&self) -> Vec<String> {
        self.0.get_document("shards").into_iter().flat_map(Document::keys).cloned().collect()
    }

    /// The shards on which a `find` would read a collection that exists.
    pub fn shards_with_data(&self) -> Vec<String> {
        let has_data = |shard: &&Document| stages(shard, "EOF").is_empty();
        let shards = documents(&self.0, |part| part.contains_key("shardName"));
        let names = shards.into_iter().filter(has_data).map(|shard| shard.get_str("shardName"));
        names.flatten().map(str::to_owned).collect()
    }
}

fn stages<'a>(plan: &'a Document, name: &str) -> Vec<&'a Document> {
    documents(plan, |part| part.get_str("stage").is_ok_and(|stage| stage == name))
}

/// The documents that pass `test`, at any depth.
fn documents(root: &Document, test: impl Fn(&Document) -> bool) -> Vec<&Document> {
    let (mut found, mut unvisited) = (Vec::new(), vec![root]);
    while let Some(document) = unvisited.pop() {
        found.extend(test(document).then_some(document));
        for value in document.values() {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            unvisited.extend(items.iter().filter_map(Bson::as_document));
        }
    }
    found
}
