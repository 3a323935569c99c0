//! The messages that wait for a connection or for a confirm.

use std::collections::BTreeMap;
use std::time::Duration;

use super::timeout::ConfirmTimeout;
use crate::Backoff;

/// The window has this many slots, and a message takes one for each `SLOT_BYTES` or part of that.
/// It thus holds 2,048 messages or 32 MiB.
const WINDOW_SLOTS: usize = 2048;
const SLOT_BYTES: usize = 16 << 10;
/// How long after its first nack a connection is replaced. RabbitMQ 3.10 nacks for ever on a
/// channel that first met a quorum queue while that queue had no leader.
const REPLACE_AFTER_NACK: Duration = Duration::from_secs(10);
/// A connection that is to be replaced waits for its confirms until it has been silent this long.
const DRAIN_TIME: Duration = Duration::from_secs(1);
/// How long a suspect message is alone in flight at most. Its queue may never confirm it.
const ISOLATION_TIME: Duration = Duration::from_secs(5);

/// Sends messages in the order of their [`push`](Self::push), within a bounded window, and gives
/// each of them back exactly once. The caller limits how many wait, as with [`Self::has_room`].
#[derive(Debug)]
pub struct Outbox<T> {
    resend: Resend,
    waiting: BTreeMap<MessageId, Entry<T>>,
    in_flight: BTreeMap<MessageId, Entry<T>>,
    waiting_slots: usize,
    in_flight_slots: usize,
    last_id: u64,
    connection: Option<Connection>,
    /// How many connections have been made, which is also the number of the present one.
    connections: u64,
    connect_at: Duration,
    backoff: Backoff,
    timeout: ConfirmTimeout,
}

/// What becomes of the unconfirmed messages when their connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resend {
    /// They are sent again, in order, and so may arrive twice.
    Always,
    /// They fail, though they may have arrived.
    Never,
}

/// Names a message. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageId(u64);

/// Identifies one attempt to send a message, so that a late confirm from an old connection is
/// ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    id: MessageId,
    connection: u64,
}

/// What to do next. An action is repeated until it is answered.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<T> {
    /// Connect, and answer with [`Outbox::connected`] or [`Outbox::disconnected`].
    Connect,
    /// Call [`Outbox::sent`] and send the message, or fail it with [`Outbox::remove`].
    Send(MessageId, T),
    /// Close the connection, and answer with [`Loss::Planned`].
    Disconnect,
    /// Poll again after the next fact, or at this time.
    Wait(Option<Duration>),
}

/// Why there is no connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It was lost or could not be made, through no fault of a message.
    Connection,
    /// It was closed on request, or over a message that the caller can identify and will not send
    /// again.
    Planned,
    /// The broker closed it over one message, without saying which.
    MessageRejected,
    /// As `MessageRejected`, and the broker would reject every message for that destination.
    DestinationForbidden,
    /// As `DestinationForbidden`, but the next connection may declare the destination again.
    DestinationMissing,
}

#[derive(Debug)]
struct Entry<T> {
    /// `None` once its caller has given up. It keeps its slots until the broker answers.
    message: Option<T>,
    slots: usize,
    sent_at: Duration,
    /// How often it was in flight when the broker rejected a message. Once makes it a suspect.
    rejections: u8,
}

#[derive(Debug)]
struct Connection {
    opened_at: Duration,
    /// When a message was last sent or answered.
    active_at: Duration,
    /// From this time on nothing is sent, and the connection is replaced once it has drained.
    replace_at: Duration,
}

impl<T> Outbox<T> {
    /// An outbox with no connection yet. `seed` spreads out the waits before reconnecting.
    pub fn new(resend: Resend, seed: u64) -> Self {
        Self {
            resend,
            waiting: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            waiting_slots: 0,
            in_flight_slots: 0,
            last_id: 0,
            connection: None,
            connections: 0,
            connect_at: Duration::ZERO,
            backoff: Backoff::for_reconnecting(seed),
            timeout: ConfirmTimeout::new(),
        }
    }

    /// Queues a message of `bytes` bytes.
    pub fn push(&mut self, message: T, bytes: usize) -> MessageId {
        let slots = bytes.div_ceil(SLOT_BYTES).clamp(1, WINDOW_SLOTS);
        self.last_id += 1;
        self.waiting_slots += slots;
        let entry = Entry { message: Some(message), slots, sent_at: Duration::ZERO, rejections: 0 };
        self.waiting.insert(MessageId(self.last_id), entry);
        MessageId(self.last_id)
    }

    /// Gives up on a message. It is not sent from now on, but may arrive if it is in flight.
    pub fn cancel(&mut self, id: MessageId) -> Option<T> {
        match self.in_flight.get_mut(&id) {
            Some(entry) => entry.message.take(),
            None => self.remove(id),
        }
    }

    /// Takes back a message that cannot be sent and has not reached the broker.
    pub fn remove(&mut self, id: MessageId) -> Option<T> {
        if let Some(entry) = self.in_flight.remove(&id) {
            self.in_flight_slots -= entry.slots;
            return entry.message;
        }
        let entry = self.waiting.remove(&id)?;
        self.waiting_slots -= entry.slots;
        entry.message
    }

    /// Whether all the messages together leave room in the window.
    pub fn has_room(&self) -> bool {
        self.waiting_slots + self.in_flight_slots < WINDOW_SLOTS
    }

    /// When the oldest unconfirmed message was sent, even if it has been cancelled since.
    pub fn unconfirmed_since(&self) -> Option<Duration> {
        self.in_flight.first_key_value().map(|(_, entry)| entry.sent_at)
    }

    /// What to do next.
    pub fn poll(&mut self, now: Duration) -> Action<&T> {
        let oldest = self.unconfirmed_since();
        let Some(connection) = &mut self.connection else {
            let is_due = now >= self.connect_at;
            return if is_due { Action::Connect } else { Action::Wait(Some(self.connect_at)) };
        };
        // A queue that never confirms would otherwise keep the whole window until the timeout.
        let needed = self.waiting.first_key_value().map_or(1, |(_, entry)| entry.slots);
        let is_full_of_cancelled = self.in_flight_slots + needed > WINDOW_SLOTS
            && self.in_flight.values().rev().all(|entry| entry.message.is_none());
        if now < connection.replace_at
            && (is_full_of_cancelled
                || oldest.is_some_and(|sent_at| self.timeout.expire(sent_at, now).is_some()))
        {
            connection.replace_at = now;
        }
        if now >= connection.replace_at {
            let silent_at = connection.active_at.saturating_add(DRAIN_TIME);
            let is_awaited = self.in_flight.values().any(|entry| entry.message.is_some());
            let waits = is_awaited && now < silent_at;
            return if waits { Action::Wait(Some(silent_at)) } else { Action::Disconnect };
        }
        let isolation_ends_at = (self.in_flight.last_key_value())
            .filter(|(_, entry)| entry.rejections > 0)
            .map(|(_, entry)| entry.sent_at.saturating_add(ISOLATION_TIME))
            .filter(|end| now < *end);
        if let Some((id, Entry { message: Some(message), slots, .. })) =
            self.waiting.first_key_value()
            && isolation_ends_at.is_none()
            && self.in_flight_slots + slots <= WINDOW_SLOTS
        {
            return Action::Send(*id, message);
        }
        let replace_at = Some(connection.replace_at).filter(|at| *at < Duration::MAX);
        let overdue_at = oldest.map(|sent_at| self.timeout.deadline(sent_at));
        Action::Wait([replace_at, overdue_at, isolation_ends_at].into_iter().flatten().min())
    }

    /// The message is about to be sent. `None` means that it must not be, as after a cancellation.
    pub fn sent(&mut self, id: MessageId, now: Duration) -> Option<Attempt> {
        let connection = self.connection.as_mut()?;
        let entry = self.waiting.first_entry().filter(|first| *first.key() == id)?.remove();
        connection.active_at = now;
        self.waiting_slots -= entry.slots;
        self.in_flight_slots += entry.slots;
        self.in_flight.insert(id, Entry { sent_at: now, ..entry });
        Some(Attempt { id, connection: self.connections })
    }

    /// The broker has acked a message. Returns the message, unless it was cancelled.
    pub fn confirmed(&mut self, attempt: Attempt, now: Duration) -> Option<T> {
        self.connection_of(attempt)?.active_at = now;
        let message = self.remove(attempt.id);
        self.backoff.reset();
        // Confirms for other queues say nothing about the queue that does not answer.
        if self.in_flight.is_empty() {
            self.timeout = ConfirmTimeout::new();
        }
        message
    }

    /// The broker has nacked a message. Returns the message, unless it was cancelled.
    pub fn nacked(&mut self, attempt: Attempt, now: Duration) -> Option<T> {
        let connection = self.connection_of(attempt)?;
        connection.replace_at = connection.replace_at.min(now.saturating_add(REPLACE_AFTER_NACK));
        self.confirmed(attempt, now)
    }

    /// A connection has been made. It is ignored while there is one.
    pub fn connected(&mut self, now: Duration) {
        if self.connection.is_none() {
            self.connections += 1;
            self.connection =
                Some(Connection { opened_at: now, active_at: now, replace_at: Duration::MAX });
        }
    }

    /// The connection has ended, or could not be made. Returns the messages that fail with it.
    ///
    /// After a rejection the messages in flight become suspects, and are sent again one at a time,
    /// so that only the rejected message fails.
    pub fn disconnected(
        &mut self,
        loss: Loss,
        now: Duration,
        same_destination: impl Fn(&T, &T) -> bool,
    ) -> Vec<T> {
        if let Some(connection) = self.connection.take() {
            self.backoff.reset_if_stable(now.saturating_sub(connection.opened_at));
        }
        let is_rejection = !matches!(loss, Loss::Connection | Loss::Planned);
        // With a message to blame, connecting again at once cannot become a loop.
        let has_suspects = is_rejection && !self.in_flight.is_empty();
        let is_immediate = loss == Loss::Planned || has_suspects;
        let wait = if is_immediate { Duration::ZERO } else { self.backoff.next_wait() };
        self.connect_at = now.saturating_add(wait);

        let failed = match self.resend {
            Resend::Never => self.in_flight.keys().copied().collect(),
            Resend::Always if is_rejection => self.rejected(loss, same_destination),
            Resend::Always => Vec::new(),
        };
        let failed = failed.into_iter().filter_map(|id| self.remove(id)).collect();
        self.in_flight_slots = 0;
        for (id, mut entry) in std::mem::take(&mut self.in_flight) {
            if entry.message.is_some() {
                entry.rejections = entry.rejections.saturating_add(is_rejection.into());
                self.waiting_slots += entry.slots;
                self.waiting.insert(id, entry);
            }
        }
        failed
    }

    /// The messages that a rejection is known to be about.
    fn rejected(&self, loss: Loss, same_destination: impl Fn(&T, &T) -> bool) -> Vec<MessageId> {
        let Some((id, last)) = self.in_flight.last_key_value() else { return Vec::new() };
        let is_alone = self.in_flight.len() == 1;
        let is_known = match is_alone {
            true => last.rejections > 0 || loss != Loss::DestinationMissing,
            // Each message before it has had its time alone, but a stalled broker may not have read
            // them in that time. So the last is blamed only when that has happened twice.
            false => last.rejections > 1,
        };
        if !is_known {
            return Vec::new();
        }
        let rejected = last.message.as_ref().filter(|_| is_alone && loss != Loss::MessageRejected);
        let suspects = self.waiting.iter().take_while(|(_, entry)| entry.rejections > 0);
        let alike = suspects.filter(|(_, entry)| {
            rejected.zip(entry.message.as_ref()).is_some_and(|(a, b)| same_destination(a, b))
        });
        alike.map(|(id, _)| *id).chain([*id]).collect()
    }

    /// The present connection, if this attempt is in flight on it.
    fn connection_of(&mut self, attempt: Attempt) -> Option<&mut Connection> {
        let is_current =
            attempt.connection == self.connections && self.in_flight.contains_key(&attempt.id);
        self.connection.as_mut().filter(|_| is_current)
    }
}
