//! A write runs only the queries that it can affect, by MongoDB's own count.

use bson::{Document, RawDocumentBuf, doc, rawdoc};
use dispatcher_testkit::{Mongo, MongoOptions, QuerySite, Rabbit, eventually};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::{site, site_on};

/// Tells which reads of `orders` each write causes.
pub(crate) struct Profiler {
    site: QuerySite,
    marker: Peer,
    seen: [u64; 2],
}

impl Profiler {
    pub(crate) async fn start(site: &QuerySite) -> Self {
        let marker = Peer::new(site, "marker").await;
        site.collection("orders").insert_one(doc! { "_id": "marker", "mark": 0 }).await.unwrap();
        marker.register(json!({ "query": { "_id": "marker" } })).await;
        let mut profiler = Self { site: site.clone(), marker, seen: [0; 2] };
        site.database.run_command(doc! { "profile": 2 }).await.unwrap();
        profiler.runs_and_lookups().await;
        profiler
    }

    /// Since the last call. Each round trip of the marker leaves time for the work that earlier
    /// changes cause: first the lookups, and then the runs that follow from them.
    pub(crate) async fn runs_and_lookups(&mut self) -> [u64; 2] {
        for _ in 0..2 {
            let (orders, mark) = (self.site.collection("orders"), doc! { "$inc": { "mark": 1 } });
            orders.update_one(doc! { "_id": "marker" }, mark).await.unwrap();
            self.marker.next().await;
        }
        let count = async |comment: &str| {
            let reads = doc! {
                "ns": format!("{}.orders", self.site.database.name()),
                "op": { "$ne": "getmore" },
                "command.comment": comment,
                "command.filter._id": { "$ne": "marker" },
            };
            self.site.collection("system.profile").count_documents(reads).await.unwrap()
        };
        let totals = [count("queryd").await, count("queryd lookup").await];
        let before = std::mem::replace(&mut self.seen, totals);
        [totals[0] - before[0], totals[1] - before[1]]
    }

    /// For runs that send no reply. Gives how many there were, which may be more than `least`.
    pub(crate) async fn wait_for_runs(&mut self, least: u64) -> u64 {
        let mut runs = 0;
        eventually(&format!("{least} runs"), async || {
            runs += self.runs_and_lookups().await[0];
            runs >= least
        })
        .await;
        runs
    }
}

/// Registers `q0`, `q1` and so on, and returns their common client once each has a result.
pub(crate) async fn register_many(
    site: &QuerySite,
    count: i32,
    fields: impl Fn(i32) -> Value,
) -> Peer {
    let peer = Peer::new(site, "q0").await;
    for n in 0..count {
        let (name, mut fields) = (format!("q{n}"), fields(n));
        peer.amqp.bind(&peer.queue, &site.name("cq.client.callback.ex"), &name).await;
        fields["name"] = name.into();
        peer.send("register", peer.request(fields)).await;
    }
    for _ in 0..count {
        assert!(peer.next().await["sequence"].is_i64());
    }
    peer
}

fn open_orders(customer: i32) -> Value {
    json!({
        "query": { "customer": customer, "status": "open" },
        "projection": { "total": 1 }, "sort": { "total": -1 }, "limit": 5,
    })
}

/// The next `count` replies, by the name of their query.
async fn results(peer: &Peer, count: usize) -> Value {
    let mut results = json!({});
    for _ in 0..count {
        let reply = peer.next().await;
        results[reply["name"].as_str().unwrap()] = reply["documents"].clone();
    }
    results
}

#[tokio::test]
async fn a_write_runs_only_the_queries_that_it_affects_after_one_lookup_at_most() {
    let site = site().await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    site.database.create_collection("orders").await.unwrap();
    let peer = register_many(&site, 100, open_orders).await;
    let mut profiler = Profiler::start(&site).await;
    let set = async |fields: Document| {
        orders.update_one(doc! { "_id": 1 }, doc! { "$set": fields }).await.unwrap()
    };
    let order = |total: i32| json!([{ "_id": 1, "total": total }]);

    orders.insert_one(doc! { "_id": 1, "customer": 7_i64, "total": 1 }).await.unwrap();
    orders.insert_one(doc! { "_id": 2, "customer": 100, "status": "open" }).await.unwrap();
    orders.delete_one(doc! { "_id": 2 }).await.unwrap();
    set(doc! { "note": "no query uses this" }).await;
    assert_eq!(profiler.runs_and_lookups().await, [0, 0]);

    set(doc! { "status": "open" }).await;
    assert_eq!(results(&peer, 1).await, json!({ "q7": order(1) }));
    assert_eq!(profiler.runs_and_lookups().await, [1, 1]);

    set(doc! { "total": 2 }).await;
    assert_eq!(results(&peer, 1).await, json!({ "q7": order(2) }));
    assert_eq!(profiler.runs_and_lookups().await, [1, 1]);

    set(doc! { "customer": [8.0, 9.0] }).await;
    assert_eq!(results(&peer, 3).await, json!({ "q7": [], "q8": order(2), "q9": order(2) }));
    assert_eq!(profiler.runs_and_lookups().await, [3, 1]);

    orders.delete_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(results(&peer, 2).await, json!({ "q8": [], "q9": [] }));
    assert_eq!(profiler.runs_and_lookups().await, [2, 0]);

    orders
        .insert_one(doc! { "_id": 1, "customer": 3, "status": "open", "total": 4 })
        .await
        .unwrap();
    assert_eq!(results(&peer, 1).await, json!({ "q3": order(4) }));
    assert_eq!(profiler.runs_and_lookups().await, [1, 0]);
    assert_eq!(daemon.metric("lookups_total").await, 3.0);
    peer.assert_silent().await;
}

#[tokio::test]
async fn a_document_too_large_for_its_event_still_reaches_its_query() {
    let site = site().await;
    let (_daemon, orders) = (site.start().await, site.collection("orders"));
    site.database.create_collection("orders").await.unwrap();
    let peer = register_many(&site, 3, open_orders).await;
    let padding = |letter: &str| letter.repeat(100_000);

    let order = doc! { "_id": 1, "customer": 1, "status": "open", "padding": padding("a") };
    orders.insert_one(order).await.unwrap();
    assert_eq!(results(&peer, 1).await, json!({ "q1": [{ "_id": 1 }] }));
    let set = doc! { "$set": { "customer": 2, "padding": padding("b") } };
    orders.update_one(doc! { "_id": 1 }, set).await.unwrap();
    assert_eq!(results(&peer, 2).await, json!({ "q1": [], "q2": [{ "_id": 1 }] }));
}

/// A projection stops after as many fields as it names, so a lookup does not see `status`.
#[tokio::test]
async fn a_document_with_a_repeated_field_name_still_reaches_its_query() {
    let site = site().await;
    let (_daemon, orders) = (site.start().await, site.collection("orders"));
    let order = rawdoc! { "_id": 1, "customer": 2, "customer": 7, "status": "new" };
    orders.clone_with_type::<RawDocumentBuf>().insert_one(order).await.unwrap();
    let peer = register_many(&site, 3, open_orders).await;

    orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "status": "open" } }).await.unwrap();
    assert_eq!(results(&peer, 1).await, json!({ "q2": [{ "_id": 1 }] }));
}

#[tokio::test]
async fn a_lookup_that_fails_loses_no_change() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let site = site_on(&mongo, Rabbit::shared().await).await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    orders.insert_one(doc! { "_id": 1, "customer": 2 }).await.unwrap();
    let peer = register_many(&site, 3, open_orders).await;

    let data = doc! {
        "failCommands": ["find"], "namespace": orders.namespace().to_string(), "errorCode": 8,
    };
    let mode = doc! { "times": 1 };
    mongo.admin(doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data }).await;
    orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "status": "open" } }).await.unwrap();
    assert_eq!(results(&peer, 1).await, json!({ "q2": [{ "_id": 1 }] }));
    // All three ran again, which only the failure explains.
    daemon.wait_for_metric("runs_total", 6.0).await;
}

#[tokio::test]
async fn a_collation_is_followed_whenever_its_collection_appears() {
    let site = site().await;
    let _daemon = site.start().await;
    assert_collations_are_followed(&site).await;
}

pub(crate) async fn assert_collations_are_followed(site: &QuerySite) {
    let create = async |name: &str| {
        let create = doc! { "create": name, "collation": { "locale": "en", "strength": 1 } };
        site.database.run_command(create).await.unwrap();
    };
    create("early").await;
    site.database.create_collection("recreated").await.unwrap();
    site.database.create_collection("replaced").await.unwrap();
    for name in ["early", "late", "recreated", "replaced"] {
        let peer = Peer::new(site, name).await;
        let request =
            json!({ "collection": name, "query": { "city": "oslo" }, "projection": { "_id": 1 } });
        assert_eq!(peer.register(request).await["documents"], json!([]));
        match name {
            "late" => create(name).await,
            "recreated" => {
                site.collection(name).drop().await.unwrap();
                create(name).await;
            }
            "replaced" => {
                create("source").await;
                let [from, to] = ["source", name].map(|it| site.collection(it).namespace());
                let rename = doc! {
                    "renameCollection": from.to_string(), "to": to.to_string(), "dropTarget": true,
                };
                site.database.client().database("admin").run_command(rename).await.unwrap();
            }
            _ => {}
        }
        // The run that follows the collection's creation may find the first, but not the others.
        let mut found = Vec::new();
        for (id, city) in [(1, "OSLO"), (2, "Öslo"), (3, "Oslo")] {
            site.collection(name).insert_one(doc! { "_id": id, "city": city }).await.unwrap();
            found.push(json!({ "_id": id }));
            peer.wait_for(json!(found)).await;
        }
    }
}

#[tokio::test]
async fn a_document_that_is_too_large_for_a_lookup_still_enters_a_result() {
    let site = site().await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    orders.insert_one(doc! { "_id": 1, "state": 0, "text": "x".repeat(5 << 20) }).await.unwrap();
    let peer = Peer::new(&site, "q").await;
    let query = json!({ "state": 1, "text": { "$gt": "a" } });
    peer.register(json!({ "query": query, "projection": { "state": 1 } })).await;

    // The first writes may come before the collation is known, and then need no lookup.
    let change_twice = async || {
        for (state, documents) in [(1, json!([{ "_id": 1, "state": 1 }])), (0, json!([]))] {
            let update = doc! { "$set": { "state": state } };
            orders.update_one(doc! { "_id": 1 }, update).await.unwrap();
            assert_eq!(peer.next().await["documents"], documents);
        }
        daemon.metric("lookups_total").await > 0.0
    };
    eventually("a lookup", change_twice).await;
}
