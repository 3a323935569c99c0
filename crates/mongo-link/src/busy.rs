//! Which collections and databases are written too often for the shared change stream.
//!
//! Their events would delay those of the idle collections, and their feeds have cursors open anyway.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use dispatcher_core::ClusterTime;

use crate::write_index::Scope;

const BUSY_WRITES_PER_SECOND: u32 = 50;
const BUSY_TIME: Duration = Duration::from_secs(60);
const MAX_BUSY: usize = 128;
/// Opening the stream can take seconds on a sharded cluster, so the pause between two openings doubles.
const REOPEN_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(10)];

pub(crate) struct Busy {
    /// The second of the server's clock whose writes are being counted.
    second: u32,
    writes: BTreeMap<Scope, u32>,
    since: BTreeMap<Scope, Instant>,
    has_changed: bool,
    reopened_at: Instant,
    pause: Duration,
}

impl Busy {
    pub(crate) fn new() -> Self {
        Self {
            second: 0,
            writes: BTreeMap::new(),
            since: BTreeMap::new(),
            has_changed: false,
            reopened_at: Instant::now(),
            pause: Duration::ZERO,
        }
    }

    pub(crate) fn count(&mut self, database: &str, collection: Option<&str>, time: ClusterTime) {
        if std::mem::replace(&mut self.second, time.seconds) != time.seconds {
            self.writes.clear();
        }
        let scope = (database.to_owned(), collection.map(str::to_owned));
        let writes = self.writes.entry(scope.clone()).or_default();
        *writes += 1;
        if *writes == BUSY_WRITES_PER_SECOND && self.since.len() < MAX_BUSY {
            self.has_changed |= self.since.insert(scope, Instant::now()).is_none();
        }
    }

    /// Whether the scopes differ from those last given. A stream that lags takes none back in.
    pub(crate) fn has_changed(&mut self, is_lagging: bool) -> bool {
        let before = self.since.len();
        self.since.retain(|_, since| is_lagging || since.elapsed() < BUSY_TIME);
        self.has_changed |= self.since.len() < before;
        self.has_changed
    }

    pub(crate) fn may_reopen(&self) -> bool {
        self.reopened_at.elapsed() >= self.pause
    }

    /// The scopes to leave out of the stream, which is about to be opened again.
    pub(crate) fn scopes(&mut self) -> BTreeSet<Scope> {
        let [shortest, longest] = REOPEN_PAUSES;
        let was_calm = self.reopened_at.elapsed() >= 2 * longest;
        self.pause = if was_calm { shortest } else { (2 * self.pause).clamp(shortest, longest) };
        (self.reopened_at, self.has_changed) = (Instant::now(), false);
        self.since.keys().cloned().collect()
    }
}
