use std::time::Duration;

use bson::doc;
use dispatcher_testkit::{Mongo, eventually, in_time};
use futures_util::future::try_join_all;
use tokio::task::JoinHandle;

use crate::fixture::{EVENT, HOUR, Inbox, WRITERS};

/// A waiter looks again by itself only after 30 s.
const SOONER_THAN_A_LOOK: Duration = Duration::from_secs(20);

/// Starts waiters, and returns once their change stream has been silent for a while.
async fn asleep(inbox: &Inbox, waiters: usize) -> Vec<JoinHandle<()>> {
    inbox.take_commands();
    let spawn = |_| {
        let store = inbox.store.clone();
        tokio::spawn(async move { store.wait(EVENT).await.unwrap() })
    };
    let waiters: Vec<_> = (0..waiters).map(spawn).collect();
    eventually("an idle change stream", async || inbox.sent("getMore") >= 2).await;
    assert!(!waiters.iter().any(JoinHandle::is_finished));
    waiters
}

async fn woken(waiters: Vec<JoinHandle<()>>) {
    tokio::time::timeout(SOONER_THAN_A_LOOK, try_join_all(waiters)).await.unwrap().unwrap();
}

#[tokio::test]
async fn an_append_or_a_nack_wakes_a_waiter() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let waiter = asleep(&inbox, 1).await;
        inbox.append_as(writer, "a").await;
        woken(waiter).await;
        in_time("work that is there", inbox.store.wait(EVENT)).await.unwrap();

        let claim = inbox.claim().await;
        let waiter = asleep(&inbox, 1).await;
        inbox.store.nack(&claim).await.unwrap();
        woken(waiter).await;
    }
}

#[tokio::test]
async fn a_waiter_wakes_at_the_earliest_delay_or_expiry() {
    let inbox = Inbox::new().await;
    let ids = [inbox.append("late").await, inbox.append("soon").await];
    let claims = inbox.store.fetch_batch(EVENT, 2).await.unwrap();
    inbox.store.nack_after(&claims[0], HOUR).await.unwrap();
    let waiter = asleep(&inbox, 1).await;
    inbox.store.nack_after(&claims[1], Duration::from_millis(700)).await.unwrap();
    woken(waiter).await;
    let due_at = *inbox.stored(ids[1]).await.get_datetime("due_at").unwrap();
    assert!(bson::DateTime::now() >= due_at);
    assert_eq!(inbox.claim().await.id(), ids[1]);

    let store = inbox.store.clone().visibility_timeout(Duration::from_millis(700));
    tokio::time::timeout(SOONER_THAN_A_LOOK, store.wait(EVENT)).await.unwrap().unwrap();
    let claimed_at = *inbox.stored(ids[1]).await.get_datetime("inflight_at").unwrap();
    assert!(bson::DateTime::now() >= claimed_at.saturating_add_millis(700));
}

#[tokio::test]
async fn many_waiters_share_one_stream_and_do_not_poll() {
    let inbox = Inbox::new().await;
    let waiters = asleep(&inbox, 30).await;
    assert_eq!(inbox.sent("aggregate"), 1);

    eventually("the waiters to fall silent", async || {
        inbox.take_commands();
        inbox.store.append("other", b"").await.unwrap();
        eventually("two more reads of the stream", async || inbox.sent("getMore") >= 2).await;
        inbox.sent("find") == 0
    })
    .await;
    assert!(!waiters.iter().any(JoinHandle::is_finished));
    inbox.append("a").await;
    woken(waiters).await;
}

#[tokio::test]
async fn a_waiter_outlives_a_cut_link() {
    let mongo = Mongo::shared().await;
    let proxy = mongo.proxy();
    let inbox = Inbox::at(&mongo.uri_via(&proxy)).await;
    let waiter = asleep(&inbox, 1).await;
    proxy.cut();
    proxy.heal();
    eventually("a new stream", async || inbox.sent("aggregate") >= 2).await;
    let direct = mongo.client().await.database(inbox.database.name());
    let message = doc! { "event_name": EVENT, "status": "pending" };
    direct.collection("messages").insert_one(message).await.unwrap();
    woken(waiter).await;
}
