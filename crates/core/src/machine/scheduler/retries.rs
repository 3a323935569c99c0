//! The refused and held messages of a keyed feed, which wait while the other keys go on.
//!
//! Every attempt on a full queue is a duplicate in the queues that have room. So each message has a
//! backoff of its own, and all of them share the link's credit.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::pending::MessageId;
use crate::Uptime;

const FIRST_WAIT: Duration = Duration::from_millis(4);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// A message that has been due for this long goes without credit, so that keys whose queue stays
/// full cannot keep back one whose queue has room again.
const LONGEST_WAIT_FOR_CREDIT: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Retries {
    /// When each message is due. It stays here until its next attempt has ended.
    due_at: BTreeMap<MessageId, Uptime>,
    /// The messages that have not been released yet.
    waiting: BTreeSet<(Uptime, MessageId)>,
}

impl Retries {
    pub(super) fn push(&mut self, id: MessageId, earlier_refusals: u8, now: Uptime) {
        let wait = FIRST_WAIT * (1 << earlier_refusals.min(16));
        let due_at = now + wait.min(LONGEST_WAIT);
        self.due_at.insert(id, due_at);
        self.waiting.insert((due_at, id));
    }

    /// The next message to try, if fewer than `credit` are being tried.
    pub(super) fn release(&mut self, credit: usize, now: Uptime) -> Option<MessageId> {
        let (due_at, _) = *self.waiting.first()?;
        let has_credit = self.due_at.len() - self.waiting.len() < credit;
        if now < due_at || !has_credit && now < due_at + LONGEST_WAIT_FOR_CREDIT {
            return None;
        }
        self.waiting.pop_first().map(|(_, id)| id)
    }

    pub(super) fn remove(&mut self, id: MessageId) {
        if let Some(due_at) = self.due_at.remove(&id) {
            self.waiting.remove(&(due_at, id));
        }
    }

    pub(super) fn contains(&self, id: MessageId) -> bool {
        self.due_at.contains_key(&id)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.due_at.is_empty()
    }

    pub(super) fn deadlines(&self) -> [Option<Uptime>; 2] {
        let due_at = self.waiting.first().map(|(due_at, _)| *due_at);
        [due_at, due_at.map(|at| at + LONGEST_WAIT_FOR_CREDIT)]
    }
}
