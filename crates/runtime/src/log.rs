//! A feed's events as log lines, with what repeats held to a limited rate.

use std::time::Duration;

use dispatcher_core::id::abbreviate;
use dispatcher_core::{Event, OnUnroutable, Phase, Progress, RecordKind, Settings, Status, Uptime};
use tracing::{debug, error, info, warn};

use crate::key_wait::KeyWait;

/// How often a replay says how far it has come.
pub(crate) const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// A line that repeats is logged once in this time, with a count.
const RATE_LIMIT_INTERVAL: Duration = Duration::from_secs(30);
/// No more different lines than this are logged in that time.
const MOST_LINES: usize = 16;
/// How often a feed says that it drops unroutable messages, as its settings ask.
const IGNORED_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Log {
    recent: Vec<Line>,
    progress_at: Uptime,
    /// Whether an error was logged since the feed was last seen to work.
    has_logged_error: bool,
    ignores_unroutable: bool,
    records: RecordKind,
    /// How many ignored messages the log has told of, and when it may next tell of more.
    ignored: (u64, Uptime),
    key_wait: KeyWait,
}

struct Line {
    key: String,
    logged_at: Uptime,
    suppressed: u64,
}

impl Log {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            ignores_unroutable: settings.on_unroutable == OnUnroutable::Ignore,
            records: settings.records,
            key_wait: KeyWait::new(settings.ordering),
            ..Self::default()
        }
    }

    pub(crate) fn event(&mut self, event: &Event, now: Uptime) {
        match event {
            Event::Started(progress @ Progress::Live(_)) => {
                info!("started {}, as there was no checkpoint", describe(progress))
            }
            Event::Started(progress) => {
                let first = match self.records {
                    RecordKind::Changes => "a resync and a snapshot are".to_owned(),
                    records => format!("stored {}s are", records.noun()),
                };
                info!(
                    "started {}: there was no checkpoint, so {first} sent first",
                    describe(progress)
                )
            }
            Event::Resumed(progress) => info!("resumed {}", describe(progress)),
            Event::AlreadyPublished { messages, .. } => info!(
                messages,
                "passing over messages beyond the checkpoint that are already in the stream"
            ),
            Event::Standby { owner, .. } => {
                info!(owner, "on standby, since another instance holds the feed's lease")
            }
            Event::Dispatched(record) => {
                debug!(id = record.id, stream = record.stream(), "dispatched")
            }
            Event::Skipped(record) => {
                if let Some(repeats) = self.admit("skipped", now) {
                    let id = abbreviate(&record.id);
                    info!(id, repeats, "skipped a record that has no events or messages");
                }
            }
            Event::Unroutable(record) => {
                if let Some(repeats) = self.admit("unroutable", now) {
                    warn!(
                        id = record.id,
                        repeats,
                        fix = "bind a queue to the exchange",
                        "a message matched no queue"
                    );
                }
            }
            Event::TooLarge(record) => {
                if let Some(repeats) = self.admit("too large", now) {
                    warn!(
                        key = abbreviate(record.stream()),
                        repeats,
                        fix = "raise the broker's max_message_size, or set exclude_fields",
                        "a message is too large for the broker, so only its key is sent"
                    );
                }
            }
            Event::Fallback(fault) => {
                if let Some(repeats) = self.admit(fault.message(), now) {
                    let recovery = match self.records {
                        RecordKind::Changes => "a resync".to_owned(),
                        records => format!("a replay of stored {}s", records.noun()),
                    };
                    warn!(
                        repeats,
                        "the position is lost, so the feed recovers with {recovery}: {fault}"
                    );
                }
            }
            Event::Replayed => info!("the replay has read its last {}", self.records.noun()),
            Event::Quarantined { record, reason, .. } => {
                let id = abbreviate(&record.id);
                error!(id, "passed over a poison record, which can never be published: {reason}");
            }
            Event::Error(fault) => {
                if let Some(repeats) = self.admit(fault.message(), now) {
                    self.has_logged_error = true;
                    warn!(repeats, fix = fault.fix(), "{fault}");
                }
            }
            Event::Fatal(fault) => error!(fix = fault.fix(), "halted: {fault}"),
            Event::Stopped => info!("stopped"),
            other => info!("{other:?}"),
        }
    }

    pub(crate) fn progress(&mut self, now: Uptime, status: impl FnOnce() -> Status) {
        if now < self.progress_at + PROGRESS_INTERVAL {
            return;
        }
        self.progress_at = now;
        let status = status();
        if status.phase.is_ready() && std::mem::take(&mut self.has_logged_error) {
            info!(phase = %status.phase, "working again");
        }
        let (logged, due_at) = self.ignored;
        if self.ignores_unroutable && status.unroutable > logged && now >= due_at {
            self.ignored = (status.unroutable, now + IGNORED_INTERVAL);
            let count = status.unroutable - logged;
            info!(count, "dropped messages that no queue is bound for, as on_unroutable says");
        }
        if let Some(fix) = self.key_wait.advice(&status, now) {
            warn!(
                behind_seconds = status.lag.as_secs(),
                fix,
                "the feed is behind, and spends most of its time waiting for one key's confirm"
            );
        }
        if let Some(reason) = status.reason.filter(|_| status.phase == Phase::Stalled) {
            self.event(&Event::Error(reason), now);
        }
        if let Some(snapshot) = &status.snapshot {
            info!("snapshot in progress: {snapshot}");
        }
        if status.phase == Phase::Replaying {
            info!(published = status.published, behind_seconds = status.lag.as_secs(), "replaying");
        }
    }

    /// `None` to suppress the line; otherwise how many like it were suppressed, if any.
    fn admit(&mut self, key: &str, now: Uptime) -> Option<Option<u64>> {
        let is_old = |line: &Line| now >= line.logged_at + RATE_LIMIT_INTERVAL;
        if let Some(line) = self.recent.iter_mut().find(|line| line.key == key) {
            if !is_old(line) {
                line.suppressed += 1;
                return None;
            }
            line.logged_at = now;
            return Some(Some(std::mem::take(&mut line.suppressed)).filter(|count| *count > 0));
        }
        if self.recent.len() == MOST_LINES {
            self.recent.remove(self.recent.iter().position(is_old)?);
        }
        self.recent.push(Line { key: key.to_owned(), logged_at: now, suppressed: 0 });
        Some(None)
    }
}

fn describe(progress: &Progress) -> String {
    let time = progress.time().and_then(|time| time.try_to_rfc3339_string().ok());
    match (progress, time.as_deref()) {
        (Progress::Live(_), time) => format!("at {}", time.unwrap_or("the source's own position")),
        (_, time) => format!("with a replay from {}", time.unwrap_or("the beginning")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_line_is_logged_once_in_a_while_with_its_count() {
        let mut log = Log::default();
        let logged: Vec<_> =
            (0..=60).filter_map(|second| log.admit("down", Duration::from_secs(second))).collect();
        assert_eq!(logged, [None, Some(29), Some(29)]);
    }

    #[test]
    fn lines_that_all_differ_are_limited_too() {
        let mut log = Log::default();
        let logged =
            (0..100).filter_map(|n| log.admit(&format!("error {n}"), Duration::ZERO)).count();
        assert_eq!(logged, MOST_LINES);
        assert_eq!(log.admit("later", RATE_LIMIT_INTERVAL), Some(None));
    }
}
