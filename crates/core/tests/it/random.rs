//! Random faults from many seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::catch_unwind;
use std::sync::Mutex;

use dispatcher_core::Ordering;

use crate::sim::{Feed, Mishap, Sim};

pub(crate) fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect("a whole number"))
}

fn can_happen(mishap: Mishap, feed: Feed) -> bool {
    match mishap {
        Mishap::DeletionError
        | Mishap::LostDeletionReply
        | Mishap::LateDeletion
        | Mishap::SlowDeletion
        | Mishap::KeylessDeletion
        | Mishap::DeletionAfterLease
        | Mishap::KeptQuarantined
        | Mishap::KeptUnroutable => feed == Feed::OutboxWithDelete,
        Mishap::BackdatedReplay => feed == Feed::Commits,
        Mishap::HaltForReplay => feed != Feed::OutboxWithDelete,
        _ => true,
    }
}

#[test]
fn no_mix_of_faults_loses_or_reorders_a_commit() {
    if let Some(seed) = number("DISPATCHER_SIM_SEED") {
        Sim::random(seed).traced().storm();
        return;
    }
    let seeds = number("DISPATCHER_SIM_SEEDS").unwrap_or(25_000);
    let fired = Mutex::new(BTreeMap::<Feed, BTreeSet<Mishap>>::new());
    let run = |first: u64| {
        for seed in (first..seeds).step_by(2) {
            let sim = catch_unwind(|| Sim::random(seed).storm());
            let sim =
                sim.unwrap_or_else(|_| panic!("to see each step, set DISPATCHER_SIM_SEED={seed}"));
            fired.lock().unwrap().entry(sim.history.feed).or_default().extend(sim.dice.fired);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run(1));
        run(0);
    });
    let fired = fired.into_inner().unwrap();
    for feed in [Feed::Commits, Feed::OutboxWithKeep, Feed::OutboxWithDelete] {
        let possible = Mishap::ALL.into_iter().filter(|mishap| can_happen(*mishap, feed));
        assert_eq!(fired[&feed], possible.collect(), "a kind of fault never fired for {feed:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| {
        let sim = Sim::random(seed).storm();
        (sim.now, sim.steps, sim.broker.received, sim.store.state)
    };
    for seed in 0..20 {
        assert_eq!(run(seed), run(seed));
        assert_ne!(run(seed), run(seed + 1));
    }
}

#[test]
fn the_simulation_catches_a_planted_reordering() {
    let overtakes = |seed: &u64| {
        let run = || {
            let mut sim = Sim::random(*seed);
            sim.settings.ordering = Ordering::Keyed;
            sim.history.misfiles_every = Some(7);
            sim.storm()
        };
        let Err(panic) = catch_unwind(run) else { return false };
        let message = panic.downcast::<String>().unwrap();
        assert!(message.contains("overtook"), "seed {seed}: {message}");
        true
    };
    assert!((0..100).filter(overtakes).count() >= 10);
}
