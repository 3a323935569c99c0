use bson::doc;
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit};
use serde_json::json;

use crate::peer::Peer;
use crate::site_on;

#[tokio::test]
async fn a_query_is_served_again_after_standalone_maintenance() {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    site.set("mongodb.uri", mongo.uri() + "&serverSelectionTimeoutMS=500");
    let (daemon, peer) = (site.start().await, Peer::new(&site, "q").await);
    assert_eq!(peer.register(json!({})).await["documents"], json!([]));

    mongo.while_standalone(daemon.wait_for_output("no MongoDB server is left")).await;
    let orders = mongo.client().await.database(site.database.name()).collection("orders");
    orders.insert_one(doc! { "_id": 1 }).await.unwrap();

    peer.wait_for(json!([{ "_id": 1 }])).await;
    daemon.wait_until_ready().await;
}

#[tokio::test]
async fn a_view_follows_a_restore_from_a_copy() {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    site.set("mongodb.uri", mongo.uri() + "&serverSelectionTimeoutMS=500");
    let (daemon, peer) = (site.start().await, Peer::new(&site, "q").await);
    peer.register(json!({ "query": { "_id": { "$in": [1, 2, 3] } } })).await;
    // The site's own client never takes the restored server back.
    let insert = async |id: i32| {
        let orders = mongo.client().await.database(site.database.name()).collection("orders");
        orders.insert_one(doc! { "_id": id }).await.unwrap();
    };
    insert(1).await;
    let backup = mongo.back_up().await;
    insert(2).await;
    peer.wait_for(json!([{ "_id": 1 }, { "_id": 2 }])).await;

    // No change tells that the second order is gone.
    mongo.restore_backup(&backup).await;
    peer.wait_for(json!([{ "_id": 1 }])).await;
    insert(3).await;
    peer.wait_for(json!([{ "_id": 1 }, { "_id": 3 }])).await;
    daemon.wait_until_ready().await;
    daemon.wait_for_output("reconnected to MongoDB with a new client").await;
}
