use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bson::doc;
use dispatcher_inbox::{ErrorKind, MAX_BATCH, Outcome};
use futures_util::future::try_join_all;
use tokio::sync::Barrier;

use crate::fixture::{Inbox, add, count};

#[tokio::test]
async fn two_consumers_each_apply_once_a_message_that_reaches_both_twice_at_the_same_time() {
    let inbox = Inbox::new().await;
    for round in 1..=10 {
        let start = std::sync::Arc::new(Barrier::new(4));
        let deliveries = ["a", "a", "b", "b"].map(|consumer| {
            let (receipts, start) = (inbox.receipts.clone(), start.clone());
            tokio::spawn(async move {
                start.wait().await;
                receipts
                    .once(consumer, &format!("m{round}"), |it| count(it, consumer))
                    .await
                    .unwrap()
            })
        });
        for pair in try_join_all(deliveries).await.unwrap().chunks(2) {
            assert!(pair.contains(&Outcome::Applied(())) && pair.contains(&Outcome::Duplicate));
        }
        assert_eq!([inbox.counted("a").await, inbox.counted("b").await], [round; 2]);
    }
    assert!(inbox.sent("abortTransaction") > 0, "the deliveries never met");
}

#[tokio::test]
async fn a_consumer_and_an_id_are_never_confused_with_another_pair() {
    let inbox = Inbox::new().await;
    for (consumer, id) in [("a:b", "c"), ("a", "b:c"), ("$a", "$b"), ("A", "b:c")] {
        inbox.receipts.once(consumer, id, |it| count(it, "n")).await.unwrap();
    }
    assert_eq!(inbox.counted("n").await, 4);
}

#[tokio::test]
async fn a_failed_effect_leaves_no_receipt() {
    let inbox = Inbox::new().await;
    let failed = inbox.receipts.once("c", "m", async |mut transaction| {
        add(&mut transaction, "n").await?;
        let counts = transaction.collection("counts");
        Ok(counts.insert_one(doc! { "_id": "n" }).session(transaction.session()).await?)
    });
    // The effect's own duplicate key must not pass for a duplicate delivery.
    let error = failed.await.unwrap_err();
    assert!(error.kind() == ErrorKind::Effect && error.to_string().contains("E11000"));
    assert!(std::error::Error::source(&error).unwrap().is::<mongodb::error::Error>());

    let outcome = inbox.receipts.once("c", "m", |it| count(it, "n")).await.unwrap();
    assert_eq!((outcome, inbox.counted("n").await), (Outcome::Applied(()), 1));
}

#[tokio::test]
async fn a_batch_applies_only_what_is_new() {
    let Inbox { receipts, .. } = Inbox::new().await;
    let fresh = async |ids: &[&str]| {
        receipts.once_batch("c", ids, async |_, fresh| Ok(fresh)).await.unwrap()
    };
    assert_eq!(fresh(&["b"]).await, Outcome::Applied(vec![0]));
    assert_eq!(fresh(&["a", "b", "c", "a"]).await, Outcome::Applied(vec![0, 2]));
    assert_eq!(fresh(&["c", "a"]).await, Outcome::Duplicate);
    assert_eq!(fresh(&[]).await, Outcome::Duplicate);

    let longest: Vec<_> = (0..MAX_BATCH).map(|number| format!("{number:01024}")).collect();
    let consumer = &longest[0];
    let applied = receipts.once_batch(consumer, &longest, async |_, fresh| Ok(fresh.len())).await;
    assert_eq!(applied.unwrap(), Outcome::Applied(MAX_BATCH));
}

#[tokio::test]
async fn a_conflict_that_outlasts_the_timeout_is_a_transient_error_that_names_it() {
    let inbox = Inbox::new().await;
    inbox.receipts.once("c", "first", |it| count(it, "n")).await.unwrap();
    let runs = AtomicUsize::new(0);
    let hasty = inbox.receipts.clone().timeout(Duration::from_secs(3));
    let holder = inbox.receipts.once("c", "holder", async |transaction| {
        count(transaction, "n").await?;
        let blocked = hasty.once("c", "blocked", |transaction| {
            runs.fetch_add(1, Ordering::Relaxed);
            count(transaction, "n")
        });
        Ok(blocked.await.unwrap_err())
    });
    let Outcome::Applied(error) = holder.await.unwrap() else { panic!("a duplicate") };
    assert!(
        error.kind() == ErrorKind::Transient && error.to_string().contains("(code 112)"),
        "{error}"
    );
    assert!(runs.into_inner() > 1);
    assert_eq!(inbox.counted("n").await, 2);
}

#[tokio::test]
async fn an_effect_that_ignores_a_failed_write_is_told_so() {
    let inbox = Inbox::new().await;
    inbox.receipts.once("c", "first", |it| count(it, "n")).await.unwrap();
    let careless = inbox.receipts.once("c", "m", async |mut transaction| {
        let counts = transaction.collection("counts");
        Ok(counts.insert_one(doc! { "_id": "n" }).session(transaction.session()).await.is_ok())
    });
    let error = careless.await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Aborted && error.fix().unwrap().contains("upsert"),
        "{error}"
    );
}
