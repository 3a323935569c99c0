//! What an operator does to a deployment that changes its history: restores, and changes of shards.

use bson::{Document, doc};
use mongodb::Client;

use super::Mongo;
use crate::server::Server;
use crate::{Signal, eventually};

impl Mongo {
    /// Does to a replica set of one member what a restore from its files does: the data stays, and
    /// the set and its oplog begin anew. `name` is `rs`, `shard0` or `shard1`.
    pub async fn restore(&self, name: &str) {
        let member = self.member_of(name);
        // A killed member keeps its last writes only in the oplog.
        member.end(Signal::SIGTERM).await;
        let alone = member.without(&["--replSet", "--shardsvr", "--keyFile"]);
        alone.start().await;
        let uri = format!("mongodb://127.0.0.1:{}/?directConnection=true", member.port);
        let local = Client::with_uri_str(uri).await.expect("a MongoDB URI").database("local");
        local.drop().await.expect("a dropped oplog");
        alone.end(Signal::SIGTERM).await;

        member.start().await;
        self.initiate(name).await;
        let admin = self.admin_of(member).await;
        eventually("a cluster time", async || {
            admin.run_command(doc! { "hello": 1 }).await.ok()?.get("$clusterTime").map(drop)
        })
        .await;
    }

    /// Starts `shard1`'s replica set and adds it to a cluster with
    /// [`spare_shard`](super::MongoOptions::spare_shard).
    pub async fn add_spare_shard(&self) {
        self.initiate("shard1").await;
        let seed = format!("shard1/127.0.0.1:{}", self.member_of("shard1").port);
        self.admin(doc! { "addShard": seed, "name": "shard1" }).await;
    }

    /// The primary shard of a database, and the other shard.
    pub async fn shards_of(&self, database: &str) -> [&'static str; 2] {
        let databases = self.client().await.database("config").collection::<Document>("databases");
        let entry = databases.find_one(doc! { "_id": database }).await.expect("the databases");
        match entry.expect("a database").get_str("primary") {
            Ok("shard0") => ["shard0", "shard1"],
            _ => ["shard1", "shard0"],
        }
    }

    /// Removes a shard that is no database's primary, and waits until its chunks have gone.
    pub async fn remove_shard(&self, name: &str) {
        eventually("a shard to be removed", async || {
            let reply = self.admin(doc! { "removeShard": name }).await;
            if reply.get_str("state").is_ok_and(|state| state == "completed") {
                Ok(())
            } else {
                Err(reply)
            }
        })
        .await;
    }

    async fn initiate(&self, name: &str) {
        let member = self.member_of(name);
        let admin = self.admin_of(member).await;
        let host = format!("127.0.0.1:{}", member.port);
        let initiate =
            doc! { "replSetInitiate": { "_id": name, "members": [{ "_id": 0, "host": host }] } };
        eventually("a new replica set", async || admin.run_command(initiate.clone()).await).await;
        eventually("a primary", async || {
            let hello = admin.run_command(doc! { "hello": 1 }).await.ok()?;
            hello.get_bool("isWritablePrimary").ok()?.then_some(())
        })
        .await;
    }

    fn member_of(&self, name: &str) -> &Server {
        let is_member = |server: &&Server| server.argument("--replSet=") == Some(name);
        self.owned().iter().find(is_member).expect("a replica set of that name")
    }
}
