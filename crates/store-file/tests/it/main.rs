//! The checkpoint file against a real file system.
#![cfg(test)]

use std::fs;

use dispatcher_core::{
    ClusterTime, FaultClass, Point, Position, Progress, ResumeState, Store, Version,
};
use dispatcher_store_file::FileStore;
use dispatcher_testkit::store_contract::full_state;

fn state(epoch: i64, revision: i64) -> ResumeState {
    let time = ClusterTime { seconds: 1_700_000_000, increment: 3 };
    let position = Position::new(time, Point::Token { data: "8265".into() });
    let mut state = ResumeState::new(Progress::Live(position));
    state.version = Version { epoch, revision };
    state
}

#[tokio::test]
async fn a_file_of_each_format_opens_and_the_last_is_written_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("feed.json");
    let mut store = FileStore::new(&path, "shop.commits -> events");
    fs::write(&path, include_str!("format-1.json")).unwrap();
    assert_eq!(store.load().await.unwrap(), Some(state(2, 9)));

    let fixture = include_str!("format-2.json");
    fs::write(&path, fixture).unwrap();
    assert_eq!(store.load().await.unwrap(), Some(full_state(2, 9)));
    fs::remove_file(&path).unwrap();
    store.save(&full_state(2, 9)).await.unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), fixture);
}

#[tokio::test]
async fn a_late_save_changes_nothing_and_a_reset_ends_the_epoch() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = FileStore::new(folder.path().join("feed.json"), "feed");
    assert_eq!(store.load().await.unwrap(), None);

    store.save(&state(0, 5)).await.unwrap();
    store.save(&state(0, 4)).await.unwrap();
    assert_eq!(store.load().await.unwrap(), Some(state(0, 5)));

    store.reset(state(0, 0)).await.unwrap();
    assert_eq!(store.save(&state(0, 6)).await.unwrap_err().class(), FaultClass::Deposed);
    assert_eq!(store.load().await.unwrap(), Some(state(1, 0)));
}

#[tokio::test]
async fn a_second_store_may_look_but_not_take_the_file_until_the_first_lets_go() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("feed.json");
    let (mut first, mut second) = (FileStore::new(&path, "feed"), FileStore::new(&path, "feed"));
    first.save(&state(0, 1)).await.unwrap();

    assert!(second.load().await.unwrap_err().message().contains("in use by another process"));
    assert!(second.save(&state(0, 2)).await.is_err());
    assert!(second.reset(state(0, 0)).await.is_err());
    assert_eq!(second.inspect().await.unwrap(), Some(state(0, 1)));

    first.release().await.unwrap();
    assert_eq!(second.load().await.unwrap(), Some(state(0, 1)));
}

#[tokio::test]
async fn a_damaged_newer_or_foreign_file_is_refused_and_left_alone() {
    let fixture = include_str!("format-1.json");
    for (content, cause) in [
        (String::new(), "unreadable"),
        (fixture[..60].to_owned(), "unreadable"),
        (fixture.replace("\"format\": 1", "\"format\": 3"), "format 3"),
        (fixture.replace("shop.", "other."), "belongs to"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("feed.json");
        fs::write(&path, &content).unwrap();
        let mut store = FileStore::new(&path, "shop.commits -> events");

        let fault = store.load().await.unwrap_err();
        assert!(fault.class() == FaultClass::Fatal && fault.message().contains(cause), "{fault}");
        assert!(store.save(&state(9, 9)).await.is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), content);
    }
}

#[tokio::test]
async fn a_save_that_fails_or_was_cut_short_leaves_the_old_state() {
    let folder = tempfile::tempdir().unwrap();
    let temporary = folder.path().join("feed.json.tmp");
    let mut store = FileStore::new(folder.path().join("feed.json"), "feed");
    store.save(&state(0, 1)).await.unwrap();

    fs::create_dir(&temporary).unwrap();
    assert!(store.save(&state(0, 2)).await.is_err());
    fs::remove_dir(&temporary).unwrap();
    fs::write(&temporary, "{\"feed\":".repeat(500)).unwrap();
    assert_eq!(store.load().await.unwrap(), Some(state(0, 1)));

    store.save(&state(0, 3)).await.unwrap();
    assert_eq!(store.load().await.unwrap(), Some(state(0, 3)));
}

#[tokio::test]
async fn the_file_keeps_the_store_contract() {
    let folder = tempfile::tempdir().unwrap();
    let open = |name: &str| FileStore::new(folder.path().join(name), "feed");
    dispatcher_testkit::store_contract::check_saves(open).await;
}

#[cfg(unix)]
#[tokio::test]
async fn a_symbolic_link_is_followed_for_the_state_and_the_lock() {
    let folder = tempfile::tempdir().unwrap();
    let (link, real) = (folder.path().join("feed.json"), folder.path().join("volume/state.json"));
    fs::create_dir(folder.path().join("volume")).unwrap();
    std::os::unix::fs::symlink("volume/state.json", &link).unwrap();
    let (mut store, mut other) = (FileStore::new(&link, "feed"), FileStore::new(&real, "feed"));

    store.save(&state(0, 1)).await.unwrap();

    assert!(link.is_symlink());
    assert_eq!(other.inspect().await.unwrap(), Some(state(0, 1)));
    assert!(other.load().await.unwrap_err().message().contains("in use by another process"));
}
