//! docs/design/testing.md

use dispatcher_testkit::{Feed, Ledger, Mongo, Rabbit};

async fn delivery_test(program: &str) {
    let (mongo, rabbit) = (Mongo::shared().await, Rabbit::shared().await);
    let feed = Feed::create(program, mongo, rabbit).await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));

    feed.start().await.kill().await;
    ledger.write(&feed.commits, 50).await;
    let _daemon = feed.start().await;

    ledger.assert_delivered(&consumer).await;
}
