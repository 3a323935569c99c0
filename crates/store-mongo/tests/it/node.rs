use bson::{Bson, DateTime, Document, Timestamp, doc};
use dispatcher_core::{
    ClusterTime, Point, Position, Progress, Replay, ResumeState, Scan, Store, Version, token_floor,
};
use dispatcher_testkit::store_contract::{LONG, own};
use uuid::Uuid;

use crate::Site;

const TOKEN: Uuid = uuid::uuid!("018bcfe5-6800-7abc-8def-0123456789ab");
/// The resume token of the time below.
const DATA: &str = "826553F100000000072B0229296E04";
const TS: Timestamp = Timestamp { time: 1_700_000_000, increment: 7 };
const UPDATED: DateTime = DateTime::from_millis(1_700_000_050_900);

fn second(seconds: u32) -> ClusterTime {
    ClusterTime { seconds, increment: 0 }
}

fn live(point: Point) -> Progress {
    Progress::Live(Position::new(TS.into(), point))
}

fn after(data: &str) -> Point {
    Point::Token { data: data.into() }
}

fn written(mut fields: Document) -> Document {
    fields.extend(doc! { "lastCommitToken": TOKEN.to_string(), "updatedAt": UPDATED });
    fields
}

async fn save(site: &Site, progress: Progress, last_token: Option<Uuid>) -> ResumeState {
    let mut store = site.store();
    let mut state = ResumeState::new(progress);
    state.version = Version { epoch: own(&mut store, LONG).await, revision: 1 };
    state.last_token = last_token.or(state.last_token);
    store.save(&state).await.unwrap();
    store.release().await.unwrap();
    state
}

async fn load(site: &Site) -> ResumeState {
    let mut store = site.store();
    own(&mut store, LONG).await;
    store.release().await.unwrap();
    store.load().await.unwrap().unwrap()
}

fn replay_in_mid_scan() -> Replay {
    let boundary = Position::new(second(1_600_000_900), Point::Before);
    let mut replay = Replay::new(boundary, Some(second(1_600_000_000).to_datetime()));
    let state = doc! { "ceiling": TOKEN.to_string() };
    replay.scan = Some(Scan::new(&state, Some(second(1_600_000_500).to_datetime())).unwrap());
    replay
}

/// Each form that the Node tool writes, and what it means.
fn forms() -> Vec<(Document, Progress)> {
    let entry = Point::Entry { term: None };
    let later = |primary: Document| doc! { "version": 1, "primary": primary };
    let lower = token_floor(second(1_699_999_000).to_datetime()).to_string();
    vec![
        (doc! { "changeStreamToken": { "_data": DATA } }, live(after(DATA))),
        (
            doc! { "changeStreamToken": { "_data": "opaque" } },
            Progress::Live(Position::new(second(1_700_000_050), after("opaque"))),
        ),
        (doc! { "changeStreamToken": { "ts": TS } }, live(entry.clone())),
        (doc! { "changeStreamToken": null }, Progress::Lost { time: second(1_700_000_050) }),
        (later(doc! { "kind": "changeStream", "token": { "_data": DATA } }), live(after(DATA))),
        (later(doc! { "kind": "oplog", "ts": TS }), live(entry)),
        (later(doc! { "kind": "boundary", "mode": "oplog", "ts": TS }), live(Point::Before)),
        (
            doc! {
                "version": 1.0,
                "primary": { "kind": "boundary", "mode": "changeStream", "ts": TS },
                "recovery": { "lower": lower },
            },
            Progress::Lost { time: second(1_699_999_000) },
        ),
    ]
}

#[tokio::test]
async fn every_form_of_the_node_tools_checkpoint_is_adopted_and_then_tidied() {
    let site = Site::new().await;
    for (fields, progress) in forms() {
        site.clear().await;
        site.set(written(fields.clone())).await;
        site.set(doc! { "note": "an operator's" }).await;

        let state = load(&site).await;
        assert_eq!((&state.progress, state.last_token), (&progress, Some(TOKEN)), "{fields}");

        let saved = save(&site, progress, Some(TOKEN)).await;
        let mut keys: Vec<_> = site.document().await.keys().cloned().collect();
        keys.sort();
        let kept = ["_id", "changeStreamToken", "dispatcherd", "lastCommitToken", "note"];
        assert_eq!(keys, [&kept[..], &["updatedAt"]].concat());
        assert_eq!(load(&site).await, saved);
    }
}

#[tokio::test]
async fn the_node_tool_can_go_on_from_each_of_our_saves() {
    let site = Site::new().await;
    let floor = |seconds| Bson::from(token_floor(second(seconds).to_datetime()).to_string());
    let token = || Bson::from(TOKEN.to_string());
    let mut unbegun = replay_in_mid_scan();
    unbegun.scan = None;
    for (progress, last_token, position, last_commit) in [
        (live(after(DATA)), Some(TOKEN), doc! { "_data": DATA }.into(), token()),
        (live(after(DATA)), None, doc! { "_data": DATA }.into(), Bson::Null),
        (live(Point::Entry { term: Some(3) }), Some(TOKEN), doc! { "ts": TS }.into(), token()),
        (live(Point::Before), None, Bson::Null, floor(TS.time)),
        (Progress::Replay(unbegun), None, Bson::Null, floor(1_600_000_000)),
        (Progress::Replay(replay_in_mid_scan()), None, Bson::Null, floor(1_600_000_500)),
    ] {
        save(&site, progress, last_token).await;
        let document = site.document().await;
        assert_eq!(document.get("changeStreamToken"), Some(&position));
        assert_eq!(document.get("lastCommitToken"), Some(&last_commit));
        assert!(document.get_datetime("updatedAt").is_ok());
    }
}

#[tokio::test]
async fn a_position_that_the_node_tool_has_moved_since_our_save_is_taken() {
    let site = Site::new().await;
    for (fields, progress) in forms() {
        let old = Progress::Live(Position::new(second(1_600_000_000), after("old")));
        save(&site, old, None).await;
        site.set(written(fields.clone())).await;

        let state = load(&site).await;
        assert_eq!((state.progress, state.last_token), (progress, Some(TOKEN)), "{fields}");
    }
}

#[tokio::test]
async fn a_pending_replay_outlives_a_run_of_the_node_tool() {
    let site = Site::new().await;
    let saved = save(&site, Progress::Replay(replay_in_mid_scan()), None).await;

    site.set(written(doc! { "changeStreamToken": null })).await;
    assert_eq!(load(&site).await, saved);

    site.set(written(doc! { "changeStreamToken": { "_data": DATA } })).await;
    let boundary = Position::new(TS.into(), after(DATA));
    let expected = Replay::new(boundary, replay_in_mid_scan().since);
    assert_eq!(load(&site).await.progress, Progress::Replay(expected));
}
