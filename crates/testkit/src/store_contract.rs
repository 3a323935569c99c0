//! What every [`Store`] promises.
//!
//! Each check takes `open`, which makes a new instance on the checkpoint of the given name. A name
//! is new when it is first used.

use std::time::Duration;

use bson::DateTime;
use dispatcher_core::{
    ClusterTime, CollectionId, DocumentId, Fault, FaultClass, Ownership, Point, Position, Progress,
    Replay, ResumeState, Scan, Shard, Store, Version, token_floor, token_time,
};
use futures_util::future::join_all;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::eventually;

/// A lease that outlasts any test.
pub const LONG: Duration = Duration::from_secs(3600);
/// A lease that is over at once.
pub const BRIEF: Duration = Duration::from_millis(1);

/// Checks the promises of `load` and `save`.
pub async fn check_saves<S: Store>(mut open: impl FnMut(&str) -> S) {
    every_kind_of_state_comes_back_as_it_was_saved(open("kinds")).await;
    a_late_or_repeated_save_changes_nothing(open("late")).await;
    a_successor_loads_the_last_save(open("next"), open("next"), open("other")).await;
}

/// Checks the promises of a store that has leases.
pub async fn check_leases<S: Store>(mut open: impl FnMut(&str) -> S) {
    a_held_lease_keeps_others_out_until_it_is_released(open("held"), open("held")).await;
    a_deposed_owner_changes_nothing(open("fence"), open("fence"), open("fence")).await;
    an_expired_lease_can_be_renewed_while_nobody_has_taken_it(open("nap"), open("nap")).await;
    taking_the_lease_again_ends_the_earlier_epoch(open("again")).await;
    one_of_many_contenders_wins((0..8).map(|_| open("race")).collect()).await;
}

/// A live state whose position differs with each version.
pub fn state(epoch: i64, revision: i64) -> ResumeState {
    let time = ClusterTime { seconds: 1_700_000_000, increment: revision as u32 };
    let point = Point::Token { data: format!("token {epoch}.{revision}").into() };
    let mut state = ResumeState::new(Progress::Live(Position::new(time, point)));
    state.version = Version { epoch, revision };
    state
}

/// Waits until the store owns its feed, and gives the epoch.
pub async fn own(store: &mut impl Store, ttl: Duration) -> i64 {
    eventually("the lease", async || match store.acquire(ttl).await.unwrap() {
        Ownership::Sole => Some(0),
        Ownership::Leased { epoch } => Some(epoch),
        _ => None,
    })
    .await
}

/// Panics unless the call was refused as that of a deposed owner.
#[track_caller]
pub fn assert_deposed(result: Result<(), Fault>) {
    assert_eq!(result.map_err(|fault| fault.class()), Err(FaultClass::Deposed));
}

async fn assert_stands_by(store: &mut impl Store) {
    let ownership = store.acquire(LONG).await.unwrap();
    assert!(matches!(ownership, Ownership::Standby { .. }), "{ownership:?}");
}

fn kinds_of_progress() -> Vec<Progress> {
    let time = ClusterTime { seconds: u32::MAX, increment: u32::MAX };
    let token = Uuid::from_u128(u128::MAX);
    let points = [
        Point::Before,
        Point::Entry { term: None },
        Point::Entry { term: Some(i64::MAX) },
        // In an update pipeline this would name a variable.
        Point::Token { data: "$$NOW".into() },
    ];
    let mut kinds: Vec<_> = points.map(|point| Progress::Live(Position::new(time, point))).into();
    let mut boundary = Position::new(time, Point::Before);
    boundary.origin = Some("$rs0".into());
    kinds.push(Progress::Lost { time });
    kinds.push(Progress::Replay(Replay::new(boundary.clone(), None)));
    for (cursor, reached) in [
        (json!({ "by": "undated" }), None),
        (json!({ "by": "date", "millis": -1 }), None),
        (json!({ "by": "date", "millis": i64::MIN }), None),
        (json!({ "by": "token", "token": token }), Some(token_time(token))),
    ] {
        let mut replay = Replay::new(boundary.clone(), Some(DateTime::from_millis(1234)));
        replay.scan = Some(scan(Some(token), cursor, reached));
        kinds.push(Progress::Replay(replay));
    }
    kinds
}

fn scan(ceiling: Option<Uuid>, cursor: Value, reached: Option<DateTime>) -> Scan {
    Scan::new(&json!({ "ceiling": ceiling, "cursor": cursor }), reached).expect("an object")
}

async fn every_kind_of_state_comes_back_as_it_was_saved(mut store: impl Store) {
    let epoch = own(&mut store, LONG).await;
    assert_eq!(store.load().await.unwrap(), None);
    let mut version = Version { epoch, revision: 0 };
    for progress in kinds_of_progress() {
        for last_token in [None, Some(Uuid::now_v7())] {
            version.revision += 1;
            let mut state = ResumeState::new(progress.clone());
            (state.version, state.last_token) = (version, last_token);
            store.save(&state).await.unwrap();
            assert_eq!(store.load().await.unwrap(), Some(state));
        }
    }
}

async fn a_late_or_repeated_save_changes_nothing(mut store: impl Store) {
    let epoch = own(&mut store, LONG).await;
    // As text, 9 would sort after 10.
    for revision in [10, 9, 10, 1] {
        store.save(&state(epoch, revision)).await.unwrap();
        assert_eq!(store.load().await.unwrap(), Some(state(epoch, 10)));
    }
}

async fn a_successor_loads_the_last_save<S: Store>(mut first: S, mut second: S, mut other: S) {
    let epoch = own(&mut first, LONG).await;
    first.save(&state(epoch, 7)).await.unwrap();
    first.release().await.unwrap();

    own(&mut second, LONG).await;
    assert_eq!(second.load().await.unwrap(), Some(state(epoch, 7)));
    own(&mut other, LONG).await;
    assert_eq!(other.load().await.unwrap(), None);
}

async fn a_held_lease_keeps_others_out_until_it_is_released<S: Store>(mut first: S, mut second: S) {
    let epoch = own(&mut first, LONG).await;
    assert_stands_by(&mut second).await;
    assert_deposed(second.save(&state(epoch, 1)).await);
    assert_deposed(second.renew(LONG).await);
    second.release().await.unwrap();
    assert_stands_by(&mut second).await;

    first.release().await.unwrap();
    let taken = second.acquire(LONG).await.unwrap();
    assert!(matches!(taken, Ownership::Leased { epoch: next } if next > epoch), "{taken:?}");
}

async fn a_deposed_owner_changes_nothing<S: Store>(mut old: S, mut new: S, mut third: S) {
    let epoch = own(&mut old, BRIEF).await;
    old.save(&state(epoch, 5)).await.unwrap();
    let next = own(&mut new, LONG).await;
    assert!(next > epoch);

    // The fence stands before the new owner's first save.
    assert_deposed(old.save(&state(epoch, 6)).await);
    assert_deposed(old.renew(LONG).await);
    old.release().await.unwrap();
    assert_stands_by(&mut third).await;
    assert_eq!(new.load().await.unwrap(), Some(state(epoch, 5)));

    new.save(&state(next, 1)).await.unwrap();
    assert_deposed(old.save(&state(epoch, 7)).await);
    assert_eq!(third.load().await.unwrap(), Some(state(next, 1)));
}

async fn an_expired_lease_can_be_renewed_while_nobody_has_taken_it<S: Store>(
    mut owner: S,
    mut rival: S,
) {
    let epoch = own(&mut owner, BRIEF).await;
    tokio::time::sleep(BRIEF * 20).await;
    owner.renew(LONG).await.unwrap();
    assert_stands_by(&mut rival).await;
    owner.save(&state(epoch, 1)).await.unwrap();
}

async fn taking_the_lease_again_ends_the_earlier_epoch(mut store: impl Store) {
    let epoch = own(&mut store, LONG).await;
    assert!(own(&mut store, LONG).await > epoch);
    assert_deposed(store.save(&state(epoch, 1)).await);
}

async fn one_of_many_contenders_wins(mut stores: Vec<impl Store>) {
    // The first round races to create the checkpoint, and the others to change it.
    for _ in 0..3 {
        let answers = join_all(stores.iter_mut().map(|store| store.acquire(LONG))).await;
        let won = |answer: &_| matches!(answer, &Ok(Ownership::Leased { .. }));
        assert!(answers.iter().all(Result::is_ok), "{answers:?}");
        assert_eq!(answers.iter().filter(|answer| won(answer)).count(), 1, "{answers:?}");
        stores[answers.iter().position(won).unwrap()].release().await.unwrap();
    }
}

/// A state with a value in every field, as the fixtures of the present format hold it.
pub fn full_state(epoch: i64, revision: i64) -> ResumeState {
    let id = |number: i32| DocumentId::of(&bson::rawdoc! { "_id": number });
    let time = ClusterTime { seconds: 1_700_000_000, increment: 3 };
    let mut boundary = Position::new(time, Point::Token { data: "8265".into() });
    boundary.origin = Some("a sharded cluster".into());
    let history = &mut boundary.history;
    history.collection = CollectionId::Known { uuid: Uuid::from_u128(17) };
    history.note_commit(id(3).expect("an id"), time);
    history.skipped_through = id(1);
    let mut shard = Shard::new("shard0".into());
    (shard.oplog_mark, shard.topology_time, shard.first_seen) =
        (Some(time), Some(time), Some(time));
    history.shards = Some([shard].into());
    history.collections = Some(std::collections::BTreeSet::from(["orders".to_owned()]).into());
    let mut replay = Replay::new(boundary, Some(DateTime::from_millis(1_699_999_000_000)));
    (replay.after, replay.scan) = (id(2), Some(scan(None, json!({ "by": "backdated" }), None)));
    let mut state = ResumeState::new(Progress::Replay(replay));
    state.last_token = state.progress.time().map(token_floor);
    state.version = Version { epoch, revision };
    state
}
