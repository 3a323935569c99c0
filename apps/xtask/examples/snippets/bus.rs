//! docs/reference/bus.md

use dispatcher_bus::testing::Outcome;
use dispatcher_bus::{Broker, Failure, Message, Next, Publisher, Route, Subscriber, Subscription};
use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Serialize, Deserialize)]
struct OrderPlaced;

#[derive(Clone)]
struct Ledger;

impl Ledger {
    async fn charge(&self, order: OrderPlaced) -> std::io::Result<()> {
        Ok(())
    }
}

fn billing_subscriber(publisher: Publisher) -> Subscriber {
    Subscriber::new()
}

async fn publish_and_subscribe(ledger: Ledger, invoice: String) -> Result {
    let broker = Broker::connect("amqp://localhost", "shop", "billing").await?;
    let stop = dispatcher_bus::stop_signal()?; // SIGTERM or Ctrl-C

    Subscriber::new()
        .bind(Route::publisher("shop", "orders"), "order.*")
        .on("order.placed", async move |order: OrderPlaced, _| {
            ledger.charge(order).await?;
            Ok(())
        })
        .start(&broker)
        .await?;

    let publisher = broker.publisher().await?;
    publisher.publish("invoice.sent", &invoice).await?;

    stop.await;
    broker.shutdown().await;
    Ok(())
}

async fn failure_queue(subscription: Subscription) -> Result {
    let failed = subscription.failed(); // or broker.failed(&Route::subscriber("shop", "billing"))
    for message in failed.list(20).await? {
        println!("{} after {} attempts", message.reason, message.attempts);
    }
    failed.redrive().await?; // or redrive_if(..), count(), purge()
    Ok(())
}

fn middleware(subscriber: Subscriber) -> Subscriber {
    subscriber.middleware(async |message: Message, next: Next| match message.header("tenant") {
        Some(_) => next.run(message).await,
        None => Err(Failure::reject()),
    })
}

async fn offline(order: OrderPlaced) -> Result {
    let (publisher, sent) = Publisher::builder().offline();
    let billing = billing_subscriber(publisher).offline()?;

    assert_eq!(billing.deliver("order.placed", &order).await?, Outcome::Handled { attempts: 1 });
    assert_eq!(sent.take()[0].routing_key, "invoice.sent");
    Ok(())
}
