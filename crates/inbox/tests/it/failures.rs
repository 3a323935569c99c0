//! Which failures under the middleware are the message's, the handler's or the deployment's.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_bus::testing::Outcome;
use dispatcher_bus::{
    Broker, Connector, EventKind, Failure, Message, Publisher, Retry, Route, Subscriber,
    Subscription,
};
use dispatcher_inbox::{MongoLink, Receipts, Transaction};
use dispatcher_testkit::{Mongo, Rabbit, eventually, eventually_within, free_port, unique};
use futures_util::future::join_all;
use mongodb::options::Hint;
use serde_json::json;

use crate::fixture::{
    Inbox, WELL_WITHIN_LOCK_LIFETIME, add, open_transactions, operations, wait_until_unlocked,
};

const SHORT: Duration = Duration::from_secs(3);

/// Makes the write that the message names, and passes any error on with `?`.
async fn write(case: String, message: Message) -> Result<(), Failure> {
    if message.attempt() > 10 {
        return Err(Failure::permanent("it would be retried for ever"));
    }
    let mut transaction = Transaction::of(&message)?;
    let megabytes = |count: usize| "x".repeat(count << 20);
    let nested = (0..185).fold(doc! {}, |inner, _| doc! { "a": inner });
    let (collection, id, update) = match &*case {
        "array id" => ("docs", bson::bson!(["secret", 7]), doc! { "$inc": { "n": 1 } }),
        "wrong type" => ("docs", 1.into(), doc! { "$inc": { "text": 1 } }),
        "overflow" => ("docs", 1.into(), doc! { "$inc": { "n": i64::MAX } }),
        "bad path" => ("docs", 1.into(), doc! { "$set": { "text.secret": 1 } }),
        "bad name" => ("docs", 1.into(), doc! { "$set": { "$secret": 1 } }),
        "null in a name" => ("docs", 1.into(), doc! { "$set": { "secret\0": 1 } }),
        "new id" => ("docs", 1.into(), doc! { "$set": { "_id": 2 } }),
        "deep" => ("docs", 1.into(), doc! { "$set": nested }),
        "invalid" => ("docs", 1.into(), doc! { "$set": { "banned": "secret" } }),
        "not indexable" => ("docs", 1.into(), doc! { "$set": { "place": "secret" } }),
        "duplicate" => ("docs", 2.into(), doc! { "$set": { "text": "secret" } }),
        "large update" => ("docs", 1.into(), doc! { "$set": { "a": megabytes(17) } }),
        "large insert" => {
            let docs = transaction.collection("docs");
            docs.insert_one(doc! { "a": megabytes(17) }).session(transaction.session()).await?;
            return Ok(());
        }
        "large number" => return Ok(bson::serialize_to_bson(&u64::MAX).map(drop)?),
        other => (other, 1.into(), doc! { "$inc": { "n": 1 } }),
    };
    let collection = transaction.collection::<Document>(collection);
    let hint = if case == "hinted" {
        doc! { "missing": 1 }
    } else {
        doc! { "_id": 1 }
    };
    let update = collection.update_one(doc! { "_id": { "$eq": id } }, update).upsert(true);
    update.hint(Hint::Keys(hint)).session(transaction.session()).await?;
    Ok(())
}

fn subscriber(receipts: &Receipts) -> Subscriber {
    Subscriber::new().middleware(receipts.middleware("c").unwrap())
}

/// Records the kind of each final failure.
fn observed(subscriber: Subscriber) -> (Subscriber, Arc<Mutex<Vec<EventKind>>>) {
    let kinds = Arc::<Mutex<Vec<_>>>::default();
    let seen = kinds.clone();
    let subscriber = subscriber.observe(move |event| {
        seen.lock().unwrap().extend(Some(event.kind).filter(|kind| *kind != EventKind::Retry));
    });
    (subscriber, kinds)
}

async fn on_broker(subscriber: Subscriber) -> (Subscription, Publisher, Broker) {
    let (domain, uri) = (unique("shop"), Rabbit::shared().await.uri());
    let broker = Broker::builder(Connector::from_uri(&uri).unwrap(), &domain, "app");
    let broker = broker.drain_timeout(Duration::from_millis(100)).connect().await.unwrap();
    let subscriber = subscriber.bind(Route::publisher(&domain, "app"), "#");
    (subscriber.start(&broker).await.unwrap(), broker.publisher().await.unwrap(), broker)
}

#[tokio::test]
async fn a_write_that_can_never_be_accepted_fails_for_good_with_a_reason_and_no_values() {
    let inbox = Inbox::new().await;
    let indexes = [
        doc! { "key": { "place": "2dsphere" }, "name": "place" },
        doc! { "key": { "text": 1 }, "name": "text", "unique": true },
    ];
    for command in [
        doc! { "create": "docs", "validator": { "banned": { "$exists": false } } },
        doc! { "createIndexes": "docs", "indexes": indexes.to_vec() },
        doc! { "insert": "docs", "documents": [{ "_id": 1, "n": 1, "text": "secret" }] },
    ] {
        inbox.database.run_command(command).await.unwrap();
    }
    let (subscriber, kinds) = observed(subscriber(&inbox.receipts).retry(Retry::forever()));
    let subscriber = subscriber.on("e", write).offline().unwrap();
    let cases = [
        ("array id", "code 53: the _id has a type that is not allowed", 1),
        ("wrong type", "wrong type", 1),
        ("overflow", "not valid", 1),
        ("bad path", "path", 1),
        ("bad name", "name is not allowed", 1),
        ("null in a name", "cannot be converted to BSON", 1),
        ("new id", "immutable", 1),
        ("deep", "nested too deeply", 1),
        ("invalid", "validator", 1),
        ("not indexable", "an index", 1),
        ("large update", "over 16 MiB", 1),
        ("large insert", "must be within 16777216 bytes", 1),
        ("large number", "BSON", 1),
        ("duplicate", "same unique key", 6),
    ];
    let mut wrong = Vec::new();
    for (case, words, expected) in cases {
        let outcome = subscriber.deliver("e", &case).await.unwrap();
        let is_right = matches!(&outcome, Outcome::Failed { attempts, reason }
            if *attempts == expected && reason.contains(words) && !reason.contains("secret"));
        wrong.extend((!is_right).then(|| format!("{case}: {outcome:?}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(*kinds.lock().unwrap(), cases.map(|_| EventKind::UnhandledError));
}

#[tokio::test]
async fn an_outage_or_a_fault_of_the_deployment_costs_a_message_no_attempt() {
    let inbox = Inbox::new().await;
    for command in [
        doc! { "create": "view", "viewOn": "docs", "pipeline": [] },
        doc! { "create": "capped", "capped": true, "size": 4096 },
        doc! { "create": "hinted" },
    ] {
        inbox.database.run_command(command).await.unwrap();
    }
    let unfit = Receipts::new(inbox.database.client().clone(), inbox.database.name(), "capped");
    let uri = format!("mongodb://127.0.0.1:{}/?serverSelectionTimeoutMS=50", free_port());
    let away = Receipts::new(MongoLink::from_uri(&uri).unwrap(), "shop", "receipts");
    let good = &inbox.receipts;
    let cases = [(good, "view"), (good, "capped"), (good, "hinted"), (&unfit, "a"), (&away, "a")];
    let outcomes = cases.map(async |(receipts, case)| {
        let subscriber =
            subscriber(&receipts.clone().timeout(SHORT)).retry(Retry::never()).on("e", write);
        subscriber.offline().unwrap().deliver("e", &case).await.unwrap()
    });
    assert_eq!(join_all(outcomes).await, cases.map(|_| Outcome::Requeued));
}

#[tokio::test]
async fn good_messages_outlast_a_fault_of_the_deployment_and_are_then_applied() {
    let inbox = Inbox::new().await;
    let view = doc! { "create": "counts", "viewOn": "other", "pipeline": [] };
    inbox.database.run_command(view).await.unwrap();
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let handler = async move |_: i32, message: Message| {
        counter.fetch_add(message.is_redelivered().into(), Relaxed);
        Ok(add(&mut Transaction::of(&message)?, "n").await?)
    };
    let (subscription, publisher, _broker) = on_broker(
        subscriber(&inbox.receipts.clone().timeout(SHORT)).retry(Retry::never()).on("e", handler),
    )
    .await;
    for number in 0..3 {
        publisher.publish("e", &number).await.unwrap();
    }
    eventually("runs after a requeue", async || {
        assert_eq!(subscription.failed().count().await.unwrap(), 0);
        runs.load(Relaxed) >= 3
    })
    .await;

    inbox.database.collection::<Document>("counts").drop().await.unwrap();
    eventually("all three", async || inbox.counted("n").await == 3).await;
    assert_eq!(subscription.failed().count().await.unwrap(), 0);
}

#[tokio::test]
async fn a_handler_that_hangs_is_named_as_the_cause_and_its_write_is_undone() {
    let inbox = Inbox::new().await;
    inbox.receipts.ensure_indexes().await.unwrap();
    let hangs = async |_: i32, message: Message| {
        add(&mut Transaction::of(&message)?, "n").await?;
        std::future::pending().await
    };
    let receipts = inbox.receipts.clone().timeout(SHORT);
    let (subscriber, kinds) = observed(subscriber(&receipts).retry(Retry::attempts(2)));
    let outcome = subscriber.on("e", hangs).offline().unwrap().deliver("e", &1).await.unwrap();

    let is_named = matches!(&outcome, Outcome::Failed { attempts: 2, reason }
        if reason.starts_with("the handler did not finish within 3s"));
    assert!(is_named, "{outcome:?}");
    assert_eq!(*kinds.lock().unwrap(), [EventKind::UnhandledError]);
    wait_until_unlocked(Mongo::shared().await, inbox.database.name()).await;
    assert_eq!(inbox.counted("n").await, 0);
}

#[tokio::test]
async fn messages_that_wait_for_a_locked_document_leave_their_slots_to_others() {
    let inbox = Inbox::new().await;
    let counts = inbox.database.collection::<Document>("counts");
    counts.insert_one(doc! { "_id": "k0", "n": 0 }).await.unwrap();
    inbox.receipts.ensure_indexes().await.unwrap();
    let mut holder = inbox.database.client().start_session().await.unwrap();
    holder.start_transaction().await.unwrap();
    let lock = counts.update_one(doc! { "_id": "k0" }, doc! { "$inc": { "n": 1000 } });
    lock.session(&mut holder).await.unwrap();

    let handler =
        async |key: String, message: Message| Ok(add(&mut Transaction::of(&message)?, &key).await?);
    let (_subscription, publisher, _broker) =
        on_broker(subscriber(&inbox.receipts).on("e", handler)).await;
    for key in ["k0"; 64].into_iter().chain(["other"]) {
        publisher.publish("e", &json!(key)).await.unwrap();
    }
    let other = async || inbox.counted("other").await == 1;
    eventually_within(WELL_WITHIN_LOCK_LIFETIME, "the other document", other).await;
    assert_eq!(inbox.counted("k0").await, 0);

    holder.abort_transaction().await.unwrap();
    eventually("those that waited", async || inbox.counted("k0").await == 64).await;
}

#[tokio::test]
async fn a_handler_that_the_bus_cancels_leaves_no_transaction_open() {
    let (mongo, inbox) = (Mongo::shared().await, Inbox::new().await);
    let name = inbox.database.name();
    inbox.database.collection("counts").insert_one(doc! { "_id": "n", "n": 0 }).await.unwrap();
    inbox.receipts.ensure_indexes().await.unwrap();
    let slow = async |_: i32, message: Message| {
        let mut transaction = Transaction::of(&message)?;
        let (counts, slow) =
            (transaction.collection::<Document>("counts"), doc! { "$where": "sleep(50000) || 1" });
        counts.update_one(slow, doc! { "$inc": { "n": 1 } }).session(transaction.session()).await?;
        Ok(())
    };
    let is_running = async || operations(mongo, doc! { "appName": name, "op": "update" }).await > 0;

    let limited = subscriber(&inbox.receipts).handler_timeout(SHORT).retry(Retry::never());
    let (subscription, publisher, _broker) = on_broker(limited.on("e", slow)).await;
    publisher.publish("e", &1).await.unwrap();
    eventually("the failure", async || subscription.failed().count().await.unwrap() == 1).await;
    assert_eq!(inbox.sent("update"), 2, "the slow operation was not sent");
    wait_until_unlocked(mongo, name).await;

    let (_subscription, publisher, broker) =
        on_broker(subscriber(&inbox.receipts).on("e", slow)).await;
    publisher.publish("e", &1).await.unwrap();
    eventually("the slow operation", is_running).await;
    broker.shutdown().await;
    inbox.receipts.wait_for_transactions().await;
    assert_eq!((open_transactions(mongo, name).await, inbox.counted("n").await), (0, 0));
}
