//! What a running dispatcherd says about its feeds, and how a test gives it a new config.

use std::collections::BTreeSet;

use dispatcher_testkit::{Daemon, Signal, eventually};

use super::site::tenant_of;

/// Waits until exactly `count` of the instance's feeds are in this phase.
pub(super) async fn wait_for_phase(daemon: &Daemon, phase: &str, count: usize) {
    eventually(&format!("{count} feeds to be {phase}"), async || {
        let now = daemon.metric(&format!("feeds{{phase=\"{phase}\"}}")).await;
        if now == count as f64 { Ok(()) } else { Err(now) }
    })
    .await;
}

/// The tenants whose feeds have a value above 0 in the metric `dispatcher_<name>`.
pub(super) async fn tenants_with(daemon: &Daemon, name: &str) -> BTreeSet<String> {
    let (_, page) = eventually("the metrics", async || daemon.get("/metrics").await).await;
    let start = format!("dispatcher_{name}{{feed=\"");
    let tenant = |line: &str| {
        let (feed, value) = line.strip_prefix(&start)?.split_once("\"} ")?;
        (value.parse::<f64>().unwrap() > 0.0).then(|| tenant_of(feed))
    };
    page.lines().filter_map(tenant).collect()
}

/// Waits until the instances own `count` feeds, within one of each other. Returns their tenants.
pub(super) async fn wait_until_balanced<const N: usize>(
    daemons: [&Daemon; N],
    count: usize,
) -> [BTreeSet<String>; N] {
    eventually(&format!("{N} instances to share {count} feeds"), async || {
        let mut shares = [const { BTreeSet::new() }; N];
        for (share, daemon) in shares.iter_mut().zip(daemons) {
            *share = tenants_with(daemon, "leader").await;
        }
        let sizes = shares.each_ref().map(BTreeSet::len);
        let is_even = sizes.iter().all(|size| (count / N..=count.div_ceil(N)).contains(size));
        let distinct = BTreeSet::from_iter(shares.iter().flatten()).len();
        let is_complete = distinct == count && sizes.iter().sum::<usize>() == count;
        if is_even && is_complete { Ok(shares) } else { Err(sizes) }
    })
    .await
}

/// Waits until `/readyz/instance` has this status and its body holds `text`.
pub(super) async fn wait_for_probe(daemon: &Daemon, status: u16, text: &str) {
    eventually(&format!("/readyz/instance to say {status} {text}"), async || {
        match daemon.get("/readyz/instance").await {
            Ok((got, body)) if got == status && body.contains(text) => Ok(()),
            other => Err(other),
        }
    })
    .await;
}

/// Replaces the config file in one step, as Kubernetes does.
pub(super) fn replace_config(daemon: &Daemon, config: &str) {
    let draft = daemon.config_file().with_extension("new");
    std::fs::write(&draft, config).unwrap();
    std::fs::rename(draft, daemon.config_file()).unwrap();
}

/// Replaces the config file, sends SIGHUP, and waits until the reload is counted.
pub(super) async fn reload(daemon: &Daemon, config: &str) {
    let reloads = daemon.metric("config_reloads_total").await;
    replace_config(daemon, config);
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_metric("config_reloads_total", reloads + 1.0).await;
}

pub(super) async fn stop(daemon: &Daemon) {
    assert_eq!(daemon.terminate().await.code(), Some(0));
}
