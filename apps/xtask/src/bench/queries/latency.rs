//! How soon a client sees a write, and what that costs MongoDB, by three ways of keeping up.
//!
//! Each query is the ten latest documents of one tenth, or all, of a collection. Each write makes
//! a document the latest, and so changes exactly one result.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::{Document, doc};
use dispatcher_testkit::{Consumer, Mongo, QuerySite, Rabbit, eventually, unique};
use futures_util::{StreamExt, TryStreamExt, stream};
use mongodb::options::WriteConcern;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{interval, interval_at};

use super::rig::{Counters, WRITES_PER_SECOND, stop};
use crate::bench::{Args, Table, grouped, median, percentile};

const DOCUMENTS: usize = 100;
const POLL: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Workload {
    site: QuerySite,
    collections: usize,
    queries: usize,
    writes: u32,
}

/// A moment at which a query's latest version was written, or seen.
#[derive(Clone, Copy)]
struct Mark {
    query: usize,
    version: i64,
    at: Instant,
}

type Marks = Arc<Mutex<Vec<Mark>>>;

/// Median and 99th percentile in milliseconds, then finds and all operations a second.
type Figures = [f64; 4];

pub(super) async fn run(args: &Args, queryd: &Path, mongo: &Mongo, rabbit: &Rabbit) -> Result<()> {
    let collections = args.size(100, 5);
    for queries in [collections, collections * 10] {
        let site = QuerySite::create(queryd, mongo, rabbit).await;
        let writes = args.size(5, 1) * WRITES_PER_SECOND;
        let workload = Workload { site, collections, queries, writes };
        workload.fill().await?;
        let pushed = workload.with_queryd(args, rabbit).await?;
        let polled = workload.with_baseline(args, Workload::poll).await?;
        let rerun = workload.with_baseline(args, Workload::rerun_all).await?;

        let title = format!(
            "{} queries over {collections} collections, {WRITES_PER_SECOND} majority writes a second",
            grouped(queries as f64)
        );
        let columns = ["", "median ms", "p99 ms", "median / polling's", "finds/s", "operations/s"];
        let mut table = Table::new(title, &columns);
        for (name, [median, p99, finds, all]) in [
            ("queryd, through RabbitMQ", pushed),
            ("polling once a second", polled),
            ("re-running every query on every change", rerun),
        ] {
            let (times, ratio) = ([median, p99].map(|ms| format!("{ms:.1}")), median / polled[0]);
            let rest = [format!("{ratio:.3}"), grouped(finds), grouped(all)];
            table.row([name.to_owned()].into_iter().chain(times).chain(rest));
        }
        table.print();
    }
    println!("Latency runs from the start of a write. Operations leave out the writes themselves.");
    println!("The baselines read MongoDB directly; re-running goes as fast as 16 readers can.\n");
    Ok(())
}

impl Workload {
    fn collection(&self, query: usize) -> String {
        format!("c{}", query % self.collections)
    }

    fn part(&self, query: usize) -> i64 {
        (query / self.collections) as i64
    }

    fn parts(&self) -> usize {
        self.queries / self.collections
    }

    async fn fill(&self) -> Result<()> {
        for name in (0..self.collections).map(|query| self.collection(query)) {
            let index = doc! { "key": { "part": 1, "version": -1, "_id": 1 }, "name": "latest" };
            self.site
                .database
                .run_command(doc! { "createIndexes": &name, "indexes": [index] })
                .await?;
            let document = |id: usize| {
                let part = (id % self.parts()) as i64;
                doc! { "_id": id as i64, "part": part, "version": 0_i64, "note": "x".repeat(100) }
            };
            self.site.collection(&name).insert_many((0..DOCUMENTS).map(document)).await?;
        }
        Ok(())
    }

    async fn with_queryd(&self, args: &Args, rabbit: &Rabbit) -> Result<Figures> {
        let daemon = self.site.start().await;
        let (amqp, queue) = (rabbit.client().await, unique("replies"));
        amqp.declare_queue(&queue).await;
        let replies = rabbit.consume(&queue);
        for query in 0..self.queries {
            let name = query.to_string();
            amqp.bind(&queue, &self.site.name("cq.client.callback.ex"), &name).await;
            let request = json!({
                "name": name,
                "database": self.site.database.name(),
                "collection": self.collection(query),
                "query": { "part": self.part(query) },
                "sort": { "version": -1 },
                "limit": 10,
            });
            let exchange = self.site.name("cq.client.register.ex");
            amqp.publish(&exchange, "", Default::default(), request.to_string()).await;
        }
        replies.wait_for(self.queries).await;
        let figures = self.measure(args, || sightings(&replies)).await?;
        stop(&daemon, &self.site, &amqp).await?;
        amqp.delete_queue(&queue).await;
        Ok(figures)
    }

    async fn with_baseline<F>(&self, args: &Args, client: fn(Self, Marks) -> F) -> Result<Figures>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let seen = Marks::default();
        let mut running = JoinSet::new();
        running.spawn(client(self.clone(), seen.clone()));
        tokio::time::sleep(POLL).await;
        tokio::select! {
            figures = self.measure(args, || seen.lock().map(|seen| seen.clone()).unwrap_or_default()) => figures,
            Some(ended) = running.join_next() => ended?.and(Err(anyhow::anyhow!("a baseline ended"))),
        }
    }

    async fn poll(self, seen: Marks) -> Result<()> {
        let mut clients = JoinSet::<Result<()>>::new();
        for query in 0..self.queries {
            let (this, seen) = (self.clone(), seen.clone());
            let offset = POLL.mul_f64(query as f64 / self.queries as f64);
            let mut ticks = interval_at(tokio::time::Instant::now() + offset, POLL);
            clients.spawn(async move {
                loop {
                    ticks.tick().await;
                    this.read(query, &seen).await?;
                }
            });
        }
        clients.join_next().await.context("no queries")??
    }

    async fn rerun_all(self, seen: Marks) -> Result<()> {
        let mut changes = self.site.database.watch().await?;
        while changes.try_next().await?.is_some() {
            let reads = stream::iter(0..self.queries).map(|query| self.read(query, &seen));
            reads.buffer_unordered(16).try_collect::<()>().await?;
        }
        Ok(())
    }

    async fn read(&self, query: usize, seen: &Marks) -> Result<()> {
        let collection = self.site.collection(&self.collection(query));
        let find = collection.find(doc! { "part": self.part(query) });
        let cursor = find.sort(doc! { "version": -1, "_id": 1 }).limit(10).await?;
        let found: Vec<Document> = cursor.try_collect().await?;
        let version = found.first().context("an empty result")?.get_i64("version")?;
        if let Ok(mut seen) = seen.lock() {
            seen.push(Mark { query, version, at: Instant::now() });
        }
        Ok(())
    }

    async fn measure(&self, args: &Args, seen: impl Fn() -> Vec<Mark>) -> Result<Figures> {
        let mut runs = Vec::new();
        for _ in 0..args.runs() {
            let (before, began) = (Counters::read(&self.site).await?, Instant::now());
            let written = self.write().await?;
            let (after, seconds) =
                (Counters::read(&self.site).await?, began.elapsed().as_secs_f64());
            let latencies = eventually("every write to be seen", async || {
                tokio::time::sleep(Duration::from_millis(200)).await;
                latencies(&written, &seen())
            })
            .await;
            let finds = (after.finds - before.finds) / seconds;
            let all = (after.operations - before.operations - f64::from(self.writes)) / seconds;
            runs.push([median(latencies.clone()), percentile(latencies, 99.0), finds, all]);
        }
        Ok(std::array::from_fn(|column| median(runs.iter().map(|run| run[column]))))
    }

    /// On a fixed schedule, so that a slow server does not thin the load out.
    async fn write(&self) -> Result<Vec<Mark>> {
        let mut ticks = interval(Duration::from_secs(1) / WRITES_PER_SECOND);
        let mut writes = JoinSet::new();
        let first = bson::DateTime::now().timestamp_millis();
        for version in first..first + i64::from(self.writes) {
            ticks.tick().await;
            let query = fastrand::usize(..self.queries);
            let id = self.part(query)
                + (self.parts() * fastrand::usize(..DOCUMENTS / self.parts())) as i64;
            let collection = self.site.collection(&self.collection(query));
            writes.spawn(async move {
                let at = Instant::now();
                let update = collection
                    .update_one(doc! { "_id": id }, doc! { "$max": { "version": version } });
                update.write_concern(WriteConcern::majority()).await.map(|_| Mark {
                    query,
                    version,
                    at,
                })
            });
        }
        Ok(writes.join_all().await.into_iter().collect::<Result<_, _>>()?)
    }
}

fn sightings(replies: &Consumer) -> Vec<Mark> {
    let mark = |reply: dispatcher_testkit::Delivery| {
        let version = reply.json()["documents"][0]["version"].as_i64()?;
        Some(Mark { query: reply.routing_key.parse().ok()?, version, at: reply.at })
    };
    replies.received().into_iter().filter_map(mark).collect()
}

/// In milliseconds, once every write has been seen.
fn latencies(written: &[Mark], seen: &[Mark]) -> Option<Vec<f64>> {
    let latency = |write: &Mark| {
        let shows = |seen: &&Mark| seen.query == write.query && seen.version >= write.version;
        Some(seen.iter().find(shows)?.at.duration_since(write.at).as_secs_f64() * 1000.0)
    };
    written.iter().map(latency).collect()
}
