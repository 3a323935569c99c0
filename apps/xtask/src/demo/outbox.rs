//! An outbox: an event is published only if its transaction commits, and is then deleted.

use anyhow::{Result, ensure};
use bson::{Document, doc};
use dispatcher_testkit::eventually;

use super::stage::{Stage, heading};

pub(super) async fn play(stage: &Stage) -> Result<()> {
    heading("dispatcherd publishes an outbox, and deletes what it has delivered");
    println!("An application inserts an order and its event in one MongoDB transaction.");
    let (mut feed, exchange) = (stage.feed("demo_outbox").await, "demo_outbox.events");
    let [orders, outbox] = ["orders", "outbox"].map(|name| feed.database.collection(name));
    feed.database.create_collection(outbox.name()).await?;
    feed.set("feed.collection", outbox.name()).set("feed.exchange", exchange);
    feed.set("feed.publish", "outbox").set("feed.after_delivery", "delete");
    let consumer = stage.rabbit.consume(&stage.rabbit.client().await.tap(exchange, "topic").await);
    let daemon = feed.start().await;

    let mut session = feed.database.client().start_session().await?;
    // The aborted transaction comes first, so its event would be the first to arrive.
    for (order, commits) in [("order-1", false), ("order-2", true)] {
        session.start_transaction().await?;
        orders.insert_one(doc! { "_id": order, "total": 30 }).session(&mut session).await?;
        outbox.insert_one(placed(order)).session(&mut session).await?;
        if commits {
            session.commit_transaction().await?;
        } else {
            session.abort_transaction().await?;
        }
        println!("{:9} {order} order.placed", if commits { "committed" } else { "aborted" });
    }

    let message = consumer.wait_for(1).await.remove(0);
    let order = message.headers()["aggregateId"].as_str().unwrap_or_default().to_owned();
    let kind = message.properties.message_type().map_or("", String::as_str);
    println!("received  {order} {kind} {}, routed by {}", message.text(), message.routing_key);
    ensure!(order == "order-2", "the event of an aborted transaction was published");
    eventually("an empty outbox", async || matches!(outbox.find_one(doc! {}).await, Ok(None)))
        .await;
    ensure!(daemon.terminate().await.success(), "dispatcherd failed:\n{}", daemon.output());
    println!("{} message arrived, and the outbox is empty", consumer.count());
    Ok(())
}

fn placed(order: &str) -> Document {
    doc! {
        "aggregatetype": "order",
        "aggregateid": order,
        "type": "order.placed",
        "payload": { "total": 30 },
    }
}
