//! The machine's calls to the source and the publisher.

use bson::Bson;

use super::link::refusal;
use super::protocol::{Action, Call, Publish, Receiver, SourceReply};
use super::scheduler::{Next, Poison, Scheduler};
use super::sequence::Sequencer;
use super::stall::Stall;
use super::state::{Machine, Role};
use super::unroutable;
use crate::id::abbreviate;
use crate::{
    Event, Fault, FaultClass, OnPoison, OnUnroutable, Ordering, Outcome, Placement, RecordId,
    RecordKind, Settings, Tag,
};

impl Machine {
    pub(super) fn poll_source(&mut self) -> Option<Action> {
        let room = self.room(self.session()?);
        let running = self.is_running();
        let Role::Owner(session) = &mut self.role else { return None };
        // A crash before the first save would start again from a later "now".
        let awaits_first_save =
            session.checkpoint.saved_at().is_none() && session.reader.has_position();
        if !running || awaits_first_save || session.checkpoint.awaits_save() {
            return None;
        }
        let (call, request) = session.reader.poll(room, &mut self.calls, self.now)?;
        Some(Action::Source(call, request))
    }

    pub(super) fn poll_connect(&mut self) -> Option<Action> {
        let session = self.session().filter(|_| self.is_running())?;
        let is_held = self.lease.is_held(self.now);
        let may_connect = session.sequencer.as_ref().is_none_or(|it| is_held && it.may_connect());
        session.checkpoint.saved_at().filter(|_| may_connect)?;
        self.link.poll_connect(&mut self.calls, self.now).map(Action::Connect)
    }

    /// Settles, without sending them, the messages that a log is known to have.
    pub(super) fn poll_publish(&mut self) -> Option<Action> {
        loop {
            let action = self.next_attempt()?;
            let Action::Publish(mut publish) = action else { return Some(action) };
            let session = self.session_mut()?;
            let Some(place) = session.scheduler.place(publish.tag) else {
                return Some(Action::Publish(publish));
            };
            match session.sequencer.as_mut().map(|sequencer| sequencer.send(place)) {
                Some(None) => self.settle(publish.tag, Outcome::Confirmed, false),
                number => {
                    let (partition, number) = (place.partition, number.flatten());
                    publish.placement = Some(Placement { partition, number });
                    return Some(Action::Publish(publish));
                }
            }
            self.review_delivery();
        }
    }

    fn next_attempt(&mut self) -> Option<Action> {
        self.waits_for_key = false;
        let (running, draining) = (self.is_running(), self.is_draining());
        let Role::Owner(session) = &mut self.role else { return None };
        let before = self.lease.ends_at();
        let waits =
            session.poison.is_some() || !session.sequencer.as_ref().is_none_or(Sequencer::may_send);
        if !(running || draining) || self.now >= before || waits {
            return None;
        }
        // A broker that is away may come back with a higher limit.
        let brokers_limit = self.link.receiver().size_limit.filter(|_| self.link.is_up());
        let size_limits = [self.settings.max_message_size, brokers_limit];
        let scheduler = &mut session.scheduler;
        scheduler.set_size_limit(size_limits.into_iter().flatten().min().unwrap_or(usize::MAX));
        let credit = self.link.credit(self.now);
        scheduler.release_retries(credit, self.now);
        let most = match self.settings.ordering {
            Ordering::Keyed if self.link.is_up() => self.settings.max_in_flight.get(),
            _ => self.settings.max_in_flight.get().min(credit),
        };
        let in_flight = scheduler.in_flight();
        // After freeing memory, the records that had overtaken the refused record are read again.
        // Sending those records would repeat them each time that memory is freed.
        let only_oldest = session.has_freed_memory && self.settings.ordering == Ordering::Keyed;
        let may_go = |scheduler: &Scheduler, record: RecordId| {
            // A stop sends only what the checkpoint needs in order to cover all that was delivered.
            (running || scheduler.is_overtaken(record))
                && (!only_oldest || scheduler.oldest_id() == Some(record))
        };
        match scheduler.next() {
            Next::Wait => None,
            Next::WaitForKey => {
                // With many messages in flight, the broker is the limit.
                self.waits_for_key = (1..most).contains(&in_flight.messages)
                    && in_flight.messages <= most.div_ceil(8)
                    && !scheduler.has_retries()
                    && self.link.refusal().is_none()
                    && session.reported_stall.is_none();
                None
            }
            Next::Poison(poison) if poison.is_too_large && scheduler.substitute(poison.id) => {
                Some(Action::Report(Event::TooLarge(poison.reference)))
            }
            Next::Poison(poison) => {
                match self.settings.on_poison {
                    OnPoison::Quarantine if may_go(scheduler, poison.id) => {
                        session.poison = Some(poison)
                    }
                    OnPoison::Halt if running => {
                        self.stop(Some(halt_before(&poison, &self.settings)))
                    }
                    _ => {}
                }
                None
            }
            Next::Message { message, .. } if !may_go(scheduler, message.record) => None,
            Next::Message { message, bytes } => {
                let fits = in_flight.messages == 0
                    || in_flight.bytes + bytes <= self.settings.max_in_flight_bytes.get();
                if in_flight.messages >= most || !fits {
                    return None;
                }
                self.last_tag.0 += 1;
                let message = scheduler.send(message, self.last_tag, self.now)?;
                Some(Action::Publish(Publish {
                    tag: self.last_tag,
                    message,
                    placement: None,
                    before,
                }))
            }
        }
    }

    pub(super) fn on_source(&mut self, call: Call, reply: Result<SourceReply, Fault>) {
        let Role::Owner(session) = &mut self.role else { return };
        if !session.reader.finish(call) {
            return;
        }
        match reply {
            Ok(SourceReply::Surveyed(survey)) => {
                if let Some(comparison) = session.sequencer.as_mut().and_then(Sequencer::comparison)
                {
                    comparison.source_time = Some(survey.now.time);
                }
                let event = session.reader.begin(survey, &mut session.scheduler, self.now);
                self.counters.replays += u64::from(matches!(event, Some(Event::Fallback(_))));
                self.events.extend(event);
            }
            Ok(SourceReply::Opened) => session.reader.opened(),
            Ok(SourceReply::Read(items)) => self.on_read(items),
            Err(fault) => {
                if fault.class() == FaultClass::Transient {
                    self.counters.reconnects += u64::from(session.reader.is_open());
                    self.events.push_back(Event::Error(fault.clone()));
                    // What a comparison has read is yet to be sent, so its positions must not be saved.
                    if session.sequencer.as_mut().and_then(Sequencer::comparison).is_none() {
                        session.reader.repeat_idle_time(&mut session.scheduler);
                    }
                }
                // If a restore is the cause, the restored checkpoint spares the feed a replay or a halt.
                if fault.class() == FaultClass::PositionLost {
                    session.checkpoint.require_save();
                }
                session.reader.failed(fault, self.now);
            }
        }
    }

    pub(super) fn on_link(&mut self, call: Call, result: Result<Receiver, Fault>) {
        match result {
            _ if !self.link.is_current(call) => {}
            Ok(mut receiver) => {
                let last_messages = std::mem::take(&mut receiver.last_messages);
                self.link.connected(call, receiver);
                self.review_last_messages(&last_messages);
            }
            Err(fault) => self.lose_link(fault),
        }
    }

    pub(super) fn on_outcome(&mut self, tag: Tag, outcome: Outcome) {
        let Role::Owner(session) = &mut self.role else { return };
        match (session.scheduler.place(tag), &mut session.sequencer) {
            // A later message must not pass this one.
            (Some(_), _) if outcome != Outcome::Confirmed => {
                return self.lose_link(Fault::transient("the stream did not take a message"));
            }
            (Some(place), Some(sequencer)) => sequencer.confirmed(place),
            _ => {}
        }
        self.settle(tag, outcome, true);
    }

    fn settle(&mut self, tag: Tag, outcome: Outcome, was_sent: bool) {
        let Role::Owner(session) = &mut self.role else { return };
        let outcome = match outcome {
            Outcome::Refused => Some(outcome),
            _ => session.scheduler.combine_copies(tag, outcome),
        };
        let (Some(outcome), Some((record, message))) = (outcome, session.scheduler.sent(tag))
        else {
            return;
        };
        match outcome {
            Outcome::Confirmed => {}
            Outcome::Refused => {
                self.counters.nacked += 1;
                session.scheduler.refused(tag, self.now);
                self.link.refused(refusal(), self.now);
                // With nothing in flight, a new link repeats nothing.
                if self.link.only_refuses(self.now) && session.scheduler.in_flight().messages == 0 {
                    self.lose_link(refusal());
                }
                return;
            }
            Outcome::Unroutable => {
                self.counters.unroutable += 1;
                if self.settings.on_unroutable != OnUnroutable::Ignore {
                    self.events.push_back(Event::Unroutable(record.clone()));
                }
                if self.settings.on_unroutable == OnUnroutable::Hold {
                    let why =
                        unroutable::held(message, self.link.receiver().destination.as_deref());
                    session.scheduler.hold_back(tag, why.clone(), self.now);
                    return self.link.refused(why, self.now);
                }
            }
        }
        let ends_refusals = session.scheduler.ends_refusals(tag);
        if let Some(settled) = session.scheduler.settle(tag, outcome, self.now) {
            self.link.confirmed(ends_refusals);
            self.counters.published += u64::from(was_sent);
            self.counters.delivery.observe(self.now - settled.read_at);
            // In a keyed feed, this may be a repeat of a record from before the refused one.
            session.has_freed_memory &= self.settings.ordering == Ordering::Keyed;
            session.checkpoint.message_settled(settled.record.is_some());
            if let Some(record) =
                settled.record.as_ref().filter(|_| self.deletes && settled.is_routed)
            {
                session.deletions.push(record, self.now);
            }
            self.events.extend(settled.record.map(Event::Dispatched));
        }
    }

    pub(super) fn on_rejected(&mut self, tag: Tag, fault: Fault) {
        if let Role::Owner(session) = &mut self.role {
            session.scheduler.rejected(tag, fault);
        }
    }

    /// Draws the conclusions that follow from any fact, or from time alone.
    pub(super) fn review_delivery(&mut self) {
        let Role::Owner(session) = &mut self.role else { return };
        if let Some(state) = session.scheduler.tracker.take_safe_position() {
            session.advance(state);
        }
        // A lost link has been reported already.
        let stall = Stall::find(&session.scheduler, &self.link, self.now)
            .filter(|stall| self.link.is_up() && !matches!(stall, Stall::LostLink(_)));
        let stall = stall.map(Stall::into_fault);
        let kind = stall.as_ref().map(Fault::summary);
        if std::mem::replace(&mut session.reported_stall, kind) != kind {
            self.events.extend(stall.map(Event::Error));
        }
        if session.reader.has_ended() && session.scheduler.tracker.is_empty() {
            let halt = session.reader.halt().cloned();
            self.stop(halt);
        } else if let Some(fault) =
            session.scheduler.oldest_sent_at().and_then(|at| self.link.overdue(at, self.now))
        {
            self.lose_link(fault);
        }
    }

    fn lose_link(&mut self, fault: Fault) {
        self.counters.reconnects += u64::from(self.link.is_up());
        self.link.lost(fault.clone(), self.now);
        if let Role::Owner(session) = &mut self.role {
            session.scheduler.link_lost();
        }
        match fault.class() {
            FaultClass::Fatal | FaultClass::Config => self.stop(Some(fault)),
            _ => self.events.push_back(Event::Error(fault)),
        }
    }
}

fn halt_before(poison: &Poison, settings: &Settings) -> Fault {
    let Poison { reference: record, fault, is_too_large, .. } = poison;
    let fix = match settings.records {
        RecordKind::Changes if *is_too_large => {
            "to send only the change's key, set max_message_size to the broker's limit"
        }
        RecordKind::Changes => "to leave the cause out of the messages, set exclude_fields",
        _ => "to set this record aside and go on, set on_poison = \"quarantine\"",
    };
    // The id's length may be the very cause.
    let (id, stream) = (abbreviate(&record.id), abbreviate(record.stream()));
    let document = match &record.document_id {
        Bson::Binary(id) if let Ok(uuid) = id.to_uuid() => format!("UUID(\"{uuid}\")"),
        id => abbreviate(&id.to_string()).to_owned(),
    };
    Fault::poison(format!("cannot publish {id:?} (stream {stream:?}, _id {document}): {fault}"))
        .with_fix(fault.fix().map_or_else(|| fix.to_owned(), |own| format!("{own}; {fix}")))
}
