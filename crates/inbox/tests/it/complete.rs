use std::sync::Mutex;
use std::time::Duration;

use bson::doc;
use dispatcher_inbox::ErrorKind;
use dispatcher_testkit::{eventually, in_time};
use futures_util::future::try_join_all;

use crate::fixture::{EVENT, Inbox, WRITERS, by_id, count};

#[tokio::test]
async fn a_failed_effect_is_undone_and_its_claim_still_holds() {
    let inbox = Inbox::new().await;
    inbox.append("a").await;
    let claim = inbox.claim().await;
    let failed = inbox.store.complete(&claim, async |transaction| {
        count(transaction, "n").await?;
        Err::<(), _>("out of stock".into())
    });
    assert_eq!(failed.await.unwrap_err().to_string(), "the effect failed: out of stock");
    assert_eq!(inbox.counted("n").await, 0);

    inbox.store.complete(&claim, |it| count(it, "n")).await.unwrap();
    let again = inbox.store.complete(&claim, |it| count(it, "n")).await;
    assert_eq!(again.unwrap_err().kind(), ErrorKind::StaleClaim);
    assert_eq!(inbox.counted("n").await, 1);
}

#[tokio::test]
async fn a_claim_that_is_taken_over_during_its_effect_commits_nothing() {
    let inbox = Inbox::new().await;
    let id = inbox.append("a").await;
    inbox.database.create_collection("counts").await.unwrap();
    let slow = inbox.claim().await;
    let outcome = inbox.store.complete(&slow, async |transaction| {
        count(transaction, "slow").await?;
        inbox.expire(id).await;
        Ok(inbox.store.complete(&inbox.claim().await, |it| count(it, "fast")).await?)
    });
    assert_eq!(outcome.await.unwrap_err().kind(), ErrorKind::StaleClaim);
    assert_eq!([inbox.counted("slow").await, inbox.counted("fast").await], [0, 1]);
}

#[tokio::test]
async fn a_batch_is_completed_whole_or_not_at_all() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let store = inbox.store.clone().checkpoint("checkpoints", "c");
        let other = store.append("other", b"").await.unwrap();
        for name in ["a", "b", "c"] {
            inbox.append_as(writer, name).await;
        }
        let mut claims = store.fetch_batch(EVENT, 3).await.unwrap();
        let highest = claims[2].id();
        claims.extend(store.fetch("other").await.unwrap());
        store.nack(&claims[1]).await.unwrap();
        claims.push(inbox.claim().await);

        // The batch holds the message's new claim too, and would apply it twice.
        let refused = store.complete_batch(&claims, |it| count(it, "n")).await;
        assert_eq!(refused.unwrap_err().sequence_id(), Some(claims[1].id()));
        assert_eq!((inbox.counted("n").await, store.stats(None).await.unwrap().acked), (0, 0));

        claims.remove(1);
        store.complete_batch(&claims, |it| count(it, "n")).await.unwrap();
        assert_eq!((inbox.counted("n").await, store.stats(None).await.unwrap().acked), (1, 4));
        let checkpoints = inbox.checkpoints.list(None).await.unwrap();
        let values: Vec<_> = checkpoints.into_iter().map(|it| it.value).collect();
        assert_eq!(values, [highest, other].map(|id| id.to_string()));
    }
}

#[tokio::test]
async fn spawned_effects_that_conflict_are_run_again_until_each_has_committed() {
    let inbox = Inbox::new().await;
    let mut tasks = Vec::new();
    for _ in 0..8 {
        inbox.append("").await;
    }
    for claim in inbox.store.fetch_batch(EVENT, 8).await.unwrap() {
        let (store, key) = (inbox.store.clone().checkpoint("checkpoints", "c"), "n".to_owned());
        tasks.push(tokio::spawn(async move {
            store.complete(&claim, async |it| count(it, &key).await).await.unwrap();
        }));
    }
    try_join_all(tasks).await.unwrap();
    assert_eq!(inbox.counted("n").await, 8);
    assert!(inbox.sent("startTransaction") > 8, "there was no conflict");
}

#[tokio::test]
async fn an_effect_that_keeps_its_transaction_fails_rather_than_hangs() {
    let inbox = Inbox::new().await;
    let id = inbox.append("a").await;
    let (claim, kept) = (inbox.claim().await, Mutex::new(None));
    let keeps = inbox.store.complete(&claim, async |it| Ok(kept.lock().unwrap().replace(it)));
    assert!(keeps.await.unwrap_err().to_string().contains("kept its transaction"));
    assert_eq!(inbox.status(id).await, "inflight");
}

#[tokio::test]
async fn a_transaction_left_open_on_an_expired_message_holds_up_no_other() {
    let inbox = Inbox::new().await;
    let locked = inbox.append("a").await;
    inbox.claim().await;
    inbox.expire(locked).await;
    // What a worker leaves when it dies between its ack and its commit.
    let mut session = inbox.database.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let ack = inbox.messages.update_one(by_id(locked), doc! { "$set": { "status": "acked" } });
    ack.session(&mut session).await.unwrap();

    let free = inbox.append("b").await;
    let impatient = inbox.store.clone().timeout(Duration::from_secs(30));
    assert_eq!(impatient.fetch(EVENT).await.unwrap().unwrap().id(), free);

    session.abort_transaction().await.unwrap();
    in_time("the expiry", inbox.store.wait(EVENT)).await.unwrap();
    let again = eventually("the message", async || inbox.store.fetch(EVENT).await.unwrap());
    assert_eq!(again.await.id(), locked);
}

#[tokio::test]
async fn a_completed_message_that_a_go_worker_brings_back_is_not_handed_out_again() {
    let inbox = Inbox::new().await;
    let id = inbox.append("a").await;
    inbox.store.complete(&inbox.claim().await, |it| count(it, "n")).await.unwrap();
    // What the Go package's Nack writes, whoever holds the message.
    let nack = doc! {
        "$set": { "status": "pending" }, "$inc": { "retry_count": 1 }, "$unset": { "inflight_at": "" },
    };
    inbox.messages.update_one(by_id(id), nack.clone()).await.unwrap();
    inbox.assert_none_due().await;
    inbox.messages.update_one(by_id(id), nack).await.unwrap();
    assert!(inbox.store.fetch_batch(EVENT, 5).await.unwrap().is_empty());
    assert_eq!(inbox.status(id).await, "acked");
}
