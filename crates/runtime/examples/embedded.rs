//! A dispatcher inside a program, on the program's own MongoDB client, until Ctrl-C.
//!
//! `cargo run --example embedded -- mongodb://localhost amqp://localhost shop`

use std::error::Error;

use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_core::Event;
use dispatcher_runtime::Dispatcher;
use dispatcher_runtime::encode::Commits;
use dispatcher_store_mongo::MongoStore;

const COLLECTION: &str = "tw_master_commits";
const EXCHANGE: &str = "tw.commits.exchange";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [mongodb_uri, rabbitmq_uri, database] = arguments.as_slice() else {
        return Err("usage: embedded MONGODB_URI RABBITMQ_URI DATABASE".into());
    };
    let client = mongodb::Client::with_uri_str(mongodb_uri).await?;

    let dispatcher = Dispatcher::new(
        ChangeStreamSource::new(client.clone(), database, COLLECTION),
        AmqpPublisher::new(Connector::from_uri(rabbitmq_uri)?, EXCHANGE),
        MongoStore::new(client, database).feed(COLLECTION, EXCHANGE),
        Commits::new(database, COLLECTION),
    );

    let handle = dispatcher.handle();
    let mut events = handle.events();
    tokio::spawn(async move {
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Dispatched(commit)) => println!("dispatched {}", commit.id),
                Ok(other) => println!("{other:?}"),
                Err(missed) => println!("{missed}"),
            }
        }
    });
    let stop = dispatcher_runtime::stop_signal()?;
    tokio::spawn(async move {
        stop.await;
        handle.stop();
    });
    Ok(dispatcher.run().await?)
}
