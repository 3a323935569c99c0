//! Counts the memory that amqprs keeps. It copies each message whole into its connection's write
//! buffer, which never shrinks, so only ending the connection gives that memory back.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use tokio::time::Instant;

/// A smaller buffer is not worth a new connection.
const LEAST_COUNTED: usize = 256 << 10;
/// What the buffers of the whole process may keep for good.
const MOST_WHEN_UNUSED: usize = 4 << 20;
/// What they may keep while large messages go on. It leaves room for one of 16 MiB, so that a
/// single publisher does not connect anew for each message.
const MOST_WHEN_USED: usize = 24 << 20;
const UNUSED_AFTER: Duration = Duration::from_secs(3);

/// The counted bytes of every connection in the process.
static TOTAL: AtomicUsize = AtomicUsize::new(0);

/// One connection's share of the total.
#[derive(Default)]
pub(crate) struct WriteBuffer {
    bytes: usize,
    /// When a message last needed at least half of it.
    used_at: Option<Instant>,
}

impl WriteBuffer {
    pub(crate) fn write(&mut self, bytes: usize) {
        if bytes < LEAST_COUNTED.max(self.bytes / 2) {
            return;
        }
        let growth = bytes.saturating_sub(self.bytes);
        TOTAL.fetch_add(growth, Ordering::Relaxed);
        self.bytes += growth;
        self.used_at = Some(Instant::now());
    }

    pub(crate) fn is_large(&self) -> bool {
        self.bytes > 0
    }

    /// Whether its memory should be given back now.
    pub(crate) fn is_excess(&self) -> bool {
        self.used_at.is_some_and(|used_at| {
            let is_used = used_at.elapsed() < UNUSED_AFTER;
            let most = if is_used { MOST_WHEN_USED.max(self.bytes) } else { MOST_WHEN_UNUSED };
            TOTAL.load(Ordering::Relaxed) > most
        })
    }
}

impl Drop for WriteBuffer {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
