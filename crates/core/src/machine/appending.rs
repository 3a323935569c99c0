//! The machine's steps for a publisher whose receiver is an append-only log.

use super::protocol::Item;
use super::sequence::Step;
use super::state::{LeaderSession, Machine, Role};
use crate::{AppendLog, Numbered, Ordering, Producer, Uptime};

impl Machine {
    /// Makes the feed send to `log`: in source order, whatever [`Settings::ordering`] says, and
    /// without duplicates if the log deduplicates. The machine's seed must then be random.
    ///
    /// After a message that is not sent or is rejected, the driver must send no more on that link.
    ///
    /// [`Settings::ordering`]: crate::Settings::ordering
    #[must_use]
    pub fn appending(mut self, log: AppendLog) -> Self {
        (self.log, self.settings.ordering) = (Some(log), Ordering::Pipelined);
        self
    }

    /// The producer for an [`Action::Connect`](super::Action::Connect) that was just given, if the
    /// log deduplicates.
    pub fn producer(&self) -> Option<Producer> {
        Some(self.session()?.sequencer.as_ref()?.producer())
    }

    /// Decides whether a new link may be used, given each partition's last message.
    pub(super) fn review_last_messages(&mut self, last: &[Numbered]) {
        let Role::Owner(session) = &mut self.role else { return };
        let checkpoint = session.settled_stamp();
        let Some(sequencer) = &mut session.sequencer else { return };
        // The last ids may be those of the next owner, which is no other program.
        if !self.lease.is_held(self.now) {
            return self.link.abandon();
        }
        match sequencer.connected(last, checkpoint, &mut self.events) {
            Step::Send => return,
            Step::Save => session.checkpoint.save_at_once(),
            Step::Compare => {
                self.rewind();
                if let Some(session) = self.session_mut() {
                    session.reader.ask_for_time();
                }
            }
            Step::Halt(fault) => self.stop(Some(fault)),
        }
        self.link.abandon();
    }

    /// Ends a comparison that has read enough, or whose source cannot go on from the checkpoint.
    pub(super) fn review_comparison(&mut self) {
        let Role::Owner(session) = &mut self.role else { return };
        let Some(sequencer) = &mut session.sequencer else { return };
        let can_read = session.reader.progress().is_some();
        if sequencer.comparison().is_some_and(|it| it.is_complete() || !can_read) {
            sequencer.finish_comparison(&mut self.events);
            self.rewind();
        }
    }
}

impl LeaderSession {
    /// Hands a read to the comparison, or gives it back if none is under way.
    pub(super) fn compare(&mut self, items: Vec<Item>, now: Uptime) -> Option<Vec<Item>> {
        let Some(comparison) = self.sequencer.as_mut().and_then(|it| it.comparison()) else {
            return Some(items);
        };
        self.reader.read(items, comparison, now);
        if let Some(progress) = self.reader.progress() {
            comparison.reached(progress, now);
        }
        None
    }
}
