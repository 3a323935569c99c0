//! `cargo xtask chaos`: random real faults under load, and a count of what they cost.

mod faults;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use dispatcher_testkit::{
    Consumer, Daemon, Feed, Ledger, Mongo, MongoOptions, PATIENCE, Proxy, Rabbit, RabbitOptions,
};
use serde_json::json;

use self::faults::Fault;
use crate::bench::Table;
use crate::cargo;

const LEASE: Duration = Duration::from_secs(3);
/// Each feed gets up to 250 commits a second.
const WRITERS: usize = 10;
const PAUSE: Duration = Duration::from_millis(40);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long to keep causing faults
    #[arg(long, default_value = "3m", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Repeats the faults of an earlier run, in the same order [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// The faults to choose from [default: all]
    faults: Vec<Fault>,
}

/// A replica set and a broker cluster of three nodes each, and a feed in each watch mode.
struct World {
    feeds: Vec<Lane>,
    /// One in front of each broker node. Only the daemons go through them.
    proxies: Vec<Proxy>,
    mongo: Mongo,
    rabbit: Rabbit,
    random: fastrand::Rng,
}

/// One feed, with two daemons that compete for it.
struct Lane {
    mode: &'static str,
    feed: Feed,
    daemons: [Daemon; 2],
    ledger: Ledger,
    consumer: Consumer,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let kinds = if args.faults.is_empty() { Fault::value_variants() } else { &args.faults };
    let mut world = World::start(seed).await?;
    let write = |lane: &Lane| lane.ledger.parallel_load(&lane.feed.commits, PAUSE, WRITERS);
    let loads: Vec<_> = world.feeds.iter().map(write).collect();

    println!("seed {seed}");
    let started = Instant::now();
    let (mut waiting, mut caused) = (Vec::new(), 0);
    let mut recovered = world.catch_up().await;
    while recovered && started.elapsed() < args.time {
        // Each kind has its turn before any comes again.
        if waiting.is_empty() {
            waiting = kinds.to_vec();
            world.random.shuffle(&mut waiting);
        }
        let fault = waiting.swap_remove(0);
        let name = fault.to_possible_value().expect("a visible fault");
        println!("{:>5} s  {}", started.elapsed().as_secs(), name.get_name());
        fault.cause(&mut world).await;
        caused += 1;
        // Half of the faults strike while the daemons still recover from the one before.
        recovered = world.random.bool() || world.catch_up().await;
    }
    for load in loads {
        load.stop().await;
    }
    recovered = recovered && world.catch_up().await;

    let title = format!("\n{caused} faults in {} s, from seed {seed}", started.elapsed().as_secs());
    let sound = world.report(title);
    if !(recovered && sound) {
        for daemon in world.feeds.iter().flat_map(|lane| &lane.daemons) {
            eprintln!("---- dispatcherd {} ----\n{}", daemon.pid(), daemon.output());
        }
    }
    ensure!(recovered, "commits were still missing {PATIENCE:?} after the last fault");
    ensure!(sound, "commits arrived out of order, or were never written");
    Ok(())
}

impl World {
    async fn start(seed: u64) -> Result<Self> {
        let dispatcherd = cargo::binary("dispatcherd")?;
        eprintln!("starting three MongoDB nodes and three RabbitMQ nodes");
        // Small enough to roll in seconds, and large enough for a member that was down to catch up.
        let mongo = MongoOptions::new().three_nodes().arg("--oplogSize=16").arg("--syncdelay=1");
        let (mongo, rabbit) =
            tokio::join!(Mongo::start(mongo), Rabbit::start(RabbitOptions::new().three_nodes()));
        let proxies = rabbit.proxies();
        let uris: Vec<_> = proxies.iter().map(|proxy| rabbit.uri_via(proxy)).collect();
        let mut feeds = Vec::new();
        for mode in ["changeStream", "oplog"] {
            let mut feed = Feed::create(&dispatcherd, &mongo, &rabbit).await;
            feed.redeclare_queue(&rabbit, json!({ "x-queue-type": "quorum" })).await;
            feed.set("feed.watch_mode", mode).set("rabbitmq.uri", uris.clone());
            feed.set("lease.ttl", humantime::format_duration(LEASE).to_string());
            // With the default, each replay would send nearly the whole run again.
            feed.set("feed.replay_lookback", "30s");
            let daemons = [feed.start().await, feed.spawn()];
            let consumer = rabbit.consume(&feed.queue);
            feeds.push(Lane { mode, feed, daemons, ledger: Ledger::new(30), consumer });
        }
        Ok(Self { feeds, proxies, mongo, rabbit, random: fastrand::Rng::with_seed(seed) })
    }

    /// Waits until as many different commits have arrived as are written now.
    async fn catch_up(&self) -> bool {
        let deadline = Instant::now() + PATIENCE;
        for lane in &self.feeds {
            let written = lane.ledger.written();
            loop {
                lane.daemons.iter().for_each(|daemon| daemon.assert_running());
                let audit = lane.ledger.audit(lane.consumer.ids());
                if audit.written - audit.lost.len() >= written {
                    break;
                } else if Instant::now() > deadline {
                    return false;
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
        true
    }

    /// Prints the counts, and says whether order held and nothing was made up.
    fn report(&self, title: String) -> bool {
        let columns = ["Watch mode", "Written", "Lost", "Duplicated", "Out of order"];
        let (mut table, mut sound) = (Table::new(title, &columns), true);
        for lane in &self.feeds {
            let audit = lane.ledger.audit(lane.consumer.ids());
            let counts =
                [audit.written, audit.lost.len(), audit.duplicated, audit.out_of_order.len()];
            table.row([lane.mode.to_owned()].into_iter().chain(counts.map(|n| n.to_string())));
            sound &= audit.out_of_order.is_empty() && audit.unexpected.is_empty();
        }
        table.print();
        sound
    }
}
