//! How fast a backlog reaches a durable queue.

use anyhow::{Context, Result};

use super::backlog::{Backlog, Sample, Shape, Way};
use super::rig::{Build, MODES, Rig, figure};
use super::{baseline, chart};
use crate::bench::{Table, grouped, median};

#[derive(Clone, Copy)]
enum Case {
    Serial,
    Bare,
    Ours(Way),
    /// The same, by the build of `--against`.
    Other(Way),
}

pub(super) async fn classic(rig: &Rig<'_>) -> Result<()> {
    let mut cases = [vec![Case::Serial, Case::Bare], ours("stream"), ours("pipelined")].concat();
    cases.extend(["stream", "pipelined"].map(|ordering| Case::Ours(Way::Replay(ordering))));
    let count = rig.args.size(50_000, 3000);
    let rates =
        compare(rig, "1 KB commits over 1,000 streams", Shape::USUAL, count, &cases).await?;
    if let Some(file) = &rig.args.chart {
        let bars = cases.iter().zip(rates).map(|(case, rate)| chart::Bar {
            label: case.label(),
            value: rate,
            is_ours: matches!(case, Case::Ours(_)),
        });
        let svg = chart::draw("Confirmed 1 KB commits per second", &bars.collect::<Vec<_>>());
        std::fs::write(file, svg).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

pub(super) async fn quorum(rig: &Rig<'_>) -> Result<()> {
    let shape = Shape { queue_type: "quorum", ..Shape::USUAL };
    let cases = [vec![Case::Bare], ours("stream"), ours("pipelined")].concat();
    let count = rig.args.size(30_000, 3000);
    compare(rig, "1 KB commits over 1,000 streams", shape, count, &cases).await.map(drop)
}

pub(super) async fn hot_stream(rig: &Rig<'_>) -> Result<()> {
    let shape = Shape { streams: 1, ..Shape::USUAL };
    let cases = [vec![Case::Serial, Case::Bare], ours("stream"), ours("pipelined")].concat();
    let count = rig.args.size(8000, 3000);
    compare(rig, "1 KB commits of one stream", shape, count, &cases).await.map(drop)
}

pub(super) async fn large_commits(rig: &Rig<'_>) -> Result<()> {
    let shape = Shape { bytes: 100 * 1024, ..Shape::USUAL };
    let cases = [vec![Case::Bare], ours("stream")].concat();
    let count = rig.args.size(3000, 500);
    compare(rig, "100 KB commits over 1,000 streams", shape, count, &cases).await.map(drop)
}

pub(super) async fn tls(rig: &Rig<'_>) -> Result<()> {
    let what = "1 KB commits over 1,000 streams, dispatcherd alone with TLS to both servers";
    let cases = [vec![Case::Bare], ours("stream")].concat();
    compare(rig, what, Shape::USUAL, rig.args.size(50_000, 3000), &cases).await.map(drop)
}

fn ours(ordering: &'static str) -> Vec<Case> {
    MODES.map(|mode| Case::Ours(Way::Live(mode, ordering))).to_vec()
}

/// Prints a table of the cases, and returns their rates.
async fn compare(
    rig: &Rig<'_>,
    what: &str,
    shape: Shape,
    count: usize,
    cases: &[Case],
) -> Result<Vec<f64>> {
    let others = cases.iter().filter_map(|case| match case {
        Case::Ours(way) if rig.builds().contains(&Build::Other) => Some(Case::Other(*way)),
        _ => None,
    });
    let cases = &Vec::from_iter(cases.iter().copied().chain(others));
    let backlog = Backlog::new(rig, shape, count).await?;
    // This warms both servers, and gives the baselines their message.
    backlog.drain(Build::This, Way::Live(MODES[1], "pipelined")).await?;
    let message = rig.rabbit.client().await.next(&backlog.feed.queue).await;

    // The cases take turns, so that a slow spell of the machine falls on all of them.
    let mut samples = vec![Vec::new(); cases.len()];
    for _ in 0..rig.args.runs() {
        for (case, samples) in cases.iter().zip(&mut samples) {
            let uri = rig.rabbit.uri();
            samples.push(match case {
                Case::Ours(way) => backlog.drain(Build::This, *way).await?,
                Case::Other(way) => backlog.drain(Build::Other, *way).await?,
                Case::Bare => {
                    backlog.empty_queue().await;
                    let sample = baseline::bare(uri, message.clone(), count).await?;
                    backlog.expect_queued(count).await;
                    sample
                }
                Case::Serial => {
                    let count = rig.args.size(1000, 100);
                    backlog.empty_queue().await;
                    let sample = baseline::serial(&uri, &message, &backlog.feed, count).await?;
                    backlog.expect_queued(count).await;
                    sample
                }
            });
        }
    }
    backlog.discard().await?;

    let title =
        format!("Draining {} {what}, into a {} queue", grouped(count as f64), shape.queue_type);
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
            Self::Ours(Way::Live(mode, "stream")) => format!("dispatcherd, {mode}"),
            Self::Ours(Way::Live(mode, ordering)) => format!("dispatcherd, {mode}, {ordering}"),
            Self::Ours(Way::Replay("stream")) => "dispatcherd, replay".into(),
            Self::Ours(Way::Replay(ordering)) => format!("dispatcherd, replay, {ordering}"),
        }
    }
}
