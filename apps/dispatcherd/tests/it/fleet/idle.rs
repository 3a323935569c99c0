//! Idle feeds hold no cursors and seldom write, and still miss nothing.

use std::time::{Duration, Instant};

use bson::{Document, doc};
use dispatcher_testkit::{Consumer, Daemon, Mongo, MongoOptions, Signal, eventually, unique};
use futures_util::TryStreamExt;
use mongodb::{Database, Namespace};

use super::instances::{tenants_with, wait_for_phase};
use super::site::{Site, Tenant};

/// Enough for the feeds to share one change stream.
const TENANTS: usize = 16;
/// With an outbox, a feed of one collection's changes and a feed of a database's changes.
const FEEDS: usize = TENANTS + 3;
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

struct IdleFleet {
    site: Site,
    tenants: Vec<Tenant>,
    /// Holds the collections `outbox` and `orders`.
    shop: Database,
    /// Each of its collections is watched.
    whole: Database,
    /// Gets the messages of `shop` and `whole`.
    others: Consumer,
    daemon: Daemon,
}

#[tokio::test]
async fn idle_feeds_cost_little_and_wake_beside_a_busy_collection_and_after_elections() {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let fleet = IdleFleet::start(&mongo).await;
    fleet.wait_until_idle().await;
    fleet.assert_saves_seldom(&mongo).await;
    fleet.write_each_kind_and_deliver().await;

    // A very busy collection is left out of the shared stream, whether or not a feed reads it.
    let unwatched = fleet.tenants[0].database.collection::<Document>("log");
    let flood = async {
        for _ in 0..1200 {
            unwatched.insert_many(vec![doc! {}; 200]).await.unwrap();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let beside_flood = async {
        fleet.wait_until_left_out(&unwatched.namespace()).await;
        fleet.wait_until_idle().await;
        fleet.write_each_kind_and_deliver().await;
    };
    tokio::select! {
        () = flood => panic!("nothing was delivered beside the busy collection"),
        () = beside_flood => {}
    }

    fleet.wait_until_idle().await;
    let term = election_term(&mongo).await;
    mongo.admin(doc! { "replSetStepDown": 1, "force": true }).await;
    mongo.primary().await;
    assert!(election_term(&mongo).await > term);
    fleet.write_each_kind_and_deliver().await;

    // The writes fall between the end of the shared stream and its next opening.
    fleet.wait_until_idle().await;
    fleet.daemon.signal(Signal::SIGSTOP);
    let term = election_term(&mongo).await;
    mongo.restart().await;
    assert!(election_term(&mongo).await > term);
    let ids = fleet.write_each_kind().await;
    fleet.daemon.signal(Signal::SIGCONT);
    fleet.assert_delivered(&ids).await;

    // The shared stream stops reporting a tenant after a burst, so its feed keeps its cursor.
    fleet.wait_until_idle().await;
    let bursting = &fleet.tenants[4];
    bursting.commits.insert_many(bursting.ledger.batch(300)).await.unwrap();
    fleet.wait_until_left_out(&bursting.commits.namespace()).await;
    fleet.site.assert_delivered([bursting]).await;
    fleet.site.wait_until_saved(bursting).await;
    fleet.site.write_and_deliver([bursting]).await;

    fleet.assert_renames_are_noticed().await;
    assert_eq!(fleet.daemon.metric("replays_total").await, 0.0);
}

#[tokio::test]
async fn idle_feeds_of_a_sharded_cluster_hold_no_cursors_and_wake() {
    let mongo = Mongo::start(MongoOptions::new().sharded().frequent_noops()).await;
    let fleet = IdleFleet::start(&mongo).await;
    fleet.wait_until_idle().await;
    fleet.write_each_kind_and_deliver().await;
    assert_eq!(fleet.site.assert_delivered(&fleet.tenants).await, 0);
}

impl IdleFleet {
    async fn start(mongo: &Mongo) -> Self {
        let mut site = Site::on(mongo).await;
        // The lease outlasts a restart of MongoDB, so that the feeds stay idle through it.
        site.discover().set("lease.ttl", "120s").set("feed.start", "now");
        let tenants = site.numbered_tenants(TENANTS).await;
        let [shop, whole] = ["shop", "whole"].map(|name| site.client().database(&unique(name)));
        let exchange = unique("others");
        let others = site.rabbit.consume(&site.rabbit.client().await.tap(&exchange, "topic").await);
        for (name, publish, database, collection) in [
            ("outbox", "outbox", &shop, "outbox"),
            ("orders", "changes", &shop, "orders"),
            ("whole", "changes", &whole, "*"),
        ] {
            database.create_collection(collection.replace('*', "items")).await.unwrap();
            for (key, value) in [
                ("publish", publish),
                ("database", database.name()),
                ("collection", collection),
                ("checkpoint_key", name),
                ("exchange", &exchange),
            ] {
                site.set(&format!("feeds.{name}.{key}"), value);
            }
        }
        shop.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
        let daemon = site.config.spawn();
        wait_for_phase(&daemon, "live", FEEDS).await;
        Self { site, tenants, shop, whole, others, daemon }
    }

    /// The open cursors that match `filter`.
    async fn cursors(&self, filter: Document) -> Vec<Document> {
        let pipeline = [
            doc! { "$currentOp": { "idleCursors": true, "allUsers": true } },
            doc! { "$match": { "cursor.tailable": true } },
            doc! { "$match": filter },
        ];
        let cursors = self.site.client().database("admin").aggregate(pipeline).await.unwrap();
        cursors.try_collect().await.unwrap()
    }

    /// Waits until the shared stream is open, and no feed has a cursor of its own.
    async fn wait_until_idle(&self) {
        eventually("the feeds to close their cursors", async || {
            let cursors = self.cursors(doc! {}).await;
            let names = Vec::from_iter(
                cursors.iter().map(|cursor| cursor.get_str("ns").unwrap().to_owned()),
            );
            let is_shared = |name: &String| name.starts_with("admin.");
            if !names.is_empty() && names.iter().all(is_shared) { Ok(()) } else { Err(names) }
        })
        .await;
    }

    async fn wait_until_left_out(&self, collection: &Namespace) {
        eventually("the shared stream to leave the collection out", async || {
            let shared = self.cursors(doc! { "ns": { "$regex": "^admin" } }).await;
            shared.iter().any(|cursor| cursor.to_string().contains(&collection.db))
        })
        .await;
    }

    /// Counts all writes until each tenant's idle position has moved.
    async fn assert_saves_seldom(&self, mongo: &Mongo) {
        let positions = async || {
            let mut checkpoints = self.site.checkpoints().await;
            let position =
                |tenant: &Tenant| checkpoints.remove(&tenant.name)?.remove("changeStreamToken");
            Vec::from_iter(self.tenants.iter().map(position))
        };
        let (started, writes_before, before) =
            (Instant::now(), writes(mongo).await, positions().await);
        eventually("each idle position to move", async || {
            positions().await.iter().zip(&before).all(|(now, before)| now != before)
        })
        .await;
        let written = writes(mongo).await - writes_before;
        // Each feed saves once in an interval, and the instance renews its one lease less often.
        let intervals = started.elapsed().as_secs() / SAVE_INTERVAL.as_secs() + 1;
        assert!(
            written <= (intervals * (FEEDS as u64 + 1)) as i64,
            "{written} writes in {intervals} intervals"
        );
    }

    /// Writes a commit, a transaction over two tenants and the outbox, and a change for each feed
    /// of changes. Returns a text from each message that is not a commit.
    async fn write_each_kind(&self) -> [String; 3] {
        let [event, order, item] = ["event", "order", "item"].map(unique);
        let single = &self.tenants[0];
        single.ledger.insert(&single.commits, single.ledger.draft()).await;

        let mut session = self.site.client().start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        for tenant in &self.tenants[1..3] {
            tenant.commits.insert_many(tenant.ledger.batch(2)).session(&mut session).await.unwrap();
        }
        let document = doc! {
            "_id": &event, "aggregatetype": "order", "aggregateid": "1", "type": "Paid", "payload": { "id": &event },
        };
        self.shop.collection("outbox").insert_one(document).session(&mut session).await.unwrap();
        session.commit_transaction().await.unwrap();

        let orders = self.shop.collection::<Document>("orders");
        orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "note": &order } }).await.unwrap();
        self.whole.collection("items").insert_one(doc! { "_id": &item }).await.unwrap();
        [event, order, item]
    }

    async fn write_each_kind_and_deliver(&self) {
        self.assert_delivered(&self.write_each_kind().await).await;
    }

    async fn assert_delivered(&self, texts: &[String]) {
        self.site.assert_delivered(&self.tenants).await;
        for text in texts {
            self.wait_for_message(text).await;
        }
    }

    async fn wait_for_message(&self, text: &str) {
        eventually(&format!("a message with {text}"), async || {
            self.others.received().iter().any(|message| message.text().contains(text))
        })
        .await;
    }

    /// A rename's event carries the old name, which for the second rename no feed watches.
    async fn assert_renames_are_noticed(&self) {
        let replaced = &self.tenants[3];
        replaced.database.collection("import").insert_one(doc! {}).await.unwrap();
        for (database, from, to) in [
            (&self.shop, "orders", "archive"),
            (&replaced.database, "import", replaced.commits.name()),
        ] {
            let [from, to] = [from, to].map(|name| format!("{}.{name}", database.name()));
            let rename = doc! { "renameCollection": from, "to": to, "dropTarget": true };
            self.site.client().database("admin").run_command(rename).await.unwrap();
        }
        self.wait_for_message("\"rename\"").await;
        self.daemon.wait_for_output("a rename or $out replaced it").await;
        wait_for_phase(&self.daemon, "halted", 1).await;
        assert_eq!(Vec::from_iter(tenants_with(&self.daemon, "halted").await), [&*replaced.name]);
    }
}

/// How many write commands the server has run.
async fn writes(mongo: &Mongo) -> i64 {
    let status = mongo.admin(doc! { "serverStatus": 1 }).await;
    let writes = status.get_document("opLatencies").unwrap().get_document("writes").unwrap();
    writes.get_i64("ops").unwrap()
}

async fn election_term(mongo: &Mongo) -> i64 {
    mongo.admin(doc! { "replSetGetStatus": 1 }).await.get_i64("term").unwrap()
}
