//! The program's config: the keys of the feeds, and those of the process.

use dispatcher::config::{Config, Layers};
use dispatcher::{Fault, Feeds};
use dispatcher_daemon::{HttpConfig, LogConfig, refuse_split_list, start_logs};
use tracing::Level;

use crate::cli::Flags;

/// Every key, with its default.
pub(crate) fn declared() -> Layers {
    Feeds::layers().table::<LogConfig>("log").table::<HttpConfig>("http")
}

/// The files, the variables and the flags.
pub(crate) fn layers(flags: &Flags) -> Result<Layers, Fault> {
    refuse_split_list("--config", flags.config.len())?;
    refuse_split_list("--feed", flags.feed.len())?;
    declared().program("DISPATCHERD", &flags.config, flags.keys())
}

/// Reads every layer, and starts the log at `level`.
pub(crate) fn read(flags: &Flags, level: Level) -> Result<Config, Fault> {
    let config = layers(flags)?.finish();
    start_logs(&config, level).map(|()| config)
}

/// The feeds that `--feed` picks. Every command refuses a config that the daemon would refuse.
pub(crate) fn feeds(config: &Config, flags: &Flags) -> Result<Feeds, Fault> {
    config.section("http").read::<HttpConfig>()?;
    Feeds::from_config(config, &flags.feed)
}
