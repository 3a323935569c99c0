//! Records with many messages, and records that must wait for memory.

use dispatcher_core::machine::Allowance;
use dispatcher_core::{Event, OnPoison, Ordering, Phase};

use crate::rules::{live, seconds};
use crate::sim::{Flaw, Sim};

const USED_UP: Allowance = Allowance { bytes: 0, largest_read: 2000, others_wait: true };

fn parts(count: usize) -> Vec<(usize, usize)> {
    (0..count).map(|part| (0, part)).collect()
}

#[test]
fn clean_stops_within_a_record_repeat_none_of_its_messages() {
    for ordering in [Ordering::Stream, Ordering::Pipelined] {
        let mut sim = live(|settings| {
            (settings.ordering, settings.max_in_flight) = (ordering, 4.try_into().unwrap());
        });
        sim.write(0, 100, None);
        for (seat, count) in [(0, 20), (1, 40), (0, 60)] {
            sim.run_until(|sim| sim.broker.received.len() >= count);
            sim.stop(seat);
            sim.run_until(|sim| !sim.is_running(seat));
            sim.start(seat);
        }
        sim.run_until(Sim::has_delivered);
        assert_eq!(sim.broker.received, parts(100));
    }
}

#[test]
fn a_record_whose_messages_are_being_confirmed_is_no_stall_and_a_crash_repeats_few() {
    let mut sim = live(|_| {});
    sim.write(0, 6000, None);
    let took = sim.run_until(|sim| {
        assert_eq!(sim.status(0).phase, Phase::Live);
        sim.broker.received.len() == 4000
    });
    assert!(took > seconds(6), "{took:?}");
    sim.crash(0);
    sim.run_until(Sim::has_delivered);
    assert!(sim.broker.received.len() < 6300, "{} were sent", sim.broker.received.len());
}

#[test]
fn a_record_with_no_messages_is_counted() {
    let mut sim = live(|_| {});
    sim.write(0, 0, None);
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.status(0).skipped, 1);
    assert!(matches!(sim.events.last(), Some(Event::Skipped(record)) if record.id == "c0"));
}

#[test]
fn a_large_record_waits_for_its_turn_in_no_memory_and_says_so() {
    let mut sim = live(|_| {});
    sim.allow(0, USED_UP);
    sim.write(0, 10, None);
    for _ in 0..100 {
        sim.run_for(seconds(1) / 10);
        assert_eq!(sim.status(0).phase, Phase::Live);
    }
    sim.run_for(seconds(10));
    let status = sim.status(0);
    assert!(status.reason.unwrap().message().contains("waits for memory"));
    assert!(status.lag > seconds(19));
    assert_eq!((status.phase, status.published, sim.held_bytes(0)), (Phase::Stalled, 0, 0));

    sim.allow(0, Allowance::UNLIMITED);
    sim.allow(0, USED_UP);
    sim.run_until(Sim::has_delivered);
    assert_eq!((sim.broker.received.clone(), sim.status(0).reconnects), (parts(10), 0));
}

#[test]
fn a_feed_whose_messages_are_refused_frees_their_memory_for_others_and_stays_stalled() {
    let mut sim = live(|_| {});
    sim.write(0, 10, None);
    sim.run_until(|sim| sim.broker.received.len() == 3);
    sim.broker.unbound = true;
    sim.run_for(seconds(20));
    assert!(sim.held_bytes(0) > USED_UP.largest_read);

    sim.allow(0, USED_UP);
    sim.run_until(|sim| {
        assert!(sim.status(0).reason.unwrap().message().contains("matches no queue"));
        sim.held_bytes(0) == 0 && sim.status(0).lag > seconds(1)
    });
    // After its pause it gets one more attempt, and at once leaves the memory again.
    let attempts = sim.status(0).unroutable;
    sim.allow(0, Allowance::UNLIMITED);
    assert!(sim.run_until(|sim| sim.status(0).unroutable > attempts) > seconds(25));
    sim.allow(0, USED_UP);
    assert!(sim.run_until(|sim| sim.held_bytes(0) == 0) < seconds(1));
    assert!(sim.status(0).lag > seconds(45));

    sim.broker.unbound = false;
    sim.allow(0, Allowance::UNLIMITED);
    sim.run_until(Sim::has_delivered);
    assert_eq!((sim.broker.received.clone(), sim.status(0).phase), (parts(10), Phase::Live));
}

#[test]
fn the_size_limit_of_a_broker_that_is_away_makes_no_record_poison() {
    let mut sim = live(|settings| settings.on_poison = OnPoison::Quarantine);
    sim.write(0, 1, Some(Flaw::Oversized));
    sim.run_until(Sim::has_delivered);

    sim.take_broker_away(0);
    sim.run_until(|sim| sim.status(0).phase == Phase::Connecting);
    sim.write(1, 1, Some(Flaw::Oversized));
    sim.run_for(seconds(60));
    assert_eq!(sim.status(0).quarantined, 1);
}

#[test]
fn a_message_over_the_brokers_limit_is_replaced_in_its_place_by_its_substitute() {
    for ordering in [Ordering::Stream, Ordering::Keyed, Ordering::Pipelined] {
        let mut sim = live(|settings| settings.ordering = ordering);
        sim.history.has_substitutes = true;
        // The first shows the limit by ending the link, and the second is never sent.
        for flaw in [Some(Flaw::Oversized), None, Some(Flaw::Oversized), None] {
            sim.write(0, 1, flaw);
        }
        sim.run_until(Sim::has_delivered);
        assert_eq!(sim.broker.received, [(0, 0), (1, 0), (2, 0), (3, 0)]);
        let replaced = sim.events.iter().filter(|event| matches!(event, Event::TooLarge(_)));
        assert_eq!(replaced.count(), 2);
    }
}
