//! A consumer with an inbox: a commit changes a projection once, across a crash and a replay.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{Document, doc};
use dispatcher_testkit::{Commit, Feed, Ledger, Process, eventually};
use futures_util::TryStreamExt;

use super::stage::{Stage, heading};

pub(super) async fn play(stage: &Stage) -> Result<()> {
    heading("A projector counts each commit once, through a crash and a replay");
    println!("MongoDB is set to free a killed client's locks after 2 s; its default is a minute");
    stage.mongo.admin(doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": 2 }).await;
    let feed = stage.feed("bank").await;
    // The projector declares its own queue, with a failure queue behind it.
    stage.rabbit.client().await.delete_queue(&feed.queue).await;
    let start = async || {
        let projector = Process::spawn(
            Command::new(&stage.projector)
                .args(["--mongodb-uri", &stage.mongo.uri(), "--database", feed.database.name()])
                .args(["--rabbitmq-uri", &stage.rabbit.uri()])
                .args(["--exchange", &feed.exchange, "--queue", &feed.queue]),
        );
        projector.wait_for_output("projecting").await;
        projector
    };
    let (daemon, projector) = (feed.start().await, start().await);

    let ledger = Ledger::new(20);
    let load = ledger.load(&feed.commits, Duration::from_millis(5));
    eventually("the first totals", async || total(&feed).await.is_ok_and(|it| it >= 100)).await;
    projector.kill().await;
    println!("SIGKILL to the projector with {} events counted", total(&feed).await?);
    let projector = start().await;
    load.stop().await;
    let written = ledger.written();
    catch_up(&feed, written).await;
    println!("started again: {written} events written, {} counted", total(&feed).await?);

    let mut replay = Command::new(&stage.dispatcherd);
    let replay =
        Process::spawn(replay.env_clear().arg("replay").arg("--config").arg(daemon.config_file()));
    ensure!(replay.wait().await.success(), "the replay failed:\n{}", replay.output());
    println!("dispatcherd replay sent all {written} commits again");

    // A stream's commits are handled in order, so a new one in each shows that the replay is through.
    for stream in feed.commits.distinct("streamId", doc! {}).await? {
        ledger.insert(&feed.commits, Commit::new(stream, i32::MAX)).await;
    }
    let written = ledger.written();
    catch_up(&feed, written).await;
    ensure!(projector.terminate().await.success(), "the projector failed:\n{}", projector.output());
    let counted = total(&feed).await?;
    println!("after one more in each stream: {written} events written, {counted} counted");
    ensure!(counted == written as i64, "the totals are wrong");
    ensure!(daemon.terminate().await.success(), "dispatcherd failed:\n{}", daemon.output());
    Ok(())
}

async fn catch_up(feed: &Feed, commits: usize) {
    let receipts = feed.database.collection::<Document>("receipts");
    eventually("a receipt for each commit", async || {
        receipts.count_documents(doc! {}).await.is_ok_and(|count| count >= commits as u64)
    })
    .await;
}

/// The sum of `stream_totals`.
async fn total(feed: &Feed) -> Result<i64> {
    let totals = feed.database.collection::<Document>("stream_totals").find(doc! {}).await?;
    let totals: Vec<Document> = totals.try_collect().await?;
    Ok(totals.iter().map(|total| total.get_i64("events")).sum::<Result<_, _>>()?)
}
