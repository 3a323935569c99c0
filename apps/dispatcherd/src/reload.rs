//! Reloads the config on SIGHUP, or when its files change.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use dispatcher::config::{Config, file_versions};
use dispatcher::{Fault, Fleet};
use dispatcher_daemon::prometheus_client::metrics::counter::Counter;
use dispatcher_daemon::prometheus_client::metrics::gauge::Gauge;
use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{HttpConfig, LogConfig, ReloadSignal};

use crate::cli::Flags;
use crate::config;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

type Versions = Vec<(PathBuf, Option<(SystemTime, u64)>)>;

pub(crate) struct Reloader {
    signal: ReloadSignal,
    flags: Flags,
    /// The paths to watch, and their files as they were last read.
    watched: Option<(Vec<PathBuf>, Versions)>,
    reloads: Counter,
    failures: Counter,
    is_valid: Gauge,
    needs_restart: Gauge,
}

impl Reloader {
    pub(crate) fn new(flags: &Flags, config: &Config, watches: bool) -> Result<Self, Fault> {
        let is_valid = Gauge::default();
        is_valid.set(1);
        Ok(Self {
            signal: ReloadSignal::listen()?,
            flags: flags.clone(),
            watched: watches.then(|| (config.paths().to_vec(), file_versions(config.paths()))),
            reloads: Counter::default(),
            failures: Counter::default(),
            is_valid,
            needs_restart: Gauge::default(),
        })
    }

    pub(crate) fn register(&self, metrics: &mut Registry) {
        let metrics = metrics.sub_registry_with_prefix("dispatcher_config");
        metrics.register(
            "reloads",
            "Configs that were applied after the start",
            self.reloads.clone(),
        );
        metrics.register("reload_failures", "Configs that were refused", self.failures.clone());
        metrics.register("valid", "0 if the last config was refused", self.is_valid.clone());
        let help = "1 if a key has changed that needs a restart";
        metrics.register("restart_needed", help, self.needs_restart.clone());
    }

    pub(crate) async fn run(mut self, fleet: Fleet) -> Infallible {
        loop {
            tokio::select! {
                () = self.signal.received() => {}
                () = changed(self.watched.as_ref()) => {}
            }
            self.watched.iter_mut().for_each(|(paths, read)| *read = file_versions(paths));
            let reloaded = self.reload(&fleet).await;
            self.is_valid.set(reloaded.is_ok().into());
            match reloaded {
                Ok(ignored) => {
                    self.reloads.inc();
                    self.needs_restart.set((!ignored.is_empty()).into());
                    for key in ignored {
                        tracing::warn!("the change of {key} needs a restart");
                    }
                }
                Err(fault) => {
                    self.failures.inc();
                    tracing::error!(fix = fault.fix(), "ignoring the new config: {fault}");
                }
            }
        }
    }

    /// A large config takes a while to read, and a pipe can block, so the feeds' thread does neither.
    async fn reload(&self, fleet: &Fleet) -> Result<Vec<String>, Fault> {
        let (flags, fleet) = (self.flags.clone(), fleet.clone());
        let reload = tokio::task::spawn_blocking(move || {
            let config = config::layers(&flags)?.finish();
            config.section("http").read::<HttpConfig>()?;
            config.section("log").read::<LogConfig>()?;
            fleet.reload(&config)
        });
        reload.await.map_err(|error| Fault::fatal(format!("the reload failed: {error}")))?
    }
}

/// Waits until the files differ from those that were read, and have stopped changing. A file that is
/// half written could be a valid config with fewer feeds.
async fn changed(watched: Option<&(Vec<PathBuf>, Versions)>) {
    let Some((paths, read)) = watched else { return std::future::pending().await };
    let mut last = read.clone();
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        let now = file_versions(paths);
        if now == last && now != *read {
            return;
        }
        last = now;
    }
}
