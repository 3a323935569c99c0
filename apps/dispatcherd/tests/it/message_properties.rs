//! What the publisher adds to a message, and the exchange that it declares for the message's keys.
#![cfg(all(feature = "amqp", feature = "changestream", feature = "store-mongo"))]

use std::collections::HashSet;

use dispatcher::encode::{Commits, Envelope, Events};
use dispatcher::{
    AmqpPublisher, ChangeStreamSource, Connector, Dispatcher, MongoLink, MongoStore, Phase,
};
use dispatcher_testkit::{Commit, Ledger, Mongo, in_time, unique};
use regex::Regex;

use crate::program::{run, shared_feed};

#[tokio::test]
async fn each_sending_of_a_commit_has_a_new_correlation_id_and_an_event_has_none() {
    let (mut feed, rabbit) = shared_feed().await;
    let amqp = rabbit.client().await;
    let daemon = feed.start().await;
    Ledger::new(2).write(&feed.commits, 5).await;
    daemon.wait_for_metric("published_total", 5.0).await;
    run(&feed, &["replay"]).await.assert(0, &[]);

    let uuid = Regex::new("^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$")
        .unwrap();
    let messages = amqp.drain(&feed.queue).await;
    let ids: HashSet<_> = messages.iter().filter_map(|it| it.properties.correlation_id()).collect();
    assert!(ids.len() >= 10 && ids.len() == messages.len(), "{ids:?}");
    assert!(ids.iter().all(|id| uuid.is_match(id)), "{ids:?}");

    feed.set("feed.publish", "events").set("feed.exchange_type", "headers");
    for envelope in ["magicbus", "cloudevents"] {
        run(feed.set("feed.envelope", envelope), &["replay"]).await.assert(0, &[]);
        let events = amqp.drain(&feed.queue).await;
        assert!(
            !events.is_empty() && events.iter().all(|it| it.properties.correlation_id().is_none())
        );
    }
}

#[tokio::test]
async fn the_librarys_events_get_a_topic_exchange() {
    let (feed, rabbit) = shared_feed().await;
    let link = MongoLink::from_uri(&Mongo::shared().await.uri()).unwrap();
    let (database, collection, exchange) =
        (feed.database.name(), feed.commits.name(), unique("events"));
    let dispatcher = Dispatcher::new(
        ChangeStreamSource::new(&link, database, collection),
        AmqpPublisher::new(Connector::from_uri(&rabbit.uri()).unwrap(), &exchange),
        MongoStore::new(&link, database),
        Events::new(Commits::new(database, collection), Envelope::Magicbus),
    );
    let handle = dispatcher.handle();
    let running = tokio::spawn(dispatcher.run());
    in_time("the feed to be live", handle.wait_for(Phase::Live)).await.unwrap();

    let amqp = rabbit.client().await;
    assert!(amqp.exchange_exists(&exchange).await);
    // The broker would refuse this if the exchange had another type.
    amqp.declare_exchange(&exchange, "topic").await;
    amqp.bind(&feed.queue, &exchange, "order.*").await;
    feed.commits.insert_one(Commit::new("s", 0).event_type("order.paid").build()).await.unwrap();
    assert_eq!(amqp.next(&feed.queue).await.routing_key, "order.paid");
    handle.stop();
    running.await.unwrap().unwrap();
}
