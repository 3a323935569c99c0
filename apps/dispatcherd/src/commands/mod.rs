//! One module a command.

mod backlog;
mod check;
mod checkpoint;
#[cfg(feature = "store-mongo")]
mod quarantine;
mod replay;
mod resend;
mod run;
mod status;

use clap::CommandFactory;
use dispatcher_core::Fault;
use dispatcher_daemon::{Config, Error, LogFormat, report, start_logs};
use tracing::Level;

use crate::cli::{Cli, Command, Format};
use crate::config::{self, Setup};

/// How many feeds a command asks the servers about at a time.
const AT_ONCE: usize = 32;

pub(crate) async fn execute(Cli { command, flags }: Cli) -> Result<(), Error> {
    let read_config = |level| {
        flags.refuse_split_lists()?;
        let config = config::layers(&flags)?;
        start_logs(LogFormat::of(&config)?, level);
        Ok::<_, Error>(config)
    };
    let setup = |level| Setup::new(&read_config(level)?, &flags.feed);
    let Some(command) = command else { return run::run(&setup(Level::INFO)?).await };
    match command {
        Command::Check(format) => check::check(setup(Level::WARN), format).await,
        Command::Config(format) => show_config(&read_config(Level::WARN)?, &flags.feed, format),
        Command::Status(format) => status::status(&setup(Level::WARN)?, format).await,
        Command::Replay(replay) => replay::replay(&setup(Level::WARN)?, &replay).await,
        Command::Checkpoint(verb) => checkpoint::execute(&setup(Level::WARN)?, verb).await,
        #[cfg(feature = "store-mongo")]
        Command::Quarantine(verb) => quarantine::execute(&setup(Level::WARN)?, verb).await,
        #[cfg(not(feature = "store-mongo"))]
        Command::Quarantine(_) => {
            Err(Error::usage("this build lacks the Cargo feature `store-mongo`")
                .with_fix("build dispatcherd with --features store-mongo"))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "dispatcherd", &mut script);
            report::print(&String::from_utf8_lossy(&script))
        }
    }
}

/// Prints first and judges after, since a config that is refused is the one that needs looking at.
fn show_config(config: &Config, chosen: &[String], format: Format) -> Result<(), Error> {
    report::print(&report::config(config, format.json))?;
    Setup::new(config, chosen)?.require_broker()
}

fn of_feed(name: &str, fault: &Fault) -> Error {
    let error = Error::failure(format!("feed {name:?}: {fault}"));
    fault.fix().into_iter().fold(error, Error::with_fix)
}

/// Such as `1 commit` or `2 commits`.
fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
