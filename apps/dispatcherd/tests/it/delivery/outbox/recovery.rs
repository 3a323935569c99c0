//! What an outbox sends at its first start, and after lost history.

use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Timestamp, doc};
use dispatcher_testkit::{Feed, Ledger, Mongo, Rabbit, eventually};

use super::{events, order_by, outbox, small_oplog, stored, write};
use crate::delivery::{Mode, assert_halts, insert_many, stop, wait_for_save};
use crate::program::run;

in_both_modes!(
    random_ids_are_replayed_in_the_order_of_their_insertion,
    a_writer_that_deletes_what_it_inserts_works_live_and_halts_after_lost_history,
);

const TEN_MINUTES: Duration = Duration::from_secs(600);

/// One feed that keeps its documents and one that deletes them.
async fn both_outboxes(mongo: &Mongo) -> [Feed; 2] {
    [outbox(mongo, "keep").await.0, outbox(mongo, "delete").await.0]
}

#[tokio::test]
async fn a_first_start_sends_recent_documents_and_asks_about_any_others() {
    for mut feed in both_outboxes(Mongo::shared().await).await {
        let consumer = Rabbit::shared().await.consume(&feed.queue);
        let recent = ObjectId::new();
        insert_many(&feed, vec![doc! { "_id": recent, "payload": 1 }]).await;
        stop(&feed.start().await).await;
        feed.set("feed.checkpoint_key", "second");
        insert_many(&feed, vec![doc! { "_id": "no time", "payload": 2 }]).await;

        assert_halts(&feed, &["documents that are over an hour old", "start = \"beginning\""])
            .await;

        let _daemon = feed.set("feed.start", "beginning").start().await;
        let both = [recent.to_hex(), "no time".to_owned()];
        eventually("both", async || consumer.ids().ends_with(&both)).await;
    }
}

async fn random_ids_are_replayed_in_the_order_of_their_insertion(mode: Mode) {
    let (mongo, mut runs) = (small_oplog().await, Vec::new());
    for mut feed in both_outboxes(&mongo).await {
        let consumer = Rabbit::shared().await.consume(&feed.queue);
        let (ledger, daemon) =
            (Ledger::new(10), feed.set("feed.watch_mode", mode.name()).start().await);
        write(&feed, &ledger, 50).await;
        feed.assert_delivered(&ledger, &consumer).await;
        // The feed then has read its own deletions too.
        wait_for_save(&feed).await;
        stop(&daemon).await;
        write(&feed, &ledger, 1000).await;
        runs.push((feed, ledger, consumer));
    }
    mongo.roll_oplog().await;

    for (feed, ledger, consumer) in &runs {
        run(feed, &["status"]).await.assert(0, &["lost"]);
        let daemon = feed.spawn();
        for _ in 0..20 {
            write(feed, ledger, 5).await;
        }
        feed.assert_delivered(ledger, consumer).await;
        assert_eq!(daemon.metric("replays_total").await, 1.0);
    }
    assert_eq!([stored(&runs[0].0).await, stored(&runs[1].0).await], [1150, 0]);
}

#[tokio::test]
async fn a_kept_outbox_repeats_only_its_last_minutes_and_misses_no_slow_transaction() {
    for order in [None, Some("insertedAt"), Some("version")] {
        let mongo = small_oplog().await;
        let (mut feed, rabbit) = outbox(&mongo, "keep").await;
        if let Some(field) = order {
            order_by(&mut feed, field).await;
        }
        let (ledger, consumer, daemon) =
            (Ledger::new(50), rabbit.consume(&feed.queue), feed.start().await);
        write(&feed, &ledger, 2000).await;
        ledger.assert_delivered(&consumer).await;
        mongo.advance_clock(TEN_MINUTES).await;

        // It is stored before the next 1,200 documents, and commits after they are delivered.
        let mut slow = feed.database.client().start_session().await.unwrap();
        slow.start_transaction().await.unwrap();
        let late = ledger.draft().set("streamId", "slow").set("id", "slow");
        let stored = doc! { "_id": "slow", "payload": 1, "version": 0, "insertedAt": Timestamp { time: 0, increment: 0 } };
        feed.commits.insert_one(stored).session(&mut slow).await.unwrap();
        write(&feed, &ledger, 1200).await;
        ledger.assert_delivered(&consumer).await;
        stop(&daemon).await;
        slow.commit_transaction().await.unwrap();
        ledger.record(late);
        write(&feed, &ledger, 30).await;
        mongo.roll_oplog().await;
        let daemon = feed.start().await;

        let audit = ledger.assert_delivered(&consumer).await;
        assert!(audit.duplicated <= 1200, "{order:?}: {audit}");
        assert_eq!(daemon.metric("replays_total").await, 1.0);
    }
}

#[tokio::test]
async fn a_kept_outbox_never_sends_what_start_skipped() {
    let mongo = small_oplog().await;
    let (mut feed, rabbit) = outbox(&mongo, "keep").await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    write(&feed, &Ledger::new(5), 100).await;
    stop(&feed.set("feed.start", "now").start().await).await;

    for _ in 0..2 {
        write(&feed, &ledger, 20).await;
        mongo.roll_oplog().await;
        let daemon = feed.start().await;
        ledger.assert_delivered(&consumer).await;
        assert_eq!(daemon.metric("replays_total").await, 1.0);
        stop(&daemon).await;
    }
}

#[tokio::test]
async fn a_long_kept_outbox_is_not_sent_again_when_its_history_is_lost_right_after_the_start() {
    let mongo = small_oplog().await;
    let (mut feed, rabbit) = outbox(&mongo, "keep").await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    write(&feed, &ledger, 500).await;
    mongo.advance_clock(Duration::from_secs(200)).await;
    write(&feed, &ledger, 10).await;
    let daemon = feed.set("feed.start", "beginning").start().await;
    ledger.assert_delivered(&consumer).await;
    stop(&daemon).await;
    write(&feed, &ledger, 10).await;
    mongo.roll_oplog().await;

    let daemon = feed.start().await;

    assert!(ledger.assert_delivered(&consumer).await.duplicated <= 10);
    assert_eq!(daemon.metric("replays_total").await, 1.0);
}

async fn a_writer_that_deletes_what_it_inserts_works_live_and_halts_after_lost_history(mode: Mode) {
    let mongo = small_oplog().await;
    let (mut feed, rabbit) = outbox(&mongo, "keep").await;
    let (ledger, consumer) = (Ledger::new(2), rabbit.consume(&feed.queue));
    let daemon = feed.set("feed.watch_mode", mode.name()).start().await;
    let mut session = feed.database.client().start_session().await.unwrap();
    for event in events(&ledger, 3) {
        session.start_transaction().await.unwrap();
        feed.commits.insert_one(&event).session(&mut session).await.unwrap();
        feed.commits
            .delete_one(doc! { "_id": event.get("_id") })
            .session(&mut session)
            .await
            .unwrap();
        session.commit_transaction().await.unwrap();
    }
    ledger.assert_delivered(&consumer).await;
    daemon.wait_for_output("cannot be recovered if the feed loses its position").await;
    stop(&daemon).await;
    // What the feed has seen outlasts a restart.
    stop(&feed.start().await).await;
    mongo.roll_oplog().await;

    assert_halts(&feed, &["inserts and deletes documents in one transaction", "checkpoint reset"])
        .await;

    run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    let _daemon = feed.start().await;
    write(&feed, &ledger, 1).await;
    ledger.assert_delivered(&consumer).await;
}
