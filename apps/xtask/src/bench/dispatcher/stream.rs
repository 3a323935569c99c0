//! How fast a backlog reaches a RabbitMQ stream, beside the bare AMQP publisher and beside the rate at
//! which MongoDB delivers the change stream alone.

use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, Timestamp, doc};
use dispatcher_testkit::{Delivery, Feed};

use super::backlog::{Backlog, stop};
use super::rig::{MODES, Rig, Sample, figure};
use super::workload::Workload;
use super::{baseline, drain, relay};
use crate::bench::{Table, grouped, median};

const WORKLOADS: [Workload; 4] =
    [Workload::Uniform, Workload::Bursts, Workload::Zipf, Workload::OneStream];
const CHANGE_STREAM: &str = MODES[0];
const OPLOG: &str = MODES[1];
const CASES: [Case; 6] = [
    Case::Bare,
    Case::ChangeStreamAlone,
    Case::Near(OPLOG),
    Case::Near(CHANGE_STREAM),
    Case::Far(OPLOG),
    Case::Far(CHANGE_STREAM),
];

#[derive(Clone, Copy)]
enum Case {
    Bare,
    ChangeStreamAlone,
    /// dispatcherd in this watch mode.
    Near(&'static str),
    /// The same, with the broker behind the relay.
    Far(&'static str),
}

/// A sample, and the servers' processor time for each commit of it.
#[derive(Clone, Copy)]
struct Cost {
    sample: Sample,
    broker_micros: f64,
    mongod_micros: f64,
}

struct StreamBacklog<'a> {
    rig: &'a Rig<'a>,
    backlog: Backlog<'a>,
    /// The backlog's feed, publishing to `stream`.
    feed: Feed,
    stream: String,
    far_uri: &'a str,
    /// For each watch mode, its checkpoint from before the first commit.
    checkpoints: Vec<(&'static str, Document)>,
    before_first_commit: Timestamp,
}

pub(super) async fn run(rig: &Rig<'_>) -> Result<()> {
    let address = rig.rabbit.stream_address();
    let far_uri = rig.rabbit.stream_uri().replace(&address, &relay::start(address.clone())?);
    let count = rig.args.size(50_000, 3000);
    let columns = [
        "Commits",
        "oplog / bare (2)",
        "changeStream / its target (1)",
        "+2 ms / near, oplog (0.9)",
        "+2 ms / near, changeStream (0.9)",
        "Peak MB (40)",
    ];
    let title = "The stream publisher against its targets, which are in brackets. That of changeStream \
                 is 0.9 of the change stream alone, or twice the bare publisher if that is lower";
    let mut targets = Table::new(title, &columns);
    for workload in WORKLOADS {
        let backlog = StreamBacklog::new(rig, workload, count, &far_uri).await?;
        let costs = backlog.compare().await?;
        backlog.discard().await?;
        table(workload, count, &costs).print();

        let [bare, alone, oplog, changes, far_oplog, far_changes] =
            costs.map(|cost| cost.sample.per_second);
        let target = (0.9 * alone).min(2.0 * bare);
        let ratios = [oplog / bare, changes / target, far_oplog / oplog, far_changes / changes];
        let peak = costs.iter().map(|cost| cost.sample.peak_megabytes).fold(f64::NAN, f64::max);
        let cells = ratios.map(|ratio| figure(ratio, 2)).into_iter().chain([figure(peak, 1)]);
        targets.row([workload.describe().to_owned()].into_iter().chain(cells));
    }
    targets.print();
    Ok(())
}

impl<'a> StreamBacklog<'a> {
    async fn new(
        rig: &'a Rig<'a>,
        workload: Workload,
        count: usize,
        far_uri: &'a str,
    ) -> Result<Self> {
        let mut backlog = Backlog::new(rig, workload, 1024, 0).await?;
        let mut feed = backlog.feed.clone();
        let stream = feed.make_stream(rig.rabbit);
        let mut checkpoints = Vec::new();
        for mode in MODES {
            stop(&feed.set("feed.watch_mode", mode).start().await).await?;
            checkpoints.push((mode, feed.checkpoint().await));
            feed.checkpoints().delete_many(doc! {}).await?;
        }
        let before_first_commit =
            rig.mongo.admin(doc! { "hello": 1 }).await.get_timestamp("operationTime")?;
        backlog.grow_to(count).await?;
        Ok(Self { rig, backlog, feed, stream, far_uri, checkpoints, before_first_commit })
    }

    /// The medians of each case. The cases take turns, so that a slow spell falls on all of them.
    async fn compare(&self) -> Result<[Cost; CASES.len()]> {
        let message = self.backlog.warm_up().await?;
        let mut costs: [Vec<Cost>; CASES.len()] = Default::default();
        for _ in 0..self.rig.args.runs() {
            for (case, costs) in CASES.into_iter().zip(&mut costs) {
                costs.push(self.measure(case, &message).await?);
            }
        }
        Ok(costs.map(|costs| Cost {
            sample: drain::middle(&Vec::from_iter(costs.iter().map(|cost| cost.sample))),
            broker_micros: median(costs.iter().map(|cost| cost.broker_micros)),
            mongod_micros: median(costs.iter().map(|cost| cost.mongod_micros)),
        }))
    }

    async fn measure(&self, case: Case, message: &Delivery) -> Result<Cost> {
        let (Rig { rabbit, mongo, .. }, count) = (self.rig, self.backlog.count);
        self.backlog.empty_queue().await;
        rabbit.client().await.delete_queue(&self.stream).await;

        let before = (rabbit.cpu_time().await, mongo.cpu_time().await);
        let sample = match case {
            Case::Bare => baseline::bare(rabbit.uri(), message.clone(), count).await?,
            Case::ChangeStreamAlone => {
                baseline::change_stream(&self.feed, self.before_first_commit, count).await?
            }
            Case::Near(mode) => self.drain(mode, &rabbit.stream_uri()).await?,
            Case::Far(mode) => self.drain(mode, self.far_uri).await?,
        };
        let micros = |before: Option<Duration>, after: Option<Duration>| match (before, after) {
            (Some(before), Some(after)) => (after - before).as_micros() as f64 / count as f64,
            _ => f64::NAN,
        };
        let broker_micros = micros(before.0, rabbit.cpu_time().await);
        let mongod_micros = micros(before.1, mongo.cpu_time().await);

        // A figure must stand for messages that the broker has stored.
        match case {
            Case::Bare => self.backlog.expect_queued(count..=count).await,
            Case::ChangeStreamAlone => {}
            Case::Near(_) | Case::Far(_) => {
                rabbit.read_stream_from(&self.stream, count as i64 - 1).wait_for(1).await;
            }
        }
        Ok(Cost { sample, broker_micros, mongod_micros })
    }

    async fn drain(&self, mode: &str, uri: &str) -> Result<Sample> {
        let saved = self.checkpoints.iter().find(|(of, _)| *of == mode).context("a checkpoint")?;
        let mut feed = self.feed.clone();
        feed.checkpoints().delete_many(doc! {}).await?;
        feed.checkpoints().insert_one(&saved.1).await?;
        let daemon = feed.set("feed.watch_mode", mode).set("rabbitmq.stream_uri", uri).spawn();
        Ok(self.backlog.time(&daemon, Duration::MAX).await?.0)
    }

    async fn discard(self) -> Result<()> {
        self.rig.rabbit.client().await.delete_queue(&self.stream).await;
        self.backlog.discard().await
    }
}

fn table(workload: Workload, count: usize, costs: &[Cost; CASES.len()]) -> Table {
    let (count, what) = (grouped(count as f64), workload.describe());
    let title = format!("Draining {count} 1 KB commits {what}, into a RabbitMQ stream");
    let columns =
        ["Client", "Commits/s", "× bare", "Client CPU µs", "Broker µs", "mongod µs", "Peak MB"];
    let mut table = Table::new(title, &columns);
    for (case, Cost { sample, broker_micros, mongod_micros }) in CASES.into_iter().zip(costs) {
        table.row([
            case.label(),
            grouped(sample.per_second),
            figure(sample.per_second / costs[0].sample.per_second, 2),
            figure(sample.cpu_micros, 1),
            figure(*broker_micros, 1),
            figure(*mongod_micros, 1),
            figure(sample.peak_megabytes, 1),
        ]);
    }
    table
}

impl Case {
    fn label(self) -> String {
        match self {
            Self::Bare => "bare publisher, to a classic queue".into(),
            Self::ChangeStreamAlone => "the change stream alone".into(),
            Self::Near(mode) => format!("dispatcherd, {mode}"),
            Self::Far(mode) => format!("dispatcherd, {mode}, +2 ms"),
        }
    }
}
