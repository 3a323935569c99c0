//! One workload under each ordering, into each type of queue, with the broker near and far.

use std::time::Duration;

use anyhow::Result;

use super::backlog::{Backlog, Route, SAMPLE_TIME, Way};
use super::baseline;
use super::rig::{Build, Rig, figure};
use super::workload::Workload;
use crate::bench::args::ORDERINGS;
use crate::bench::{Table, grouped, median};

/// The rates on one route, from each run.
#[derive(Default)]
struct Rates {
    bare: Vec<f64>,
    /// What the busiest stream's round trips allow, if each takes as long as a lone message's.
    bound: Vec<f64>,
    /// For each build and watch mode, and then for each ordering.
    ours: Vec<[Vec<f64>; ORDERINGS.len()]>,
}

pub(super) async fn run(rig: &Rig<'_>, workload: Workload) -> Result<()> {
    // The busiest stream takes a round trip for each of its commits, and none is left out.
    let count = rig.args.size(if workload == Workload::Zipf { 30_000 } else { 50_000 }, 2000);
    let mut backlog = Backlog::new(rig, workload, 1024, count).await?;
    let has_bound = matches!(workload, Workload::Zipf | Workload::OneStream);
    let mut columns = vec!["Queue, broker, watch mode", "Bare"];
    columns.extend(ORDERINGS);
    columns.extend(["keyed / pipelined", "pipelined / bare"]);
    columns.extend(has_bound.then_some("keyed / bound"));
    let (count, what) = (grouped(count as f64), workload.describe());
    let mut table =
        Table::new(format!("Commits/s, draining {count} 1 KB commits {what}"), &columns);
    for queue_type in ["classic", "quorum"] {
        for is_far in [false, true] {
            backlog.route = Route { queue_type, is_far };
            let rates = measure(rig, &backlog, has_bound).await?;
            let (bare, bound) = (median(rates.bare), median(rates.bound));
            for ((build, mode), ours) in rig.builds_and_modes().into_iter().zip(rates.ours) {
                let ours @ [_, keyed, pipelined] = ours.map(median);
                let distance = if is_far { "+2 ms" } else { "near" };
                let name = build.label(&format!("{queue_type}, {distance}, {mode}"));
                let rates = [bare].into_iter().chain(ours).map(rate);
                let ratios = [keyed / pipelined, pipelined / bare].into_iter();
                let ratios = ratios.chain(has_bound.then_some(keyed / bound));
                table.row([name].into_iter().chain(rates).chain(ratios.map(|it| figure(it, 2))));
            }
        }
    }
    table.print();
    backlog.discard().await
}

/// The cases take turns, so that a slow spell of the machine falls on all of them.
async fn measure(rig: &Rig<'_>, backlog: &Backlog<'_>, has_bound: bool) -> Result<Rates> {
    let message = backlog.warm_up().await?;
    let cases: Vec<(Build, &str)> = rig.builds_and_modes();
    let mut rates = Rates { ours: vec![Default::default(); cases.len()], ..Rates::default() };
    for _ in 0..rig.args.runs() {
        rates.bare.push(backlog.publish_bare(&message).await?.per_second);
        if has_bound {
            backlog.empty_queue().await;
            let count = rig.args.size(500, 50);
            let round_trips = baseline::round_trips(backlog.uri(), message.clone(), count).await?;
            rates.bound.push(round_trips.per_second / backlog.busiest_share());
        }
        for (&(build, mode), rates) in cases.iter().zip(&mut rates.ours) {
            for (ordering, rates) in ORDERINGS.into_iter().zip(rates) {
                if rig.args.measures(ordering) {
                    let is_uneven = ordering == "keyed" && backlog.workload != Workload::OneStream;
                    let most = if is_uneven { Duration::MAX } else { SAMPLE_TIME };
                    let sample = backlog.drain_for(build, Way::Live(mode, ordering), most).await?;
                    rates.push(sample.per_second);
                }
            }
        }
    }
    Ok(rates)
}

fn rate(per_second: f64) -> String {
    if per_second.is_nan() { "-".to_owned() } else { grouped(per_second) }
}
