//! docs/reference/inbox.md

use std::time::Duration;

use dispatcher_bus::{Broker, Message, Subscriber};
use dispatcher_inbox::{MessageStore, Receipts, Transaction};
use mongodb::Client;
use mongodb::bson::{Document, doc};

use crate::Result;

async fn send_mail(data: &[u8]) -> std::io::Result<()> {
    Ok(())
}

async fn once(client: Client, message_id: &str) -> Result {
    let receipts = Receipts::new(client, "shop", "receipts");

    let outcome = receipts.once("totals", message_id, async |mut transaction| {
        let totals = transaction.collection::<Document>("totals");
        totals.update_one(doc! { "_id": "orders" }, doc! { "$inc": { "count": 1 } })
            .upsert(true)
            .session(transaction.session())
            .await?;
        Ok(())
    }).await?;
    Ok(())
}

fn middleware(receipts: Receipts) -> Result<Subscriber> {
    Ok(
        Subscriber::new()
            .middleware(receipts.middleware("billing")?)
            .on("order.paid", async |order: Document, message: Message| {
                let mut transaction = Transaction::of(&message)?;
                let invoices = transaction.collection("invoices");
                invoices.insert_one(doc! { "order": order }).session(transaction.session()).await?;
                Ok(())
            })
    )
}

fn custom_id(receipts: Receipts) -> Result {
    let once = receipts.middleware("billing")?;
    let once = once.id_by(|message| Some(format!("{} {}", message.message_type()?, message.id()?)));
    Ok(())
}

async fn stop(broker: Broker, subscriber: Subscriber, receipts: Receipts) -> Result {
    let stop = dispatcher_bus::stop_signal()?;
    subscriber.start(&broker).await?;

    stop.await;
    broker.shutdown().await;
    receipts.wait_for_transactions().await;
    Ok(())
}

async fn worker(client: Client) -> Result {
    let store = MessageStore::new(client, "shop", "messages");
    store.append("orders", b"order 1042").await?;

    let mut stop = std::pin::pin!(dispatcher_bus::stop_signal()?);
    loop {
        tokio::select! {
            biased;
            () = &mut stop => return Ok(()),
            due = store.wait("orders") => due?,
        }
        let Some(claim) = store.fetch("orders").await? else { continue };
        match send_mail(&claim.message().data).await {
            Ok(()) => store.ack(&claim).await?,
            Err(_) => store.nack_after(&claim, Duration::from_secs(30)).await?,
        }
    }
}
