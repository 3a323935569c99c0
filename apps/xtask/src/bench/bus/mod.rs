//! The bus beside bare amqprs and magicbus, with 1 KB messages and a durable classic queue.

mod memory;
mod rates;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Args;

/// The window of the bare publisher.
const IN_FLIGHT: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    number: usize,
    note: String,
}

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

impl Order {
    fn sample() -> Self {
        Self { number: 1, note: "x".repeat(1000) }
    }
}

/// Gives the client one thread, as Node and the bare publisher have.
async fn on_one_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    tokio::task::spawn_blocking(move || runtime()?.block_on(work())).await?
}
