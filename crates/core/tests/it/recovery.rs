//! Where a feed begins with no checkpoint, and after lost history.

use std::time::Duration;

use dispatcher_core::{ClusterTime, Phase, Progress, Settings, Start};

use crate::rules::{live, seconds, write};
use crate::sim::{Ailment, Sim};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Starts the feed as a supervisor would, again and again, and gives the fix of its halt.
fn assert_stays_halted(sim: &mut Sim) -> String {
    let before = sim.halts.len();
    for _ in 0..3 {
        sim.start(0);
        sim.run_until(|sim| !sim.is_running(0));
    }
    assert_eq!(sim.halts.len(), before + 3);
    sim.halts[before].fix().unwrap_or_default().to_owned()
}

/// A stopped feed that has delivered the commits 0 and 1, and has lost 2 and 3 from the oplog.
fn after_a_gap(age: Duration, change: impl FnOnce(&mut Settings)) -> Sim {
    let mut sim = live(change);
    sim.crash(1);
    write(&mut sim, 2, 1);
    sim.run_until(Sim::has_delivered);
    sim.stop(0);
    sim.run_until(|sim| !sim.is_running(0));
    sim.write_aged(0, 1, None, age);
    sim.write(0, 1, None);
    sim.lose_history();
    sim.broker.received.clear();
    sim
}

fn missed_commits_sent(sim: &mut Sim) -> Vec<usize> {
    sim.start(0);
    sim.run_until(Sim::has_delivered);
    sim.broker.commits().into_iter().filter(|commit| *commit >= 2).collect()
}

#[test]
fn a_new_feed_sends_recent_commits() {
    let mut sim = Sim::calm(|_| {});
    write(&mut sim, 5, 1);
    sim.start(0);
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.broker.commits(), [0, 1, 2, 3, 4]);
}

#[test]
fn a_new_feed_with_an_old_commit_halts_until_start_is_set() {
    for (start, sent) in [(Start::Now, vec![]), (Start::Beginning, vec![0, 1])] {
        let mut sim = Sim::calm(|_| {});
        sim.write_aged(0, 1, None, DAY);
        sim.write(0, 1, None);
        assert!(assert_stays_halted(&mut sim).contains("--start"));
        assert!(sim.store.state.is_none() && sim.broker.received.is_empty());

        sim.settings.start = start;
        sim.start(0);
        sim.run_until(Sim::has_delivered);
        assert_eq!(sim.broker.commits(), sent);
    }
}

#[test]
fn a_replay_sends_a_commit_from_a_slow_clock() {
    assert_eq!(missed_commits_sent(&mut after_a_gap(DAY, |_| {})), [2, 3]);
}

#[test]
fn without_a_storage_order_a_recent_collection_is_sent_whole() {
    let mut sim = after_a_gap(seconds(1800), |_| {});
    sim.history.is_unordered = true;
    assert_eq!(missed_commits_sent(&mut sim), [2, 3]);
}

#[test]
fn without_a_storage_order_an_older_collection_halts_until_a_window_is_accepted() {
    let mut sim = after_a_gap(DAY, |_| {});
    sim.history.is_unordered = true;
    let fix = assert_stays_halted(&mut sim);
    assert!(fix.contains("--to beginning") && fix.contains("replay_lookback"), "{fix}");
    assert_eq!((sim.owed(), sim.broker.commits()), (vec![2, 3], vec![]));

    (sim.settings.replay_lookback, sim.settings.accept_replay_window) = (2 * DAY, true);
    assert_eq!(missed_commits_sent(&mut sim), [2, 3]);
}

#[test]
fn a_replaced_collection_halts_the_feed_after_all_that_came_before_and_for_good() {
    let mut sim = live(|settings| settings.accept_replay_window = true);
    sim.crash(1);
    sim.broker.blocked = true;
    write(&mut sim, 20, 1);
    sim.history.replaced_at = Some(20);
    write(&mut sim, 5, 1);
    sim.run_until(|sim| sim.status(0).phase == Phase::Stalled);
    sim.broker.blocked = false;
    sim.run_until(|sim| !sim.is_running(0));
    assert_eq!(sim.broker.commits(), Vec::from_iter(0..20));

    // The event that told of it is gone.
    sim.history.replaced_at = None;
    sim.lose_history();
    assert_stays_halted(&mut sim);
    assert_eq!(sim.broker.received.len(), 20);
}

fn saved_time(sim: &Sim) -> ClusterTime {
    match &sim.store.state.as_ref().unwrap().progress {
        Progress::Live(position) => position.time,
        other => panic!("saved {other:?}"),
    }
}

#[test]
fn a_failed_source_takes_the_checkpoint_back_to_the_save_before_the_last() {
    let mut sim = live(|_| {});
    sim.run_for(seconds(30));
    let earlier = saved_time(&sim);
    sim.run_until(|sim| saved_time(sim) > earlier);

    sim.history.ailment = Some(Ailment::ReadsFail);
    sim.run_for(seconds(60));
    assert_eq!(saved_time(&sim), earlier);
}

#[test]
fn idle_time_that_has_left_the_oplog_is_not_taken_for_lost_history() {
    let mut sim = live(|_| {});
    sim.broker.unbound = true;
    write(&mut sim, 1, 1);
    sim.run_for(seconds(10));
    let stalled_at = saved_time(&sim);
    sim.run_for(seconds(20));
    sim.history.oldest = ClusterTime { seconds: stalled_at.seconds + 20, increment: 0 };

    sim.history.ailment = Some(Ailment::ReadsFail);
    sim.run_until(|sim| sim.status(0).reconnects > 0);
    (sim.history.ailment, sim.broker.unbound) = (None, false);
    write(&mut sim, 1, 1);
    sim.run_until(Sim::has_delivered);
    assert_eq!((sim.broker.commits(), sim.status(0).replays), (vec![0, 1], 0));
}
