//! One tenant's trouble holds up no other, and `status --watch` shows it first.

use dispatcher_testkit::{Daemon, Process, Signal, eventually};
use serde_json::{Value, json};

use super::instances::{wait_for_phase, wait_for_probe};
use super::site::{Site, tenant_of};
use crate::program::dispatcherd;

#[tokio::test]
async fn a_poison_commit_and_a_stalled_replay_hold_up_no_other_tenant_and_are_listed_first() {
    let mut site = Site::shared().await;
    let (prefix, amqp) = (site.prefix.clone(), site.rabbit.client().await);
    site.discover().set("discover.tenants.exchange", format!("{prefix}.{{tenant}}"));
    // In the order of their names, the worst would come last.
    let [busy, paused, refused, toxic] = site.tenants(["busy", "paused", "refused", "toxic"]).await;
    for tenant in [&busy, &paused, &refused, &toxic] {
        site.replace_exchange(&format!("{prefix}.{}", tenant.name), "headers").await;
    }
    let full = format!("{prefix}.full");
    amqp.declare_queue_with(&full, json!({ "x-max-length": 10, "x-overflow": "reject-publish" }))
        .await;
    amqp.bind(&full, &format!("{prefix}.refused"), "").await;
    refused.commits.insert_many(refused.ledger.batch(300)).await.unwrap();
    toxic.write_poison().await;

    let daemon = site.config.spawn();
    let (as_json, as_table) = (watch(&daemon, &["--json"]), watch(&daemon, &[]));
    wait_for_phase(&daemon, "halted", 1).await;
    daemon.wait_for_metric("nacked_total", 1.0).await;
    wait_for_phase(&daemon, "live", 2).await;
    assert_eq!(site.write_and_deliver([&busy, &paused]).await, 0);
    let load = busy.load(20);
    site.run(&["pause", paused.database.name()]).await.assert(0, &[]);
    daemon.wait_until_unready("is halted").await;
    wait_for_probe(&daemon, 200, "").await;

    let expected =
        [("toxic", "halted"), ("refused", "stalled"), ("paused", "paused"), ("busy", "live")];
    let rows = eventually("the feeds, worst first", async || {
        let output = as_json.stdout();
        let last = output.split_inclusive('\n').rfind(|line| line.ends_with('\n')).unwrap_or("[]");
        let rows: Vec<Value> = serde_json::from_str(last).unwrap();
        let summary = |row: &Value| json!([tenant_of(row["feed"].as_str().unwrap()), row["phase"]]);
        let is_expected = Value::from_iter(rows.iter().map(summary)) == json!(expected)
            && rows[1]["lag_seconds"].as_f64() > Some(0.0)
            && rows[3]["rate"].as_f64() > Some(0.0);
        if is_expected { Ok(rows) } else { Err(last.to_owned()) }
    })
    .await;
    assert!(rows[0]["error"].as_str().unwrap().contains("cannot publish"), "{}", rows[0]);
    assert!(rows[1]["error"].is_string() && rows[3]["error"].is_null(), "{rows:?}");
    assert!(rows[3]["owner"].as_str().unwrap().ends_with(&format!(":{}", daemon.pid())));
    eventually("the same in a table", async || {
        let output = as_table.stdout();
        let mut lines = output.rsplit("LAST ERROR").next().unwrap().lines().skip(1);
        let is_expected = expected.iter().all(|(tenant, phase)| {
            lines
                .next()
                .is_some_and(|line| line.contains(&format!("_{tenant} ")) && line.contains(phase))
        });
        if is_expected { Ok(()) } else { Err(output) }
    })
    .await;
    as_table.signal(Signal::SIGINT);
    assert!(as_table.wait().await.success());

    load.stop().await;
    assert_eq!(site.assert_delivered([&busy]).await, 0);
    assert_eq!(amqp.count(&full).await, 10);
    amqp.delete_queue(&full).await;
    site.assert_delivered([&refused]).await;
}

fn watch(daemon: &Daemon, flags: &[&str]) -> Process {
    let mut command = dispatcherd(&["status", "--watch", "--config"]);
    Process::spawn(command.arg(daemon.config_file()).args(flags))
}
