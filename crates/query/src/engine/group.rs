//! Identical queries, and the pace of the runs that they share.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bson::Timestamp;

use super::work::{Answer, GroupId, Outcome, Run, backoff};
use crate::fields::Fields;
use crate::{Change, Find};

/// The pause after a run grows with the changes that it covered. A lone write is thus answered at
/// once, and a burst soon gets the longest pause.
const PAUSE_PER_CHANGE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Group {
    pub(super) find: Arc<Find>,
    pub(super) members: BTreeSet<Arc<str>>,
    pub(super) answer: Option<Answer>,
    /// When to run even if no change asks for it.
    pub(super) recheck_at: Option<Duration>,
    fields: Fields,
    /// Whether the last read had no snapshot, so that every update can matter.
    lacks_snapshot: bool,
    pending: Option<Pending>,
    is_running: bool,
    /// No change starts a run before this.
    paused_until: Duration,
    last_took: Duration,
    failures: u32,
}

#[derive(Debug)]
struct Pending {
    /// When the run is wanted.
    at: Duration,
    /// A registration or a resync does not wait out the pause.
    is_urgent: bool,
    after: Option<Timestamp>,
    changes: u32,
}

impl Group {
    pub(super) fn new(find: Find) -> Self {
        Self { fields: Fields::of(&find), find: Arc::new(find), ..Self::default() }
    }

    pub(super) fn due(&self) -> Option<Duration> {
        match &self.pending {
            _ if self.is_running => None,
            Some(pending) if pending.is_urgent => Some(pending.at),
            Some(pending) => Some(pending.at.max(self.paused_until)),
            None => self.recheck_at.map(|at| at.max(self.paused_until)),
        }
    }

    pub(super) fn refresh(&mut self, now: Duration) {
        self.schedule(now, None).is_urgent = true;
    }

    pub(super) fn changed(&mut self, change: &Change, now: Duration) {
        if self.lacks_snapshot || self.fields.are_touched_by(change) {
            let pending = self.schedule(now, change.time());
            pending.changes = pending.changes.saturating_add(1);
        }
    }

    pub(super) fn start(&mut self, id: GroupId, now: Duration) -> Run {
        let (after, changes) = self.pending.take().map_or((None, 0), |p| (p.after, p.changes));
        (self.is_running, self.recheck_at) = (true, None);
        self.paused_until = now + PAUSE_PER_CHANGE.saturating_mul(changes).min(LONGEST_PAUSE);
        Run { find: self.find.clone(), after, last_took: self.last_took, group: id }
    }

    /// Says whether the run gave an answer.
    pub(super) fn finish(&mut self, outcome: Outcome, took: Duration, now: Duration) -> bool {
        self.is_running = false;
        let answer = match outcome {
            Outcome::Rows(rows) => {
                (self.failures, self.lacks_snapshot) = (0, false);
                Ok(rows)
            }
            Outcome::RowsWithoutSnapshot(rows) => {
                self.failures = 0;
                // Updates that came during this run may have been passed over.
                if !std::mem::replace(&mut self.lacks_snapshot, true) {
                    self.schedule(now, None);
                }
                Ok(rows)
            }
            Outcome::Failed(failure) => Err(failure),
            Outcome::FailedTemporarily(failure) => {
                self.retry(now, LONGEST_PAUSE, Duration::from_secs(60));
                Err(failure)
            }
            Outcome::Interrupted => {
                self.retry(now, Duration::from_millis(100), Duration::from_secs(2));
                return false;
            }
        };
        self.last_took = took;
        // No query keeps MongoDB busy for more than half the time.
        let pause = if answer.is_ok() { took } else { took.max(LONGEST_PAUSE) };
        self.paused_until = self.paused_until.max(now + pause);
        let is_same = match (self.answer.as_deref(), &answer) {
            (Some(Ok(old)), Ok(new)) => old == new,
            (Some(Err(old)), Err(new)) => old.code == new.code,
            _ => false,
        };
        if !is_same {
            self.answer = Some(Arc::new(answer));
        }
        true
    }

    /// It reads the present, which covers the failed run's time even if that time was the fault.
    fn retry(&mut self, now: Duration, first: Duration, longest: Duration) {
        self.failures = self.failures.saturating_add(1);
        self.paused_until = self.paused_until.max(now + first);
        self.schedule(now + backoff(first, longest, self.failures), None);
    }

    fn schedule(&mut self, at: Duration, after: Option<Timestamp>) -> &mut Pending {
        let pending =
            self.pending.get_or_insert(Pending { at, is_urgent: false, after, changes: 0 });
        pending.at = pending.at.min(at);
        pending.after = pending.after.zip(after).map(|(one, other)| one.max(other));
        pending
    }
}
