//! Starts and joins the processes of a MongoDB deployment.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use bson::{Document, doc};
use futures_util::future::join_all;
use mongodb::{Client, Database};

use crate::programs::{Launch, MONGODB};
use crate::server::Server;
use crate::{Authority, Scratch, eventually, free_port, unique};

/// What to start. The default is a replica set of one member.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MongoOptions {
    shape: Shape,
    auth: bool,
    tls: bool,
    client_certificates: bool,
    spare_shard: bool,
    args: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Shape {
    #[default]
    Single,
    Standalone,
    Three,
    Arbiter,
    Sharded,
}

impl MongoOptions {
    /// A replica set of one member.
    pub fn new() -> Self {
        Self::default()
    }

    /// One server with no replica set, and so no oplog.
    pub fn standalone(self) -> Self {
        Self { shape: Shape::Standalone, ..self }
    }

    /// A replica set of three members that hold data.
    pub fn three_nodes(self) -> Self {
        Self { shape: Shape::Three, ..self }
    }

    /// A primary (0), a secondary (1) and an arbiter (2). Without the secondary there is no majority.
    pub fn arbiter(self) -> Self {
        Self { shape: Shape::Arbiter, ..self }
    }

    /// A router and two shards, `shard0` and `shard1`.
    pub fn sharded(self) -> Self {
        Self { shape: Shape::Sharded, ..self }
    }

    /// The same, but `shard1` joins only on [`Mongo::add_spare_shard`](crate::Mongo::add_spare_shard).
    pub fn spare_shard(self) -> Self {
        Self { spare_shard: true, ..self.sharded() }
    }

    /// An oplog of 1 MB, for [`Mongo::roll_oplog`](crate::Mongo::roll_oplog).
    pub fn small_oplog(self) -> Self {
        // The oplog is only cut up to the last storage checkpoint.
        self.arg("--oplogSize=1").arg("--syncdelay=1")
    }

    /// Turns on fail points.
    pub fn test_commands(self) -> Self {
        self.arg("--setParameter=enableTestCommands=1")
    }

    /// Requires a login. [`Mongo::uri`](crate::Mongo::uri) has that of a root user, whom a shard itself does not know.
    pub fn auth(self) -> Self {
        Self { auth: true, ..self }
    }

    /// Requires TLS, with a certificate from [`Mongo::authority`](crate::Mongo::authority).
    pub fn tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Requires TLS, and a client certificate from [`Mongo::authority`](crate::Mongo::authority).
    pub fn client_certificates(self) -> Self {
        Self { tls: true, client_certificates: true, ..self }
    }

    /// Adds an argument for each `mongod`.
    pub fn arg(mut self, arg: impl Into<String>) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Returns the deployment's URI, its servers, its certificate authority and its folder.
    pub(super) async fn deploy(self) -> (String, Vec<Server>, Option<Authority>, Scratch) {
        let authority = self.tls.then(Authority::generate);
        let plan = Plan::new(self, authority.as_ref());
        let (servers, set) = match plan.options.shape {
            Shape::Standalone => (vec![plan.mongod(&[]).await], None),
            Shape::Sharded => (plan.sharded().await, None),
            Shape::Single => (plan.replica_set("rs", 1, None).await, Some("rs")),
            Shape::Three | Shape::Arbiter => (plan.replica_set("rs", 3, None).await, Some("rs")),
        };

        let mut login = String::new();
        if plan.options.auth {
            let password = unique("secret");
            let user = doc! { "createUser": "root", "pwd": &password, "roles": ["root"] };
            plan.admin(&servers[0]).await.run_command(user).await.expect("a root user");
            login = format!("root:{password}@");
        }
        let (hosts, topology) = match set {
            Some(set) => (hosts(&servers), format!("replicaSet={set}")),
            None => (hosts(&servers[..1]), "directConnection=false".to_owned()),
        };
        let uri = format!("mongodb://{login}{hosts}/?{topology}{}", plan.uri_options);
        (uri, servers, authority, plan.folder)
    }
}

struct Plan {
    options: MongoOptions,
    folder: Scratch,
    /// The arguments that `mongod` and `mongos` share.
    args: Vec<String>,
    uri_options: String,
}

impl Plan {
    fn new(options: MongoOptions, authority: Option<&Authority>) -> Self {
        let folder = Scratch::new("mongodb");
        let quiet = "--setParameter=diagnosticDataCollectionEnabled=false";
        let mut args = ["--bind_ip=127.0.0.1", "--nounixsocket", quiet].map(String::from).to_vec();
        let mut uri_options = String::new();
        if options.auth {
            let key = folder.write("key", uuid::Uuid::new_v4().simple().to_string());
            fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).expect("a key file");
            args.push(format!("--keyFile={}", key.display()));
        }
        if let Some(authority) = authority {
            let (ca, server) = (authority.ca_file(), authority.issue("server").combined_file);
            args.push("--tlsMode=requireTLS".to_owned());
            args.push(format!("--tlsCAFile={}", ca.display()));
            args.push(format!("--tlsCertificateKeyFile={}", server.display()));
            uri_options = format!("&tls=true&tlsCAFile={}", ca.display());
            if options.client_certificates {
                let client = authority.issue("client").combined_file;
                uri_options += &format!("&tlsCertificateKeyFile={}", client.display());
            } else {
                args.push("--tlsAllowConnectionsWithoutCertificates".to_owned());
            }
        }
        Self { options, folder, args, uri_options }
    }

    async fn server(&self, program: &'static str, mut args: Vec<String>) -> Server {
        let port = free_port();
        args.push(format!("--port={port}"));
        args.extend(self.args.clone());
        let server = Server::new(&MONGODB, port, Launch { program, args, env: Vec::new() });
        server.start().await;
        server
    }

    async fn mongod(&self, role: &[String]) -> Server {
        let data = self.folder.path().join(unique("data"));
        fs::create_dir(&data).expect("a data folder");
        let storage = [format!("--dbpath={}", data.display()), "--wiredTigerCacheSizeGB=1".into()];
        self.server("mongod", [&storage, role, &self.options.args].concat()).await
    }

    async fn replica_set(&self, name: &str, size: usize, role: Option<&str>) -> Vec<Server> {
        let mut args = vec![format!("--replSet={name}")];
        args.extend(role.map(String::from));
        let servers = join_all((0..size).map(|_| self.mongod(&args))).await;

        let member = |(index, server): (usize, &Server)| {
            let arbiter = self.options.shape == Shape::Arbiter && index == 2;
            let host = format!("127.0.0.1:{}", server.port);
            let mut member = doc! { "_id": index as i32, "host": host, "arbiterOnly": arbiter };
            if self.options.shape == Shape::Arbiter && index == 1 {
                member.insert("priority", 0);
            }
            member
        };
        let config = doc! {
            "_id": name,
            "configsvr": role == Some("--configsvr"),
            "members": servers.iter().enumerate().map(member).collect::<Vec<Document>>(),
            "settings": { "electionTimeoutMillis": 3000, "heartbeatIntervalMillis": 500 },
        };
        let first = self.admin(&servers[0]).await;
        first.run_command(doc! { "replSetInitiate": config }).await.expect("a replica set");

        for server in &servers {
            let admin = self.admin(server).await;
            eventually("a member to join its replica set", async || {
                let hello = admin.run_command(doc! { "hello": 1 }).await.ok()?;
                let is = |state| hello.get_bool(state).unwrap_or(false);
                let follows = hello.contains_key("primary")
                    && hello.get("primary") != hello.get("me")
                    && (is("secondary") || is("arbiterOnly"));
                (is("isWritablePrimary") || follows).then_some(())
            })
            .await;
        }
        servers
    }

    async fn sharded(&self) -> Vec<Server> {
        let sets = [("config", "--configsvr"), ("shard0", "--shardsvr"), ("shard1", "--shardsvr")];
        let start = async |(name, role): (&str, &str)| {
            if self.options.spare_shard && name == "shard1" {
                return vec![self.mongod(&[format!("--replSet={name}"), role.to_owned()]).await];
            }
            self.replica_set(name, 1, Some(role)).await
        };
        let members = join_all(sets.map(start)).await;
        let seed = |index: usize| format!("{}/{}", sets[index].0, hosts(&members[index]));
        let router = self.server("mongos", vec![format!("--configdb={}", seed(0))]).await;
        let admin = self.admin(&router).await;
        for shard in [1, 2].into_iter().take(if self.options.spare_shard { 1 } else { 2 }) {
            let add = doc! { "addShard": seed(shard), "name": sets[shard].0 };
            eventually("a shard to join", async || admin.run_command(add.clone()).await).await;
        }
        [router].into_iter().chain(members.into_iter().flatten()).collect()
    }

    async fn admin(&self, server: &Server) -> Database {
        let (port, options) = (server.port, &self.uri_options);
        let uri = format!("mongodb://127.0.0.1:{port}/?directConnection=true{options}");
        Client::with_uri_str(uri).await.expect("a MongoDB URI").database("admin")
    }
}

fn hosts(servers: &[Server]) -> String {
    servers.iter().map(|server| format!("127.0.0.1:{}", server.port)).collect::<Vec<_>>().join(",")
}
