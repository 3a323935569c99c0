use std::time::Duration;

use bson::{Document, doc};
use dispatcher_inbox::{MessageStore, Outcome, Receipts};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};
use futures_util::TryStreamExt;

use crate::fixture::{EVENT, HOUR, Inbox, Writer};

/// Each index's name, with its TTL in seconds where it has one.
async fn indexes(inbox: &Inbox, collection: &str) -> Vec<String> {
    let list = inbox.database.collection::<Document>(collection).list_indexes().await.unwrap();
    let describe = |index: mongodb::IndexModel| {
        let options = index.options.unwrap();
        let ttl = options.expire_after.map(|ttl| format!(" {}", ttl.as_secs()));
        options.name.unwrap() + &ttl.unwrap_or_default()
    };
    list.map_ok(describe).try_collect().await.unwrap()
}

#[tokio::test]
async fn the_first_use_makes_the_go_packages_indexes_and_ours() {
    let inbox = Inbox::new().await;
    inbox.store.clone().ttl(HOUR).append(EVENT, b"").await.unwrap();
    let expected = [
        "_id_",
        "event_name_1_status_1_timestamp_1",
        "event_name_1__id_1",
        "status_1_inflight_at_1",
        "event_name_1_due_at_1_timestamp_1__id_1",
        "event_name_1_inflight_at_1",
        "event_name_1_dedup_key_1",
        "acked_at_1 3600",
    ];
    assert_eq!(indexes(&inbox, "messages").await, expected);

    // The Go package asks for the same index at each start, which fails if ours differs.
    let go = doc! {
        "key": { "acked_at": 1 }, "name": "acked_at_1", "expireAfterSeconds": 3600,
        "partialFilterExpression": { "status": "acked" },
    };
    inbox
        .database
        .run_command(doc! { "createIndexes": "messages", "indexes": [go] })
        .await
        .unwrap();
}

#[tokio::test]
async fn indexes_under_other_names_are_kept_and_used() {
    let inbox = Inbox::new().await;
    let named = [
        doc! { "key": { "event_name": 1.0, "status": 1_i64, "timestamp": 1 }, "name": "by_status" },
        doc! { "key": { "acked_at": 1 }, "name": "acked_ttl", "expireAfterSeconds": 5 },
    ];
    let create = doc! { "createIndexes": "messages", "indexes": named.to_vec() };
    inbox.database.run_command(create).await.unwrap();
    inbox.store.clone().ttl(HOUR).ensure_indexes().await.unwrap();
    assert_eq!(indexes(&inbox, "messages").await[1..3], ["by_status", "acked_ttl 3600"]);
    assert_eq!(inbox.store.stats(None).await.unwrap().total, 0);
}

#[tokio::test]
async fn a_ttl_can_be_set_changed_and_removed_but_never_by_accident() {
    let inbox = Inbox::new().await;
    let Inbox { store, checkpoints, .. } = &inbox;
    let ttls = async || {
        let mut all = Vec::new();
        for collection in ["messages", "checkpoints"] {
            all.extend(indexes(&inbox, collection).await.into_iter().filter(|it| it.contains(' ')));
        }
        all
    };
    let expected = |ttl| ["acked", "updated"].map(|it| format!("{it}_at_1 {ttl}"));
    for (ttl, seconds) in [(HOUR, 3600), (Duration::from_millis(60_001), 61)] {
        store.clone().ttl(ttl).ensure_indexes().await.unwrap();
        checkpoints.clone().ttl(ttl).ensure_indexes().await.unwrap();
        assert_eq!(ttls().await, expected(seconds));
    }
    store.ensure_indexes().await.unwrap();
    checkpoints.ensure_indexes().await.unwrap();
    assert_eq!(ttls().await, expected(61));

    store.remove_ttl().await.unwrap();
    checkpoints.remove_ttl().await.unwrap();
    assert_eq!(ttls().await, [""; 0]);
}

#[tokio::test]
async fn a_ttl_deletes_acked_messages_checkpoints_and_receipts_and_nothing_else() {
    let options = MongoOptions::new().arg("--setParameter").arg("ttlMonitorSleepSecs=1");
    let mongo = Mongo::start(options).await;
    let inbox = Inbox::at(&mongo.uri()).await;
    let ttl = Duration::from_secs(1);
    let (store, receipts) = (inbox.store.clone().ttl(ttl), inbox.receipts.clone().ttl(ttl));
    let returned = store.append(EVENT, b"").await.unwrap();
    inbox.set(returned, doc! { "acked_at": crate::fixture::ago(HOUR) }).await;
    store.force_ack(inbox.append("").await).await.unwrap();
    inbox.checkpoints.clone().ttl(ttl).save(EVENT, "c", "1").await.unwrap();
    // A receipt keeps the expiry that it was written with, even when it is found as a duplicate.
    let lasting = async |by: &Receipts| by.once("other", "m", async |_| Ok(())).await.unwrap();
    lasting(&inbox.receipts).await;
    lasting(&receipts).await;
    receipts.once("c", "m", async |_| Ok(())).await.unwrap();

    eventually("the message to go", async || store.stats(None).await.unwrap().acked == 0).await;
    eventually("the checkpoint to go", async || {
        inbox.checkpoints.list(None).await.unwrap().is_empty()
    })
    .await;
    eventually("the receipt to go", async || {
        receipts.once("c", "m", async |_| Ok(())).await.unwrap() == Outcome::Applied(())
    })
    .await;
    assert_eq!(lasting(&inbox.receipts).await, Outcome::Duplicate);
    assert_eq!(inbox.status(returned).await, "pending");
}

#[tokio::test]
async fn a_dropped_index_is_an_error_with_its_fix_and_never_a_scan_or_a_duplicate() {
    let inbox = Inbox::new().await;
    inbox.append("a").await;
    inbox.messages.drop_indexes().await.unwrap();
    let fetch = inbox.store.fetch(EVENT).await.unwrap_err();
    let append = inbox.store.append_unique(EVENT, "key", b"").await.unwrap_err();
    for error in [fetch, append] {
        assert!(error.fix().unwrap().contains("call ensure_indexes"), "{error}");
    }
    inbox.store.ensure_indexes().await.unwrap();
    assert!(inbox.store.fetch(EVENT).await.unwrap().is_some());
}

#[tokio::test]
async fn a_first_use_waits_for_the_indexes_that_another_process_is_building() {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let inbox = Inbox::at(&mongo.uri()).await;
    let id = inbox.append_as(Writer::Go, "a").await;
    let hang =
        |mode| doc! { "configureFailPoint": "hangAfterStartingIndexBuildUnlocked", "mode": mode };
    mongo.admin(hang("alwaysOn")).await;
    let other = MessageStore::new(mongo.client().await, inbox.database.name(), "messages");

    let meanwhile = async {
        eventually("the build", async || indexes(&inbox, "messages").await.len() == 7).await;
        let release = async {
            eventually("a waiting request", async || inbox.sent("createIndexes") > 0).await;
            mongo.admin(hang("off")).await;
        };
        tokio::join!(async { inbox.store.fetch(EVENT).await.unwrap() }, release).0
    };
    let (built, fetched) = tokio::join!(other.ensure_indexes(), meanwhile);
    built.unwrap();
    assert_eq!(fetched.unwrap().id(), id);
}
