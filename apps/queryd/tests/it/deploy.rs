//! The files in deploy/ and the reference, against what the program really has.

use std::process::Command;

use dispatcher_testkit::{Process, Reference, Scratch};

use crate::{QUERYD, site};

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{}/../../deploy/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[tokio::test]
async fn the_alerts_and_the_dashboard_use_only_metrics_that_exist() {
    let (_, page) = site().await.start().await.get("/metrics").await.unwrap();
    for text in ["prometheus/alerts.yml", "grafana/dashboard.json"].map(read) {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        let used: Vec<_> = words.filter(|word| word.starts_with("queryd_")).collect();
        assert!(!used.is_empty());
        for name in used {
            assert!(page.contains(&format!("\n{name} ")), "no {name} in {page}");
        }
    }
}

#[tokio::test]
async fn the_sample_and_the_kubernetes_config_are_sound() {
    let (sample, manifest) = (read("queryd.toml"), read("kubernetes/queryd.yaml"));
    let uncommented = sample.replace("\n# ", "\n## ").replace("\n#", "\n");
    let embedded = manifest.split("---").next().unwrap().split_once("queryd.toml: |").unwrap().1;
    for config in [&sample, &uncommented, embedded] {
        let folder = Scratch::new("config");
        let mut command = Command::new(QUERYD);
        command.env_clear().env("QUERYD_CONFIG", folder.write("queryd.toml", config));
        command.args(["config", "--mongodb-uri=mongodb://127.0.0.1"]);
        let process = Process::spawn(command.arg("--rabbitmq-uri=amqp://127.0.0.1"));
        assert!(process.wait().await.success(), "{}", process.output());
        assert!(process.stdout().contains("shop.*"));
    }
}

#[tokio::test]
async fn the_reference_has_every_key_command_flag_and_metric() {
    let (_, page) = site().await.start().await.get("/metrics").await.unwrap();
    let reference = Reference::read(&["queryd.md", "metrics.md"]);
    let own = Reference::read(&["queryd.md"]);
    let missing =
        [own.missing_keys(QUERYD), own.missing_arguments(QUERYD), reference.missing_metrics(&page)];
    assert_eq!(missing.concat(), [""; 0]);
}
