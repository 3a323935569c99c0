//! Publishes a tapeworm event store's commits from MongoDB to RabbitMQ. The crate `dispatcher` does
//! the work; this program parses the arguments and prints the results.

mod checkpoint;
mod cli;
mod config;
mod control;
mod failed;
mod init;
mod output;
#[cfg(feature = "store-mongo")]
mod quarantine;
mod reload;
mod replay;
mod run;
mod snapshot;
mod status;
mod trace;
mod watch;

use dispatcher::Fault;
use dispatcher_daemon::{man_page, report};
use tracing::Level;

use crate::cli::{Cli, Command};

fn main() -> std::process::ExitCode {
    dispatcher_daemon::run(execute(dispatcher_daemon::parse_arguments()))
}

async fn execute(Cli { command, flags }: Cli) -> Result<(), Fault> {
    let configured = || config::feeds(&config::read(&flags, Level::WARN)?, &flags);
    let feeds = async || configured()?.discover().await;
    match command {
        None => run::run(&flags).await,
        Some(Command::Init { output }) => init::init(&flags, &output).await,
        Some(Command::Check(format)) => {
            report::print_checks(async { feeds().await?.check().await }.await, format.json)
        }
        Some(Command::Config(format)) => {
            let config = config::read(&flags, Level::WARN)?;
            // It prints first, since a config that is refused is the one that needs looking at.
            report::print(&report::config(&config, format.json))?;
            config::feeds(&config, &flags)?.validate_publishers()
        }
        Some(Command::Status { watch: true, format }) => watch::watch(configured()?, format).await,
        Some(Command::Status { format, .. }) => status::status(&feeds().await?, format).await,
        Some(Command::Pause(chosen)) => control::pause(&flags, chosen).await,
        Some(Command::Resume(chosen)) => control::resume(&flags, chosen).await,
        Some(Command::Retry(chosen)) => control::retry(&flags, chosen).await,
        Some(Command::Replay(arguments)) => replay::replay(feeds().await?.only()?, arguments).await,
        Some(Command::Snapshot(format)) => snapshot::snapshot(flags.clone(), format).await,
        Some(Command::Checkpoint(verb)) => checkpoint::execute(&feeds().await?, verb).await,
        Some(Command::Trace(arguments)) => trace::trace(&feeds().await?, arguments).await,
        #[cfg(feature = "store-mongo")]
        Some(Command::Quarantine(verb)) => quarantine::execute(&feeds().await?, verb).await,
        #[cfg(not(feature = "store-mongo"))]
        Some(Command::Quarantine(_)) => {
            Err(Fault::config("this build lacks the Cargo feature `store-mongo`")
                .with_fix("build dispatcherd with --features store-mongo"))
        }
        Some(Command::Failed(verb)) => {
            failed::execute(&config::read(&flags, Level::WARN)?, verb).await
        }
        Some(Command::Schema) => {
            report::print(&report::json(config::declared().finish().schema("dispatcherd's config")))
        }
        Some(Command::Man) => report::print(&man_page::<Cli>()?),
        Some(Command::Completions { shell }) => report::print(&report::completions::<Cli>(shell)),
    }
}
