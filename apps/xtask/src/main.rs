//! The project's own tasks. Run `cargo xtask --help` in the workspace's top folder.
// Like the testkit that they build on, tasks may panic with an explanation.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod bench;
mod cargo;
mod chaos;
mod demo;
mod dist;
mod image;
mod lint;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// The project's own tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Starts MongoDB and RabbitMQ, and shows the programs at work
    Demo(demo::Args),
    /// Runs every test, against real servers
    Test(test::Args),
    /// Checks format, clippy, each feature set, rustdoc, dependencies, imports and snippets
    Lint(lint::Args),
    /// Measures a release build against real servers
    Bench(bench::Args),
    /// Builds the release archive and the Debian package
    Dist(dist::Args),
    /// Builds the container images with buildah, and runs them against real servers
    Image(image::Args),
    /// Causes random real faults under load, and counts what was lost
    Chaos(chaos::Args),
}

fn main() -> ExitCode {
    let task = Task::parse();
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    let outcome = runtime.block_on(run(task));
    // An interrupted task can leave an installer running. The testkit ends it with this process.
    runtime.shutdown_background();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo(args) => demo::run(args).await,
        Task::Test(args) => test::run(args).await,
        Task::Chaos(args) => chaos::run(args).await,
        Task::Dist(args) => dist::run(&args),
        Task::Image(args) => image::run(args).await,
        Task::Lint(args) => lint::run(&args),
        Task::Bench(args) => bench::run(args).await,
    }
}
