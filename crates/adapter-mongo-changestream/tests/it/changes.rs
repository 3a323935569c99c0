//! A source of changes, where a test has to choose its positions.

use bson::{Document, RawDocumentBuf, doc};
use dispatcher_adapter_mongo_changestream::{
    ChangeOptions, ChangeStreamSource, FullDocument, Operation,
};
use dispatcher_core::{Entry, FaultClass, Position, SnapshotRequest, Source};
use dispatcher_testkit::source_contract::{documents, read_documents};
use dispatcher_testkit::{Mongo, MongoOptions};
use mongodb::{Collection, Database};

fn orders(database: &Database) -> Collection<Document> {
    database.collection("orders")
}

fn source(database: &Database, change: impl FnOnce(&mut ChangeOptions)) -> ChangeStreamSource {
    let mut options = ChangeOptions::default();
    change(&mut options);
    ChangeStreamSource::changes(database.client().clone(), database.name(), Some("orders"))
        .options(options)
}

async fn opened(mut source: ChangeStreamSource) -> ChangeStreamSource {
    let now = source.now().await.unwrap();
    source.open(&now).await.unwrap();
    source
}

fn request(source: &mut ChangeStreamSource, id: &str) {
    source.accept_snapshot_requests(&[SnapshotRequest { id: id.into(), collection: None }]);
}

fn find<'a>(entries: &'a [Entry], operation: &str) -> Option<&'a RawDocumentBuf> {
    documents(entries).find(|event| event.get_str("operationType").unwrap() == operation)
}

fn version<'a>(entries: &'a [Entry], operation: &str) -> &'a str {
    find(entries, operation).unwrap().get_str("version").unwrap()
}

async fn read_until(source: &mut ChangeStreamSource, operation: &str) -> Vec<Entry> {
    let mut entries = Vec::new();
    while find(&entries, operation).is_none() {
        entries.extend(read_documents(source, 1).await);
    }
    entries
}

/// The position right after the first event.
fn first_position(entries: &[Entry]) -> &Position {
    let mut rest = entries.iter().skip_while(|entry| !matches!(entry, Entry::Document(_)));
    let Some(Entry::Position(position)) = rest.nth(1) else { panic!("no position follows") };
    position
}

#[tokio::test]
async fn a_second_snapshot_of_an_idle_server_has_higher_versions() {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let database = mongo.database("idle").await;
    orders(&database).insert_one(doc! { "_id": 1 }).await.unwrap();
    let mut source = opened(source(&database, |_| {})).await;
    let mut snapshots = Vec::new();
    for id in ["first", "second"] {
        request(&mut source, id);
        snapshots.push(read_until(&mut source, "snapshotEnd").await);
    }
    assert!(version(&snapshots[0], "read") < version(&snapshots[1], "snapshotStart"));
}

#[tokio::test]
async fn a_position_outlasts_settings_that_hide_its_event() {
    let database = Mongo::shared().await.database("narrowed").await;
    let mut all = opened(source(&database, |_| {})).await;
    orders(&database).insert_many([doc! { "_id": 1 }, doc! { "_id": 2 }]).await.unwrap();
    let entries = read_documents(&mut all, 1).await;
    orders(&database).delete_one(doc! { "_id": 1 }).await.unwrap();

    let mut deletes = source(&database, |it| it.operations = Some(vec![Operation::Delete]));
    deletes.open(first_position(&entries)).await.unwrap();

    assert_eq!(crate::operations(&read_documents(&mut deletes, 1).await), ["delete"]);
}

#[tokio::test]
async fn a_token_that_was_saved_without_its_type_bits_is_a_lost_position() {
    let database = Mongo::shared().await.database("bits").await;
    let mut source = opened(source(&database, |_| {})).await;
    orders(&database).insert_one(doc! { "_id": 0.5 }).await.unwrap();
    let mut position = first_position(&read_documents(&mut source, 1).await).clone();
    source.open(&position).await.unwrap();

    position.type_bits.take().unwrap();

    assert_eq!(source.open(&position).await.unwrap_err().class(), FaultClass::PositionLost);
}

#[tokio::test]
async fn an_expression_that_fails_on_a_document_halts_without_quoting_it() {
    let database = Mongo::shared().await.database("expression").await;
    let filter = "{ $expr: { $gt: [{ $toInt: '$fullDocument.pin' }, 0] } }";
    let new = || opened(source(&database, |it| it.filter = Some(filter.parse().unwrap())));
    let live = new().await;
    orders(&database).insert_one(doc! { "pin": "s3cret" }).await.unwrap();
    let mut snapshot = new().await;
    request(&mut snapshot, "request");

    for mut source in [live, snapshot] {
        let mut faults = Vec::new();
        for _ in 0..100 {
            if faults.is_empty() {
                faults.extend(source.read(1024).await.err());
            }
        }
        assert_eq!(faults[0].class(), FaultClass::Fatal);
        assert!(!format!("{faults:?}").contains("s3cret"), "{faults:?}");
    }
}

/// A cluster is slow to start, so one serves all of these.
#[tokio::test]
async fn a_sharded_cluster_gives_what_a_copy_needs() {
    let mongo = Mongo::start(MongoOptions::new().sharded().frequent_noops()).await;
    tokio::join!(
        Box::pin(a_resumed_snapshot_reads_nothing_as_of_before_its_start(&mongo)),
        Box::pin(a_lookup_follows_a_changed_shard_key(&mongo)),
        Box::pin(a_collection_that_outlasts_its_drop_is_read_again(&mongo)),
    );
}

async fn a_resumed_snapshot_reads_nothing_as_of_before_its_start(mongo: &Mongo) {
    let database = mongo.database("resumed").await;
    orders(&database).insert_one(doc! { "_id": 1 }).await.unwrap();
    let mut source = source(&database, |_| {});
    let before = source.now().await.unwrap();
    orders(&database).insert_one(doc! { "_id": 2 }).await.unwrap();
    let mut source = opened(source).await;
    request(&mut source, "request");
    let first = read_until(&mut source, "snapshotStart").await;

    // A chunk that goes before a change has the time before that change, and an earlier position.
    let mut position = before;
    position.history.snapshots = first_position(&first).history.snapshots.clone();
    source.open(&position).await.unwrap();

    let resumed = read_until(&mut source, "read").await;
    assert!(version(&first, "snapshotStart") < version(&resumed, "read"));
}

async fn a_lookup_follows_a_changed_shard_key(mongo: &Mongo) {
    let database = mongo.database("lookup").await;
    let name = orders(&database).namespace().to_string();
    mongo.admin(doc! { "shardCollection": name, "key": { "region": 1 } }).await;
    orders(&database).insert_one(doc! { "_id": 1, "region": "eu" }).await.unwrap();
    let mut source =
        opened(source(&database, |it| it.full_document = Some(FullDocument::Lookup))).await;

    let (old, change) = (doc! { "_id": 1, "region": "eu" }, doc! { "$set": { "region": "us" } });
    orders(&database).update_one(old, change).await.unwrap();

    let entries = read_until(&mut source, "update").await;
    let document = find(&entries, "update").unwrap().get_document("fullDocument").unwrap();
    assert_eq!(document.get_str("region").unwrap(), "us");
}

async fn a_collection_that_outlasts_its_drop_is_read_again(mongo: &Mongo) {
    let database = mongo.database("moved").await;
    orders(&database).insert_one(doc! { "_id": 1 }).await.unwrap();
    let mut source = opened(source(&database, |_| {})).await;
    let [_, away] = mongo.shards_of(database.name()).await;
    // Before MongoDB 8.0 the move reports a drop by itself.
    mongo.admin(doc! { "movePrimary": database.name(), "to": away }).await;
    orders(&database).drop().await.unwrap();
    database.create_collection("orders").await.unwrap();

    let entries = read_until(&mut source, "snapshotEnd").await;

    assert!(version(&entries, "drop") < version(&entries, "snapshotStart"));
}
