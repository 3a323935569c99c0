//! Resident memory while one process publishes and handles a long run of messages.

use std::sync::Arc;

use anyhow::{Context, Result};
use dispatcher_bus::{Broker, Message, Subscriber};
use dispatcher_testkit::{Rabbit, in_time, unique};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::workload::{IN_FLIGHT, Order, on_one_thread};
use crate::bench::{Args, Table, grouped};

const STEPS: usize = 5;
/// How far publishing may run ahead of handling, which keeps the broker's disk out of it.
const LEAD: u32 = 4096;

pub(super) async fn run(args: &Args) -> Result<()> {
    let (uri, step) = (Rabbit::shared().await.uri(), args.size(1_000_000, 10_000) / STEPS);
    let table = on_one_thread(async move || {
        let broker = Broker::connect(&uri, &unique("bench"), "app").await?;
        let (publisher, lead) =
            (broker.publisher().await?, Arc::new(Semaphore::new(LEAD as usize)));
        let handled = lead.clone();
        Subscriber::new()
            .bind(publisher.route().clone(), "#")
            // A new key for each message, so that one that was never freed would show.
            .order_by(|message: &Message| message.id().map(str::to_owned))
            .on("order", async move |_: Order, _| {
                handled.add_permits(1);
                Ok(())
            })
            .start(&broker)
            .await?;

        let title = "Memory of one process that publishes and handles, ordered by a key each";
        let (mut table, order) = (Table::new(title, &["Messages", "Resident MB"]), Order::sample());
        table.row(["0".to_owned(), resident()?]);
        for done in 1..=STEPS {
            let calls = stream::iter(0..step).map(async |_| {
                lead.acquire().await?.forget();
                anyhow::Ok(publisher.publish("order", &order).await?)
            });
            calls.buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
            drop(in_time("the handlers", lead.acquire_many(LEAD)).await?);
            table.row([grouped((done * step) as f64), resident()?]);
        }
        broker.shutdown().await;
        Ok(table)
    });
    table.await?.print();
    Ok(())
}

fn resident() -> Result<String> {
    let status = std::fs::read_to_string("/proc/self/status").context("memory needs Linux")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()).context("no VmRSS")?;
    Ok(format!("{:.1}", kibibytes.parse::<f64>()? * 1024.0 / 1e6))
}
