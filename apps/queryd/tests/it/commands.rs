use std::process::Command;

use bson::doc;
use dispatcher_testkit::{Daemon, Mongo, MongoOptions, Process, Rabbit, Signal};
use serde_json::Value;

use crate::{QUERYD, site, site_on};

pub(crate) fn queryd(daemon: &Daemon, arguments: &[&str]) -> Process {
    let mut command = Command::new(QUERYD);
    Process::spawn(command.env_clear().args(arguments).arg("--config").arg(daemon.config_file()))
}

pub(crate) async fn output(daemon: &Daemon, arguments: &[&str]) -> String {
    let process = queryd(daemon, arguments);
    assert!(process.wait().await.success(), "{}", process.output());
    process.stdout()
}

#[tokio::test]
async fn watch_prints_each_result_and_list_shows_its_query_until_it_is_interrupted() {
    let site = site().await;
    let (daemon, namespace) = (site.start().await, format!("{}.orders", site.database.name()));
    let arguments =
        ["watch", &namespace, r#"{"n":{"$gt":1}}"#, "--sort", r#"{"n":-1}"#, "--limit=1"];
    let watch = queryd(&daemon, &arguments);
    watch.wait_for_output("[]\n").await;
    let documents = (1..=3).map(|n| doc! { "_id": n, "n": n });
    site.collection("orders").insert_many(documents).await.unwrap();
    watch.wait_for_output("[{\"_id\":3,\"n\":3}]\n").await;

    let table = output(&daemon, &["list"]).await;
    assert!(table.contains(&namespace) && table.contains(arguments[2]), "{table}");
    let listed: Value = serde_json::from_str(&output(&daemon, &["list", "--json"]).await).unwrap();
    assert!(listed[0]["request"]["limit"] == 1 && listed[0]["expires_at"].is_string(), "{listed}");
    assert!(listed[0]["private"] == true && !listed.to_string().contains("reply_key"), "{listed}");

    watch.signal(Signal::SIGINT);
    assert!(watch.wait().await.success());
    assert!(daemon.terminate().await.success());
    assert_eq!(output(&daemon, &["list"]).await, "no queries are registered\n");
}

#[tokio::test]
async fn watch_fails_with_the_reason_for_a_refusal() {
    let daemon = site().await.start().await;
    let watch = queryd(&daemon, &["watch", "payroll.salaries"]);
    assert_eq!(watch.wait().await.code(), Some(1));
    assert!(watch.stderr().contains("--allow"), "{}", watch.stderr());
    for arguments in [&["watch", "orders"][..], &["watch", "shop.orders", "{status: 1}"]] {
        assert_eq!(queryd(&daemon, arguments).wait().await.code(), Some(2));
    }
}

#[tokio::test]
async fn bad_config_exits_2_and_names_the_key() {
    let site = site().await;
    for (key, value, words) in [
        ("queries.allow", "", "--allow"),
        ("queries.allow", "shop", "database.collection"),
        ("queries.alow", "shop.*", "queries.allow"),
        ("queries.feed", "inner", "embedded, external"),
        ("limits.max_run_time", "0s", "limits.max_run_time"),
        ("limits.max_result_size", "1GiB", "limits.max_result_size"),
        ("limits.max_total_result_size", "lots", "limits.max_total_result_size"),
        ("registry.state_collection", "cqcoll", "registry.state_collection"),
        ("topology.reply_exchange", &"x".repeat(256), "255 bytes"),
        ("topology.remove_queue", &site.name("cq.register.queue"), "used twice"),
    ] {
        let daemon = site.clone().set(key, value).spawn();
        assert_eq!(daemon.wait().await.code(), Some(2), "{key}");
        assert!(daemon.stderr().contains(words), "{}", daemon.stderr());
    }
}

#[tokio::test]
async fn a_standalone_server_gets_the_fix_and_an_absent_one_is_waited_for() {
    let (standalone, rabbit) =
        (Mongo::start(MongoOptions::new().standalone()).await, Rabbit::shared().await);
    let daemon = site_on(&standalone, rabbit).await.spawn();
    assert_eq!(daemon.wait().await.code(), Some(1));
    assert!(daemon.stderr().contains("--replSet"), "{}", daemon.stderr());

    let proxy = rabbit.proxy();
    proxy.refuse();
    let daemon = site().await.set("rabbitmq.uri", rabbit.uri_via(&proxy)).spawn();
    daemon.wait_until_unready("queryd is connecting: ").await;
    proxy.heal();
    daemon.wait_until_leading().await;
    let shown = output(&daemon, &["config"]).await + &daemon.output();
    assert!(shown.contains("rabbitmq.uri") && !shown.contains("guest:guest"), "{shown}");
}
