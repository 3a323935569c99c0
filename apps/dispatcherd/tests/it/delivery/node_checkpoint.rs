//! A team can swap the Node tool for dispatcherd, and back.

use bson::{DateTime, Document, doc};
use dispatcher_testkit::{Feed, Ledger, in_time};
use futures_util::{StreamExt, TryStreamExt};

use super::{Mode, oplog, stop};

in_both_modes!(
    a_node_checkpoint_gives_exactly_the_commits_after_it,
    a_node_checkpoint_with_only_a_commit_token_starts_a_replay,
    the_node_tool_can_go_on_from_our_checkpoint,
);

async fn a_node_checkpoint_gives_exactly_the_commits_after_it(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let changes = feed.commits.watch().await.unwrap();
    for _ in 0..10 {
        feed.commits.insert_one(ledger.draft().build()).await.unwrap();
    }
    ledger.write(&feed.commits, 10).await;
    let tenth = in_time("changes", changes.skip(9).try_next()).await.unwrap().unwrap();
    let position = match mode {
        Mode::ChangeStream => bson::serialize_to_document(&tenth.id).unwrap(),
        _ => doc! { "ts": tenth.cluster_time.unwrap() },
    };
    save_as_node(&feed, Some(position), &tenth.full_document.unwrap()).await;

    let daemon = feed.start().await;

    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
    assert_eq!(daemon.metric("replays_total").await, 0.0);
}

async fn a_node_checkpoint_with_only_a_commit_token_starts_a_replay(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    // The look-back reaches this one again.
    let last = ledger.insert(&feed.commits, ledger.draft()).await;
    save_as_node(&feed, None, &last).await;
    ledger.write(&feed.commits, 20).await;

    let _daemon = feed.start().await;

    ledger.assert_delivered(&consumer).await;
}

async fn the_node_tool_can_go_on_from_our_checkpoint(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let daemon = feed.start().await;
    ledger.write(&feed.commits, 9).await;
    let last = ledger.insert(&feed.commits, ledger.draft()).await;
    ledger.assert_delivered(&consumer).await;
    stop(&daemon).await;
    let next = ledger.insert(&feed.commits, ledger.draft()).await;

    let checkpoint = feed.checkpoint().await;
    assert_eq!(checkpoint.get_str("lastCommitToken").unwrap(), token(&last));
    assert!(checkpoint.get_datetime("updatedAt").is_ok());
    let position = checkpoint.get_document("changeStreamToken").unwrap().clone();
    let resumed = match mode {
        Mode::ChangeStream => {
            let token: mongodb::change_stream::event::ResumeToken =
                bson::deserialize_from_document(position).unwrap();
            let mut changes = feed.commits.watch().resume_after(token).await.unwrap();
            in_time("a change", changes.try_next()).await.unwrap().unwrap().full_document.unwrap()
        }
        _ => {
            let namespace = feed.commits.namespace().to_string();
            let after = doc! { "ts": { "$gt": position.get("ts") }, "op": "i", "ns": namespace };
            let entry = oplog(&feed).find_one(after).await.unwrap().unwrap();
            entry.get_document("o").unwrap().clone()
        }
    };
    assert_eq!(resumed, next);
}

async fn save_as_node(feed: &Feed, position: Option<Document>, last: &Document) {
    let checkpoint = doc! {
        "_id": "dispatcher_resume",
        "changeStreamToken": position,
        "lastCommitToken": token(last),
        "updatedAt": DateTime::now(),
    };
    feed.checkpoints().insert_one(checkpoint).await.unwrap();
}

fn token(commit: &Document) -> String {
    bson::deserialize_from_bson::<bson::Uuid>(commit.get("token").unwrap().clone())
        .unwrap()
        .to_string()
}
