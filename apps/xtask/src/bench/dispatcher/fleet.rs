//! What 1,000 discovered feeds with central state cost, under the usual limit on open files.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, doc};
use dispatcher_testkit::{Commit, Daemon, Feed, commits_collection, unique};
use futures_util::{StreamExt, TryStreamExt, stream};
use mongodb::Database;

use super::backlog::stop;
use super::latency::{Pace, measure};
use super::rig::{Rig, figure, megabytes};
use crate::bench::{Table, grouped};

const FILE_LIMIT: u32 = 1024;
/// How many tenants are created, written to or dropped at a time.
const CONCURRENCY: usize = 16;
const START_LIMIT: Duration = Duration::from_secs(180);

/// The tenants' databases, and the config that discovers them.
struct Fleet {
    /// The busy tenant's feed, without discovery or central state.
    alone: Feed,
    /// The same feed among all the others, which share its exchange.
    together: Feed,
    idle_tenants: Vec<Database>,
    state: Database,
}

/// Totals since each process started or, from [`Self::per_second_since`], their rates.
struct Usage {
    daemon_cpu_seconds: f64,
    mongod_cpu_seconds: f64,
    write_commands: f64,
    written_documents: f64,
    at: Instant,
}

/// It makes one run, whatever `--runs` says, because a run takes minutes.
pub(super) async fn run(rig: &Rig<'_>) -> Result<()> {
    let count = rig.args.feeds.map_or(rig.args.size(1000, 20), usize::from);
    let fleet = Fleet::create(rig, count).await;

    let daemon = fleet.alone.start().await;
    let alone_ms = latency(rig, &fleet.alone).await?;
    stop(&daemon).await?;
    // The fleet would take this checkpoint over.
    fleet.alone.checkpoints().drop().await?;
    // The next measurement writes the same streams and sequences.
    fleet.alone.commits.delete_many(doc! {}).await?;

    let (daemon, first_start) = fleet.start().await?;
    fleet.deliver_to_each(rig, &daemon).await?;
    // The feeds close their cursors, and MongoDB writes the new collections to disk.
    tokio::time::sleep(Duration::from_secs(rig.args.size(20, 5))).await;
    // Each of 1,000 idle feeds saves its position once in 100 s.
    let idle_time = Duration::from_secs(rig.args.size(100, 5));
    let before = Usage::read(&fleet, &daemon).await?;
    tokio::time::sleep(idle_time).await;
    let idle = Usage::read(&fleet, &daemon).await?.per_second_since(&before);

    let together_ms = latency(rig, &fleet.together).await?;
    let (resident, first_peak) = (daemon.resident_memory(), daemon.peak_memory());
    ensure!(live(&daemon).await == count, "not every feed stayed live:\n{}", daemon.output());
    stop(&daemon).await?;

    let (daemon, restart) = fleet.start().await?;
    fleet.deliver_to_each(rig, &daemon).await?;
    let peak = first_peak.max(daemon.peak_memory());
    stop(&daemon).await?;

    let title = format!(
        "One run of {} discovered feeds with central state under `ulimit -n {FILE_LIMIT}`: \
         all idle for {} s, then one at 100 commits/s",
        grouped(count as f64),
        idle_time.as_secs()
    );
    let mut table = Table::new(title, &["", "Measured", "Target"]);
    let mut row = |name: &str, value, places, target: &str| {
        table.row([name, &figure(value, places), target]);
    };
    row("Resident MB, with one feed busy", megabytes(resident), 1, "≤ 150");
    row("Resident MB, peak", megabytes(peak), 1, "≤ 150");
    row("Idle CPU of dispatcherd, % of a core", 100.0 * idle.daemon_cpu_seconds, 1, "≤ 10");
    row("Idle CPU of mongod, % of a core", 100.0 * idle.mongod_cpu_seconds, 1, "≤ 10");
    row("Idle write commands a second", idle.write_commands, 1, "≤ 20");
    row("Idle documents written a second", idle.written_documents, 1, "≤ 20");
    row("Until all are live with no checkpoints, s", first_start.as_secs_f64(), 1, "≤ 30");
    row("Until all are live after a restart, s", restart.as_secs_f64(), 1, "≤ 30");
    row("Median ms of a feed alone", alone_ms, 2, "");
    row("Median ms of the busy feed", together_ms, 2, "");
    row("Busy feed / feed alone", together_ms / alone_ms, 2, "≤ 1.5");
    table.print();
    fleet.discard(rig).await
}

impl Fleet {
    async fn create(rig: &Rig<'_>, count: usize) -> Self {
        let prefix = unique("fleet");
        let busy = format!("{prefix}_busy");
        let mut alone = Feed::named(&rig.dispatcherd, rig.mongo, rig.rabbit, &busy).await;
        alone.set("feed.start", "now");

        let client = alone.database.client();
        let idle_tenants =
            Vec::from_iter((1..count).map(|index| client.database(&format!("{prefix}_t{index}"))));
        let create = async |tenant| drop(commits_collection(tenant, alone.commits.name()).await);
        stream::iter(&idle_tenants).for_each_concurrent(CONCURRENCY, create).await;

        let (state, mut together) = (client.database(&unique("state")), alone.clone());
        together.set("state.database", state.name());
        together.set("discover.tenants.database", format!("{prefix}_{{tenant}}"));
        Self { alone, together, idle_tenants, state }
    }

    /// Returns the daemon, and the time from its start until every feed was live.
    async fn start(&self) -> Result<(Daemon, Duration)> {
        let started = Instant::now();
        let daemon = self.together.spawn_with_file_limit(FILE_LIMIT);
        loop {
            let live = live(&daemon).await;
            if live == self.idle_tenants.len() + 1 {
                return Ok((daemon, started.elapsed()));
            }
            ensure!(started.elapsed() < START_LIMIT, "only {live} are live:\n{}", daemon.output());
            // The metrics of 1,000 feeds are megabytes of text, which slow the start if read often.
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// Each feed shows that it works, and takes the buffers that it keeps.
    async fn deliver_to_each(&self, rig: &Rig<'_>, daemon: &Daemon) -> Result<()> {
        let consumer = rig.rabbit.consume(&self.alone.queue);
        let insert = async |tenant: &Database| {
            let commits = tenant.collection::<Document>(self.alone.commits.name());
            commits.insert_one(Commit::new(unique("order"), 0).size(1024).build()).await.map(drop)
        };
        let tenants = stream::iter(&self.idle_tenants).map(Ok);
        tenants.try_for_each_concurrent(CONCURRENCY, insert).await?;
        consumer.wait_for(self.idle_tenants.len()).await;
        daemon.wait_for_metric("published_total", self.idle_tenants.len() as f64).await;
        Ok(())
    }

    async fn discard(self, rig: &Rig<'_>) -> Result<()> {
        let databases = stream::iter(self.idle_tenants.iter().chain([&self.state])).map(Ok);
        databases.try_for_each_concurrent(CONCURRENCY, |each| each.drop().into_future()).await?;
        rig.discard(self.alone).await
    }
}

impl Usage {
    async fn read(fleet: &Fleet, daemon: &Daemon) -> Result<Self> {
        let admin = fleet.state.client().database("admin");
        let status = Bson::from(admin.run_command(doc! { "serverStatus": 1 }).await?);
        let sum = |section: &str, names: &[&str]| -> Result<f64> {
            let counter = |name: &&str| {
                let mut path = section.split('.').chain([*name]);
                let value = path.try_fold(&status, |value, key| value.as_document()?.get(key));
                let value = value.and_then(Bson::as_i64).map(|value| value as f64);
                value.with_context(|| format!("serverStatus has no {section}.{name}"))
            };
            names.iter().map(counter).sum()
        };
        let daemon_cpu = daemon.cpu_time().context("processor time needs Linux")?;
        Ok(Self {
            daemon_cpu_seconds: daemon_cpu.as_secs_f64(),
            mongod_cpu_seconds: sum("extra_info", &["user_time_us", "system_time_us"])? / 1e6,
            write_commands: sum("opLatencies.writes", &["ops"])?,
            written_documents: sum("metrics.document", &["inserted", "updated", "deleted"])?,
            at: Instant::now(),
        })
    }

    fn per_second_since(&self, earlier: &Self) -> Self {
        let seconds = (self.at - earlier.at).as_secs_f64();
        let rate = |total: fn(&Self) -> f64| (total(self) - total(earlier)) / seconds;
        Self {
            daemon_cpu_seconds: rate(|usage| usage.daemon_cpu_seconds),
            mongod_cpu_seconds: rate(|usage| usage.mongod_cpu_seconds),
            write_commands: rate(|usage| usage.write_commands),
            written_documents: rate(|usage| usage.written_documents),
            at: self.at,
        }
    }
}

async fn live(daemon: &Daemon) -> usize {
    daemon.metric(r#"feeds{phase="live"}"#).await as usize
}

/// The busy feed's median latency in milliseconds.
async fn latency(rig: &Rig<'_>, feed: &Feed) -> Result<f64> {
    feed.redeclare_queue(rig.rabbit, serde_json::json!({})).await;
    let pace = Pace { per_second: 100, seconds: rig.args.size(15, 3), majority: true };
    Ok(measure(rig, feed, pace).await?.median)
}
