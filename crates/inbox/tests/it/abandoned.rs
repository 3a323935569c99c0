//! A transaction that its call has given up is ended on the server too.

use std::future::pending;
use std::sync::Mutex;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_inbox::{ErrorKind, Outcome, Receipts};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};
use mongodb::Client;
use mongodb::options::{ClientOptions, ServerApi, ServerApiVersion};
use tokio::sync::Notify;

use crate::fixture::{Inbox, add, count, open_transactions, operations, wait_until_unlocked};

const SHORT: Duration = Duration::from_secs(3);

/// An inbox whose collections exist, and whose count `n` is 1.
async fn used_inbox(uri: &str) -> Inbox {
    let inbox = Inbox::at(uri).await;
    inbox.receipts.once("c", "first", |it| count(it, "n")).await.unwrap();
    inbox
}

#[tokio::test]
async fn a_timeout_interrupts_the_operation_that_still_runs_and_blames_the_effect() {
    let mongo = Mongo::shared().await;
    let inbox = used_inbox(&mongo.uri()).await;
    let hasty = inbox.receipts.clone().timeout(SHORT);
    let slow = hasty.once("c", "m", async |mut transaction| {
        add(&mut transaction, "n").await?;
        let (counts, slow) =
            (transaction.collection::<Document>("counts"), doc! { "$where": "sleep(50000) || 1" });
        let add = counts.update_one(slow, doc! { "$inc": { "n": 1 } });
        Ok(add.session(transaction.session()).await?)
    });
    let error = slow.await.unwrap_err();
    assert_eq!(inbox.sent("update"), 5, "the slow operation was not sent");
    wait_until_unlocked(mongo, inbox.database.name()).await;
    assert_eq!(error.kind(), ErrorKind::EffectTimeout);
    assert_eq!(error.to_string(), "the effect did not finish within 3s");
    assert_eq!(inbox.counted("n").await, 1);
}

#[tokio::test]
async fn a_cancelled_call_ends_a_transaction_that_its_effect_has_handed_on() {
    let mongo = Mongo::shared().await;
    let inbox = used_inbox(&mongo.uri()).await;
    let (kept, written) = (Mutex::new(None), Notify::new());
    let hangs = inbox.receipts.once("c", "m", async |mut transaction| {
        add(&mut transaction, "n").await?;
        assert_eq!(open_transactions(mongo, inbox.database.name()).await, 1);
        *kept.lock().unwrap() = Some(transaction);
        written.notify_one();
        pending::<Result<(), _>>().await
    });
    tokio::select! {
        outcome = hangs => panic!("{outcome:?}"),
        () = written.notified() => {}
    }
    wait_until_unlocked(mongo, inbox.database.name()).await;

    let mut late = kept.into_inner().unwrap().unwrap();
    assert!(add(&mut late, "n").await.is_err());
    assert_eq!(inbox.counted("n").await, 1);
}

#[tokio::test]
async fn a_call_that_is_cancelled_in_its_first_operation_leaves_no_transaction() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let inbox = used_inbox(&mongo.uri()).await;
    let name = inbox.database.name();
    // The strict Stable API has no killSessions, which is also how a kill that comes too early acts.
    let mut options =
        ClientOptions::parse(format!("{}&appName={name}", mongo.uri())).await.unwrap();
    options.server_api =
        Some(ServerApi::builder().version(ServerApiVersion::V1).strict(true).build());
    let client = Client::with_options(options).unwrap();
    client.database("admin").run_command(doc! { "killSessions": [] }).await.unwrap_err();
    let cannot_kill = Receipts::new(client, name, "receipts");

    let block = doc! { "failCommands": ["update"], "blockConnection": true, "blockTimeMS": 3000 };
    let block = doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": block };
    let writes = async || {
        operations(&mongo, doc! { "appName": name, "command.update": "receipts", "active": true })
            .await
    };
    for receipts in [&inbox.receipts, &cannot_kill] {
        mongo.admin(block.clone()).await;
        tokio::select! {
            outcome = receipts.once("c", "m", |it| count(it, "n")) => panic!("{outcome:?}"),
            () = eventually("the write", async || writes().await > 0) => {}
        }
        eventually("its end", async || writes().await == 0).await;
        wait_until_unlocked(&mongo, name).await;
    }
    assert_eq!(inbox.counted("n").await, 1);
}

#[tokio::test]
async fn a_transaction_that_an_outage_cuts_off_is_ended_afterwards() {
    let mongo = Mongo::shared().await;
    let proxy = mongo.proxy();
    let options = "serverSelectionTimeoutMS=300&heartbeatFrequencyMS=500";
    let inbox = Inbox::at(&format!("{}&{options}", mongo.uri_via(&proxy))).await;
    eventually("a connection", async || inbox.receipts.ensure_indexes().await).await;

    let hasty = inbox.receipts.clone().timeout(SHORT);
    let cut_off = hasty.once("c", "m", async |mut transaction| {
        add(&mut transaction, "n").await?;
        proxy.refuse();
        proxy.cut();
        Ok(add(&mut transaction, "n").await?)
    });
    assert_eq!(cut_off.await.unwrap_err().kind(), ErrorKind::Transient);
    assert_eq!(open_transactions(mongo, inbox.database.name()).await, 1);

    proxy.heal();
    wait_until_unlocked(mongo, inbox.database.name()).await;
    let again = inbox.receipts.once("c", "m", |it| count(it, "n")).await.unwrap();
    assert_eq!((again, inbox.counted("n").await), (Outcome::Applied(()), 1));
}

#[tokio::test]
async fn an_effect_that_waits_for_a_silent_server_is_not_blamed() {
    let mongo = Mongo::shared().await;
    let proxy = mongo.proxy();
    let inbox = used_inbox(&mongo.uri_via(&proxy)).await;
    let hasty = inbox.receipts.clone().timeout(SHORT);
    let waits = hasty.once("c", "m", |transaction| {
        proxy.hold();
        count(transaction, "n")
    });
    let error = waits.await.unwrap_err();
    assert!(error.to_string().contains("MongoDB did not answer within 3s"), "{error}");
    assert_eq!(error.kind(), ErrorKind::Transient);
    proxy.heal();
    wait_until_unlocked(mongo, inbox.database.name()).await;
}
