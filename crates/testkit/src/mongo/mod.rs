//! Real MongoDB deployments.

mod deploy;
mod maintenance;
mod operations;

use std::time::Duration;

use bson::{Binary, Document, Timestamp, doc, spec::BinarySubtype};
use futures_util::future::join_all;
use mongodb::options::{ConnectionString, HostInfo, WriteConcern};
use mongodb::{Client, Database};
use tokio::sync::OnceCell;

pub use self::deploy::MongoOptions;
use crate::programs::variable;
use crate::server::{Server, cpu_time, owned};
use crate::{Authority, Proxy, Scratch, Signal, eventually, unique};

/// The environment variable that names a replica set for the tests to share.
pub const MONGODB_URI_VARIABLE: &str = "DISPATCHER_TEST_MONGODB_URI";

/// A MongoDB deployment. One that a test has started ends when it is dropped.
pub struct Mongo {
    uri: String,
    shared: bool,
    /// The members of the replica set, an arbiter last; when sharded, the router and then the rest.
    servers: Vec<Server>,
    authority: Option<Authority>,
    _folder: Option<Scratch>,
}

impl Mongo {
    /// The replica set that tests share, with test commands on. Use unique names, and no faults.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Mongo> = OnceCell::const_new();
        let find = async || match variable(MONGODB_URI_VARIABLE) {
            Some(uri) => {
                Self { uri, shared: true, servers: vec![], authority: None, _folder: None }
            }
            None => Self { shared: true, ..Self::start(MongoOptions::new().test_commands()).await },
        };
        SHARED.get_or_init(find).await
    }

    /// Starts a deployment for one test, and waits until it takes writes.
    pub async fn start(options: MongoOptions) -> Self {
        let (uri, servers, authority, folder) = Box::pin(options.deploy()).await;
        Self { uri, shared: false, servers, authority, _folder: Some(folder) }
    }

    /// A URI with every right. It ends in options, so that more can follow after `&`.
    pub fn uri(&self) -> String {
        self.uri.clone()
    }

    /// The URI with another login, which the caller has percent-encoded.
    pub fn uri_as(&self, user: &str, password: &str) -> String {
        let (_, hosts, options) = self.uri_parts();
        format!("mongodb://{user}:{password}@{hosts}/?{options}")
    }

    /// The first server's `host:port`.
    pub fn address(&self) -> String {
        match ConnectionString::parse(&self.uri).expect("a MongoDB URI").host_info {
            HostInfo::HostIdentifiers(hosts) => hosts[0].to_string(),
            _ => panic!("{MONGODB_URI_VARIABLE} must name hosts, not a DNS record"),
        }
    }

    /// A new proxy for the first server. Connect with [`Self::uri_via`].
    pub fn proxy(&self) -> Proxy {
        Proxy::start(self.address())
    }

    /// A URI that goes through `proxy` alone, and does not discover the way round it.
    pub fn uri_via(&self, proxy: &Proxy) -> String {
        self.direct_uri(proxy.port())
    }

    /// A new client. It belongs to the caller's runtime.
    pub async fn client(&self) -> Client {
        Client::with_uri_str(&self.uri).await.expect("a MongoDB URI")
    }

    /// A database with a unique name that starts with `prefix`, on a new client.
    pub async fn database(&self, prefix: &str) -> Database {
        self.client().await.database(&unique(prefix))
    }

    /// Runs a command on the `admin` database.
    pub async fn admin(&self, command: Document) -> Document {
        let reply = self.client().await.database("admin").run_command(command.clone()).await;
        reply.unwrap_or_else(|error| panic!("{command} failed: {error}"))
    }

    /// The authority behind the certificates of a deployment with TLS.
    pub fn authority(&self) -> &Authority {
        self.authority.as_ref().expect("a deployment with TLS")
    }

    /// Waits for a primary and returns its index among the members.
    pub async fn primary(&self) -> usize {
        let admin = self.client().await.database("admin");
        eventually("a primary", async || {
            let hello = admin.run_command(doc! { "hello": 1 }).await.ok()?;
            hello.get_bool("isWritablePrimary").ok().filter(|writable| *writable)?;
            let Ok(me) = hello.get_str("me") else { return Some(0) };
            let is_me = |server: &Server| me.ends_with(&format!(":{}", server.port));
            Some(self.servers.iter().position(is_me).unwrap_or(0))
        })
        .await
    }

    /// Makes the primary step down, and waits until another member has taken over.
    pub async fn step_down(&self) {
        let old = self.primary().await;
        let uri = self.direct_uri(self.owned()[old].port);
        let admin = Client::with_uri_str(uri).await.expect("a MongoDB URI").database("admin");
        let command = doc! { "replSetStepDown": 10, "secondaryCatchUpPeriodSecs": 8 };
        eventually("another primary", async || {
            // It is refused while no secondary has caught up.
            let _ = admin.run_command(command.clone()).await;
            self.primary().await != old
        })
        .await;
    }

    /// Kills every server.
    pub async fn kill(&self) {
        join_all(self.owned().iter().map(|server| server.end(Signal::SIGKILL))).await;
    }

    /// Kills the servers that run, starts all of them on their data, and waits for a primary.
    pub async fn restart(&self) {
        self.kill().await;
        join_all(self.servers.iter().map(Server::start)).await;
        self.primary().await;
        // Until it has loaded its signing keys, a member refuses the times that clients have seen.
        eventually("a signed cluster time", async || {
            let hello = self.admin(doc! { "hello": 1 }).await;
            hello.contains_key("$clusterTime") || !hello.contains_key("setName")
        })
        .await;
    }

    /// Kills one member.
    pub async fn kill_node(&self, index: usize) {
        self.owned()[index].end(Signal::SIGKILL).await;
    }

    /// Starts a member again, and waits until it listens.
    pub async fn start_node(&self, index: usize) {
        self.owned()[index].start().await;
    }

    /// Suspends every server. Their connections stay open and silent.
    pub async fn freeze(&self) {
        join_all(self.owned().iter().map(|server| server.signal(Signal::SIGSTOP))).await;
    }

    /// Lets every server run again.
    pub async fn thaw(&self) {
        join_all(self.owned().iter().map(|server| server.signal(Signal::SIGCONT))).await;
    }

    /// Suspends one member.
    pub async fn freeze_node(&self, index: usize) {
        self.owned()[index].signal(Signal::SIGSTOP).await;
    }

    /// Lets one member run again.
    pub async fn thaw_node(&self, index: usize) {
        self.owned()[index].signal(Signal::SIGCONT).await;
    }

    /// The processor time that the members have used. It is unknown for a container.
    pub async fn cpu_time(&self) -> Option<Duration> {
        cpu_time(self.owned()).await
    }

    /// Writes to another database until every oplog entry that exists now is gone. On a sharded
    /// cluster it fills each shard's oplog with notes. Needs [`MongoOptions::small_oplog`].
    pub async fn roll_oplog(&self) {
        let is_shard = |server: &&Server| {
            server.argument("--replSet=").is_some_and(|set| set.contains("shard"))
        };
        let shards: Vec<&Server> = self.owned().iter().filter(is_shard).collect();
        if !shards.is_empty() {
            join_all(shards.into_iter().map(|shard| self.roll_shards_oplog(shard))).await;
            return;
        }
        let client = self.client().await;
        let filler = client.database("testkit").collection::<Document>("filler");
        let mark = oplog_end(&client, -1).await.expect("an oplog");
        let bytes = Binary { subtype: BinarySubtype::Generic, bytes: vec![0; 256 * 1024] };
        eventually("the oplog to roll", async || {
            let insert = filler.insert_one(doc! { "bytes": bytes.clone() });
            insert.write_concern(WriteConcern::majority()).await.expect("an insert");
            tokio::time::sleep(Duration::from_millis(50)).await;
            oplog_end(&client, 1).await.is_some_and(|oldest| oldest > mark)
        })
        .await;
    }

    async fn roll_shards_oplog(&self, shard: &Server) {
        let admin = self.admin_of(shard).await;
        let mark = oplog_end(admin.client(), -1).await.expect("an oplog");
        let note = doc! { "appendOplogNote": 1, "data": { "filler": "x".repeat(256 * 1024) } };
        eventually("a shard's oplog to roll", async || {
            admin.run_command(note.clone()).await.expect("an oplog note");
            tokio::time::sleep(Duration::from_millis(50)).await;
            oplog_end(admin.client(), 1).await.is_some_and(|oldest| oldest > mark)
        })
        .await;
    }

    async fn admin_of(&self, server: &Server) -> Database {
        let client = Client::with_uri_str(self.direct_uri(server.port)).await;
        client.expect("a MongoDB URI").database("admin")
    }

    fn owned(&self) -> &[Server] {
        owned(&self.servers, self.shared)
    }

    fn direct_uri(&self, port: u16) -> String {
        let (login, _, options) = self.uri_parts();
        let mut options: Vec<&str> = options.split('&').filter(|pair| !pair.is_empty()).collect();
        options.retain(|pair| !pair.starts_with("replicaSet=") && !pair.starts_with("directConn"));
        options.push("directConnection=true");
        format!("mongodb://{login}127.0.0.1:{port}/?{}", options.join("&"))
    }

    /// The login with its `@`, the hosts and the options.
    fn uri_parts(&self) -> (&str, &str, &str) {
        let rest = self.uri.strip_prefix("mongodb://").expect("a mongodb:// URI");
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let authority = rest.split('/').next().unwrap_or(rest);
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        (login, hosts, options)
    }
}

/// The time of the oldest (1) or the newest (-1) oplog entry.
async fn oplog_end(client: &Client, direction: i32) -> Option<Timestamp> {
    let oplog = client.database("local").collection::<Document>("oplog.rs");
    let entry = oplog.find_one(doc! {}).sort(doc! { "$natural": direction });
    entry.projection(doc! { "ts": 1 }).await.ok()??.get_timestamp("ts").ok()
}
