//! docs/reference/library.md

use crate::Result;

async fn from_config() -> Result {
    let feeds = dispatcher::Feeds::from_file("dispatcher.toml")?;
    feeds.start()?.run_until(dispatcher::stop_signal()?).await?;
    Ok(())
}

async fn from_parts(client: dispatcher::mongodb::Client) -> Result {
    use dispatcher::encode::Commits;
    use dispatcher::{AmqpPublisher, ChangeStreamSource, Connector, Dispatcher, MongoStore};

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
