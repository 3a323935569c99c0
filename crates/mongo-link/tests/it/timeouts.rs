//! What a call that times out leaves on the server.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_mongo_link::{Cursor, LinkError, MongoLink, durable_database};
use dispatcher_testkit::{Mongo, MongoOptions, TEST_TIMEOUT, eventually, unique};
use futures_util::future::join_all;
use mongodb::Client;

const SHORT: Duration = Duration::from_millis(100);

async fn write(link: &MongoLink, limit: Duration, id: &str) -> Result<(), LinkError> {
    let call = link.call("write", limit, async |client| {
        let orders = durable_database(&client, "shop", None).collection::<Document>("orders");
        orders.update_one(doc! { "_id": id }, doc! { "$inc": { "n": 1 } }).upsert(true).await
    });
    call.await.map(drop)
}

/// The operations and idle cursors that the server has. On a sharded cluster they are the shards'.
async fn count(observer: &Client, filter: Document) -> usize {
    let stage = doc! { "$currentOp": { "allUsers": true, "idleCursors": true } };
    let list = doc! { "aggregate": 1, "pipeline": [stage, { "$match": filter }], "cursor": { "batchSize": 1000 } };
    let reply = observer.database("admin").run_command(list).await.unwrap();
    reply.get_document("cursor").unwrap().get_array("firstBatch").unwrap().len()
}

async fn wait_for_count(observer: &Client, filter: Document, expected: usize) {
    eventually(&format!("{expected} of {filter}"), async || {
        let found = count(observer, filter.clone()).await;
        if found == expected { Ok(()) } else { Err(found) }
    })
    .await;
}

/// Only those that have reached the server's lock. On its way there a write also shows as a read.
fn writes_of(app: &str) -> Document {
    doc! { "appName": app, "waitingForLock": true }
}

/// Lets a write time out while the server is locked, between two of other callers that go on waiting.
async fn only_the_abandoned_write_is_ended(mongo: &Mongo, uri: &str) {
    let observer = mongo.client().await;
    let [link, other] =
        ["link", "other"].map(|app| MongoLink::from_uri(&format!("{uri}&appName={app}")).unwrap());
    write(&link, TEST_TIMEOUT, "first").await.unwrap();
    let admin = observer.database("admin");
    admin.run_command(doc! { "fsync": 1, "lock": true }).await.unwrap();

    let start = |link: &MongoLink, id: &'static str| {
        let link = link.clone();
        tokio::spawn(async move { write(&link, TEST_TIMEOUT, id).await })
    };
    let earlier = start(&other, "earlier");
    wait_for_count(&observer, writes_of("other"), 1).await;
    let abandoned = start(&link, "abandoned");
    // The link cannot tell apart operations that began at nearly the same moment.
    let mut settled = writes_of("link");
    settled.insert("microsecs_running", doc! { "$gt": 200_000 });
    wait_for_count(&observer, settled, 1).await;
    let later = start(&link, "later");
    wait_for_count(&observer, writes_of("link"), 2).await;
    abandoned.abort();
    wait_for_count(&observer, writes_of("link"), 1).await;

    admin.run_command(doc! { "fsyncUnlock": 1 }).await.unwrap();
    earlier.await.unwrap().unwrap();
    later.await.unwrap().unwrap();
    let orders = observer.database("shop").collection::<Document>("orders");
    assert_eq!(
        orders.distinct("_id", doc! {}).await.unwrap(),
        ["earlier", "first", "later"].map(Into::into)
    );
}

#[tokio::test]
async fn a_write_that_times_out_is_ended_on_the_server_and_retries_do_not_pile_up() {
    let mongo = Mongo::start(MongoOptions::new().auth().test_commands()).await;
    let role = doc! { "role": "readWrite", "db": "shop" };
    mongo.admin(doc! { "createUser": "app", "pwd": "hunter2", "roles": [role] }).await;
    let uri = mongo.uri_as("app", "hunter2");
    only_the_abandoned_write_is_ended(&mongo, &uri).await;

    // Now the server also ignores the requests to end them.
    let observer = mongo.client().await;
    let admin = async |command| observer.database("admin").run_command(command).await.unwrap();
    let fail_point = |mode| {
        let data = doc! { "failCommands": ["killOp"], "errorCode": 1 };
        doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data }
    };
    let link = MongoLink::from_uri(&format!("{uri}&appName=retrying")).unwrap();
    write(&link, TEST_TIMEOUT, "first").await.unwrap();
    admin(fail_point("alwaysOn")).await;
    admin(doc! { "fsync": 1, "lock": true }).await;
    // A retry may wait for its session and not for the lock. One operation may be the cleanup's.
    let running = doc! { "appName": "retrying", "lsid": { "$exists": true } };
    let mut held_back = 0;
    eventually("40 retries to be held back", async || {
        for error in join_all([(); 4].map(|()| write(&link, SHORT, "retried"))).await {
            held_back += usize::from(error.unwrap_err().cause().contains("has yet to end"));
        }
        assert!(count(&observer, running.clone()).await <= 16 + 4 + 1);
        held_back >= 40
    })
    .await;
    assert!(count(&observer, running.clone()).await > 1);

    admin(fail_point("off")).await;
    wait_for_count(&observer, running, 0).await;
    admin(doc! { "fsyncUnlock": 1 }).await;
    write(&link, TEST_TIMEOUT, "last").await.unwrap();
}

#[tokio::test]
async fn an_index_build_outlives_its_call_and_only_its_retries_are_ended() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let observer = mongo.client().await;
    let link = MongoLink::from_uri(&format!("{}&appName=indexing", mongo.uri())).unwrap();
    write(&link, TEST_TIMEOUT, "first").await.unwrap();
    let hang = |mode| doc! { "configureFailPoint": "hangAfterStartingIndexBuild", "mode": mode };
    mongo.admin(hang("alwaysOn")).await;

    let create =
        doc! { "createIndexes": "orders", "indexes": [{ "key": { "n": 1 }, "name": "n" }] };
    let requests = doc! { "appName": "indexing", "command.createIndexes": "orders" };
    for expected in [1, 2] {
        let run = async |client: Client| client.database("shop").run_command(create.clone()).await;
        tokio::select! {
            reply = link.call("index", TEST_TIMEOUT, run) => panic!("it ended: {reply:?}"),
            () = wait_for_count(&observer, requests.clone(), expected) => {}
        }
    }
    wait_for_count(&observer, requests.clone(), 1).await;

    mongo.admin(hang("off")).await;
    wait_for_count(&observer, requests, 0).await;
    let orders = observer.database("shop").collection::<Document>("orders");
    assert_eq!(orders.list_index_names().await.unwrap(), ["_id_", "n"]);
}

#[tokio::test]
async fn a_router_ends_a_write_on_its_shard_and_a_read_without_the_rest_of_its_session() {
    let mongo = Mongo::start(MongoOptions::new().sharded()).await;
    only_the_abandoned_write_is_ended(&mongo, &mongo.uri()).await;

    // The driver gives an abandoned call's session to the next call, so the two share one here.
    let (observer, link) = (mongo.client().await, MongoLink::from_uri(&mongo.uri()).unwrap());
    let client = link.client().await.unwrap();
    let (shop, mut session) = (client.database("shop"), client.start_session().await.unwrap());
    let mut open = async || {
        let watch =
            doc! { "aggregate": "orders", "pipeline": [{ "$changeStream": {} }], "cursor": {} };
        let reply = shop.run_command(watch).session(&mut session).await.unwrap();
        reply.get_document("cursor").unwrap().get_i64("id").unwrap()
    };
    let (abandoned, live) = (open().await, open().await);
    let more = |id, wait| doc! { "getMore": id, "collection": "orders", "maxTimeMS": wait };
    let is_waiting = async || {
        let stage = doc! { "$currentOp": { "localOps": true } };
        let pipeline = [stage, doc! { "$match": { "command.getMore": abandoned } }];
        observer.database("admin").aggregate(pipeline).await.unwrap().advance().await.unwrap()
    };
    tokio::select! {
        reply = shop.run_command(more(abandoned, 3_600_000)).session(&mut session) => {
            panic!("it ended: {reply:?}")
        }
        () = eventually("the read to wait", async || is_waiting().await) => {}
    }
    eventually("the read to be ended", async || !is_waiting().await).await;
    shop.run_command(more(live, 1)).session(&mut session).await.unwrap();
}

#[tokio::test]
async fn a_cursor_whose_first_reply_never_came_is_freed() {
    let mongo = Mongo::shared().await;
    let (proxy, observer, name) = (mongo.proxy(), mongo.client().await, unique("unanswered"));
    let link = MongoLink::from_uri(&mongo.uri_via(&proxy)).unwrap();
    link.deployment().await.unwrap();
    let mut cursor = Cursor::new(&link, &name, "watch".into());
    let watch = doc! { "aggregate": "orders", "pipeline": [{ "$changeStream": {} }], "cursor": {} };
    let left = doc! { "type": "idleCursor", "ns": format!("{name}.orders") };

    proxy.swallow_replies();
    let opened_on_the_server = async {
        wait_for_count(&observer, left.clone(), 1).await;
        eventually("the reply to be lost", async || proxy.counts().swallowed > 0).await;
        proxy.heal();
    };
    tokio::select! {
        reply = cursor.open(watch) => panic!("the reply came: {reply:?}"),
        () = opened_on_the_server => {}
    }
    wait_for_count(&observer, left, 0).await;
}
