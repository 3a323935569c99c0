//! Clients that bind a query's name, and so get the same replies as all others who do.

use bson::doc;
use dispatcher_testkit::{QuerySite, Rabbit};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::site;

fn customer(number: i32) -> Value {
    json!({ "query": { "customer": number }, "projection": { "_id": 1 } })
}

/// Inserts an order for each of two customers, and returns once queryd has dealt with both.
pub(crate) async fn write(site: &QuerySite, rabbit: &Rabbit, ids: [i32; 2]) {
    let marker = Peer::at(&rabbit.uri(), site, &format!("marker-{}", ids[0])).await;
    marker
        .register(json!({ "query": { "_id": { "$in": ids } }, "projection": { "_id": 1 } }))
        .await;
    let orders = ids.into_iter().zip(1..).map(|(id, n)| doc! { "_id": id, "customer": n });
    site.collection("orders").insert_many(orders).await.unwrap();
    marker.wait_for(json!(ids.map(|id| json!({ "_id": id })))).await;
}

#[tokio::test]
async fn a_name_clash_stops_the_results_until_the_name_is_removed_even_across_a_restart() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let daemon = site.start().await;
    write(&site, rabbit, [1, 2]).await;
    let first = Peer::new(&site, "mine").await;
    assert_eq!(first.register(customer(1)).await["documents"], json!([{ "_id": 1 }]));

    let second = Peer::new(&site, "mine").await;
    second.send("register", second.request(customer(2))).await;
    assert_eq!(first.next().await["code"], "name_conflict");
    write(&site, rabbit, [3, 4]).await;
    assert!(daemon.terminate().await.success());
    let _daemon = site.start().await;
    first.send("register", first.request(customer(1))).await;
    write(&site, rabbit, [5, 6]).await;

    first.send("remove", r#"{"name":"mine"}"#).await;
    for peer in [&first, &second] {
        let replies = peer.until("removed").await;
        assert!(replies.iter().rev().skip(1).all(|r| r["code"] == "name_conflict"), "{replies:?}");
    }
    assert_eq!(second.register(customer(2)).await["documents"][0], json!({ "_id": 2 }));
}

#[tokio::test]
async fn a_refused_client_gets_no_results_of_the_names_present_or_next_query() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let _daemon = site.start().await;
    let owner = Peer::new(&site, "taken").await;
    owner.register(customer(1)).await;

    let (late, early) = (Peer::new(&site, "taken").await, Peer::new(&site, "free").await);
    for peer in [&late, &early] {
        let refusal = peer.register(json!({ "database": "payroll" })).await;
        assert_eq!(refusal["code"], "namespace_not_allowed");
    }
    write(&site, rabbit, [1, 2]).await;
    assert_eq!(late.next().await["code"], "name_conflict");
    late.assert_silent().await;
    assert_eq!(
        early.next().await,
        json!({ "kind": "removed", "name": "free", "reason": "refused" })
    );
}

#[tokio::test]
async fn a_clash_that_waits_for_queryd_to_start_is_seen_before_any_result_is_sent() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let daemon = site.start().await;
    let first = Peer::new(&site, "mine").await;
    first.register(customer(1)).await;
    write(&site, rabbit, [1, 2]).await;
    assert!(daemon.terminate().await.success());

    let second = Peer::new(&site, "mine").await;
    for n in 0..100 {
        second.send("register", second.request(json!({ "name": format!("ahead-{n}") }))).await;
    }
    second.send("register", second.request(customer(2))).await;
    let _daemon = site.start().await;
    let reply = second.next().await;
    assert_eq!(reply["code"], "name_conflict", "{reply}");
}

#[tokio::test]
async fn clients_of_one_query_share_its_name_and_one_that_wants_whole_results_keeps_them() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let _daemon = site.start().await;
    let whole = Peer::new(&site, "all").await;
    whole.register(json!({})).await;
    let diffs = Peer::new(&site, "all").await;
    assert_eq!(diffs.register(json!({ "mode": "diff" })).await, whole.next().await);

    write(&site, rabbit, [1, 2]).await;
    for peer in [&whole, &diffs] {
        assert_eq!(peer.next().await["kind"], "results");
    }
}

#[tokio::test]
async fn a_reply_key_keeps_a_query_apart_from_all_others_of_its_name() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let _daemon = site.start().await;
    write(&site, rabbit, [1, 2]).await;
    let listener = Peer::new(&site, "mine").await;
    let (first, second) = (Peer::private(&site, "mine").await, Peer::private(&site, "mine").await);
    assert_eq!(first.register(customer(1)).await["documents"], json!([{ "_id": 1 }]));
    assert_eq!(second.register(customer(2)).await["documents"], json!([{ "_id": 2 }]));
    assert_eq!(second.register(customer(3)).await["documents"], json!([]));
    assert_eq!(second.remove().await["name"], "mine");

    write(&site, rabbit, [3, 4]).await;
    assert_eq!(first.next().await["documents"], json!([{ "_id": 1 }, { "_id": 3 }]));
    listener.assert_silent().await;
    let guessable = Peer::new(&site, "short").await;
    let refusal = guessable.register(json!({ "reply_key": "short" })).await;
    assert_eq!(refusal["code"], "invalid_request");
}

#[tokio::test]
async fn a_name_that_is_also_a_reply_key_gets_no_results_of_the_private_query() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let _daemon = site.start().await;
    let name = "a-name-that-is-long-enough-for-a-reply-key";
    let private = Peer::new(&site, name).await;
    private.register(json!({ "name": "mine", "reply_key": name })).await;

    let shared = Peer::new(&site, name).await;
    assert_eq!(shared.register(customer(2)).await["code"], "not_owner");
    write(&site, rabbit, [1, 2]).await;
    assert_eq!(shared.next().await["reason"], "refused");
    shared.assert_silent().await;
    private.until("removed").await;
}
