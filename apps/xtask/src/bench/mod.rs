//! `cargo xtask bench`: each part measures against real servers and prints Markdown tables.

mod args;
mod bus;
mod dispatcher;
mod inbox;
mod queries;
mod table;

use std::os::unix::process::CommandExt;

use anyhow::Result;

pub(crate) use self::args::Args;
use self::args::Part;
pub(crate) use self::table::{Table, grouped, median, percentile};
use crate::cargo;

pub(crate) async fn run(args: Args) -> Result<()> {
    // The baselines and the writers run in this process, so it has to be a release build too.
    if cfg!(debug_assertions) && !args.quick {
        let mut release = cargo::command(&["run", "--release", "--bin", "xtask", "--"]);
        return Err(release.args(std::env::args_os().skip(1)).exec().into());
    }
    match args.part {
        Part::Dispatcher => dispatcher::run(&args).await,
        Part::Bus => bus::run(&args).await,
        Part::Inbox => inbox::run(&args).await,
        Part::Queries => queries::run(&args).await,
    }
}
