//! Prints the events of dispatcherd's commits, each stream in order.
//!
//! `cargo run -p dispatcher-bus --example commits -- <AMQP URI> <dispatcherd's exchange>`

use dispatcher_bus::{
    Binding, Broker, Message, Route, Subscriber, Tapeworm, Types, WorkerPattern, stop_signal,
};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Commit {
    stream_id: Value,
    commit_sequence: u64,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, uri, exchange] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: commits <AMQP URI> <exchange>".into());
    };
    let broker = Broker::connect(uri, "example", "printer").await?;

    let stop = stop_signal()?;
    Subscriber::new()
        .envelope(Tapeworm)
        .pattern(WorkerPattern::new().single_active_consumer())
        .bind(Route::exchange(exchange), Binding::all())
        .on(Types::any(), async |event: Value, message: Message| {
            let commit: Commit = message.envelope()?;
            println!("{} #{}: {event}", commit.stream_id, commit.commit_sequence);
            Ok(())
        })
        .start(&broker)
        .await?;

    println!("printing until Ctrl-C or SIGTERM");
    stop.await;
    broker.shutdown().await;
    Ok(())
}
