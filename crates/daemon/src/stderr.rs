//! Standard error, written from a thread of its own so that a stuck reader stops no feed.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// How long a caller waits for a reader that was keeping up.
const PATIENCE: Duration = Duration::from_millis(250);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, dropped: 0 });
static CHANGED: Condvar = Condvar::new();
static HAS_WRITER: LazyLock<bool> =
    LazyLock::new(|| std::thread::Builder::new().name("log".into()).spawn(write_for_ever).is_ok());

struct Queue {
    lines: VecDeque<String>,
    /// Counts the line that is being written too.
    bytes: usize,
    dropped: u64,
}

/// Normally the line is out on return, so that a crash loses none. Behind a slow reader it is
/// queued, or else dropped and counted.
pub(crate) fn write(line: String) {
    if !*HAS_WRITER {
        return write_now(&line);
    }
    let mut queue = lock();
    let kept_up = queue.bytes == 0;
    if queue.bytes >= MAX_QUEUED_BYTES {
        queue.dropped += 1;
        return;
    }
    queue.bytes += line.len();
    queue.lines.push_back(line);
    drop(queue);
    CHANGED.notify_all();
    if kept_up {
        wait(PATIENCE);
    }
}

/// Waits for what is queued, for at most `limit`.
pub(crate) fn wait(limit: Duration) {
    drop(CHANGED.wait_timeout_while(lock(), limit, |queue| queue.bytes > 0));
}

fn write_for_ever() {
    loop {
        let waiting = CHANGED.wait_while(lock(), |queue| queue.lines.is_empty());
        let mut queue = waiting.unwrap_or_else(PoisonError::into_inner);
        let line = queue.lines.pop_front().unwrap_or_default();
        let dropped = if queue.lines.is_empty() { std::mem::take(&mut queue.dropped) } else { 0 };
        drop(queue);
        if dropped > 0 {
            // `line` still counts as queued, so this does not wait for its own thread.
            tracing::warn!(dropped, "log lines were dropped, because their reader was too slow");
        }
        write_now(&line);
        lock().bytes -= line.len();
        CHANGED.notify_all();
    }
}

fn write_now(line: &str) {
    // A closed log must not end delivery.
    let _ = io::stderr().write_all(line.as_bytes());
}

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
