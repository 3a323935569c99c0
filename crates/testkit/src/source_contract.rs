//! What every [`Source`] of commits on MongoDB must do. The macro of this name makes each case a test.

use bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
use dispatcher_core::{Entry, Fault, FaultClass, Point, Position, Replay, Source};
use mongodb::options::WriteConcern;
use mongodb::{Client, ClientSession, Collection};

use crate::{Commit, Mongo, MongoOptions, commits_collection, eventually, in_time};

/// Runs every case against the source that `$new(client, database, collection)` makes.
#[macro_export]
macro_rules! source_contract {
    ($new:expr) => {
        $crate::source_contract!($new;
            each_position_opens_exactly_before_what_follows
            a_time_opens_inclusively
            any_stored_bytes_pass_through
            a_read_keeps_to_its_size
            transactions_and_batches_arrive_whole_and_in_commit_order
            drops_and_renames_are_survived
            an_idle_position_outlives_the_oplog_and_an_old_one_is_lost
            a_position_of_another_history_is_lost
            a_replay_and_its_boundary_leave_no_gap
            a_dropped_source_frees_its_cursor
            a_batch_that_outlasts_the_time_limit_is_read_at_the_next_try
        );
    };
    ($new:expr; $($case:ident)*) => {$(
        #[tokio::test]
        async fn $case() {
            Box::pin($crate::source_contract::$case($new)).await;
        }
    )*};
}

/// Makes a source from a client, a database and a collection.
pub trait NewSource<S>: Fn(Client, &str, &str) -> S {}

impl<S, F: Fn(Client, &str, &str) -> S> NewSource<S> for F {}

/// Reads until `count` documents and the position after them have come.
pub async fn read_documents(source: &mut impl Source, count: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    in_time("the documents", async {
        while documents(&entries).count() < count
            || matches!(entries.last(), Some(Entry::Document(_)))
        {
            entries.extend(source.read(64 << 10).await.expect("a read"));
        }
    })
    .await;
    entries
}

/// Reads a replay, or any source that ends.
pub async fn read_to_end(source: &mut impl Source, max_bytes: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    in_time("the end", async {
        while entries.last() != Some(&Entry::End) {
            entries.extend(source.read(max_bytes).await.expect("a read"));
        }
    })
    .await;
    entries
}

/// The documents among `entries`.
pub fn documents(entries: &[Entry]) -> impl Iterator<Item = &RawDocumentBuf> {
    entries.iter().filter_map(|entry| match entry {
        Entry::Document(document) => Some(document),
        _ => None,
    })
}

fn sequences(entries: &[Entry]) -> Vec<i32> {
    documents(entries).map(|commit| commit.get_i32("commitSequence").expect("a commit")).collect()
}

fn commit(sequence: i32) -> Document {
    Commit::new("s", sequence).build()
}

async fn insert(commits: &Collection<Document>, sequences: impl IntoIterator<Item = i32>) {
    for sequence in sequences {
        commits
            .insert_one(commit(sequence))
            .write_concern(WriteConcern::majority())
            .await
            .expect("an insert");
    }
}

/// A source that is open at the present, that position, and its collection.
async fn opened<S: Source>(
    mongo: &Mongo,
    new: &impl NewSource<S>,
) -> (S, Position, Collection<Document>) {
    let database = mongo.database("source").await;
    let commits = commits_collection(&database, "commits").await;
    let mut source = new(database.client().clone(), database.name(), "commits");
    let now = source.now().await.expect("the present");
    source.open(&now).await.expect("an open source");
    (source, now, commits)
}

/// A source may learn of the loss when it opens, or at a later read.
async fn assert_lost(source: &mut impl Source, position: &Position) {
    let attempt = async {
        source.open(position).await?;
        for _ in 0..5 {
            assert_eq!(
                documents(&source.read(1024).await?).count(),
                0,
                "it skipped ahead from {position:?}"
            );
        }
        Ok::<(), Fault>(())
    };
    assert_eq!(
        attempt.await.map_err(|fault| fault.class()),
        Err(FaultClass::PositionLost),
        "{position:?}"
    );
}

/// Updates, deletes and other collections are no part of it.
pub async fn each_position_opens_exactly_before_what_follows<S: Source>(new: impl NewSource<S>) {
    let (mut source, start, commits) = opened(Mongo::shared().await, &new).await;
    insert(&commits, 0..2).await;
    commits
        .update_many(doc! {}, doc! { "$set": { "isDispatched": true } })
        .await
        .expect("an update");
    commits.delete_one(doc! { "commitSequence": 0 }).await.expect("a delete");
    insert(&commits.client().database(&commits.namespace().db).collection("commits2"), [99]).await;
    insert(&commits, 2..4).await;

    let mut entries = vec![Entry::Position(start)];
    entries.extend(read_documents(&mut source, 4).await);
    assert_eq!(sequences(&entries), [0, 1, 2, 3]);
    insert(&commits, [4]).await;
    for (index, entry) in entries.iter().enumerate() {
        let Entry::Position(position) = entry else { continue };
        let expected = [sequences(&entries[index..]), vec![4]].concat();
        source.open(position).await.expect("an open source");
        assert_eq!(sequences(&read_documents(&mut source, expected.len()).await), expected);
    }
}

/// That is how a change of watch mode keeps its place.
pub async fn a_time_opens_inclusively<S: Source>(new: impl NewSource<S>) {
    let (mut source, _, commits) = opened(Mongo::shared().await, &new).await;
    insert(&commits, 0..3).await;
    let entries = read_documents(&mut source, 3).await;
    let second = entries
        .iter()
        .position(|entry| sequences(std::slice::from_ref(entry)) == [1])
        .expect("a commit");
    let Entry::Position(after) = &entries[second + 1] else {
        panic!("no position follows a commit")
    };

    source.open(&Position::new(after.time, Point::Before)).await.expect("an open source");
    assert_eq!(sequences(&read_documents(&mut source, 2).await), [1, 2]);
}

/// The server stores invalid UTF-8, and so a source must carry it, live and in a replay.
pub async fn any_stored_bytes_pass_through<S: Source>(new: impl NewSource<S>) {
    let (mut source, _, commits) = opened(Mongo::shared().await, &new).await;
    let mut bytes =
        rawdoc! { "_id": 1, "streamId": "~~", "commitSequence": 3, "at": bson::DateTime::MAX }
            .into_bytes();
    bytes.iter_mut().filter(|byte| **byte == b'~').for_each(|byte| *byte = 0xff);
    let odd = RawDocumentBuf::from_bytes(bytes).expect("a document");
    let mut command = rawdoc! { "insert": "commits", "writeConcern": { "w": "majority" } };
    command.append(bson::cstr!("documents"), bson::RawArrayBuf::from_iter([odd.clone()]));
    commits
        .client()
        .database(&commits.namespace().db)
        .run_raw_command(command)
        .await
        .expect("an insert");

    assert_eq!(Vec::from_iter(documents(&read_documents(&mut source, 1).await)), [&odd]);
    let replay = Replay::new(source.now().await.expect("the present"), None);
    source.open_replay(&replay).await.expect("a replay");
    assert_eq!(Vec::from_iter(documents(&read_to_end(&mut source, 1024).await)), [&odd]);
}

/// Also where one oplog entry holds many commits.
pub async fn a_read_keeps_to_its_size<S: Source>(new: impl NewSource<S>) {
    let (mut source, _, commits) = opened(Mongo::shared().await, &new).await;
    commits
        .insert_many((0..400).map(|n| Commit::new("s", n).size(10_000).build()))
        .await
        .expect("an insert");
    let mut read = 0;
    while read < 400 {
        let count = documents(&source.read(50_000).await.expect("a read")).count();
        assert!(count <= 6, "a read gave {count} commits");
        read += count;
    }
}

/// The server is told to split transactions after every two operations.
pub async fn transactions_and_batches_arrive_whole_and_in_commit_order<S: Source>(
    new: impl NewSource<S>,
) {
    async fn begin(commits: &Collection<Document>, sequences: &[i32]) -> ClientSession {
        let other =
            commits.client().database(&commits.namespace().db).collection::<Document>("other");
        let mut session = commits.client().start_session().await.expect("a session");
        session.start_transaction().await.expect("a transaction");
        for sequence in sequences {
            let target = if *sequence < 0 { &other } else { commits };
            target.insert_one(commit(*sequence)).session(&mut session).await.expect("an insert");
        }
        session
    }
    let split = "--setParameter=maxNumberOfTransactionOperationsInSingleOplogEntry=2";
    let mongo = Mongo::start(MongoOptions::new().arg(split)).await;
    let (mut source, start, commits) = opened(&mongo, &new).await;
    insert(&commits.client().database(&commits.namespace().db).collection("other"), [-1]).await;

    let mut long = begin(&commits, &[2, 3, -1, -1, 4, -1, -1, -1, -1]).await;
    begin(&commits, &[9000, 9001, 9002]).await.abort_transaction().await.expect("an abort");
    begin(&commits, &[0, 1]).await.commit_transaction().await.expect("a commit");
    begin(&commits, &[-1, -1, -1]).await.commit_transaction().await.expect("a commit");
    long.commit_transaction().await.expect("a commit");
    commits.insert_many((5..1200).map(commit)).await.expect("an insert");

    let oplog = commits.client().database("local").collection::<Document>("oplog.rs");
    assert!(oplog.count_documents(doc! { "o.partialTxn": true }).await.expect("a count") >= 4);
    let mut entries = vec![Entry::Position(start)];
    entries.extend(read_documents(&mut source, 1200).await);
    assert_eq!(sequences(&entries), Vec::from_iter(0..1200));
    let positions =
        entries.iter().enumerate().filter(|(_, entry)| matches!(entry, Entry::Position(_)));
    for (index, entry) in positions.take(8) {
        let Entry::Position(position) = entry else { continue };
        let expected = sequences(&entries[index..]);
        source.open(position).await.expect("an open source");
        assert_eq!(sequences(&read_documents(&mut source, expected.len()).await), expected);
    }
}

/// While it reads, and from each position on the way.
pub async fn drops_and_renames_are_survived<S: Source>(new: impl NewSource<S>) {
    let mongo = Mongo::shared().await;
    let (mut source, _, commits) = opened(mongo, &new).await;
    let name = commits.namespace();
    insert(&commits, [0]).await;
    commits.drop().await.expect("a drop");
    insert(&commits, [1]).await;
    mongo.admin(doc! { "renameCollection": name.to_string(), "to": format!("{name}_old") }).await;
    insert(&commits, [2]).await;
    commits.client().database(&name.db).drop().await.expect("a drop");
    insert(&commits, [3]).await;

    let entries = read_documents(&mut source, 4).await;
    assert_eq!(sequences(&entries), [0, 1, 2, 3]);
    for (index, entry) in entries.iter().enumerate() {
        let Entry::Position(position) = entry else { continue };
        let expected = sequences(&entries[index..]);
        source.open(position).await.expect("an open source");
        assert_eq!(sequences(&read_documents(&mut source, expected.len()).await), expected);
    }
}

/// Other writes roll the oplog meanwhile.
pub async fn an_idle_position_outlives_the_oplog_and_an_old_one_is_lost<S: Source>(
    new: impl NewSource<S>,
) {
    let mongo = Mongo::start(MongoOptions::new().small_oplog()).await;
    let (mut source, start, commits) = opened(&mongo, &new).await;
    insert(&commits, [0]).await;
    let Some(Entry::Position(old)) = read_documents(&mut source, 1).await.pop() else {
        panic!("no position")
    };
    let mut reader = new(commits.client().clone(), &commits.namespace().db, "commits");
    reader.open(&old).await.expect("an open source");

    let rolled = std::cell::Cell::new(false);
    let roll = async {
        mongo.roll_oplog().await;
        // A position may lag the newest write by a read or two.
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        insert(&commits.client().database("elsewhere").collection("commits"), [0]).await;
        rolled.set(true);
    };
    let follow = async {
        loop {
            let was_rolled = rolled.get();
            let last = source.read(1024).await.expect("a read").pop();
            if let Some(Entry::Position(idle)) = last.filter(|_| was_rolled) {
                return idle;
            }
        }
    };
    let ((), idle) = in_time("an idle position", async { tokio::join!(roll, follow) }).await;
    insert(&commits, [1]).await;
    source.open(&idle).await.expect("an open source");
    assert_eq!(sequences(&read_documents(&mut source, 1).await), [1]);

    assert_eq!(
        reader.read(1024).await.map_err(|fault| fault.class()),
        Err(FaultClass::PositionLost)
    );
    for position in [Position::new(old.time, Point::Before), start, old] {
        assert_lost(&mut source, &position).await;
    }
}

/// Whether the other replica set is younger or older than the position, and says so or not.
pub async fn a_position_of_another_history_is_lost<S: Source>(new: impl NewSource<S>) {
    let older = Mongo::shared().await;
    let (mut first, early, _) = opened(older, &new).await;
    let younger = Mongo::start(MongoOptions::new()).await;
    let (mut second, late, commits) = opened(&younger, &new).await;
    insert(&commits, [0]).await;

    assert_lost(&mut first, &late).await;
    assert_lost(&mut second, &early).await;
    let mut unnamed = Position::new(early.time, early.point);
    unnamed.time.seconds -= 1;
    assert_lost(&mut second, &unnamed).await;
    unnamed.time.seconds += 3600;
    assert_lost(&mut second, &unnamed).await;
}

/// What follows the boundary is left to the live source, even with an old token.
pub async fn a_replay_and_its_boundary_leave_no_gap<S: Source>(new: impl NewSource<S>) {
    let (mut source, _, commits) = opened(Mongo::shared().await, &new).await;
    let late = commit(3);
    commits.insert_many((0..3).map(commit)).await.expect("an insert");
    let boundary = source.now().await.expect("the present");
    commits.insert_one(late).await.expect("an insert");

    source.open_replay(&Replay::new(boundary.clone(), None)).await.expect("a replay");
    assert_eq!(sequences(&read_to_end(&mut source, 1024).await)[..3], [0, 1, 2]);
    source.open(&boundary).await.expect("an open source");
    assert_eq!(sequences(&read_documents(&mut source, 1).await), [3]);
}

/// A cursor would otherwise stay on the server for as long as the driver keeps its session.
pub async fn a_dropped_source_frees_its_cursor<S: Source>(new: impl NewSource<S>) {
    let (source, _, commits) = opened(Mongo::shared().await, &new).await;
    let cursors = async || {
        let pipeline = [
            doc! { "$currentOp": { "idleCursors": true } },
            doc! { "$match": { "type": "idleCursor" } },
        ];
        let command = doc! { "aggregate": 1, "pipeline": pipeline.to_vec(), "cursor": { "batchSize": 10_000 } };
        let reply =
            commits.client().database("admin").run_command(command).await.expect("the cursors");
        let cursors = reply
            .get_document("cursor")
            .and_then(|cursor| cursor.get_array("firstBatch"))
            .expect("a batch");
        cursors
            .iter()
            .map(Bson::to_string)
            .filter(|cursor| cursor.contains(&commits.namespace().db))
            .count()
    };
    eventually("one cursor", async || cursors().await == 1).await;
    drop(source);
    eventually("no cursor", async || cursors().await == 0).await;
}

/// Live and in a replay. The first limit is 15 s.
pub async fn a_batch_that_outlasts_the_time_limit_is_read_at_the_next_try<S: Source>(
    new: impl NewSource<S>,
) {
    let mongo = Mongo::start(MongoOptions::new().test_commands()).await;
    let (mut live, start, commits) = opened(&mongo, &new).await;
    let mut replaying = new(commits.client().clone(), &commits.namespace().db, "commits");
    insert(&commits, 0..2).await;
    let replay = Replay::new(replaying.now().await.expect("the present"), None);
    let slow = doc! { "failCommands": ["getMore"], "blockConnection": true, "blockTimeMS": 19_000 };
    mongo
        .admin(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": slow })
        .await;

    let read = async |source: &mut S| {
        let mut entries = Vec::new();
        while !sequences(&entries).contains(&1) {
            entries.extend(source.read(1024).await?);
        }
        Ok::<(), Fault>(())
    };
    let follow = async {
        assert!(read(&mut live).await.expect_err("a timeout").message().contains("did not answer"));
        live.open(&start).await.expect("an open source");
        live.read(1024).await.expect("a slow read");
    };
    let scan = async {
        replaying.open_replay(&replay).await.expect("a replay");
        assert!(
            read(&mut replaying).await.expect_err("a timeout").message().contains("did not answer")
        );
        replaying.open_replay(&replay).await.expect("a replay");
        read(&mut replaying).await.expect("a slow read");
    };
    tokio::join!(follow, scan);
}
