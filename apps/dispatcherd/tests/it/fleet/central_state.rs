//! Checkpoints in one database: the privileges that it saves, the move there, and the way back.

use bson::{Document, doc};
use dispatcher_testkit::{Feed, Mongo, MongoOptions};
use mongodb::Collection;

use super::instances::{stop, tenants_with, wait_for_phase};
use super::site::{Site, Tenant};
use crate::program::run;

#[tokio::test]
async fn a_user_who_may_only_read_the_tenants_needs_more_only_for_a_takeover() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let mut site = Site::on(&mongo).await;
    let [fresh, old] = site.tenants(["fresh", "old"]).await;
    let mut old_config = site.config.clone();
    old_config.set("feed.database", old.database.name()).set("feed.tenant", "old");
    let daemon = old_config.spawn();
    wait_for_phase(&daemon, "live", 1).await;
    site.write_and_deliver([&old]).await;
    stop(&daemon).await;
    old.write(3).await;

    let state = doc! { "role": "readWrite", "db": site.config.database.name() };
    mongo
        .admin(
            doc! { "createUser": "reader", "pwd": "secret", "roles": ["readAnyDatabase", state] },
        )
        .await;
    site.discover().set("mongodb.uri", mongo.uri_as("reader", "secret"));
    let daemon = site.set("feed.on_poison", "quarantine").config.spawn();
    let new = site.tenant("new").await;
    fresh.write_poison().await;

    site.write_and_deliver([&fresh, &new]).await;
    daemon.wait_for_metric("quarantined_total", 1.0).await;
    site.wait_until_saved(&fresh).await;
    assert_eq!(fresh.collections().await, [fresh.commits.name()]);
    wait_for_phase(&daemon, "halted", 1).await;
    assert_eq!(Vec::from_iter(tenants_with(&daemon, "halted").await), ["old"]);
    daemon.wait_for_output("update").await;
    daemon.wait_for_output(&own_checkpoints(&old).namespace().to_string()).await;
    assert_eq!(site.messages_of(&old).len(), 3);

    let resource = doc! { "db": old.database.name(), "collection": own_checkpoints(&old).name() };
    let privileges = [doc! { "resource": resource, "actions": ["update"] }];
    mongo
        .admin(doc! { "createRole": "mover", "privileges": privileges.to_vec(), "roles": [] })
        .await;
    mongo.admin(doc! { "grantRolesToUser": "reader", "roles": ["mover"] }).await;
    site.run(&["retry", old.database.name()]).await.assert(0, &[]);
    assert_eq!(site.assert_delivered([&old]).await, 0);
}

#[tokio::test]
async fn a_checkpoint_moves_to_the_central_state_and_back_with_its_quarantine() {
    let mut site = Site::shared().await;
    let acme = site.tenant("acme").await;
    // A feed that lost its checkpoint would skip what was written while no instance ran it.
    site.set("feed.start", "now").set("feed.on_poison", "quarantine");
    let mut old_config = site.config.clone();
    old_config.set("feed.database", acme.database.name()).set("feed.tenant", "acme");
    let old = old_config.start().await;
    acme.write_poison().await;
    old.wait_for_metric("quarantined_total", 1.0).await;
    let load = acme.load(20);

    let new = site.discover().config.spawn();
    wait_for_phase(&new, "standby", 1).await;
    old.wait_for_metric("published_total", old.metric("published_total").await + 20.0).await;
    assert_eq!(new.metric("published_total").await, 0.0);
    stop(&old).await;
    new.wait_for_metric("published_total", 1.0).await;

    let central = site.state("checkpoints").namespace().to_string();
    let marked = own_checkpoint(&acme).await;
    assert_eq!(marked.get_document("dispatcherd").unwrap().get_str("movedTo").unwrap(), central);
    assert_eq!(count_quarantined(&site.config).await, 1);
    run(&old_config, &[]).await.assert(1, &[&central]);
    load.stop().await;
    acme.write_poison().await;
    assert_eq!(site.write_and_deliver([&acme]).await, 0);

    let move_back = ["checkpoint", "move-back"];
    site.run(&move_back).await.assert(1, &[&format!(":{}", new.pid())]);
    stop(&new).await;
    assert_eq!(own_checkpoint(&acme).await, marked);
    acme.write(3).await;
    site.run(&move_back).await.assert(0, &[]);

    let _old = old_config.start().await;
    assert_eq!(site.write_and_deliver([&acme]).await, 0);
    assert_eq!(count_quarantined(&old_config).await, 2);
}

fn own_checkpoints(tenant: &Tenant) -> Collection<Document> {
    tenant.database.collection("tw_dispatcher_state")
}

async fn own_checkpoint(tenant: &Tenant) -> Document {
    own_checkpoints(tenant).find_one(doc! {}).await.unwrap().unwrap()
}

async fn count_quarantined(config: &Feed) -> usize {
    let listed = run(config, &["quarantine", "list", "--json"]).await;
    listed.assert(0, &[]).json().as_array().unwrap().len()
}
