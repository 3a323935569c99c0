use std::time::Duration;

use bson::{Document, doc};
use dispatcher_mongo_link::{Cursor, MongoLink};
use dispatcher_testkit::{Mongo, MongoOptions, eventually, in_time};
use futures_util::future::join_all;
use mongodb::{Client, Database};

const SHORT_WAIT: Duration = Duration::from_millis(50);
/// Longer than any test waits, so only a write can end it.
const LONG_WAIT: Duration = Duration::from_secs(3600);

/// Change streams on the collections `c0`, `c1` and so on, which have each waited once.
async fn open_streams(link: &MongoLink, database: &Database, size: usize) -> Vec<Cursor> {
    join_all((0..size).map(async |number| {
        let name = format!("c{number}");
        let mut cursor = Cursor::new(link, database.name(), "watch".to_owned())
            .following((database.name().to_owned(), Some(name.clone())));
        let watch = doc! { "aggregate": name, "pipeline": [{ "$changeStream": {} }], "cursor": {} };
        cursor.open(watch).await.unwrap();
        cursor.follow(1024, SHORT_WAIT).await.unwrap();
        cursor
    }))
    .await
}

async fn wait_until_idle(cursor: &mut Cursor) {
    eventually("the cursor to wait for notifications", async || {
        assert!(cursor.follow(1024, SHORT_WAIT).await.unwrap().is_empty());
        cursor.is_idle()
    })
    .await;
}

/// Follows until an event comes, with `cause` happening once the cursor waits.
async fn event_after(cursor: &mut Cursor, cause: impl Future<Output = ()>) -> String {
    let (batch, ()) =
        in_time("an event", async { tokio::join!(biased; cursor.follow(1024, LONG_WAIT), cause) })
            .await;
    batch.unwrap().to_vec()[0].get_document("ns").unwrap().get_str("coll").unwrap().to_owned()
}

async fn insert(database: &Database, name: &str) {
    database.collection::<Document>(name).insert_one(doc! {}).await.unwrap();
}

/// The server's cursors, at work or idle, that match `filter`.
async fn cursors_on(client: &Client, filter: Document) -> Vec<Document> {
    let pipeline = [doc! { "$currentOp": { "idleCursors": true } }, doc! { "$match": filter }];
    let found = client.database("admin").aggregate(pipeline).await.unwrap();
    futures_util::TryStreamExt::try_collect(found).await.unwrap()
}

/// The id of the shared cursor. A listing misses one that becomes active meanwhile, so this asks again.
async fn shared_cursor_id(database: &Database) -> Option<i64> {
    let filter =
        doc! { "cursor.originatingCommand.filter.$or.ns.$in": format!("{}.c0", database.name()) };
    for _ in 0..5 {
        if let Some(found) = cursors_on(database.client(), filter.clone()).await.pop() {
            return Some(found.get_document("cursor").unwrap().get_i64("cursorId").unwrap());
        }
    }
    None
}

#[tokio::test]
async fn an_insert_or_a_transaction_wakes_a_cursor_that_no_longer_waits_on_the_server() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("follow").await);
    database.create_collection("c1").await.unwrap();
    let mut cursors = open_streams(&link.pool_size(40), &database, 16).await;

    wait_until_idle(&mut cursors[0]).await;
    let insertion = async {
        let waiting = doc! { "op": "getmore", "ns": format!("{}.c0", database.name()) };
        tokio::time::sleep(SHORT_WAIT).await;
        assert_eq!(cursors_on(database.client(), waiting).await, []);
        insert(&database, "c0").await;
    };
    assert_eq!(event_after(&mut cursors[0], insertion).await, "c0");
    assert!(!cursors[0].is_idle());

    wait_until_idle(&mut cursors[1]).await;
    let transaction = async {
        let mut session = database.client().start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        let orders = database.collection::<Document>("c1");
        orders.insert_many([doc! {}, doc! {}]).session(&mut session).await.unwrap();
        session.commit_transaction().await.unwrap();
    };
    assert_eq!(event_after(&mut cursors[1], transaction).await, "c1");
}

#[tokio::test]
async fn a_late_subscriber_is_covered_and_the_shared_cursor_closes_when_few_are_left() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("follow").await);
    let link = link.pool_size(40);
    let mut cursors = open_streams(&link, &database, 16).await;
    wait_until_idle(&mut cursors[0]).await;

    let mut late = open_streams(&link, &database, 17).await.pop().unwrap();
    wait_until_idle(&mut late).await;
    assert_eq!(event_after(&mut late, insert(&database, "c16")).await, "c16");

    assert!(shared_cursor_id(&database).await.is_some());
    wait_until_idle(&mut late).await;
    drop(cursors);
    let shared_cursor_closes = async {
        eventually("no shared cursor", async || shared_cursor_id(&database).await.is_none()).await;
        insert(&database, "c16").await;
    };
    assert_eq!(event_after(&mut late, shared_cursor_closes).await, "c16");
}

#[tokio::test]
async fn a_shared_cursor_that_fails_sends_its_subscribers_back_to_the_server() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("follow").await);
    let mut cursors = open_streams(&link.pool_size(40), &database, 16).await;
    wait_until_idle(&mut cursors[0]).await;

    let breakage = async {
        let id = shared_cursor_id(&database).await.unwrap();
        let kill = doc! { "killCursors": "oplog.rs", "cursors": [id] };
        let killed = database.client().database("local").run_command(kill).await.unwrap();
        assert_eq!(killed.get_array("cursorsKilled").unwrap().len(), 1);
        insert(&database, "c0").await;
    };
    assert_eq!(event_after(&mut cursors[0], breakage).await, "c0");
}

#[tokio::test]
async fn without_the_right_to_read_the_oplog_cursors_wait_on_the_server() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let database = mongo.database("follow").await;
    let roles = [doc! { "role": "read", "db": database.name() }];
    mongo.admin(doc! { "createUser": "reader", "pwd": "hunter2", "roles": roles.to_vec() }).await;
    let link = MongoLink::from_uri(&mongo.uri_as("reader", "hunter2")).unwrap();
    let mut cursors = open_streams(&link.pool_size(40), &database, 16).await;

    eventually("the server to refuse the shared cursor", async || {
        cursors[0].follow(1024, SHORT_WAIT).await.unwrap();
        let log = mongo.admin(doc! { "getLog": "global" }).await.to_string();
        log.contains("not authorized on local")
    })
    .await;

    assert!(!cursors[0].is_idle());
    assert_eq!(event_after(&mut cursors[0], insert(&database, "c0")).await, "c0");
}

#[tokio::test]
async fn a_cursor_that_the_server_does_not_have_names_the_load_balancer() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("unknown").await);
    let mut cursor = open_streams(&link, &database, 1).await.remove(0);
    let filter = doc! { "type": "idleCursor", "ns": format!("{}.c0", database.name()) };
    let found = cursors_on(database.client(), filter).await.remove(0);
    let id = found.get_document("cursor").unwrap().get_i64("cursorId").unwrap();
    // A router that did not open the cursor answers in the same way.
    database.run_command(doc! { "killCursors": "c0", "cursors": [id] }).await.unwrap();

    let fault = cursor.follow(1024, SHORT_WAIT).await.unwrap_err().into_read_fault();
    assert_eq!(fault.class(), dispatcher_core::FaultClass::Transient);
    assert!(fault.fix().is_some_and(|fix| fix.contains("load balancer")), "{fault:#}");
}

#[tokio::test]
async fn a_cursor_that_prefetches_gives_each_event_once_and_is_freed_when_closed() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("prefetch").await);
    let watch = doc! { "aggregate": "c0", "pipeline": [{ "$changeStream": {} }], "cursor": {} };
    let mut cursor = Cursor::new(&link, database.name(), "watch".to_owned()).prefetching();
    cursor.open(watch).await.unwrap();
    let write = async |ids: std::ops::Range<i32>| {
        let documents = ids.map(|id| doc! { "_id": id, "text": "x".repeat(1000) });
        database.collection("c0").insert_many(documents).await.unwrap();
    };
    let mut ids = Vec::new();
    let mut read_through = async |cursor: &mut Cursor, count: usize| {
        while ids.len() < count {
            let batch = in_time("events", cursor.more(128 << 10, Some(LONG_WAIT))).await.unwrap();
            let keys = batch.documents().map(|event| event.get_document("documentKey").unwrap());
            ids.extend(keys.map(|key| key.get_i32("_id").unwrap()));
        }
    };

    write(0..500).await;
    read_through(&mut cursor, 500).await;
    write(500..2000).await;
    read_through(&mut cursor, 700).await;
    cursor.close();

    assert_eq!(ids, Vec::from_iter(0..ids.len() as i32));
    let open = doc! { "ns": format!("{}.c0", database.name()) };
    let is_freed = async || cursors_on(database.client(), open.clone()).await.is_empty();
    eventually("the cursor to be freed", is_freed).await;
}
