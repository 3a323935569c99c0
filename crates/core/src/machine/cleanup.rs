//! The machine's calls to the deleter.

use super::protocol::{Action, Call};
use super::state::{Machine, Role};
use crate::{Event, Fault, FaultClass};

impl Machine {
    /// Makes the feed ask for the deletion of each document whose messages have all reached a queue.
    /// The checkpoint then passes such a document only once it is deleted.
    #[must_use]
    pub fn deleting(mut self) -> Self {
        self.deletes = true;
        self
    }

    pub(super) fn poll_delete(&mut self) -> Option<Action> {
        let is_stopping = !self.is_running();
        let Role::Owner(session) = &mut self.role else { return None };
        if !self.lease.is_held(self.now) {
            return None;
        }
        let (call, ids) = session.deletions.poll(is_stopping, &mut self.calls, self.now)?;
        Some(Action::Delete(call, ids))
    }

    pub(super) fn on_deleted(&mut self, call: Call, result: Result<(), Fault>) {
        let Role::Owner(session) = &mut self.role else { return };
        if !session.deletions.finish(call) {
            return;
        }
        let Err(fault) = result else {
            let (count, position) = session.deletions.succeeded();
            self.counters.deleted += count as u64;
            session.checkpoint.message_settled(true);
            position.into_iter().for_each(|state| session.checkpoint.advance(state));
            return;
        };
        session.deletions.failed(fault.clone(), self.now);
        match fault.class() {
            FaultClass::Transient => self.events.push_back(Event::Error(fault)),
            _ => self.stop(Some(fault)),
        }
    }
}
