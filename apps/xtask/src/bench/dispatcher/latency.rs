//! The time from the start of an insert to its arrival at a consumer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::Document;
use dispatcher_testkit::{Feed, Ledger};
use mongodb::Client;
use mongodb::options::WriteConcern;
use tokio::task::JoinSet;

use super::backlog::stop;
use super::rig::{Rig, figure};
use crate::bench::{Table, grouped, median, percentile};

/// The most inserts that wait at once. A machine that cannot keep the pace shows a lower rate.
const WRITERS: usize = 64;

/// A steady stream of single inserts.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) per_second: u32,
    pub(super) seconds: u32,
    pub(super) majority: bool,
}

/// One run; the times are in milliseconds.
pub(super) struct Timing {
    per_second: f64,
    insert: f64,
    pub(super) median: f64,
    p99: f64,
}

pub(super) async fn calm(rig: &Rig<'_>) -> Result<()> {
    compare(rig, Pace { per_second: 100, seconds: rig.args.size(4, 1), majority: true }).await
}

pub(super) async fn busy(rig: &Rig<'_>) -> Result<()> {
    for majority in [false, true] {
        compare(rig, Pace { per_second: 2000, seconds: rig.args.size(3, 1), majority }).await?;
    }
    Ok(())
}

async fn compare(rig: &Rig<'_>, pace: Pace) -> Result<()> {
    let cases = rig.builds_and_modes();
    let mut timings = Vec::from_iter(cases.iter().map(|_| Vec::new()));
    for _ in 0..rig.args.runs() {
        for (&(build, mode), timings) in cases.iter().zip(&mut timings) {
            let mut feed = rig.run_by(&rig.feed().await, build);
            let daemon = feed.set("feed.watch_mode", mode).start().await;
            timings.push(measure(rig, &feed, pace).await?);
            stop(&daemon).await?;
            rig.discard(feed).await?;
        }
    }
    let title = format!(
        "Insert-to-consumer latency at {} commits/s, with {} writers{}",
        grouped(pace.per_second.into()),
        if pace.majority { "majority" } else { "`w: 1`" },
        if rig.tls { " and TLS" } else { "" },
    );
    let columns = ["Watch mode", "Commits/s", "Insert ms", "Median ms", "× insert", "p99 ms"];
    let mut table = Table::new(title, &columns);
    for ((build, mode), timings) in cases.into_iter().zip(timings) {
        let of = |figure: fn(&Timing) -> f64| median(timings.iter().map(figure));
        table.row([
            build.label(mode),
            grouped(of(|timing| timing.per_second)),
            figure(of(|timing| timing.insert), 2),
            figure(of(|timing| timing.median), 2),
            figure(of(|timing| timing.median / timing.insert), 2),
            figure(of(|timing| timing.p99), 2),
        ]);
    }
    table.print();
    Ok(())
}

/// Writes to a feed whose dispatcherd runs and whose queue is empty.
pub(super) async fn measure(rig: &Rig<'_>, feed: &Feed, pace: Pace) -> Result<Timing> {
    let client = Client::with_uri_str(format!("{}&maxPoolSize={WRITERS}", rig.mongo.uri())).await?;
    let commits = client.database(feed.database.name()).collection::<Document>(feed.commits.name());
    let concern = if pace.majority { WriteConcern::majority() } else { WriteConcern::nodes(1) };
    let consumer = rig.rabbit.consume(&feed.queue);
    let ledger = Ledger::new(1000);

    // The first fifth of a second opens the connections, and is not counted.
    let (warm_up, counted) =
        (pace.per_second as usize / 5, (pace.per_second * pace.seconds) as usize);
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / pace.per_second);
    let (mut writers, mut inserts) = (JoinSet::new(), Vec::new());
    for _ in 0..warm_up + counted {
        ticks.tick().await;
        if writers.len() == WRITERS {
            inserts.push(writers.join_next().await.context("no writer")???);
        }
        let (commit, commits, concern) =
            (ledger.draft().size(1024).build(), commits.clone(), concern.clone());
        writers.spawn(async move {
            let started = Instant::now();
            commits.insert_one(&commit).write_concern(concern).await?;
            anyhow::Ok((started, started.elapsed(), commit.get_str("id")?.to_owned()))
        });
    }
    for insert in writers.join_all().await {
        inserts.push(insert?);
    }
    inserts.sort();
    let deliveries = consumer.wait_for(inserts.len()).await;
    client.shutdown().immediate(true).await;

    let arrivals: HashMap<_, _> = deliveries.iter().map(|got| (got.id(), got.at)).collect();
    let inserts = &inserts[warm_up..];
    let millis = |time: Duration| time.as_secs_f64() * 1e3;
    let mut latencies = Vec::new();
    for (started, _, id) in inserts {
        latencies.push(millis(*arrivals.get(id.as_str()).context("a commit is lost")? - *started));
    }
    Ok(Timing {
        per_second: (counted - 1) as f64 / (inserts[counted - 1].0 - inserts[0].0).as_secs_f64(),
        insert: median(inserts.iter().map(|(_, took, _)| millis(*took))),
        median: median(latencies.iter().copied()),
        p99: percentile(latencies, 99.0),
    })
}
