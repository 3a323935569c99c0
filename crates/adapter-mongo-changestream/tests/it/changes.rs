//! A source of changes, where a test has to choose its positions.

use bson::{Document, RawDocumentBuf, doc};
use dispatcher_adapter_mongo_changestream::{
    ChangeOptions, ChangeStreamSource, FieldList, FullDocument, Operation,
};
use dispatcher_core::{Entry, FaultClass, Position, Replay, SnapshotRequest, Source};
use dispatcher_mongo_link::MongoLink;
use dispatcher_testkit::source_contract::{documents, read_documents};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};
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
        Box::pin(no_kind_of_last_change_is_taken_for_a_restore(&mongo)),
    );
}

async fn no_kind_of_last_change_is_taken_for_a_restore(mongo: &Mongo) {
    let database = mongo.database("kinds").await;
    let (client, name, orders) = (database.client(), database.name(), orders(&database));
    let namespace = orders.namespace().to_string();
    mongo.admin(doc! { "shardCollection": &namespace, "key": { "_id": 1 } }).await;
    let [_, other] = mongo.shards_of(name).await;
    mongo.admin(doc! { "split": &namespace, "middle": { "_id": 10 } }).await;
    mongo.admin(doc! { "moveChunk": &namespace, "find": { "_id": 10 }, "to": other }).await;
    let mut sources = [
        opened(source(&database, |_| {})).await,
        opened(ChangeStreamSource::changes(client.clone(), name, None)).await,
        opened(ChangeStreamSource::invalidations(client.clone(), name, "^orders$")).await,
    ];
    let reopen_after = async |sources: &mut [ChangeStreamSource], operation: &str| {
        for source in sources {
            read_until(source, operation).await;
            let now = source.now().await.unwrap();
            assert_eq!(reopen(source, &now).await, None, "{operation}");
        }
    };

    let mut session = client.start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let on_both_shards = [doc! { "_id": 1 }, doc! { "_id": 11 }];
    orders.insert_many(on_both_shards).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    reopen_after(&mut sources, "insert").await;
    let index = doc! { "createIndexes": "orders", "indexes": [{ "key": { "n": 1 }, "name": "n" }] };
    database.run_command(index).await.unwrap();
    reopen_after(&mut sources[2..], "createIndexes").await;
    orders.drop().await.unwrap();
    reopen_after(&mut sources, "drop").await;
    database.drop().await.unwrap();
    reopen_after(&mut sources[1..], "dropDatabase").await;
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

#[tokio::test]
async fn check_warns_of_the_fields_that_no_document_has() {
    let database = Mongo::shared().await.database("spelling").await;
    orders(&database).insert_one(doc! { "status": 1, "cards": [{ "pin": 2 }] }).await.unwrap();
    let source = source(&database, |options| {
        options.filter =
            Some("{ 'fullDocument.stauts': 1, 'fullDocument.status': 1 }".parse().unwrap());
        options.exclude_fields = Some(FieldList::new(["cards.pin", "cards.PIN"]).unwrap());
    });

    let findings = source.check().await.unwrap();

    let named = findings.iter().map(|finding| finding.detail.split('"').nth(1).unwrap());
    assert_eq!(Vec::from_iter(named), ["cards.PIN", "stauts"]);
}

#[tokio::test]
async fn an_expression_is_evaluated_on_the_watched_writes_alone() {
    let database = Mongo::shared().await.database("unwatched").await;
    let filter = "{ $expr: { $gt: [{ $strLenCP: '$documentKey._id' }, 1] } }";
    let mut source =
        opened(source(&database, |it| it.filter = Some(filter.parse().unwrap()))).await;

    database.collection("other").insert_one(doc! { "_id": 1 }).await.unwrap();
    orders(&database).insert_many([doc! { "_id": "a" }, doc! { "_id": "bb" }]).await.unwrap();
    let index = doc! { "createIndexes": "orders", "indexes": [{ "key": { "n": 1 }, "name": "n" }] };
    database.run_command(index).await.unwrap();
    orders(&database).drop().await.unwrap();

    assert_eq!(crate::operations(&read_until(&mut source, "drop").await), ["insert", "drop"]);
}

#[tokio::test]
async fn a_snapshot_reads_each_document_whose_id_is_not_utf8_once() {
    let database = Mongo::shared().await.database("bytes").await;
    let stored = Vec::from_iter((0x80..0xa0).map(|byte| {
        let mut bytes = bson::rawdoc! { "_id": "?" }.into_bytes();
        *bytes.iter_mut().find(|it| **it == b'?').unwrap() = byte;
        RawDocumentBuf::from_bytes(bytes).unwrap()
    }));
    let insert = bson::rawdoc! { "insert": "orders", "documents": bson::RawArrayBuf::from_iter(stored.clone()) };
    database.run_raw_command(insert).await.unwrap();
    let mut source = opened(source(&database, |_| {})).await;
    request(&mut source, "request");

    let entries = read_until(&mut source, "snapshotEnd").await;

    let read = documents(&entries).filter_map(|event| event.get_document("fullDocument").ok());
    assert_eq!(Vec::from_iter(read.map(ToOwned::to_owned)), stored);
}

/// Reads one change, and returns a position of a later second. From the change's own position, the
/// server would tell that the change is gone.
async fn position_past_a_change(source: &mut ChangeStreamSource, database: &Database) -> Position {
    orders(database).insert_one(doc! {}).await.unwrap();
    let change = first_position(&read_documents(source, 1).await).time;
    eventually("a later position", async || match source.read(1024).await.unwrap().pop() {
        Some(Entry::Position(position)) if position.time.seconds > change.seconds => Ok(position),
        other => Err(other),
    })
    .await
}

/// Opens `source` once its server is back, and gives the class of the fault, if any.
async fn reopen(source: &mut ChangeStreamSource, from: &Position) -> Option<FaultClass> {
    eventually("the server", async || match source.open(from).await {
        Err(fault) if fault.class() == FaultClass::Transient => Err(fault),
        outcome => Ok(outcome.err().map(|fault| fault.class())),
    })
    .await
}

#[tokio::test]
async fn a_restore_that_undoes_the_last_change_loses_the_position_and_a_restart_does_not() {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let database = mongo.database("undone").await;
    let link = MongoLink::from_uri(&(mongo.uri() + "&serverSelectionTimeoutMS=500")).unwrap();
    let mut source = opened(ChangeStreamSource::changes(link, database.name(), None)).await;
    let kept = position_past_a_change(&mut source, &database).await;

    let backup = mongo.back_up().await;
    assert_eq!(reopen(&mut source, &kept).await, None);

    let undone = position_past_a_change(&mut source, &database).await;
    mongo.restore_backup(&backup).await;
    // A position that is ahead of the server's clock is refused for that reason alone.
    eventually("the clock to pass the position", async || {
        source.now().await.is_ok_and(|now| now.time > undone.time)
    })
    .await;
    // The feed can lose its lease before it has acted on the first refusal.
    for _ in 0..2 {
        assert_eq!(reopen(&mut source, &undone).await, Some(FaultClass::PositionLost));
    }

    let replay = Replay::new(source.now().await.unwrap(), None);
    source.open_replay(&replay).await.unwrap();
    assert_eq!(reopen(&mut source, &replay.boundary).await, None);
}

#[tokio::test]
async fn a_last_change_that_has_left_the_oplog_is_no_sign_of_a_restore() {
    let mongo = Mongo::start(MongoOptions::new().small_oplog()).await;
    let database = mongo.database("rolled").await;
    let mut source = opened(source(&database, |_| {})).await;
    orders(&database).insert_one(doc! {}).await.unwrap();
    let change = first_position(&read_documents(&mut source, 1).await).clone();

    mongo.roll_oplog().await;

    let now = source.now().await.unwrap();
    assert_eq!(reopen(&mut source, &now).await, None);
    assert_eq!(reopen(&mut source, &change).await, Some(FaultClass::PositionLost));
}
