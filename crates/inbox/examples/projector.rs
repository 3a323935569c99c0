//! Keeps `stream_totals` exact: each commit that dispatcherd publishes adds the number of its events
//! to its stream's total, once, however often it is delivered and whatever crashes.
//!
//! ```sh
//! cargo run --example projector -- --mongodb-uri mongodb://localhost --database shop \
//!     --rabbitmq-uri amqp://localhost --exchange shop.commits --queue shop.totals
//! ```

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use bson::{Bson, Document, doc};
use clap::Parser;
use dispatcher_bus::{
    Binding, Broker, Connector, Consumer, ErrorKind, Exchange, Failure, Message, Retry, Route,
    Tapeworm, Topology, WorkerPattern, stop_signal,
};
use dispatcher_inbox::{MongoLink, Receipts, Transaction};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// Counts each stream's events, exactly once. Of several copies, one consumes.
#[derive(Parser)]
struct Args {
    /// A MongoDB replica set
    #[arg(long)]
    mongodb_uri: String,
    /// The database for `stream_totals` and `receipts`
    #[arg(long)]
    database: String,
    /// The broker that dispatcherd publishes to
    #[arg(long)]
    rabbitmq_uri: String,
    /// dispatcherd's exchange
    #[arg(long)]
    exchange: String,
    /// The durable queue to declare and read
    #[arg(long)]
    queue: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Commit {
    stream_id: Option<Bson>,
    events: Option<Vec<IgnoredAny>>,
}

async fn project(commit: Commit, message: Message) -> Result<(), Failure> {
    let mut transaction = Transaction::of(&message)?;
    let events = commit.events.unwrap_or_default().len() as i64;
    let stream = doc! { "_id": { "$eq": commit.stream_id } };
    let totals = transaction.collection::<Document>("stream_totals");
    let add = totals.update_one(stream, doc! { "$inc": { "events": events } }).upsert(true);
    add.session(transaction.session()).await?;
    Ok(())
}

async fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let receipts =
        Receipts::new(MongoLink::from_uri(&args.mongodb_uri)?, &args.database, "receipts");
    receipts.ensure_indexes().await?;
    // Every copy uses this name, and so shares the receipts.
    let once = receipts.middleware("stream_totals")?;
    let broker = Broker::builder(Connector::from_uri(&args.rabbitmq_uri)?, "examples", "projector");
    // Docker kills a process 10 s after SIGTERM.
    let broker = broker.drain_timeout(Duration::from_secs(5)).connect().await?;
    let stop = stop_signal()?;

    let consume = |exchange: Route| {
        Consumer::new(project)
            .envelope(Tapeworm)
            // What can never be applied waits in the queue `<queue>.failed`.
            .pattern(WorkerPattern::new().queue(&args.queue))
            .bind(exchange, Binding::all())
            .middleware(once.clone())
            // A total that missed a commit would be wrong for good, so no retry is the last.
            .retry(Retry::forever().backoff(Duration::from_millis(200), Duration::from_secs(10)))
            .concurrency(8)
            .start(&broker)
    };
    match consume(Route::exchange(&args.exchange)).await {
        // dispatcherd has not run yet. Making its exchange first means that no commit is missed.
        Err(error) if error.kind() == ErrorKind::Refused => {
            let declared = Topology::new().exchange(Exchange::new(&args.exchange, "headers"));
            let route =
                Route::exchange(&args.exchange).pattern(declared.publish_to(&args.exchange));
            consume(route).await.map_err(|_| error)?
        }
        started => started?,
    };
    println!("projecting {} into {}.stream_totals", args.queue, args.database);

    stop.await;
    broker.shutdown().await;
    // A handler that had to be cancelled must not leave its documents locked for the next process.
    receipts.wait_for_transactions().await;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match run(Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
