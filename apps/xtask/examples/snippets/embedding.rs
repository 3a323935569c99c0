//! docs/embedding.md

use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_runtime::Dispatcher;
use dispatcher_runtime::encode::Commits;
use dispatcher_store_mongo::MongoStore;

use crate::Result;

async fn from_parts(client: mongodb::Client) -> Result {
    let dispatcher = Dispatcher::new(
        ChangeStreamSource::new(client.clone(), "shop", "tw_master_commits"),
        AmqpPublisher::new(Connector::from_uri("amqp://localhost")?, "tw.commits.exchange"),
        MongoStore::new(client, "shop").feed("tw_master_commits", "tw.commits.exchange"),
        Commits::new("shop", "tw_master_commits"),
    );
    let handle = dispatcher.handle();
    dispatcher.run().await?;
    Ok(())
}
