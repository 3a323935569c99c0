//! Everything at once: 50 tenants under writes, while tenants, config and replicas change.

use std::collections::{BTreeMap, BTreeSet};

use dispatcher_testkit::{Load, eventually};
use futures_util::future::join_all;

use super::instances::{reload, stop, tenants_with, wait_until_balanced};
use super::site::{Site, Tenant};

const PAUSE_MILLIS: u64 = 750;

/// The tenants and their writers.
#[derive(Default)]
struct Tenants {
    present: BTreeMap<String, Tenant>,
    dropped: Vec<Tenant>,
    writers: BTreeMap<String, Load>,
}

#[tokio::test]
async fn two_replicas_over_50_tenants_lose_and_reorder_nothing() {
    let mut site = Site::shared().await;
    site.discover().set("lease.ttl", "4s").set("feed.headers.revision", "old");
    let mut tenants = Tenants::default();
    site.numbered_tenants(50).await.into_iter().for_each(|tenant| tenants.add(tenant));
    let (first, second) = (site.config.spawn(), site.config.spawn());
    wait_until_balanced([&first, &second], 50).await;
    // Commits from before a feed's first start are read from the collection, which a drop removes.
    tenants.write_to_quiet().await;
    eventually("each feed to deliver", async || site.messages().len() == 50).await;

    // Tenants come and go.
    for (new, old) in [("new0", "t00"), ("new1", "t01")] {
        tenants.add(site.tenant(new).await);
        tenants.drop_database(old).await;
    }
    tenants.write_to_quiet().await;

    // Ten feeds stay paused through a kill, a new replica and a reload.
    let pattern = format!("tenants/{}_t1*", site.prefix);
    site.run(&["pause", &pattern]).await.assert(0, &[]);
    let paused = BTreeSet::from_iter((10..20).map(|number| format!("t{number}")));
    let [orphans, _] = wait_until_balanced([&first, &second], 40).await;
    assert!(!tenants_with(&first, "published_total").await.is_empty());

    // One of the killed replica's tenants is dropped before its feed has a new owner.
    first.kill().await;
    let orphan = orphans.iter().rfind(|name| name.starts_with('t')).unwrap();
    tenants.drop_database(orphan).await;
    tenants.add(site.tenant("new2").await);
    let third = site.config.spawn();
    tenants.write_to_quiet().await;
    wait_until_balanced([&second, &third], 40).await;

    // The new header restarts every feed.
    site.set("feed.headers.revision", "new");
    let config = site.config.config();
    tokio::join!(reload(&second, &config), reload(&third, &config), tenants.write_to_quiet());
    eventually("each running feed to use the new config", async || {
        tenants.write_to_quiet().await;
        revised(&site).len() >= 40
    })
    .await;
    assert_eq!(tenants_with(&third, "paused").await, paused);
    assert!(revised(&site).is_disjoint(&paused));
    for tenant in paused.iter().map(|name| &tenants.present[name]) {
        assert!(site.messages_of(tenant).len() < tenant.ledger.written());
    }

    // The other original replica is killed while the resumed feeds catch up.
    site.run(&["resume", &pattern]).await.assert(0, &[]);
    assert!(!tenants_with(&second, "published_total").await.is_empty());
    second.kill().await;
    let fourth = site.config.spawn();
    tenants.write_to_quiet().await;
    let shares = wait_until_balanced([&third, &fourth], 50).await;

    join_all(std::mem::take(&mut tenants.writers).into_values().map(Load::stop)).await;
    tenants.write_to_quiet().await;
    site.assert_delivered(tenants.present.values().chain(&tenants.dropped)).await;
    let present = BTreeSet::from_iter(tenants.present.keys().cloned());
    assert_eq!(BTreeSet::from_iter(shares.into_iter().flatten()), present);
    assert!(revised(&site).is_superset(&present));
    assert_eq!(tenants.dropped.len(), 3);
    for tenant in &tenants.dropped {
        site.assert_ends(tenant).await;
    }
    for daemon in [&third, &fourth] {
        assert!(!tenants_with(daemon, "published_total").await.is_empty());
        assert_eq!(daemon.metric("halted").await, 0.0);
    }
    tokio::join!(stop(&third), stop(&fourth));
}

impl Tenants {
    /// A tenant whose name ends in 5 gets no steady writer, so that its feed is idle at times.
    fn add(&mut self, tenant: Tenant) {
        if !tenant.name.ends_with('5') {
            self.writers.insert(tenant.name.clone(), tenant.load(PAUSE_MILLIS));
        }
        self.present.insert(tenant.name.clone(), tenant);
    }

    /// Writes to each tenant that has no steady writer.
    async fn write_to_quiet(&self) {
        let quiet = self.present.values().filter(|tenant| !self.writers.contains_key(&tenant.name));
        join_all(quiet.map(|tenant| tenant.write(1))).await;
    }

    /// Drops a tenant's database straight after its last commits.
    async fn drop_database(&mut self, name: &str) {
        let tenant = self.present.remove(name).unwrap();
        if let Some(writer) = self.writers.remove(name) {
            writer.stop().await;
        }
        tenant.write(5).await;
        tenant.database.drop().await.unwrap();
        self.dropped.push(tenant);
    }
}

/// The tenants that have sent a message with the reloaded config.
fn revised(site: &Site) -> BTreeSet<String> {
    let mut messages = site.messages();
    messages.retain(|_, all| all.iter().any(|message| message.headers()["revision"] == "new"));
    messages.into_keys().collect()
}
