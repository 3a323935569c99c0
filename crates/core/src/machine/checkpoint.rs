//! What to save, and when.

use std::time::Duration;

use crate::{Progress, ResumeState, Settings, Uptime, Version};

#[derive(Debug)]
pub(super) struct Checkpoint {
    interval: Duration,
    idle_interval: Duration,
    /// Until then, a position that moved without any delivery is not saved.
    first_idle_save_at: Uptime,
    version: Version,
    settled: Option<ResumeState>,
    need: Need,
    /// Whether a record has settled that no position covers yet.
    uncovered: bool,
    asked_at: Option<Uptime>,
    saved_at: Option<Uptime>,
    /// The first revision whose save ends [`Self::awaits_save`].
    required_revision: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    None,
    Idle,
    Soon,
}

impl Checkpoint {
    pub(super) fn new(
        loaded: Option<ResumeState>,
        epoch: i64,
        settings: &Settings,
        seed: u64,
        now: Uptime,
    ) -> Self {
        let interval = settings.checkpoint_interval;
        // Many feeds that start together would otherwise all save together, for ever.
        let spread = settings
            .idle_checkpoint_interval
            .saturating_sub(Settings::default().idle_checkpoint_interval);
        Self {
            interval,
            idle_interval: interval.max(settings.idle_checkpoint_interval),
            first_idle_save_at: now.saturating_add(spread / 1024 * (seed % 1024) as u32),
            version: Version { epoch, revision: 0 },
            saved_at: loaded.is_some().then_some(now),
            settled: loaded,
            need: Need::None,
            uncovered: false,
            asked_at: None,
            required_revision: None,
        }
    }

    pub(super) fn set_idle_interval(&mut self, interval: Duration) {
        self.idle_interval = self.interval.max(interval);
    }

    /// A record that is still unfinished is saved too, with how many of its messages have settled.
    pub(super) fn message_settled(&mut self, is_records_last: bool) {
        self.uncovered = true;
        if !is_records_last {
            self.need = Need::Soon;
        }
    }

    /// The newest state that is safe to save.
    pub(super) fn settled(&self) -> Option<&ResumeState> {
        self.settled.as_ref()
    }

    pub(super) fn advance(&mut self, state: ResumeState) {
        let need = match (self.settled.as_ref().map(|last| &last.progress), &state.progress) {
            (Some(last), next) if last == next => return,
            (Some(Progress::Live(_)), Progress::Live(_)) if !self.uncovered => Need::Idle,
            _ => Need::Soon,
        };
        self.need = self.need.max(need);
        self.uncovered = false;
        self.settled = Some(state);
    }

    /// When the next save is due, if there is anything to save.
    pub(super) fn due_at(&self) -> Option<Uptime> {
        let wait = match self.need {
            Need::None => return None,
            Need::Idle if self.asked_at.is_none_or(|at| at < self.first_idle_save_at) => {
                return Some(self.first_idle_save_at);
            }
            Need::Idle => self.idle_interval,
            Need::Soon => self.interval,
        };
        Some(self.asked_at.map_or(Uptime::ZERO, |at| at.saturating_add(wait)))
    }

    /// Each attempt has a new revision, since an earlier one may still land.
    pub(super) fn begin_save(&mut self, now: Uptime) -> Option<ResumeState> {
        let mut state = self.settled.clone()?;
        self.version.revision += 1;
        state.version = self.version;
        self.need = Need::None;
        self.asked_at = Some(now);
        Some(state)
    }

    /// A feed without a position saves as soon as it has one.
    pub(super) fn save_at_once(&mut self) {
        if self.settled.is_some() {
            (self.need, self.asked_at) = (Need::Soon, None);
        }
    }

    /// Asks for a new save, which shows whether the stored checkpoint has been restored.
    pub(super) fn require_save(&mut self) {
        self.save_at_once();
        self.required_revision = self.settled.as_ref().map(|_| self.version.revision + 1);
    }

    pub(super) fn awaits_save(&self) -> bool {
        self.required_revision.is_some()
    }

    /// Whether this was the feed's first checkpoint.
    pub(super) fn saved(&mut self, version: Version, now: Uptime) -> bool {
        // The position that replaces the lost one is saved without a wait.
        if self.required_revision.take_if(|required| *required <= version.revision).is_some() {
            self.asked_at = None;
        }
        self.saved_at.replace(now).is_none()
    }

    /// When the store was last known to hold a position. `None` until it holds one.
    pub(super) fn saved_at(&self) -> Option<Uptime> {
        self.saved_at
    }

    pub(super) fn is_replaying(&self) -> bool {
        !matches!(self.settled, Some(ResumeState { progress: Progress::Live(_), .. }))
    }
}
