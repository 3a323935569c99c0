//! One rule at a time, with no faults but the one that it is about.

use std::time::Duration;

use dispatcher_core::{Event, OnPoison, OnUnroutable, Ordering, Phase, Settings, Start};

use crate::sim::{Ailment, Flaw, Sim};

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The first instance owns a live feed, and the second stands by.
pub(crate) fn live(change: impl FnOnce(&mut Settings)) -> Sim {
    let mut sim = Sim::calm(change);
    sim.start(0);
    sim.run_until(|sim| sim.status(0).phase == Phase::Live);
    sim.start(1);
    sim.run_until(|sim| sim.status(1).phase == Phase::Standby);
    sim
}

pub(crate) fn write(sim: &mut Sim, count: usize, streams: usize) {
    for n in 0..count {
        sim.write(n % streams, 1, None);
    }
}

fn has_reported(sim: &Sim, cause: &str) -> bool {
    sim.events
        .iter()
        .any(|event| matches!(event, Event::Error(why) if why.message().contains(cause)))
}

#[test]
fn two_instances_publish_each_commit_once() {
    let mut sim = live(|_| {});
    write(&mut sim, 50, 5);
    sim.run_for(seconds(60));
    assert_eq!(sim.broker.commits(), Vec::from_iter(0..50));
}

#[test]
fn a_clean_stop_hands_over_within_a_second_and_repeats_nothing() {
    let mut sim = live(|_| {});
    write(&mut sim, 200, 2);
    sim.run_until(|sim| sim.broker.received.len() > 50);
    sim.stop(0);
    assert!(sim.run_until(|sim| sim.status(1).phase == Phase::Live) <= seconds(1));
    sim.run_for(seconds(10));
    assert_eq!(sim.broker.commits(), Vec::from_iter(0..200));
}

#[test]
fn a_killed_owner_is_replaced_within_one_and_a_half_lease_times() {
    let mut sim = live(|_| {});
    sim.crash(0);
    assert!(sim.run_until(|sim| sim.status(1).phase == Phase::Live) <= seconds(9));
}

#[test]
fn a_thawed_owner_publishes_nothing() {
    let mut sim = live(|_| {});
    sim.pause(0, seconds(20));
    write(&mut sim, 10, 2);
    sim.run_for(seconds(30));
    assert_eq!((sim.status(0).phase, sim.status(0).published), (Phase::Standby, 0));
    assert_eq!(sim.broker.commits(), Vec::from_iter(0..10));
}

#[test]
fn a_quiet_feed_saves_its_position_every_few_seconds_and_shows_no_lag() {
    let mut sim = live(|_| {});
    let before = sim.store.saves;
    sim.run_for(seconds(60));
    assert!((10..=13).contains(&(sim.store.saves - before)), "{} saves", sim.store.saves - before);
    assert_eq!(sim.status(0).lag, Duration::ZERO);
}

#[test]
fn a_blocked_broker_is_reported_stops_the_reading_and_lets_the_feed_stop() {
    let mut sim = live(|settings| settings.max_in_flight = 8.try_into().unwrap());
    sim.broker.blocked = true;
    write(&mut sim, 5000, 100);
    assert!(sim.run_until(|sim| sim.status(0).phase == Phase::Stalled) <= seconds(7));
    sim.run_for(Duration::from_millis(10));
    assert!(
        matches!(sim.events.last(), Some(Event::Error(why)) if why.message().contains("stopped confirming"))
    );
    sim.run_for(seconds(3600));
    assert!(sim.status(0).lag >= seconds(3600));
    assert!(sim.held_bytes(0) < 100_000, "it holds {} bytes", sim.held_bytes(0));
    assert!(sim.status(0).reconnects < 8, "connections pile up");

    sim.stop(0);
    assert!(sim.run_until(|sim| !sim.is_running(0)) <= seconds(5));
    sim.broker.blocked = false;
    sim.run_until(Sim::has_delivered);
}

#[test]
fn a_broker_that_refused_and_then_fell_silent_is_called_silent() {
    let mut sim = live(|settings| settings.on_unroutable = OnUnroutable::Hold);
    sim.broker.unbound = true;
    write(&mut sim, 1, 1);
    for (blocked, cause) in [(false, "matches no queue"), (true, "stopped confirming")] {
        sim.broker.blocked = blocked;
        sim.run_for(seconds(10));
        assert!(sim.status(0).reason.unwrap().message().contains(cause));
        assert!(has_reported(&sim, cause));
    }
}

#[test]
fn a_broker_that_has_been_sent_nothing_is_not_called_silent() {
    let mut sim = live(|settings| {
        (settings.on_poison, settings.lease_ttl) = (OnPoison::Quarantine, seconds(60));
    });
    sim.store.delay = seconds(4);
    sim.write(0, 1, Some(Flaw::Unsendable));
    sim.run_until(|sim| sim.status(0).phase == Phase::Stalled);
    sim.run_until(Sim::has_delivered);
    assert!(!has_reported(&sim, "stopped confirming"));
}

#[test]
fn confirms_of_later_messages_on_a_new_link_do_not_make_a_stalled_feed_ready() {
    let mut sim = live(|_| {});
    sim.broker.deaf_to = Some(0);
    write(&mut sim, 1, 1);
    sim.run_until(|sim| sim.status(0).reconnects == 1);
    for stream in 1..=20 {
        sim.write(stream, 1, None);
        sim.run_for(Duration::from_millis(500));
        let status = sim.status(0);
        assert!(!status.phase.is_ready() && status.reason.unwrap().message().contains("confirm"));
    }
    assert!(sim.status(0).published > 0);
}

#[test]
fn a_stream_waits_for_its_confirm_unless_it_is_pipelined() {
    for (ordering, in_flight) in
        [(Ordering::Stream, 1), (Ordering::Keyed, 1), (Ordering::Pipelined, 10)]
    {
        let mut sim = live(|settings| settings.ordering = ordering);
        sim.broker.blocked = true;
        write(&mut sim, 10, 1);
        sim.run_for(seconds(3));
        assert_eq!(sim.status(0).in_flight, in_flight);
    }
}

#[test]
fn a_held_message_waits_for_a_queue() {
    let mut sim = live(|_| {});
    sim.broker.unbound = true;
    write(&mut sim, 3, 1);
    sim.run_until(|sim| sim.status(0).unroutable > 0);
    for _ in 0..1000 {
        assert_eq!(sim.status(0).phase, Phase::Stalled);
        sim.run_for(Duration::from_millis(100));
    }
    assert!(has_reported(&sim, "it goes to the exchange \"x\" with the routing key"));
    assert!(sim.status(0).unroutable < 200, "it retries in a tight loop");
    sim.broker.unbound = false;
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.broker.commits(), [0, 1, 2]);
}

#[test]
fn an_announcement_is_held_until_any_copy_reaches_a_queue_and_nothing_overtakes_it() {
    for copy in 0..3 {
        let mut sim = live(|_| {});
        sim.broker.unbound = true;
        sim.announce(3);
        sim.write(0, 1, None);
        sim.run_for(seconds(10));
        assert_eq!(sim.status(0).phase, Phase::Stalled);

        sim.broker.bound_copy = Some(copy);
        sim.run_until(|sim| sim.status(0).published == 1);
        sim.broker.unbound = false;
        sim.run_until(Sim::has_delivered);
        assert_eq!(sim.broker.received, [(0, copy), (1, 0)]);
    }
}

#[test]
fn a_link_that_refuses_everything_is_replaced() {
    let mut sim = live(|_| {});
    sim.broker.first_sound_link = sim.broker.links.len() + 1;
    write(&mut sim, 3, 1);
    let waited = sim.run_until(Sim::has_delivered);
    assert!((seconds(60)..seconds(70)).contains(&waited), "{waited:?}");
    assert_eq!((sim.broker.commits(), sim.status(0).reconnects), (vec![0, 1, 2], 2));
}

#[test]
fn a_halt_names_the_poison_and_saves_the_position_just_before_it() {
    let mut sim = live(|_| {});
    sim.crash(1);
    for flaw in [None, None, Some(Flaw::Unencodable), None] {
        sim.write(sim.history.commits.len(), 1, flaw);
    }
    sim.run_until(|sim| !sim.is_running(0));
    assert_eq!((sim.broker.commits(), sim.owed()), (vec![0, 1], vec![2, 3]));
    assert_eq!(sim.store.halt.as_ref(), sim.halts.first());
    assert!(
        sim.events
            .iter()
            .any(|event| matches!(event, Event::Fatal(why) if why.message().contains("\"c2\"")))
    );
}

#[test]
fn only_the_poison_is_quarantined() {
    for flaw in Flaw::ALL {
        let mut sim = live(|settings| settings.on_poison = OnPoison::Quarantine);
        write(&mut sim, 20, 5);
        sim.write(0, 1, Some(flaw));
        write(&mut sim, 20, 5);
        sim.run_until(Sim::has_delivered);
        assert_eq!(Vec::from_iter(sim.store.quarantined), [20]);
    }
}

#[test]
fn a_store_so_slow_that_a_renewal_is_always_due_still_gets_its_saves() {
    let mut sim = Sim::calm(|settings| settings.on_poison = OnPoison::Quarantine);
    sim.store.delay = seconds(1);
    sim.start(0);
    sim.run_until(|sim| sim.status(0).phase == Phase::Live);
    sim.write(0, 1, Some(Flaw::Unencodable));
    write(&mut sim, 10, 2);
    assert!(sim.run_until(Sim::has_delivered) <= seconds(15));
}

#[test]
fn a_source_that_opens_and_gives_nothing_shows_as_lag() {
    for (ailment, time) in
        [(Ailment::ReadsFail, 10), (Ailment::ReadsHang, 10), (Ailment::StandsStill, 35)]
    {
        let mut sim = live(|_| {});
        sim.history.ailment = Some(ailment);
        sim.run_for(seconds(time));
        for _ in 0..100 {
            sim.run_for(Duration::from_millis(170));
            let status = sim.status(0);
            assert!(status.lag >= seconds(time - 3), "{ailment:?}: {status:?}");
            assert_eq!(status.phase.is_ready(), ailment != Ailment::ReadsFail);
        }
    }
}

#[test]
fn a_replay_that_met_no_token_leaves_none_to_drag_the_next_one_back() {
    let mut sim = live(|settings| settings.start = Start::Beginning);
    sim.run_until(Sim::has_delivered);
    assert_eq!(sim.store.state.unwrap().last_token, None);
}
