//! What a scan adds to its window after lost history, and what it leaves to the live history.

use bson::{Bson, DateTime, RawDocumentBuf, doc};
use dispatcher_core::{Coverage, DocumentId, Entry, FaultClass, Gap, Replay, Source, token_floor};
use dispatcher_testkit::source_contract::read_documents;
use dispatcher_testkit::{Commit, Mongo, MongoOptions};

use crate::{Stored, disorderly, first_deliveries, names, second, sequences};

impl Stored {
    async fn insert(&self, commits: impl IntoIterator<Item = Commit>) {
        self.commits.insert_many(commits.into_iter().map(Commit::build)).await.unwrap();
    }

    /// A replay of all that is stored after the commit with this `_id`, whose window is empty.
    async fn replay_after(&self, id: impl Into<Bson>) -> Replay {
        let mut replay = Replay::new(self.live().now().await.unwrap(), Some(DateTime::now()));
        replay.after =
            DocumentId::of(&RawDocumentBuf::try_from(&doc! { "_id": id.into() }).unwrap());
        replay
    }

    /// Scans while the server keeps no history, and writes discard each snapshot at once.
    async fn scan_without_snapshots(&self, mongo: &Mongo, replay: &Replay) -> Vec<Entry> {
        mongo.admin(doc! { "setParameter": 1, "minSnapshotHistoryWindowInSeconds": 0 }).await;
        let writes = async {
            loop {
                self.commits.update_many(doc! {}, doc! { "$inc": { "touched": 1 } }).await.unwrap();
            }
        };
        tokio::select! { scanned = self.scan(replay, 1) => scanned, never = writes => never }
    }
}

fn tiny(stream: i32, sequence: i32) -> Commit {
    Commit::new(stream, sequence).at(second(0)).without("events")
}

#[tokio::test]
async fn backdated_commits_keep_their_streams_order_whatever_their_place_in_storage() {
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut missed = disorderly(&mut rng);
        rng.shuffle(&mut missed);
        let stored = Stored::new(Mongo::shared().await, [tiny(99, 0).set("_id", "last")]).await;
        stored.insert(missed).await;
        let mut replay = stored.replay_after("last").await;
        replay.since = Some(second(20).into());

        let given = names(&stored.scan(&replay, rng.usize(1..20_000)).await);

        assert_eq!(first_deliveries(given).len(), 120, "seed {seed}");
    }
}

#[tokio::test]
async fn the_search_goes_a_margin_past_the_delivered_commit_and_no_further() {
    let commit = |n| tiny(n, 0).set("_id", n);
    let stored = Stored::new(Mongo::shared().await, (0..1505).map(commit)).await;
    let mut replay = stored.replay_after(1499).await;
    assert_eq!(names(&stored.scan(&replay, 1 << 20).await).len(), 1000 + 5);

    replay.boundary.history.skipped_through = stored.replay_after(1489).await.after;
    assert_eq!(names(&stored.scan(&replay, 1 << 20).await).len(), 9 + 5);
}

#[tokio::test]
async fn more_backdated_commits_than_one_search_keeps_are_all_given_in_order() {
    let stored = Stored::new(Mongo::shared().await, [tiny(-1, 0).set("_id", "last")]).await;
    stored.insert((0..53_000).map(|n| tiny(n % 100, n / 100))).await;

    let given = names(&stored.scan(&stored.replay_after("last").await, 1 << 20).await);

    assert!(given.len() <= 53_000 + 1000, "{} were given", given.len());
    assert_eq!(first_deliveries(given).len(), 53_000);
    stored.commits.drop().await.unwrap();
}

#[tokio::test]
async fn a_delivered_commit_that_has_gone_is_no_place_to_search_from() {
    let stored = Stored::new(Mongo::shared().await, [tiny(0, 0)]).await;
    let mut source = stored.live();
    source.open_replay(&stored.replay_after("gone").await).await.unwrap();
    assert_eq!(source.read(1024).await.unwrap_err().class(), FaultClass::PositionLost);
}

#[tokio::test]
async fn an_earlier_delivered_commit_stands_in_for_one_that_has_gone() {
    let stored = Stored::new(Mongo::shared().await, [tiny(0, 0)]).await;
    let mut position = stored.live().now().await.unwrap();
    let first = position.history.last_commit().cloned().unwrap();
    position.history.note_commit(stored.replay_after("gone").await.after.unwrap(), position.time);

    let survey = stored.live().survey(Some(&Gap::new(position, None))).await.unwrap();

    assert_eq!(survey.coverage, Coverage::After(first));
}

#[tokio::test]
async fn a_stream_that_is_deleted_after_the_boundary_is_left_to_the_live_history() {
    let mongo = Mongo::start(MongoOptions::new()).await;
    let deleted = |sequence| Commit::new("deleted", sequence).at(second(5));
    let stored = Stored::new(&mongo, [deleted(0), Commit::new("kept", 7)]).await;
    stored.commits.drop_index("token_1").await.unwrap();
    let replay = Replay::new(stored.live().now().await.unwrap(), None);
    stored.insert([deleted(1)]).await;
    stored.commits.delete_many(doc! { "streamId": "deleted" }).await.unwrap();
    // Its writer's clock puts the deletion well inside the scan, and so the stream's next life.
    stored.insert([deleted(0).event_type("$stream.deleted.event"), deleted(1)]).await;

    // The boundary's snapshot is older than this index, and later there are no snapshots at all.
    let index = mongodb::IndexModel::builder().keys(doc! { "token": 1 }).build();
    stored.commits.create_index(index).await.unwrap();
    assert_eq!(sequences(&stored.scan(&replay, 4096).await), [7]);
    let scanned = stored.scan_without_snapshots(&mongo, &replay).await;
    assert_eq!(sequences(&scanned), [7]);

    let mut live = stored.live();
    live.open(&replay.boundary).await.unwrap();
    assert_eq!(sequences(&read_documents(&mut live, 3).await), [1, 0, 1]);
}

#[tokio::test]
async fn a_commit_that_is_dated_behind_the_scan_after_the_boundary_is_not_overtaken() {
    let mongo = Mongo::start(MongoOptions::new()).await;
    let commit = |sequence, time| Commit::new("s", sequence).at(second(time));
    // The scan meets these two in the wrong order, and after commit 3.
    let stored = Stored::new(&mongo, [commit(0, 50), commit(1, 40)]).await;
    stored.commits.drop_index("token_1").await.unwrap();
    let mut replay = Replay::new(stored.live().now().await.unwrap(), None);
    let token = |time| token_floor(second(time).into());
    replay.scan = Some(serde_json::from_value(serde_json::json!({ "ceiling": token(60), "cursor": { "by": "token", "token": token(20) } })).unwrap());
    stored.insert([commit(2, 10), commit(3, 30)]).await;

    // The boundary's snapshot is older than this index, and later there are no snapshots at all.
    let index = mongodb::IndexModel::builder().keys(doc! { "token": 1 }).build();
    stored.commits.create_index(index).await.unwrap();
    assert_eq!(sequences(&stored.scan(&replay, 4096).await), [0, 1]);
    let scanned = stored.scan_without_snapshots(&mongo, &replay).await;
    assert_eq!(sequences(&scanned)[..2], [0, 1]);
    assert!(sequences(&scanned).iter().all(|sequence| *sequence < 2));

    let mut live = stored.live();
    live.open(&replay.boundary).await.unwrap();
    assert_eq!(sequences(&read_documents(&mut live, 2).await), [2, 3]);
}
