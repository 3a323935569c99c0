//! Whether a write costs the same with thousands of queries on its collection as with a few.
//!
//! Each query is one customer's ten largest open orders. Both sizes have the same collection and
//! the same mix of writes, and every write is to an order of a customer who has a query.

mod clients;
mod orders;
mod report;

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::doc;
use dispatcher_testkit::{Daemon, Mongo, QuerySite, Rabbit};
use futures_util::TryStreamExt;
use mongodb::Collection;
use mongodb::options::{CollectionOptions, WriteConcern};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::interval;

use self::clients::{Clients, Received};
use self::orders::{COLLECTION, LIMIT, Operation, Order, Shop, Write};
use self::report::Figures;
use super::rig::{Counters, WRITES_PER_SECOND, stop};
use crate::bench::{Args, grouped, median, percentile};

pub(super) async fn run(args: &Args, queryd: &Path, mongo: &Mongo, rabbit: &Rabbit) -> Result<()> {
    let sizes = args.size([50, 5000], [5, 200]);
    let mut runs = [Vec::new(), Vec::new()];
    for seed in 0..args.runs() as u64 {
        for (queries, runs) in sizes.into_iter().zip(&mut runs) {
            let site = QuerySite::create(queryd, mongo, rabbit).await;
            let shop = Shop::new(sizes[1], queries, seed);
            runs.push(measure(args, &site, rabbit, shop, queries).await?);
            site.database.drop().await?;
        }
    }
    let title = format!(
        "The orders of {} customers in one collection, {WRITES_PER_SECOND} majority writes a second",
        grouped(sizes[1] as f64)
    );
    report::print(title, sizes, &runs);
    println!("Latency runs from the start of a write. Operations leave out the writes themselves.");
    println!("After each run, every client's result was equal to that of a new find.");
    Ok(())
}

async fn measure(
    args: &Args,
    site: &QuerySite,
    rabbit: &Rabbit,
    mut shop: Shop,
    queries: usize,
) -> Result<Figures> {
    let orders = fill(site, &shop).await?;
    let (daemon, amqp) = (site.start().await, rabbit.client().await);
    let mut clients = Clients::connect(&amqp, site, queries).await?;
    let register = clients.register().await?;

    // These open the connections of both the writer and queryd.
    let warm_up = shop.plan(args.size(2, 1) * WRITES_PER_SECOND as usize);
    write(&orders, &warm_up).await?;
    catch_up(&mut clients, &shop).await?;

    let writes = shop.plan(args.size(20, 2) * WRITES_PER_SECOND as usize);
    let (before, cpu_before) = (Counters::read(site).await?, cpu_time(&daemon)?);
    let starts = write(&orders, &writes).await?;
    catch_up(&mut clients, &shop).await?;
    let (after, cpu_after) = (Counters::read(site).await?, cpu_time(&daemon)?);
    let steady_bytes = daemon.resident_memory().context("memory needs Linux")?;
    let latencies = latencies(&writes, &starts, &clients.received);

    // Before the second registration, which would replace a stale result.
    verify(&orders, &clients).await?;
    let register_again = clients.register().await?;
    verify(&orders, &clients).await?;
    let peak_bytes = daemon.peak_memory().context("memory needs Linux")?;
    stop(&daemon, site, &amqp).await?;
    clients.delete_queue().await;

    let count = writes.len() as f64;
    let changing = writes.iter().filter(|write| !write.results.is_empty()).count();
    let results = clients.received.iter().filter_map(|received| received.last());
    Ok(Figures {
        reads: (after.finds - before.finds + after.aggregates - before.aggregates) / count,
        get_mores: (after.get_mores - before.get_mores) / count,
        operations: (after.operations - before.operations - count) / count,
        percent_changing: 100.0 * changing as f64 / count,
        median_ms: median(latencies.clone()),
        p99_ms: percentile(latencies, 99.0),
        cpu_ms: (cpu_after - cpu_before).as_secs_f64() * 1000.0 / count,
        result_mb: results.map(|result| result.json_bytes).sum::<usize>() as f64 / 1e6,
        steady_mb: steady_bytes as f64 / 1e6,
        peak_mb: peak_bytes as f64 / 1e6,
        register_seconds: register.as_secs_f64(),
        register_again_seconds: register_again.as_secs_f64(),
    })
}

async fn fill(site: &QuerySite, shop: &Shop) -> Result<Collection<Order>> {
    let key = doc! { "customer": 1, "status": 1, "total": -1, "_id": 1 };
    let index = doc! { "key": key, "name": "largest" };
    site.database.run_command(doc! { "createIndexes": COLLECTION, "indexes": [index] }).await?;
    let options = CollectionOptions::builder().write_concern(WriteConcern::majority()).build();
    let orders = site.database.collection_with_options::<Order>(COLLECTION, options);
    orders.insert_many(shop.orders()).await?;
    Ok(orders)
}

/// Writes on a fixed schedule, so that a slow server does not thin the load out. Returns the time
/// at which each write started.
async fn write(orders: &Collection<Order>, writes: &[Write]) -> Result<Vec<Instant>> {
    let mut ticks = interval(Duration::from_secs(1) / WRITES_PER_SECOND);
    let (mut tasks, mut starts, mut latest) = (JoinSet::new(), Vec::new(), HashMap::new());
    for write in writes {
        let (orders, operation) = (orders.clone(), write.operation.clone());
        let id = doc! { "_id": i64::from(write.id) };
        let (done, is_done) = oneshot::channel();
        let previous = latest.insert(write.id, is_done);
        ticks.tick().await;
        starts.push(Instant::now());
        tasks.spawn(async move {
            // The model holds only if the writes to one order keep their order.
            if let Some(previous) = previous {
                previous.await?;
            }
            match operation {
                Operation::Insert(order) => orders.insert_one(order).await.map(drop),
                Operation::Set(set) => orders.update_one(id, doc! { "$set": set }).await.map(drop),
                Operation::Delete => orders.delete_one(id).await.map(drop),
            }?;
            let _ = done.send(());
            anyhow::Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(starts)
}

/// Waits until every client has the model's result.
async fn catch_up(clients: &mut Clients<'_>, shop: &Shop) -> Result<()> {
    // The last replies must get their times before the parsing takes a core.
    tokio::time::sleep(Duration::from_millis(200)).await;
    for customer in 0..clients.received.len() {
        let expected = shop.result(customer);
        let is_current = |all: &[Received]| all.last().is_some_and(|last| last.orders == expected);
        clients.wait_until(customer, is_current).await?;
    }
    Ok(())
}

async fn verify(orders: &Collection<Order>, clients: &Clients<'_>) -> Result<()> {
    for (customer, received) in clients.received.iter().enumerate() {
        let find = orders.find(doc! { "customer": customer as i64, "status": "open" });
        let cursor = find.sort(doc! { "total": -1, "_id": 1 }).limit(LIMIT as i64).await?;
        let found: Vec<Order> = cursor.try_collect().await?;
        let held = received.last().map(|last| &last.orders);
        ensure!(held == Some(&found), "customer {customer} has {held:?} instead of {found:?}");
    }
    Ok(())
}

/// In milliseconds, for each result that a write changed: the time until its client had that result
/// or a later one. A write that was undone before queryd read the result may have no such time.
fn latencies(writes: &[Write], starts: &[Instant], received: &[Vec<Received>]) -> Vec<f64> {
    let mut expected = vec![Vec::new(); received.len()];
    for (write, start) in writes.iter().zip(starts) {
        for (customer, orders) in &write.results {
            expected[*customer].push((*start, orders));
        }
    }
    let mut latencies = Vec::new();
    for (expected, received) in expected.iter().zip(received) {
        for (index, (start, _)) in expected.iter().enumerate() {
            let shows_write = |reply: &&Received| {
                let mut later = expected[index..].iter();
                later.any(|(start, orders)| *start <= reply.at && **orders == reply.orders)
            };
            let reply = received.iter().find(shows_write);
            latencies.extend(reply.map(|reply| (reply.at - *start).as_secs_f64() * 1000.0));
        }
    }
    latencies
}

fn cpu_time(daemon: &Daemon) -> Result<Duration> {
    daemon.cpu_time().context("processor time needs Linux")
}
