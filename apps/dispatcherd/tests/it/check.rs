//! `check` and `status`.

use std::time::{Duration, SystemTime};

use bson::doc;
use dispatcher_testkit::{Commit, Feed, Ledger, Mongo, MongoOptions, Rabbit, eventually, unique};
use serde_json::{Value, json};

use crate::program::{DISPATCHERD, Ran, run, shared_feed};

/// The result of each check, by its name.
fn results(ran: &Ran) -> Value {
    let result =
        |line: &Value| (line["check"].as_str().unwrap().to_owned(), line["result"].clone());
    ran.json()["checks"].as_array().unwrap().iter().map(result).collect()
}

async fn status(feed: &Feed) -> Value {
    run(feed, &["status", "--json"]).await.assert(0, &[]).json()[0].take()
}

#[tokio::test]
async fn a_sound_setup_passes_in_both_modes_and_is_left_unchanged() {
    let (mut feed, rabbit) = shared_feed().await;
    let exchange = unique("missing");
    feed.set("feed.exchange", &*exchange);
    for mode in ["changeStream", "oplog"] {
        let ran = run(&feed, &["check", "--json", "--watch-mode", mode]).await;
        let expected = json!({
            "config": "ok", "mongodb": "ok", "oplog window": "ok", "rabbitmq": "ok",
            "privileges": "ok", "source": "ok", "indexes": "ok", "checkpoint": "ok",
            "exchange": "warn",
        });
        assert_eq!(results(ran.assert(0, &["\"passed\": true"])), expected);
    }
    assert_eq!(feed.database.list_collection_names().await.unwrap(), [feed.commits.name()]);
    assert!(!rabbit.client().await.exchange_exists(&exchange).await);
}

#[tokio::test]
async fn each_fault_gets_a_line_with_its_fix() {
    let (mut feed, _) = shared_feed().await;
    feed.commits.drop_index("token_1").await.unwrap();
    let newer = doc! { "_id": "dispatcher_resume", "dispatcherd": { "format": 3 } };
    feed.checkpoints().insert_one(newer).await.unwrap();
    feed.set("feed.exchange", unique("missing")).set("feed.declare_exchange", false);

    let fixes = ["createIndex", "newer release", "declare_exchange = true", "3 checks failed"];
    run(&feed, &["check"]).await.assert(1, &fixes);
    run(&feed, &["status"]).await.assert(1, &["unknown", "format 3"]);
    let misspelt = run(&feed, &["check", "--collection", "tw_master_commit"]).await;
    misspelt.assert(1, &["WARN  default  collection", "tw_master_commits"]);
}

#[tokio::test]
async fn servers_that_refuse_and_a_bad_config_fail_the_check() {
    let (mut feed, rabbit) = shared_feed().await;
    let mongo = Mongo::shared().await;
    let (database, broker) = (mongo.proxy(), rabbit.proxy());
    database.refuse();
    broker.refuse();
    feed.set("mongodb.uri", mongo.uri_via(&database)).set("rabbitmq.uri", rabbit.uri_via(&broker));

    let ran = run(&feed, &["check", "--json"]).await;
    let expected = json!({ "config": "ok", "mongodb": "fail", "rabbitmq": "fail" });
    assert_eq!(results(ran.assert(1, &[&database.address(), &broker.address()])), expected);
    let ran = run(&feed, &["check", "--json", "--watch-mode", "poll"]).await;
    assert_eq!(results(ran.assert(2, &[])), json!({ "config": "fail" }));
}

#[tokio::test]
async fn status_follows_a_feed_from_new_to_live_to_behind() {
    let (mut feed, _) = shared_feed().await;
    assert_eq!(status(&feed).await["phase"], "new");

    let daemon = feed.set("lease.ttl", "60s").start().await;
    Ledger::new(1).write(&feed.commits, 3).await;
    let live = eventually("no lag", async || {
        Some(status(&feed).await).filter(|status| status["lag_seconds"] == 0)
    })
    .await;
    assert_eq!(json!([live["phase"], live["quarantined"]]), json!(["live", 0]));
    assert!(live["owner"].as_str().unwrap().ends_with(&format!(":{}", daemon.pid())), "{live}");
    assert!(live["oplog_headroom_seconds"].is_u64() && live["position"].is_string(), "{live}");

    daemon.terminate().await;
    feed.set("rabbitmq.uri", "");
    let stopped = status(&feed).await;
    assert_eq!(json!([stopped["phase"], stopped["owner"]]), json!(["stopped", null]));
    // A slow writer's clock must not pass for lag.
    let dated = Commit::new("late", 0).at(SystemTime::now() - Duration::from_secs(86_400));
    feed.commits.insert_one(dated.build()).await.unwrap();
    let lag = eventually("the lag to grow", async || {
        status(&feed).await["lag_seconds"].as_u64().filter(|lag| *lag >= 2)
    });
    assert!(lag.await < 3600);
    run(&feed, &["status"]).await.assert(0, &["OPLOG HEADROOM", "default  -      stopped"]);
}

#[tokio::test]
async fn a_position_that_fell_off_the_oplog_is_reported() {
    let mongo = Mongo::start(MongoOptions::new().small_oplog()).await;
    let feed = Feed::create(DISPATCHERD, &mongo, Rabbit::shared().await).await;
    feed.start().await.terminate().await;

    mongo.roll_oplog().await;

    let lost = status(&feed).await;
    assert_eq!(json!([lost["phase"], lost["oplog_headroom_seconds"]]), json!(["lost", 0]));
    run(&feed, &["check"]).await.assert(0, &["its position is lost"]);
}

#[tokio::test]
async fn a_sharded_cluster_passes_with_change_streams_only() {
    let mongo = Mongo::start(MongoOptions::new().sharded()).await;
    let feed = Feed::create(DISPATCHERD, &mongo, Rabbit::shared().await).await;
    let _daemon = feed.start().await;

    run(&feed, &["check"]).await.assert(0, &["a sharded cluster", "resumes at"]);
    run(&feed, &["check", "--watch-mode=oplog"]).await.assert(1, &["changeStream"]);
    assert!(status(&feed).await["oplog_headroom_seconds"].is_null());
}
