//! Commits that wait for a stopped dispatcherd, and can be drained again and again.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Document, doc};
use dispatcher_testkit::{Daemon, Feed, Ledger, TEST_TIMEOUT};
use mongodb::options::WriteConcern;
use serde_json::json;

use super::rig::{Build, MODES, Rig, megabytes};

pub(super) struct Backlog<'a> {
    rig: &'a Rig<'a>,
    pub(super) feed: Feed,
    pub(super) count: usize,
    shape: Shape,
    ledger: Ledger,
    /// For each build and watch mode, its checkpoint from before the first commit.
    checkpoints: Vec<((Build, &'static str), Document)>,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) bytes: usize,
    pub(super) streams: usize,
    pub(super) queue_type: &'static str,
}

/// How dispatcherd reaches the backlog.
#[derive(Clone, Copy)]
pub(super) enum Way {
    /// From the checkpoint, with this watch mode and this ordering.
    Live(&'static str, &'static str),
    /// From the collection, with `start = "beginning"` and this ordering.
    Replay(&'static str),
}

/// What one drain cost.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) per_second: f64,
    pub(super) cpu_micros: f64,
    pub(super) peak_megabytes: f64,
}

impl Shape {
    pub(super) const USUAL: Self = Self { bytes: 1024, streams: 1000, queue_type: "classic" };
}

impl<'a> Backlog<'a> {
    pub(super) async fn new(rig: &'a Rig<'a>, shape: Shape, count: usize) -> Result<Self> {
        let feed = rig.feed().await;
        let mut checkpoints = Vec::new();
        for (build, mode) in rig.builds_and_modes() {
            stop(&rig.run_by(&feed, build).set("feed.watch_mode", mode).start().await).await?;
            checkpoints.push(((build, mode), feed.checkpoint().await));
            feed.checkpoints().delete_many(doc! {}).await?;
        }
        let ledger = Ledger::new(shape.streams);
        let mut backlog = Self { rig, feed, count: 0, shape, ledger, checkpoints };
        backlog.grow_to(count).await?;
        Ok(backlog)
    }

    pub(super) async fn grow_to(&mut self, count: usize) -> Result<()> {
        while self.count < count {
            let size = (count - self.count).min((4 << 20) / self.shape.bytes);
            let batch = (0..size).map(|_| self.ledger.draft().size(self.shape.bytes).build());
            self.feed.commits.insert_many(batch).write_concern(WriteConcern::majority()).await?;
            self.count += size;
        }
        // Otherwise the storage engine writes all this out in the middle of a measurement.
        self.rig.mongo.admin(doc! { "fsync": 1 }).await;
        Ok(())
    }

    pub(super) async fn empty_queue(&self) {
        let arguments = json!({ "x-queue-type": self.shape.queue_type });
        self.feed.redeclare_queue(self.rig.rabbit, arguments).await;
    }

    /// Checks that a publisher's figure stands for messages in the queue.
    pub(super) async fn expect_queued(&self, count: usize) {
        let amqp = self.rig.rabbit.client().await;
        dispatcher_testkit::eventually(&format!("{count} messages in the queue"), async || {
            let queued = amqp.count(&self.feed.queue).await as usize;
            if queued == count { Ok(()) } else { Err(queued) }
        })
        .await;
    }

    /// Starts dispatcherd behind the backlog, and times it from its first confirm to its last.
    pub(super) async fn drain(&self, build: Build, way: Way) -> Result<Sample> {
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
        let daemon = feed.spawn();
        let (first, last) = self.follow(&daemon).await?;
        let peak_megabytes = megabytes(daemon.peak_memory());
        let replays = daemon.metric("replays_total").await;
        ensure!(replays == 0.0, "the backlog has left the oplog:\n{}", daemon.output());
        stop(&daemon).await?;
        self.expect_queued(self.count).await;
        let commits = last.published - first.published;
        Ok(Sample {
            per_second: commits / (last.at - first.at).as_secs_f64(),
            cpu_micros: (last.cpu_seconds - first.cpu_seconds) * 1e6 / commits,
            peak_megabytes,
        })
    }

    pub(super) async fn discard(self) -> Result<()> {
        self.rig.discard(self.feed).await
    }

    async fn follow(&self, daemon: &Daemon) -> Result<(Reading, Reading)> {
        let started = Instant::now();
        let mut first = Reading::of(daemon).await;
        while first.published == 0.0 {
            ensure!(started.elapsed() < TEST_TIMEOUT, "nothing is published:\n{}", daemon.output());
            tokio::time::sleep(Duration::from_millis(5)).await;
            first = Reading::of(daemon).await;
        }
        let (mut last, mut moved_at) = (first, first.at);
        while last.published < self.count as f64 {
            // Each reading costs dispatcherd time, so they are rare until the end is near.
            let pace =
                (last.at - first.at).as_secs_f64() / (last.published - first.published + 1.0);
            let left = pace * (self.count as f64 - last.published);
            tokio::time::sleep(Duration::from_secs_f64((left / 4.0).clamp(0.003, 0.1))).await;
            let reading = Reading::of(daemon).await;
            if reading.published > last.published {
                moved_at = reading.at;
            }
            ensure!(
                moved_at.elapsed() < TEST_TIMEOUT,
                "dispatcherd is stuck:\n{}",
                daemon.output()
            );
            last = reading;
        }
        Ok((first, last))
    }
}

#[derive(Clone, Copy)]
struct Reading {
    published: f64,
    at: Instant,
    cpu_seconds: f64,
}

impl Reading {
    async fn of(daemon: &Daemon) -> Self {
        let published = daemon.metric("published_total").await;
        let cpu_seconds = daemon.cpu_time().map_or(f64::NAN, |time| time.as_secs_f64());
        Self { published, at: Instant::now(), cpu_seconds }
    }
}

pub(super) async fn stop(daemon: &Daemon) -> Result<()> {
    ensure!(daemon.terminate().await.success(), "dispatcherd failed:\n{}", daemon.output());
    Ok(())
}
