//! `cargo xtask demo`: real servers, and a scene for each part of the product.

mod commits;
mod outbox;
mod projector;
mod queries;
mod stage;

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};

use self::stage::{Stage, heading};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Leaves the servers and dispatcherd running until Ctrl-C, and prints a config to try
    #[arg(long)]
    keep: bool,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let mut finished = false;
    let show = async {
        let stage = Stage::prepare().await?;

        let feed = commits::play(&stage).await?;
        outbox::play(&stage).await?;
        projector::play(&stage).await?;
        queries::play(&stage).await?;

        finished = true;
        if args.keep {
            commits::keep_running(&stage, feed).await?;
        }
        anyhow::Ok(())
    };
    let mut stop = pin!(dispatcher_bus::stop_signal()?);
    // Dropping the show kills its processes and removes their data.
    tokio::select! {
        biased;
        () = &mut stop => {}
        outcome = Box::pin(show) => if let Err(error) = outcome {
            // Ctrl-C also ends cargo, and the failed build can be noticed before the signal.
            tokio::time::timeout(Duration::from_millis(200), stop).await.map_err(|_| error)?;
        },
    }
    heading("Everything is stopped, and its data is removed");
    if !finished {
        bail!("interrupted");
    }
    Ok(())
}
