//! docs/reference/queries.md

use bson::doc;
use dispatcher_query_runtime::{Client, Connector, Query};

use crate::Result;

async fn watch() -> Result {
    let client = Client::new(Connector::from_uri("amqp://localhost")?);
    let query = Query::new("open-orders", "shop", "orders").filter(doc! { "status": "open" });
    let mut results = client.watch(query);
    while let Some(result) = results.next().await {
        println!("{:?}", result);
    }
    Ok(())
}

async fn count(client: Client) {
    let query = Query::new("orders-by-status", "shop", "orders").group_by("status");
    let mut counts = client.count(query);
    while let Some(Ok(count)) = counts.next().await {
        println!("{} in all, of which {:?}", count.total, count.groups);
    }
}
