use std::fmt::Debug;
use std::time::Duration;

use bson::doc;
use dispatcher_inbox::{
    Error, ErrorKind, MAX_BATCH, MAX_NAME_BYTES, MAX_PAYLOAD_BYTES, MessageStore, MongoLink,
    SequenceId,
};
use dispatcher_testkit::{Mongo, MongoOptions, free_port, in_time};
use futures_util::future::join_all;

use crate::fixture::{EVENT, HOUR, Inbox, by_id};

#[track_caller]
fn assert_refused(outcome: Result<impl Debug, Error>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        format!("{error:#}").contains(words) && error.kind() != ErrorKind::Transient,
        "{error}"
    );
}

#[tokio::test]
async fn bad_input_is_refused_before_anything_is_sent() {
    let inbox = Inbox::new().await;
    let Inbox { store, checkpoints, receipts, .. } = &inbox;
    let (huge, long) = (vec![0; MAX_PAYLOAD_BYTES + 1], "x".repeat(MAX_NAME_BYTES + 1));
    let nothing = async |_| Ok(());

    assert_refused(store.append(EVENT, &huge).await, "payload is 15728641 bytes, and the limit is");
    assert_refused(store.append_unique(EVENT, "key", &huge).await, "the payload is");
    assert_refused(store.append("", b"").await, "the event name is empty");
    assert_refused(store.append(&long, b"").await, "the event name is over 1024 bytes");
    assert_refused(store.append_unique(EVENT, "", b"").await, "the deduplication key is empty");
    assert_refused(store.fetch("").await, "the event name is empty");
    assert_refused(store.wait("").await, "the event name is empty");
    assert_refused(store.stats(Some("")).await, "the event name is empty");
    assert_refused(checkpoints.save(EVENT, "", "1").await, "the consumer name is empty");
    assert_refused(checkpoints.delete_event("").await, "the event name is empty");
    assert_refused(receipts.once("", "m", nothing).await, "the consumer name is empty");
    assert_refused(receipts.once("c", "", nothing).await, "the message has no id");
    assert_refused(receipts.once("c", &long, nothing).await, "the message id is over");
    let too_many = receipts.once_batch("c", &["m"; MAX_BATCH + 1], async |_, _| Ok(()));
    assert_refused(too_many.await, "the batch has 1001 messages");

    assert_refused(store.clone().ttl(Duration::ZERO).fetch(EVENT).await, "the TTL must be");
    assert_refused(store.clone().ttl(Duration::MAX).ensure_indexes().await, "the TTL must be");
    assert_refused(store.clone().max_attempts(0).fetch(EVENT).await, "max_attempts must be");
    let instant = store.clone().visibility_timeout(Duration::ZERO);
    assert_refused(instant.fetch(EVENT).await, "the visibility timeout must be");
    assert_refused(store.complete_batch(&[], nothing).await, "the batch is empty");
    assert_refused(
        receipts.clone().ttl(Duration::ZERO).once("c", "m", nothing).await,
        "the TTL must be",
    );
    let nameless = MessageStore::new(inbox.database.client().clone(), "shop", "");
    assert_refused(nameless.stats(None).await, "the collection name is empty");
    assert_eq!(inbox.take_commands(), []);
}

#[tokio::test]
async fn a_malformed_id_and_an_unknown_id_are_different_errors() {
    for text in ["", "xyz", &"å".repeat(12), &"a".repeat(10_000)] {
        let error = text.parse::<SequenceId>().unwrap_err();
        assert!(error.kind() == ErrorKind::MalformedId && error.to_string().len() < 150);
    }
    let inbox = Inbox::new().await;
    let (store, id) = (&inbox.store, inbox.append("a").await);
    let claim = inbox.claim().await;
    inbox.messages.delete_one(by_id(id)).await.unwrap();
    for outcome in [
        store.force_ack(id).await,
        store.revive(id).await,
        store.ack(&claim).await,
        store.nack(&claim).await,
        store.extend(&mut claim.clone()).await,
        store.complete(&claim, async |_| Ok(())).await,
    ] {
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.sequence_id()), (ErrorKind::UnknownId, Some(id)));
    }
}

#[tokio::test]
async fn a_standalone_server_is_refused_with_the_fix() {
    let mongo = Mongo::start(MongoOptions::new().standalone()).await;
    let Inbox { store, checkpoints, receipts, .. } = Inbox::at(&mongo.uri()).await;
    for outcome in [
        store.append(EVENT, b"").await.map(drop),
        store.wait(EVENT).await,
        checkpoints.save(EVENT, "c", "1").await,
        receipts.once("c", "m", async |_| Ok(())).await.map(drop),
    ] {
        assert_eq!(outcome.as_ref().unwrap_err().kind(), ErrorKind::Standalone);
        assert_refused(outcome, "--replSet");
    }
}

#[tokio::test]
async fn a_member_with_no_config_yet_is_a_transient_error() {
    let mongo = Mongo::start(MongoOptions::new().standalone().arg("--replSet=rs")).await;
    let uri = format!("mongodb://{}/?directConnection=true", mongo.address());
    let error = Inbox::at(&uri).await.store.append(EVENT, b"").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Transient, "{error}");
}

#[tokio::test]
async fn an_unreachable_server_is_a_transient_error_with_no_password() {
    let uri =
        format!("mongodb://app:hunter2@127.0.0.1:{}/?serverSelectionTimeoutMS=50", free_port());
    let store = MessageStore::new(MongoLink::from_uri(&uri).unwrap(), "shop", "messages");
    let error = store.fetch(EVENT).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Transient && error.to_string().contains("shop.messages"),
        "{error}"
    );
    assert!(!format!("{error} {error:?} {store:?}").contains("hunter2"));
}

#[tokio::test]
async fn the_documented_privileges_are_enough_and_a_missing_one_is_named() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let store_of = async |role: &str| {
        let roles = [doc! { "role": role, "db": "shop" }].to_vec();
        mongo.admin(doc! { "createUser": role, "pwd": "secret", "roles": roles }).await;
        let link = MongoLink::from_uri(&mongo.uri_as(role, "secret")).unwrap();
        MessageStore::new(link, "shop", "messages")
    };
    let store = store_of("readWrite").await.ttl(HOUR).checkpoint("checkpoints", "c");
    store.append(EVENT, b"").await.unwrap();
    let claim = store.fetch(EVENT).await.unwrap().unwrap();
    store.complete(&claim, async |_| Ok(())).await.unwrap();
    assert_refused(store.ttl(HOUR * 2).ensure_indexes().await, "collMod");

    let reader = store_of("read").await;
    assert_eq!(reader.stats(None).await.unwrap().acked, 1);
    assert_refused(reader.append(EVENT, b"").await, "the role readWrite on shop");
}

#[tokio::test]
async fn the_drivers_error_is_no_source_where_it_quotes_a_payload() {
    let inbox = Inbox::new().await;
    let index = doc! { "key": { "data": 1 }, "name": "data", "unique": true };
    let create = doc! { "createIndexes": "messages", "indexes": [index] };
    inbox.database.run_command(create).await.unwrap();
    inbox.append("card 4000").await;

    let error = inbox.store.append(EVENT, b"card 4000").await.unwrap_err();
    assert!(error.to_string().contains("code 11000"), "{error}");
    assert!(std::error::Error::source(&error).is_none(), "{error:?}");
}

#[tokio::test]
async fn a_silent_server_costs_each_first_use_one_timeout() {
    let mongo = Mongo::shared().await;
    let proxy = mongo.proxy();
    let inbox = Inbox::at(&mongo.uri_via(&proxy)).await;
    inbox.append("a").await;
    let claim = inbox.claim().await;
    proxy.hold();

    let second = Duration::from_secs(1);
    let store = inbox.store.clone().checkpoint("checkpoints", "c").timeout(second);
    let error = store.complete(&claim, async |_| Ok(())).await.unwrap_err();
    assert!(error.to_string().contains("within 1s"), "{error}");

    // One after another, they would outlast the test's time limit.
    let receipts = inbox.receipts.clone().timeout(second);
    let calls = (0..300).map(|_| receipts.once("c", "m", async |_| Ok(())));
    for outcome in in_time("every call to end", join_all(calls)).await {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Transient);
    }
}
