//! Whether memory stays flat when there is ten times as much to send, or when one key is stuck.

use std::time::Duration;

use amqprs::channel::QueueBindArguments;
use anyhow::{Result, ensure};
use dispatcher_testkit::{Amqp, eventually};
use serde_json::json;

use super::backlog::{Backlog, Way, stop};
use super::drain::middle;
use super::rig::{Build, MODES, Rig, figure, megabytes};
use super::workload::Workload;
use crate::bench::{Table, grouped, median};

pub(super) async fn backlog(rig: &Rig<'_>) -> Result<()> {
    let ways = MODES.map(|mode| Way::Live(mode, "keyed"));
    tenfold(rig, "a backlog", rig.args.size(50_000, 2000), &ways).await
}

pub(super) async fn replay(rig: &Rig<'_>) -> Result<()> {
    tenfold(rig, "a replay", rig.args.size(100_000, 2000), &[Way::Replay("keyed")]).await
}

/// A second queue refuses every commit of the first stream, which is the busiest one.
pub(super) async fn stuck_key(rig: &Rig<'_>) -> Result<()> {
    let columns = ["Commits, watch mode", "Commits that pass", "Peak MB"];
    let mut table = Table::new("Memory of a keyed feed whose first stream is refused", &columns);
    for workload in [Workload::Bursts, Workload::Zipf, Workload::OneStream] {
        let backlog = Backlog::new(rig, workload, 1024, rig.args.size(50_000, 2000)).await?;
        let (amqp, full) = (rig.rabbit.client().await, format!("{}.full", backlog.feed.queue));
        let limit = json!({ "x-max-length": 0, "x-overflow": "reject-publish" });
        amqp.declare_queue_with(&full, limit).await;
        let mut binding = QueueBindArguments::new(&full, &backlog.feed.exchange, "");
        binding.arguments(Amqp::table(&json!({ "streamId": "order-0" })));
        amqp.channel().queue_bind(binding).await?;
        for mode in MODES {
            let (mut passed, mut peaks) = (Vec::new(), Vec::new());
            for _ in 0..rig.args.runs() {
                let daemon = backlog.spawn(Build::This, Way::Live(mode, "keyed")).await?;
                daemon.wait_for_metric("nacked_total", 1.0).await;
                let mut last = None;
                let published = eventually("the window to be full", async || {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    let published = daemon.metric("published_total").await;
                    last.replace(published).filter(|last| *last == published)
                })
                .await;
                ensure!(published < backlog.count as f64, "no commit was held up");
                passed.push(published);
                peaks.push(megabytes(daemon.peak_memory()));
                stop(&daemon).await?;
            }
            let name = format!("{}, {mode}", workload.describe());
            table.row([name, grouped(median(passed)), figure(median(peaks), 1)]);
        }
        amqp.delete_queue(&full).await;
        backlog.discard().await?;
    }
    table.print();
    Ok(())
}

async fn tenfold(rig: &Rig<'_>, what: &str, count: usize, ways: &[Way]) -> Result<()> {
    let columns = ["Source", "Commits", "Commits/s", "Peak MB"];
    let mut table = Table::new(format!("Memory in {what} of 1 KB commits in bursts"), &columns);
    let mut backlog = Backlog::new(rig, Workload::Bursts, 1024, 0).await?;
    for count in [count, count * 10] {
        backlog.grow_to(count).await?;
        for way in ways {
            let mut samples = Vec::new();
            for _ in 0..rig.args.runs() {
                samples.push(backlog.drain(Build::This, *way).await?);
            }
            let sample = middle(&samples);
            let (rate, peak) = (grouped(sample.per_second), figure(sample.peak_megabytes, 1));
            table.row([way.label(), grouped(count as f64), rate, peak]);
        }
    }
    table.print();
    backlog.discard().await
}
