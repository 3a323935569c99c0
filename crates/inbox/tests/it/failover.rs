//! Transactions through faults of the server.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bson::doc;
use dispatcher_inbox::{ErrorKind, Outcome};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};

use crate::fixture::{Inbox, count};

#[tokio::test]
async fn transient_errors_and_unknown_commit_results_apply_the_effect_once() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let transient = doc! { "errorCode": 251, "errorLabels": ["TransientTransactionError"] };
    let committed_but_unsure = doc! { "writeConcernError": { "code": 91, "errmsg": "shutdown" } };
    // Three faults are more than the driver's own single retry.
    let cases = [
        ("update", doc! { "closeConnection": true }, 1),
        ("commitTransaction", transient, 4),
        ("commitTransaction", doc! { "closeConnection": true }, 1),
        ("commitTransaction", committed_but_unsure, 1),
    ];
    for (command, fault, expected_runs) in cases {
        let inbox = Inbox::at(&format!("{}&heartbeatFrequencyMS=500", mongo.uri())).await;
        inbox.receipts.once("c", "creates the collections", |it| count(it, "other")).await.unwrap();
        inbox.append("a").await;
        let claim = inbox.claim().await;
        for key in ["once", "complete"] {
            let mut data = doc! { "failCommands": [command], "appName": inbox.database.name() };
            data.extend(fault.clone());
            let mode = doc! { "times": 3 };
            mongo
                .admin(doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data })
                .await;
            inbox.take_commands();

            let runs = AtomicUsize::new(0);
            let effect = async |transaction| {
                count(transaction, key).await?;
                Ok(runs.fetch_add(1, Ordering::Relaxed))
            };
            match key {
                "once" => assert_ne!(
                    inbox.receipts.once("c", "m", effect).await.unwrap(),
                    Outcome::Duplicate
                ),
                _ => drop(inbox.store.complete(&claim, effect).await.unwrap()),
            }
            assert!(inbox.sent(command) >= 4, "{fault} did not strike");
            assert_eq!(
                (inbox.counted(key).await, runs.into_inner()),
                (1, expected_runs),
                "{fault}"
            );
        }
    }
}

#[tokio::test]
async fn a_receipt_that_no_majority_has_does_not_make_a_duplicate() {
    let mongo = Mongo::start(MongoOptions::new().arbiter().test_commands()).await;
    let inbox = Inbox::at(&mongo.uri()).await;
    inbox.receipts.once("c", "creates the collections", |it| count(it, "other")).await.unwrap();
    let secondary = 1 - mongo.primary().await;
    mongo.freeze_node(secondary).await;

    let hasty = inbox.receipts.clone().timeout(Duration::from_secs(1));
    eventually("a commit on the primary alone", async || {
        assert_eq!(
            hasty.once("c", "m", |it| count(it, "n")).await.unwrap_err().kind(),
            ErrorKind::Transient
        );
        inbox.counted("n").await == 1
    })
    .await;
    // A failover now would undo the effect, so the broker must not be told to drop the message.
    assert_eq!(
        hasty.once("c", "m", |it| count(it, "n")).await.unwrap_err().kind(),
        ErrorKind::Transient
    );

    mongo.thaw_node(secondary).await;
    let outcome = inbox.receipts.once("c", "m", |it| count(it, "n")).await.unwrap();
    assert_eq!((outcome, inbox.counted("n").await), (Outcome::Duplicate, 1));
}
