//! The inbox: claims, exactly-once effects, and what a full collection adds to a fetch.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, Document, RawDocumentBuf, doc};
use dispatcher_inbox::{MessageStore, Outcome, Receipts, Transaction};
use dispatcher_testkit::{Mongo, unique};
use futures_util::future::try_join_all;
use mongodb::Database;
use mongodb::options::WriteConcern;

use super::{Args, Table, grouped, median, percentile};

const EVENT: &str = "orders";
const BATCH: usize = 100;

pub(super) async fn run(args: &Args) -> Result<()> {
    let scenarios = args.scenarios(&["claims", "once", "depth"], &[])?;
    args.print_conditions().await;
    for scenario in scenarios {
        let database = Mongo::shared().await.database("bench").await;
        let outcome = match scenario {
            "claims" => claims(args, &database).await,
            "once" => once(args, &database).await,
            _ => depth(args, &database).await,
        };
        database.drop().await?;
        outcome?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Case {
    Ack,
    Race,
    Complete,
    NoInbox,
    Once,
}

async fn claims(args: &Args, database: &Database) -> Result<()> {
    let cases = [
        ("fetch and ack", Case::Ack),
        ("the same by eight workers at once", Case::Race),
        ("fetch and complete, with one insert", Case::Complete),
    ];
    rates(args, database, "A worker takes 1 KB messages", &cases).await
}

async fn once(args: &Args, database: &Database) -> Result<()> {
    let cases = [("the insert alone", Case::NoInbox), ("the insert through once", Case::Once)];
    rates(args, database, "One consumer makes one insert for each message", &cases).await
}

/// Prints each case's messages a second, one at a time and in batches.
async fn rates(
    args: &Args,
    database: &Database,
    title: &str,
    cases: &[(&str, Case)],
) -> Result<()> {
    let title = format!("{title}, with majority write concern; messages a second");
    let columns = ["Case", "One at a time", &format!("Batches of {BATCH}"), "Batch gain"];
    let mut table = Table::new(title, &columns);
    for &(name, case) in cases {
        let (mut single, mut batched) = (Vec::new(), Vec::new());
        for _ in 0..args.runs() {
            single.push(rate(database, case, args.size(500, 30), 1).await?);
            batched.push(rate(database, case, args.size(10_000, 300), BATCH).await?);
        }
        let (single, batched) = (median(single), median(batched));
        let gain = format!("{:.1}×", batched / single);
        table.row([name.to_owned(), grouped(single), grouped(batched), gain]);
    }
    table.print();
    Ok(())
}

async fn rate(database: &Database, case: Case, messages: usize, batch: usize) -> Result<f64> {
    let (name, effects) = (unique("inbox"), unique("effects"));
    database.create_collection(&effects).await?;
    let store = MessageStore::new(database.client().clone(), database.name(), &name);
    let receipts = Receipts::new(database.client().clone(), database.name(), &name);
    if let Case::Ack | Case::Race | Case::Complete = case {
        store.ensure_indexes().await?;
        fill(database, &name, "pending", messages, 1024).await?;
    } else {
        database.create_collection(&name).await?;
        receipts.ensure_indexes().await?;
    }
    let rows = || (0..batch).map(|_| doc! { "total": 19.95 });
    let insert = async |mut transaction: Transaction| {
        let effects = transaction.collection::<Document>(&effects);
        effects.insert_many(rows()).session(transaction.session()).await?;
        Ok(())
    };
    let claim = async || store.fetch(EVENT).await?.context("the store ran dry");
    let bare = database.collection::<Document>(&effects);

    let started = Instant::now();
    let rounds = if let Case::Ack | Case::Race = case { 1 } else { messages / batch };
    for _ in 0..rounds {
        match (case, batch) {
            (Case::Ack, _) => drain(&store, batch).await?,
            (Case::Race, _) => drop(try_join_all((0..8).map(|_| drain(&store, batch))).await?),
            (Case::Complete, 1) => store.complete(&claim().await?, insert).await?,
            (Case::Complete, _) => {
                store.complete_batch(&store.fetch_batch(EVENT, batch).await?, insert).await?;
            }
            (Case::NoInbox, _) => {
                bare.insert_many(rows()).write_concern(WriteConcern::majority()).await?;
            }
            (Case::Once, _) => {
                let ids: Vec<_> = (0..batch).map(|_| bson::Uuid::new().to_string()).collect();
                let outcome = receipts.once_batch("bench", &ids, |it, _| insert(it)).await?;
                ensure!(outcome == Outcome::Applied(()), "a new message passed for a duplicate");
            }
        }
    }
    let elapsed = started.elapsed();

    let done = match case {
        Case::Ack | Case::Race | Case::Complete => store.stats(None).await?.acked,
        Case::NoInbox | Case::Once => bare.count_documents(doc! {}).await?,
    };
    ensure!(done == messages as u64, "{done} of {messages} messages were handled");
    Ok(messages as f64 / elapsed.as_secs_f64())
}

async fn drain(store: &MessageStore, batch: usize) -> Result<()> {
    if batch == 1 {
        while let Some(claim) = store.fetch(EVENT).await? {
            store.ack(&claim).await?;
        }
    }
    while let claims @ [_, ..] = &store.fetch_batch(EVENT, batch).await?[..] {
        store.ack_batch(claims).await?;
    }
    Ok(())
}

async fn depth(args: &Args, database: &Database) -> Result<()> {
    let (few, many, fetches) =
        (1000, args.size(1_000_000, 20_000), args.size(200, 20) * args.runs());
    let mut cases = Vec::new();
    for (status, count) in [("pending", few), ("pending", many), ("acked", few), ("acked", many)] {
        let name = unique("inbox");
        // Building the indexes afterwards is much faster than keeping them up.
        fill(database, &name, status, count, 16).await?;
        fill(database, &name, "pending", fetches, 16).await?;
        let store = MessageStore::new(database.client().clone(), database.name(), &name);
        store.ensure_indexes().await?;
        cases.push((format!("{} {status}", grouped(count as f64)), store, Vec::new()));
    }
    // The cases take turns, so that whatever else the machine does falls on all alike.
    for _ in 0..fetches {
        for (_, store, times) in &mut cases {
            let started = Instant::now();
            let claim = store.fetch(EVENT).await?.context("the store ran dry")?;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
            store.ack(&claim).await?;
        }
    }
    let columns =
        ["Other messages", "Median, ms", "99th percentile, ms", "Median against the first"];
    let mut table = Table::new(format!("The time of a fetch, from {fetches} fetches"), &columns);
    let first = median(cases[0].2.clone());
    for (name, _, times) in cases {
        let (middle, tail) = (median(times.clone()), percentile(times, 99.0));
        let ratio = format!("{:.2}×", middle / first);
        table.row([name, format!("{middle:.2}"), format!("{tail:.2}"), ratio]);
    }
    table.print();
    Ok(())
}

/// Stores messages in bulk, in the documented form.
async fn fill(
    database: &Database,
    name: &str,
    status: &str,
    count: usize,
    bytes: usize,
) -> Result<()> {
    const CHUNK: usize = 10_000;
    let messages = database.collection::<RawDocumentBuf>(name);
    for start in (0..count).step_by(CHUNK) {
        let message = RawDocumentBuf::try_from(&doc! {
            "event_name": EVENT,
            "data": Binary { subtype: BinarySubtype::Generic, bytes: vec![b'x'; bytes] },
            "status": status,
            "timestamp": DateTime::now(),
            "retry_count": 0,
        })?;
        messages.insert_many(std::iter::repeat_n(&message, CHUNK.min(count - start))).await?;
    }
    Ok(())
}
