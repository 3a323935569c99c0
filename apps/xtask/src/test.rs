//! `cargo xtask test`.

use anyhow::Result;
use dispatcher_testkit::{MONGODB_URI_VARIABLE, Mongo, RABBITMQ_URI_VARIABLE, Rabbit};

use crate::cargo;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// For the test harness: a filter such as `delivery::leases`, or `--test-threads 1`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    harness: Vec<String>,
}

/// Builds the examples, and runs the unit, integration and documentation tests.
pub(crate) async fn run(args: Args) -> Result<()> {
    let test = || cargo::command(&["test", "--workspace", "--all-features", "--locked"]);
    cargo::run(test().arg("--no-run"))?;

    // Each test program would otherwise start a pair of its own.
    eprintln!("starting the servers that the tests share");
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
    let servers = [(MONGODB_URI_VARIABLE, mongo.uri()), (RABBITMQ_URI_VARIABLE, rabbit.uri())];
    cargo::run(test().args(["--no-fail-fast", "--"]).args(args.harness).envs(servers))
}
