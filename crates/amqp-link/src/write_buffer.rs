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
/// A buffer of this size is given back however new its connection is. Opening one costs little
/// beside sending so much.
const LEAST_URGENT: usize = 4 << 20;
/// Many busy publishers with smaller buffers would otherwise connect anew for nearly each message.
const SHORTEST_LIFE: Duration = Duration::from_secs(5);

/// The counted bytes of every connection in the process.
static TOTAL: AtomicUsize = AtomicUsize::new(0);

/// One connection's share of the total.
pub(crate) struct WriteBuffer {
    bytes: usize,
    /// When a message last needed at least half of it.
    used_at: Option<Instant>,
    opened_at: Instant,
}

impl Default for WriteBuffer {
    fn default() -> Self {
        Self { bytes: 0, used_at: None, opened_at: Instant::now() }
    }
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
        if self.bytes < LEAST_URGENT && self.opened_at.elapsed() < SHORTEST_LIFE {
            return false;
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_connection_is_replaced_only_for_a_very_large_message() {
        let (mut large, mut small) = (WriteBuffer::default(), WriteBuffer::default());
        large.write(MOST_WHEN_USED);
        small.write(LEAST_URGENT - 1);
        assert!(large.is_excess() && !small.is_excess());

        small.opened_at -= SHORTEST_LIFE;
        assert!(small.is_excess());
    }
}
