//! How much a feed holds, and how it shares a memory budget with other feeds.

use std::time::Duration;

use super::protocol::Item;
use super::reader::LARGEST_READ;
use super::scheduler::Scheduler;
use super::state::{LeaderSession, Machine, Role};
use super::turn::Turn;
use crate::{Event, Ordering};

/// The next reads are made while this much is still to be sent, so the publisher does not wait for them.
const READ_AHEAD: usize = 4 * LARGEST_READ;
/// Slots that the scheduler may hold for each message in flight: records and their positions,
/// whether waiting, in flight or settled behind a gap. A keyed feed counts their bytes instead.
const SLOTS_PER_MESSAGE: usize = 8;
/// How long a feed keeps messages that the broker refuses, while another feed waits for memory.
const REFUSED_HOLD_TIME: Duration = Duration::from_secs(10);
/// How long it then leaves the memory to others, before it reads them again for one more attempt.
const REFUSED_PAUSE: Duration = Duration::from_secs(30);

impl Machine {
    /// The bytes that the feed holds, or has asked its source for.
    pub fn held_bytes(&self) -> usize {
        self.session().map_or(0, |session| {
            let reserved = session.reader.reserved_bytes().max(session.turn.reserved_bytes());
            session.scheduler.bytes() + reserved
        })
    }

    /// Whether the feed has dropped a read, and needs a higher
    /// [`largest_read`](super::Allowance::largest_read) to repeat it.
    pub fn waits_for_memory(&self) -> bool {
        let waits =
            |session: &LeaderSession| session.turn.waiting_since().is_some() && session.can_read();
        self.is_running() && self.session().is_some_and(waits)
    }

    /// How many more bytes the scheduler takes. An empty one takes a read even when others have
    /// used up the shared budget, so that the feed keeps moving.
    pub(super) fn room(&self, session: &LeaderSession) -> Option<usize> {
        let (scheduler, most) = (&session.scheduler, self.settings.max_in_flight.get());
        let limit = self.settings.max_in_flight_bytes.get().min(self.allowance.bytes);
        let bytes = limit.saturating_sub(scheduler.bytes());
        let has_few_unsent =
            scheduler.unsent.messages < most && scheduler.unsent.bytes < READ_AHEAD;
        let has_room = bytes > 0
            && match self.settings.ordering {
                Ordering::Keyed => has_few_unsent || self.looks_for_free_keys(session),
                _ => {
                    has_few_unsent
                        && scheduler.tracker.len() < most.saturating_mul(SLOTS_PER_MESSAGE)
                }
            };
        let waits = session.turn.waiting_since().is_some() || session.deletions.is_full();
        (!waits && (has_room || scheduler.tracker.is_empty())).then_some(bytes)
    }

    /// Whether a keyed feed reads past the records that wait for their keys. The feed reads while
    /// under a quarter of `max_in_flight` is in use, until the newest records, a quarter of
    /// `max_in_flight_bytes`, all wait. A refusal or a stall lifts both limits, since either can last.
    fn looks_for_free_keys(&self, session: &LeaderSession) -> bool {
        let (scheduler, most) = (&session.scheduler, self.settings.max_in_flight.get());
        // Whatever keeps a ready message from being sent would keep later messages waiting too.
        if scheduler.has_ready() {
            return false;
        }
        let finds_work = scheduler.in_flight().messages < most.div_ceil(4)
            && scheduler.bytes_since_free_key() < self.settings.max_in_flight_bytes.get() / 4;
        finds_work || scheduler.has_retries() || session.reported_stall.is_some()
    }

    /// Hands a read to the scheduler, or drops it if the budget has no room for it.
    pub(super) fn on_read(&mut self, items: Vec<Item>) {
        let Role::Owner(session) = &mut self.role else { return };
        let Some(items) = session.compare(items, self.now) else { return };
        let bytes = items.iter().map(Scheduler::cost).sum();
        if bytes > self.allowance.largest_read
            && matches!(session.turn, Turn::Unneeded)
            && session.reader.repeat_read()
        {
            session.turn = Turn::Waiting { bytes, since: self.now };
            return;
        }
        for event in session.reader.read(items, &mut session.scheduler, self.now) {
            self.counters.skipped += u64::from(matches!(event, Event::Skipped(_)));
            self.events.push_back(event);
        }
        if let Turn::Granted { reserved, from } = &mut session.turn {
            *reserved = reserved.saturating_sub(bytes);
            if session.reader.progress() != Some(from) {
                session.turn = Turn::Unneeded;
            }
        }
    }

    pub(super) fn review_memory(&mut self) {
        let (allowance, waits) = (self.allowance, self.waits_for_memory());
        let Role::Owner(session) = &mut self.role else { return };
        match (&session.turn, session.reader.progress()) {
            (Turn::Waiting { bytes, .. }, Some(from))
                if waits && *bytes <= allowance.largest_read =>
            {
                session.turn = Turn::Granted { reserved: *bytes, from: Box::new(from.clone()) };
            }
            // A feed that cannot read must not keep memory from the others.
            (Turn::Granted { .. }, _) if !session.can_read() => session.turn = Turn::Unneeded,
            _ => {}
        }
        // A message in flight stays in the connection's buffer, so dropping it would free nothing.
        let scheduler = &session.scheduler;
        let hold_time = if session.has_freed_memory { Duration::ZERO } else { REFUSED_HOLD_TIME };
        if allowance.others_wait
            && scheduler.bytes() > allowance.largest_read
            && scheduler.in_flight().messages == 0
            && session.poison.is_none()
            && self.link.refusal().is_some()
            && scheduler.waiting_since().is_some_and(|at| self.now >= at + hold_time)
        {
            self.rewind();
            let Role::Owner(session) = &mut self.role else { return };
            session.reader.paused_until = self.now + REFUSED_PAUSE;
            session.has_freed_memory = true;
        }
    }
}
