//! Keyed ordering: each key waits for its own confirms, and for nothing else.

use std::collections::BTreeSet;
use std::time::Duration;

use dispatcher_core::machine::Allowance;
use dispatcher_core::{OnPoison, Ordering, Phase, Settings};

use crate::rules::{live, seconds, write};
use crate::sim::{Flaw, Sim};

const ROUND_TRIP: Duration = Duration::from_millis(200);

fn keyed(change: impl FnOnce(&mut Settings)) -> Sim {
    live(|settings| {
        settings.ordering = Ordering::Keyed;
        change(settings);
    })
}

/// Each of the streams gets `length` commits in a row.
fn write_bursts(sim: &mut Sim, streams: std::ops::Range<usize>, length: usize) {
    for stream in streams {
        (0..length).for_each(|_| sim.write(stream, 1, None));
    }
}

#[test]
fn bursts_take_the_round_trips_of_one_burst_and_not_of_all() {
    let round_trips = |ordering| {
        let mut sim = live(|settings| settings.ordering = ordering);
        sim.broker.delay = ROUND_TRIP;
        write_bursts(&mut sim, 0..50, 5);
        sim.run_until(|sim| sim.status(0).published == 250).div_duration_f64(ROUND_TRIP)
    };
    assert!(round_trips(Ordering::Keyed) < 6.5);
    assert!(round_trips(Ordering::Stream) > 200.0);
}

#[test]
fn free_keys_go_oldest_first_so_none_starves() {
    let mut sim = keyed(|settings| settings.max_in_flight = 1.try_into().unwrap());
    for n in 0..300 {
        sim.write(if n % 10 == 9 { n } else { 0 }, 1, None);
    }
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.broker.commits(), Vec::from_iter(0..300));
}

#[test]
fn a_refused_message_blocks_only_its_own_key_and_the_checkpoint() {
    let mut sim = keyed(|_| {});
    sim.broker.full_for = [0].into();
    sim.broker.delay = ROUND_TRIP;
    write(&mut sim, 1000, 100);
    let waited = sim.run_until(|sim| sim.status(0).published == 990);
    assert!(waited < 12 * ROUND_TRIP, "the other keys took {waited:?}");

    sim.run_for(seconds(10));
    assert!(sim.broker.commits().iter().all(|commit| commit % 100 != 0));
    assert_eq!(sim.owed().len(), 1000);

    sim.broker.full_for.clear();
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.broker.received.len(), 1000);
}

#[test]
fn a_refusal_is_named_as_the_cause_while_other_keys_are_confirmed() {
    let mut sim = keyed(|_| {});
    sim.broker.full_for = [0].into();
    write(&mut sim, 1, 1);
    sim.run_for(seconds(6));
    for stream in 1..100 {
        sim.write(stream, 1, None);
        sim.run_for(Duration::from_millis(50));
        let status = sim.status(0);
        assert_eq!((status.phase, status.published), (Phase::Stalled, stream as u64));
        assert!(status.reason.unwrap().message().contains("refuses"));
    }
    assert!(sim.status(0).nacked < 25, "it retries in a tight loop");
}

#[test]
fn a_stuck_key_lets_others_pass_until_the_window_is_full() {
    let window = 4 << 20;
    for is_silent in [false, true] {
        let mut sim = keyed(|settings| settings.max_in_flight_bytes = window.try_into().unwrap());
        if is_silent {
            sim.broker.deaf_to = Some(0);
        } else {
            sim.broker.full_for = [0].into();
        }
        // More than the quarter of the window after which a search for other keys would end.
        write_bursts(&mut sim, 0..1, 1500);
        write_bursts(&mut sim, 1..3001, 1);
        sim.run_for(seconds(20));
        let passed = sim.status(0).published;
        assert!((500..3000).contains(&passed), "{passed} passed");
        assert!((window..window + 50_000).contains(&sim.held_bytes(0)));

        (sim.broker.deaf_to, sim.broker.full_for) = (None, BTreeSet::new());
        sim.run_until(Sim::has_delivered);
    }
}

#[test]
fn reading_ahead_ends_when_it_finds_no_free_key_or_the_shared_budget_is_used() {
    for (budget, most) in [(usize::MAX, 4_300_000), (3 << 20, 3_200_000)] {
        let mut sim = keyed(|_| {});
        sim.allow(0, Allowance { bytes: budget, ..Allowance::UNLIMITED });
        sim.broker.delay = ROUND_TRIP;
        write(&mut sim, 12_000, 1);
        sim.run_for(seconds(10));
        assert!(
            (most - 300_000..most).contains(&sim.held_bytes(0)),
            "it holds {}",
            sim.held_bytes(0)
        );
    }
}

#[test]
fn a_queue_that_is_full_for_every_key_gets_few_attempts_and_each_key_its_turn() {
    let mut sim = keyed(|_| {});
    sim.broker.full_for = (0..500).collect();
    write(&mut sim, 500, 500);
    sim.run_for(seconds(25));
    let attempts = sim.status(0).nacked;
    assert!((500..600).contains(&attempts), "{attempts} attempts");

    sim.broker.full_for.remove(&499);
    assert!(sim.run_until(|sim| sim.status(0).published == 1) <= seconds(61));
    sim.broker.full_for.clear();
    assert!(sim.run_until(Sim::has_delivered) <= seconds(4));
}

#[test]
fn nothing_passes_a_barrier_in_either_direction() {
    let mut sim = keyed(|_| {});
    sim.broker.full_for = [0].into();
    write(&mut sim, 2, 2);
    sim.announce(1);
    sim.write(2, 1, None);
    sim.run_for(seconds(10));
    assert_eq!(sim.broker.commits(), [1]);

    sim.broker.full_for = [2].into();
    sim.run_for(seconds(10));
    assert_eq!(sim.broker.commits(), [1, 0]);

    sim.broker.full_for.clear();
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.broker.commits(), [1, 0, 2, 3]);
}

#[test]
fn poison_that_will_halt_the_feed_is_a_barrier_while_it_waits_for_its_key() {
    for flaw in [Flaw::Unencodable, Flaw::Oversized] {
        let mut sim = keyed(|settings| settings.max_message_size = Some(500));
        sim.crash(1);
        write(&mut sim, 20, 1);
        sim.write(0, 1, Some(flaw));
        sim.write(1, 1, None);
        sim.run_until(|sim| !sim.is_running(0));
        assert_eq!((sim.broker.commits(), sim.owed()), (Vec::from_iter(0..20), vec![20, 21]));
    }
}

#[test]
fn poison_is_quarantined_while_another_key_is_refused() {
    for flaw in [Flaw::Unencodable, Flaw::Unsendable] {
        let mut sim = keyed(|settings| settings.on_poison = OnPoison::Quarantine);
        sim.broker.full_for = [0].into();
        sim.write(0, 1, None);
        sim.write(1, 1, Some(flaw));
        sim.write(1, 1, None);
        sim.run_for(seconds(2));
        assert_eq!(
            (sim.broker.commits(), Vec::from_iter(sim.store.quarantined)),
            (vec![2], vec![1])
        );
    }
}

#[test]
fn a_clean_stop_sends_what_was_overtaken_and_so_repeats_nothing() {
    let mut sim = keyed(|_| {});
    for n in 0..3000 {
        sim.write(if n % 3 == 0 { 0 } else { n }, 1, None);
    }
    sim.run_until(|sim| sim.broker.received.len() > 300);
    let newest = sim.broker.commits().into_iter().max().unwrap();
    assert!(newest > sim.broker.received.len(), "nothing has been overtaken");

    sim.stop(0);
    assert!(sim.run_until(|sim| !sim.is_running(0)) <= seconds(4));
    assert!(!sim.owed().is_empty(), "it has sent the whole backlog");
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.broker.received.len(), 3000);
}

#[test]
fn a_clean_stop_waits_for_an_overtaken_record_that_is_refused_or_poison() {
    let mut sim = keyed(|settings| settings.on_poison = OnPoison::Quarantine);
    sim.broker.full_for = [0].into();
    sim.write(0, 1, None);
    sim.write(0, 1, Some(Flaw::Unencodable));
    write_bursts(&mut sim, 1..101, 1);
    sim.run_until(|sim| sim.status(0).published == 100);

    sim.stop(0);
    sim.run_for(seconds(1));
    sim.broker.full_for.clear();
    sim.run_until(|sim| !sim.is_running(0));
    assert!(sim.owed().is_empty());
}

#[test]
fn freeing_memory_for_another_feed_does_not_repeat_the_window_again_and_again() {
    let mut sim = keyed(|_| {});
    sim.broker.full_for = [1].into();
    write_bursts(&mut sim, 0..1000, 1);
    // With no position after it, the first commit is read again with the refused one.
    sim.history.commits[0].joined = true;
    sim.run_until(|sim| sim.status(0).published == 999);

    sim.allow(0, Allowance { bytes: 0, largest_read: 512 << 10, others_wait: true });
    sim.run_until(|sim| sim.held_bytes(0) < 512 << 10);
    sim.allow(0, Allowance { bytes: usize::MAX, largest_read: 512 << 10, others_wait: true });
    sim.run_for(seconds(300));
    assert_eq!(BTreeSet::from_iter(sim.broker.commits().split_off(999)), [0].into());

    sim.broker.full_for.clear();
    sim.run_until(Sim::has_delivered);
}

#[test]
fn confirms_of_other_keys_neither_hasten_the_retries_nor_keep_a_refusing_link() {
    let mut sim = keyed(|_| {});
    sim.broker.full_for = (0..200).collect();
    write(&mut sim, 200, 200);
    for stream in 200..550 {
        sim.write(stream, 1, None);
        sim.run_for(Duration::from_millis(100));
    }
    let status = sim.status(0);
    assert_eq!((status.published, status.reconnects), (350, 1));
    assert!(status.nacked < 300, "{} attempts", status.nacked);
}

#[test]
fn only_time_spent_waiting_for_a_key_counts_as_that() {
    let share = |ordering, streams, max_in_flight: usize| {
        let mut sim = live(|settings| {
            (settings.ordering, settings.max_in_flight) =
                (ordering, max_in_flight.try_into().unwrap());
        });
        sim.broker.delay = ROUND_TRIP;
        write(&mut sim, 200, streams);
        let took = sim.run_until(|sim| sim.status(0).published == 200);
        sim.run_for(seconds(60));
        sim.status(0).key_wait.div_duration_f64(took)
    };
    assert!((0.9..=1.0).contains(&share(Ordering::Stream, 3, 1024)));
    assert!((0.9..=1.0).contains(&share(Ordering::Keyed, 1, 1024)));
    assert_eq!(share(Ordering::Keyed, 200, 4), 0.0);
    assert_eq!(share(Ordering::Stream, 1, 1), 0.0);
    assert_eq!(share(Ordering::Pipelined, 1, 1024), 0.0);
}
