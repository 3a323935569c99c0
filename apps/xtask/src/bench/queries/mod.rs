//! queryd beside other ways of keeping up, and with thousands of queries on one collection.

mod latency;
mod rig;
mod scale;

use anyhow::Result;
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit};

use super::Args;
use crate::cargo;

pub(super) async fn run(args: &Args) -> Result<()> {
    let scenarios = args.scenarios(&["latency", "scale"], &[])?;
    let queryd = cargo::binary("queryd")?;
    // Its own server, whose counters show nothing else.
    let (mongo, rabbit) = tokio::join!(Mongo::start(MongoOptions::new()), Rabbit::shared());
    args.print_conditions_on(&mongo, rabbit).await;
    for scenario in scenarios {
        match scenario {
            "latency" => latency::run(args, &queryd, &mongo, rabbit).await?,
            _ => scale::run(args, &queryd, &mongo, rabbit).await?,
        }
    }
    Ok(())
}
