//! What an operator does about a halt: each time, the choice that loses nothing.

use std::time::Duration;

use dispatcher_core::{Fault, FaultClass, OnPoison, Start};

use super::history::CLOCK_LAG_MS;
use super::{Mishap, Sim};

impl Sim {
    pub(super) fn answer_halt(&mut self, fault: Fault) {
        if fault.class() == FaultClass::Poison {
            self.check_poison(&fault);
        }
        if !self.has_operator {
            return self.halts.push(fault);
        }
        let fix = fault.fix().unwrap_or_default();
        let kind = if fault.class() == FaultClass::Poison {
            self.settings.on_poison = OnPoison::Quarantine;
            Mishap::Halt
        } else if fix.contains("--start") {
            self.settings.start = Start::Beginning;
            Mishap::HaltForStart
        } else {
            assert!(
                self.history.is_unordered && fix.contains("replay_lookback"),
                "halted: {fault}"
            );
            self.settings.replay_lookback = Duration::from_millis(CLOCK_LAG_MS + 1);
            self.settings.accept_replay_window = true;
            Mishap::HaltForReplay
        };
        self.dice.fired.insert(kind);
    }
}
