//! Publishing to a log that deduplicates.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::catch_unwind;
use std::time::Duration;

use dispatcher_core::ResumeState;

use crate::random::number;
use crate::sim::Mishap;
use crate::sim::log::{Bug, Case, LogSim};

const MISHAPS: [Mishap; 21] = [
    Mishap::Crash,
    Mishap::Stop,
    Mishap::Pause,
    Mishap::SourceError,
    Mishap::LostHistory,
    Mishap::ConnectError,
    Mishap::CutLink,
    Mishap::SlowLink,
    Mishap::LateConfirm,
    Mishap::LostConfirm,
    Mishap::StoreError,
    Mishap::LostStoreReply,
    Mishap::LateStoreWrite,
    Mishap::SlowStore,
    Mishap::LateDeletion,
    Mishap::DeliveryAfterCut,
    Mishap::Deposed,
    Mishap::StaleSave,
    Mishap::Replay,
    Mishap::Halt,
    Mishap::Quarantine,
];

#[test]
fn no_mix_of_faults_loses_reorders_or_repeats_a_message() {
    if let Some(seed) = number("DISPATCHER_SIM_SEED") {
        let mut sim = LogSim::random(seed);
        sim.trace = true;
        sim.storm();
        return;
    }
    let (mut fired, mut runs) = (BTreeSet::new(), BTreeMap::<Case, usize>::new());
    for seed in 0..number("DISPATCHER_SIM_SEEDS").unwrap_or(2500) {
        let sim = catch_unwind(|| LogSim::random(seed).storm());
        let sim =
            sim.unwrap_or_else(|_| panic!("to see each step, set DISPATCHER_SIM_SEED={seed}"));
        fired.extend(sim.dice.fired);
        sim.seen.into_keys().for_each(|case| *runs.entry(case).or_default() += 1);
    }
    println!("the runs with each case: {runs:?}");
    assert_eq!(fired, MISHAPS.into());
    for case in Case::ALL {
        assert!(runs.get(case).is_some_and(|runs| *runs >= 2), "too few runs had {case:?}");
    }
}

#[test]
fn the_simulation_catches_each_planted_bug() {
    let not_stored = ["is not stored", "overtook"];
    for (bug, symptoms) in [
        (Bug::TrustsLastId, not_stored),
        (Bug::ComparesOnlyIds, not_stored),
        (Bug::DropsGeneration, ["is not there", "is stored twice"]),
        (Bug::SendsPastGap, not_stored),
        (Bug::TrustsConfirm, not_stored),
        (Bug::HidesLoss, ["is lost", "is lost"]),
    ] {
        let is_caught = |seed: &u64| {
            let run = || {
                let mut sim = LogSim::random(*seed);
                sim.bug = Some(bug);
                sim.storm()
            };
            let Err(panic) = catch_unwind(run) else { return false };
            let message = panic.downcast::<String>().unwrap();
            // The feed can notice a false confirm before the simulation does, which does not count.
            if bug == Bug::TrustsLastId && message.contains("halted though nothing is lost") {
                return false;
            }
            let is_expected = symptoms.iter().any(|symptom| message.contains(symptom));
            assert!(is_expected, "{bug:?}, seed {seed}: {message}");
            true
        };
        assert_eq!((0..2000).filter(is_caught).take(3).count(), 3, "{bug:?}");
    }
}

#[test]
fn a_restored_source_that_is_never_idle_is_not_compared_for_long() {
    let mut sim = LogSim::calm(1, 1);
    sim.begin();
    let backup = sim.backup();
    (0..200).for_each(|_| _ = sim.write());
    sim.run_for(Duration::from_secs(2));
    sim.crash(0);
    sim.restore_source(&backup, true);
    sim.start(0);
    for _ in 0..30 {
        sim.write();
        sim.run_for(Duration::from_millis(500));
    }
    assert_eq!(sim.seen[&Case::ComparisonFailed], 1);
    assert_eq!(sim.stored(0), Vec::from_iter(0..230));
}

#[test]
fn a_checkpoint_with_a_stamp_and_a_producer_survives_json_and_bson() {
    let mut quarantines = 0;
    for seed in 0..60 {
        let state = LogSim::random(seed).storm().store.state.unwrap();
        let json = serde_json::to_value(&state).unwrap();
        let (stamp, producer) = (&json["extensions"]["stamp"], &json["extensions"]["producer"]);
        assert!(producer["name"].as_str().unwrap().starts_with("dispatcher-"));
        quarantines += usize::from(stamp.is_object() && producer["quarantined"] != 0);

        assert_eq!(serde_json::from_str::<ResumeState>(&json.to_string()).unwrap(), state);
        let bytes = bson::serialize_to_vec(&state).unwrap();
        assert_eq!(bson::deserialize_from_slice::<ResumeState>(&bytes).unwrap(), state);
        let document = bson::serialize_to_document(&state).unwrap();
        assert_eq!(bson::deserialize_from_document::<ResumeState>(document).unwrap(), state);
    }
    assert!(quarantines > 0);
}
