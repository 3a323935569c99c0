//! Gives each image its main job, configured as the deployment guide shows.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use bson::doc;
use dispatcher_testkit::{
    Ledger, Mongo, MongoOptions, Process, Rabbit, RabbitOptions, commits_collection, eventually,
    free_port,
};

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
    let daemon = start(container, &variables, &[]).await?;
    wait_until_ready(&daemon, &http).await;

    let ledger = Ledger::new(10);
    ledger.write(&commits, 100).await;
    println!("dispatcherd, as user {USER}: {}", ledger.assert_delivered(&consumer).await);
    stop(&daemon).await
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
    let daemon = start(container, &variables, &["--allow", "shop.*"]).await?;
    wait_until_ready(&daemon, &http).await;

    let query = ["watch", "shop.orders", r#"{"status":"open"}"#];
    let watch = start(container, &variables, &query).await?;
    watch.wait_for_output(r#""first""#).await;
    orders.insert_one(doc! { "_id": "second", "status": "open" }).await?;
    watch.wait_for_output(r#""second""#).await;
    println!("queryd, as user {USER}: {}", watch.stdout().lines().last().unwrap_or_default());
    stop(&watch).await?;
    stop(&daemon).await
}

/// Starts the image's entrypoint, and checks which user it runs as.
async fn start(
    container: &Container,
    variables: &[(&str, &str)],
    args: &[&str],
) -> Result<Process> {
    // The shell becomes the program, so the user that it prints is the program's.
    let script = r#"echo "$(id -u):$(id -g)" && exec "$@""#;
    let mut command = container.run(variables);
    command.args(["sh", "-c", script, "sh"]).args(container.entrypoint()?).args(args);
    let process = Process::spawn(&mut command);
    let user = eventually("the container to start", async || {
        process.assert_running();
        process.stdout().split_once('\n').map(|(user, _)| user.to_owned())
    })
    .await;
    ensure!(user == USER, "{} runs as {user} instead of {USER}", container.name());
    Ok(process)
}

async fn wait_until_ready(daemon: &Process, address: &str) {
    let ask = || {
        let (mut socket, mut reply) = (TcpStream::connect(address)?, String::new());
        socket.set_read_timeout(Some(std::time::Duration::from_secs(5)))?;
        socket.write_all(b"GET /readyz HTTP/1.0\r\n\r\n")?;
        socket.read_to_string(&mut reply).map(|_| reply)
    };
    eventually("/readyz to answer 200", async || {
        daemon.assert_running();
        ask().is_ok_and(|reply| reply.split(' ').nth(1) == Some("200"))
    })
    .await;
}

async fn stop(process: &Process) -> Result<()> {
    let status = process.terminate().await;
    ensure!(status.success(), "SIGTERM ended it with {status}:\n{}", process.output());
    Ok(())
}
