//! Scans of stored commits on a real server.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod outbox;
mod recovery;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use bson::{Bson, DateTime, Document, doc};
use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_core::{Entry, FaultClass, Point, Position, Replay, Source};
use dispatcher_mongo_history::{HistorySource, check_indexes};
use dispatcher_mongo_link::MongoLink;
use dispatcher_testkit::source_contract::{documents, read_to_end};
use dispatcher_testkit::{Commit, Mongo, MongoOptions, commits_collection, eventually};
use mongodb::Collection;

type Name = (String, i32);

struct Stored {
    link: MongoLink,
    database: String,
    commits: Collection<Document>,
}

impl Stored {
    async fn new(mongo: &Mongo, commits: impl IntoIterator<Item = Commit>) -> Self {
        let database = mongo.database("history").await;
        let collection = commits_collection(&database, "commits").await;
        collection.insert_many(commits.into_iter().map(Commit::build)).await.unwrap();
        Self {
            link: database.client().clone().into(),
            database: database.name().into(),
            commits: collection,
        }
    }

    async fn replay(&self, since: Option<SystemTime>) -> Replay {
        let mut boundary = Position::new(self.link.deployment().await.unwrap().time, Point::Before);
        // Without the collection's id, each scan would end by waiting for an idle server's next write.
        boundary.history = self.live().now().await.unwrap().history;
        Replay::new(boundary, since.map(DateTime::from))
    }

    async fn scan(&self, replay: &Replay, max_bytes: usize) -> Vec<Entry> {
        let mut source = self.live();
        source.open_replay(replay).await.unwrap();
        read_to_end(&mut source, max_bytes).await
    }

    fn live(&self) -> ChangeStreamSource {
        ChangeStreamSource::new(&self.link, &self.database, "commits")
    }

    fn source(&self) -> HistorySource {
        HistorySource::new(&self.link, &self.database, "commits")
    }
}

fn second(n: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + n)
}

fn names(entries: &[Entry]) -> Vec<Name> {
    let name = |commit: Document| {
        (commit.get("streamId").unwrap().to_string(), commit.get_i32("commitSequence").unwrap())
    };
    documents(entries).map(|commit| name(commit.try_into().unwrap())).collect()
}

fn sequences(entries: &[Entry]) -> Vec<i32> {
    names(entries).into_iter().map(|(_, sequence)| sequence).collect()
}

async fn all_of(mut source: HistorySource) -> Vec<Entry> {
    let now = source.now().await.unwrap();
    source.open(&now).await.unwrap();
    read_to_end(&mut source, 2048).await
}

/// Checks the order of first deliveries, and gives them.
fn first_deliveries(delivered: Vec<Name>) -> BTreeSet<Name> {
    let (mut seen, mut last) = (BTreeSet::new(), BTreeMap::new());
    for (stream, sequence) in delivered {
        if seen.insert((stream.clone(), sequence)) {
            assert!(
                last.insert(stream.clone(), sequence) < Some(sequence),
                "{stream} {sequence} is late"
            );
        }
    }
    seen
}

/// Streams with gaps, wild clocks, ties, and commits without a token or a date.
fn disorderly(rng: &mut fastrand::Rng) -> Vec<Commit> {
    let mut next = [0; 6];
    let commit = |n: u64| {
        let stream = rng.usize(..next.len());
        let id = if stream < 2 { Bson::from(stream as i32) } else { format!("s{stream}").into() };
        let sequence = next[stream];
        next[stream] += if rng.u8(..5) == 0 { 3 } else { 1 };
        let commit = Commit::new(id, sequence).at(second(if rng.u8(..4) == 0 {
            rng.u64(..40)
        } else {
            n / 3
        }));
        match rng.u8(..12) {
            0 | 1 => commit.without("token"),
            2 => commit.set("token", Bson::Null).without("createDateTime"),
            _ => commit,
        }
    };
    (0..120).map(commit).collect()
}

#[tokio::test]
async fn a_scan_gives_every_commit_in_stream_order_wherever_it_is_cut() {
    for seed in 0..6 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let stored = Stored::new(Mongo::shared().await, disorderly(&mut rng)).await;
        let mut replay = stored.replay(None).await;
        let whole = stored.scan(&replay, rng.usize(1..20_000)).await;
        assert_eq!(first_deliveries(names(&whole)).len(), 120, "seed {seed}");

        let marks = whole.iter().enumerate().filter_map(|(index, entry)| match entry {
            Entry::Scanned(scan) => Some((index, scan)),
            _ => None,
        });
        for (index, scan) in marks.step_by(17) {
            replay.scan = Some(scan.clone());
            let delivered =
                [names(&whole[..index]), names(&stored.scan(&replay, 4096).await)].concat();
            assert_eq!(first_deliveries(delivered).len(), 120, "seed {seed}, cut at {scan:?}");
        }
    }
}

#[tokio::test]
async fn a_commit_that_went_ahead_of_its_token_is_not_repeated() {
    let times = [30, 20, 10, 40];
    let stored = Stored::new(
        Mongo::shared().await,
        (0..).zip(times).map(|(n, time)| Commit::new("s", n).at(second(time))),
    )
    .await;
    assert_eq!(sequences(&stored.scan(&stored.replay(None).await, 1).await), [0, 1, 2, 3]);
}

#[tokio::test]
async fn looking_back_stops_at_the_floor() {
    let times = [1, 2, 30, 20];
    let stored = Stored::new(
        Mongo::shared().await,
        (0..).zip(times).map(|(n, time)| Commit::new("s", n).at(second(time))),
    )
    .await;
    assert_eq!(sequences(&stored.scan(&stored.replay(Some(second(10))).await, 4096).await), [2, 3]);
}

#[tokio::test]
async fn more_commits_without_tokens_than_one_stride_are_each_given_once() {
    let commit = |n: i32| {
        Commit::new(n % 100, n / 100).at(second(n as u64 / 70)).without("token").without("events")
    };
    let stored = Stored::new(Mongo::shared().await, (0..20_500).map(commit)).await;
    let given = names(&stored.scan(&stored.replay(None).await, 1 << 20).await);
    assert_eq!((given.len(), first_deliveries(given).len()), (20_500, 20_500));
}

#[tokio::test]
async fn a_scan_sees_the_boundarys_data_and_goes_on_when_that_snapshot_is_gone() {
    let mongo = Mongo::start(MongoOptions::new()).await;
    let stored = Stored::new(&mongo, (0..3).map(|n| Commit::new("s", n))).await;
    let replay = stored.replay(None).await;
    stored.commits.delete_one(doc! { "commitSequence": 1 }).await.unwrap();
    assert_eq!(sequences(&stored.scan(&replay, 4096).await), [0, 1, 2]);

    mongo.admin(doc! { "setParameter": 1, "minSnapshotHistoryWindowInSeconds": 0 }).await;
    eventually("the snapshot to go", async || {
        stored.commits.update_many(doc! {}, doc! { "$inc": { "touched": 1 } }).await.unwrap();
        sequences(&stored.scan(&replay, 4096).await) == [0, 2]
    })
    .await;
}

#[tokio::test]
async fn a_missing_index_is_named_with_its_command_and_never_built() {
    let stored = Stored::new(Mongo::shared().await, [Commit::new("s", 0)]).await;
    check_indexes(&stored.link, &stored.database, "commits").await.unwrap();
    stored.commits.drop_index("token_1").await.unwrap();

    let fault = stored.live().open_replay(&stored.replay(None).await).await.unwrap_err();
    assert_eq!(fault.class(), FaultClass::Fatal);
    assert!(
        fault.fix().unwrap().contains("createIndex({ token: 1 }, { sparse: true })"),
        "{fault:#}"
    );
    assert!(!stored.commits.list_index_names().await.unwrap().contains(&"token_1".to_owned()));
}

#[tokio::test]
async fn a_scan_whose_indexes_change_chooses_again_or_names_the_cause() {
    let second = doc! { "key": { "token": 1 }, "name": "second", "collation": { "locale": "en" } };
    let add = doc! { "createIndexes": "commits", "indexes": [second] };
    let hide = doc! { "collMod": "commits", "index": { "name": "token_1", "hidden": true } };
    for (change, class, cause) in
        [(add, FaultClass::Transient, "changed during"), (hide, FaultClass::Fatal, "is hidden")]
    {
        let stored = Stored::new(Mongo::shared().await, [Commit::new("s", 0)]).await;
        let begun = all_of(stored.source()).await.into_iter().find_map(|entry| match entry {
            Entry::Position(position) => Some(position),
            _ => None,
        });
        // No snapshot is that old, so the scan takes one from after the change.
        let (mut source, mut position) = (stored.source(), begun.unwrap());
        position.time.seconds = 1;
        source.open(&position).await.unwrap();
        stored.commits.client().database(&stored.database).run_command(change).await.unwrap();

        let fault = loop {
            match source.read(4096).await {
                Ok(entries) => assert!(!entries.contains(&Entry::End)),
                Err(fault) => break fault,
            }
        };

        assert!(fault.class() == class && fault.message().contains(cause), "{fault}");
        if class == FaultClass::Transient {
            source.open(&position).await.unwrap();
            assert_eq!(sequences(&read_to_end(&mut source, 4096).await), [0]);
        }
    }
}

#[tokio::test]
async fn a_collection_that_does_not_exist_has_an_empty_history() {
    let client = Mongo::shared().await.client().await;
    assert_eq!(names(&all_of(HistorySource::new(client, "nowhere", "commits")).await), []);
}

#[tokio::test]
async fn a_history_source_gives_what_was_chosen() {
    let commit = |n: i32| {
        let commit = Commit::new(if n % 2 == 0 { Bson::from(7) } else { "007".into() }, n)
            .at(second(n as u64))
            .set("_id", n);
        if n < 3 { commit.without("token") } else { commit }
    };
    let stored = Stored::new(Mongo::shared().await, (0..8).map(commit)).await;
    let span = || stored.source().since(second(2).into()).until(second(5).into());

    assert_eq!(stored.source().count().await.unwrap(), 8);
    assert_eq!(sequences(&all_of(stored.source()).await), Vec::from_iter(0..8));
    assert_eq!(sequences(&all_of(span()).await), [2, 3, 4, 5]);
    assert_eq!(sequences(&all_of(span().stream("7")).await), [2, 4]);
    assert_eq!(sequences(&all_of(stored.source().stream("007")).await), [1, 3, 5, 7]);
    assert_eq!(
        sequences(&all_of(stored.source().documents([5.into(), 1.into(), 99.into()])).await),
        [1, 5]
    );
}

#[tokio::test]
async fn a_history_source_goes_on_from_its_positions() {
    let stored = Stored::new(
        Mongo::shared().await,
        (0..30).map(|n| Commit::new("s", n).at(second(n as u64))),
    )
    .await;
    let whole = all_of(stored.source()).await;
    let tenth =
        whole.iter().position(|entry| sequences(std::slice::from_ref(entry)) == [10]).unwrap();
    let (index, position) = (tenth..)
        .find_map(
            |index| if let Entry::Position(at) = &whole[index] { Some((index, at)) } else { None },
        )
        .unwrap();

    let mut source = stored.source();
    source.open(position).await.unwrap();
    let last_given = *sequences(&whole[..index]).last().unwrap();
    assert_eq!(sequences(&read_to_end(&mut source, 2048).await), Vec::from_iter(last_given..30));
}
