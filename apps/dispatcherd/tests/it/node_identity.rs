//! The identity by which the Node tool knows its checkpoint.

use bson::{DateTime, Document, doc};
use dispatcher_testkit::{
    Commit, Feed, Ledger, Scratch, commits_collection, eventually, in_time, unique,
};
use futures_util::TryStreamExt;

use crate::program::{dispatcherd, finish, run, shared_feed};

fn identity(feed: &Feed, feed_id: &str, mode: &str, tenant: &str) -> String {
    let (database, exchange) = (feed.database.name(), &feed.exchange);
    format!(r#"["{feed_id}","{database}","tw_master_commits","{mode}","{exchange}",{tenant}]"#)
}

/// Stores a commit, and the checkpoint that the Node tool saves once it has published that commit.
async fn run_node_tool(feed: &Feed, identity: Option<String>) -> Document {
    let mut changes = feed.commits.watch().await.unwrap();
    let stream = unique("stream");
    feed.commits.insert_one(Commit::new(stream, 0).build()).await.unwrap();
    let change = in_time("a change", changes.try_next()).await.unwrap().unwrap();
    let position = bson::serialize_to_document(&change.id).unwrap();
    let token = change.full_document.unwrap().get("token").unwrap().clone();
    let mut checkpoint = doc! {
        "_id": "dispatcher_resume",
        "updatedAt": DateTime::now(),
        "changeStreamToken": &position,
        "lastCommitToken": bson::deserialize_from_bson::<bson::Uuid>(token).unwrap().to_string(),
    };
    if let Some(identity) = identity {
        let primary = doc! { "kind": "changeStream", "token": position };
        checkpoint.extend(doc! { "version": 1, "feed": identity, "primary": primary });
    }
    feed.checkpoints().replace_one(doc! {}, &checkpoint).upsert(true).await.unwrap();
    checkpoint
}

#[tokio::test]
async fn a_feed_with_other_settings_neither_adopts_nor_resets_the_node_tools_checkpoint() {
    let (mut feed, rabbit) = shared_feed().await;
    let (ledger, consumer) = (Ledger::new(2), rabbit.consume(&feed.queue));
    commits_collection(&feed.database, "tw_audit_commits").await;
    let stored = identity(&feed, "eu", "changeStream", "\"acme\"");
    let checkpoint = run_node_tool(&feed, Some(stored)).await;
    ledger.write(&feed.commits, 10).await;
    feed.set("feed.tenant", "acme");

    for (flags, advice) in [
        (
            &["--feed-id=eu", "--collection=tw_audit_commits"][..],
            "collection = \"tw_master_commits\"",
        ),
        (&["--feed-id=eu", "--exchange=other"], &format!("exchange = {:?}", feed.exchange)),
        (&["--feed-id=eu", "--tenant=globex"], "tenant = \"acme\""),
        (&["--feed-id=us", "--adopt-legacy-checkpoint=true"], "feed_id = \"eu\""),
        (&[], "feed_id = \"eu\""),
    ] {
        for command in [&[][..], &["check"]] {
            run(&feed, &[command, flags].concat()).await.assert(1, &["Node tool", advice]);
        }
    }
    let reset =
        ["checkpoint", "reset", "--to=now", "--feed-id=eu", "--collection=tw_audit_commits"];
    run(&feed, &reset).await.assert(1, &["--force"]);
    assert_eq!(feed.checkpoint().await, checkpoint);

    let _daemon = feed.set("feed.feed_id", "eu").set("feed.watch_mode", "oplog").start().await;
    // A change of watch mode repeats the commit at the position's time.
    eventually("the ten commits", async || ledger.audit(consumer.ids()).lost.is_empty()).await;
}

#[tokio::test]
async fn a_checkpoint_with_no_identity_is_adopted_unless_it_is_another_collections() {
    let (feed, rabbit) = shared_feed().await;
    let (ledger, consumer) = (Ledger::new(2), rabbit.consume(&feed.queue));
    let checkpoint = run_node_tool(&feed, None).await;
    ledger.write(&feed.commits, 10).await;
    let folder = Scratch::new("config");
    let check = async |variable: &str, flags: &[&str]| {
        let mut command = dispatcherd(&[&["check"], flags].concat());
        command.arg("--config").arg(folder.write("dispatcher.toml", feed.config()));
        finish(command.env("ADOPT_LEGACY_CHECKPOINT", variable)).await
    };

    check("false", &[]).await.assert(1, &["--adopt-legacy-checkpoint true"]);
    check("false", &["--adopt-legacy-checkpoint", "true"]).await.assert(0, &["resumes at"]);
    check("yes", &[]).await.assert(2, &["ADOPT_LEGACY_CHECKPOINT", "true or false"]);
    for mode in ["changeStream", "oplog"] {
        let mistaken = run(&feed, &["--collection=tw_audit_commits", "--watch-mode", mode]).await;
        mistaken.assert(1, &["\"tw_master_commits\", which holds its last commit"]);
    }
    for adopts in ["--adopt-legacy-checkpoint=true", "--adopt-legacy-checkpoint=false"] {
        let reset = ["checkpoint", "reset", "--to=now", "--collection=tw_audit_commits", adopts];
        run(&feed, &reset).await.assert(1, &["--force"]);
    }
    assert_eq!(feed.checkpoint().await, checkpoint);

    let _daemon = feed.start().await;
    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
}

#[tokio::test]
async fn every_checkpoint_has_the_identity_that_the_node_tool_would_start_with() {
    let (mut feed, _) = shared_feed().await;
    let saved = async |feed: &Feed| {
        let daemon = feed.start().await;
        // The first save that follows a delivery is quick.
        let commit = Commit::new(unique("stream"), 0);
        feed.commits.insert_one(commit.build()).await.unwrap();
        daemon.wait_for_metric("published_total", 1.0).await;
        assert!(daemon.terminate().await.success());
        let checkpoint = feed.checkpoint().await;
        assert!(checkpoint.get_datetime("updatedAt").is_ok());
        checkpoint.get_str("feed").unwrap().to_owned()
    };
    assert_eq!(saved(&feed).await, identity(&feed, "default-source", "changeStream", "null"));

    feed.set("feed.tenant", "Åre \"x\"").set("feed.watch_mode", "oplog").set("feed.feed_id", "eu");
    assert_eq!(saved(&feed).await, identity(&feed, "eu", "oplog", r#""Åre \"x\"""#));

    // With TENANT set to nothing, the Node tool's identity has an empty string.
    let theirs = identity(&feed, "eu", "changeStream", "\"\"");
    run_node_tool(&feed, Some(theirs.clone())).await;
    feed.set("feed.tenant", "").set("feed.watch_mode", "changeStream");
    assert_eq!(saved(&feed).await, theirs);
    assert_eq!(saved(feed.set("feed.feed_id", "")).await, theirs);
}

#[tokio::test]
async fn a_feed_that_halts_before_its_first_save_closes_the_way_for_nobody() {
    let (feed, _) = shared_feed().await;
    let audit = commits_collection(&feed.database, "tw_audit_commits").await;
    let old = Commit::new("s", 0).at(std::time::UNIX_EPOCH);
    audit.insert_one(old.build()).await.unwrap();

    run(&feed, &["--collection=tw_audit_commits"]).await.assert(1, &["--start"]);

    let checkpoint = feed.checkpoint().await;
    assert!(checkpoint.get_datetime("updatedAt").is_ok() && checkpoint.get_str("feed").is_ok());
    feed.start().await;
}
