//! The library, used as a program that depends on this crate alone would use it.
#![allow(clippy::unwrap_used)]

use dispatcher::config::Verdict;
use dispatcher::encode::Commits;
use dispatcher::{
    AmqpPublisher, ChangeStreamSource, Connector, Dispatcher, FaultClass, Feeds, MongoLink,
    MongoStore, Phase, ReplayRequest,
};
use dispatcher_testkit::{Feed, Ledger, Mongo, Rabbit, Scratch};

const COLLECTION: &str = "tw_master_commits";

/// A program can spawn only a future that is `Send`.
fn send<F: Future + Send>(future: F) -> F {
    future
}

#[tokio::test]
async fn the_daemons_config_is_checked_run_and_replayed() {
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
    let (site, folder) = (Feed::create("", mongo, rabbit).await, Scratch::new("library"));
    let feeds =
        Feeds::from_file(folder.write("dispatcher.toml", site.config() + "log.format = 'json'"))
            .unwrap();
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&site.queue));

    let findings = send(feeds.check()).await.unwrap();
    assert!(findings.iter().all(|finding| finding.result != Verdict::Fail), "{findings:?}");
    assert_eq!(send(feeds.status()).await.unwrap()[0].phase, "new");

    let running = feeds.start().unwrap();
    running.handles()[0].1.wait_for(Phase::Live).await.unwrap();
    site.commits.insert_many(ledger.batch(10)).await.unwrap();
    running.run_until(ledger.assert_delivered(&consumer)).await.unwrap();

    let feed = feeds.only().unwrap();
    assert!(send(feed.checkpoint()).await.unwrap().state.unwrap().is_some());
    let everything = ReplayRequest::default();
    let replay = send(feed.replay(&everything, std::future::pending(), drop)).await.unwrap();
    assert_eq!((replay.published, replay.error), (10, None));
}

#[tokio::test]
async fn routing_keys_on_an_exchange_that_ignores_them_halt_the_feed_by_default() {
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
    let site = Feed::create("", mongo, rabbit).await;
    let (link, database) = (MongoLink::from_uri(&mongo.uri()).unwrap(), site.database.name());
    let dispatcher = Dispatcher::new(
        ChangeStreamSource::new(&link, database, COLLECTION),
        AmqpPublisher::new(Connector::from_uri(&rabbit.uri()).unwrap(), &site.exchange),
        MongoStore::new(&link, database),
        Commits::new(database, COLLECTION).routing_key("{streamId}".parse().unwrap()),
    );
    let handle = dispatcher.handle();

    let (ended, awaited) = tokio::join!(dispatcher.run(), handle.wait_for(Phase::Live));

    assert!(
        ended.as_ref().unwrap_err().message().contains("ignores the feed's routing keys"),
        "{ended:?}"
    );
    assert_eq!(awaited, ended);
}

#[test]
fn a_bad_config_is_a_config_fault_with_no_password() {
    let folder = Scratch::new("library");
    for line in [
        "uri = 'mongodb://app:s3cret@'",
        "uri_file = 'mongodb://app:s3cret x@db'",
        "uri = ['mongodb://app:s3cret@db']",
    ] {
        let fault = Feeds::from_file(folder.write("dispatcher.toml", format!("[mongodb]\n{line}")))
            .unwrap_err();
        assert_eq!(fault.class(), FaultClass::Config);
        assert!(
            fault.message().contains("mongodb.uri") && !format!("{fault:?}").contains("s3cret"),
            "{fault:?}"
        );
    }
}
