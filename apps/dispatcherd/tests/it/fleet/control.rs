//! `pause`, `resume`, `retry` and `checkpoint reset` beside running daemons.

use dispatcher_testkit::eventually;
use serde_json::json;

use super::instances::{stop, tenants_with, wait_for_phase};
use super::site::{Site, Tenant};

#[tokio::test]
async fn feeds_with_central_state_are_paused_reset_resumed_and_retried() {
    let mut site = Site::shared().await;
    let tenants = site.tenants(["acme", "apex", "other"]).await;
    let prefix = format!("tenants/{}_", site.discover().prefix);
    control(site, &tenants, &prefix).await;
}

#[tokio::test]
async fn feeds_without_central_state_are_paused_reset_resumed_and_retried() {
    let mut site = Site::shared().await;
    let tenants = site.tenants(["acme", "apex", "other"]).await;
    for tenant in &tenants {
        site.list(tenant);
    }
    control(site, &tenants, "").await;
}

/// A feed's name is `prefix` and its tenant.
async fn control(mut site: Site, tenants: &[Tenant; 3], prefix: &str) {
    let [acme, apex, other] = tenants;
    let [acme_feed, apex_feed, pattern] =
        ["acme", "apex", "a*"].map(|end| format!("{prefix}{end}"));
    let results = |result| {
        json!(
            [&acme_feed, &apex_feed]
                .map(|feed| json!({ "feed": feed, "result": result, "error": null }))
        )
    };
    let reset = ["checkpoint", "reset", "--to", "now", "--feed", &apex_feed];
    let daemons = [site.config.spawn(), site.config.spawn()];
    let live = async |index: usize| daemons[index].metric(r#"feeds{phase="live"}"#).await;
    eventually("three live feeds", async || live(0).await + live(1).await == 3.0).await;
    site.write_and_deliver(tenants).await;
    site.run(&["pause"]).await.assert(2, &[]);
    site.run(&reset).await.assert(1, &["pause"]);

    let load = acme.load(10);
    assert_eq!(
        site.run(&["pause", &pattern, "--json"]).await.assert(0, &[]).json(),
        results("paused")
    );
    for daemon in &daemons {
        assert!(tenants_with(daemon, "leader").await.iter().all(|tenant| tenant == "other"));
    }
    load.stop().await;
    let before_pause = acme.ledger.written();
    tokio::join!(acme.write(3), apex.write_skipped());
    site.run(&reset).await.assert(0, &["now resumes at"]);
    apex.write(3).await;
    site.write_and_deliver([other]).await;
    for daemon in &daemons {
        wait_for_phase(daemon, "paused", 2).await;
        daemon.wait_until_ready().await;
    }
    tokio::join!(stop(&daemons[0]), stop(&daemons[1]));

    // The pause outlasts the reset and a restart. The new feed halts on its exchange's type.
    let broken = site.tenant("broken").await;
    let exchange = format!("{}.wrong", site.prefix);
    site.replace_exchange(&exchange, "fanout").await;
    site.list(&broken).set("feeds.broken.exchange", &*exchange);
    let daemon = site.set("feeds.broken.exchange_type", "headers").config.spawn();
    wait_for_phase(&daemon, "halted", 1).await;
    wait_for_phase(&daemon, "paused", 2).await;
    site.write_and_deliver([other]).await;
    assert_eq!(Vec::from_iter(tenants_with(&daemon, "paused").await), ["acme", "apex"]);
    let status = site.run(&["status", "--json", "--feed", &pattern]).await.assert(0, &[]).json();
    assert_eq!([&status[0]["phase"], &status[1]["phase"]], ["paused"; 2]);
    assert!(site.messages_of(acme).len() <= before_pause);
    assert_eq!(site.messages_of(apex).len(), 3);

    site.replace_exchange(&exchange, "headers").await;
    site.run(&["retry", "broken", "--json"]).await.assert(0, &["retried"]);
    assert_eq!(
        site.run(&["resume", &pattern, "--json"]).await.assert(0, &[]).json(),
        results("resumed")
    );
    wait_for_phase(&daemon, "live", 4).await;
    assert_eq!(site.write_and_deliver([acme, apex, other, &broken]).await, 0);
}
