//! `cargo xtask chaos`: random real faults under load, and a count of what they cost.

mod faults;
mod world;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use dispatcher_testkit::TEST_TIMEOUT;

use self::faults::Fault;
use self::world::{Lane, World};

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
    /// The feeds' `ordering`
    #[arg(long, default_value = "stream", value_parser = ["stream", "keyed"])]
    ordering: String,
    /// The faults to choose from [default: all]
    faults: Vec<Fault>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let kinds = if args.faults.is_empty() { Fault::value_variants() } else { &args.faults };
    let mut world = World::start(seed, &args.ordering).await?;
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
    ensure!(recovered, "commits were still missing {TEST_TIMEOUT:?} after the last fault");
    ensure!(sound, "commits arrived out of order, or were never written");
    Ok(())
}
