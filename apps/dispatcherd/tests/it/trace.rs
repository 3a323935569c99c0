//! `trace`.

use std::time::{Duration, SystemTime};

use bson::{Binary, doc, oid::ObjectId, spec::BinarySubtype};
use dispatcher_testkit::{Commit, Feed, Mongo, MongoOptions, Rabbit, eventually};
use mongodb::options::WriteConcern;
use serde_json::{Value, json};

use crate::program::{DISPATCHERD, run, shared_feed};

fn commit(id: &str) -> Commit {
    Commit::new(id, 0).set("id", id)
}

/// The only record that is found, after a run that ends with `status`.
async fn traced(feed: &Feed, id: &str, status: i32) -> Value {
    let report =
        run(feed, &["trace", id, "--json", "--timeout=100"]).await.assert(status, &[]).json();
    assert_eq!(report["found"].as_array().unwrap().len(), 1, "{report}");
    report["found"][0].clone()
}

async fn the_checkpoint_decides_whatever_the_writers_clock_says(mut feed: Feed, mode: &str) {
    let amqp = Rabbit::shared().await.client().await;
    let year = Duration::from_secs(365 * 86_400);
    let daemon = feed.set("feed.watch_mode", mode).start().await;
    feed.commits.insert_one(commit("ahead").at(SystemTime::now() + year).build()).await.unwrap();
    assert_eq!(amqp.next(&feed.queue).await.id(), "ahead");
    daemon.terminate().await;
    // One transaction gives its commits one time, and the wanted commit is the last.
    let mut session = feed.database.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let behind = ["a", "b", "behind"].map(|id| commit(id).at(SystemTime::now() - year).build());
    feed.commits.insert_many(behind).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();

    let (ahead, behind) = (traced(&feed, "ahead", 0).await, traced(&feed, "behind", 1).await);

    assert_eq!((&ahead["state"], &ahead["passed"]), (&json!("passed"), &json!(true)));
    assert_eq!((&behind["state"], &behind["passed"]), (&json!("pending"), &json!(false)));
    assert_eq!((&behind["stored"], &behind["quarantined"]), (&json!(true), &Value::Null));
    assert_eq!(amqp.count(&feed.queue).await, 0);
}

#[tokio::test]
async fn a_commit_is_passed_or_pending_in_a_change_stream() {
    let feed = shared_feed().await.0;
    the_checkpoint_decides_whatever_the_writers_clock_says(feed, "changeStream").await;
}

#[tokio::test]
async fn a_commit_is_passed_or_pending_in_the_oplog() {
    the_checkpoint_decides_whatever_the_writers_clock_says(shared_feed().await.0, "oplog").await;
}

#[tokio::test]
async fn a_commit_is_passed_or_pending_in_a_sharded_cluster() {
    let mongo = Mongo::start(MongoOptions::new().sharded()).await;
    let feed = Feed::create(DISPATCHERD, &mongo, Rabbit::shared().await).await;
    the_checkpoint_decides_whatever_the_writers_clock_says(feed, "changeStream").await;
}

#[tokio::test]
async fn a_commit_that_no_majority_has_is_not_taken_for_passed() {
    let mongo = Mongo::start(MongoOptions::new().arbiter()).await;
    let feed = Feed::create(DISPATCHERD, &mongo, Rabbit::shared().await).await;
    run(&feed, &["checkpoint", "reset", "--to=now"]).await.assert(0, &[]);
    mongo.kill_node(1 - mongo.primary().await).await;
    let insert = feed.commits.insert_one(commit("c1").build());
    insert.write_concern(WriteConcern::nodes(1)).await.unwrap();

    let record = traced(&feed, "c1", 1).await;

    assert_eq!((&record["state"], &record["stored"]), (&json!("unknown"), &json!(true)));
    assert!(record["reason"].as_str().unwrap().contains("majority"), "{record}");
}

#[tokio::test]
async fn the_traced_messages_are_those_that_the_broker_gets() {
    let (mut feed, rabbit) = shared_feed().await;
    let amqp = rabbit.client().await;
    let exchange = dispatcher_testkit::unique("events");
    amqp.declare_exchange(&exchange, "topic").await;
    amqp.bind(&feed.queue, &exchange, "#").await;
    feed.set("feed.publish", "events").set("feed.exchange", exchange).set("feed.tenant", "acme");
    let daemon = feed.start().await;
    let events = vec![doc! { "type": "order.placed" }, doc! { "type": "order.paid", "n": "\n" }];
    feed.commits.insert_one(commit("c1").set("events", events).build()).await.unwrap();
    let arrived = [amqp.next(&feed.queue).await, amqp.next(&feed.queue).await];
    daemon.terminate().await;

    let record = traced(&feed, arrived[1].id(), 0).await;

    let expected = arrived.map(|message| {
        json!({
            "exchange": message.exchange,
            "routing_key": message.routing_key,
            "message_id": message.id(),
            "type": message.properties.message_type(),
            "content_type": message.properties.content_type(),
            "correlation_id": null,
            "random_correlation_id": message.properties.correlation_id().is_some(),
            "headers": message.headers(),
            "body": message.text(),
        })
    });
    assert_eq!((&record["id"], &record["messages"]), (&json!("c1"), &json!(expected)));
    let texts = ["passed       yes", "order.paid", "tenant = \"acme\"", "Searched 1 feed."];
    run(&feed, &["trace", "c1"]).await.assert(0, &texts);
}

#[tokio::test]
async fn a_feed_with_no_checkpoint_or_with_a_scan_to_make_has_not_passed_its_commits() {
    let (feed, _) = shared_feed().await;
    let day = |n: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * n);
    let commits = [commit("old").at(day(1)).build(), commit("new").at(day(3)).build()];
    feed.commits.insert_many(commits).await.unwrap();
    assert_eq!(traced(&feed, "old", 1).await["reason"], "the feed has no checkpoint yet");
    assert_eq!(feed.database.list_collection_names().await.unwrap(), [feed.commits.name()]);

    run(&feed, &["checkpoint", "reset", "--to=1970-01-03T00:00:00Z"]).await.assert(0, &[]);
    feed.commits.insert_one(commit("later").at(day(1)).build()).await.unwrap();

    assert_eq!(traced(&feed, "old", 0).await["state"], "passed");
    assert_eq!(traced(&feed, "new", 1).await["state"], "pending");
    assert_eq!(traced(&feed, "later", 1).await["state"], "pending");
}

#[tokio::test]
async fn a_lost_position_or_a_refused_checkpoint_gives_unknown_with_the_reason() {
    let mongo = Mongo::start(MongoOptions::new().small_oplog()).await;
    let mut feed = Feed::create(DISPATCHERD, &mongo, Rabbit::shared().await).await;
    feed.start().await.terminate().await;
    feed.commits.insert_one(commit("c1").build()).await.unwrap();
    mongo.roll_oplog().await;

    let lost = traced(&feed, "c1", 1).await;
    let refused = traced(feed.set("feed.exchange", "another"), "c1", 1).await;

    for (record, reason) in [(lost, "position is lost"), (refused, "belongs to the feed")] {
        assert_eq!((&record["state"], &record["passed"]), (&json!("unknown"), &Value::Null));
        assert!(record["reason"].as_str().unwrap().contains(reason), "{record}");
    }
}

#[tokio::test]
async fn a_search_that_runs_out_of_time_gives_unknown() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let feed = Feed::create(DISPATCHERD, &mongo, Rabbit::shared().await).await;
    feed.commits.insert_one(commit("c1").build()).await.unwrap();
    run(&feed, &["checkpoint", "reset", "--to=now"]).await.assert(0, &[]);
    let data = doc! { "failCommands": ["getMore"], "blockConnection": true, "blockTimeMS": 12_000 };
    mongo
        .admin(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": data })
        .await;

    let ran = run(&feed, &["trace", "c1", "--timeout=5"]).await;

    ran.assert(1, &["unknown: the time limit of 5s ran out", "raise --timeout"]);
}

#[tokio::test]
async fn a_quarantined_commit_is_reported_even_after_it_is_deleted() {
    let (mut feed, _) = shared_feed().await;
    feed.set("feed.on_poison", "quarantine").set("feed.max_message_size", "4KiB");
    let daemon = feed.start().await;
    let large = ["kept", "deleted", "dropped"].map(|id| commit(id).size(9000).build());
    feed.commits.insert_many(large).await.unwrap();
    daemon.wait_for_metric("quarantined_total", 3.0).await;
    daemon.terminate().await;
    feed.commits.delete_one(doc! { "id": "deleted" }).await.unwrap();
    run(&feed, &["quarantine", "drop", "dropped"]).await.assert(0, &[]);

    for (id, state, stored) in [
        ("kept", "quarantined", true),
        ("deleted", "quarantined", false),
        ("dropped", "poison", true),
    ] {
        let record = traced(&feed, id, 1).await;
        assert_eq!((&record["state"], &record["stored"]), (&json!(state), &json!(stored)));
        assert_eq!((&record["passed"], &record["messages"]), (&json!(true), &Value::Null));
        assert!(record.to_string().contains("the limit is 4096"), "{record}");
    }
}

#[tokio::test]
async fn an_outbox_document_is_traced_as_it_was_inserted_until_it_is_delivered_and_deleted() {
    let (mut feed, rabbit) = shared_feed().await;
    feed.commits = feed.database.collection("outbox");
    feed.database.create_collection("outbox").await.unwrap();
    feed.set("feed.collection", "outbox").make_outbox(rabbit, "delete").await;
    feed.start().await.terminate().await;
    let (id, bytes) =
        (ObjectId::new(), Binary { subtype: BinarySubtype::Generic, bytes: vec![255] });
    let events = [doc! { "_id": id, "payload": "first" }, doc! { "_id": 7, "payload": bytes }];
    feed.commits.insert_many(events).await.unwrap();
    let change = doc! { "$set": { "payload": "changed" } };
    feed.commits.update_one(doc! { "_id": id }, change).await.unwrap();
    feed.commits.delete_one(doc! { "_id": 7 }).await.unwrap();

    assert_eq!(traced(&feed, &id.to_hex(), 1).await["messages"][0]["body"], "first");
    let deleted = traced(&feed, "7", 1).await;
    assert_eq!((&deleted["state"], &deleted["stored"]), (&json!("pending"), &json!(false)));
    assert_eq!(deleted["messages"][0]["body_base64"], "/w==");

    let (daemon, amqp) = (feed.start().await, rabbit.client().await);
    eventually("both messages", async || amqp.count(&feed.queue).await == 2).await;
    daemon.terminate().await;
    run(&feed, &["trace", &id.to_hex()]).await.assert(1, &["found nothing", "after_delivery"]);
}

#[tokio::test]
async fn every_feed_is_searched_and_those_that_hold_the_id_are_reported() {
    let ((mut all, _), (other, _)) = tokio::join!(shared_feed(), shared_feed());
    for number in 0..998 {
        all.set(
            &format!("feeds.empty{number}.database"),
            format!("{}_{number}", other.database.name()),
        );
    }
    for (name, feed) in [("a", all.clone()), ("b", other.clone())] {
        feed.commits.insert_many([commit(name).build(), commit("both").build()]).await.unwrap();
        all.set(&format!("feeds.{name}.database"), feed.database.name());
    }
    all.set("feeds.live.publish", "changes").set("feeds.live.checkpoint_key", "live");

    for (id, feeds) in [("b", json!(["b"])), ("both", json!(["a", "b"])), ("none", json!([]))] {
        let report =
            run(&all, &["trace", id, "--json", "--timeout=100"]).await.assert(1, &[]).json();
        let found = report["found"].as_array().unwrap().iter().map(|record| record["feed"].clone());
        assert_eq!(Value::from_iter(found), feeds);
        assert_eq!((&report["searched"], &report["not_searched"]), (&json!(1000), &json!([])));
        assert_eq!(report["feeds_of_changes"], json!(["live"]));
    }
    run(&all, &["trace", "a", "--feed=live"])
        .await
        .assert(2, &["a feed of changes stores nothing"]);

    let twins = (0..17).map(|_| doc! { "id": "a" });
    other.database.collection("twins").insert_many(twins).await.unwrap();
    all.set("feeds.b.collection", "twins");
    let texts = ["yes, in", "NOT SEARCHED", "1 feed could not be searched", "more than 16 commits"];
    run(&all, &["trace", "a", "--timeout=100"]).await.assert(1, &texts);
}

#[tokio::test]
async fn an_id_is_never_read_as_a_query() {
    let (feed, _) = shared_feed().await;
    let query = r#"{"$ne":null}"#;
    let listed = Commit::new("s", 0).set("id", vec!["x", "y"]);
    feed.commits.insert_many([commit("c1").build(), listed.build()]).await.unwrap();

    for id in [query, r#"{"$regex":"."}"#, "/./", "$id", "null", "x", "C1"] {
        run(&feed, &["trace", id]).await.assert(1, &["found nothing"]);
    }

    feed.commits.insert_one(commit(query).build()).await.unwrap();
    assert_eq!(traced(&feed, query, 1).await["id"], query);
}
