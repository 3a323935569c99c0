//! Commits that wait for a stopped dispatcherd, and can be drained again and again.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{Document, doc};
use dispatcher_testkit::{Commit, Daemon, Delivery, Feed};
use mongodb::options::WriteConcern;
use serde_json::json;

use super::baseline;
use super::progress::follow;
use super::rig::{Build, MODES, Rig, Sample, megabytes};
use super::workload::Workload;

/// A drain that goes in source order has an even pace, so this much of a slow one is enough.
pub(super) const SAMPLE_TIME: Duration = Duration::from_secs(2);

pub(super) struct Backlog<'a> {
    rig: &'a Rig<'a>,
    pub(super) feed: Feed,
    pub(super) count: usize,
    pub(super) workload: Workload,
    pub(super) route: Route,
    commit_bytes: usize,
    /// How many commits each stream has.
    lengths: HashMap<usize, i32>,
    /// For each build and watch mode, its checkpoint from before the first commit.
    checkpoints: Vec<((Build, &'static str), Document)>,
}

/// Where the backlog is sent.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) queue_type: &'static str,
    /// Whether the broker is behind the relay.
    pub(super) is_far: bool,
}

/// How dispatcherd reaches the backlog.
#[derive(Clone, Copy)]
pub(super) enum Way {
    /// From the checkpoint, with this watch mode and this ordering.
    Live(&'static str, &'static str),
    /// From the collection, with `start = "beginning"` and this ordering.
    Replay(&'static str),
}

impl Way {
    pub(super) fn label(self) -> String {
        match self {
            Self::Live(mode, ordering) => format!("{mode}, {ordering}"),
            Self::Replay(ordering) => format!("replay, {ordering}"),
        }
    }
}

impl<'a> Backlog<'a> {
    /// Its route is to a classic queue of the near broker.
    pub(super) async fn new(
        rig: &'a Rig<'a>,
        workload: Workload,
        commit_bytes: usize,
        count: usize,
    ) -> Result<Self> {
        let feed = rig.feed().await;
        let mut checkpoints = Vec::new();
        for (build, mode) in rig.builds_and_modes() {
            stop(&rig.run_by(&feed, build).set("feed.watch_mode", mode).start().await).await?;
            checkpoints.push(((build, mode), feed.checkpoint().await));
            feed.checkpoints().delete_many(doc! {}).await?;
        }
        let (route, lengths) = (Route { queue_type: "classic", is_far: false }, HashMap::new());
        let mut backlog =
            Self { rig, feed, count: 0, workload, route, commit_bytes, lengths, checkpoints };
        backlog.grow_to(count).await?;
        Ok(backlog)
    }

    pub(super) async fn grow_to(&mut self, count: usize) -> Result<()> {
        let mut streams = self.workload.streams().skip(self.count);
        while self.count < count {
            let size = (count - self.count).min((4 << 20) / self.commit_bytes);
            let batch = streams.by_ref().take(size).map(|stream| {
                let length = self.lengths.entry(stream).or_default();
                *length += 1;
                Commit::new(format!("order-{stream}"), *length - 1).size(self.commit_bytes).build()
            });
            self.feed.commits.insert_many(batch).write_concern(WriteConcern::majority()).await?;
            self.count += size;
        }
        // Otherwise the storage engine writes all this out in the middle of a measurement.
        self.rig.mongo.admin(doc! { "fsync": 1 }).await;
        Ok(())
    }

    /// The share of the commits that the longest stream has.
    pub(super) fn busiest_share(&self) -> f64 {
        f64::from(self.lengths.values().copied().max().unwrap_or(0)) / self.count as f64
    }

    pub(super) fn uri(&self) -> String {
        if self.route.is_far { self.rig.far_uri.to_owned() } else { self.rig.rabbit.uri() }
    }

    /// Warms both servers, and gives one of dispatcherd's messages for the baselines to send.
    pub(super) async fn warm_up(&self) -> Result<Delivery> {
        self.drain(Build::This, Way::Live(MODES[1], "pipelined")).await?;
        Ok(self.rig.rabbit.client().await.next(&self.feed.queue).await)
    }

    /// Has the bare publisher send as many messages as the backlog has commits.
    pub(super) async fn publish_bare(&self, message: &Delivery) -> Result<Sample> {
        self.empty_queue().await;
        let sample = baseline::bare(self.uri(), message.clone(), self.count).await?;
        self.expect_queued(self.count..=self.count).await;
        Ok(sample)
    }

    pub(super) async fn empty_queue(&self) {
        let arguments = json!({ "x-queue-type": self.route.queue_type });
        self.feed.redeclare_queue(self.rig.rabbit, arguments).await;
    }

    /// Checks that a publisher's figure stands for messages in the queue.
    pub(super) async fn expect_queued(&self, count: RangeInclusive<usize>) {
        let amqp = self.rig.rabbit.client().await;
        dispatcher_testkit::eventually(&format!("{count:?} messages in the queue"), async || {
            let queued = amqp.count(&self.feed.queue).await as usize;
            if count.contains(&queued) { Ok(()) } else { Err(queued) }
        })
        .await;
    }

    /// Starts dispatcherd behind the backlog, with an empty queue.
    pub(super) async fn spawn(&self, build: Build, way: Way) -> Result<Daemon> {
        self.empty_queue().await;
        let mut feed = self.rig.run_by(&self.feed, build);
        feed.checkpoints().delete_many(doc! {}).await?;
        match way {
            Way::Live(mode, ordering) => {
                let saved = self.checkpoints.iter().filter(|(of, _)| *of == (build, mode));
                feed.checkpoints().insert_many(saved.map(|(_, checkpoint)| checkpoint)).await?;
                feed.set("feed.watch_mode", mode).set("feed.ordering", ordering)
            }
            Way::Replay(ordering) => feed
                .set("feed.watch_mode", MODES[0])
                .set("feed.ordering", ordering)
                .set("feed.start", "beginning"),
        };
        if self.route.is_far {
            feed.set("rabbitmq.uri", self.uri());
        }
        Ok(feed.spawn())
    }

    /// Times dispatcherd from its first confirm to its last.
    pub(super) async fn drain(&self, build: Build, way: Way) -> Result<Sample> {
        self.drain_for(build, way, Duration::MAX).await
    }

    /// The same, but it stops dispatcherd if the backlog takes longer than `most`.
    pub(super) async fn drain_for(&self, build: Build, way: Way, most: Duration) -> Result<Sample> {
        let daemon = self.spawn(build, way).await?;
        let (sample, published) = self.time(&daemon, most).await?;
        self.expect_queued(published..=self.count).await;
        Ok(sample)
    }

    /// Times a dispatcherd that has just started, and stops it. Also gives how much it had published.
    pub(super) async fn time(&self, daemon: &Daemon, most: Duration) -> Result<(Sample, usize)> {
        let (first, last) = follow(daemon, self.count, most).await?;
        let peak_megabytes = megabytes(daemon.peak_memory());
        let replays = daemon.metric("replays_total").await;
        ensure!(replays == 0.0, "the backlog has left the oplog:\n{}", daemon.output());
        stop(daemon).await?;
        let commits = last.published - first.published;
        let sample = Sample {
            per_second: commits / (last.at - first.at).as_secs_f64(),
            cpu_micros: (last.cpu_seconds - first.cpu_seconds) * 1e6 / commits,
            peak_megabytes,
        };
        Ok((sample, last.published as usize))
    }

    pub(super) async fn discard(self) -> Result<()> {
        self.rig.discard(self.feed).await
    }
}

pub(super) async fn stop(daemon: &Daemon) -> Result<()> {
    ensure!(daemon.terminate().await.success(), "dispatcherd failed:\n{}", daemon.output());
    Ok(())
}
