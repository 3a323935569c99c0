//! A change holds all that is needed to apply it.

use bson::{Bson, doc};
use dispatcher_testkit::Rabbit;
use serde_json::{Value, json};

use super::{insert, orders, shared_feed, to_json, update, version};
use crate::delivery::{limit_queue, stop, wait_for_queued};

#[tokio::test]
async fn paths_with_dots_or_digits_in_a_name_are_spelt_out() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    let stored =
        doc! { "_id": 1, "a": { "b": 1 }, "a.b": 1, "q": { "0": [0, 0] }, "pad": "x".repeat(500) };
    insert(&feed, "orders", [stored]).await;
    let _daemon = feed.set("feed.start", "now").start().await;

    let dotted = doc! { "$setField": { "field": "a.b", "input": "$$ROOT", "value": 2 } };
    update(&feed, 1, doc! { "$set": { "a.b": 2 } }).await;
    update(&feed, 1, vec![doc! { "$replaceWith": dotted }]).await;
    update(&feed, 1, doc! { "$set": { "q.0.1": 2 } }).await;

    for (path, spelt_out) in [
        ("a.b", None),
        ("a.b", Some(json!({ "a.b": ["a.b"] }))),
        ("q.0.1", Some(json!({ "q.0.1": ["q", "0", 1] }))),
    ] {
        let message = messages.next("update").await;
        assert_eq!(message["updated"], json!({ path: 2 }));
        assert_eq!(message.get("disambiguatedPaths"), spelt_out.as_ref());
        assert_eq!(message["key"], json!({ "_id": 1 }));
    }
}

#[tokio::test]
async fn the_changes_of_a_transaction_share_its_id_and_have_rising_versions() {
    let (mut feed, mut messages) = shared_feed("orders").await;
    insert(&feed, "orders", [doc! { "_id": 1 }]).await;
    let _daemon = feed.set("feed.start", "now").start().await;
    let (orders, increase) = (orders(&feed), doc! { "$inc": { "n": 1 } });

    let mut session = feed.database.client().start_session().await.unwrap();
    // More changes than one hexadecimal digit can count.
    for count in [20, 1] {
        session.start_transaction().await.unwrap();
        for _ in 0..count {
            orders.update_one(doc! {}, increase.clone()).session(&mut session).await.unwrap();
        }
        session.commit_transaction().await.unwrap();
    }
    update(&feed, 1, increase).await;

    let all = messages.until(|message| message["updated"]["n"] == 22).await;
    assert!(all.iter().map(version).is_sorted_by(|earlier, later| earlier < later));
    let ids: Vec<_> = all.iter().map(|it| it.get("transaction").and_then(Value::as_str)).collect();
    assert_eq!(ids[..20], [ids[0]; 20]);
    assert_eq!((ids[20] == ids[0], ids[21]), (false, None));
    let Some(Bson::Binary(uuid)) = session.id().get("id") else { panic!("no session id") };
    for id in [ids[0], ids[20]] {
        let (session, number) = id.unwrap().split_once(':').unwrap();
        assert_eq!(session, uuid.to_uuid().unwrap().to_string());
        number.parse::<u64>().unwrap();
    }
}

/// MongoDB's resume token for a change holds the document's key, with the types of its numbers.
#[tokio::test]
async fn a_feed_resumes_after_a_change_whatever_the_type_of_its_id() {
    let ((mut feed, _), rabbit) = (shared_feed("orders").await, Rabbit::shared().await);
    let amqp = rabbit.client().await;
    // The queue takes one message, so that each stop comes straight after one change.
    limit_queue(&feed, rabbit, 1).await;
    stop(&feed.set("feed.start", "now").start().await).await;
    let decimal = Bson::Decimal128("3.10".parse().unwrap());
    let ids = [0.5.into(), 1.0.into(), Bson::Int64(2), decimal, doc! { "a": 0.5 }.into(), 4.into()];
    insert(&feed, "orders", ids.iter().map(|id| doc! { "_id": id })).await;

    for id in ids {
        let daemon = feed.spawn();
        wait_for_queued(&amqp, &feed, 1).await;
        stop(&daemon).await;
        assert_eq!(amqp.next(&feed.queue).await.json()["id"], to_json(id));
    }
}
