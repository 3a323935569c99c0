//! An outbox feed that deletes what it has delivered.

use std::time::Duration;

use dispatcher_core::machine::Allowance;
use dispatcher_core::{Fault, OnPoison, OnUnroutable, Ordering, Phase, Settings};

use crate::rules::{seconds, write};
use crate::sim::{Feed, Flaw, NO_KEY, Sim};

const USED_UP: Allowance = Allowance { bytes: 0, largest_read: 2000, others_wait: true };

/// One instance owns a live, keyed feed.
fn deleting(change: impl FnOnce(&mut Settings)) -> Sim {
    let mut sim = Sim::calm(|settings| {
        settings.ordering = Ordering::Keyed;
        change(settings);
    })
    .publishing(Feed::OutboxWithDelete);
    sim.start(0);
    sim.run_until(|sim| sim.status(0).phase == Phase::Live);
    sim
}

fn fail_deletions(sim: &mut Sim) {
    sim.deleter.fault = Some(Fault::transient("there is no primary"));
}

fn stop(sim: &mut Sim) -> Duration {
    sim.stop(0);
    sim.run_until(|sim| !sim.is_running(0))
}

fn restart_and_deliver(sim: &mut Sim) {
    sim.start(0);
    sim.run_until(Sim::has_delivered);
}

fn sorted_arrivals(sim: &Sim) -> Vec<usize> {
    let mut arrivals = sim.broker.commits();
    arrivals.sort_unstable();
    arrivals
}

#[test]
fn documents_that_are_confirmed_together_are_deleted_in_one_call() {
    let mut sim = deleting(|_| {});
    write(&mut sim, 10, 10);
    sim.write(NO_KEY, 1, None);
    assert!(sim.run_until(Sim::has_delivered) < seconds(1));
    assert_eq!((&sim.deleter.calls, sim.status(0).deleted), (&vec![11], 11));
    assert!(sim.history.stored().is_empty());
}

#[test]
fn a_document_is_kept_until_its_confirm() {
    let mut sim = deleting(|_| {});
    sim.broker.delay = seconds(2);
    write(&mut sim, 1, 1);
    assert!(sim.run_until(|sim| !sim.deleter.calls.is_empty()) >= seconds(2));
}

#[test]
fn quarantined_and_unroutable_documents_are_passed_and_kept() {
    let mut sim = deleting(|settings| {
        (settings.on_poison, settings.on_unroutable) = (OnPoison::Quarantine, OnUnroutable::Ignore);
    });
    sim.write(0, 1, None);
    Flaw::ALL.into_iter().for_each(|flaw| sim.write(0, 1, Some(flaw)));
    sim.run_until(Sim::has_delivered);
    for is_unbound in [true, false] {
        sim.broker.unbound = is_unbound;
        sim.write(0, 1, None);
        sim.run_until(Sim::has_delivered);
    }
    assert_eq!((sim.broker.commits(), sim.history.stored()), (vec![0, 5], vec![1, 2, 3, 4]));
}

#[test]
fn a_restart_does_not_forget_that_a_part_of_a_document_matched_no_queue() {
    let mut sim = deleting(|settings| settings.on_unroutable = OnUnroutable::Warn);
    sim.broker.unbound = true;
    sim.write(0, 100, None);
    sim.run_until(|sim| sim.status(0).unroutable == 1);
    stop(&mut sim);

    sim.broker.unbound = false;
    restart_and_deliver(&mut sim);
    assert_eq!((sim.broker.received.len(), sim.history.stored()), (100, vec![]));
}

#[test]
fn a_feed_that_cannot_delete_stops_reading_and_later_catches_up_in_full_batches() {
    let mut sim = deleting(|settings| settings.max_in_flight = 16.try_into().unwrap());
    fail_deletions(&mut sim);
    write(&mut sim, 4000, 50);
    sim.run_for(seconds(60));
    let sent = sim.broker.received.len();
    assert!((2000..3200).contains(&sent), "{sent} were sent");
    assert!(sim.deleter.calls.len() < 40, "{} calls", sim.deleter.calls.len());
    assert_eq!(sim.owed().len(), 4000);
    assert!(sim.status(0).lag > seconds(55));

    sim.deleter.fault = None;
    sim.run_until(Sim::has_delivered);
    assert_eq!((sorted_arrivals(&sim), sim.history.stored()), (Vec::from_iter(0..4000), vec![]));
    assert_eq!(sim.deleter.calls.iter().max(), Some(&1000));
}

#[test]
fn a_deletion_that_fails_or_is_slow_for_ten_seconds_is_a_stall() {
    let slow: fn(&mut Sim) = |sim| sim.deleter.delay = seconds(20);
    for (hinder, reason) in [(slow, "slow to delete"), (fail_deletions, "no primary")] {
        let mut sim = deleting(|_| {});
        hinder(&mut sim);
        write(&mut sim, 1, 1);
        sim.run_for(seconds(9));
        assert_eq!(sim.status(0).phase, Phase::Live);
        sim.run_for(seconds(2));
        assert_eq!((sim.status(0).phase, sim.owed()), (Phase::Stalled, vec![0]));
        assert!(sim.status(0).reason.unwrap().message().contains(reason));

        sim.deleter.fault = None;
        sim.run_until(Sim::has_delivered);
        assert_eq!(sim.status(0).phase, Phase::Live);
    }
}

#[test]
fn a_forbidden_deletion_halts_the_feed_at_once_before_the_document() {
    let mut sim = deleting(|_| {});
    sim.deleter.fault = Some(Fault::fatal("not authorized"));
    write(&mut sim, 1, 1);
    assert!(sim.run_until(|sim| !sim.is_running(0)) < seconds(1));
    assert_eq!((sim.halts[0].message(), sim.owed()), ("not authorized", vec![0]));
}

#[test]
fn a_clean_stop_deletes_all_that_was_delivered_and_repeats_nothing() {
    for failures in [0, 1] {
        let mut sim = deleting(|_| {});
        write(&mut sim, 200, 4);
        sim.run_until(|sim| sim.broker.received.len() > 50);
        let calls = sim.deleter.calls.len();
        sim.stop(0);
        fail_deletions(&mut sim);
        sim.run_until(|sim| sim.deleter.calls.len() == calls + failures);
        sim.deleter.fault = None;
        assert!(sim.run_until(|sim| !sim.is_running(0)) < seconds(1));
        assert!(sim.broker.received.len() < 200);
        assert_eq!(sim.history.stored(), Vec::from_iter(sim.broker.received.len()..200));

        restart_and_deliver(&mut sim);
        assert_eq!(sorted_arrivals(&sim), Vec::from_iter(0..200));
    }
}

#[test]
fn a_stop_gives_up_a_failing_deletion_and_the_next_owner_makes_it() {
    let mut sim = deleting(|_| {});
    fail_deletions(&mut sim);
    write(&mut sim, 3, 1);
    sim.run_for(seconds(1));
    assert!(stop(&mut sim) < seconds(5));

    sim.deleter.fault = None;
    restart_and_deliver(&mut sim);
    assert_eq!((sim.broker.commits(), sim.history.stored()), (vec![0, 1, 2, 0, 1, 2], vec![]));
}

#[test]
fn a_thawed_owner_deletes_nothing() {
    let mut sim = deleting(|_| {});
    write(&mut sim, 1, 1);
    sim.run_until(|sim| sim.status(0).published == 1);
    sim.pause(0, seconds(20));
    sim.start(1);
    sim.run_for(seconds(30));
    assert_eq!((sim.status(0).phase, sim.status(1).deleted), (Phase::Standby, 1));
    assert_eq!(sim.deleter.calls, [1]);
}

#[test]
fn after_lost_history_all_that_is_stored_is_sent() {
    let mut sim = deleting(|settings| settings.on_unroutable = OnUnroutable::Warn);
    for is_unbound in [true, false] {
        sim.broker.unbound = is_unbound;
        write(&mut sim, 1, 1);
        sim.run_until(Sim::has_delivered);
    }
    stop(&mut sim);
    write(&mut sim, 2, 1);
    sim.lose_history();
    restart_and_deliver(&mut sim);
    assert_eq!((sim.broker.commits(), sim.history.stored()), (vec![1, 0, 2, 3], vec![]));
}

#[test]
fn a_feed_that_has_freed_its_memory_stays_stalled_when_an_earlier_deletion_ends() {
    let mut sim = deleting(|_| {});
    sim.deleter.delay = seconds(15);
    sim.broker.full_for.insert(1);
    write(&mut sim, 10, 1);
    sim.run_for(seconds(11));
    sim.allow(0, USED_UP);
    sim.run_until(|sim| sim.held_bytes(0) == 0);
    assert_eq!(sim.status(0).deleted, 0);
    sim.run_until(|sim| sim.status(0).deleted == 1);
    assert_eq!(sim.status(0).phase, Phase::Stalled);

    sim.broker.full_for.clear();
    sim.allow(0, Allowance::UNLIMITED);
    sim.run_until(Sim::has_delivered);
    assert_eq!((sim.broker.commits(), sim.history.stored()), (Vec::from_iter(0..10), vec![]));
}

#[test]
fn a_feed_that_cannot_delete_keeps_no_memory_for_a_read_that_it_will_not_make() {
    let mut sim = deleting(|_| {});
    fail_deletions(&mut sim);
    // These fill three batches, and the next document begins the last.
    for count in [1, 2000] {
        write(&mut sim, count, 50);
        sim.run_for(seconds(10));
    }
    sim.broker.delay = seconds(2);
    write(&mut sim, 1, 1);
    sim.run_for(seconds(1));
    sim.allow(0, USED_UP);
    sim.write(1, 10, None);
    sim.run_for(seconds(5));
    sim.allow(0, Allowance::UNLIMITED);
    sim.run_for(seconds(20));
    assert_eq!((sim.status(0).published, sim.held_bytes(0)), (2002, 0));

    sim.deleter.fault = None;
    sim.run_until(Sim::has_delivered);
    assert!(sim.history.stored().is_empty());
}
