mod customers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_query_runtime::{Client, Mode, Query};
use dispatcher_testkit::{
    Mongo, MongoOptions, QuerySite, Rabbit, RabbitOptions, Signal, eventually,
};
use futures_util::TryStreamExt;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use self::customers::Customers;
use crate::commands::output;
use crate::matching::assert_collations_are_followed;
use crate::{QUERYD, rust_client, site_on};

const COLLECTIONS: [&str; 3] = ["orders", "carts", "returns"];

/// A query, and the latest result that its client has.
struct Watched {
    number: i32,
    view: watch::Receiver<Option<Vec<Document>>>,
}

impl Watched {
    fn start(client: &Client, site: &QuerySite, number: i32) -> Self {
        let (sender, view) = watch::channel(None);
        let this = Self { number, view };
        let query = Query::new(format!("q{number}"), site.database.name(), this.collection())
            .filter(this.filter())
            .projection(this.projection())
            .sort(this.sort())
            .limit(this.limit())
            .mode(if number % 2 == 0 { Mode::Diff } else { Mode::Results })
            // A renewal would hide a missed change.
            .ttl(Duration::from_secs(24 * 3600));
        let mut results = client.watch(query);
        tokio::spawn(async move {
            while let Some(result) = results.next().await {
                sender.send_replace(result.ok());
            }
        });
        this
    }

    fn collection(&self) -> &'static str {
        COLLECTIONS[self.number as usize % 3]
    }

    fn filter(&self) -> Document {
        doc! { "state": self.number % 5, "rank": { "$gte": self.number % 7 } }
    }

    fn projection(&self) -> Document {
        if self.number % 11 < 6 {
            doc! { "rank": 1 }
        } else {
            doc! {}
        }
    }

    fn sort(&self) -> Document {
        if self.number % 4 < 2 {
            doc! { "rank": -1 }
        } else {
            doc! {}
        }
    }

    fn limit(&self) -> u32 {
        if self.number % 13 < 6 { 4 } else { 0 }
    }

    async fn compare(&self, site: &QuerySite) -> Result<(), String> {
        let (collection, mut sort) = (site.collection(self.collection()), self.sort());
        sort.insert("_id", 1);
        let find = collection.find(self.filter()).projection(self.projection()).sort(sort);
        let cursor = find.limit(self.limit().into()).await.map_err(|error| error.to_string())?;
        let fresh: Vec<_> = cursor.try_collect().await.map_err(|error| error.to_string())?;
        let mut view = self.view.borrow().clone().ok_or("it has no result")?;
        if self.sort().is_empty() {
            view.sort_by_key(|document| document.get_i32("_id").unwrap());
        }
        if view == fresh { Ok(()) } else { Err(format!("{view:?} is not {fresh:?}")) }
    }
}

/// Moves documents in and out of the filters until it is stopped.
struct Writer(Arc<AtomicBool>, JoinHandle<()>);

impl Writer {
    fn start(site: &QuerySite, seed: u64) -> Self {
        let (site, stop) = (site.clone(), Arc::new(AtomicBool::new(false)));
        let is_stopped = stop.clone();
        let writes = async move {
            let mut random = fastrand::Rng::with_seed(seed);
            for done in 0..1_000_000 {
                if done >= 300 && is_stopped.load(Ordering::Relaxed) {
                    break;
                }
                let collection = site.collection(COLLECTIONS[random.usize(..3)]);
                let id = doc! { "_id": random.i32(0..60) };
                let (field, values) = [("state", 5), ("rank", 20), ("note", 9)][random.usize(..3)];
                let set = doc! { "$set": { field: random.i32(0..values) } };
                let whole = doc! { "state": random.i32(0..5), "rank": random.i32(0..20) };
                // A write may fail while there is no primary.
                let _ = match random.u8(..10) {
                    0 => collection.delete_one(id).await.map(drop),
                    1..4 => collection.replace_one(id, whole).upsert(true).await.map(drop),
                    _ => collection.update_one(id, set).await.map(drop),
                };
                customers::write(&site, &mut random).await;
            }
        };
        Self(stop, tokio::spawn(writes))
    }

    async fn stop(self) {
        self.0.store(true, Ordering::Relaxed);
        self.1.await.unwrap();
    }
}

async fn assert_each_equals_a_find(site: &QuerySite, clients: &[Watched]) {
    for client in clients {
        eventually(&format!("q{} to converge", client.number), async || client.compare(site).await)
            .await;
    }
}

async fn assert_converged(site: &QuerySite, clients: &[Watched], customers: &mut Customers) {
    customers.assert_converged().await;
    assert_each_equals_a_find(site, clients).await;
    let has_documents = |client: &&Watched| client.view.borrow().iter().flatten().count() > 0;
    assert!(clients.iter().filter(has_documents).count() > clients.len() / 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn hundreds_of_views_converge_through_a_kill_a_broker_restart_and_a_rolled_oplog() {
    let (mongo, rabbit) = tokio::join!(
        Mongo::start(MongoOptions::new().small_oplog()),
        Rabbit::start(RabbitOptions::new())
    );
    let mut site = QuerySite::named(QUERYD, &mongo, &rabbit, "shop").await;
    let daemon = site.set("lease.ttl", "4s").start().await;
    let client = rust_client(&site, &rabbit.uri());
    let watch = |numbers: std::ops::Range<i32>| numbers.map(|n| Watched::start(&client, &site, n));
    let mut customers = Customers::register(&site, &rabbit).await;

    let writer = Writer::start(&site, 1);
    let mut clients: Vec<_> = watch(0..60).collect();
    daemon.wait_for_metric("queries", (customers::QUERIES + 30).into()).await;
    daemon.kill().await;
    clients.extend(watch(60..100));
    // The lease must outlast the freeze below, or the end of the term would hide the lost history.
    let daemon = site.clone().set("lease.ttl", "10m").start().await;
    daemon.wait_for_metric("queries", (customers::QUERIES + 100).into()).await;
    writer.stop().await;
    assert_converged(&site, &clients, &mut customers).await;

    let writer = Writer::start(&site, 2);
    rabbit.restart().await;
    daemon.wait_for_output("broker").await;
    writer.stop().await;
    assert_converged(&site, &clients, &mut customers).await;

    // No client registers again from here on, so only the feed can bring the views up to date.
    daemon.wait_until_leading().await;
    daemon.signal(Signal::SIGSTOP);
    Writer::start(&site, 3).stop().await;
    mongo.roll_oplog().await;
    daemon.signal(Signal::SIGCONT);
    assert_converged(&site, &clients, &mut customers).await;
    daemon.wait_for_output("resync").await;

    Writer::start(&site, 4).stop().await;
    assert_converged(&site, &clients, &mut customers).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn views_converge_on_a_sharded_cluster() {
    let (mongo, rabbit) =
        (Mongo::start(MongoOptions::new().sharded()).await, Rabbit::shared().await);
    let site = site_on(&mongo, rabbit).await;
    for name in ["orders", customers::COLLECTION] {
        let namespace = site.collection(name).namespace().to_string();
        mongo.admin(doc! { "shardCollection": namespace, "key": { "_id": "hashed" } }).await;
    }
    let daemon = site.start().await;
    let mut customers = Customers::register(&site, rabbit).await;
    let client = rust_client(&site, &rabbit.uri());
    let clients: Vec<_> = (0..12).map(|number| Watched::start(&client, &site, number)).collect();
    assert_each_equals_a_find(&site, &clients).await;

    Writer::start(&site, 7).stop().await;
    assert_converged(&site, &clients, &mut customers).await;

    // Through a router too, queryd learns which collections have a collation.
    let list: Value = serde_json::from_str(&output(&daemon, &["list", "--json"]).await).unwrap();
    assert!(
        list.as_array()
            .unwrap()
            .iter()
            .all(|query| { query["matched_by_value"] == true || query["name"] == "statuses" }),
        "{list}"
    );
    assert_collations_are_followed(&site).await;

    // A router too refuses the option that keeps queryd from reading through a view.
    site.collection("carts").drop().await.unwrap();
    site.database.run_command(doc! { "create": "carts", "viewOn": "orders" }).await.unwrap();
    assert!(site.collection("carts").find(doc! {}).show_record_id(true).await.is_err());
    eventually("the view's error", async || clients[1].view.borrow().is_none()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn views_converge_through_a_change_of_primary() {
    let (mongo, rabbit) =
        (Mongo::start(MongoOptions::new().three_nodes()).await, Rabbit::shared().await);
    let site = site_on(&mongo, rabbit).await;
    let daemon = site.start().await;
    let client = rust_client(&site, &rabbit.uri());
    let clients: Vec<_> = (0..12).map(|number| Watched::start(&client, &site, number)).collect();
    daemon.wait_for_metric("queries", 12.0).await;
    // The other tests have no pre-images.
    let images = doc! { "enabled": true };
    let create = doc! { "create": customers::COLLECTION, "changeStreamPreAndPostImages": images };
    site.database.run_command(create).await.unwrap();
    let mut customers = Customers::register(&site, rabbit).await;
    let changes = daemon.metric("changes_total").await;

    let writer = Writer::start(&site, 5);
    daemon.wait_for_metric("changes_total", changes + 40.0).await;
    mongo.kill_node(mongo.primary().await).await;
    mongo.primary().await;
    writer.stop().await;
    Writer::start(&site, 6).stop().await;
    assert_converged(&site, &clients, &mut customers).await;
}
