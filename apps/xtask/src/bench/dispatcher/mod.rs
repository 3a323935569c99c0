//! dispatcherd's throughput, memory and latency, beside baselines from the same run.

mod backlog;
pub(super) mod baseline;
mod chart;
mod drain;
mod feeds;
mod fleet;
mod latency;
mod matrix;
mod memory;
mod outbox;
mod progress;
mod relay;
mod rig;
mod snapshot;
mod stream;
mod workload;

use anyhow::{Result, ensure};
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, RabbitOptions};

use self::rig::Rig;
use self::workload::Workload;
use super::Args;
use crate::cargo;

const USUAL: [&str; 8] =
    ["drain", "uniform", "bursts", "zipf", "hot", "outbox", "stream", "latency"];
const FURTHER: [&str; 9] =
    ["large", "tls", "busy", "feeds", "fleet", "memory", "replay-memory", "stuck-key", "snapshot"];

pub(super) async fn run(args: &Args) -> Result<()> {
    let scenarios = args.scenarios(&USUAL, &FURTHER)?;
    ensure!(args.chart.is_none() || scenarios.contains(&"drain"), "--chart needs `drain`");
    let dispatcherd = cargo::binary("dispatcherd")?;
    let (mongo, rabbit) = tokio::join!(
        Mongo::start(mongo_options()),
        Rabbit::start(RabbitOptions::new().tls().streams())
    );
    args.print_conditions_on(&mongo, &rabbit).await;
    let far_uri = &rabbit.uri().replace(&rabbit.address(), &relay::start(rabbit.address())?);
    ensure!(*far_uri != rabbit.uri(), "the broker's URI does not hold its address");
    let rig = Rig { args, mongo: &mongo, rabbit: &rabbit, far_uri, dispatcherd, tls: false };
    for scenario in scenarios {
        match scenario {
            "drain" => drain::bursts(&rig).await?,
            "uniform" => matrix::run(&rig, Workload::Uniform).await?,
            "bursts" => matrix::run(&rig, Workload::Bursts).await?,
            "zipf" => matrix::run(&rig, Workload::Zipf).await?,
            "hot" => matrix::run(&rig, Workload::OneStream).await?,
            "outbox" => outbox::run(&rig).await?,
            "stream" => stream::run(&rig).await?,
            "latency" => latency::calm(&rig).await?,
            "large" => drain::large_commits(&rig).await?,
            "tls" => over_tls(&rig).await?,
            "busy" => latency::busy(&rig).await?,
            "feeds" => feeds::run(&rig).await?,
            "fleet" => fleet::run(&rig).await?,
            "memory" => memory::backlog(&rig).await?,
            "replay-memory" => memory::replay(&rig).await?,
            "stuck-key" => memory::stuck_key(&rig).await?,
            "snapshot" => snapshot::run(&rig).await?,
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
