//! dispatcherd's throughput, memory and latency, beside baselines from the same run.

mod backlog;
pub(super) mod baseline;
mod chart;
mod drain;
mod feeds;
mod latency;
mod memory;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use dispatcher_testkit::{Feed, Mongo, MongoOptions, Rabbit, RabbitOptions};

use super::Args;
use crate::cargo;

const USUAL: [&str; 3] = ["drain", "quorum", "latency"];
const FURTHER: [&str; 7] = ["hot", "large", "tls", "busy", "feeds", "memory", "replay-memory"];
const MODES: [&str; 2] = ["changeStream", "oplog"];

/// The servers and the program under measurement.
struct Rig<'a> {
    args: &'a Args,
    mongo: &'a Mongo,
    rabbit: &'a Rabbit,
    dispatcherd: PathBuf,
    /// Whether dispatcherd reaches the broker over TLS.
    tls: bool,
}

pub(super) async fn run(args: &Args) -> Result<()> {
    let scenarios = args.scenarios(&USUAL, &FURTHER)?;
    ensure!(args.chart.is_none() || scenarios.contains(&"drain"), "--chart needs `drain`");
    let dispatcherd = cargo::binary("dispatcherd")?;
    let (mongo, rabbit) =
        tokio::join!(Mongo::start(mongo_options()), Rabbit::start(RabbitOptions::new().tls()));
    args.print_conditions_on(&mongo, &rabbit).await;
    let rig = Rig { args, mongo: &mongo, rabbit: &rabbit, dispatcherd, tls: false };
    for scenario in scenarios {
        match scenario {
            "drain" => drain::classic(&rig).await?,
            "quorum" => drain::quorum(&rig).await?,
            "latency" => latency::calm(&rig).await?,
            "hot" => drain::hot_stream(&rig).await?,
            "large" => drain::large_commits(&rig).await?,
            "tls" => over_tls(&rig).await?,
            "busy" => latency::busy(&rig).await?,
            "feeds" => feeds::run(&rig).await?,
            "memory" => memory::backlog(&rig).await?,
            "replay-memory" => memory::replay(&rig).await?,
            other => unreachable!("{other} is not a scenario"),
        }
    }
    Ok(())
}

async fn over_tls(plain: &Rig<'_>) -> Result<()> {
    let mongo = Mongo::start(mongo_options().tls()).await;
    let rig = Rig { mongo: &mongo, dispatcherd: plain.dispatcherd.clone(), tls: true, ..*plain };
    drain::tls(&rig).await?;
    latency::calm(&rig).await
}

fn mongo_options() -> MongoOptions {
    // tapeworm inserts one commit at a time. This gives each commit of a bulk insert an oplog entry
    // of its own too, where MongoDB 8 would pack hundreds into one, which is cheaper to read.
    MongoOptions::new().arg("--setParameter=internalInsertMaxBatchSize=1").arg("--oplogSize=4096")
}

/// Which dispatcherd is measured.
#[derive(Clone, Copy, PartialEq)]
enum Build {
    This,
    /// That of `--against`.
    Other,
}

impl Build {
    fn label(self, name: &str) -> String {
        if self == Self::This { name.to_owned() } else { format!("{name} (other build)") }
    }
}

impl Rig<'_> {
    fn builds(&self) -> &'static [Build] {
        if self.args.against.is_some() { &[Build::This, Build::Other] } else { &[Build::This] }
    }

    /// Each build in each watch mode.
    fn builds_and_modes(&self) -> Vec<(Build, &'static str)> {
        self.builds().iter().flat_map(|build| MODES.map(|mode| (*build, mode))).collect()
    }

    fn run_by(&self, feed: &Feed, build: Build) -> Feed {
        let other = self.args.against.as_ref().filter(|_| build == Build::Other);
        feed.run_by(other.unwrap_or(&self.dispatcherd))
    }

    async fn feed(&self) -> Feed {
        let mut feed = Feed::create(&self.dispatcherd, self.mongo, self.rabbit).await;
        if self.tls {
            let ca_file = self.rabbit.authority().ca_file().display().to_string();
            feed.set("rabbitmq.uri", self.rabbit.tls_uri()).set("rabbitmq.tls.ca_file", ca_file);
        }
        feed
    }

    /// Frees the disk and the caches for the next scenario.
    async fn discard(&self, feed: Feed) -> Result<()> {
        self.rabbit.client().await.delete_queue(&feed.queue).await;
        Ok(feed.database.drop().await?)
    }
}

/// Bytes as megabytes. Memory and processor time are read from Linux's `/proc`.
fn megabytes(bytes: Option<u64>) -> f64 {
    bytes.map_or(f64::NAN, |bytes| bytes as f64 / 1e6)
}

/// A figure with `places` decimals, or a dash for one that was not measured.
fn figure(value: f64, places: usize) -> String {
    if value.is_nan() { "-".to_owned() } else { format!("{value:.places$}") }
}
