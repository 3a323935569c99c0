use std::time::Duration;

use bson::{Document, doc};
use dispatcher_mongo_link::{Cursor, MongoLink};
use dispatcher_testkit::{Mongo, MongoOptions, eventually, in_time};
use futures_util::future::join_all;
use mongodb::{Client, Database};

const MOMENT: Duration = Duration::from_millis(50);
/// Longer than any test waits, so only a write can end it.
const AGES: Duration = Duration::from_secs(3600);

/// Change streams on the collections `c0`, `c1` and so on, which have each waited once.
async fn crowd(link: &MongoLink, database: &Database, size: usize) -> Vec<Cursor> {
    join_all((0..size).map(async |number| {
        let name = format!("c{number}");
        let mut cursor = Cursor::new(link, database.name(), "watch".to_owned())
            .following(format!("{}.{name}", database.name()));
        let watch = doc! { "aggregate": name, "pipeline": [{ "$changeStream": {} }], "cursor": {} };
        cursor.open(watch).await.unwrap();
        cursor.follow(1024, MOMENT).await.unwrap();
        cursor
    }))
    .await
}

async fn doze(cursor: &mut Cursor) {
    eventually("the cursor to wait for the bell", async || {
        assert!(cursor.follow(1024, MOMENT).await.unwrap().documents.is_empty());
        cursor.is_dozing()
    })
    .await;
}

/// Follows until an event comes, with `cause` happening once the cursor waits.
async fn event_after(cursor: &mut Cursor, cause: impl Future<Output = ()>) -> String {
    let (batch, ()) =
        in_time("an event", async { tokio::join!(biased; cursor.follow(1024, AGES), cause) }).await;
    batch.unwrap().documents[0].get_document("ns").unwrap().get_str("coll").unwrap().to_owned()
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

/// The id of the bell's cursor. A listing misses one that sets to work meanwhile, so this asks again.
async fn bell_of(database: &Database) -> Option<i64> {
    let bell =
        doc! { "cursor.originatingCommand.filter.$or.ns.$in": format!("{}.c0", database.name()) };
    for _ in 0..5 {
        if let Some(found) = cursors_on(database.client(), bell.clone()).await.pop() {
            return Some(found.get_document("cursor").unwrap().get_i64("cursorId").unwrap());
        }
    }
    None
}

#[tokio::test]
async fn an_insert_or_a_transaction_wakes_a_cursor_that_no_longer_waits_on_the_server() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("bell").await);
    database.create_collection("c1").await.unwrap();
    let mut cursors = crowd(&link.pool_size(40), &database, 16).await;

    doze(&mut cursors[0]).await;
    let insertion = async {
        let waiting = doc! { "op": "getmore", "ns": format!("{}.c0", database.name()) };
        tokio::time::sleep(MOMENT).await;
        assert_eq!(cursors_on(database.client(), waiting).await, []);
        insert(&database, "c0").await;
    };
    assert_eq!(event_after(&mut cursors[0], insertion).await, "c0");
    assert!(!cursors[0].is_dozing());

    doze(&mut cursors[1]).await;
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
async fn a_latecomer_is_listened_for_and_the_bell_ends_with_the_crowd() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("bell").await);
    let link = link.pool_size(40);
    let mut cursors = crowd(&link, &database, 16).await;
    doze(&mut cursors[0]).await;

    let mut late = crowd(&link, &database, 17).await.pop().unwrap();
    doze(&mut late).await;
    assert_eq!(event_after(&mut late, insert(&database, "c16")).await, "c16");

    assert!(bell_of(&database).await.is_some());
    doze(&mut late).await;
    drop(cursors);
    let bell_ends = async {
        eventually("no bell", async || bell_of(&database).await.is_none()).await;
        insert(&database, "c16").await;
    };
    assert_eq!(event_after(&mut late, bell_ends).await, "c16");
}

#[tokio::test]
async fn a_bell_that_breaks_sends_its_cursors_back_to_the_server() {
    let mongo = Mongo::shared().await;
    let (link, database) =
        (MongoLink::from_uri(&mongo.uri()).unwrap(), mongo.database("bell").await);
    let mut cursors = crowd(&link.pool_size(40), &database, 16).await;
    doze(&mut cursors[0]).await;

    let breakage = async {
        let id = bell_of(&database).await.unwrap();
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
    let database = mongo.database("bell").await;
    let roles = [doc! { "role": "read", "db": database.name() }];
    mongo.admin(doc! { "createUser": "reader", "pwd": "hunter2", "roles": roles.to_vec() }).await;
    let link = MongoLink::from_uri(&mongo.uri_as("reader", "hunter2")).unwrap();
    let mut cursors = crowd(&link.pool_size(40), &database, 16).await;

    eventually("the server to refuse the bell", async || {
        cursors[0].follow(1024, MOMENT).await.unwrap();
        let log = mongo.admin(doc! { "getLog": "global" }).await.to_string();
        log.contains("not authorized on local")
    })
    .await;

    assert!(!cursors[0].is_dozing());
    assert_eq!(event_after(&mut cursors[0], insert(&database, "c0")).await, "c0");
}
