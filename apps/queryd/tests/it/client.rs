use std::time::Duration;

use bson::doc;
use dispatcher_query_runtime::{Code, Error, Mode, Query, Watch};
use dispatcher_testkit::{QuerySite, Rabbit, in_time};
use serde_json::json;

use crate::peer::Peer;
use crate::{rust_client, site};

/// A known reply key lets a witness listen in.
const KEY: &str = "0123456789abcdef0123456789abcdef";

fn orders(site: &QuerySite) -> Query {
    Query::new("q", site.database.name(), "orders").mode(Mode::Diff)
}

async fn next(watch: &mut Watch) -> Option<Result<Vec<bson::Document>, Error>> {
    in_time("an item", watch.next()).await
}

async fn wait_for(watch: &mut Watch, ids: &[i32]) {
    let documents: Vec<_> = ids.iter().map(|id| doc! { "_id": id }).collect();
    while next(watch).await.unwrap().as_ref() != Ok(&documents) {}
}

#[tokio::test]
async fn a_watch_renews_its_query_until_it_is_dropped() {
    let site = site().await;
    let _daemon = site.start().await;
    let witness = Peer::new(&site, KEY).await;
    let client = rust_client(&site, &Rabbit::shared().await.uri());
    let watch = client.watch(orders(&site).reply_key(KEY).ttl(Duration::from_secs(6)));

    // The fifth registration comes after the first one's time is up, with nobody reading.
    for _ in 0..5 {
        assert_eq!(witness.next().await["kind"], "results");
    }
    drop(watch);
    while witness.next().await["reason"] != "expired" {}
}

#[tokio::test]
async fn a_watch_outlasts_a_late_service_a_cut_link_and_a_missed_reply() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let proxy = rabbit.proxy();
    let insert = async |id| site.collection("orders").insert_one(doc! { "_id": id }).await.unwrap();
    let mut watch = rust_client(&site, &rabbit.uri_via(&proxy)).watch(orders(&site).reply_key(KEY));
    let Some(Err(Error::Broker(fault))) = next(&mut watch).await else { panic!("no error") };
    assert!(fault.fix().unwrap().contains("start queryd"), "{fault:#}");
    let _daemon = site.start().await;
    wait_for(&mut watch, &[]).await;

    let witness = Peer::new(&site, KEY).await;
    proxy.swallow();
    insert(1).await;
    let missed = witness.next().await;
    proxy.cut();
    proxy.heal();
    wait_for(&mut watch, &[1]).await;
    assert!(missed["kind"] == "diff" && proxy.counts().cut > 0);
    let last = witness.next().await["sequence"].as_i64().unwrap();

    let beyond = json!({ "kind": "diff", "name": "q", "sequence": last + 2, "removed": [1] });
    let exchange = site.name("cq.client.callback.ex");
    witness.amqp.publish(&exchange, KEY, Default::default(), beyond.to_string()).await;
    witness.wait_for(json!([{ "_id": 1 }])).await;
    insert(2).await;
    wait_for(&mut watch, &[1, 2]).await;
}

#[tokio::test]
async fn a_watch_ends_with_its_own_refusal_or_a_removal_and_not_with_anothers_refusal() {
    let site = site().await;
    let daemon = site.start().await;
    let client = rust_client(&site, &Rabbit::shared().await.uri());
    let watch = async |query| {
        let mut watch = client.watch(query);
        wait_for(&mut watch, &[]).await;
        watch
    };
    let (first, mut second) =
        (watch(orders(&site)).await, watch(orders(&site).reply_key(KEY)).await);

    for (query, code) in [
        (Query::new("q", "payroll", "salaries").reply_key(KEY), Code::NamespaceNotAllowed),
        (Query::new("n".repeat(256), "shop", "orders"), Code::InvalidRequest),
    ] {
        let mut refused = client.watch(query);
        let item = next(&mut refused).await;
        assert!(matches!(&item, Some(Err(Error::Query(f))) if f.code == code), "{item:?}");
        assert_eq!(next(&mut refused).await, None);
    }
    first.remove().await.unwrap();
    assert_eq!(daemon.metric("queries").await, 1.0);

    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(next(&mut second).await, Some(Ok(vec![doc! { "_id": 1 }])));
    client.remove("q").await.unwrap();
    assert_eq!(next(&mut second).await, None);
    assert_eq!(daemon.metric("queries").await, 0.0);
}

#[tokio::test]
async fn a_watch_hears_that_a_view_has_taken_its_collections_name() {
    let site = site().await;
    let _daemon = site.start().await;
    let client = rust_client(&site, &Rabbit::shared().await.uri());
    let mut watch = client.watch(orders(&site).ttl(Duration::from_secs(24 * 3600)));
    wait_for(&mut watch, &[]).await;
    site.collection("secrets").insert_one(doc! { "_id": 1 }).await.unwrap();
    site.database.run_command(doc! { "create": "orders", "viewOn": "secrets" }).await.unwrap();

    let item = next(&mut watch).await;
    assert!(
        matches!(&item, Some(Err(Error::Query(f))) if f.code == Code::NotACollection),
        "{item:?}"
    );
}
