//! Each feed of an instance, whether it runs, and whether it should.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::{Control, Fault, Phase, Status};
use dispatcher_runtime::Handle;
use tracing::info;

use crate::feed::Feed;

/// With many feeds, each saves its idle position less often, so that all make ten writes a second.
const IDLE_SAVE_SPACING: Duration = Duration::from_millis(100);
const IDLE_SAVE_INTERVALS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(300)];

#[derive(Default)]
pub(super) struct Slots {
    /// By [`Feed::id`], so that one checkpoint never has two feeds at a time.
    pub(super) all: BTreeMap<String, Slot>,
    pub(super) is_stopping: bool,
    /// Why the central state cannot be read.
    pub(super) fault: Option<Fault>,
    /// Whether the feeds have yet to be discovered and shared out for the first time.
    pub(super) is_starting: bool,
}

pub(super) struct Slot {
    pub(super) feed: Arc<Feed>,
    pub(super) run: Option<Run>,
    /// Whether this instance is to run the feed. Without central state that always holds, and the lease decides.
    pub(super) is_assigned: bool,
    pub(super) control: Control,
    pub(super) halt: Option<Fault>,
    /// Whether it is done for good: its handle has stopped it, or its dropped database is delivered.
    pub(super) has_finished: bool,
    is_removed: bool,
    /// The counters of its last run.
    last: Status,
}

pub(super) struct Run {
    pub(super) handle: Handle,
    /// What it was started from, which a reload may since have replaced.
    pub(super) feed: Arc<Feed>,
    /// Tells it from every other run.
    pub(super) number: u64,
    pub(super) is_stopping: bool,
}

/// How many feeds a new list has affected.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) added: usize,
    pub(super) removed: usize,
    pub(super) restarted: usize,
}

impl Slots {
    /// Replaces the list of feeds. A reload also restarts those that have halted.
    pub(super) fn set_feeds(
        &mut self,
        feeds: &[Feed],
        is_assigned: bool,
        is_reload: bool,
    ) -> Changes {
        let (mut changes, mut old) = (Changes::default(), std::mem::take(&mut self.all));
        for feed in feeds {
            let id = feed.id();
            let slot = match old.remove(&id) {
                Some(mut slot) => {
                    let has_changed = slot.feed.definition != feed.definition
                        || slot.feed.excluded != feed.excluded;
                    if has_changed {
                        slot.feed = Arc::new(feed.clone());
                    }
                    let was_halted = (has_changed || is_reload) && slot.halt.take().is_some();
                    changes.restarted += usize::from(has_changed || was_halted);
                    changes.added += usize::from(std::mem::take(&mut slot.is_removed));
                    slot
                }
                None => {
                    changes.added += 1;
                    Slot::new(feed, is_assigned)
                }
            };
            self.all.insert(id, slot);
        }
        for (id, mut slot) in old {
            changes.removed += usize::from(!std::mem::replace(&mut slot.is_removed, true));
            self.all.extend(slot.run.is_some().then_some((id, slot)));
        }
        changes
    }

    /// Records that a feed's task has ended.
    pub(super) fn ended(&mut self, id: &str, halt: Option<Fault>) {
        let Some(slot) = self.all.get_mut(id) else { return };
        let Some(run) = slot.run.take() else { return };
        slot.last = run.handle.status();
        slot.has_finished |= halt.is_none() && !run.is_stopping;
        slot.halt = halt.filter(|_| Arc::ptr_eq(&run.feed, &slot.feed));
        if slot.is_removed {
            self.all.remove(id);
        }
    }

    /// Whether no feed can run again unless an operator asks.
    pub(super) fn have_all_ended(&self) -> bool {
        self.all.values().all(|slot| slot.halt.is_some() || slot.has_finished)
    }

    /// Whether any feed reads from MongoDB and is connected to the broker.
    pub(super) fn has_working_feed(&self) -> bool {
        let mut runs = self.all.values().filter_map(|slot| slot.run.as_ref());
        runs.any(|run| matches!(run.handle.status().phase, Phase::Live | Phase::Replaying))
    }

    pub(super) fn idle_checkpoint_interval(&self) -> Duration {
        let [shortest, longest] = IDLE_SAVE_INTERVALS;
        IDLE_SAVE_SPACING.saturating_mul(self.all.len() as u32).clamp(shortest, longest)
    }

    /// Each feed's name and status, sorted by name.
    pub(super) fn statuses(&self) -> Vec<(String, Status)> {
        let present = self.all.values().filter(|slot| !slot.is_removed);
        let mut all =
            Vec::from_iter(present.map(|slot| (slot.feed.name.clone(), self.status(slot))));
        all.sort_by(|a, b| a.0.cmp(&b.0));
        all
    }

    fn status(&self, slot: &Slot) -> Status {
        let mut status =
            slot.run.as_ref().map_or_else(|| slot.last.clone(), |run| run.handle.status());
        match &slot.run {
            Some(run) if !run.is_stopping || status.phase != Phase::Stopped => return status,
            Some(_) => {}
            None => {
                (status.leader, status.lag, status.in_flight) = (false, Duration::ZERO, 0);
                (status.checkpoint_age, status.snapshot, status.position) = (None, None, None);
            }
        }
        (status.phase, status.reason) = match &slot.halt {
            _ if slot.control.is_paused && !self.is_stopping => (Phase::Paused, None),
            Some(halt) => (Phase::Halted, Some(halt.clone())),
            None if self.is_stopping || slot.has_finished && !slot.feed.is_discovered => {
                (Phase::Stopped, None)
            }
            None if self.fault.is_some() || self.is_starting => {
                (Phase::Connecting, self.fault.clone())
            }
            None if slot.is_assigned && !slot.has_finished => (Phase::Connecting, None),
            None => (Phase::Standby, None),
        };
        status
    }
}

impl Slot {
    fn new(feed: &Feed, is_assigned: bool) -> Self {
        Self {
            feed: Arc::new(feed.clone()),
            run: None,
            is_assigned,
            control: Control::default(),
            halt: None,
            has_finished: false,
            is_removed: false,
            last: Status::default(),
        }
    }

    /// Whether the feed could run here, if it were assigned.
    pub(super) fn is_runnable(&self) -> bool {
        !self.is_removed && !self.control.is_paused && self.halt.is_none()
    }

    pub(super) fn should_run(&self) -> bool {
        self.is_runnable() && self.is_assigned && !self.has_finished
    }

    /// The supervisor stops a run whose feed is not the slot's own `Arc`, and then starts a new run.
    pub(super) fn restart(&mut self) {
        self.feed = Arc::new(Feed::clone(&self.feed));
    }

    pub(super) fn set_control(&mut self, control: Control) {
        let feed = &self.feed.name;
        match (self.control.is_paused, control.is_paused) {
            (false, true) => info!(feed, "paused"),
            (true, false) => info!(feed, "resumed after a pause"),
            _ => {}
        }
        if control.retry != self.control.retry && self.halt.take().is_some() {
            info!(feed, "retrying after a halt");
        }
        self.control = control;
    }
}
