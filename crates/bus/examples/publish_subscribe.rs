//! Publishes three events, and handles them in a typed subscriber.
//!
//! `cargo run -p dispatcher-bus --example publish_subscribe -- amqp://localhost`

use dispatcher_bus::{Broker, Error, Route, Subscriber};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    order: u32,
    total: f64,
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let uri = std::env::args().nth(1).unwrap_or_else(|| "amqp://localhost".into());
    let (done, mut billed) = mpsc::channel(3);

    let billing = Broker::connect(&uri, "example", "billing").await?;
    Subscriber::new()
        .bind(Route::publisher("example", "orders"), "order.*")
        .on("order.placed", async move |placed: OrderPlaced, _| {
            println!("billing order {} for {}", placed.order, placed.total);
            Ok(done.send(()).await?)
        })
        .start(&billing)
        .await?;

    let orders = Broker::connect(&uri, "example", "orders").await?;
    let publisher = orders.publisher().await?;
    for order in 1..=3 {
        publisher.publish("order.placed", &OrderPlaced { order, total: 19.95 }).await?;
        billed.recv().await;
    }

    orders.shutdown().await;
    billing.shutdown().await;
    Ok(())
}
