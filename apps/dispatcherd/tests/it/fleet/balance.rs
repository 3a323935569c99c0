//! How instances share the feeds, and what an instance says about itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use dispatcher_testkit::{Load, Mongo, Signal, eventually};
use futures_util::future::join_all;

use super::instances::{stop, wait_for_phase, wait_for_probe, wait_until_balanced};
use super::site::Site;

/// How long a balanced fleet is watched. Each instance decides anew every second.
const OBSERVATION: Duration = Duration::from_secs(5);

#[tokio::test]
async fn as_few_feeds_as_possible_move_at_a_join_and_a_leave_and_nothing_is_repeated() {
    let mut site = Site::shared().await;
    let tenants = site.discover().numbered_tenants(7).await;
    let first = site.config.spawn();
    wait_for_phase(&first, "live", 7).await;
    let loads = Vec::from_iter(tenants.iter().map(|tenant| tenant.load(100)));
    let mut epochs = site.epochs().await;

    // The third instance cannot reach the broker yet.
    let (second, proxy) = (site.config.spawn(), site.rabbit.proxy());
    proxy.refuse();
    let third = site.config.clone().set("rabbitmq.uri", site.rabbit.uri_via(&proxy)).spawn();
    let [_, taken] = wait_until_balanced([&first, &second], 7).await;
    assert_eq!(taken.len(), 3);
    assert_moved_once(&site, &mut epochs, &taken).await;
    wait_for_phase(&second, "standby", 4).await;

    tokio::time::sleep(OBSERVATION).await;
    assert_moved_once(&site, &mut epochs, &BTreeSet::new()).await;
    wait_for_probe(&third, 503, "broker").await;
    assert!(proxy.counts().refused > 0);

    proxy.heal();
    wait_for_probe(&third, 200, "").await;
    let [left, _, taken] = wait_until_balanced([&first, &second, &third], 7).await;
    assert_eq!(taken.len(), 2);
    assert_moved_once(&site, &mut epochs, &taken).await;

    stop(&first).await;
    wait_until_balanced([&second, &third], 7).await;
    join_all(loads.into_iter().map(Load::stop)).await;
    assert_eq!(site.write_and_deliver(&tenants).await, 0);
    assert_moved_once(&site, &mut epochs, &left).await;
}

#[tokio::test]
async fn instances_without_central_state_share_the_feeds_and_repeat_nothing() {
    let mut site = Site::shared().await;
    let tenants = site.numbered_tenants(5).await;
    for tenant in &tenants {
        site.list(tenant);
    }
    let first = site.config.spawn();
    wait_for_phase(&first, "live", 5).await;
    let loads = Vec::from_iter(tenants.iter().map(|tenant| tenant.load(100)));

    let second = site.config.spawn();
    let shares = wait_until_balanced([&first, &second], 5).await;
    tokio::time::sleep(OBSERVATION).await;

    assert_eq!(wait_until_balanced([&first, &second], 5).await, shares);
    let handovers =
        [&first, &second].map(|it| it.output().matches("handing the feed over").count());
    assert_eq!(handovers, [2, 0]);
    join_all(loads.into_iter().map(Load::stop)).await;
    assert_eq!(site.write_and_deliver(&tenants).await, 0);
}

#[tokio::test]
async fn a_frozen_instance_publishes_nothing_beside_the_new_owner_when_it_thaws() {
    let mut site = Site::shared().await;
    let tenants = site.discover().set("lease.ttl", "3s").numbered_tenants(4).await;
    let frozen = site.set("feed.headers.instance", "frozen").config.spawn();
    wait_for_phase(&frozen, "live", 4).await;
    site.write_and_deliver(&tenants).await;

    frozen.signal(Signal::SIGSTOP);
    // The first of these wait in the frozen instance's sockets.
    join_all(tenants.iter().map(|tenant| tenant.write(5))).await;
    let heir = site.set("feed.headers.instance", "heir").config.spawn();
    site.assert_delivered(&tenants).await;
    join_all(tenants.iter().map(|tenant| site.wait_until_saved(tenant))).await;
    let sent_by_frozen = || {
        let messages = site.messages().into_values().flatten();
        let own = messages.filter(|message| message.headers()["instance"] == "frozen");
        BTreeSet::from_iter(own.map(|message| message.id().to_owned()))
    };
    let before = sent_by_frozen();
    assert_eq!(before.len(), 12);

    frozen.signal(Signal::SIGCONT);
    // Until it has noticed the loss it claims all four. It then gets two of them back.
    wait_until_balanced([&frozen, &heir], 4).await;
    assert_eq!(sent_by_frozen(), before);
    site.write_and_deliver(&tenants).await;
    assert_eq!(sent_by_frozen().len(), 12 + 2 * 3);
}

#[tokio::test]
async fn an_instance_with_the_fix_takes_a_feed_that_has_halted_on_another() {
    let mut site = Site::shared().await;
    let acme = site.discover().tenant("acme").await;
    acme.write_poison().await;
    acme.write(3).await;
    let old = site.config.spawn();
    wait_for_phase(&old, "halted", 1).await;
    wait_for_probe(&old, 200, "").await;

    let fixed = site.set("feed.on_poison", "quarantine").config.spawn();

    site.assert_delivered([&acme]).await;
    fixed.wait_for_metric("quarantined_total", 1.0).await;
    old.assert_running();
}

#[tokio::test]
async fn an_instance_without_mongodb_fails_its_probe_and_gives_up_its_feeds() {
    let (mut site, mongo) = (Site::shared().await, Mongo::shared().await);
    let (acme, proxy) = (site.tenant("acme").await, mongo.proxy());
    proxy.refuse();
    site.discover().set("lease.ttl", "2s").set("mongodb.uri", mongo.uri_via(&proxy));
    let daemon = site.config.spawn();
    eventually("a refused connection", async || proxy.counts().refused > 0).await;
    wait_for_probe(&daemon, 503, "cannot read the central state").await;
    wait_for_probe(&daemon, 503, "MongoDB").await;
    proxy.heal();
    wait_for_probe(&daemon, 200, "").await;
    site.write_and_deliver([&acme]).await;

    proxy.refuse();
    proxy.cut();
    wait_for_probe(&daemon, 503, "MongoDB").await;
    eventually("the lease to end", async || daemon.metric("leader").await == 0.0).await;
    acme.write(3).await;

    proxy.heal();
    wait_for_probe(&daemon, 200, "").await;
    site.assert_delivered([&acme]).await;
}

/// Asserts that the feeds of `moved` have started once since `epochs`, and no others. Updates `epochs`.
async fn assert_moved_once(
    site: &Site,
    epochs: &mut BTreeMap<String, i64>,
    moved: &BTreeSet<String>,
) {
    for tenant in moved {
        *epochs.get_mut(tenant).unwrap() += 1;
    }
    assert_eq!(site.epochs().await, *epochs, "only {moved:?} should have moved");
}
