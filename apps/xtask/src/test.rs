//! `cargo xtask test`.

use anyhow::Result;
use dispatcher_testkit::{
    MONGODB_URI_VARIABLE, Mongo, RABBITMQ_STREAM_URI_VARIABLE, RABBITMQ_URI_VARIABLE, Rabbit,
};

use crate::cargo;

const THREADS_VARIABLE: &str = "RUST_TEST_THREADS";
/// Most tests wait for servers, so one thread for each core leaves a small machine idle.
const EXTRA_THREADS: usize = 2;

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
    let mut tests = test();
    if rabbit.has_streams() {
        tests.env(RABBITMQ_STREAM_URI_VARIABLE, rabbit.stream_uri());
    }
    if std::env::var_os(THREADS_VARIABLE).is_none() {
        let threads = std::thread::available_parallelism()?.get() + EXTRA_THREADS;
        tests.env(THREADS_VARIABLE, threads.to_string());
    }
    cargo::run(tests.args(["--no-fail-fast", "--"]).args(args.harness).envs(servers))
}
