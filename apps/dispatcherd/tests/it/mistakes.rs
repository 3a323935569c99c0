//! Mistakes in the config that would otherwise run quietly and deliver nothing.

use bson::doc;
use dispatcher_testkit::{Commit, Scratch, commits_collection};

use crate::program::{dispatcherd, finish, run, shared_feed};

#[tokio::test]
async fn a_value_that_has_kept_its_quotes_is_refused_by_name_and_is_not_shown() {
    let (feed, _) = shared_feed().await;
    let folder = Scratch::new("config");
    let config = folder.write("dispatcher.toml", feed.config());
    let start = async |variables: &[(&str, &str)], flags: &[&str]| {
        let mut command = dispatcherd(flags);
        finish(command.env("DISPATCHERD_CONFIG", &config).envs(variables.iter().copied())).await
    };
    let variables = [
        ("MONGODB_URI", "\"mongodb://app:s3cret@localhost\"", "has quotes"),
        ("RABBITMQ_URI", "'amqp://app:s3cret@localhost'", "has quotes"),
        ("DATABASE", "\"shop\"", "has quotes"),
        ("COLLECTION", "\"tw_master_commits\"", "has quotes"),
        ("EXCHANGE", " “tw.commits”\r", "has quotes"),
        ("TENANT", "\"acme\" # the first", "has quotes"),
        ("WATCH_MODE", "'oplog'", "has quotes"),
        ("RESUME_COLLECTION", "state # of the feeds", "has a comment"),
        ("CHECKPOINT_KEY", "${KEY}", "has a reference to a variable"),
        ("EXCHANGE", "tw.$(ENV).commits", "has a reference to a variable"),
        ("TENANT", "$TENANT", "has a reference to a variable"),
        ("TENANT", "acme\"", "has quotes"),
        ("MONGODB_URI", "mongodb://app:s3cret@localhost # production", "has a comment"),
        ("FEED_ID", "$(REGION)", "has a reference to a variable"),
        ("DISPATCHERD_LEASE__TTL", "\"6s\"", "has quotes"),
        ("DISPATCHERD_CONFIG", "\"dispatcher.toml\"", "has quotes"),
    ];
    for (name, value, cause) in variables {
        let refused = start(&[(name, value)], &[]).await;
        refused.assert(2, &[&format!("variable {name} {cause}"), "--env-file"]);
        assert!(!refused.output().contains("s3cret"));
    }
    let several = start(&[("TENANT", "'a'")], &["--exchange=\"x\""]).await;
    several.assert(2, &["variable TENANT has quotes", "flag --exchange has quotes"]);
    start(&[("TENANT", "'a'")], &["check", "--tenant=O'Neill"]).await.assert(0, &[]);
    run(feed.clone().set("feed.tenant", "\"a\""), &["check"]).await.assert(0, &[]);
}

#[tokio::test]
async fn a_pattern_is_not_taken_for_a_name() {
    let (feed, _) = shared_feed().await;
    for database in ["lx3_*", "lx3_{tenant}", "shop,billing"] {
        run(&feed, &["--database", database])
            .await
            .assert(2, &["names are literal", "[feeds.NAME]"]);
    }
    for mode in ["changeStream", "oplog"] {
        for command in [&["check"][..], &[]] {
            let flags = ["--collection", "tw_*_commits", "--watch-mode", mode];
            run(&feed, &[command, &flags].concat()).await.assert(1, &["names are literal"]);
        }
    }

    let literal = commits_collection(&feed.database, "tw_*_commits").await;
    let daemon = feed.clone().set("feed.collection", literal.name()).start().await;
    literal.insert_one(Commit::new("a", 0).build()).await.unwrap();
    daemon.wait_for_metric("published_total", 1.0).await;
}

#[tokio::test]
async fn a_feed_of_events_counts_an_empty_commit_and_halts_at_a_document_that_is_no_commit() {
    let (mut feed, _) = shared_feed().await;
    let daemon =
        feed.set("feed.publish", "events").set("feed.exchange_type", "headers").start().await;

    let empty = Commit::new("a", 0).set("id", "c0").set("events", bson::bson!([]));
    feed.commits.insert_one(empty.build()).await.unwrap();
    daemon.wait_for_metric("skipped_total", 1.0).await;
    daemon.wait_for_output("skipped a record that has no events").await;

    let other =
        doc! { "id": "c1", "streamId": "a", "commitSequence": 1, "payload": { "total": 5 } };
    feed.commits.insert_one(other).await.unwrap();
    assert_eq!(daemon.wait().await.code(), Some(1));
    assert!(daemon.output().contains("has no `events`, so it is not a commit"));
}

#[tokio::test]
async fn a_feed_that_is_told_to_drop_unroutable_messages_says_that_it_does() {
    let (mut feed, rabbit) = shared_feed().await;
    rabbit.client().await.delete_queue(&feed.queue).await;
    feed.commits.insert_one(Commit::new("a", 0).build()).await.unwrap();

    let daemon = feed.set("feed.on_unroutable", "ignore").set("feed.start", "beginning").spawn();

    daemon.wait_for_output("there was no checkpoint, so stored commits are sent").await;
    daemon.wait_for_output("dropped messages that no queue is bound for").await;
}
