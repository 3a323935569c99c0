//! `once` around a handler, run by the bus with no broker.

use std::sync::{Arc, Mutex};

use dispatcher_bus::testing::{Offline, Outcome};
use dispatcher_bus::{Failure, Message, Properties, Retry, Subscriber, Tapeworm};
use dispatcher_inbox::Transaction;
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::fixture::{Inbox, add};

const HANDLED: Outcome = Outcome::Handled { attempts: 1 };

/// Counts each event, and then ends as the event's `then` says.
async fn handler(event: Value, message: Message) -> Result<(), Failure> {
    let mut transaction = Transaction::of(&message)?;
    add(&mut transaction, "n").await?;
    match event["then"].as_str() {
        Some("fail once") if message.attempt() == 1 => Err("not yet".into()),
        Some("fail") => Err(Failure::permanent("never")),
        Some("requeue") => Err(Failure::requeue()),
        Some("panic") => panic!("a bug"),
        Some("take it again") => Transaction::of(&message).map(drop),
        _ => Ok(()),
    }
}

fn subscriber(inbox: &Inbox) -> Offline {
    let subscriber = Subscriber::new().envelope(Tapeworm).retry(Retry::attempts(2));
    subscriber
        .middleware(inbox.receipts.middleware("c").unwrap())
        .on("e", handler)
        .offline()
        .unwrap()
}

/// A commit of two events, of which the second ends in `then`.
async fn deliver(subscriber: &Offline, id: &str, then: &str) -> Outcome {
    let events = json!([{ "type": "e" }, { "type": "e", "then": then }]);
    let commit = json!({ "id": id, "streamId": "s", "events": events });
    subscriber.deliver_raw(Properties::default(), commit.to_string()).await
}

#[track_caller]
fn assert_failed_at_once(outcome: Outcome, words: &str) {
    let at_once =
        matches!(&outcome, Outcome::Failed { attempts: 1, reason } if reason.contains(words));
    assert!(at_once, "{outcome:?}");
}

#[tokio::test]
async fn all_of_a_commits_events_are_applied_once_and_conflicts_cost_no_attempt() {
    let inbox = Inbox::new().await;
    let subscriber = subscriber(&inbox);
    let deliveries = ["a", "b", "c", "a", "b", "c"].map(|id| deliver(&subscriber, id, ""));
    assert_eq!(join_all(deliveries).await, [HANDLED; 6]);
    assert_eq!(inbox.counted("n").await, 6);
    assert!(inbox.sent("abortTransaction") > 0, "there was no conflict");
}

#[tokio::test]
async fn a_handlers_failure_undoes_the_whole_commit_and_reaches_the_bus_unchanged() {
    let inbox = Inbox::new().await;
    let subscriber = subscriber(&inbox);
    assert_failed_at_once(deliver(&subscriber, "a", "fail").await, "never");
    assert_failed_at_once(deliver(&subscriber, "a", "panic").await, "a bug");
    assert_failed_at_once(deliver(&subscriber, "a", "take it again").await, "already being held");
    assert_eq!(deliver(&subscriber, "a", "requeue").await, Outcome::Requeued);
    assert_eq!(inbox.counted("n").await, 0);

    assert_eq!(deliver(&subscriber, "a", "fail once").await, Outcome::Handled { attempts: 2 });
    assert_eq!(inbox.counted("n").await, 2);
}

#[tokio::test]
async fn a_message_with_no_usable_id_fails_for_good() {
    let inbox = Inbox::new().await;
    let subscriber = subscriber(&inbox);
    assert_failed_at_once(deliver(&subscriber, "", "").await, "the message has no id");
    assert_failed_at_once(deliver(&subscriber, &"x".repeat(2000), "").await, "message id is over");
    assert_eq!(inbox.counted("n").await, 0);
}

#[tokio::test]
async fn there_is_no_transaction_without_the_middleware_or_after_the_handler() {
    let bare = Subscriber::new().envelope(Tapeworm).on("e", handler).offline().unwrap();
    assert_failed_at_once(deliver(&bare, "a", "").await, "add Receipts::middleware");

    let (inbox, kept) = (Inbox::new().await, Arc::new(Mutex::new(None)));
    let keeper = Arc::clone(&kept);
    let keeps = Subscriber::new().middleware(inbox.receipts.middleware("c").unwrap()).on(
        "e",
        async move |_: Value, message: Message| {
            *keeper.lock().unwrap() = Some(message);
            Ok(())
        },
    );
    assert_eq!(keeps.offline().unwrap().deliver("e", &1).await.unwrap(), HANDLED);
    let late = Transaction::of(kept.lock().unwrap().as_ref().unwrap()).unwrap_err();
    assert!(late.to_string().contains("has ended"), "{late}");
}

#[tokio::test]
async fn a_message_kept_from_one_run_cannot_reach_the_next_runs_transaction() {
    let (inbox, kept) = (Inbox::new().await, Arc::new(Mutex::new(None::<Message>)));
    assert!(inbox.receipts.middleware("").is_err());
    inbox.database.create_collection("counts").await.unwrap();
    let counts = inbox.database.collection("counts");
    let handler = async move |_: Value, message: Message| {
        let earlier = kept.lock().unwrap().replace(message.clone());
        if let Some(earlier) = earlier {
            return Transaction::of(&earlier).map(drop);
        }
        // A write after the transaction's snapshot makes its own write a conflict.
        counts.insert_one(bson::doc! { "_id": "n" }).await?;
        Ok(add(&mut Transaction::of(&message)?, "n").await?)
    };
    let subscriber = Subscriber::new().middleware(inbox.receipts.middleware("c").unwrap());
    let outcome = subscriber.on("e", handler).offline().unwrap().deliver("e", &1).await;
    assert_failed_at_once(outcome.unwrap(), "has ended");
}
