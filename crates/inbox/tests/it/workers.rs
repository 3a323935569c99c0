//! Worker processes that are killed and paused.

use std::process::Command;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_inbox::{Error, ErrorKind, MessageStore, MongoLink};
use dispatcher_testkit::{Mongo, MongoOptions, Process, Signal, eventually};
use futures_util::TryStreamExt;

use crate::fixture::{EVENT, Inbox, go_message, text};

const MESSAGES: u64 = 10_000;
const VISIBILITY: Duration = Duration::from_secs(2);
/// With these set, this test's own binary is a worker.
const WORKER: [&str; 3] = ["INBOX_WORKER_URI", "INBOX_WORKER_DATABASE", "INBOX_WORKER_BATCH"];
const THIS_TEST: &str = "workers::eight_workers_that_are_killed_and_paused_apply_each_message_once";

/// Inserts a document for each message, which has no unique key that could hide a second one.
async fn work(uri: &str, database: &str, batch: usize) -> Result<(), Error> {
    let store = MessageStore::new(MongoLink::from_uri(uri).unwrap(), database, "messages")
        .visibility_timeout(VISIBILITY)
        .max_attempts(u32::MAX);
    loop {
        let claims = match batch {
            1 => Vec::from_iter(store.fetch(EVENT).await?),
            _ => store.fetch_batch(EVENT, batch).await?,
        };
        if claims.is_empty() {
            store.wait(EVENT).await?;
            continue;
        }
        let completed = store.complete_batch(&claims, async |mut transaction| {
            let effects = claims.iter().map(|claim| doc! { "message": text(claim) });
            let collection = transaction.collection("effects");
            collection.insert_many(effects).session(transaction.session()).await?;
            // Most of a worker's time goes here, so that this is where most faults strike.
            println!("holding");
            tokio::time::sleep(Duration::from_millis(100)).await;
            Ok(())
        });
        match completed.await {
            Ok(()) => println!("completed"),
            Err(error) if error.kind() == ErrorKind::StaleClaim => println!("stale"),
            Err(error) => return Err(error),
        }
    }
}

fn spawn_worker(uri: &str, database: &str, number: usize) -> Process {
    let batch = if number < 2 { "1" } else { "20" };
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([THIS_TEST, "--exact", "--nocapture"]);
    Process::spawn(command.envs(WORKER.into_iter().zip([uri, database, batch])))
}

/// Pauses a worker in the middle of an effect, unless the work runs out first.
async fn pause_in_effect(worker: &Process, finished: impl AsyncFn() -> bool) -> bool {
    eventually("a worker in its effect", async || {
        worker.signal(Signal::SIGSTOP);
        if worker.stdout().ends_with("holding\n") {
            return Some(true);
        }
        worker.signal(Signal::SIGCONT);
        finished().await.then_some(false)
    })
    .await
}

#[tokio::test]
async fn eight_workers_that_are_killed_and_paused_apply_each_message_once() {
    if let [Ok(uri), Ok(database), Ok(batch)] = WORKER.map(std::env::var) {
        return work(&uri, &database, batch.parse().unwrap()).await.unwrap();
    }
    // By default the server would hold a killed worker's locks for a minute.
    let options =
        MongoOptions::new().arg("--setParameter").arg("transactionLifetimeLimitSeconds=6");
    let mongo = Mongo::start(options).await;
    let inbox = Inbox::at(&mongo.uri()).await;
    inbox.store.ensure_indexes().await.unwrap();
    inbox.database.create_collection("effects").await.unwrap();
    let messages = (0..MESSAGES).map(|number| go_message(&number.to_string()));
    inbox.messages.insert_many(messages).await.unwrap();

    let spawn = |number| spawn_worker(&mongo.uri(), inbox.database.name(), number);
    let mut workers: Vec<_> = (0..8).map(spawn).collect();
    let acked = async || inbox.store.stats(None).await.unwrap().acked;
    let drained = async || inbox.store.stats(None).await.unwrap().pending == 0;
    let (mut kills, mut refused) = (0, 0);
    for round in 0..4 {
        let paused = [round * 2, round * 2 + 1];
        let mut holding = 0;
        for number in paused {
            holding += u32::from(pause_in_effect(&workers[number], drained).await);
        }
        let paused_at = bson::DateTime::now();
        for number in paused.map(|number| (number + 4) % 8) {
            // Half die inside an effect, and half wherever they happen to be.
            if number % 2 == 1 || pause_in_effect(&workers[number], drained).await {
                workers[number].kill().await;
                workers[number] = spawn(number);
                kills += 1;
            }
        }
        let held = doc! { "status": "inflight", "inflight_at": { "$lte": paused_at } };
        eventually("the paused workers' claims to be taken away", async || {
            inbox.messages.count_documents(held.clone()).await.unwrap() == 0
        })
        .await;
        for worker in paused.map(|number| &workers[number]) {
            let before = worker.stdout().len();
            worker.signal(Signal::SIGCONT);
            if holding == 2 {
                let news = || worker.stdout().split_off(before);
                let outcome = || news().lines().find(|line| *line != "holding").map(String::from);
                refused += u32::from(eventually("an outcome", async || outcome()).await == "stale");
            }
        }
    }
    while let before @ ..MESSAGES = acked().await {
        tokio::time::sleep(Duration::from_millis(500)).await;
        eventually("more acks", async || acked().await > before).await;
    }
    workers.iter().for_each(Process::assert_running);
    assert!(kills >= 4 && refused >= 2, "{kills} kills, {refused} paused workers refused");

    let effects = inbox.database.collection::<Document>("effects").find(doc! {}).await.unwrap();
    let number = |effect: Document| effect.get_str("message").unwrap().parse::<u64>().unwrap();
    let mut applied: Vec<_> = effects.map_ok(number).try_collect().await.unwrap();
    applied.sort_unstable();
    assert!(applied.iter().copied().eq(0..MESSAGES), "{} effects", applied.len());
}
