//! What the dispatcher's scenarios run against, and how they print a figure.

use std::path::PathBuf;

use anyhow::Result;
use dispatcher_testkit::{Feed, Mongo, Rabbit};

use crate::bench::Args;

pub(super) const MODES: [&str; 2] = ["changeStream", "oplog"];

/// The servers and the program under measurement.
pub(super) struct Rig<'a> {
    pub(super) args: &'a Args,
    pub(super) mongo: &'a Mongo,
    pub(super) rabbit: &'a Rabbit,
    /// Reaches the broker through a relay that delays its answers.
    pub(super) far_uri: &'a str,
    pub(super) dispatcherd: PathBuf,
    /// Whether dispatcherd reaches the broker over TLS.
    pub(super) tls: bool,
}

/// Which dispatcherd is measured.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Build {
    This,
    /// That of `--against`.
    Other,
}

/// What one drain cost.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) per_second: f64,
    pub(super) cpu_micros: f64,
    pub(super) peak_megabytes: f64,
}

impl Build {
    pub(super) fn label(self, name: &str) -> String {
        if self == Self::This { name.to_owned() } else { format!("{name} (other build)") }
    }
}

impl Rig<'_> {
    pub(super) fn builds(&self) -> &'static [Build] {
        if self.args.against.is_some() { &[Build::This, Build::Other] } else { &[Build::This] }
    }

    /// Each build in each watch mode.
    pub(super) fn builds_and_modes(&self) -> Vec<(Build, &'static str)> {
        self.builds().iter().flat_map(|build| MODES.map(|mode| (*build, mode))).collect()
    }

    pub(super) fn run_by(&self, feed: &Feed, build: Build) -> Feed {
        let other = self.args.against.as_ref().filter(|_| build == Build::Other);
        feed.run_by(other.unwrap_or(&self.dispatcherd))
    }

    pub(super) async fn feed(&self) -> Feed {
        let mut feed = Feed::create(&self.dispatcherd, self.mongo, self.rabbit).await;
        if self.tls {
            let ca_file = self.rabbit.authority().ca_file().display().to_string();
            feed.set("rabbitmq.uri", self.rabbit.tls_uri()).set("rabbitmq.tls.ca_file", ca_file);
        }
        feed
    }

    /// Frees the disk and the caches for the next scenario.
    pub(super) async fn discard(&self, feed: Feed) -> Result<()> {
        self.rabbit.client().await.delete_queue(&feed.queue).await;
        Ok(feed.database.drop().await?)
    }
}

/// Bytes as megabytes. Memory and processor time are read from Linux's `/proc`.
pub(super) fn megabytes(bytes: Option<u64>) -> f64 {
    bytes.map_or(f64::NAN, |bytes| bytes as f64 / 1e6)
}

/// A figure with `places` decimals, or a dash for one that was not measured.
pub(super) fn figure(value: f64, places: usize) -> String {
    if value.is_nan() { "-".to_owned() } else { format!("{value:.places$}") }
}
