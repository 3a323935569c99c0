//! Tenants' databases, the config that runs their feeds, and the queue that gets their commits.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_testkit::{
    Commit, Consumer, Delivery, Feed, Ledger, Load, Mongo, Rabbit, commits_collection, eventually,
    unique,
};
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use mongodb::options::WriteConcern;
use mongodb::{Client, Collection, Database};
use serde_json::Value;

use crate::program::{DISPATCHERD, Ran, run};

/// The databases `<prefix>_<tenant>`. A tenant's name has no underscore.
pub(super) struct Site {
    pub(super) prefix: String,
    /// The config. Its database, `<prefix>_state`, is that of the central state.
    pub(super) config: Feed,
    pub(super) rabbit: &'static Rabbit,
    consumer: Consumer,
}

pub(super) struct Tenant {
    pub(super) name: String,
    pub(super) database: Database,
    pub(super) commits: Collection<Document>,
    pub(super) ledger: Ledger,
}

impl Site {
    /// A site on the shared servers, with no discovery and no central state yet.
    pub(super) async fn shared() -> Self {
        Self::on(tokio::join!(Mongo::shared(), Rabbit::shared()).0).await
    }

    pub(super) async fn on(mongo: &Mongo) -> Self {
        let (prefix, rabbit) = (unique("fleet"), Rabbit::shared().await);
        let mut config = Feed::named(DISPATCHERD, mongo, rabbit, &format!("{prefix}_state")).await;
        // A busy machine must not end a lease, which would repeat messages.
        config.set("lease.ttl", "30s");
        Self { prefix, consumer: rabbit.consume(&config.queue), config, rabbit }
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.config.set(key, value);
        self
    }

    pub(super) fn use_central_state(&mut self) -> &mut Self {
        self.set("state.database", format!("{}_state", self.prefix))
    }

    /// Adds the central state and `[discover.tenants]`.
    pub(super) fn discover(&mut self) -> &mut Self {
        let pattern = format!("{}_{{tenant}}", self.prefix);
        self.use_central_state().set("discover.tenants.database", pattern)
    }

    /// Adds a table `[feeds.<tenant>]`.
    pub(super) fn list(&mut self, tenant: &Tenant) -> &mut Self {
        self.set(&format!("feeds.{}.database", tenant.name), tenant.database.name());
        self.set(&format!("feeds.{}.tenant", tenant.name), &*tenant.name)
    }

    pub(super) fn client(&self) -> &Client {
        self.config.database.client()
    }

    /// A collection of the central state.
    pub(super) fn state(&self, collection: &str) -> Collection<Document> {
        self.config.database.collection(collection)
    }

    /// Creates a tenant's database.
    pub(super) async fn tenant(&self, name: &str) -> Tenant {
        let database = self.client().database(&format!("{}_{name}", self.prefix));
        let commits = commits_collection(&database, self.config.commits.name()).await;
        Tenant { name: name.to_owned(), database, commits, ledger: Ledger::new(3) }
    }

    pub(super) async fn tenants<const N: usize>(&self, names: [&str; N]) -> [Tenant; N] {
        let tenants = join_all(names.map(|name| self.tenant(name))).await;
        tenants.try_into().ok().unwrap()
    }

    /// Creates the tenants `t00`, `t01` and so on.
    pub(super) async fn numbered_tenants(&self, count: usize) -> Vec<Tenant> {
        join_all((0..count).map(async |number| self.tenant(&format!("t{number:02}")).await)).await
    }

    /// Declares an exchange of this type in place of any other, and binds the site's queue to it.
    pub(super) async fn replace_exchange(&self, name: &str, kind: &str) {
        let amqp = self.rabbit.client().await;
        amqp.delete_exchange(name).await;
        amqp.declare_exchange(name, kind).await;
        amqp.bind(&self.config.queue, name, "").await;
    }

    /// Runs a command with the present config.
    pub(super) async fn run(&self, args: &[&str]) -> Ran {
        run(&self.config, args).await
    }

    /// The messages so far, by their header `tenant`.
    pub(super) fn messages(&self) -> BTreeMap<String, Vec<Delivery>> {
        let mut messages = BTreeMap::<_, Vec<_>>::new();
        for message in self.consumer.received() {
            let tenant = message.headers()["tenant"].as_str().expect("a tenant").to_owned();
            messages.entry(tenant).or_default().push(message);
        }
        messages
    }

    pub(super) fn messages_of(&self, tenant: &Tenant) -> Vec<Delivery> {
        self.messages().remove(&tenant.name).unwrap_or_default()
    }

    /// Waits for every recorded commit of these tenants, and asserts that each stream's commits
    /// first arrived in order and that nothing else came. Returns the number of duplicates.
    /// A commit that is written during a feed's first replay can arrive twice.
    pub(super) async fn assert_delivered<'a>(
        &self,
        tenants: impl IntoIterator<Item = &'a Tenant>,
    ) -> usize {
        let tenants = Vec::from_iter(tenants);
        eventually("every commit to arrive", async || {
            let (messages, mut duplicates) = (self.messages(), 0);
            for Tenant { name, ledger, .. } in &tenants {
                let ids = messages.get(name).into_iter().flatten().map(Delivery::id);
                let audit = ledger.audit(ids);
                let is_sound = audit.out_of_order.is_empty() && audit.unexpected.is_empty();
                assert!(is_sound, "{name}: {audit}");
                if !audit.lost.is_empty() {
                    return Err(format!("{name}: {audit}"));
                }
                duplicates += audit.duplicated;
            }
            Ok(duplicates)
        })
        .await
    }

    /// Writes to each tenant, and then does as [`Self::assert_delivered`].
    pub(super) async fn write_and_deliver<'a>(
        &self,
        tenants: impl IntoIterator<Item = &'a Tenant>,
    ) -> usize {
        let tenants = Vec::from_iter(tenants);
        join_all(tenants.iter().map(|tenant| tenant.write(3))).await;
        self.assert_delivered(tenants).await
    }

    /// The central checkpoints, by tenant.
    pub(super) async fn checkpoints(&self) -> BTreeMap<String, Document> {
        let entry = |checkpoint: Document| {
            let (database, _) = checkpoint.get_str("_id").unwrap().split_once('.').unwrap();
            (tenant_of(database), checkpoint)
        };
        let cursor = self.state("checkpoints").find(doc! {}).await.unwrap();
        cursor.map_ok(entry).try_collect().await.unwrap()
    }

    /// Each tenant's epoch, which rises whenever its feed starts on any instance.
    pub(super) async fn epochs(&self) -> BTreeMap<String, i64> {
        let epoch = |checkpoint: Document| {
            checkpoint.get_document("dispatcherd").unwrap().get_i64("epoch").unwrap()
        };
        self.checkpoints().await.into_iter().map(|(name, found)| (name, epoch(found))).collect()
    }

    /// Waits until the central checkpoint covers the tenant's last commit.
    pub(super) async fn wait_until_saved(&self, tenant: &Tenant) {
        let last = tenant.commits.find_one(doc! {}).sort(doc! { "$natural": -1 }).await.unwrap();
        let token = last.unwrap().remove("token").unwrap();
        let token = bson::deserialize_from_bson::<bson::Uuid>(token).unwrap().to_string();
        eventually("a save of the last commit", async || {
            let checkpoint = self.checkpoints().await.remove(&tenant.name)?;
            (checkpoint.get_str("lastCommitToken").ok()? == token).then_some(())
        })
        .await;
    }

    /// Waits until a dropped tenant has no checkpoint, and asserts that its database is not back.
    pub(super) async fn assert_ends(&self, tenant: &Tenant) {
        eventually(&format!("the checkpoint of {} to be deleted", tenant.name), async || {
            !self.checkpoints().await.contains_key(&tenant.name)
        })
        .await;
        assert_eq!(tenant.collections().await, [""; 0]);
    }
}

impl Tenant {
    /// Stores commits that must be delivered.
    pub(super) async fn write(&self, count: usize) {
        self.ledger.write(&self.commits, count).await;
    }

    /// Stores a commit that must not be delivered.
    pub(super) async fn write_skipped(&self) {
        self.insert(Commit::new(unique("skipped"), 0)).await;
    }

    /// Stores a commit whose id is too long for a message.
    pub(super) async fn write_poison(&self) {
        self.insert(Commit::new(unique("poison"), 0).set("id", unique(&"x".repeat(300)))).await;
    }

    /// Stores a commit without recording it.
    pub(super) async fn insert(&self, commit: Commit) {
        let insert = self.commits.insert_one(commit.build());
        insert.write_concern(WriteConcern::majority()).await.unwrap();
    }

    pub(super) fn load(&self, pause_millis: u64) -> Load {
        self.ledger.load(&self.commits, Duration::from_millis(pause_millis))
    }

    pub(super) async fn collections(&self) -> Vec<String> {
        self.database.list_collection_names().await.unwrap()
    }
}

/// The tenant in the name of a database or of a feed.
pub(super) fn tenant_of(name: &str) -> String {
    name.rsplit('_').next().unwrap().to_owned()
}
