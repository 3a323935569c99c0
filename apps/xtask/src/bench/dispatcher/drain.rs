//! How fast a backlog reaches a durable queue.

use anyhow::{Context, Result};

use super::backlog::{Backlog, SAMPLE_TIME, Way};
use super::rig::{Build, MODES, Rig, Sample, figure};
use super::workload::Workload;
use super::{baseline, chart};
use crate::bench::args::ORDERINGS;
use crate::bench::{Table, grouped, median};

#[derive(Clone, Copy)]
enum Case {
    Serial,
    Bare,
    Ours(Way),
    /// The same, by the build of `--against`.
    Other(Way),
}

pub(super) async fn bursts(rig: &Rig<'_>) -> Result<()> {
    let orderings = || ORDERINGS.into_iter().filter(|ordering| rig.args.measures(ordering));
    let mut cases = vec![Case::Serial, Case::Bare];
    cases.extend(orderings().flat_map(ours));
    cases.extend(orderings().map(|ordering| Case::Ours(Way::Replay(ordering))));
    let count = rig.args.size(50_000, 3000);
    let rates = compare(rig, 1, count, &cases).await?;
    if let Some(file) = &rig.args.chart {
        let is_shown = |(case, _): &(&Case, f64)| !matches!(case, Case::Ours(Way::Replay(_)));
        let bars = cases.iter().zip(rates).filter(is_shown).map(|(case, rate)| chart::Bar {
            label: case.label(),
            value: rate,
            is_ours: matches!(case, Case::Ours(_)),
        });
        let title = "Confirmed 1 KB commits per second, in bursts of 1 to 5 for each stream";
        let svg = chart::draw(title, &bars.collect::<Vec<_>>());
        std::fs::write(file, svg).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

pub(super) async fn large_commits(rig: &Rig<'_>) -> Result<()> {
    let cases = [&[Case::Bare][..], &ours("keyed")].concat();
    compare(rig, 100, rig.args.size(3000, 500), &cases).await.map(drop)
}

pub(super) async fn tls(rig: &Rig<'_>) -> Result<()> {
    let cases = [&[Case::Bare][..], &ours("keyed")].concat();
    compare(rig, 1, rig.args.size(50_000, 3000), &cases).await.map(drop)
}

fn ours(ordering: &'static str) -> [Case; 2] {
    MODES.map(|mode| Case::Ours(Way::Live(mode, ordering)))
}

/// Prints a table of the cases, and returns their rates.
async fn compare(
    rig: &Rig<'_>,
    kilobytes: usize,
    count: usize,
    cases: &[Case],
) -> Result<Vec<f64>> {
    let others = cases.iter().filter_map(|case| match case {
        Case::Ours(way) if rig.builds().contains(&Build::Other) => Some(Case::Other(*way)),
        _ => None,
    });
    let cases = &Vec::from_iter(cases.iter().copied().chain(others));
    let backlog = Backlog::new(rig, Workload::Bursts, kilobytes << 10, count).await?;
    let message = backlog.warm_up().await?;

    let drain = async |build, way| match way {
        Way::Live(_, "stream") | Way::Replay("stream") => {
            backlog.drain_for(build, way, SAMPLE_TIME).await
        }
        _ => backlog.drain(build, way).await,
    };
    // The cases take turns, so that a slow spell of the machine falls on all of them.
    let mut samples = vec![Vec::new(); cases.len()];
    for _ in 0..rig.args.runs() {
        for (case, samples) in cases.iter().zip(&mut samples) {
            samples.push(match case {
                Case::Ours(way) => drain(Build::This, *way).await?,
                Case::Other(way) => drain(Build::Other, *way).await?,
                Case::Bare => backlog.publish_bare(&message).await?,
                Case::Serial => {
                    let (count, uri) = (rig.args.size(1000, 100), backlog.uri());
                    backlog.empty_queue().await;
                    let sample = baseline::serial(&uri, &message, &backlog.feed, count).await?;
                    backlog.expect_queued(count..=count).await;
                    sample
                }
            });
        }
    }
    backlog.discard().await?;

    let title = format!(
        "Draining {} {kilobytes} KB commits {}, into a classic queue{}",
        grouped(count as f64),
        Workload::Bursts.describe(),
        if rig.tls { ", with TLS from dispatcherd to both servers" } else { "" },
    );
    table(title, cases, &samples).print();
    Ok(samples.iter().map(|samples| middle(samples).per_second).collect())
}

fn table(title: String, cases: &[Case], samples: &[Vec<Sample>]) -> Table {
    let of = |wanted: fn(&Case) -> bool| {
        middle(cases.iter().position(wanted).map_or(&[], |index| &samples[index]))
    };
    let serial = of(|case| matches!(case, Case::Serial));
    let bare = of(|case| matches!(case, Case::Bare));
    let columns = [
        "Publisher",
        "Commits/s",
        "Spread",
        "× serial",
        "× bare",
        "CPU µs",
        "× bare CPU",
        "Peak MB",
    ];
    let mut table = Table::new(title, &columns);
    for (case, samples) in cases.iter().zip(samples) {
        let sample = middle(samples);
        let rates = || samples.iter().map(|sample| sample.per_second);
        let spread = rates().fold(f64::MIN, f64::max) - rates().fold(f64::MAX, f64::min);
        table.row([
            case.label(),
            grouped(sample.per_second),
            format!("{:.0}%", 100.0 * spread / sample.per_second),
            figure(sample.per_second / serial.per_second, 1),
            figure(sample.per_second / bare.per_second, 2),
            figure(sample.cpu_micros, 1),
            figure(sample.cpu_micros / bare.cpu_micros, 2),
            figure(sample.peak_megabytes, 1),
        ]);
    }
    table
}

/// The median of each figure.
pub(super) fn middle(samples: &[Sample]) -> Sample {
    let of = |figure: fn(&Sample) -> f64| median(samples.iter().map(figure));
    Sample {
        per_second: of(|sample| sample.per_second),
        cpu_micros: of(|sample| sample.cpu_micros),
        peak_megabytes: of(|sample| sample.peak_megabytes),
    }
}

impl Case {
    fn label(self) -> String {
        match self {
            Self::Serial => "serial baseline".into(),
            Self::Bare => "bare publisher".into(),
            Self::Other(way) => Build::Other.label(&Self::Ours(way).label()),
            Self::Ours(way) => format!("dispatcherd, {}", way.label()),
        }
    }
}
