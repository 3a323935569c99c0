//! One routing key, and what its clients have been sent.

use std::sync::Arc;
use std::time::Duration;

use super::diffs::Diffs;
use super::group::Group;
use super::work::{Answer, GroupId, Outgoing, SEQUENCE_BLOCK, Sequence, Ticket, backoff};
use crate::{Mode, reply};

/// An earlier result of more bytes is not kept for a client that is two results behind.
const MAX_OUTDATED_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct Subscriber {
    pub(super) group: Option<GroupId>,
    /// The query's name, if the routing key is a reply key rather than that name.
    pub(super) private_name: Option<String>,
    pub(super) last_sequence: i64,
    reserved: i64,
    mode: Mode,
    /// Whether its group has answered since it joined.
    is_served: bool,
    /// Full results come from a run that began after they were asked for.
    full_results_by_next_run: bool,
    full_results_by_this_run: bool,
    /// What the clients have, once the reply in flight has been confirmed.
    sent: Option<Answer>,
    in_flight: Option<InFlight>,
    is_queued: bool,
    refusals: u32,
    paused_until: Duration,
}

#[derive(Debug, PartialEq)]
enum InFlight {
    Reply(u64),
    Reservation,
}

impl Subscriber {
    /// Gives the group that it was in.
    pub(super) fn join(&mut self, id: GroupId, mode: Mode, sequence: Sequence) -> Option<GroupId> {
        // Many clients may renew one name, and that must not hold its replies up.
        if self.group != Some(id) {
            (self.is_served, self.full_results_by_this_run) = (false, false);
        }
        self.start_over();
        self.mode = mode;
        self.last_sequence = self.last_sequence.max(sequence.last);
        self.reserved = self.reserved.max(sequence.reserved);
        self.group.replace(id)
    }

    pub(super) fn start_over(&mut self) {
        self.full_results_by_next_run = true;
    }

    pub(super) fn run_started(&mut self) {
        self.full_results_by_this_run |= std::mem::take(&mut self.full_results_by_next_run);
    }

    /// `replaced` is the previous answer, if the new one differs. A large result that is older still
    /// is dropped, or each client that the broker delays could keep a different one in memory.
    pub(super) fn run_answered(&mut self, replaced: Option<&Answer>) {
        let is_large =
            |it: &Answer| it.as_ref().as_ref().is_ok_and(|it| it.size() > MAX_OUTDATED_BYTES);
        self.sent
            .take_if(|sent| replaced.is_some_and(|it| !Arc::ptr_eq(sent, it)) && is_large(sent));
        if std::mem::take(&mut self.full_results_by_this_run) {
            (self.is_served, self.sent) = (true, None);
        }
    }

    pub(super) fn settled(&mut self, ticket: u64, is_taken: bool, now: Duration) {
        if self.in_flight.take_if(|work| *work == InFlight::Reply(ticket)).is_none() {
            return;
        }
        self.refusals = if is_taken { 0 } else { self.refusals.saturating_add(1) };
        if !is_taken {
            // Some of the name's queues may have it and others not, so no diff would suit all.
            self.sent = None;
            let wait = backoff(Duration::from_millis(100), Duration::from_secs(10), self.refusals);
            self.paused_until = now + wait;
        }
    }

    pub(super) fn reserved(&mut self, up_to: i64) {
        self.in_flight.take_if(|work| *work == InFlight::Reservation);
        self.reserved = self.reserved.max(up_to);
    }

    /// When to look for a reply, unless that is planned already or has to wait for an answer.
    pub(super) fn enqueue(&mut self, now: Duration) -> Option<Duration> {
        (self.is_free() && !std::mem::replace(&mut self.is_queued, true))
            .then(|| now.max(self.paused_until))
    }

    pub(super) fn next(
        &mut self,
        ticket: Ticket,
        group: &Group,
        diffs: &mut Diffs,
    ) -> Option<Outgoing> {
        self.is_queued = false;
        let answer = group.answer.as_ref().filter(|_| self.is_free())?;
        if self.sent.as_ref().is_some_and(|sent| Arc::ptr_eq(sent, answer) || sent == answer) {
            return None;
        }
        let name = self.private_name.as_deref().unwrap_or(&ticket.key);
        let body = match &**answer {
            Err(failure) => reply::error(Some(name), failure),
            Ok(_) if self.last_sequence >= self.reserved => {
                self.in_flight = Some(InFlight::Reservation);
                let up_to = self.last_sequence + SEQUENCE_BLOCK;
                return Some(Outgoing::Reserve { key: ticket.key, up_to });
            }
            Ok(rows) => {
                self.last_sequence += 1;
                let old = self.sent.as_ref().filter(|_| self.mode == Mode::Diff);
                let diff = old.and_then(|old| {
                    diffs.reply(name, self.last_sequence, [old, answer], group.find.is_ordered())
                });
                diff.unwrap_or_else(|| reply::whole(name, self.last_sequence, rows, &group.find))
            }
        };
        (self.sent, self.in_flight) = (Some(answer.clone()), Some(InFlight::Reply(ticket.number)));
        Some(Outgoing::Reply { ticket, body })
    }

    fn is_free(&self) -> bool {
        self.is_served && self.in_flight.is_none()
    }
}
