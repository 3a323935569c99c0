//! The benchmarks' options.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bson::doc;
use clap::ValueEnum;
use dispatcher_testkit::{Mongo, Rabbit};

pub(super) const ORDERINGS: [&str; 3] = ["stream", "keyed", "pipelined"];

/// What to measure, and how thoroughly.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure
    #[arg(default_value = "dispatcher")]
    pub(super) part: Part,
    /// The part's scenarios to run, or `all`. A name that it lacks prints the list
    scenarios: Vec<String>,
    /// Small sizes, one run and no release build: it shows only that the benchmark works
    #[arg(long)]
    pub(crate) quick: bool,
    /// How many runs each median is taken from [default: 3]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    runs: Option<u8>,
    /// Draws the dispatcher's `drain` scenario into this SVG file
    #[arg(long, value_name = "FILE")]
    pub(super) chart: Option<PathBuf>,
    /// Another build of dispatcherd, such as the last release, to take turns with this one
    #[arg(long, value_name = "PROGRAM")]
    pub(super) against: Option<PathBuf>,
    /// Leaves the other orderings out of the dispatcher's comparisons. It can be repeated
    #[arg(long, value_parser = ORDERINGS)]
    ordering: Vec<String>,
    /// How many feeds the dispatcher's `fleet` scenario runs [default: 1000]
    #[arg(long, value_parser = clap::value_parser!(u16).range(2..))]
    pub(super) feeds: Option<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Part {
    /// dispatcherd
    Dispatcher,
    /// The message bus
    Bus,
    /// The inbox
    Inbox,
    /// queryd
    Queries,
}

impl Args {
    /// `full`, or `quick` with `--quick`.
    pub(crate) fn size<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    /// How many runs each median is taken from.
    pub(crate) fn runs(&self) -> usize {
        self.runs.map_or(self.size(3, 1), usize::from)
    }

    /// Whether `--ordering` leaves this ordering in.
    pub(super) fn measures(&self, ordering: &str) -> bool {
        self.ordering.is_empty() || self.ordering.iter().any(|asked| asked == ordering)
    }

    /// The scenarios asked for. The `usual` ones run by default, and `all` adds the `further` ones.
    pub(crate) fn scenarios<'a>(
        &self,
        usual: &[&'a str],
        further: &[&'a str],
    ) -> Result<Vec<&'a str>> {
        let known = [usual, further].concat();
        let is_known = |name: &&String| *name == "all" || known.contains(&name.as_str());
        if let Some(name) = self.scenarios.iter().find(|name| !is_known(name)) {
            bail!("there is no scenario {name:?}; choose from {} or all", known.join(", "));
        }
        if self.scenarios.is_empty() {
            return Ok(usual.to_vec());
        }
        let is_asked =
            |name: &&str| self.scenarios.iter().any(|asked| asked == name || asked == "all");
        Ok(known.into_iter().filter(is_asked).collect())
    }

    /// Prints what the figures were measured on.
    pub(crate) async fn print_conditions_on(&self, mongo: &Mongo, rabbit: &Rabbit) {
        let cores = std::thread::available_parallelism().map_or(0, usize::from);
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let model = model.map_or(std::env::consts::ARCH, |(_, model)| model.trim());
        let build = mongo.admin(doc! { "buildInfo": 1 }).await;
        let mongodb = build.get_str("version").unwrap_or("of an unknown version");
        let rabbitmq = rabbit.client().await.version();
        let profile = if cfg!(debug_assertions) { "debug" } else { "release" };
        println!("{cores} cores of {model}; MongoDB {mongodb}; RabbitMQ {rabbitmq}.");
        println!("A {profile} build; each figure is the median of {} run(s).\n", self.runs());
    }

    /// Starts the shared servers, and prints what the figures were measured on.
    pub(crate) async fn print_conditions(&self) {
        let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
        self.print_conditions_on(mongo, rabbit).await;
    }
}
