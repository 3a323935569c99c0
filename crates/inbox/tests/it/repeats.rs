//! Only a true repeat is dropped.

use bson::{Document, doc};
use dispatcher_bus::testing::{Offline, Outcome};
use dispatcher_bus::{
    Broker, Failure, Message, Properties, Publisher, Route, Subscriber, Tapeworm, Types,
};
use dispatcher_inbox::{ErrorKind, Once, Transaction};
use dispatcher_testkit::{Rabbit, eventually, unique};
use mongodb::options::{Collation, CollationStrength};
use serde_json::{Value, json};

use crate::fixture::{EVENT, Inbox, add, count};

const HANDLED: Outcome = Outcome::Handled { attempts: 1 };

/// Counts the messages or events of each type.
async fn by_type(_: Value, message: Message) -> Result<(), Failure> {
    Ok(add(&mut Transaction::of(&message)?, message.message_type().unwrap()).await?)
}

fn subscriber(once: Once, types: impl Into<Types>) -> Subscriber {
    Subscriber::new().middleware(once).on(types, by_type)
}

fn of_commits(inbox: &Inbox, types: impl Into<Types>) -> Offline {
    subscriber(inbox.receipts.middleware("c").unwrap(), types).envelope(Tapeworm).offline().unwrap()
}

async fn deliver(subscriber: &Offline, id: &str, headers: Value, body: Value) -> Outcome {
    let mut properties = Properties::default();
    (properties.message_id, properties.message_type) = (Some(id.into()), Some("e".into()));
    properties.headers = headers.as_object().unwrap().clone();
    subscriber.deliver_raw(properties, body.to_string()).await
}

#[track_caller]
fn assert_differs(outcome: Outcome, parts: &str) {
    let words = format!("they differ in: {parts};");
    let is_named = matches!(&outcome, Outcome::Failed { reason, .. } if reason.contains(&words));
    assert!(is_named, "{outcome:?}");
}

async fn make_case_insensitive(inbox: &Inbox, collection: &str) {
    let collation = Collation::builder().locale("en").strength(CollationStrength::Secondary);
    inbox.database.create_collection(collection).collation(collation.build()).await.unwrap();
}

#[tokio::test]
async fn a_known_id_from_another_publisher_or_of_another_type_goes_to_the_failure_queue() {
    let (inbox, domain, uri) = (Inbox::new().await, unique("shop"), Rabbit::shared().await.uri());
    let app = async |name| Broker::connect(&uri, &domain, name).await.unwrap();
    let billing = subscriber(inbox.receipts.middleware("billing").unwrap(), Types::any())
        .bind(Route::publisher(&domain, "orders"), "#")
        .bind(Route::publisher(&domain, "refunds"), "#")
        .concurrency(1);
    let failed = billing.start(&app("billing").await).await.unwrap().failed();
    let (orders, refunds) =
        (app("orders").await.publisher().await, app("refunds").await.publisher().await);
    let (orders, refunds) = (orders.unwrap(), refunds.unwrap());
    let send = async |publisher: &Publisher, event, amount: i32| {
        publisher.publish(event, &json!({"amount": amount})).message_id("1042").await.unwrap();
    };

    send(&orders, "order.paid", 80).await;
    send(&orders, "order.paid", 80).await;
    send(&refunds, "refund.issued", -80).await;
    send(&orders, "order.shipped", 80).await;
    send(&refunds, "order.paid", 80).await;
    send(&orders, "order.paid", 81).await;

    eventually("four failures", async || failed.count().await.unwrap() == 4).await;
    let reasons = failed.list(9).await.unwrap().into_iter().map(|it| it.reason);
    let parts = reasons.map(|it| it.split([':', ';']).nth(2).unwrap().trim().to_owned());
    let mut parts = Vec::from_iter(parts);
    parts.sort();
    assert_eq!(parts, ["content", "content, type, exchange", "exchange", "type"]);
    assert_eq!(inbox.counted("order.paid").await, 1);
}

#[tokio::test]
async fn an_id_of_the_applications_own_lets_both_messages_be_applied() {
    let inbox = Inbox::new().await;
    let once = inbox.receipts.middleware("c").unwrap();
    let once = once.id_by(|message| Some(format!("{} {}", message.header("from")?, message.id()?)));
    let subscriber = subscriber(once, "e").offline().unwrap();
    for from in ["orders", "refunds", "orders"] {
        assert_eq!(deliver(&subscriber, "1", json!({"from": from}), json!(from)).await, HANDLED);
    }
    assert_eq!(inbox.counted("e").await, 2);
}

#[tokio::test]
async fn a_replayed_commit_is_a_repeat_and_one_of_another_collection_is_not() {
    let inbox = Inbox::new().await;
    let subscriber = of_commits(&inbox, "e");
    let events = |total: i32| json!([{"type": "e", "total": total}]);
    let first = json!({"streamId": "s", "events": events(5), "isDispatched": false});
    let again =
        json!({"isDispatched": true, "events": [{"total": 5, "type": "e"}], "streamId": "s"});
    let (ours, replayed) =
        (json!({"collection": "a"}), json!({"collection": "a", "replayed": true, "tenant": "t"}));

    assert_eq!(deliver(&subscriber, "1", ours.clone(), first.clone()).await, HANDLED);
    assert_eq!(deliver(&subscriber, "1", replayed, again).await, HANDLED);
    assert_eq!(deliver(&subscriber, "1", json!({}), first.clone()).await, HANDLED);
    assert_differs(
        deliver(&subscriber, "1", json!({"collection": "b"}), first).await,
        "collection",
    );
    let other = json!({"streamId": "s", "events": events(6)});
    assert_differs(deliver(&subscriber, "1", ours, other).await, "content");
    assert_eq!(inbox.counted("e").await, 1);
}

#[tokio::test]
async fn headers_tell_two_tenants_events_apart_and_not_the_copies_of_a_resync() {
    let inbox = Inbox::new().await;
    let subscriber = subscriber(inbox.receipts.middleware("c").unwrap(), "e").offline().unwrap();
    let event = |tenant| json!({"commitId": "c1", "tenant": tenant});
    assert_eq!(deliver(&subscriber, "c1:0", event("a"), json!({})).await, HANDLED);
    assert_differs(deliver(&subscriber, "c1:0", event("b"), json!({})).await, "tenant");

    for collection in ["orders", "users"] {
        let headers = json!({"op": "resync", "collection": collection});
        assert_eq!(deliver(&subscriber, "r", headers, json!({"op": "resync"})).await, HANDLED);
    }
    assert_eq!(inbox.counted("e").await, 2);
}

#[tokio::test]
async fn a_receipt_of_format_1_deduplicates_any_message_with_its_id() {
    let inbox = Inbox::new().await;
    inbox
        .database
        .collection("receipts")
        .insert_many(crate::formats::fixture("receipts"))
        .await
        .unwrap();
    let subscriber = subscriber(inbox.receipts.middleware("totals").unwrap(), "e");
    let subscriber = subscriber.offline().unwrap();
    for (id, body) in [("c1", 1), ("c1", 2), ("c2", 1)] {
        assert_eq!(deliver(&subscriber, id, json!({}), json!(body)).await, HANDLED);
    }
    assert_eq!(inbox.counted("e").await, 1);
    let receipts = inbox.database.collection::<Document>("receipts");
    assert_eq!(receipts.count_documents(doc! { "format": 2 }).await.unwrap(), 1);
}

#[tokio::test]
async fn a_replay_delivers_the_events_that_had_no_handler_and_no_others() {
    let inbox = Inbox::new().await;
    let replay = async |subscriber: Offline| {
        for (id, types) in
            [("1", &["placed"][..]), ("2", &["refunded"]), ("3", &["placed", "refunded", "lost"])]
        {
            let events = Vec::from_iter(types.iter().map(|name| json!({"type": name})));
            let commit = json!({"streamId": "s", "events": events});
            assert_eq!(deliver(&subscriber, id, json!({}), commit).await, HANDLED);
        }
        [
            inbox.counted("placed").await,
            inbox.counted("refunded").await,
            inbox.counted("lost").await,
        ]
    };
    let receipts = inbox.database.collection::<Document>("receipts");

    assert_eq!(replay(of_commits(&inbox, "placed")).await, [2, 0, 0]);
    assert_eq!(receipts.count_documents(doc! {}).await.unwrap(), 2);
    assert_eq!(replay(of_commits(&inbox, ["placed", "refunded"])).await, [2, 2, 0]);
    assert_eq!(replay(of_commits(&inbox, "placed")).await, [2, 2, 0]);
    for _ in 0..2 {
        assert_eq!(replay(of_commits(&inbox, Types::any())).await, [2, 2, 1]);
    }
}

#[tokio::test]
async fn ids_compare_exactly_in_a_case_insensitive_collection() {
    let inbox = Inbox::new().await;
    make_case_insensitive(&inbox, "receipts").await;
    let subscriber = subscriber(inbox.receipts.middleware("c").unwrap(), "e").offline().unwrap();
    for id in ["kQ7x", "Kq7X", "kQ7x", "Kq7X"] {
        assert_eq!(deliver(&subscriber, id, json!({}), json!(id)).await, HANDLED);
    }
    assert_eq!(inbox.counted("e").await, 2);

    // As when the first receipt expires.
    let first = doc! { "_id": { "consumer": "c", "message_id": "kQ7x" } };
    inbox.database.collection::<Document>("receipts").delete_one(first).await.unwrap();
    let ids = ["Kq7X", "a", "A", "a", "A"];
    for (consumer, fresh) in [("c", vec![1, 2]), ("C", vec![0, 1, 2])] {
        let outcome = inbox.receipts.once_batch(consumer, &ids, async |_, fresh| Ok(fresh)).await;
        assert_eq!(outcome.unwrap(), dispatcher_inbox::Outcome::Applied(fresh));
    }
}

#[tokio::test]
async fn a_store_or_checkpoints_with_a_collation_are_refused() {
    let inbox = Inbox::new().await;
    make_case_insensitive(&inbox, "messages").await;
    make_case_insensitive(&inbox, "checkpoints").await;
    for error in [
        inbox.store.append_unique(EVENT, "k", b"").await.unwrap_err(),
        inbox.checkpoints.save(EVENT, "c", "1").await.unwrap_err(),
    ] {
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains("collation"));
    }
}

#[tokio::test]
async fn a_checked_call_refuses_a_known_id_with_other_content() {
    let inbox = Inbox::new().await;
    let once =
        async |content| inbox.receipts.once_checked("c", "m", content, |it| count(it, "n")).await;
    assert_eq!(once("a").await.unwrap(), dispatcher_inbox::Outcome::Applied(()));
    assert_eq!(once("a").await.unwrap(), dispatcher_inbox::Outcome::Duplicate);
    assert_eq!(once("b").await.unwrap_err().kind(), ErrorKind::IdReused);
    assert_eq!(inbox.counted("n").await, 1);
}

#[tokio::test]
async fn the_reason_for_a_refused_write_has_none_of_its_values() {
    let inbox = Inbox::new().await;
    let insert = async |card: String, message: Message| {
        let mut transaction = Transaction::of(&message)?;
        let cards = transaction.collection("cards");
        cards.insert_one(doc! { "_id": card }).session(transaction.session()).await?;
        Ok(())
    };
    let subscriber = Subscriber::new().middleware(inbox.receipts.middleware("c").unwrap());
    let subscriber = subscriber.on("e", insert).offline().unwrap();
    assert_eq!(deliver(&subscriber, "1", json!({}), json!("4000 0566")).await, HANDLED);
    let reason = "MongoDB refused an operation of the handler with the error code 11000: \
                  another document has the same unique key"
        .into();
    let outcome = deliver(&subscriber, "2", json!({}), json!("4000 0566")).await;
    assert_eq!(outcome, Outcome::Failed { attempts: 6, reason });
}

#[tokio::test]
async fn a_receipt_of_format_2_is_understood() {
    let inbox = Inbox::new().await;
    let fixture: Document = serde_json::from_str(include_str!("format-2.json")).unwrap();
    let stored = fixture.get_array("receipts").unwrap().iter().map(|it| it.as_document().unwrap());
    inbox.database.collection::<Document>("receipts").insert_many(stored).await.unwrap();
    let (subscriber, headers) =
        (of_commits(&inbox, Types::any()), json!({"collection": "commits"}));
    let commit =
        |stream| json!({"streamId": stream, "events": [{"type": "placed"}, {"type": "refunded"}]});

    assert_differs(deliver(&subscriber, "c1", headers.clone(), commit("t")).await, "content");
    assert_eq!(deliver(&subscriber, "c1", headers, commit("s")).await, HANDLED);
    assert_eq!((inbox.counted("placed").await, inbox.counted("refunded").await), (0, 1));
}
