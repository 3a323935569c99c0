//! What many feeds in one process cost while they are idle, and what they cost a busy one.

use std::time::{Duration, Instant};

use anyhow::Result;
use bson::{Document, doc};
use dispatcher_testkit::{Commit, Feed, unique};

use super::backlog::stop;
use super::latency::{Pace, measure};
use super::rig::{MODES, Rig, figure, megabytes};
use crate::bench::{Table, median};

pub(super) async fn run(rig: &Rig<'_>) -> Result<()> {
    let columns =
        ["Watch mode", "Feeds", "Peak MB", "Idle CPU, % of a core", "Busy feed's median ms"];
    let mut table = Table::new("Many feeds in one process, one at 100 commits/s", &columns);
    for mode in MODES {
        for count in [1, 10, 100] {
            let mut feed = rig.feed().await;
            // The first feed keeps the collection of `[feed]`.
            feed.set("feed.watch_mode", mode).set("feeds.f0.checkpoint_key", "f0");
            for index in 1..count {
                let name = format!("f{index}");
                feed.database.create_collection(&name).await?;
                feed.set(&format!("feeds.{name}.collection"), name.as_str());
                feed.set(&format!("feeds.{name}.checkpoint_key"), name.as_str());
            }
            let mut samples = Vec::new();
            for _ in 0..rig.args.runs() {
                samples.push(sample(rig, &feed, count).await?);
            }
            let of = |index: usize| median(samples.iter().map(|sample| sample[index]));
            let figures = [figure(of(0), 1), figure(of(1), 1), figure(of(2), 2)];
            table.row([mode.to_owned(), count.to_string()].into_iter().chain(figures));
            rig.discard(feed).await?;
        }
    }
    table.print();
    Ok(())
}

/// Peak megabytes, idle percent, and the first feed's latency.
async fn sample(rig: &Rig<'_>, feed: &Feed, count: usize) -> Result<[f64; 3]> {
    feed.commits.delete_many(doc! {}).await?;
    let daemon = feed.start().await;
    // Each feed shows that it works, and takes the buffers that it keeps.
    for index in 1..count {
        let commits = feed.database.collection::<Document>(&format!("f{index}"));
        commits.insert_one(Commit::new(unique("order"), 0).size(1024).build()).await?;
    }
    daemon.wait_for_metric("published_total", (count - 1) as f64).await;
    feed.redeclare_queue(rig.rabbit, serde_json::json!({})).await;

    let cpu_seconds = || daemon.cpu_time().map_or(f64::NAN, |time| time.as_secs_f64());
    let (started, before) = (Instant::now(), cpu_seconds());
    tokio::time::sleep(Duration::from_secs(rig.args.size(5, 1))).await;
    let idle = 100.0 * (cpu_seconds() - before) / started.elapsed().as_secs_f64();

    // Idle feeds save every five seconds, so a shorter run would see all of that or none.
    let pace = Pace { per_second: 100, seconds: rig.args.size(5, 1), majority: true };
    let timing = measure(rig, feed, pace).await?;
    let peak = megabytes(daemon.peak_memory());
    stop(&daemon).await?;
    Ok([peak, idle, timing.median])
}
