//! Holds a replay to a number of messages a second.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::time::Duration;

use dispatcher_core::{Encoder, Entry, Fault, Position, Source};
use tokio::time::{Instant, sleep_until};

/// How much lost time is made up for. Timers are too coarse to wait for each message at a high rate.
const CATCH_UP_TIME: Duration = Duration::from_millis(50);
/// A read of a source returns within about this time.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// Gives each document of a source once the messages of the earlier ones have had their time.
///
/// Waiting in the publisher instead would count against the time limit for the broker's confirms.
pub(super) struct Paced<S> {
    source: S,
    /// `None` passes every read through.
    rate: Option<NonZeroU32>,
    /// Only counts the messages of each document.
    encoder: Box<dyn Encoder>,
    /// The rest of one read of the source.
    waiting: VecDeque<Entry>,
    next_at: Instant,
    /// The size of the last document of the last read, if that had one.
    document_bytes: Option<usize>,
}

impl<S: Source> Paced<S> {
    pub(super) fn new(source: S, rate: Option<NonZeroU32>, encoder: Box<dyn Encoder>) -> Self {
        let (waiting, next_at) = (VecDeque::new(), Instant::now());
        Self { source, rate, encoder, waiting, next_at, document_bytes: None }
    }

    /// Reads about a second's worth. An outbox has one position for each read, and a job repeats
    /// whatever it sent after its last position.
    async fn refill(&mut self, rate: NonZeroU32, max_bytes: usize) -> Result<(), Fault> {
        let second = self.document_bytes.map(|bytes| bytes.saturating_mul(rate.get() as usize));
        self.waiting = self.source.read(second.unwrap_or(max_bytes).min(max_bytes)).await?.into();
        self.document_bytes = self.waiting.iter().rev().find_map(|entry| match entry {
            Entry::Document(document) => Some(document.as_bytes().len()),
            _ => None,
        });
        Ok(())
    }
}

impl<S: Source> Source for Paced<S> {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.source.now().await
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.waiting.clear();
        self.source.open(from).await
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let Some(rate) = self.rate else { return self.source.read(max_bytes).await };
        if self.waiting.is_empty() {
            self.refill(rate, max_bytes).await?;
        }
        if matches!(self.waiting.front(), Some(Entry::Document(_))) {
            sleep_until(self.next_at.min(Instant::now() + LONGEST_WAIT)).await;
        }
        let (now, mut entries) = (Instant::now(), Vec::new());
        self.next_at = self.next_at.max(now.checked_sub(CATCH_UP_TIME).unwrap_or(now));
        while let Some(entry) = self
            .waiting
            .pop_front_if(|entry| self.next_at <= now || !matches!(entry, Entry::Document(_)))
        {
            if let Entry::Document(document) = &entry {
                let messages = self.encoder.encode(document).messages.map_or(0, |all| all.len());
                self.next_at += Duration::from_secs(messages as u64) / rate.get();
            }
            entries.push(entry);
        }
        Ok(entries)
    }
}
