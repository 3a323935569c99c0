//! Identical queries, and the pace of the runs that they share.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bson::Timestamp;

use super::work::{Answer, GroupId, Outcome, Run, Statistics, backoff};
use crate::matching::Contents;
use crate::{Code, Failure, Find, Rows};

/// The pause after a run grows with the changes that it covered. A lone write is thus answered at
/// once, and a burst soon gets the longest pause.
const PAUSE_PER_CHANGE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Clients are told once runs have been interrupted for this long, which is more than an election takes.
const LONGEST_INTERRUPTION: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub(super) struct Group {
    pub(super) find: Arc<Find>,
    pub(super) members: BTreeSet<Arc<str>>,
    pub(super) answer: Option<Answer>,
    /// When to run even if no change asks for it.
    pub(super) recheck_at: Option<Duration>,
    pending: Option<Pending>,
    /// A run that is pending or has started covers the changes up to this number.
    covered: u64,
    is_running: bool,
    /// No change starts a run before this.
    paused_until: Duration,
    interrupted_since: Option<Duration>,
    failures: u32,
    runs: u64,
    /// When the last run that gave an answer ended, and how long it took.
    last_run: Option<(Duration, Duration)>,
}

#[derive(Debug)]
struct Pending {
    /// When the run is wanted.
    at: Duration,
    /// A registration or a resync does not wait out the pause.
    is_urgent: bool,
    /// If only writes have asked for it, the time of the latest write is late enough to read at.
    reads_present: bool,
    changes: u32,
}

impl Group {
    pub(super) fn new(find: Find) -> Self {
        Self { find: Arc::new(find), ..Self::default() }
    }

    pub(super) fn due(&self) -> Option<Duration> {
        match &self.pending {
            _ if self.is_running => None,
            Some(pending) if pending.is_urgent => Some(pending.at),
            Some(pending) => Some(pending.at.max(self.paused_until)),
            None => self.recheck_at.map(|at| at.max(self.paused_until)),
        }
    }

    /// The memory that its result takes.
    pub(super) fn memory(&self) -> usize {
        self.rows().map_or(0, Rows::memory)
    }

    pub(super) fn statistics(&self, is_by_value: bool) -> Statistics {
        let error = self.answer.as_deref().and_then(|it| it.as_ref().err()).map(|it| it.code);
        Statistics {
            runs: self.runs,
            last_run: self.last_run,
            size: self.result_size(),
            error,
            is_by_value,
        }
    }

    pub(super) fn refresh(&mut self, now: Duration) {
        self.schedule(now, true).is_urgent = true;
    }

    /// The change with this number may affect the result.
    pub(super) fn changed(&mut self, change: u64, is_write: bool, now: Duration) {
        if change > self.covered {
            self.covered = change;
            let pending = self.schedule(now, !is_write);
            pending.changes = pending.changes.saturating_add(1);
        }
    }

    /// A write during the last run may have outdated its answer.
    pub(super) fn repeat(&mut self, now: Duration) {
        self.schedule(now, false);
    }

    /// `latest` is the time of the collection's latest write.
    pub(super) fn start(
        &mut self,
        id: GroupId,
        latest: Option<Timestamp>,
        last_change: u64,
        now: Duration,
    ) -> Run {
        let (reads_present, changes) =
            self.pending.take().map_or((true, 0), |it| (it.reads_present, it.changes));
        (self.is_running, self.recheck_at, self.covered) = (true, None, last_change);
        self.paused_until = now + PAUSE_PER_CHANGE.saturating_mul(changes).min(LONGEST_PAUSE);
        Run {
            find: self.find.clone(),
            after: latest.filter(|_| !reads_present),
            last_took: self.last_run.unwrap_or_default().1,
            last_size: self.result_size().unwrap_or_default(),
            group: id,
            last_change,
        }
    }

    /// Gives what the answer is made of, if the run gave one. A result may take `room` bytes.
    pub(super) fn finish(
        &mut self,
        outcome: Outcome,
        room: usize,
        took: Duration,
        now: Duration,
    ) -> Option<Contents> {
        (self.is_running, self.runs) = (false, self.runs + 1);
        let interrupted_since = self.interrupted_since.take().unwrap_or(now);
        let (answer, contents) = match outcome {
            Outcome::Rows(rows) | Outcome::RowsWithoutSnapshot(rows) if rows.memory() > room => {
                // Running at each change would read a result again and again that has no room.
                self.paused_until = self.retry(now, LONGEST_PAUSE, LONGEST_RETRY);
                (Err(no_room(&rows)), Contents::Unknown)
            }
            Outcome::Rows(mut rows) => {
                let contents = rows.take_contents(&self.find);
                (Ok(rows), contents)
            }
            Outcome::RowsWithoutSnapshot(mut rows) => {
                rows.take_contents(&self.find);
                (Ok(rows), Contents::WithoutSnapshot)
            }
            Outcome::Failed(failure) => (Err(failure), Contents::Unknown),
            Outcome::FailedTemporarily(failure) => {
                self.retry(now, LONGEST_PAUSE, LONGEST_RETRY);
                (Err(failure), Contents::Unknown)
            }
            Outcome::Interrupted(failure) => {
                self.interrupted_since = Some(interrupted_since);
                self.retry(now, Duration::from_millis(100), Duration::from_secs(2));
                if now < interrupted_since + LONGEST_INTERRUPTION {
                    return None;
                }
                (Err(failure), Contents::Unknown)
            }
        };
        if answer.is_ok() {
            self.failures = 0;
        }
        self.last_run = Some((now, took));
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
        Some(contents)
    }

    fn rows(&self) -> Option<&Rows> {
        self.answer.as_deref()?.as_ref().ok()
    }

    fn result_size(&self) -> Option<(usize, usize)> {
        self.rows().map(|rows| (rows.len(), rows.size()))
    }

    /// Says when the retry is. It reads the present, which covers the failed run's time even if that
    /// time was the fault.
    fn retry(&mut self, now: Duration, first: Duration, longest: Duration) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.paused_until = self.paused_until.max(now + first);
        let at = now + backoff(first, longest, self.failures);
        self.schedule(at, true);
        at
    }

    fn schedule(&mut self, at: Duration, reads_present: bool) -> &mut Pending {
        let pending =
            self.pending.get_or_insert(Pending { at, is_urgent: false, reads_present, changes: 0 });
        pending.at = pending.at.min(at);
        pending.reads_present |= reads_present;
        pending
    }
}

fn no_room(rows: &Rows) -> Failure {
    let message = format!(
        "queryd has no memory left for this result of {} bytes; add a limit or a projection, or ask \
         queryd's operator to remove other queries or to raise limits.max_total_result_size",
        rows.size()
    );
    Failure::new(Code::MemoryLimitReached, message)
}
