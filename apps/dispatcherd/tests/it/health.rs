//! `/healthz`, `/readyz`, `/metrics` and the log.

use std::process::Command;
use std::time::{Duration, Instant};

use dispatcher_testkit::{
    Commit, Daemon, Feed, Ledger, Mongo, MongoOptions, Process, Rabbit, RabbitOptions, Scratch,
    eventually, eventually_within,
};
use mongodb::options::WriteConcern;
use serde_json::Value;
use tokio::net::TcpStream;

use crate::program::{DISPATCHERD, run, shared_feed};

async fn assert_trouble_shows_in_time(daemon: &Daemon) {
    eventually_within(Duration::from_secs(15), "the trouble to show", async || {
        daemon.readiness().await.is_err()
    })
    .await;
    assert_eq!(daemon.get("/healthz").await.unwrap().0, 200);
}

#[tokio::test]
async fn the_metrics_count_what_happened() {
    let (mut feed, rabbit) = shared_feed().await;
    let (daemon, ledger) = (feed.set("feed.on_unroutable", "warn").start().await, Ledger::new(2));
    ledger.write(&feed.commits, 5).await;
    daemon.wait_for_metric("published_total", 5.0).await;
    rabbit.client().await.delete_queue(&feed.queue).await;
    ledger.write(&feed.commits, 2).await;
    daemon.wait_for_metric("published_total", 7.0).await;

    let page = daemon.get("/metrics").await.unwrap().1;
    for (name, value) in [
        ("published_total", 7.0),
        ("unroutable_total", 2.0),
        ("nacked_total", 0.0),
        ("quarantined_total", 0.0),
        ("replays_total", 0.0),
        ("in_flight", 0.0),
        ("leader", 1.0),
        ("delivery_seconds_count", 7.0),
    ] {
        assert_eq!(daemon.metric(name).await, value, "{name} in {page}");
    }
    assert!(page.contains("dispatcher_published_total{feed=\"default\"} 7"), "{page}");
    let unbounded = page.lines().find(|line| line.contains("le=\"+Inf\"")).unwrap();
    assert!(unbounded.ends_with(" 7"), "{page}");
    assert_eq!(daemon.stderr().matches("matched no queue").count(), 1);
}

#[tokio::test]
async fn a_quiet_feed_shows_no_lag_and_keeps_saving() {
    let (feed, _) = shared_feed().await;
    let daemon = feed.start().await;
    let (first, started) = (feed.checkpoint().await, Instant::now());

    eventually("an idle save, seconds later", async || {
        let lag = daemon.metric("lag_seconds").await;
        assert!(lag < 5.0, "a lag of {lag} s");
        let saved_again = feed.checkpoint().await.get("updatedAt") != first.get("updatedAt");
        saved_again && started.elapsed() > Duration::from_secs(8)
    })
    .await;
    eventually("no lag at all", async || daemon.metric("lag_seconds").await == 0.0).await;
}

#[tokio::test]
async fn a_standby_is_ready_and_does_not_lead() {
    let (mut feed, _) = shared_feed().await;
    let _owner = feed.set("lease.ttl", "60s").start().await;
    let standby = feed.spawn();
    standby.wait_until_ready().await;
    assert_eq!(standby.metric("leader").await, 0.0);
}

#[tokio::test]
async fn a_blocked_broker_shows_within_15_seconds() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let feed = Feed::create(DISPATCHERD, Mongo::shared().await, &rabbit).await;
    let (daemon, ledger) = (feed.start().await, Ledger::new(5));
    rabbit.alarm(true).await;

    ledger.write(&feed.commits, 20).await;

    assert_trouble_shows_in_time(&daemon).await;
    daemon.wait_until_unready("alarm").await;
    daemon.wait_for_metric("lag_seconds", 5.0).await;
    rabbit.alarm(false).await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    daemon.wait_until_ready().await;
}

#[tokio::test]
async fn a_replica_set_with_no_majority_shows_within_15_seconds() {
    let (mongo, rabbit) =
        tokio::join!(Mongo::start(MongoOptions::new().arbiter()), Rabbit::shared());
    let feed = Feed::create(DISPATCHERD, &mongo, rabbit).await;
    let (daemon, ledger) = (feed.start().await, Ledger::new(1));
    mongo.freeze_node(1).await;

    let insert = feed.commits.insert_many(ledger.batch(3));
    insert.write_concern(WriteConcern::nodes(1)).await.unwrap();

    assert_trouble_shows_in_time(&daemon).await;
    assert_eq!(daemon.metric("published_total").await, 0.0);
    run(&feed, &["check"]).await.assert(1, &["no majority", "rs.status()"]);
    mongo.thaw_node(1).await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    daemon.wait_until_ready().await;
}

#[tokio::test]
async fn users_text_forges_no_log_line_and_no_label() {
    let name = Value::from("a\"} 1\nforged{feed=\"\\b");
    for format in ["text", "json"] {
        let (mut feed, _) = shared_feed().await;
        feed.set("log.format", format).set(&format!("feeds.{name}.on_poison"), "quarantine");
        let daemon = feed.start().await;
        let id = format!("x\nforged\r\u{1b}[2J{}", "x".repeat(300));

        feed.commits.insert_one(Commit::new("s\nforged", 0).set("id", id).build()).await.unwrap();

        daemon.wait_for_output("passed over a poison record").await;
        let (log, page) = (daemon.stderr(), daemon.get("/metrics").await.unwrap().1);
        assert!(log.contains("forged") && !log.contains(['\r', '\u{1b}']), "{log}");
        assert!(
            page.contains(r#"dispatcher_leader{feed="a\"} 1\nforged{feed=\"\\b"} 1"#),
            "{page}"
        );
        assert!(!log.contains("\nforged") && !page.contains("\nforged"), "{log}{page}");
        for line in log.lines().filter(|_| format == "json") {
            let line: Value = line.parse().unwrap_or_else(|_| panic!("not JSON: {line}"));
            assert!(line["level"].is_string() && line["message"].is_string(), "{line}");
        }
    }
}

/// Asserts that the log has each of `secrets`, and that no page has.
async fn assert_only_logged(daemon: &Daemon, secrets: &[&str]) {
    let pages = [daemon.get("/readyz").await.unwrap().1, daemon.get("/metrics").await.unwrap().1];
    for secret in secrets {
        daemon.wait_for_output(secret).await;
        assert!(pages.iter().all(|page| !page.contains(secret)), "{secret} is in {pages:?}");
    }
}

#[tokio::test]
async fn the_pages_give_the_kind_of_a_halt_and_no_id() {
    let (mut feed, _) = shared_feed().await;
    feed.set("feeds.small.max_message_size", "1KiB").set("feeds.other.checkpoint_key", "other");
    let daemon = feed.start().await;

    let commit = Commit::new("patient-ann@example.com", 0).set("id", "visit-17").size(5000);
    feed.commits.insert_one(commit.build()).await.unwrap();

    daemon.wait_until_unready("feed \"small\" is halted").await;
    assert_only_logged(&daemon, &["patient-ann", "visit-17", "ObjectId"]).await;
    daemon.wait_until_unready("a record cannot be published").await;
}

#[tokio::test]
async fn the_pages_give_the_kind_of_an_outage_and_no_login_or_address() {
    let (mut feed, rabbit) = shared_feed().await;
    let broker = rabbit.address();
    let daemon =
        feed.set("rabbitmq.uri", format!("amqp://billing_svc:wrong@{broker}/prod-eu")).spawn();
    daemon.wait_until_unready("connecting: cannot").await;
    assert_only_logged(&daemon, &["billing_svc", &broker, "prod-eu"]).await;
    daemon.wait_until_unready("cannot log in to the broker").await;

    let mongo = Mongo::shared().await;
    let proxy = mongo.proxy();
    proxy.refuse();
    let daemon = feed.set("mongodb.uri", mongo.uri_via(&proxy)).spawn();
    daemon.wait_until_unready("cannot reach MongoDB").await;
    assert_only_logged(&daemon, &[&proxy.address()]).await;
}

#[tokio::test]
async fn idle_clients_do_not_keep_a_probe_out() {
    let (feed, _) = shared_feed().await;
    let daemon = feed.start().await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(TcpStream::connect(daemon.http_address()).await.unwrap());
    }
    assert_eq!(daemon.get("/healthz").await.unwrap().0, 200);
    assert_eq!(daemon.get("/").await.unwrap().0, 404);
}

#[tokio::test]
async fn a_log_that_nobody_reads_stops_neither_delivery_nor_the_exit() {
    let (mut feed, rabbit) = shared_feed().await;
    let (ledger, folder) = (Ledger::new(500), Scratch::new("log"));
    feed.commits.insert_many(ledger.batch(9000)).await.unwrap();
    // Each line holds the feed's name, so these lines overflow both the pipe and the queue.
    feed.set(&format!("feeds.{}.start", "n".repeat(500)), "beginning");
    folder.write("dispatcher.toml", feed.config());
    let shell = |script| {
        let mut shell = Command::new("sh");
        shell.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        shell.env("RUST_LOG", "debug").current_dir(folder.path());
        Process::spawn(shell.args(["-c", script, DISPATCHERD]))
    };
    let daemon = shell(r#"mkfifo log && exec "$0" --config dispatcher.toml 2<>log"#);
    let consumer = rabbit.consume(&feed.queue);

    ledger.assert_delivered(&consumer).await;

    shell("exec cat log").wait_for_output("log lines were dropped").await;
    feed.commits.insert_many(ledger.batch(500)).await.unwrap();
    ledger.assert_delivered(&consumer).await;
    assert!(daemon.terminate().await.success());
}
