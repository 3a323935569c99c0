//! Tells when a subscription has messages and gets none of them done.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::{Error, ErrorKind};

/// It outlasts connections, since a handler that hangs can cost one connection after another.
pub(super) struct Progress {
    limit: Duration,
    pending: AtomicUsize,
    /// How many messages have been tried in place for longer than `limit`.
    overdue: AtomicUsize,
    /// Whether a message has been handled, or has failed for good, since the last check.
    has_finished: AtomicBool,
}

/// A message that has been received and is not yet settled.
pub(super) struct Pending {
    progress: Arc<Progress>,
    is_overdue: bool,
}

impl Progress {
    pub(super) fn new(limit: Duration) -> Arc<Self> {
        let (pending, overdue, has_finished) = Default::default();
        Arc::new(Self { limit, pending, overdue, has_finished })
    }

    pub(super) fn add(self: &Arc<Self>) -> Pending {
        self.pending.fetch_add(1, Relaxed);
        Pending { progress: self.clone(), is_overdue: false }
    }

    /// `last_seen` is when a check last found progress, or nothing to do.
    pub(super) fn check(&self, last_seen: &mut Instant) -> Result<(), Error> {
        let (pending, limit) = (self.pending.load(Relaxed), self.limit);
        if self.has_finished.swap(false, Relaxed) || pending == 0 {
            *last_seen = Instant::now();
        }
        let cause = match self.overdue.load(Relaxed) {
            _ if last_seen.elapsed() > limit => {
                format!("no message has been finished for over {limit:?}, with {pending} waiting")
            }
            0 => return Ok(()),
            overdue => {
                format!("{overdue} of its messages have been retried in place for over {limit:?}")
            }
        };
        Err(Error::new(ErrorKind::Stalled, format!("the subscription has stalled: {cause}"))
            .with_fix(
                "look in the log for messages that keep being retried, or that \
                 cannot be copied to a retry, held or failure queue",
            ))
    }
}

impl Pending {
    pub(super) fn note_finished(&self) {
        self.progress.has_finished.store(true, Relaxed);
    }

    /// It holds up its key, even while other keys go on.
    pub(super) fn note_retry(&mut self, tried_for: Duration) {
        if tried_for > self.progress.limit && !std::mem::replace(&mut self.is_overdue, true) {
            self.progress.overdue.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.progress.pending.fetch_sub(1, Relaxed);
        self.progress.overdue.fetch_sub(self.is_overdue.into(), Relaxed);
    }
}
