//! Prints the events of the last day's commits in a RabbitMQ stream, and then each new one.
//!
//! `cargo run -p dispatcher-bus --example stream -- <AMQP URI> <stream>`

use std::time::{Duration, SystemTime};

use dispatcher_bus::{
    Broker, Failure, Message, Start, Stream, Subscriber, Tapeworm, Types, stop_signal,
};
use serde_json::Value;

async fn print_event(event: Value, message: Message) -> Result<(), Failure> {
    println!("{}: {event}", message.stream_offset().unwrap_or_default());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, uri, name] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: stream <AMQP URI> <stream>".into());
    };
    let broker = Broker::connect(uri, "example", "printer").await?;
    let yesterday = SystemTime::now() - Duration::from_secs(24 * 60 * 60);

    let stop = stop_signal()?;
    Subscriber::new()
        .envelope(Tapeworm) // for whole commits; the default envelope reads single events
        .on(Types::any(), print_event)
        .start_stream(&broker, Stream::new(name).start(Start::Time(yesterday)))
        .await?;

    println!("printing until Ctrl-C or SIGTERM");
    stop.await;
    broker.shutdown().await;
    Ok(())
}
