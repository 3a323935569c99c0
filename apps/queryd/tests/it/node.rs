//! The Node client of the docs, and the one that release 0.1 documented.

use bson::doc;
use dispatcher_testkit::{Process, QuerySite, Rabbit, Signal, eventually, node};
use serde_json::{Value, json};

use crate::commands::queryd;
use crate::site;

const RELEASED: &str = include_str!("client-0.1.js");

fn documented() -> String {
    let page = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../docs/reference/queries.md"
    ))
    .unwrap();
    page.split("```js\n").nth(1).unwrap().split("```").next().unwrap().into()
}

/// Runs a client that watches the orders with this status.
async fn start(script: &str, site: &QuerySite, status: &str) -> Process {
    let script = script
        .replace("cq.client.", &site.name("cq.client."))
        .replace("\"shop\"", &format!("{:?}", site.database.name()))
        .replace("\"open\"", &format!("{status:?}"));
    let mut command = node(&["amqplib@0.10.9"]).await.command(&script).await;
    Process::spawn(command.env("RABBITMQ_URI", Rabbit::shared().await.uri()))
}

async fn first_line(client: &Process) -> Value {
    let read = async || serde_json::from_str(client.stdout().lines().next()?).ok();
    eventually("a line", read).await
}

#[tokio::test]
async fn each_node_client_registers_follows_and_removes_its_query() {
    for script in [&documented(), RELEASED] {
        let site = site().await;
        let (daemon, orders) = (site.start().await, site.collection("orders"));
        orders.insert_one(doc! { "_id": 1, "status": "open", "total": 5 }).await.unwrap();
        let client = start(script, &site, "open").await;
        let order = |id, total| format!(r#"{{"_id":{id},"status":"open","total":{total}}}"#);

        client.wait_for_output(&format!("[{}]", order(1, 5))).await;
        orders.insert_one(doc! { "_id": 2, "status": "open", "total": 9 }).await.unwrap();
        client.wait_for_output(&format!("[{},{}]", order(2, 9), order(1, 5))).await;
        orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "total": 20 } }).await.unwrap();
        client.wait_for_output(&format!("[{},{}]", order(1, 20), order(2, 9))).await;
        orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "status": "paid" } }).await.unwrap();
        client.wait_for_output(&format!("[{}]", order(2, 9))).await;

        client.signal(Signal::SIGINT);
        assert!(client.wait().await.success());
        assert_eq!((client.stdout().lines().count(), daemon.metric("queries").await), (4, 0.0));
    }
}

#[tokio::test]
async fn node_clients_with_one_name_never_show_each_others_documents() {
    for (script, is_private) in [(&*documented(), true), (RELEASED, false)] {
        let site = site().await;
        let (_daemon, orders) = (site.start().await, site.collection("orders"));
        let insert = async |ids: [i32; 2]| {
            let both = ids.into_iter().zip(["open", "paid"]);
            orders.insert_many(both.map(|(id, status)| doc! { "_id": id, "status": status })).await
        };
        insert([1, 2]).await.unwrap();
        let open = start(script, &site, "open").await;
        first_line(&open).await;
        let paid = start(script, &site, "paid").await;
        eventually("an answer", async || !paid.output().is_empty()).await;
        insert([3, 4]).await.unwrap();
        assert!(!open.stdout().contains("paid"), "{}", open.stdout());

        for (client, id) in [(&open, r#""_id":3"#), (&paid, r#""_id":4"#)] {
            client.wait_for_output(if is_private { id } else { "name_conflict" }).await;
        }
        open.signal(Signal::SIGINT);
        assert!(open.wait().await.success());
        assert!(!open.stdout().contains("paid") && !paid.stdout().contains("open"));
    }
}

#[tokio::test]
async fn the_released_client_is_told_how_to_get_its_name_back_after_a_kill_and_an_edit() {
    let site = site().await;
    let _daemon = site.start().await;
    site.collection("orders").insert_one(doc! { "_id": 1, "status": "paid" }).await.unwrap();
    let killed = start(RELEASED, &site, "open").await;
    first_line(&killed).await;
    killed.signal(Signal::SIGKILL);

    let edited = start(RELEASED, &site, "paid").await;
    let (body, exchange) = (r#"{"name":"open-orders"}"#, site.name("cq.client.remove.ex"));
    edited.wait_for_output(&format!("publish {body} to {exchange}")).await;
    Rabbit::shared().await.client().await.publish(&exchange, "", Default::default(), body).await;
    assert!(edited.wait().await.success());
    let restarted = start(RELEASED, &site, "paid").await;
    assert_eq!(first_line(&restarted).await, json!([{ "_id": 1, "status": "paid" }]));
}

#[tokio::test]
async fn ids_beyond_2_to_the_53_reach_node_and_the_watch_command_exactly() {
    let site = site().await;
    let daemon = site.start().await;
    let ids = (1..=3).map(|n| 1_541_815_603_606_036_480_i64 + n);
    let orders = ids.clone().map(|id| doc! { "_id": id, "status": "open", "n": 7_i64 });
    site.collection("orders").insert_many(orders).await.unwrap();
    let order =
        |id: i64| json!({ "_id": { "$numberLong": id.to_string() }, "status": "open", "n": 7 });

    let namespace = format!("{}.orders", site.database.name());
    for client in [
        start(RELEASED, &site, "open").await,
        start(&documented(), &site, "open").await,
        queryd(&daemon, &["watch", &namespace]),
    ] {
        assert_eq!(first_line(&client).await, Value::from_iter(ids.clone().map(order)));
    }
}
