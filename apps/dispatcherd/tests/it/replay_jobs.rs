//! `replay --job`.

use bson::{Document, doc};
use dispatcher_testkit::{
    Commit, Feed, Ledger, Process, Rabbit, Scratch, Signal, eventually, unique,
};
use serde_json::{Value, json};

use crate::program::{dispatcherd, run, shared_feed};

const COMMITS: usize = 600;
const KEY: &str = "dispatcher_resume.replay.j";

/// A replay of the job `j` that is too slow to finish during a test, once it has sent 8 messages.
async fn slow_job(feed: &Feed, rabbit: &Rabbit, args: &[&str]) -> Process {
    let (folder, amqp) = (Scratch::new("config"), rabbit.client().await);
    let config = folder.write("dispatcher.toml", feed.config());
    let before = amqp.count(&feed.queue).await;
    let mut command = dispatcherd(&["replay", "--job=j", "--rate=4", "--config"]);
    let replay = Process::spawn(command.arg(config).args(args));
    eventually("8 messages", async || {
        replay.assert_running();
        amqp.count(&feed.queue).await >= before + 8
    })
    .await;
    replay
}

async fn interrupt(replay: Process) {
    replay.signal(Signal::SIGINT);
    assert_eq!(replay.wait().await.code(), Some(1));
    assert!(replay.stderr().contains("the job continues"), "{}", replay.output());
}

/// Runs the job to its end, and gives how many messages that run published.
async fn continue_job(feed: &Feed, args: &[&str]) -> usize {
    let ran = run(feed, &[&["replay", "--job=j", "--json"], args].concat()).await;
    let report = ran.assert(0, &[]).json();
    assert_eq!((&report["job"], &report["finished"]), (&json!("continued"), &json!(true)));
    report["published"].as_u64().unwrap() as usize
}

/// The job's record, from the token of its stored position.
async fn stored_job(feed: &Feed) -> Option<Value> {
    let stored = json!(feed.checkpoints().find_one(doc! { "_id": KEY }).await.unwrap()?);
    stored["dispatcherd"]["state"]["progress"]["point"]["data"].as_str()?.parse().ok()
}

async fn with_commits(streams: usize) -> (Feed, &'static Rabbit, Ledger) {
    let ((feed, rabbit), ledger) = (shared_feed().await, Ledger::new(streams));
    feed.commits.insert_many(ledger.batch(COMMITS)).await.unwrap();
    (feed, rabbit, ledger)
}

#[tokio::test]
async fn an_interrupted_job_continues_with_no_duplicate_and_then_sends_nothing() {
    let (mut feed, rabbit, ledger) = with_commits(7).await;
    let daemon = feed.set("feed.start", "now").start().await;
    interrupt(slow_job(&feed, rabbit, &[]).await).await;
    interrupt(slow_job(&feed, rabbit, &[]).await).await;
    let rest = COMMITS - rabbit.client().await.count(&feed.queue).await as usize;

    let preview = run(&feed, &["replay", "--job=j", "--dry-run", "--json"]).await;
    assert_eq!(preview.assert(0, &[]).json()["messages"], rest);
    assert_eq!(continue_job(&feed, &[]).await, rest);

    run(&feed, &["replay", "--job=j"]).await.assert(0, &["has already finished"]);
    assert_eq!(ledger.assert_delivered(&rabbit.consume(&feed.queue)).await.duplicated, 0);
    assert_eq!(stored_job(&feed).await.unwrap()["counts"]["published"], COMMITS);
    daemon.wait_until_leading().await;
}

#[tokio::test]
async fn a_killed_job_continues_once_its_lease_has_run_out() {
    let (feed, rabbit, ledger) = with_commits(7).await;
    let replay = slow_job(&feed, rabbit, &[]).await;
    eventually("a save", async || {
        stored_job(&feed).await.is_some_and(|job| job["counts"]["published"].as_u64() >= Some(4))
    })
    .await;
    replay.kill().await;
    let stored = feed.checkpoints().find_one(doc! { "_id": KEY }).await.unwrap().unwrap();
    assert!(!json!(stored)["dispatcherd"]["lease"]["expiresAt"].is_null());

    assert!(continue_job(&feed, &[]).await < COMMITS);

    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}

#[tokio::test]
async fn a_job_neither_runs_twice_nor_continues_with_other_flags() {
    let (feed, rabbit, ledger) = with_commits(7).await;
    let (other, amqp) = (unique("other"), rabbit.client().await);
    amqp.declare_queue(&other).await;
    let since = "--since=2020-01-01T00:00:00Z";
    let replay = slow_job(&feed, rabbit, &[since]).await;

    let owner = format!(":{}", replay.pid());
    run(&feed, &["replay", "--job=j", since]).await.assert(1, &["already running", &owner]);
    interrupt(replay).await;
    for args in [&[][..], &[since, "--to-queue", &other], &[since, "--stream=1"], &["--id=x"]] {
        let ran = run(&feed, &[&["replay", "--job=j"], args].concat()).await;
        ran.assert(2, &["it began with --since 2020-01-01T00:00:00Z"]);
    }
    let moved = ["replay", "--job=j", since, "--exchange", &other];
    run(&feed, &moved).await.assert(1, &["belongs to", "the config that the job began with"]);

    continue_job(&feed, &["--since=2020-01-01T01:00:00+01:00"]).await;
    assert_eq!(ledger.assert_delivered(&rabbit.consume(&feed.queue)).await.duplicated, 0);
    assert_eq!(amqp.count(&other).await, 0);
}

#[tokio::test]
async fn a_job_of_one_stream_continues_or_starts_over_if_its_last_commit_is_deleted() {
    let (feed, rabbit) = shared_feed().await;
    let commits = (0..COMMITS as i32).map(|n| Commit::new("s", n).set("id", n).build());
    feed.commits.insert_many(commits).await.unwrap();
    let amqp = rabbit.client().await;
    let drain = async || {
        Vec::from_iter(
            amqp.drain(&feed.queue).await.iter().map(|it| it.id().parse::<i32>().unwrap()),
        )
    };
    let args = ["--stream=s", "--sequence=10.."];
    interrupt(slow_job(&feed, rabbit, &args).await).await;
    interrupt(slow_job(&feed, rabbit, &args).await).await;
    let sent = drain().await;
    let last = *sent.last().unwrap();
    assert_eq!(sent, Vec::from_iter(10..=last));

    feed.commits.delete_one(doc! { "id": last }).await.unwrap();
    continue_job(&feed, &args).await;

    assert_eq!(drain().await, Vec::from_iter((10..COMMITS as i32).filter(|n| *n != last)));
}

#[tokio::test]
async fn a_job_of_an_outbox_continues() {
    let ((mut feed, rabbit), ledger) = (shared_feed().await, Ledger::new(7));
    let event = |commit: Document| {
        doc! { "_id": commit.get("id"), "aggregateid": commit.get("streamId"), "payload": 1 }
    };
    let events = ledger.batch(COMMITS).into_iter().map(event);
    feed.database.collection("outbox").insert_many(events).await.unwrap();
    feed.set("feed.collection", "outbox").make_outbox(rabbit, "keep").await;
    interrupt(slow_job(&feed, rabbit, &[]).await).await;

    assert!(continue_job(&feed, &[]).await < COMMITS);

    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}

#[tokio::test]
async fn a_job_continues_after_a_halt_and_remembers_what_it_left_out() {
    let (mut feed, rabbit) = shared_feed().await;
    let commit = |(n, size)| Commit::new("s", n).set("id", format!("c{n}")).size(size).build();
    feed.commits.insert_many([(0, 0), (1, 9000), (2, 0)].map(commit)).await.unwrap();
    let job = ["replay", "--job=j"];
    run(feed.set("feed.max_message_size", "4KiB"), &job).await.assert(1, &["c1"]);

    feed.set("feed.on_poison", "quarantine");
    run(&feed, &job).await.assert(1, &["Continued the job j. Published 1 message", "1 poison"]);
    run(&feed, &job).await.assert(1, &["has already finished", "1 poison"]);

    let sent = rabbit.client().await.drain(&feed.queue).await;
    assert_eq!(Vec::from_iter(sent.iter().map(|message| message.id())), ["c0", "c2"]);
}

#[tokio::test]
async fn a_job_of_format_1_continues_and_a_later_format_is_refused() {
    let (feed, rabbit) = shared_feed().await;
    let commits = (0..4).map(|n| Commit::new("s", n).set("_id", n).set("id", n).build());
    feed.commits.insert_many(commits).await.unwrap();
    let example = include_str!("replay-job-1.json").replace("shop.commits", &feed.exchange);
    let job = ["replay", "--job=j", "--stream=s", "--sequence=1.."];

    for (format, status, text) in [(2, 1, "not a replay job of format 1"), (1, 0, "Continued")] {
        let stored = example.replace(r#"\"format\":1"#, &format!(r#"\"format\":{format}"#));
        let stored: Document = serde_json::from_str(&stored).unwrap();
        feed.checkpoints().replace_one(doc! { "_id": KEY }, stored).upsert(true).await.unwrap();
        run(&feed, &job).await.assert(status, &[text]);
    }

    let sent = rabbit.client().await.drain(&feed.queue).await;
    assert_eq!(Vec::from_iter(sent.iter().map(|message| message.id())), ["2", "3"]);
}

#[cfg(feature = "store-file")]
#[tokio::test]
async fn a_feed_with_a_checkpoint_file_keeps_its_jobs_in_files() {
    let ((mut feed, rabbit, ledger), folder) = (with_commits(7).await, Scratch::new("state"));
    let file = folder.write("other", "").with_file_name("checkpoint.json");
    feed.set("feed.checkpoint_file", file.to_str().unwrap());
    let replay = slow_job(&feed, rabbit, &[]).await;
    run(&feed, &["replay", "--job=j"]).await.assert(1, &["in use by another process"]);
    interrupt(replay).await;

    continue_job(&feed, &[]).await;

    assert_eq!(ledger.assert_delivered(&rabbit.consume(&feed.queue)).await.duplicated, 0);
    assert!(file.with_file_name("checkpoint.json.replay.j").exists() && !file.exists());
}
