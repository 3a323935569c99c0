//! The files in deploy/ and the docs, against what the program really has.

use std::collections::BTreeSet;

use regex::Regex;

use crate::program::{shared_feed, with_config};

pub(crate) fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The first group of each match.
fn all(pattern: &str, text: &str) -> BTreeSet<String> {
    let found: BTreeSet<_> = Regex::new(pattern)
        .unwrap()
        .captures_iter(text)
        .map(|groups| groups[1].to_owned())
        .collect();
    assert!(!found.is_empty(), "nothing matches {pattern}");
    found
}

#[tokio::test]
async fn the_alerts_and_the_dashboard_use_only_metrics_that_exist() {
    let (feed, _) = shared_feed().await;
    let (_, page) = feed.start().await.get("/metrics").await.unwrap();
    let served = all(r"(?m)^(dispatcher_\w+)[{ ]", &page);

    let dashboard = read("deploy/grafana/dashboard.json");
    dashboard.parse::<serde_json::Value>().unwrap();
    for text in [dashboard, read("deploy/prometheus/alerts.yml")] {
        let used = all(r"\b(dispatcher_\w+)", &text);
        assert!(used.is_subset(&served), "{:?}", used.difference(&served));
    }
}

#[test]
fn the_docs_explain_every_alert() {
    let manual = read("docs/reference/metrics.md");
    for alert in all(r"alert: (\w+)", &read("deploy/prometheus/alerts.yml")) {
        assert!(manual.contains(&format!("`{alert}`")), "docs/reference/metrics.md lacks {alert}");
    }
}

#[tokio::test]
async fn the_sample_config_is_sound_with_or_without_its_commented_keys() {
    let sample = read("deploy/dispatcher.toml");
    with_config(&sample, &["config"]).await.assert(0, &[]);

    let full = Regex::new(r"(?m)^#(\S)").unwrap().replace_all(&sample, "$1");
    // `config` prints nothing if a key is unknown, and then fails on the files that do not exist.
    assert!(with_config(&*full, &["config", "--json"]).await.json().is_array());

    let sound = Regex::new(r"(?m)^\w+_file = .*").unwrap().replace_all(&full, "");
    let sound = sound.replace("publish = \"commits\"", "publish = \"events\"");
    with_config(sound, &["config"]).await.assert(0, &["feeds.acme.tenant"]);
}

#[tokio::test]
async fn the_kubernetes_config_is_sound() {
    let manifest = read("deploy/kubernetes/dispatcherd.yaml");
    let config = all(r"(?s)dispatcher\.toml: \|(.*?)---", &manifest).pop_first().unwrap();
    let args = ["config", "--mongodb-uri=mongodb://127.0.0.1", "--rabbitmq-uri=amqp://127.0.0.1"];
    with_config(config, &args).await.assert(0, &["mongodb.uri_file", "feed.exchange"]);
}
