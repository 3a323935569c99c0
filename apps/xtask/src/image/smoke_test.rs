//! Gives each image its main job, configured as the deployment guide shows.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bson::doc;
use dispatcher_testkit::{
    Ledger, Mongo, MongoOptions, Process, Rabbit, RabbitOptions, commits_collection, eventually,
    free_port, http_get,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::buildah::Container;

/// The Kubernetes manifests and the docs name this user and group.
const USER: &str = "65532:65532";

pub(super) async fn run(dispatcherd: &Container, queryd: &Container) -> Result<()> {
    println!("Starting a MongoDB replica set and RabbitMQ");
    let (mongo, rabbit) =
        tokio::join!(Mongo::start(MongoOptions::new()), Rabbit::start(RabbitOptions::new()));
    commits_arrive(dispatcherd, &mongo, &rabbit).await?;
    query_results_arrive(queryd, &mongo, &rabbit).await
}

async fn commits_arrive(container: &Container, mongo: &Mongo, rabbit: &Rabbit) -> Result<()> {
    let (database, collection, exchange) = ("events", "tw_master_commits", "tw.commits.exchange");
    let commits = commits_collection(&mongo.client().await.database(database), collection).await;
    let consumer = rabbit.consume(&rabbit.client().await.tap(exchange, "headers").await);
    let http = format!("127.0.0.1:{}", free_port());
    let variables = [
        ("MONGODB_URI", &*mongo.uri()),
        ("RABBITMQ_URI", &*rabbit.uri()),
        ("DATABASE", database),
        ("COLLECTION", collection),
        ("EXCHANGE", exchange),
        ("DISPATCHERD_HTTP__LISTEN", &http),
    ];
    let daemon = Program::start(container, &variables, &[]).await?;
    daemon.wait_until_ready(&http).await;

    let ledger = Ledger::new(10);
    ledger.write(&commits, 100).await;
    println!("dispatcherd, as user {USER}: {}", ledger.assert_delivered(&consumer).await);
    daemon.stop().await
}

async fn query_results_arrive(container: &Container, mongo: &Mongo, rabbit: &Rabbit) -> Result<()> {
    let orders = mongo.client().await.database("shop").collection("orders");
    orders.insert_one(doc! { "_id": "first", "status": "open" }).await?;
    let http = format!("127.0.0.1:{}", free_port());
    let variables = [
        ("MONGODB_URI", &*mongo.uri()),
        ("RABBITMQ_URI", &*rabbit.uri()),
        ("QUERYD_HTTP__LISTEN", &http),
    ];
    let daemon = Program::start(container, &variables, &["--allow", "shop.*"]).await?;
    daemon.wait_until_ready(&http).await;

    let query = ["watch", "shop.orders", r#"{"status":"open"}"#];
    let watch = Program::start(container, &variables, &query).await?;
    watch.buildah.wait_for_output(r#""first""#).await;
    orders.insert_one(doc! { "_id": "second", "status": "open" }).await?;
    watch.buildah.wait_for_output(r#""second""#).await;
    println!(
        "queryd, as user {USER}: {}",
        watch.buildah.stdout().lines().last().unwrap_or_default()
    );
    watch.stop().await?;
    daemon.stop().await
}

/// An image's entrypoint, running under `buildah run`.
struct Program {
    buildah: Process,
    /// A chroot shares the host's process ids.
    pid: Pid,
}

impl Program {
    /// Starts the entrypoint, and checks which user it runs as.
    async fn start(
        container: &Container,
        variables: &[(&str, &str)],
        args: &[&str],
    ) -> Result<Self> {
        // The shell becomes the program, so the ids that it prints are the program's.
        let script = r#"echo "$$ $(id -u):$(id -g)" && exec "$@""#;
        let mut command = container.run(variables);
        command.args(["sh", "-c", script, "sh"]).args(container.entrypoint()?).args(args);
        let buildah = Process::spawn(&mut command);
        let ids = eventually("the container to start", async || {
            buildah.assert_running();
            buildah.stdout().split_once('\n').map(|(ids, _)| ids.to_owned())
        })
        .await;
        let (pid, user) = ids.split_once(' ').context("the container printed no ids")?;
        ensure!(pid != "1", "buildah gave the container process ids of its own");
        let program = Self { buildah, pid: Pid::from_raw(pid.parse()?) };
        ensure!(user == USER, "{} runs as {user} instead of {USER}", container.name());
        Ok(program)
    }

    async fn wait_until_ready(&self, address: &str) {
        eventually("/readyz to answer 200", async || {
            self.buildah.assert_running();
            let reply = tokio::time::timeout(Duration::from_secs(5), http_get(address, "/readyz"));
            matches!(reply.await, Ok(Ok((200, _))))
        })
        .await;
    }

    /// Signals the program itself, because buildah answers SIGTERM by killing it.
    async fn stop(&self) -> Result<()> {
        self.buildah.assert_running();
        kill(self.pid, Signal::SIGTERM)?;
        let status = self.buildah.wait().await;
        ensure!(status.success(), "the program failed on SIGTERM:\n{}", self.buildah.output());
        Ok(())
    }
}
