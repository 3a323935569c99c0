//! Pushes a MongoDB query's results to clients over RabbitMQ whenever they change.

mod cli;
mod config;
mod list;
mod metrics;
mod remove;
mod serve;
mod watch;

use dispatcher_core::Fault;
use dispatcher_daemon::{man_page, report, start_logs};
use tracing::Level;

use crate::cli::{Cli, Command};

fn main() -> std::process::ExitCode {
    dispatcher_daemon::run(execute(dispatcher_daemon::parse_arguments()))
}

async fn execute(Cli { command, flags }: Cli) -> Result<(), Fault> {
    let read_config = |level| {
        let config = config::layers(&flags)?;
        start_logs(&config, level).map(|()| config)
    };
    match command {
        None => serve::serve(&read_config(Level::INFO)?).await,
        Some(Command::Watch(arguments)) => {
            watch::watch(&read_config(Level::WARN)?, arguments).await
        }
        Some(Command::List { json }) => list::list(&read_config(Level::WARN)?, json).await,
        Some(Command::Remove { name }) => remove::remove(&read_config(Level::WARN)?, &name).await,
        Some(Command::Check { json }) => {
            let checks = async { Ok(config::service(&read_config(Level::WARN)?)?.check().await) };
            report::print_checks(checks.await, json)
        }
        Some(Command::Config { json }) => {
            let config = read_config(Level::WARN)?;
            report::print(&report::config(&config, json))?;
            config::service(&config).map(drop)
        }
        Some(Command::Schema) => {
            report::print(&report::json(config::declared().finish().schema("queryd's config")))
        }
        Some(Command::Man) => report::print(&man_page::<Cli>()?),
        Some(Command::Completions { shell }) => report::print(&report::completions::<Cli>(shell)),
    }
}
