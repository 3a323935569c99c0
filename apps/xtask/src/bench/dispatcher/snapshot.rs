//! A snapshot of a collection beside the bare publisher, and the latency of live changes meanwhile.
//!
//! One feed watches a database of two collections. Each has its own queue, so that a live change
//! does not wait in a queue behind the snapshot's messages.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::oid::ObjectId;
use bson::{Document, doc};
use dispatcher_testkit::{Amqp, Consumer, Daemon, Delivery, Feed, eventually};
use mongodb::Collection;
use mongodb::options::WriteConcern;
use tokio::time::MissedTickBehavior;

use super::backlog::stop;
use super::baseline;
use super::progress::follow;
use super::rig::{Rig, figure, megabytes};
use crate::bench::{Table, grouped, median, percentile};

const DOCUMENT_BYTES: usize = 1024;
const INSERT_BATCH: usize = 4096;
const CHANGES_PER_SECOND: u32 = 50;
/// Collections are read in order of name, so this one is read first, while it is still empty.
const LIVE: &str = "activity";
const STORED: &str = "documents";
/// The resync, the start and the end of the collection, and the end of the database.
const MARKERS: usize = 4;

/// The feed, its two collections and their queues.
struct Site<'a> {
    rig: &'a Rig<'a>,
    amqp: Amqp,
    /// Its queue takes the messages of `stored`.
    feed: Feed,
    stored: Collection<Document>,
    count: usize,
    live: Collection<Document>,
    live_queue: String,
}

/// What one snapshot cost.
struct Snapshot {
    per_second: f64,
    peak_megabytes: f64,
    /// That of each live change, in milliseconds.
    latencies: Vec<f64>,
    /// The longest that MongoDB took to acknowledge a live change, in milliseconds.
    slowest_insert: f64,
}

pub(super) async fn run(rig: &Rig<'_>) -> Result<()> {
    let title = format!(
        "A snapshot of 1 KB documents into a classic queue, with {CHANGES_PER_SECOND} live changes/s"
    );
    let columns = [
        "Documents",
        "Documents/s",
        "Spread",
        "Bare",
        "× bare",
        "Peak MB",
        "Live median ms",
        "Live max ms",
        "Insert max ms",
    ];
    let mut table = Table::new(title, &columns);
    let smaller = rig.args.size(100_000, 2000);
    let mut site = Site::new(rig).await?;
    site.grow_to(smaller).await?;
    let message = site.warm_up().await?;
    for count in [smaller, smaller * 10] {
        site.grow_to(count).await?;
        // The two take turns, so that a slow period of the machine affects both.
        let (mut bare, mut snapshots) = (Vec::new(), Vec::new());
        for _ in 0..rig.args.runs() {
            bare.push(site.publish_bare(&message).await?);
            snapshots.push(site.snapshot().await?);
        }
        let rates = || snapshots.iter().map(|snapshot| snapshot.per_second);
        let latencies = || snapshots.iter().flat_map(|snapshot| &snapshot.latencies).copied();
        let (per_second, bare) = (median(rates()), median(bare));
        let spread = percentile(rates(), 100.0) - percentile(rates(), 0.0);
        table.row([
            grouped(count as f64),
            grouped(per_second),
            format!("{:.0}%", 100.0 * spread / per_second),
            grouped(bare),
            figure(per_second / bare, 2),
            figure(median(snapshots.iter().map(|snapshot| snapshot.peak_megabytes)), 1),
            figure(median(latencies()), 0),
            figure(percentile(latencies(), 100.0), 0),
            figure(percentile(snapshots.iter().map(|snapshot| snapshot.slowest_insert), 100.0), 0),
        ]);
    }
    table.print();
    site.amqp.delete_queue(&site.live_queue).await;
    rig.discard(site.feed).await
}

impl<'a> Site<'a> {
    async fn new(rig: &'a Rig<'a>) -> Result<Self> {
        let (mut feed, amqp) = (rig.feed().await, rig.rabbit.client().await);
        amqp.delete_exchange(&feed.exchange).await;
        amqp.declare_exchange(&feed.exchange, "topic").await;
        feed.set("feed.publish", "changes").set("feed.collection", "*");
        feed.commits.drop().await?;
        feed.database.create_collection(LIVE).await?;
        let [stored, live] = [STORED, LIVE].map(|name| feed.database.collection(name));
        let live_queue = format!("{}.live", feed.queue);
        Ok(Self { rig, amqp, feed, stored, count: 0, live, live_queue })
    }

    async fn grow_to(&mut self, count: usize) -> Result<()> {
        let text = padding()?;
        while self.count < count {
            let size = INSERT_BATCH.min(count - self.count);
            let batch = (0..size).map(|_| document(ObjectId::new(), &text));
            self.stored.insert_many(batch).write_concern(WriteConcern::majority()).await?;
            self.count += size;
        }
        // Otherwise the storage engine writes all this out in the middle of a measurement.
        self.rig.mongo.admin(doc! { "fsync": 1 }).await;
        Ok(())
    }

    /// Warms both servers, and gives a `read` message for the bare publisher to send.
    async fn warm_up(&self) -> Result<Delivery> {
        self.snapshot().await?;
        loop {
            let message = self.amqp.next(&self.feed.queue).await;
            if message.json()["op"] == "read" {
                return Ok(message);
            }
        }
    }

    /// The bare publisher's rate, for as many messages as there are documents.
    async fn publish_bare(&self, message: &Delivery) -> Result<f64> {
        self.empty_queues().await;
        let sample = baseline::bare(self.rig.rabbit.uri(), message.clone(), self.count).await?;
        self.expect_queued(self.count).await;
        Ok(sample.per_second)
    }

    /// Runs a new feed until it has sent every document.
    async fn snapshot(&self) -> Result<Snapshot> {
        self.empty_queues().await;
        self.live.delete_many(doc! {}).write_concern(WriteConcern::majority()).await?;
        self.feed.checkpoints().delete_many(doc! {}).await?;
        let consumer = self.rig.rabbit.consume(&self.live_queue);

        let (daemon, is_done) = (self.feed.spawn(), Cell::new(false));
        let readings = async {
            let readings = follow(&daemon, self.count, Duration::MAX).await;
            is_done.set(true);
            readings
        };
        let ((first, last), (writes, slowest)) =
            tokio::try_join!(readings, self.write(&daemon, &is_done))?;
        let latencies = latencies(&consumer, &writes).await;
        self.expect_queued(self.count + MARKERS).await;
        let peak_megabytes = megabytes(daemon.peak_memory());
        stop(&daemon).await?;
        // A repeat that came after the first count would show now.
        self.expect_queued(self.count + MARKERS).await;

        // The daemon's counter includes the live changes.
        let is_counted = |message: &&Delivery| (first.at..last.at).contains(&message.at);
        let live = consumer.received().iter().filter(is_counted).count();
        let documents = last.published - first.published - live as f64;
        ensure!(documents > 0.0, "the snapshot was too short to measure");
        let per_second = documents / (last.at - first.at).as_secs_f64();
        Ok(Snapshot {
            per_second,
            peak_megabytes,
            latencies,
            slowest_insert: slowest.as_secs_f64() * 1e3,
        })
    }

    /// Inserts live documents from the feed's first confirm on, and returns when each insert began
    /// and how long the slowest took.
    async fn write(
        &self,
        daemon: &Daemon,
        is_done: &Cell<bool>,
    ) -> Result<(HashMap<String, Instant>, Duration)> {
        let (text, mut writes, mut slowest) = (padding()?, HashMap::new(), Duration::ZERO);
        daemon.wait_for_metric("published_total", 1.0).await;
        let mut ticks = tokio::time::interval(Duration::from_secs(1) / CHANGES_PER_SECOND);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while writes.is_empty() || !is_done.get() {
            ticks.tick().await;
            let (id, began) = (ObjectId::new(), Instant::now());
            writes.insert(id.to_hex(), began);
            let insert = self.live.insert_one(document(id, &text));
            insert.write_concern(WriteConcern::majority()).await?;
            slowest = slowest.max(began.elapsed());
        }
        Ok((writes, slowest))
    }

    async fn empty_queues(&self) {
        for (queue, collection) in [(&self.feed.queue, STORED), (&self.live_queue, LIVE)] {
            let key = format!("{}.{collection}", self.feed.database.name());
            self.amqp.delete_queue(queue).await;
            self.amqp.declare_queue(queue).await;
            self.amqp.bind(queue, &self.feed.exchange, &key).await;
        }
    }

    async fn expect_queued(&self, count: usize) {
        eventually(&format!("{count} messages in the queue"), async || {
            let queued = self.amqp.count(&self.feed.queue).await as usize;
            if queued == count { Ok(()) } else { Err(queued) }
        })
        .await;
    }
}

/// Waits for every live change, and returns the milliseconds that each took.
async fn latencies(consumer: &Consumer, writes: &HashMap<String, Instant>) -> Vec<f64> {
    let latency = |message: &Delivery| {
        let body = Some(message.json()).filter(|body| body["op"] == "insert")?;
        let began = writes.get(body["id"]["$oid"].as_str()?)?;
        Some((message.at - *began).as_secs_f64() * 1e3)
    };
    eventually(&format!("{} live changes", writes.len()), async || {
        let latencies = Vec::from_iter(consumer.received().iter().filter_map(latency));
        if latencies.len() == writes.len() { Ok(latencies) } else { Err(latencies.len()) }
    })
    .await
}

fn document(id: ObjectId, text: &str) -> Document {
    doc! { "_id": id, "status": "paid", "total": 19.95, "lines": 3, "text": text }
}

/// The text that gives a document its size.
fn padding() -> Result<String> {
    Ok("x".repeat(DOCUMENT_BYTES - document(ObjectId::new(), "").to_vec()?.len()))
}
