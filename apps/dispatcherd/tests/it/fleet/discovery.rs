//! Feeds that follow the databases which match a pattern.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use bson::doc;
use dispatcher_testkit::{Commit, commits_collection, eventually};
use serde_json::json;

use super::instances::{stop, tenants_with, wait_for_phase};
use super::site::{Site, Tenant, tenant_of};

#[tokio::test]
async fn a_new_database_is_sent_from_its_beginning_and_an_old_one_follows_start() {
    let mut site = Site::shared().await;
    site.discover().set("discover.tenants.start", "now");
    let by_database = format!("{}_test*", site.prefix);
    site.set("discover.tenants.exclude", json!([by_database, "demo"]));
    let [old, demo] = site.tenants(["old", "demo"]).await;
    old.write_skipped().await;
    let daemon = site.config.spawn();
    wait_for_phase(&daemon, "live", 1).await;

    let [test, new] = site.tenants(["test1", "new"]).await;
    tokio::join!(demo.write_skipped(), test.write_skipped(), write_imported(&new));
    site.write_and_deliver([&old, &new]).await;
    stop(&daemon).await;

    let meanwhile = site.tenant("meanwhile").await;
    write_imported(&meanwhile).await;
    // A command sees the new database too, and stores nothing for it.
    let status = site.run(&["status", "--json"]).await.assert(0, &[]).json();
    let feeds = status.as_array().unwrap().iter().map(|row| row["feed"].as_str().unwrap());
    let names = ["meanwhile", "new", "old"];
    let expected = names.map(|name| format!("tenants/{}_{name}", site.prefix));
    assert_eq!(BTreeSet::from_iter(feeds.map(String::from)), expected.into());
    assert_eq!(Vec::from_iter(site.checkpoints().await.keys()), ["new", "old"]);

    let daemon = site.config.spawn();
    site.assert_delivered([&meanwhile]).await;
    site.write_and_deliver([&old, &new, &meanwhile]).await;
    // The state database matches the pattern too.
    assert_eq!(Vec::from_iter(tenants_with(&daemon, "leader").await), names);
    assert_eq!(Vec::from_iter(site.messages().keys()), names);
}

#[tokio::test]
async fn captures_fill_the_tenant_the_exchange_the_routing_key_and_the_headers() {
    let mut site = Site::shared().await;
    let (prefix, amqp) = (site.prefix.clone(), site.rabbit.client().await);
    site.discover()
        .set("discover.tenants.database", format!("{prefix}_{{region}}-{{customer}}"))
        .set("discover.tenants.tenant", "{customer}@{region}")
        .set("discover.tenants.exchange", format!("{prefix}.{{region}}"))
        .set("discover.tenants.routing_key", "{customer}.{streamId}")
        .set("discover.tenants.headers.region", "in {region}");
    let exchange = format!("{prefix}.eu");
    let queue = amqp.tap(&exchange, "topic").await;
    let tenant = site.tenant("eu-acme").await;
    tenant.insert(Commit::new("order", 0)).await;

    let daemon = site.config.spawn();

    let message = amqp.next(&queue).await;
    let headers = message.headers();
    assert_eq!(
        json!([message.exchange, message.routing_key, headers["tenant"], headers["region"]]),
        json!([exchange, "acme.order", "acme@eu", "in eu"])
    );
    let status = site.run(&["status", "--json", "--feed", tenant.database.name()]).await;
    let row = &status.assert(0, &[&format!(":{}", daemon.pid())]).json()[0];
    assert_eq!(tenant_of(row["feed"].as_str().unwrap()), tenant.name);

    site.set("discover.tenants.tenant", "{client}");
    site.run(&[]).await.assert(2, &["client"]);
}

#[tokio::test]
async fn a_dropped_database_delivers_its_last_commits_and_ends_its_feed() {
    let mut site = Site::shared().await;
    site.discover().set("feed.start", "now").set("feed.on_poison", "quarantine");
    let tenants = site.tenants(["running", "stopped", "paused", "replaced"]).await;
    let [running, stopped, paused, replaced] = &tenants;
    let daemon = site.config.spawn();
    wait_for_phase(&daemon, "live", 4).await;
    running.write_poison().await;
    site.write_and_deliver(&tenants).await;
    let quarantined = async || site.state("checkpoints_quarantine").count_documents(doc! {}).await;
    eventually("a quarantine record", async || quarantined().await.unwrap() == 1).await;

    site.run(&["pause", paused.database.name()]).await.assert(0, &[]);
    for tenant in [paused, running] {
        write_and_drop(tenant).await;
    }
    site.assert_delivered([running]).await;
    site.assert_ends(running).await;
    eventually("the record to be deleted", async || quarantined().await.unwrap() == 0).await;
    stop(&daemon).await;

    // No daemon sees that `replaced` was ever missing.
    for tenant in [stopped, replaced] {
        write_and_drop(tenant).await;
    }
    create_again(replaced).await;
    assert_eq!([stopped, paused].map(|tenant| site.messages_of(tenant).len()), [3, 3]);
    let daemon = site.config.spawn();
    site.assert_delivered([stopped, replaced]).await;
    site.assert_ends(stopped).await;

    assert_eq!(site.messages_of(paused).len(), 3);
    site.run(&["resume", paused.database.name()]).await.assert(0, &[]);
    site.assert_delivered([paused]).await;
    site.assert_ends(paused).await;

    // It existed when discovery first ran, and `start` no longer applies to it.
    stop(&daemon).await;
    create_again(running).await;
    let daemon = site.config.spawn();
    assert_eq!(site.assert_delivered(&tenants).await, 0);
    wait_for_phase(&daemon, "live", 2).await;
    stop(&daemon).await;
    for tenant in [stopped, paused] {
        site.assert_ends(tenant).await;
    }
}

#[tokio::test]
async fn a_drop_ends_a_halted_feed_only_if_its_commits_can_never_be_delivered() {
    let mut site = Site::shared().await;
    let prefix = site.prefix.clone();
    site.discover().set("feed.start", "now").set("feed.exchange_type", "headers");
    let [toxic, curable] = site.tenants(["toxic", "curable"]).await;
    let daemon =
        site.set("discover.tenants.exchange", format!("{prefix}.{{tenant}}")).config.spawn();
    wait_for_phase(&daemon, "live", 2).await;
    stop(&daemon).await;
    let exchange = format!("{prefix}.curable");
    site.replace_exchange(&exchange, "fanout").await;
    tokio::join!(toxic.write_poison(), curable.write(3));
    let daemon = site.config.spawn();
    wait_for_phase(&daemon, "halted", 2).await;

    for tenant in [&curable, &toxic] {
        tenant.database.drop().await.unwrap();
    }

    site.assert_ends(&toxic).await;
    wait_for_phase(&daemon, "halted", 1).await;
    site.replace_exchange(&exchange, "headers").await;
    site.run(&["retry", curable.database.name()]).await.assert(0, &[]);
    site.assert_delivered([&curable]).await;
    site.assert_ends(&curable).await;
    daemon.wait_until_ready().await;
}

#[tokio::test]
async fn a_new_tenant_waits_for_its_indexes_and_then_goes_on_by_itself() {
    let mut site = Site::shared().await;
    let tenant = site.discover().tenant("acme").await;
    tenant.commits.drop_indexes().await.unwrap();
    tenant.write(3).await;
    let daemon = site.config.spawn();
    daemon.wait_for_output("createIndex").await;
    wait_for_phase(&daemon, "connecting", 1).await;

    commits_collection(&tenant.database, tenant.commits.name()).await;

    site.assert_delivered([&tenant]).await;
}

/// Stores commits of last year, which only a start from the beginning sends.
async fn write_imported(tenant: &Tenant) {
    for days in [366, 365] {
        let time = SystemTime::now() - Duration::from_secs(days * 86_400);
        tenant.ledger.insert(&tenant.commits, tenant.ledger.draft().at(time)).await;
    }
}

async fn write_and_drop(tenant: &Tenant) {
    tenant.write(20).await;
    tenant.database.drop().await.unwrap();
}

async fn create_again(tenant: &Tenant) {
    commits_collection(&tenant.database, tenant.commits.name()).await;
    write_imported(tenant).await;
}
