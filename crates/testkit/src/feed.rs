//! A real dispatcherd between a collection and a queue.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use bson::{Document, doc};
use mongodb::{Collection, Database};
use serde_json::Value;

use crate::{
    Audit, Consumer, Ledger, Mongo, Process, Rabbit, Scratch, commits_collection, eventually,
    free_port, http_get, unique,
};

const COLLECTION: &str = "tw_master_commits";

/// A collection of commits, an exchange with one queue, and the config that joins them.
#[derive(Clone, Debug)]
pub struct Feed {
    /// The database, on a client of its own.
    pub database: Database,
    /// The commits, with tapeworm's indexes.
    pub commits: Collection<Document>,
    /// A headers exchange.
    pub exchange: String,
    /// A durable queue that gets every message of the exchange.
    pub queue: String,
    program: PathBuf,
    keys: BTreeMap<String, Value>,
}

/// A running dispatcherd or queryd, with HTTP on.
#[derive(Debug)]
pub struct Daemon {
    /// What its metrics begin with.
    prefix: &'static str,
    process: Process,
    http: String,
    config_file: PathBuf,
    _folder: Scratch,
}

impl Feed {
    /// Creates a feed with unique names. `program` is the path of dispatcherd.
    pub async fn create(program: impl AsRef<Path>, mongo: &Mongo, rabbit: &Rabbit) -> Self {
        Self::named(program, mongo, rabbit, &unique("feed")).await
    }

    /// Creates the database `name`, the exchange `<name>.commits` and the queue `<name>.consumer`.
    pub async fn named(
        program: impl AsRef<Path>,
        mongo: &Mongo,
        rabbit: &Rabbit,
        name: &str,
    ) -> Self {
        let database = mongo.client().await.database(name);
        let commits = commits_collection(&database, COLLECTION).await;
        let (exchange, queue) = (format!("{name}.commits"), format!("{name}.consumer"));
        let amqp = rabbit.client().await;
        amqp.declare_exchange(&exchange, "headers").await;
        amqp.declare_queue(&queue).await;
        amqp.bind(&queue, &exchange, "").await;
        let keys = [
            ("mongodb.uri", mongo.uri()),
            ("rabbitmq.uri", rabbit.uri()),
            ("feed.database", name.to_owned()),
            ("feed.collection", COLLECTION.to_owned()),
            ("feed.exchange", exchange.clone()),
        ];
        let keys = keys.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect();
        Self { database, commits, exchange, queue, program: program.as_ref().to_owned(), keys }
    }

    /// Sets a config key, such as `feed.watch_mode`, for the daemons that start from now on.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.keys.insert(key.to_owned(), value.into());
        self
    }

    /// The same feed, for another build of dispatcherd.
    #[must_use]
    pub fn run_by(&self, program: &Path) -> Self {
        Self { program: program.to_owned(), ..self.clone() }
    }

    /// Replaces the queue with an empty one that has these arguments.
    pub async fn redeclare_queue(&self, rabbit: &Rabbit, arguments: Value) {
        let amqp = rabbit.client().await;
        amqp.delete_queue(&self.queue).await;
        amqp.declare_queue_with(&self.queue, arguments).await;
        amqp.bind(&self.queue, &self.exchange, "#").await;
    }

    /// Makes it the feed of an outbox, on a topic exchange. `after_delivery` is the key's value.
    pub async fn make_outbox(&mut self, rabbit: &Rabbit, after_delivery: &str) {
        let amqp = rabbit.client().await;
        amqp.delete_exchange(&self.exchange).await;
        amqp.declare_exchange(&self.exchange, "topic").await;
        amqp.bind(&self.queue, &self.exchange, "#").await;
        self.set("feed.publish", "outbox").set("feed.after_delivery", after_delivery);
    }

    /// Makes it publish to a stream in place of its exchange, and returns the stream's name. The
    /// stream does not exist yet.
    pub fn make_stream(&mut self, rabbit: &Rabbit) -> String {
        let stream = unique("stream");
        self.keys.remove("feed.exchange");
        self.set("feed.publisher", "stream").set("feed.stream", &*stream);
        self.set("rabbitmq.stream_uri", rabbit.stream_uri());
        stream
    }

    /// As [`Ledger::assert_delivered`]. For a feed that deletes, it also waits until none of the
    /// ledger's documents is stored.
    pub async fn assert_delivered(&self, ledger: &Ledger, consumer: &Consumer) -> Audit {
        ledger.assert_delivered(consumer).await;
        if self.keys.get("feed.after_delivery").is_some_and(|value| value == "delete") {
            let ids = doc! { "$in": consumer.ids() };
            let delivered = doc! { "$or": [{ "id": &ids }, { "_id": ids }] };
            eventually("the delivered documents to be deleted", async || {
                match self.commits.count_documents(delivered.clone()).await {
                    Ok(0) => Ok(()),
                    left => Err(left),
                }
            })
            .await;
        }
        ledger.assert_delivered(consumer).await
    }

    /// The config, as TOML.
    pub fn config(&self) -> String {
        // JSON's strings, numbers and arrays are also TOML.
        self.keys.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }

    /// Starts dispatcherd.
    pub fn spawn(&self) -> Daemon {
        Daemon::spawn(&self.program, "dispatcher", self.config())
    }

    /// Starts dispatcherd under `ulimit -n`, with a limit that it cannot raise.
    pub fn spawn_with_file_limit(&self, files: u32) -> Daemon {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!(r#"ulimit -n {files} && exec "$0" "$@""#)]).arg(&self.program);
        Daemon::run(shell, "dispatcher", self.config())
    }

    /// Starts dispatcherd, and waits until it owns the feed and is ready.
    pub async fn start(&self) -> Daemon {
        let daemon = self.spawn();
        daemon.wait_until_leading().await;
        daemon
    }

    /// The collection that holds the checkpoint.
    pub fn checkpoints(&self) -> Collection<Document> {
        self.database.collection("tw_dispatcher_state")
    }

    /// The checkpoint document, which must exist.
    pub async fn checkpoint(&self) -> Document {
        let found = self.checkpoints().find_one(doc! { "_id": "dispatcher_resume" }).await;
        found.expect("a readable checkpoint").expect("a checkpoint")
    }
}

impl Daemon {
    pub(crate) fn spawn(program: &Path, prefix: &'static str, config: String) -> Self {
        Self::run(Command::new(program), prefix, config)
    }

    fn run(mut command: Command, prefix: &'static str, config: String) -> Self {
        let folder = Scratch::new("feed");
        let config_file = folder.write(&format!("{prefix}.toml"), config);
        let http = format!("127.0.0.1:{}", free_port());
        // A developer's own MONGODB_URI would win over the file.
        command.env_clear().arg("--config").arg(&config_file).args(["--http-listen", &http]);
        Self { prefix, process: Process::spawn(&mut command), http, config_file, _folder: folder }
    }

    /// Where it serves HTTP, as `host:port`.
    pub fn http_address(&self) -> &str {
        &self.http
    }

    /// The config file that it was started with.
    pub fn config_file(&self) -> &Path {
        &self.config_file
    }

    /// What `/readyz` says: `Err` holds the reason why it is not ready.
    pub async fn readiness(&self) -> Result<(), String> {
        match self.get("/readyz").await {
            Ok((200, _)) => Ok(()),
            Ok((_, reason)) => Err(reason),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Waits until every feed is live, replaying or on standby.
    pub async fn wait_until_ready(&self) {
        eventually("the daemon to be ready", async || self.readiness().await).await;
    }

    /// Waits until it owns a feed and is ready.
    pub async fn wait_until_leading(&self) {
        eventually("the daemon to lead", async || self.metric("leader").await > 0.0).await;
        self.wait_until_ready().await;
    }

    /// Waits until it is not ready, for a reason that holds `text`.
    pub async fn wait_until_unready(&self, text: &str) {
        eventually(&format!("/readyz to say {text:?}"), async || match self.readiness().await {
            Err(reason) if reason.contains(text) => Ok(()),
            other => Err(other),
        })
        .await;
    }

    /// The metric `dispatcher_<name>` or `queryd_<name>`, summed over the feeds.
    pub async fn metric(&self, name: &str) -> f64 {
        let name = format!("{}_{name}", self.prefix);
        eventually(&format!("the metric {name}"), async || {
            let (_, page) = self.get("/metrics").await.ok()?;
            let value = |line: &str| {
                line.strip_prefix(&name)?.strip_prefix(['{', ' '])?.rsplit(' ').next()?.parse().ok()
            };
            page.lines().filter_map(value).reduce(|sum: f64, value| sum + value)
        })
        .await
    }

    /// Waits until a [metric](Self::metric) is at least `value`.
    pub async fn wait_for_metric(&self, name: &str, value: f64) {
        eventually(&format!("{name} to reach {value}"), async || {
            let now = self.metric(name).await;
            if now >= value { Ok(()) } else { Err(now) }
        })
        .await;
    }

    /// The status and the body of a page.
    pub async fn get(&self, path: &str) -> std::io::Result<(u16, String)> {
        self.assert_running();
        http_get(&self.http, path).await
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
