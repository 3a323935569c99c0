//! The same query for each of many customers, with all replies in one queue.

use std::collections::BTreeMap;

use bson::{Bson, Document, doc};
use dispatcher_query::{Mode, Query, View};
use dispatcher_testkit::{Consumer, QuerySite, Rabbit, eventually, unique};
use fastrand::Rng;
use futures_util::TryStreamExt;
use mongodb::IndexModel;

pub(super) const COLLECTION: &str = "purchases";
/// One query for each customer, a count for every tenth customer, and one count by status.
pub(super) const QUERIES: i32 = CUSTOMERS + CUSTOMERS / 10 + 1;
const CUSTOMERS: i32 = 200;
const PURCHASES: i32 = 1000;

/// Nobody registers again, so only the service can bring a view up to date.
pub(super) struct Customers {
    site: QuerySite,
    replies: Consumer,
    applied: usize,
    views: BTreeMap<String, (Query, View)>,
}

impl Customers {
    /// Returns once every query has its first result.
    pub(super) async fn register(site: &QuerySite, rabbit: &Rabbit) -> Self {
        let mut random = Rng::with_seed(0);
        let purchases = (0..PURCHASES * 3 / 4).map(|id| purchase(id, &mut random));
        site.collection(COLLECTION).insert_many(Vec::from_iter(purchases)).await.unwrap();
        let index = IndexModel::builder().keys(doc! { "customer": 1, "total": -1 }).build();
        site.collection(COLLECTION).create_index(index).await.unwrap();

        let query = |name: String| Query::new(name, site.database.name(), COLLECTION);
        let open = |customer: i32| doc! { "customer": customer, "status": "open" };
        let lists = (0..CUSTOMERS).map(|n| {
            let mode = if n % 2 == 0 { Mode::Diff } else { Mode::Results };
            query(format!("list{n}")).filter(open(n)).sort(doc! { "total": -1 }).limit(2).mode(mode)
        });
        let counts = (0..CUSTOMERS / 10)
            .map(|n| query(format!("count{n}")).filter(open(n)).mode(Mode::Count));
        let (amqp, queue, mut views) = (rabbit.client().await, unique("replies"), BTreeMap::new());
        amqp.declare_queue(&queue).await;
        for query in lists.chain(counts).chain([query("statuses".into()).group_by("status")]) {
            amqp.bind(&queue, &site.name("cq.client.callback.ex"), &query.name).await;
            let exchange = site.name("cq.client.register.ex");
            amqp.publish(&exchange, "", Default::default(), query.to_json()).await;
            views.insert(query.name.clone(), (query, View::default()));
        }
        let replies = rabbit.consume(&queue);
        replies.wait_for(views.len()).await;
        Self { site: site.clone(), replies, applied: 0, views }
    }

    pub(super) async fn assert_converged(&mut self) {
        let purchases = self.site.collection(COLLECTION);
        for name in Vec::from_iter(self.views.keys().cloned()) {
            let Query { find, mode, .. } = self.views[&name].0.clone();
            eventually(&format!("{name} to converge"), async || {
                self.apply_replies();
                let view = &self.views[&name].1;
                let (seen, fresh) = if name == "statuses" {
                    let group = doc! { "$group": { "_id": "$status", "n": { "$sum": 1_i64 } } };
                    let groups = purchases.aggregate([group, doc! { "$sort": { "_id": 1 } }]);
                    let seen = view.count().groups.clone().into_iter();
                    let seen = seen.map(|(status, n)| doc! { "_id": status, "n": n as i64 });
                    (seen.collect(), Bson::from(groups.await?.try_collect::<Vec<_>>().await?))
                } else if mode == Mode::Count {
                    let total = purchases.count_documents(find.filter.clone()).await?;
                    (Bson::from(view.count().total as i64), Bson::from(total as i64))
                } else {
                    let list = purchases.find(find.filter.clone()).limit(2);
                    let list = list.sort(doc! { "total": -1, "_id": 1 });
                    (view.documents().into(), list.await?.try_collect::<Vec<_>>().await?.into())
                };
                let outcome: Result<(), Box<dyn std::error::Error>> = if seen == fresh {
                    Ok(())
                } else {
                    Err(format!("{seen} is not {fresh}").into())
                };
                outcome
            })
            .await;
        }
        let filled = self.views.values().filter(|(_, view)| !view.documents().is_empty()).count();
        assert!(filled > self.views.len() / 2);
    }

    fn apply_replies(&mut self) {
        if self.replies.count() == self.applied {
            return;
        }
        for reply in self.replies.received().split_off(self.applied) {
            self.views.get_mut(&reply.routing_key).unwrap().1.apply(reply.text().as_bytes());
            self.applied += 1;
        }
    }
}

/// Makes one insert, update or delete. It may fail, as when there is no primary.
pub(super) async fn write(site: &QuerySite, random: &mut Rng) {
    let (purchases, new) =
        (site.collection(COLLECTION), purchase(random.i32(0..PURCHASES), random));
    let id = doc! { "_id": new.get("_id") };
    let field = ["customer", "status", "status", "total", "note"][random.usize(..5)];
    let set = doc! { "$set": { field: new.get(field) } };
    let _ = match random.u8(..10) {
        0 => purchases.delete_one(id).await.map(drop),
        1..4 => purchases.replace_one(id, new).upsert(true).await.map(drop),
        _ => purchases.update_one(id, set).await.map(drop),
    };
}

fn purchase(id: i32, random: &mut Rng) -> Document {
    let status = ["open", "open", "open", "paid", "sent"][random.usize(..5)];
    doc! {
        "_id": id,
        "customer": random.i32(0..CUSTOMERS),
        "status": status,
        "total": random.i32(0..100),
        "note": random.i32(0..100),
    }
}
