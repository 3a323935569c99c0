//! What a deployment says about itself.

use std::sync::Arc;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_core::{ClusterTime, Fault, Position};
use mongodb::Client;
use mongodb::options::ReadPreference;

use crate::{LinkError, MongoLink};

const PROBE_TIME: Duration = Duration::from_secs(10);
/// Not authorized, no such command, not supported, and Atlas's refusal.
const REFUSALS: [i32; 4] = [13, 59, 115, 8000];
const MOST_SUGGESTIONS: usize = 3;

/// A replica set or a sharded cluster, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Deployment {
    /// Whether it is reached through `mongos`.
    pub sharded: bool,
    /// Its logical clock.
    pub time: ClusterTime,
    /// Its name, then `/` and its unique id if the user may read that.
    pub origin: Arc<str>,
}

impl Deployment {
    /// Whether this reply to `hello` is a lone server's. A member that is starting, or out of its
    /// set, has no name for the set, and says `isreplicaset` instead.
    pub fn is_standalone(hello: &Document) -> bool {
        !hello.contains_key("setName") && !hello.contains_key("isreplicaset") && !is_router(hello)
    }

    /// Proves, where it can, that `position` is not of this deployment's history.
    pub fn recognize(&self, position: &Position) -> Result<(), Fault> {
        if let Some(origin) =
            position.origin.as_deref().filter(|origin| !same_origin(origin, &self.origin))
        {
            return Err(Fault::position_lost(format!(
                "the position is from {origin}, and this is {}",
                self.origin
            )));
        }
        // A position can be one step ahead of the clock, and never a whole second.
        if position.time.seconds > self.time.seconds {
            return Err(Fault::position_lost("the position is later than the server's history"));
        }
        Ok(())
    }
}

fn is_router(hello: &Document) -> bool {
    hello.get_str("msg").is_ok_and(|kind| kind == "isdbgrid")
}

#[doc(hidden)]
impl MongoLink {
    /// Asks the primary. A standalone server is a fatal fault.
    pub async fn deployment(&self) -> Result<Deployment, Fault> {
        let action = "read the replica set's state";
        let hello = self.probe(action, "admin", doc! { "isMaster": 1 }).await?;
        let sharded = is_router(&hello);
        let name = match hello.get_str("setName") {
            Ok(name) => name,
            Err(_) if sharded => "a sharded cluster",
            Err(_) if Deployment::is_standalone(&hello) => {
                return Err(LinkError::standalone(action).into());
            }
            Err(_) => {
                let why = format!("cannot {action}: the server has no replica set config yet");
                return Err(Fault::transient(why).with_fix(
                    "if this lasts, run rs.status() on it, or rs.initiate() if it is new",
                ));
            }
        };
        let clock =
            hello.get_document("$clusterTime").and_then(|clock| clock.get_timestamp("clusterTime"));
        let time = clock.or_else(|_| hello.get_timestamp("operationTime"));
        let time = time.map_err(|why| LinkError::unreadable(action, &why))?.into();
        let id = if sharded {
            let version =
                unless_refused(self.first(action, "config", doc! { "find": "version" }).await)?;
            version.flatten().and_then(|version| version.get_object_id("clusterId").ok())
        } else {
            let config =
                unless_refused(self.probe(action, "admin", doc! { "replSetGetConfig": 1 }).await)?;
            config.and_then(|reply| {
                reply
                    .get_document("config")
                    .ok()?
                    .get_document("settings")
                    .ok()?
                    .get_object_id("replicaSetId")
                    .ok()
            })
        };
        Ok(Deployment {
            sharded,
            time,
            origin: id.map_or_else(|| name.into(), |id| format!("{name}/{id}").into()),
        })
    }

    /// The time of the oldest oplog entry.
    pub async fn oplog_start(&self) -> Result<ClusterTime, LinkError> {
        let action = crate::oplog::ACTION;
        let find =
            doc! { "find": "oplog.rs", "sort": { "$natural": 1 }, "projection": { "ts": 1 } };
        let entry = self.first(action, "local", find).await;
        let entry = entry
            .map_err(|error| error.needing("the action find on local.oplog.rs"))?
            .unwrap_or_default();
        Ok(entry.get_timestamp("ts").map_err(|why| LinkError::unreadable(action, &why))?.into())
    }

    /// Proves, if the user may read the oplog, that it begins after `time`.
    pub async fn check_oplog_reaches(&self, time: ClusterTime) -> Result<(), Fault> {
        match unless_refused(self.oplog_start().await)? {
            Some(start) if start > time => {
                Err(Fault::position_lost("the oplog no longer reaches back to the position"))
            }
            _ => Ok(()),
        }
    }

    /// A warning with similar names, if the collection is known not to exist.
    pub async fn missing_collection(&self, database: &str, collection: &str) -> Option<String> {
        let list = async |client: Client| {
            client.database(database).list_collection_names().authorized_collections(true).await
        };
        let mut names = self.call("list the collections", PROBE_TIME, list).await.ok()?;
        if names.iter().any(|name| name == collection) {
            return None;
        }
        let likeness =
            |name: &String| strsim::jaro_winkler(&name.to_lowercase(), &collection.to_lowercase());
        names.retain(|name| likeness(name) > 0.7);
        names.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
        names.truncate(MOST_SUGGESTIONS);
        let similar = if names.is_empty() {
            String::new()
        } else {
            format!("; similar names: {}", names.join(", "))
        };
        Some(format!("the collection {database}.{collection} does not exist yet{similar}"))
    }

    async fn first(
        &self,
        action: &str,
        database: &str,
        mut find: Document,
    ) -> Result<Option<Document>, LinkError> {
        find.extend(doc! { "limit": 1, "singleBatch": true });
        let reply = self.probe(action, database, find).await?;
        let batch = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch"));
        Ok(batch.ok().and_then(|batch| batch.first()?.as_document().cloned()))
    }

    async fn probe(
        &self,
        action: &str,
        database: &str,
        command: Document,
    ) -> Result<Document, LinkError> {
        let run = async |client: Client| {
            client
                .database(database)
                .run_command(command)
                .selection_criteria(ReadPreference::Primary.into())
                .await
        };
        self.call(action, PROBE_TIME, run).await
    }
}

/// Running needs few privileges, so a probe that is refused has no answer, and is no failure.
fn unless_refused<T>(result: Result<T, LinkError>) -> Result<Option<T>, LinkError> {
    match result {
        Err(error) if error.code().is_some_and(|code| REFUSALS.contains(&code)) => Ok(None),
        result => result.map(Some),
    }
}

/// Either side may lack the id.
fn same_origin(a: &str, b: &str) -> bool {
    a.split('/').zip(b.split('/')).all(|(a, b)| a == b)
}

#[cfg(test)]
mod tests {
    use dispatcher_core::Point;

    use super::*;

    fn recognized(origin: Option<&str>, seconds: u32) -> bool {
        let time = ClusterTime { seconds: 100, increment: 1 };
        let mut position = Position::new(ClusterTime { seconds, increment: 2 }, Point::Before);
        position.origin = origin.map(Into::into);
        Deployment { sharded: false, time, origin: "rs0/aa".into() }.recognize(&position).is_ok()
    }

    #[test]
    fn only_a_name_or_an_id_that_differs_is_proof_of_another_history() {
        assert!(
            recognized(None, 100)
                && recognized(Some("rs0"), 100)
                && recognized(Some("rs0/aa"), 100)
        );
        assert!(!recognized(Some("rs1"), 100) && !recognized(Some("rs0/bb"), 100));
    }

    #[test]
    fn a_position_from_the_future_is_lost() {
        assert!(!recognized(None, 101));
    }
}
