//! Publishes a tapeworm event store's commits from MongoDB to RabbitMQ. The crate `dispatcher` does
//! the work; this program parses the arguments and prints the results.

mod check;
mod checkpoint;
mod cli;
mod output;
#[cfg(feature = "store-mongo")]
mod quarantine;
mod replay;
mod run;
mod status;

use dispatcher::config::Config;
use dispatcher::{Fault, Feeds};
use dispatcher_daemon::{HttpConfig, LogConfig, refuse_split_list, report, start_logs};
use tracing::Level;

use crate::cli::{Cli, Command, Flags};

fn main() -> std::process::ExitCode {
    dispatcher_daemon::run(execute(dispatcher_daemon::parse_arguments()))
}

async fn execute(Cli { command, flags }: Cli) -> Result<(), Fault> {
    let read_feeds = |config: &Config| {
        config.section("http").read::<HttpConfig>()?;
        Feeds::from_config(config, &flags.feed)
    };
    let feeds = || read_feeds(&read_config(&flags, Level::WARN)?);
    match command {
        None => {
            let config = read_config(&flags, Level::INFO)?;
            run::run(&config, &read_feeds(&config)?).await
        }
        Some(Command::Check(format)) => check::check(feeds(), format).await,
        Some(Command::Config(format)) => {
            let config = read_config(&flags, Level::WARN)?;
            // It prints first, since a config that is refused is the one that needs looking at.
            report::print(&report::config(&config, format.json))?;
            read_feeds(&config)?.validate_publishers()
        }
        Some(Command::Status(format)) => status::status(&feeds()?, format).await,
        Some(Command::Replay(arguments)) => replay::replay(feeds()?.only()?, arguments).await,
        Some(Command::Checkpoint(verb)) => checkpoint::execute(&feeds()?, verb).await,
        #[cfg(feature = "store-mongo")]
        Some(Command::Quarantine(verb)) => quarantine::execute(&feeds()?, verb).await,
        #[cfg(not(feature = "store-mongo"))]
        Some(Command::Quarantine(_)) => {
            Err(Fault::config("this build lacks the Cargo feature `store-mongo`")
                .with_fix("build dispatcherd with --features store-mongo"))
        }
        Some(Command::Completions { shell }) => report::print(&report::completions::<Cli>(shell)),
    }
}

/// Reads every layer, and starts the log at `level`.
fn read_config(flags: &Flags, level: Level) -> Result<Config, Fault> {
    refuse_split_list("--config", flags.config.len())?;
    refuse_split_list("--feed", flags.feed.len())?;
    let layers = Feeds::layers().table::<LogConfig>("log").table::<HttpConfig>("http");
    let config = layers.program("DISPATCHERD", &flags.config, flags.keys())?.finish();
    start_logs(&config, level).map(|()| config)
}
