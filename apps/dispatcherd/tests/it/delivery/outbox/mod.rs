//! An outbox of the default shape, whose ids are random. The faults that it shares with an event
//! store are in the other files, as the tests named `outboxes`.

mod commands;
mod messages;
mod order;
mod recovery;
mod resuming;

use bson::{Document, Timestamp, doc};
use dispatcher_testkit::{Feed, Ledger, Mongo, MongoOptions, Rabbit};
use mongodb::IndexModel;

use super::{Mode, insert_many};

/// A feed of the collection `outbox`, which has no index but that of `_id`.
async fn outbox(mongo: &Mongo, after_delivery: &str) -> (Feed, &'static Rabbit) {
    let rabbit = Rabbit::shared().await;
    let mut feed = Mode::ChangeStream.feed(mongo, rabbit).await;
    feed.commits.drop().await.unwrap();
    feed.database.create_collection("outbox").await.unwrap();
    feed.commits = feed.database.collection("outbox");
    feed.set("feed.collection", "outbox").make_outbox(rabbit, after_delivery).await;
    (feed, rabbit)
}

async fn shared_outbox(after_delivery: &str) -> (Feed, &'static Rabbit) {
    outbox(Mongo::shared().await, after_delivery).await
}

async fn small_oplog() -> Mongo {
    Mongo::start(MongoOptions::new().small_oplog()).await
}

/// Records `count` new events, each with its place among those of its key as `version`.
fn events(ledger: &Ledger, count: usize) -> Vec<Document> {
    let event = |commit: Document| {
        doc! {
            "_id": commit.get("id"),
            "aggregatetype": "order",
            "aggregateid": commit.get("streamId"),
            "type": "OrderChanged",
            "payload": { "total": 5 },
            "version": commit.get("commitSequence"),
            "insertedAt": Timestamp { time: 0, increment: 0 },
        }
    };
    ledger.batch(count).into_iter().map(event).collect()
}

async fn write(feed: &Feed, ledger: &Ledger, count: usize) {
    insert_many(feed, events(ledger, count)).await;
}

/// Sets `outbox.order` to this field, and creates its index.
async fn order_by(feed: &mut Feed, field: &str) {
    feed.commits.create_index(IndexModel::builder().keys(doc! { field: 1 }).build()).await.unwrap();
    feed.set("feed.outbox.order", format!("/{field}"));
}

async fn stored(feed: &Feed) -> u64 {
    feed.commits.count_documents(doc! {}).await.unwrap()
}
