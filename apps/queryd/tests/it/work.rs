use std::time::{Duration, Instant};

use bson::doc;
use dispatcher_testkit::{QuerySite, eventually};
use serde_json::json;

use crate::peer::Peer;
use crate::site;

/// By MongoDB's own count.
async fn runs(site: &QuerySite, collection: &str) -> u64 {
    let finds = doc! { "command.find": collection, "command.comment": "queryd" };
    site.collection("system.profile").count_documents(finds).await.unwrap()
}

#[tokio::test]
async fn only_a_write_that_can_matter_causes_a_run_and_identical_queries_share_it() {
    let site = site().await;
    let (_daemon, orders) = (site.start().await, site.collection("orders"));
    orders.insert_one(doc! { "_id": 1, "total": 1, "lines": [1, 2, 3] }).await.unwrap();
    site.database.create_collection("markers").await.unwrap();
    let request = json!({ "query": { "lines": 3 }, "projection": { "total": 1 } });
    let (first, twin) = (Peer::new(&site, "first").await, Peer::new(&site, "twin").await);
    let marker = Peer::new(&site, "marker").await;
    first.register(request.clone()).await;
    twin.register(request).await;
    marker.register(json!({ "collection": "markers" })).await;
    site.database.run_command(doc! { "profile": 2 }).await.unwrap();
    let update = async |change| orders.update_one(doc! { "_id": 1 }, change).await.unwrap();

    // Long enough for any polling to show.
    tokio::time::sleep(Duration::from_secs(3)).await;
    update(doc! { "$set": { "note": "no query uses this" } }).await;
    site.collection("markers").insert_one(doc! {}).await.unwrap();
    marker.next().await;
    assert_eq!((runs(&site, "orders").await, runs(&site, "markers").await), (0, 1));

    update(doc! { "$set": { "total": 2 } }).await;
    for peer in [&first, &twin] {
        assert_eq!(peer.next().await["documents"], json!([{ "_id": 1, "total": 2 }]));
    }
    assert_eq!(runs(&site, "orders").await, 1);

    update(doc! { "$push": { "lines": 4 } }).await;
    eventually("a run", async || runs(&site, "orders").await == 2).await;
    let truncate = doc! { "$set": { "lines": { "$slice": ["$lines", 2] } } };
    orders.update_one(doc! { "_id": 1 }, vec![truncate]).await.unwrap();
    assert_eq!(first.next().await["documents"], json!([]));
}

#[tokio::test]
async fn a_burst_of_ten_thousand_writes_causes_a_handful_of_runs() {
    let site = site().await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    let mut peers = Vec::new();
    for limit in 1..=3 {
        let peer = Peer::new(&site, &format!("top-{limit}")).await;
        peer.register(json!({ "sort": { "_id": -1 }, "limit": limit })).await;
        peers.push(peer);
    }
    let (before, began) = (daemon.metric("runs_total").await, Instant::now());

    for batch in 0..20 {
        orders.insert_many((0..500).map(|n| doc! { "_id": batch * 500 + n })).await.unwrap();
    }
    daemon.wait_for_metric("changes_total", 10_000.0).await;
    let top = [9999, 9998, 9997].map(|id| json!({ "_id": id }));
    for (peer, limit) in peers.iter().zip(1..) {
        peer.wait_for(json!(top[..limit])).await;
    }

    // While a burst lasts, a query runs once a second.
    let (each, took) = ((daemon.metric("runs_total").await - before) / 3.0, began.elapsed());
    assert!(each <= 8.0 + took.as_secs_f64(), "{each} runs for each query in {took:?}");
}
