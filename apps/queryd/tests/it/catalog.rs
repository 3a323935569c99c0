//! A view is right, or its client gets an error, whatever happens to collections and indexes.

use bson::{DateTime, Document, doc};
use dispatcher_query_runtime::Query;
use dispatcher_testkit::{Mongo, MongoOptions, QuerySite, Rabbit, eventually, in_time};
use serde_json::json;

use crate::peer::Peer;
use crate::{rust_client, site, site_on};

/// An external feed tells of neither views nor indexes, so none has to run for these tests.
const FEEDS: [&str; 2] = ["embedded", "external"];

async fn create_index(site: &QuerySite, collection: &str, key: Document) {
    let indexes = [doc! { "key": key, "name": "index" }];
    site.database
        .run_command(doc! { "createIndexes": collection, "indexes": indexes.to_vec() })
        .await
        .unwrap();
}

#[tokio::test]
async fn a_view_or_a_time_series_that_appears_later_gives_an_error() {
    for feed in FEEDS {
        let mut site = site().await;
        let _daemon = site.set("queries.feed", feed).start().await;
        site.collection("products").insert_one(doc! {}).await.unwrap();
        let (offers, sensors) =
            (Peer::new(&site, "offers").await, Peer::new(&site, "sensors").await);
        for (peer, name) in [(&offers, "offers"), (&sensors, "sensors")] {
            assert_eq!(peer.register(json!({ "collection": name })).await["documents"], json!([]));
        }

        let series = doc! { "create": "sensors", "timeseries": { "timeField": "at" } };
        for create in [doc! { "create": "offers", "viewOn": "products" }, series] {
            site.database.run_command(create).await.unwrap();
        }
        site.collection("sensors").insert_one(doc! { "at": DateTime::now() }).await.unwrap();
        for peer in [&offers, &sensors] {
            assert_eq!(peer.next().await["code"], "not_a_collection", "{feed}");
        }

        site.collection("offers").drop().await.unwrap();
        assert_eq!(offers.next().await["documents"], json!([]), "{feed}");
    }
}

#[tokio::test]
async fn a_changed_text_index_gives_a_new_result() {
    for feed in FEEDS {
        let mut site = site().await;
        let _daemon = site.set("queries.feed", feed).start().await;
        let documents = [
            doc! { "_id": 1, "title": "red", "body": "blue" },
            doc! { "_id": 2, "title": "blue", "body": "red" },
        ];
        site.collection("orders").insert_many(documents).await.unwrap();
        create_index(&site, "orders", doc! { "title": "text" }).await;
        let peer = Peer::new(&site, "q").await;
        let search =
            json!({ "query": { "$text": { "$search": "red" } }, "projection": { "_id": 1 } });
        assert_eq!(peer.register(search).await["documents"], json!([{ "_id": 1 }]));

        site.collection("orders").drop_index("index").await.unwrap();
        create_index(&site, "orders", doc! { "body": "text" }).await;
        peer.wait_for(json!([{ "_id": 2 }])).await;
    }
}

/// Before MongoDB 8.0 a capped collection has no snapshot reads, so its first result may fall short.
#[tokio::test]
async fn an_index_key_that_moves_during_a_find_hides_no_document() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let yield_after = async |keys: i32| {
        mongo.admin(doc! { "setParameter": 1, "internalQueryExecYieldPeriodMS": keys }).await;
        mongo.admin(doc! { "setParameter": 1, "internalQueryExecYieldIterations": keys }).await;
    };
    let site = site_on(&mongo, Rabbit::shared().await).await;
    let _daemon = site.start().await;
    let capped = doc! { "create": "capped", "capped": true, "size": 1 << 20 };
    site.database.run_command(capped).await.unwrap();

    for name in ["orders", "capped"] {
        let documents = (0..500).map(|n| doc! { "_id": n, "status": "open", "rank": n, "name": n });
        site.collection(name).insert_many(documents).await.unwrap();
        create_index(&site, name, doc! { "status": 1, "rank": 1 }).await;
        let data = doc! { "namespace": format!("{}.{name}", site.database.name()) };
        let hold = |mode: bson::Bson| {
            doc! { "configureFailPoint": "setYieldAllLocksHang", "mode": mode, "data": &data }
        };
        // The scan yields after every key, and a fail point holds it after the first twenty.
        yield_after(1).await;
        mongo.admin(hold(doc! { "skip": 20 }.into())).await;
        let peer = Peer::new(&site, name).await;
        let request = json!({
            "collection": name, "query": { "status": "open" }, "projection": { "_id": 1 }, "sort": { "name": 1 },
        });
        peer.send("register", peer.request(request)).await;
        let held = doc! { "currentOp": 1, "command.find": name, "numYields": { "$gte": 19 } };
        eventually("the scan to be held up", async || {
            !mongo.admin(held.clone()).await.get_array("inprog").unwrap().is_empty()
        })
        .await;

        // The update must not yield, or it would be held too.
        yield_after(1_000_000).await;
        let to_front = doc! { "$set": { "rank": -1 } };
        site.collection(name).update_one(doc! { "_id": 499 }, to_front).await.unwrap();
        mongo.admin(hold("off".into())).await;

        let mut found = peer.next().await["documents"].as_array().unwrap().len();
        if name == "capped" && found < 500 {
            found = peer.next().await["documents"].as_array().unwrap().len();
        }
        assert_eq!(found, 500, "{name}");
    }
}

#[tokio::test]
async fn the_rust_client_keeps_the_width_of_integers() {
    let site = site().await;
    let _daemon = site.start().await;
    let document =
        doc! { "_id": i64::MIN, "long": 7_i64, "int": 7, "double": 7.0, "list": [1_i64] };
    site.collection("orders").insert_one(&document).await.unwrap();
    let client = rust_client(&site, &Rabbit::shared().await.uri());
    let mut watch = client.watch(Query::new("q", site.database.name(), "orders"));
    assert_eq!(in_time("results", watch.next()).await, Some(Ok(vec![document])));
}
