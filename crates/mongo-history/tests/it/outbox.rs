//! Scans of an outbox, interrupted at moments that only a source's own calls can choose.

use bson::{Document, Timestamp, doc};
use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_core::{Entry, FaultClass, OutboxFields, Pointer, Replay, Source};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};
use mongodb::options::WriteConcern;
use mongodb::{Collection, IndexModel};

async fn outbox(mongo: &Mongo, fields: OutboxFields) -> (Collection<Document>, ChangeStreamSource) {
    let database = mongo.database("outbox").await;
    let source = ChangeStreamSource::outbox(
        database.client().clone(),
        database.name(),
        "outbox",
        fields,
        true,
    );
    (database.collection("outbox"), source)
}

async fn write(outbox: &Collection<Document>, count: usize) {
    let event = doc! { "at": Timestamp { time: 0, increment: 0 } };
    outbox.insert_many(vec![event; count]).write_concern(WriteConcern::majority()).await.unwrap();
}

#[tokio::test]
async fn a_query_that_was_planned_for_one_primary_is_not_used_on_another() {
    let mongo = Mongo::start(MongoOptions::new().three_nodes()).await;
    let (outbox, mut source) = outbox(&mongo, OutboxFields::default()).await;
    write(&outbox, 100).await;
    let replay = Replay::new(source.now().await.unwrap(), None);
    source.open_replay(&replay).await.unwrap();

    mongo.step_down().await;
    // The client then knows the new primary.
    eventually("a write", async || outbox.insert_one(doc! {}).await).await;

    let fault = source.read(4096).await.unwrap_err();
    assert!(fault.message().contains("its primary has changed"), "{fault}");
}

#[tokio::test]
async fn a_scan_that_begins_after_too_many_later_inserts_asks_for_a_new_boundary() {
    let options = MongoOptions::new().frequent_noops();
    let mongo =
        Mongo::start(options.arg("--setParameter=minSnapshotHistoryWindowInSeconds=1")).await;
    let mut fields = OutboxFields::default();
    fields.order = Some(Pointer::field("at"));
    let (outbox, mut source) = outbox(&mongo, fields).await;
    write(&outbox, 1).await;
    let replay = Replay::new(source.now().await.unwrap(), None);
    write(&outbox, 201_000).await;
    // The boundary's snapshot does not have this index, so the scan has to take a later one.
    outbox.create_index(IndexModel::builder().keys(doc! { "at": 1 }).build()).await.unwrap();

    source.open_replay(&replay).await.unwrap();

    let fault = loop {
        match source.read(4096).await {
            Ok(entries) => assert!(!entries.contains(&Entry::End), "the scan has ended"),
            Err(fault) => break fault,
        }
    };
    assert_eq!(fault.class(), FaultClass::PositionLost, "{fault}");
}
