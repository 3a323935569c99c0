//! A commit that cannot be published is singled out.

use bson::{Document, doc};
use dispatcher_testkit::{Commit, Feed, Ledger, Mongo, Rabbit, RabbitOptions, eventually};

use super::{Mode, insert_many, stop};

in_every_mode!(
    a_commit_over_the_brokers_limit_is_singled_out,
    an_id_over_255_bytes_is_singled_out,
    a_commit_of_nearly_16_mib_is_delivered_or_quarantined,
);

async fn a_commit_over_the_brokers_limit_is_singled_out(mode: Mode) {
    let rabbit = Rabbit::start(RabbitOptions::new().config("max_message_size = 65536")).await;
    let feed = mode.feed(Mongo::shared().await, &rabbit).await;
    single_out(feed, &rabbit, Commit::new("poisoned", 0).size(100_000).build()).await;
}

async fn an_id_over_255_bytes_is_singled_out(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    single_out(feed, rabbit, Commit::new("poisoned", 0).set("id", "é".repeat(128)).build()).await;
}

/// With `poison` among 200 small commits, the feed halts before it, and then quarantines it alone.
async fn single_out(mut feed: Feed, rabbit: &Rabbit, poison: Document) {
    let (ledger, consumer) = (Ledger::new(20), rabbit.consume(&feed.queue));
    stop(&feed.start().await).await;
    let before = ledger.batch(100);
    let after: Vec<_> = (0..100).map(|_| ledger.draft()).collect();
    let behind = after.iter().cloned().map(Commit::build);
    insert_many(&feed, before.into_iter().chain([poison.clone()]).chain(behind).collect()).await;
    let name: String = poison.get_str("id").unwrap().chars().take(30).collect();

    for _ in 0..2 {
        let halting = feed.spawn();
        assert_eq!(halting.wait().await.code(), Some(1));
        assert!(halting.output().contains(&name) && halting.output().contains("on_poison"));
    }
    feed.assert_delivered(&ledger, &consumer).await;

    for commit in after {
        ledger.record(commit);
    }
    let daemon = feed.set("feed.on_poison", "quarantine").start().await;
    feed.assert_delivered(&ledger, &consumer).await;
    assert_quarantined(&feed, &poison).await;
    daemon.wait_for_metric("quarantined_total", 1.0).await;
    stop(&daemon).await;
}

async fn a_commit_of_nearly_16_mib_is_delivered_or_quarantined(mode: Mode) {
    let (mut feed, rabbit) = mode.shared_feed().await;
    // Not every broker version has this as its own limit.
    feed.set("feed.on_poison", "quarantine").set("feed.max_message_size", "16MiB");
    let (ledger, consumer) = (Ledger::new(1), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;

    // Its JSON just fits, and its change event does not fit into a document.
    ledger.insert(&feed.commits, ledger.draft().size((16 << 20) - 150)).await;
    // It is far smaller in BSON than in JSON.
    let poison = ledger.draft().payload("\u{1}".repeat(4 << 20)).build();
    insert_many(&feed, vec![poison.clone()]).await;
    ledger.write(&feed.commits, 1).await;

    assert_eq!(feed.assert_delivered(&ledger, &consumer).await.duplicated, 0);
    assert_quarantined(&feed, &poison).await;
    stop(&daemon).await;
    feed.database.drop().await.unwrap();
}

async fn assert_quarantined(feed: &Feed, poison: &Document) {
    let records = feed.database.collection::<Document>("tw_dispatcher_state_quarantine");
    let filter = doc! { "documentId": poison.get("_id") };
    eventually("a quarantine record", async || records.find_one(filter.clone()).await.unwrap())
        .await;
    assert_eq!(records.count_documents(doc! {}).await.unwrap(), 1);
}
