//! The commands on an outbox, and the mistakes in its config.

use bson::doc;
use dispatcher_testkit::{Ledger, Mongo, Rabbit, Scratch};

use super::{order_by, shared_outbox, stored, write};
use crate::delivery::{assert_halts, insert_many};
use crate::program::{dispatcherd, finish, run, with_config};

#[tokio::test]
async fn init_finds_the_outbox_and_asks_for_no_index() {
    let (feed, rabbit) = shared_outbox("keep").await;
    let (folder, uri) = (Scratch::new("init"), Mongo::shared().await.uri());
    let init = async |file: &str| {
        let mut command =
            dispatcherd(&["init", "--database", feed.database.name(), "--output", file]);
        command.envs([("MONGODB_URI", &uri), ("RABBITMQ_URI", &rabbit.uri())]);
        command.env("DISPATCHERD_FEED__HEADERS__APP", "shop").current_dir(folder.path());
        finish(&mut command).await
    };

    init("empty.toml").await.assert(0, &["outbox is empty"]);
    feed.commits.drop().await.unwrap();
    let event = doc! { "aggregatetype": "order", "payload": 1 };
    feed.database.collection("events").insert_one(event).await.unwrap();
    init("found.toml").await.assert(0, &["events is an outbox"]);

    for file in ["empty.toml", "found.toml"] {
        let config = std::fs::read_to_string(folder.path().join(file)).unwrap();
        assert!(
            config.contains("publish = \"outbox\"") && config.contains("app = \"shop\""),
            "{config}"
        );
        let checked =
            with_config(config, &["check", "--rabbitmq-uri", &rabbit.uri(), "--mongodb-uri", &uri])
                .await;
        assert!(!checked.assert(0, &[]).output().contains("createIndex"));
    }
}

#[tokio::test]
async fn a_misspelt_field_is_shown_by_check_and_in_the_log() {
    let (mut feed, _) = shared_outbox("keep").await;
    write(&feed, &Ledger::new(1), 2).await;
    feed.set("feed.start", "beginning");
    let checked = run(&feed, &["check"]).await;
    assert!(!checked.assert(0, &["key \"outbox.event.order\""]).output().contains("lacks"));

    run(feed.set("feed.outbox.key", "/aggregateId"), &["check"])
        .await
        .assert(0, &["lacks /aggregateId"]);
    feed.start().await.wait_for_output("documents that lack /aggregateId").await;
    run(feed.set("feed.outbox.body", "/data"), &["check"]).await.assert(0, &["/data is missing"]);
}

#[tokio::test]
async fn a_feed_of_commits_suggests_the_outbox_and_not_tapeworms_indexes() {
    let (mut feed, rabbit) = shared_outbox("keep").await;
    let (ledger, consumer) = (Ledger::new(2), rabbit.consume(&feed.queue));
    let daemon = feed.set("feed.publish", "commits").start().await;
    write(&feed, &ledger, 1).await;
    consumer.wait_for(1).await;
    daemon.wait_for_output("publish = \\\"outbox\\\"").await;

    assert_halts(feed.set("feed.checkpoint_key", "new"), &["are not commits", "outbox"]).await;
    assert!(!run(&feed, &["check"]).await.output().contains("createIndex"));
}

#[tokio::test]
async fn replay_sends_a_key_or_a_time_again_and_deletes_nothing() {
    let (mut feed, rabbit) = shared_outbox("delete").await;
    run(&feed, &["replay"]).await.assert(1, &["holds no documents"]);
    let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
    write(&feed, &ledger, 300).await;
    let since = "--since=2020-01-01T00:00:00Z";
    run(&feed, &["replay", since]).await.assert(1, &["have no time", "outbox.order"]);
    run(&feed, &["replay", "--stream=none"]).await.assert(1, &["no stored document matches"]);

    run(&feed, &["replay"]).await.assert(0, &["Published 300 messages"]);
    ledger.assert_delivered(&consumer).await;
    assert_eq!(consumer.received()[0].headers()["replayed"], true);

    order_by(&mut feed, "insertedAt").await;
    let old = doc! { "aggregateid": 7, "payload": 1, "insertedAt": bson::DateTime::from_millis(1) };
    insert_many(&feed, vec![old]).await;
    run(&feed, &["replay", since]).await.assert(0, &["Published 300 messages"]);
    run(&feed, &["replay", "--stream=7"]).await.assert(0, &["Published 1 message."]);
    assert_eq!(stored(&feed).await, 301);
}

#[tokio::test]
async fn a_mistake_in_the_keys_is_refused_with_its_fix() {
    let base = format!(
        "mongodb.uri = \"mongodb://127.0.0.1:1\"\nrabbitmq.uri = \"{}\"\n\
         [feed]\ndatabase = \"shop\"\ncollection = \"outbox\"\nexchange = \"events\"\n",
        Rabbit::shared().await.uri()
    );
    let two = "publish = \"outbox\"\n[feeds.a]\nafter_delivery = \"delete\"\n[feeds.b]\ncheckpoint_key = \"b\"";
    for (keys, text) in [
        ("after_delivery = \"delete\"", "only an outbox's documents can be deleted"),
        ("outbox.body = \"/data\"", "set publish = \"outbox\""),
        ("publish = \"outbox\"\noutbox.key = \"{/id}\"", "starts with / and has no braces"),
        ("publish = \"outbox\"\noutbox.order = \"/a.b\"", "cannot sort by this field"),
        ("publish = \"outbox\"\noutbox.bdy = \"/a\"", "nearest known key is feed.outbox.body"),
        ("outbox.after_delivery = \"keep\"", "nearest known key is feed.after_delivery"),
        ("header.app = \"a\"", "nearest known table is [feed.headers]"),
        ("publish = \"outbox\"\noutbox.order = \"/a/0\"", "outside any array"),
        ("routing_key = \"{/a//b}\"", "a field's name is empty"),
        ("headers = \"{/a}\"", "is a section, not a value"),
        ("headers.app.name = \"a\"", "put a name that has dots in quotes"),
        ("headers.CC = \"a\"", "feed.headers.CC = \"a\""),
        ("headers.\"*\" = \"a{/b}\"", "takes one JSON Pointer"),
        (two, "that the feed \"b\" may not have sent"),
    ] {
        with_config(format!("{base}{keys}\n"), &["check"]).await.assert(2, &[text]);
    }
}
