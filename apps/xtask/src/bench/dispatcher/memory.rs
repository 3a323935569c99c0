//! Whether memory stays flat when there is ten times as much to send.

use anyhow::Result;

use super::backlog::{Backlog, Shape, Way};
use super::drain::middle;
use super::rig::{Build, MODES, Rig, figure};
use crate::bench::{Table, grouped};

pub(super) async fn backlog(rig: &Rig<'_>) -> Result<()> {
    let ways = MODES.map(|mode| (mode, Way::Live(mode, "stream")));
    tenfold(rig, "a backlog", rig.args.size(50_000, 2000), &ways).await
}

pub(super) async fn replay(rig: &Rig<'_>) -> Result<()> {
    tenfold(rig, "a replay", rig.args.size(100_000, 2000), &[("replay", Way::Replay("stream"))])
        .await
}

async fn tenfold(rig: &Rig<'_>, what: &str, count: usize, ways: &[(&str, Way)]) -> Result<()> {
    let columns = ["Source", "Commits", "Commits/s", "Peak MB"];
    let mut table = Table::new(format!("Memory in {what} of 1 KB commits"), &columns);
    let mut backlog = Backlog::new(rig, Shape::USUAL, 0).await?;
    for count in [count, count * 10] {
        backlog.grow_to(count).await?;
        for (name, way) in ways {
            let mut samples = Vec::new();
            for _ in 0..rig.args.runs() {
                samples.push(backlog.drain(Build::This, *way).await?);
            }
            let sample = middle(&samples);
            let (rate, peak) = (grouped(sample.per_second), figure(sample.peak_megabytes, 1));
            table.row([name.to_string(), grouped(count as f64), rate, peak]);
        }
    }
    table.print();
    backlog.discard().await
}
