//! The cases in which the Go package loses or repeats a message.

use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, doc};
use dispatcher_inbox::{Claim, ErrorKind, SequenceId};
use dispatcher_testkit::{eventually, in_time};

use crate::fixture::{EVENT, HOUR, Inbox, WRITERS, ago, count, go_message, with};

async fn assert_fenced_out(inbox: &Inbox, claim: &Claim) {
    let (store, before) = (&inbox.store, inbox.stored(claim.id()).await);
    let outcomes = [
        store.ack(claim).await,
        store.nack(claim).await,
        store.extend(&mut claim.clone()).await,
        store.complete(claim, async |_| panic!("the effect of a stale claim ran")).await,
    ];
    for outcome in outcomes {
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.sequence_id()), (ErrorKind::StaleClaim, Some(claim.id())));
    }
    assert_eq!(store.ack_batch(std::slice::from_ref(claim)).await.unwrap(), [claim.id()]);
    assert_eq!(inbox.stored(claim.id()).await, before);
}

#[tokio::test]
async fn a_lower_id_with_a_later_time_is_fetched_after_a_checkpoint() {
    let inbox = Inbox::new().await;
    let message = |id, age| {
        with(go_message(""), doc! { "_id": ObjectId::from_bytes([id; 12]), "timestamp": ago(age) })
    };
    let y = inbox.insert(message(1, HOUR)).await;
    let x = inbox.insert(message(2, HOUR * 2)).await;
    let store = inbox.store.clone().checkpoint("checkpoints", "c");
    store.complete(&inbox.claim().await, async |_| Ok(())).await.unwrap();
    assert_eq!(inbox.checkpoints.load(EVENT, "c").await.unwrap(), Some(x.to_string()));

    assert_eq!(store.fetch(EVENT).await.unwrap().unwrap().id(), y);
}

#[tokio::test]
async fn a_message_behind_the_checkpoint_comes_again_after_expiry_or_a_nack() {
    for nacked in [false, true] {
        let inbox = Inbox::new().await;
        let store = inbox.store.clone().checkpoint("checkpoints", "c");
        let ids = [inbox.append("a").await, inbox.append("b").await];
        let (a, b) = (inbox.claim().await, inbox.claim().await);
        store.complete(&b, async |_| Ok(())).await.unwrap();
        assert_eq!(inbox.checkpoints.load(EVENT, "c").await.unwrap(), Some(ids[1].to_string()));
        match nacked {
            true => store.nack(&a).await.unwrap(),
            false => inbox.expire(ids[0]).await,
        }
        let again = eventually("a to come again", async || store.fetch(EVENT).await.unwrap());
        assert_eq!(again.await.id(), ids[0]);
    }
}

#[tokio::test]
async fn each_expiry_counts_and_at_the_limit_the_message_is_dead() {
    for writer in WRITERS {
        let mut inbox = Inbox::new().await;
        inbox.store = inbox.store.max_attempts(3).visibility_timeout(Duration::from_millis(20));
        let id = inbox.append_as(writer, "crashes its worker").await;
        for attempt in 0..3 {
            assert_eq!(inbox.claim().await.message().retry_count, attempt);
        }
        eventually("the message to die", async || {
            inbox.assert_none_due().await;
            inbox.status(id).await == "dead"
        })
        .await;
        let [dead] = inbox.store.list_dead(EVENT, None, 9).await.unwrap().try_into().unwrap();
        assert_eq!(
            (dead.retry_count, dead.dead_reason.unwrap()),
            (3, "its last claim expired".into())
        );
    }
}

#[tokio::test]
async fn a_worker_whose_claim_was_taken_over_is_refused() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let id = inbox.append_as(writer, "a").await;
        let first = inbox.claim().await;
        let claimed_at = *inbox.stored(id).await.get_datetime("inflight_at").unwrap();
        let hasty = inbox.store.clone().visibility_timeout(Duration::from_millis(1));
        let second = eventually("a takeover", async || hasty.fetch(EVENT).await.unwrap()).await;

        assert_fenced_out(&inbox, &first).await;
        // The token alone is enough, where both claims fall in one millisecond.
        let taken_at = *inbox.stored(id).await.get_datetime("inflight_at").unwrap();
        inbox.set(id, doc! { "inflight_at": claimed_at }).await;
        assert_fenced_out(&inbox, &first).await;
        inbox.set(id, doc! { "inflight_at": taken_at }).await;
        inbox.store.ack(&second).await.unwrap();
        assert_fenced_out(&inbox, &first).await;
    }
}

#[tokio::test]
async fn a_worker_whose_claim_a_go_worker_took_over_is_refused() {
    let inbox = Inbox::new().await;
    let id = inbox.append("a").await;
    let claim = inbox.claim().await;
    // All that the Go package's Fetch writes. The token stays as it was.
    let later = DateTime::now().saturating_add_duration(HOUR);
    inbox.set(id, doc! { "status": "inflight", "inflight_at": later }).await;
    assert_fenced_out(&inbox, &claim).await;
}

#[tokio::test]
async fn a_nack_after_an_ack_is_refused() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        inbox.append_as(writer, "a").await;
        let claim = inbox.claim().await;
        inbox.store.ack(&claim).await.unwrap();
        assert_eq!(inbox.store.nack(&claim).await.unwrap_err().kind(), ErrorKind::StaleClaim);
        inbox.assert_none_due().await;
    }
}

#[tokio::test]
async fn advancing_to_an_older_id_keeps_the_newer() {
    let Inbox { checkpoints, .. } = Inbox::new().await;
    let id = |number: u8| format!("{number:024x}").parse::<SequenceId>().unwrap();
    let advances = [3, 200, 9, 17, 1].map(|number| checkpoints.advance(EVENT, "c", id(number)));
    futures_util::future::try_join_all(advances).await.unwrap();
    checkpoints.advance(EVENT, "c", id(199)).await.unwrap();
    assert_eq!(checkpoints.load(EVENT, "c").await.unwrap(), Some(id(200).to_string()));
}

#[tokio::test]
async fn pairs_that_join_to_the_same_key_have_a_document_each() {
    for old_form in [None, Some(("a:b", "c")), Some(("a", "b:c"))] {
        let Inbox { checkpoints, database, .. } = Inbox::new().await;
        let stored = database.collection::<Document>("checkpoints");
        let pairs = [("a:b", "c"), ("a", "b:c")];
        if let Some((event, consumer)) = old_form {
            let old = doc! {
                "_id": "a:b:c", "event_name": event, "consumer_id": consumer,
                "checkpoint": "old", "updated_at": ago(HOUR),
            };
            stored.insert_one(old).await.unwrap();
        }
        for pair in pairs {
            let loaded = checkpoints.load(pair.0, pair.1).await.unwrap();
            assert_eq!(loaded, (old_form == Some(pair)).then(|| "old".into()));
            checkpoints.save(pair.0, pair.1, pair.0).await.unwrap();
        }
        assert_eq!(stored.count_documents(doc! {}).await.unwrap(), 2);
        assert!(checkpoints.delete("a:b", "c").await.unwrap());
        assert_eq!(checkpoints.load("a:b", "c").await.unwrap(), None);
        assert_eq!(checkpoints.load("a", "b:c").await.unwrap(), Some("a".into()));
    }
}

#[tokio::test]
async fn no_time_and_no_id_that_the_client_made_reaches_the_server() {
    fn times_and_ids(value: &Bson, found: &mut Vec<Bson>) {
        match value {
            Bson::DateTime(_) | Bson::ObjectId(_) => found.push(value.clone()),
            Bson::Array(items) => items.iter().for_each(|item| times_and_ids(item, found)),
            // A fence echoes the time that the server gave, and can only be compared for equality.
            Bson::Document(fields) => (fields.iter())
                .filter(|(key, value)| *key != "inflight_at" || value.as_datetime().is_none())
                .for_each(|(_, value)| times_and_ids(value, found)),
            _ => {}
        }
    }
    let inbox = Inbox::new().await;
    let store = inbox.store.clone().checkpoint("checkpoints", "c");
    store.append(EVENT, b"a").await.unwrap();
    store.append_unique(EVENT, "key", b"b").await.unwrap();
    let mut sent = Vec::new();
    times_and_ids(&inbox.take_commands().into(), &mut sent);
    assert_eq!(sent, []);

    let mut claim = inbox.claim().await;
    store.extend(&mut claim).await.unwrap();
    store.nack_after(&claim, Duration::from_millis(1)).await.unwrap();
    store.complete(&inbox.claim().await, async |_| Ok(())).await.unwrap();
    in_time("work", store.wait(EVENT)).await.unwrap();
    store.ack_batch(&store.fetch_batch(EVENT, 5).await.unwrap()).await.unwrap();
    store.purge(HOUR).await.unwrap();
    inbox.receipts.once("c", "m", async |_| Ok(())).await.unwrap();
    times_and_ids(&inbox.take_commands().into(), &mut sent);
    assert!(!sent.is_empty() && sent.iter().all(|it| it.as_datetime().is_none()), "{sent:?}");
}

#[tokio::test]
async fn a_crash_after_the_effect_leaves_no_effect_ack_or_checkpoint() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let store = inbox.store.clone().checkpoint("checkpoints", "c");
        let id = inbox.append_as(writer, "a").await;
        let state = async || {
            let checkpoint = inbox.checkpoints.load(EVENT, "c").await.unwrap();
            (inbox.counted("n").await, inbox.status(id).await, checkpoint)
        };

        let written = tokio::sync::Notify::new();
        let claim = inbox.claim().await;
        let hangs = store.complete(&claim, async |transaction| {
            count(transaction, "n").await?;
            written.notify_one();
            std::future::pending::<Result<(), _>>().await
        });
        tokio::select! {
            outcome = hangs => panic!("{outcome:?}"),
            () = written.notified() => {}
        }
        assert_eq!(state().await, (0, "inflight".into(), None));

        inbox.expire(id).await;
        store.complete(&inbox.claim().await, |it| count(it, "n")).await.unwrap();
        assert_eq!(state().await, (1, "acked".into(), Some(id.to_string())));
    }
}
