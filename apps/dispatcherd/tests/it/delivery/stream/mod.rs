//! Feeds that publish to a RabbitMQ stream or super stream.

mod commands;
mod exactly_once;
mod feeds;
mod node_client;
mod restores;

use std::collections::HashSet;

use bson::doc;
use dispatcher_testkit::{Audit, Consumer, Feed, Ledger, Mongo, Rabbit, eventually};
use futures_util::TryStreamExt;

use super::{Mode, insert_many};

/// A stream, or the partitions of a super stream, read from the beginning over AMQP.
struct Stream {
    name: String,
    partitions: Vec<Consumer>,
}

impl Stream {
    /// Makes `feed` publish to a new stream, or with `partitions` to a new super stream.
    fn of(feed: &mut Feed, rabbit: &Rabbit, partitions: Option<u16>) -> Self {
        let name = feed.make_stream(rabbit);
        let Some(partitions) = partitions else {
            return Self { partitions: vec![rabbit.read_stream(&name)], name };
        };
        feed.set("feed.partitions", partitions);
        let read = |partition| rabbit.read_stream(&format!("{name}-{partition}"));
        Self { partitions: (0..partitions).map(read).collect(), name }
    }

    /// The reader of a stream that has no partitions.
    fn reader(&self) -> &Consumer {
        let [reader] = &self.partitions[..] else { panic!("a super stream") };
        reader
    }

    fn count(&self) -> usize {
        self.partitions.iter().map(Consumer::count).sum()
    }

    async fn wait_for(&self, count: usize) {
        eventually(&format!("{count} messages in the stream"), async || match self.count() {
            stored if stored < count => Err(stored),
            _ => Ok(()),
        })
        .await;
    }

    /// As [`Ledger::assert_delivered`], over all partitions.
    async fn assert_delivered(&self, ledger: &Ledger) -> Audit {
        ledger.assert_arrived(|| self.partitions.iter().flat_map(Consumer::ids).collect()).await
    }

    /// Asserts that the stream holds each commit once, and each partition in the order of insertion.
    /// It first writes some more, since a reader learns of no end: a repeat would lie before them.
    async fn assert_exactly_once(&self, feed: &Feed, ledger: &Ledger) {
        insert_many(feed, ledger.batch(50)).await;
        let audit = self.assert_delivered(ledger).await;
        assert_eq!(audit.duplicated, 0, "{audit}");

        let commits = feed.commits.find(doc! {}).sort(doc! { "$natural": 1 }).await.unwrap();
        let ids = commits.map_ok(|commit| commit.get_str("id").unwrap().to_owned());
        let inserted: Vec<String> = ids.try_collect().await.unwrap();
        for ids in self.partitions.iter().map(Consumer::ids) {
            let held = HashSet::<_>::from_iter(&ids);
            let expected = inserted.iter().filter(|id| held.contains(id));
            assert!(!ids.is_empty() && ids.iter().eq(expected), "a partition is out of order");
        }
    }
}

/// A new feed on the shared servers, and its stream.
async fn shared_feed(mode: Mode, partitions: Option<u16>) -> (Feed, Stream) {
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
    let mut feed = mode.feed(mongo, rabbit).await;
    let stream = Stream::of(&mut feed, rabbit, partitions);
    (feed, stream)
}
