//! A real queryd over a database of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bson::Document;
use mongodb::{Collection, Database};
use serde_json::Value;

use crate::{Daemon, Mongo, Rabbit, unique};

const NAMES: [(&str, &str); 7] = [
    ("changes_exchange", "log.publisher.ex"),
    ("changes_queue", "cq.executor.queue"),
    ("register_exchange", "cq.client.register.ex"),
    ("register_queue", "cq.register.queue"),
    ("remove_exchange", "cq.client.remove.ex"),
    ("remove_queue", "cq.remove.queue"),
    ("reply_exchange", "cq.client.callback.ex"),
];

/// A database that may be queried, and the config of a queryd that serves it.
#[derive(Clone, Debug)]
pub struct QuerySite {
    /// The database, on a client of its own.
    pub database: Database,
    /// What comes before each default name, of the topology and of the registry's database.
    pub prefix: String,
    program: PathBuf,
    keys: BTreeMap<String, Value>,
}

impl QuerySite {
    /// With names that no other test uses. `program` is the path of queryd.
    pub async fn create(program: impl AsRef<Path>, mongo: &Mongo, rabbit: &Rabbit) -> Self {
        let mut site = Self::named(program, mongo, rabbit, &unique("shop")).await;
        site.prefix = format!("{}_", site.database.name());
        for (key, name) in NAMES {
            site.set(&format!("topology.{key}"), site.name(name));
        }
        site.set("registry.database", site.name("cqdb"));
        site
    }

    /// With the default names, for servers that are not shared.
    pub async fn named(
        program: impl AsRef<Path>,
        mongo: &Mongo,
        rabbit: &Rabbit,
        database: &str,
    ) -> Self {
        let mut site = Self {
            database: mongo.client().await.database(database),
            prefix: String::new(),
            program: program.as_ref().to_owned(),
            keys: BTreeMap::new(),
        };
        site.set("mongodb.uri", mongo.uri()).set("rabbitmq.uri", rabbit.uri());
        site.set("queries.allow", format!("{database}.*"));
        site
    }

    /// What stands for a default name here, such as `cq.register.queue` or `cqdb`.
    pub fn name(&self, default: &str) -> String {
        format!("{}{default}", self.prefix)
    }

    /// A collection of the database.
    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.database.collection(name)
    }

    /// Sets a config key for the daemons that start from now on.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.keys.insert(key.to_owned(), value.into());
        self
    }

    /// The config, as TOML.
    pub fn config(&self) -> String {
        self.keys.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }

    /// Starts queryd.
    pub fn spawn(&self) -> Daemon {
        Daemon::spawn(&self.program, "queryd", self.config())
    }

    /// Starts queryd, and waits until it is the active instance and ready.
    pub async fn start(&self) -> Daemon {
        let daemon = self.spawn();
        daemon.wait_until_leading().await;
        daemon
    }
}
