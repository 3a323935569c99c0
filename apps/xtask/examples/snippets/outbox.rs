//! docs/reference/outbox.md

use dispatcher_bus::{Message, Subscriber};
use dispatcher_inbox::{Receipts, Transaction};
use dispatcher_outbox::{Event, Outbox};
use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Database};

use crate::Result;

async fn in_a_transaction(shop: Database, mut session: ClientSession) -> Result {
    let (orders, outbox) = (shop.collection("orders"), Outbox::new(&shop));

    session.start_transaction().and_run2(async |session| {
        let order = doc! { "_id": "order-7", "total": 30 };
        orders.insert_one(order.clone()).session(&mut *session).await?;
        outbox.emit(session, Event::new("order", "order-7", "order.placed", &order)).await?;
        Ok(())
    }).await?;
    Ok(())
}

fn in_a_handler(receipts: Receipts, outbox: Outbox) -> Result<Subscriber> {
    Ok(
        Subscriber::new()
            .middleware(receipts.middleware("billing")?)
            .on("order.paid", async move |order: Document, message: Message| {
                let mut transaction = Transaction::of(&message)?;
                let event = Event::new("invoice", order.get_str("id")?, "invoice.created", &order);
                outbox.emit(transaction.session(), event).await?;
                Ok(())
            })
    )
}
