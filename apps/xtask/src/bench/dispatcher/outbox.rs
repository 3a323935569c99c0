//! A backlog in an outbox, beside a backlog of commits.
//!
//! Deletion uses a backlog up, so every drain of every case gets a new one. All cases have the same
//! number and size of documents, the same keys, keyed ordering, a topic exchange and a classic queue.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Document, Timestamp, Uuid, doc};
use dispatcher_testkit::{Commit, Daemon, Feed, TEST_TIMEOUT, eventually};
use mongodb::options::WriteConcern;
use mongodb::{Collection, IndexModel};

use super::backlog::stop;
use super::progress::{Reading, follow};
use super::rig::{MODES, Rig, figure, megabytes};
use super::workload::Workload;
use crate::bench::{Table, grouped, median};

const CASES: [Case; 3] = [Case::Commits, Case::Keep, Case::Delete];
const WORKLOAD: Workload = Workload::Bursts;
const DOCUMENT_BYTES: usize = 1024;
const INSERT_BATCH: usize = 4096;
/// An outbox's default, which the commits are given too.
const ROUTING_KEY: &str = "outbox.event.order";

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Commits,
    Keep,
    Delete,
}

/// What one drain cost. Its times count from the first confirm.
struct Drain {
    /// Until the last confirm or, with deletion, until the collection is empty.
    per_second: f64,
    confirmed_seconds: f64,
    /// NaN without deletion.
    empty_seconds: f64,
    cpu_micros: f64,
    peak_megabytes: f64,
}

pub(super) async fn run(rig: &Rig<'_>) -> Result<()> {
    let count = rig.args.size(50_000, 3000);
    // This one only warms both servers.
    drain(rig, Case::Commits, MODES[0], count).await?;
    // The cases take turns, so that a slow spell of the machine falls on all of them.
    let mut drains = MODES.map(|_| CASES.map(|_| Vec::new()));
    for _ in 0..rig.args.runs() {
        for (mode, drains) in MODES.into_iter().zip(&mut drains) {
            for (case, drains) in CASES.into_iter().zip(drains) {
                drains.push(drain(rig, case, mode, count).await?);
            }
        }
    }

    let title = format!(
        "Draining {} 1 KB documents {}, keyed, through a topic exchange into a classic queue",
        grouped(count as f64),
        WORKLOAD.describe(),
    );
    let columns = [
        "Backlog, watch mode",
        "Documents/s",
        "Spread",
        "× commits",
        "Confirmed, s",
        "Empty, s",
        "CPU µs",
        "Peak MB",
    ];
    let mut table = Table::new(title, &columns);
    for (mode, drains @ [commits, ..]) in MODES.into_iter().zip(&drains) {
        let commits_per_second = median(commits.iter().map(|drain| drain.per_second));
        for (case, drains) in CASES.into_iter().zip(drains) {
            let middle = |of: fn(&Drain) -> f64| median(drains.iter().map(of));
            let rates = || drains.iter().map(|drain| drain.per_second);
            let spread = rates().fold(f64::MIN, f64::max) - rates().fold(f64::MAX, f64::min);
            let per_second = median(rates());
            table.row([
                format!("{}, {mode}", case.label()),
                grouped(per_second),
                format!("{:.0}%", 100.0 * spread / per_second),
                figure(per_second / commits_per_second, 2),
                figure(middle(|drain| drain.confirmed_seconds), 2),
                figure(middle(|drain| drain.empty_seconds), 2),
                figure(middle(|drain| drain.cpu_micros), 1),
                figure(middle(|drain| drain.peak_megabytes), 1),
            ]);
        }
    }
    table.print();
    Ok(())
}

/// Writes a backlog while dispatcherd is stopped, and times dispatcherd as it catches up.
async fn drain(rig: &Rig<'_>, case: Case, mode: &str, count: usize) -> Result<Drain> {
    let (feed, collection) = prepare(rig, case, mode).await?;
    stop(&feed.start().await).await?;
    write(&collection, case, count).await?;
    // Otherwise the storage engine writes all this out in the middle of the measurement.
    rig.mongo.admin(doc! { "fsync": 1 }).await;

    let daemon = feed.spawn();
    let (first, confirmed) = follow(&daemon, count, Duration::MAX).await?;
    let empty = match case {
        Case::Delete => Some(wait_for_deletions(&daemon, count).await?),
        Case::Commits | Case::Keep => None,
    };
    let peak_megabytes = megabytes(daemon.peak_memory());
    let replays = daemon.metric("replays_total").await;
    ensure!(replays == 0.0, "the backlog has left the oplog:\n{}", daemon.output());
    stop(&daemon).await?;

    let stored = collection.count_documents(doc! {}).await? as usize;
    ensure!(stored == if empty.is_some() { 0 } else { count }, "{stored} documents are stored");
    let amqp = rig.rabbit.client().await;
    eventually(&format!("{count} messages in the queue"), async || {
        let queued = amqp.count(&feed.queue).await as usize;
        if queued == count { Ok(()) } else { Err(queued) }
    })
    .await;
    rig.discard(feed).await?;

    let seconds = |reading: Reading| (reading.at - first.at).as_secs_f64();
    let (last, documents) = (empty.unwrap_or(confirmed), confirmed.published - first.published);
    Ok(Drain {
        per_second: documents / seconds(last),
        confirmed_seconds: seconds(confirmed),
        empty_seconds: empty.map_or(f64::NAN, seconds),
        cpu_micros: (last.cpu_seconds - first.cpu_seconds) * 1e6 / documents,
        peak_megabytes,
    })
}

/// A new feed, and the collection that it reads.
async fn prepare(rig: &Rig<'_>, case: Case, mode: &str) -> Result<(Feed, Collection<Document>)> {
    let (mut feed, amqp) = (rig.feed().await, rig.rabbit.client().await);
    amqp.delete_exchange(&feed.exchange).await;
    amqp.declare_exchange(&feed.exchange, "topic").await;
    amqp.bind(&feed.queue, &feed.exchange, ROUTING_KEY).await;
    feed.set("feed.watch_mode", mode).set("feed.ordering", "keyed");
    if case == Case::Commits {
        let commits = feed.set("feed.routing_key", ROUTING_KEY).commits.clone();
        return Ok((feed, commits));
    }
    // An outbox in production has this index, and each deletion has to update it.
    let outbox = feed.database.collection("outbox");
    outbox.create_index(IndexModel::builder().keys(doc! { "insertedAt": 1 }).build()).await?;
    feed.set("feed.collection", "outbox").set("feed.publish", "outbox");
    feed.set("feed.outbox.order", "/insertedAt");
    feed.set("feed.after_delivery", if case == Case::Delete { "delete" } else { "keep" });
    Ok((feed, outbox))
}

async fn write(collection: &Collection<Document>, case: Case, count: usize) -> Result<()> {
    let mut lengths = HashMap::<usize, i32>::new();
    let streams = Vec::from_iter(WORKLOAD.streams().take(count));
    for streams in streams.chunks(INSERT_BATCH) {
        let batch = streams.iter().map(|stream| {
            let (key, length) = (format!("order-{stream}"), lengths.entry(*stream).or_default());
            *length += 1;
            match case {
                Case::Commits => Ok(Commit::new(key, *length - 1).size(DOCUMENT_BYTES).build()),
                Case::Keep | Case::Delete => event(&key),
            }
        });
        let batch: Vec<Document> = batch.collect::<Result<_>>()?;
        collection.insert_many(batch).write_concern(WriteConcern::majority()).await?;
    }
    Ok(())
}

/// Its `_id` is a random UUID, so the deletions are spread over the whole index.
fn event(key: &str) -> Result<Document> {
    let mut event = doc! {
        "_id": Uuid::new(),
        "aggregatetype": "order",
        "aggregateid": key,
        "type": "order.changed",
        "payload": { "text": "" },
        "insertedAt": Timestamp { time: 0, increment: 0 },
    };
    let missing = DOCUMENT_BYTES - event.to_vec()?.len();
    event.insert("payload", doc! { "text": "x".repeat(missing) });
    Ok(event)
}

async fn wait_for_deletions(daemon: &Daemon, count: usize) -> Result<Reading> {
    let started = Instant::now();
    while daemon.metric("deleted_total").await < count as f64 {
        ensure!(started.elapsed() < TEST_TIMEOUT, "dispatcherd is stuck:\n{}", daemon.output());
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
    Ok(Reading::of(daemon).await)
}

impl Case {
    fn label(self) -> &'static str {
        match self {
            Self::Commits => "commits",
            Self::Keep => "outbox with keep",
            Self::Delete => "outbox with delete",
        }
    }
}
