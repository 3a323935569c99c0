//! Shares a feed's time between a snapshot and the live changes.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use dispatcher_core::ClusterTime;

/// How long documents are read as of one time, while the live changes wait.
const CHUNK_TIME: Duration = Duration::from_millis(100);
/// How long the feed waits for a replica set's changes to pause, before a chunk delays some.
const SHORTEST_LIVE_TIME: Duration = Duration::from_millis(20);
/// How long the live changes go first while the feed is behind.
const LONGEST_LIVE_TIME: Duration = Duration::from_secs(1);
const POLL_WAIT: Duration = Duration::from_millis(1);
/// How long the feed waits for changes before it retries a blocked snapshot.
const RETRY_WAIT: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(in crate::changes) struct Schedule {
    /// The time that the present chunk is read at, and when it ends.
    chunk: Option<(ClusterTime, Instant)>,
    live_since: Instant,
    /// No document is read before this.
    due_at: Instant,
    /// Whether the last read of the stream gave neither a change nor a place for a chunk.
    pub(in crate::changes) is_blocked: bool,
}

impl Schedule {
    pub(in crate::changes) fn new() -> Self {
        let now = Instant::now();
        Self { chunk: None, live_since: now, due_at: now, is_blocked: false }
    }

    /// How long the next read of the stream may wait for a change.
    pub(in crate::changes) fn stream_wait(&self) -> Duration {
        let least = if self.is_blocked { RETRY_WAIT } else { POLL_WAIT };
        self.due_at.saturating_duration_since(Instant::now()).max(least)
    }

    /// Whether a chunk is next. `delays_changes` says that changes which have been read would wait
    /// for it, and that a later read of the stream may avoid that.
    pub(in crate::changes) fn is_due(&self, is_behind: bool, delays_changes: bool) -> bool {
        let live_time = match (is_behind, delays_changes) {
            (true, _) => LONGEST_LIVE_TIME,
            (false, true) => SHORTEST_LIVE_TIME,
            (false, false) => Duration::ZERO,
        };
        Instant::now() >= self.due_at.max(self.live_since + live_time)
    }

    pub(in crate::changes) fn begin_chunk(&mut self, time: ClusterTime) {
        self.chunk = Some((time, Instant::now() + CHUNK_TIME));
    }

    /// The time to read the next documents at. However slowly the broker takes messages, a chunk
    /// has one step.
    pub(in crate::changes) fn chunk_time(&self) -> Option<ClusterTime> {
        self.chunk.map(|(time, _)| time)
    }

    /// Counts documents against the rate, and ends the chunk if its time is over.
    pub(in crate::changes) fn record_step(&mut self, documents: usize, rate: Option<NonZeroU32>) {
        let now = Instant::now();
        if let Some(rate) = rate {
            let unused = now.checked_sub(CHUNK_TIME).unwrap_or(now);
            let cost = Duration::from_secs(documents as u64) / rate.get();
            self.due_at = self.due_at.max(unused) + cost;
        }
        if self.due_at > now || self.chunk.is_some_and(|(_, ends_at)| now >= ends_at) {
            self.end_chunk();
        }
    }

    pub(in crate::changes) fn end_chunk(&mut self) {
        (self.chunk, self.live_since) = (None, Instant::now());
    }

    /// Lets the feed catch up before it tries again.
    pub(in crate::changes) fn postpone(&mut self) {
        self.end_chunk();
        self.due_at = self.live_since + RETRY_WAIT;
    }
}

/// The most documents of one page, so that a limited rate is even.
pub(super) fn page_limit(rate: Option<NonZeroU32>) -> usize {
    rate.map_or(usize::MAX, |rate| {
        (f64::from(rate.get()) * CHUNK_TIME.as_secs_f64()).ceil() as usize
    })
}
