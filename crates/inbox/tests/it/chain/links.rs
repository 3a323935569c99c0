//! The processes of the chain, and what shows that a kill has interrupted their work.

use std::collections::HashSet;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_testkit::{
    Amqp, Consumer, Daemon, Feed, Mongo, Process, Rabbit, eventually, unique,
};
use mongodb::{Collection, IndexModel};
use tokio::time::sleep;

use super::services::{DONE, Input, READY, Service};
use crate::fixture::open_transactions;
use crate::projector::built;

/// A service that is started again after each kill.
pub(super) struct ServiceLink {
    service: Service,
    process: Process,
    app_name: String,
    /// What its earlier processes have printed.
    earlier_output: String,
}

/// A dispatcherd that publishes an outbox, and is started again after each kill.
pub(super) struct DispatcherLink {
    pub(super) feed: Feed,
    outbox: Collection<Document>,
    daemon: Daemon,
    /// Gets a copy of each message.
    tap: Consumer,
}

impl ServiceLink {
    pub(super) async fn start(service: Service) -> Self {
        let app_name = unique("service");
        let process = service.spawn(&app_name);
        process.wait_for_output(READY).await;
        Self { service, process, app_name, earlier_output: String::new() }
    }

    /// Lets it work for `time`, kills it and starts it again. Returns whether it died inside a
    /// transaction.
    pub(super) async fn interrupt(&mut self, mongo: &Mongo, time: Duration) -> bool {
        self.process.wait_for_output(DONE).await;
        sleep(time).await;
        // It has nothing to do while an earlier process of the chain is down.
        let open = async || open_transactions(mongo, &self.app_name).await;
        eventually("an open transaction", async || open().await > 0).await;
        self.process.kill().await;
        let was_working = open().await > 0;
        self.restart();
        was_working
    }

    /// Kills it for good, and waits until its last transaction has committed or is aborted.
    pub(super) async fn kill(&self, mongo: &Mongo) {
        self.process.kill().await;
        let open = async || open_transactions(mongo, &self.app_name).await;
        eventually("its transactions to end", async || open().await == 0).await;
    }

    /// Stops it once it has acked every message of its queue, repeats included.
    pub(super) async fn drain(&mut self, amqp: &Amqp, queue: &str) {
        // A clean stop returns what is unacked, so an empty queue then means that all was handled.
        eventually("every delivery to be acked", async || {
            self.process.wait_for_output(READY).await;
            eventually("an empty queue", async || amqp.count(queue).await == 0).await;
            assert!(self.process.terminate().await.success());
            eventually("no consumer", async || amqp.consumers(queue).await == 0).await;
            let is_drained = amqp.count(queue).await == 0;
            if !is_drained {
                self.restart();
                self.process.wait_for_output(DONE).await;
            }
            is_drained
        })
        .await;
        assert_eq!(amqp.count(&format!("{queue}.failed")).await, 0);
    }

    /// How often it was given a message that it had already applied.
    pub(super) fn repeats(&self) -> usize {
        let output = self.earlier_output.clone() + &self.process.stdout();
        repeats(output.lines().filter_map(|line| line.strip_prefix(DONE)))
    }

    fn restart(&mut self) {
        self.earlier_output += &self.process.stdout();
        self.app_name = unique("service");
        self.process = self.service.spawn(&self.app_name);
    }
}

impl DispatcherLink {
    /// Creates a database with an empty outbox, and an exchange.
    pub(super) async fn start(mongo: &Mongo, rabbit: &Rabbit) -> Self {
        let mut feed = Feed::create(built("dispatcherd"), mongo, rabbit).await;
        let outbox = feed.database.collection("outbox");
        let index = IndexModel::builder().keys(doc! { "insertedAt": 1 }).build();
        outbox.create_index(index).await.unwrap();
        let exchange = unique("events");
        (feed.exchange, feed.queue) = (exchange.clone(), unique("input"));
        feed.set("feed.collection", "outbox").set("feed.exchange", exchange);
        feed.set("feed.publish", "outbox").set("feed.outbox.order", "/insertedAt");
        feed.set("feed.after_delivery", "delete").set("lease.ttl", "2s");
        let tap = rabbit.consume(&rabbit.client().await.tap(&feed.exchange, "topic").await);
        Self { daemon: feed.start().await, feed, outbox, tap }
    }

    /// Where the next service reads its messages.
    pub(super) fn output(&self, rabbit: &Rabbit) -> Input {
        let (exchange, queue) = (self.feed.exchange.clone(), self.feed.queue.clone());
        Input { rabbitmq_uri: rabbit.uri(), exchange, queue }
    }

    /// Lets it work for `time`, kills it and starts it again. Returns whether it died between the
    /// publishing of a document and its deletion.
    pub(super) async fn interrupt(&mut self, time: Duration) -> bool {
        self.daemon.wait_for_metric("published_total", 1.0).await;
        sleep(time).await;
        let published = self.daemon.metric("published_total").await;
        self.daemon.wait_for_metric("published_total", published + 1.0).await;
        self.daemon.kill().await;
        let stored = self.outbox.distinct("_id", doc! {}).await.unwrap();
        let published: HashSet<String> = self.tap.ids().into_iter().collect();
        let was_working = stored.into_iter().any(|id| {
            let id: bson::Uuid = bson::deserialize_from_bson(id).unwrap();
            published.contains(&id.to_string())
        });
        self.daemon = self.feed.spawn();
        was_working
    }

    /// Stops it once the outbox is empty.
    pub(super) async fn drain(&self) {
        self.daemon.wait_until_leading().await;
        eventually("an empty outbox", async || self.stored().await == 0).await;
        assert!(self.daemon.terminate().await.success());
    }

    pub(super) async fn stored(&self) -> u64 {
        self.outbox.count_documents(doc! {}).await.unwrap()
    }

    /// How often it has published a message again.
    pub(super) fn repeats(&self) -> usize {
        repeats(self.tap.ids().iter().map(String::as_str))
    }
}

fn repeats<'a>(ids: impl Iterator<Item = &'a str>) -> usize {
    let mut seen = HashSet::new();
    ids.filter(|id| !seen.insert(*id)).count()
}
