//! Chance, and a record of which faults it has caused.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

macro_rules! mishaps {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Mishap { $($name),* }

        impl Mishap {
            pub(crate) const ALL: [Self; [$(Self::$name),*].len()] = [$(Self::$name),*];
        }
    };
}

mishaps![
    Crash,
    Stop,
    Pause,
    SmallBudget,
    SourceError,
    LostHistory,
    SlowClock,
    ConnectError,
    CutLink,
    SlowLink,
    LateConfirm,
    LostConfirm,
    Nack,
    Return,
    StoreError,
    LostStoreReply,
    LateStoreWrite,
    SlowStore,
    DeletionError,
    LostDeletionReply,
    LateDeletion,
    SlowDeletion,
    // These follow from the others, and must be seen as well.
    DeliveryAfterCut,
    Deposed,
    StaleSave,
    Replay,
    ContinuedReplay,
    BackdatedReplay,
    Halt,
    HaltForStart,
    HaltForReplay,
    Quarantine,
    MemoryTurn,
    KeylessDelivery,
    KeylessDeletion,
    DeletionAfterLease,
    KeptQuarantined,
    KeptUnroutable,
];

pub(crate) struct Dice {
    pub(crate) rng: fastrand::Rng,
    /// Chances in a thousand.
    pub(crate) odds: BTreeMap<Mishap, u32>,
    pub(crate) fired: BTreeSet<Mishap>,
}

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Self { rng: fastrand::Rng::with_seed(seed), odds: BTreeMap::new(), fired: BTreeSet::new() }
    }

    /// Leaves some kinds out of each run, since one fault can hide another's bug.
    pub(crate) fn load(&mut self) {
        for mishap in Mishap::ALL {
            let most = if mishap == Mishap::LostConfirm { 15 } else { 120 };
            if self.rng.bool() {
                self.odds.insert(mishap, self.rng.u32(1..most));
            }
        }
    }

    pub(crate) fn strikes(&mut self, mishap: Mishap) -> bool {
        let struck = self.odds.get(&mishap).is_some_and(|odds| self.rng.u32(..1000) < *odds);
        if struck {
            self.fired.insert(mishap);
        }
        struck
    }

    pub(crate) fn millis(&mut self, most: u64) -> Duration {
        Duration::from_micros(self.rng.u64(..=most * 1000))
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}
