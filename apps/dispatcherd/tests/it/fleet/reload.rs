//! A new config for a running daemon.

use dispatcher_testkit::{Signal, eventually};

use super::instances::{reload, replace_config, tenants_with, wait_for_phase};
use super::site::Site;

#[tokio::test]
async fn sighup_starts_stops_and_restarts_only_the_feeds_that_need_it() {
    let mut site = Site::shared().await;
    let tenants = site.tenants(["same", "changed", "halted", "removed", "added"]).await;
    let [same, changed, halted, removed, added] = &tenants;
    site.use_central_state().list(same).list(changed).list(halted);
    let exchange = format!("{}.wrong", site.prefix);
    site.replace_exchange(&exchange, "fanout").await;
    site.set("feed.exchange_type", "headers").set("feeds.halted.exchange", &*exchange);
    let without_removed = site.config.clone();
    let daemon = site.list(removed).config.spawn();
    wait_for_phase(&daemon, "live", 3).await;
    wait_for_phase(&daemon, "halted", 1).await;
    let loads = [same, changed, removed].map(|tenant| tenant.load(20));
    tokio::join!(halted.write(3), added.write(3));
    daemon.wait_for_metric("published_total", 20.0).await;
    let before = site.epochs().await;

    // The halted feed's cause is removed, and its config stays the same.
    site.replace_exchange(&exchange, "headers").await;
    site.config = without_removed;
    site.list(added).set("feeds.changed.headers.revision", "new");
    reload(&daemon, &site.config.config()).await;

    daemon.wait_for_output("reloaded the config").await;
    eventually("the feeds of the new config", async || {
        Vec::from_iter(tenants_with(&daemon, "leader").await)
            == ["added", "changed", "halted", "same"]
    })
    .await;
    wait_for_phase(&daemon, "live", 4).await;
    for load in loads {
        load.stop().await;
    }
    removed.write(3).await;
    assert_eq!(site.write_and_deliver([same, changed, halted, added]).await, 0);
    assert_eq!(site.messages_of(changed).pop().unwrap().headers()["revision"], "new");
    assert!(site.messages_of(removed).len() + 3 <= removed.ledger.written());

    // The removed feed stopped cleanly, so it goes on where it was.
    reload(&daemon, &site.list(removed).config.config()).await;
    assert_eq!(site.write_and_deliver(&tenants).await, 0);
    assert_eq!(site.epochs().await["same"], before["same"]);
}

#[tokio::test]
async fn a_bad_config_is_ignored_and_a_key_that_needs_a_restart_is_named() {
    let mut site = Site::shared().await;
    let [first, second] = site.tenants(["first", "second"]).await;
    let daemon = site.list(&first).config.spawn();
    wait_for_phase(&daemon, "live", 1).await;
    site.list(&second);

    let unknown_key = site.config.config() + "feed.tennant = \"x\"\n";
    let mut discovering = site.config.clone();
    discovering.set("state.database", site.config.database.name());
    discovering.set("discover.tenants.database", format!("{}_{{tenant}}", site.prefix));
    let bad =
        [(&*unknown_key, "tennant"), ("[feed", "toml"), (&discovering.config(), "state.database")];
    for (failures, (config, cause)) in (1..).zip(bad) {
        replace_config(&daemon, config);
        daemon.signal(Signal::SIGHUP);
        daemon.wait_for_metric("config_reload_failures_total", failures.into()).await;
        daemon.wait_for_output(cause).await;
    }
    daemon.wait_for_output("ignoring the new config").await;
    assert_eq!(daemon.metric("config_valid").await, 0.0);
    assert_eq!(site.write_and_deliver([&first]).await, 0);
    assert_eq!(Vec::from_iter(tenants_with(&daemon, "leader").await), ["first"]);
    assert_eq!(daemon.metric("config_restart_needed").await, 0.0);

    site.set("lease.ttl", "40s").set("limits.max_in_flight_bytes", "32MiB");
    reload(&daemon, &site.config.config()).await;
    for key in ["lease.ttl", "limits.max_in_flight_bytes"] {
        let names_key = |line: &str| line.contains(key) && line.contains("needs a restart");
        eventually(key, async || daemon.output().lines().any(names_key)).await;
    }
    assert_eq!(daemon.metric("config_valid").await, 1.0);
    assert!(daemon.metric("config_restart_needed").await > 0.0);
    wait_for_phase(&daemon, "live", 2).await;
    assert_eq!(site.write_and_deliver([&first, &second]).await, 0);
    // A restart of the feed would have set its counter back.
    daemon.wait_for_metric("published_total", 9.0).await;
}

#[tokio::test]
async fn watch_config_applies_the_fix_for_the_only_feed_after_it_has_halted() {
    let mut site = Site::shared().await;
    let acme = site.tenant("acme").await;
    let daemon = site.list(&acme).set("watch_config", true).config.spawn();
    wait_for_phase(&daemon, "live", 1).await;
    acme.write_poison().await;
    acme.write(3).await;
    wait_for_phase(&daemon, "halted", 1).await;

    replace_config(&daemon, &site.set("feed.on_poison", "quarantine").config.config());

    assert_eq!(site.assert_delivered([&acme]).await, 0);
    daemon.wait_until_ready().await;
    assert_eq!(daemon.metric("config_reloads_total").await, 1.0);
}
