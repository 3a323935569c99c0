//! The delivered documents that are still to be deleted, and the positions that wait for that.

use std::collections::VecDeque;
use std::time::Duration;

use bson::Bson;

use super::protocol::Call;
use super::retry::Retry;
use crate::{Fault, FaultClass, RecordRef, ResumeState, Uptime};

const BATCH_IDS: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;
/// The feed stops reading while this many batches wait.
const MAX_BATCHES: usize = 4;
/// How long a batch that is not full waits for more ids.
const LINGER: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) struct Deletions {
    batches: VecDeque<Batch>,
    /// The call that deletes the first batch.
    call: Option<Call>,
    retry: Retry,
}

#[derive(Debug)]
struct Batch {
    ids: Vec<Bson>,
    bytes: usize,
    /// Whether it takes no more ids.
    is_closed: bool,
    opened_at: Uptime,
    /// The position that is safe once this batch and the earlier ones are deleted.
    position: Option<ResumeState>,
}

impl Deletions {
    pub(super) fn new(seed: u64) -> Self {
        Self { batches: VecDeque::new(), call: None, retry: Retry::new(50, 5000, seed) }
    }

    pub(super) fn push(&mut self, record: &RecordRef, now: Uptime) {
        let bytes = match &record.document_id {
            // The `_id` could not be read, and null would name another document.
            Bson::Null => return,
            Bson::String(text) => text.len(),
            Bson::Binary(binary) => binary.bytes.len(),
            Bson::Document(document) => document.to_vec().map_or(BATCH_BYTES, |raw| raw.len()),
            _ => 0,
        };
        if self.batches.back().is_none_or(|last| last.is_closed) {
            let (ids, position) = (Vec::new(), None);
            self.batches.push_back(Batch {
                ids,
                bytes: 0,
                is_closed: false,
                opened_at: now,
                position,
            });
        }
        let Some(last) = self.batches.back_mut() else { return };
        last.ids.push(record.document_id.clone());
        last.bytes += bytes;
        last.is_closed = last.ids.len() >= BATCH_IDS || last.bytes >= BATCH_BYTES;
    }

    /// Gives `position` back if no deletion is pending, and otherwise keeps it until they are done.
    pub(super) fn pass(&mut self, position: ResumeState) -> Option<ResumeState> {
        let Some(last) = self.batches.back_mut() else { return Some(position) };
        last.position = Some(position);
        None
    }

    /// The newest position that waits for a deletion.
    pub(super) fn newest_position(&self) -> Option<&ResumeState> {
        self.batches.iter().rev().find_map(|batch| batch.position.as_ref())
    }

    /// The next call, if one is due. With `at_once`, a batch does not wait for more ids.
    pub(super) fn poll(
        &mut self,
        at_once: bool,
        calls: &mut Call,
        now: Uptime,
    ) -> Option<(Call, Vec<Bson>)> {
        let due_at = if at_once { self.retry.at() } else { self.due_at()? };
        let first = self.batches.front_mut().filter(|_| self.call.is_none() && now >= due_at)?;
        first.is_closed = true;
        Some((*self.call.insert(calls.advance()), first.ids.clone()))
    }

    /// When the first batch is due, unless it is being deleted.
    pub(super) fn due_at(&self) -> Option<Uptime> {
        let first = self.batches.front().filter(|_| self.call.is_none())?;
        let linger = if first.is_closed { Duration::ZERO } else { LINGER };
        Some(self.retry.at().max(first.opened_at + linger))
    }

    /// Whether `call` is the one in progress, which has then ended.
    pub(super) fn finish(&mut self, call: Call) -> bool {
        self.call.take_if(|busy| *busy == call).is_some()
    }

    /// Drops the first batch, and gives its size and the position that is now safe.
    pub(super) fn succeeded(&mut self) -> (usize, Option<ResumeState>) {
        self.retry.succeeded();
        self.batches.pop_front().map_or((0, None), |batch| (batch.ids.len(), batch.position))
    }

    pub(super) fn failed(&mut self, fault: Fault, now: Uptime) {
        self.retry.failed(fault, now);
    }

    /// The last failure, unless a success has followed it.
    pub(super) fn fault(&self) -> Option<&Fault> {
        self.retry.fault()
    }

    /// When the oldest document that is still stored was delivered.
    pub(super) fn waiting_since(&self) -> Option<Uptime> {
        self.batches.front().map(|first| first.opened_at)
    }

    /// Whether a batch waits, and no lasting failure stands in its way.
    pub(super) fn can_succeed(&self) -> bool {
        !self.batches.is_empty()
            && self.fault().is_none_or(|fault| fault.class() == FaultClass::Transient)
    }

    pub(super) fn is_full(&self) -> bool {
        self.batches.len() >= MAX_BATCHES
    }
}
