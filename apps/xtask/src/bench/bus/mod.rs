//! The bus beside bare amqprs and magicbus, with 1 KB messages and a durable classic queue.

mod memory;
mod rates;
mod workload;

use anyhow::Result;

use super::Args;

pub(super) async fn run(args: &Args) -> Result<()> {
    let scenarios = args.scenarios(&["memory", "publish", "consume"], &[])?;
    args.print_conditions().await;
    for scenario in scenarios {
        match scenario {
            // First, so that what the others have freed cannot hide growth.
            "memory" => memory::run(args).await?,
            "publish" => rates::publish(args).await?,
            _ => rates::consume(args).await?,
        }
    }
    Ok(())
}
