//! What a deployment says about itself.

use std::sync::{Arc, OnceLock};

use bson::oid::ObjectId;
use bson::{Document, doc};
use dispatcher_core::{ClusterTime, Fault, Position, StorageOrder};
use mongodb::Client;
use mongodb::options::SelectionCriteria;

use crate::command::PROBE_TIMEOUT;
use crate::managed::is_router;
use crate::{LinkError, MongoLink, product};

const WIRE_VERSION_6: i32 = 17;
/// A bad value, a parse failure, invalid options, a field outside the stable API, an unknown field.
const UNSUPPORTED_FIELD: [i32; 5] = [2, 9, 72, 323, 40415];

/// A replica set or a sharded cluster, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Deployment {
    /// Whether it is reached through `mongos`.
    pub sharded: bool,
    /// Whether it is older than MongoDB 6.0.
    pub is_outdated: bool,
    /// Its logical clock.
    pub time: ClusterTime,
    /// Its name, then `/` and its unique id if the server tells that.
    pub origin: Arc<str>,
    /// The replica set's election term, which rises with each election and each restart of the
    /// primary. `mongos` does not tell it.
    pub term: Option<i64>,
    /// The replica set's id, which `rs.initiate()` makes, and which holds that moment's time.
    set_id: Option<ObjectId>,
}

impl Deployment {
    /// Whether this reply to `hello` is a standalone server's. A member that is starting, or out of its
    /// set, has no name for the set, and says `isreplicaset` instead.
    pub fn is_standalone(hello: &Document) -> bool {
        !hello.contains_key("setName") && !hello.contains_key("isreplicaset") && !is_router(hello)
    }

    /// Whether the data that `position` belongs to has been restored from a dump: either `position`
    /// names another deployment, or it records an earlier restore.
    pub fn is_restored_since(&self, position: &Position) -> bool {
        position.history.storage_order == Some(StorageOrder::Restored)
            || !self.has_origin_of(position)
    }

    /// Whether `position` names this deployment, or none.
    fn has_origin_of(&self, position: &Position) -> bool {
        position.origin.as_deref().is_none_or(|origin| same_origin(origin, &self.origin))
    }

    /// Proves, where it can, that `position` is not of this deployment's history.
    pub fn recognize(&self, position: &Position) -> Result<(), Fault> {
        if let Some(origin) = position.origin.as_deref().filter(|_| !self.has_origin_of(position)) {
            return Err(Fault::position_lost(format!(
                "the position is from {origin}, and this is {}",
                self.origin
            )));
        }
        let initiated = self.set_id.map(|id| ClusterTime::of_datetime(id.timestamp()));
        let has_id = position.origin.as_deref().is_some_and(|origin| origin.contains('/'));
        if !has_id && initiated.is_some_and(|initiated| position.time < initiated) {
            return Err(Fault::position_lost("the position is older than the replica set"));
        }
        // A position can be one step ahead of the clock, and never a whole second.
        if position.time.seconds > self.time.seconds {
            return Err(Fault::position_lost("the position is later than the server's history"));
        }
        Ok(())
    }
}

/// A primary's `electionId` ends with its term.
fn term(hello: &Document) -> Option<i64> {
    Some(i64::from_be_bytes(*hello.get_object_id("electionId").ok()?.bytes().last_chunk()?))
}

fn clock(hello: &Document) -> bson::error::Result<bson::Timestamp> {
    let time =
        hello.get_document("$clusterTime").and_then(|time| time.get_timestamp("clusterTime"));
    time.or_else(|_| hello.get_timestamp("operationTime"))
}

impl MongoLink {
    /// Asks the primary for the state of its deployment. A standalone server, a single shard and
    /// a product other than MongoDB are fatal faults.
    pub async fn deployment(&self) -> Result<Deployment, Fault> {
        let action = "read the replica set's state";
        let hello = self.hello(action).await?;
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
                    "if this lasts, run rs.status() on that server in mongosh, or rs.initiate() \
                     if the server is new",
                ));
            }
        };
        let time = clock(&hello).map_err(|why| LinkError::unreadable(action, &why))?.into();
        let id = if sharded {
            let version =
                unless_refused(self.find_one(action, "config", doc! { "find": "version" }).await)?;
            version.flatten().and_then(|version| version.get_object_id("clusterId").ok())
        } else {
            self.replica_set_id(action).await.map_err(LinkError::into_read_fault)?
        };
        Ok(Deployment {
            term: term(&hello),
            set_id: id.filter(|_| !sharded),
            sharded,
            is_outdated: hello.get_i32("maxWireVersion").is_ok_and(|wire| wire < WIRE_VERSION_6),
            time,
            origin: id.map_or_else(|| name.into(), |id| format!("{name}/{id}").into()),
        })
    }

    /// Fails unless a restore of this replica set would be noticed: by its id, or else by the start
    /// of its oplog.
    pub async fn require_identity(&self, deployment: &Deployment) -> Result<(), Fault> {
        let is_known = deployment.sharded || deployment.set_id.is_some();
        if is_known || unless_refused(self.oplog_start().await)?.is_some() {
            return Ok(());
        }
        Err(Fault::fatal(
            "MongoDB does not tell this user the replica set's id, so a restore would go unnoticed",
        )
        .with_fix("grant the MongoDB user the action replSetGetConfig on the cluster")
        .with_summary("the MongoDB user lacks a privilege"))
    }

    /// The time of the oldest oplog entry.
    pub async fn oplog_start(&self) -> Result<ClusterTime, LinkError> {
        let action = crate::oplog::ACTION;
        let find =
            doc! { "find": "oplog.rs", "sort": { "$natural": 1 }, "projection": { "ts": 1 } };
        let entry = self.find_one(action, "local", find).await;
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

    /// Fails if the server is another product, or one shard of a cluster.
    pub async fn require_mongodb(&self) -> Result<(), Fault> {
        self.hello("read the replica set's state").await.map(drop)
    }

    /// The reply to `hello`, from a server that is MongoDB itself and has all of the data.
    async fn hello(&self, action: &str) -> Result<Document, Fault> {
        let hello = self.probe(action, "admin", doc! { "isMaster": 1 }).await;
        let hello = hello.map_err(LinkError::into_read_fault)?;
        let address = &match hello.get_str("me") {
            Ok(address) => address.to_owned(),
            Err(_) => self.server_address(action).await.map_err(LinkError::into_read_fault)?,
        };
        let mut product = product::by_hello(address, &hello);
        if product.is_none() && !hello.contains_key("$clusterTime") {
            let build = self.probe(action, "admin", doc! { "buildInfo": 1 }).await;
            // MongoDB has no clock while it starts, but always has a topology version.
            let is_other = !hello.contains_key("topologyVersion") && clock(&hello).is_err();
            product = product::by_build(&build.unwrap_or_default())
                .or(is_other.then_some("a product that only emulates MongoDB"));
        }
        if let Some(product) = product {
            return Err(product::refusal(address, product));
        }
        if self.is_shard(action, &hello).await? {
            return Err(Fault::fatal(format!(
                "the server {address} is part of a sharded cluster, and has only a part of its writes"
            ))
            .with_fix("name the cluster's mongos routers in the MongoDB URI")
            .with_summary("it is connected to one shard of a cluster"));
        }
        Ok(hello)
    }

    /// Whether the server has joined a cluster, if the user may know. A cluster's own users cannot
    /// log in to a shard at all.
    async fn is_shard(&self, action: &str, hello: &Document) -> Result<bool, LinkError> {
        // Only a server that was started as a shard says this, so no other is asked.
        if is_router(hello) || !hello.contains_key("isImplicitDefaultMajorityWC") {
            return Ok(false);
        }
        let state = unless_refused(self.probe(action, "admin", doc! { "shardingState": 1 }).await)?;
        Ok(state.is_some_and(|state| state.get_bool("enabled").unwrap_or(false)))
    }

    /// The `host:port` of a server. The driver tells that only to the code that selects one.
    async fn server_address(&self, action: &str) -> Result<String, LinkError> {
        let address = Arc::new(OnceLock::new());
        let seen = Arc::clone(&address);
        let any = SelectionCriteria::Predicate(Arc::new(move |server| {
            seen.get_or_init(|| server.address().to_string());
            true
        }));
        let ping = async |client: Client| {
            client.database("admin").run_command(doc! { "ping": 1 }).selection_criteria(any).await
        };
        self.call(action, PROBE_TIMEOUT, ping).await?;
        Ok(address.get().cloned().unwrap_or_default())
    }

    async fn replica_set_id(&self, action: &str) -> Result<Option<ObjectId>, LinkError> {
        // Any user's reply carries the replication metadata on request, but a proxy may drop it.
        let ping = doc! { "ping": 1, "$replData": 1 };
        let reply = match self.probe(action, "admin", ping).await {
            Err(error) if error.code().is_some_and(|code| UNSUPPORTED_FIELD.contains(&code)) => {
                Document::new()
            }
            reply => unless_refused(reply)?.unwrap_or_default(),
        };
        let id = |holder: &Document| holder.get_object_id("replicaSetId").ok();
        if let Some(id) = reply.get_document("$replData").ok().and_then(id) {
            return Ok(Some(id));
        }
        let reply =
            unless_refused(self.probe(action, "admin", doc! { "replSetGetConfig": 1 }).await)?;
        Ok(reply.and_then(|reply| {
            id(reply.get_document("config").ok()?.get_document("settings").ok()?)
        }))
    }
}

/// A probe that is refused has no answer. The caller must find its proof in another way.
fn unless_refused<T>(result: Result<T, LinkError>) -> Result<Option<T>, LinkError> {
    match result {
        Err(error) if error.is_refusal() => Ok(None),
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
        let set_id = Some(ObjectId::from_parts(50, [0; 5], [0; 3]));
        let deployment = Deployment {
            sharded: false,
            is_outdated: false,
            time,
            origin: "rs0/aa".into(),
            term: None,
            set_id,
        };
        deployment.recognize(&position).is_ok()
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
    fn a_position_with_no_id_is_lost_if_it_is_older_than_the_replica_set() {
        assert!(!recognized(None, 49) && !recognized(Some("rs0"), 49) && recognized(None, 50));
    }

    #[test]
    fn a_position_from_the_future_is_lost() {
        assert!(!recognized(None, 101));
    }
}
