//! The link to the broker: when to reconnect, and how many messages may be in flight.

use std::time::Duration;

use super::retry::Retry;
use super::{Call, Receiver};
use crate::publishing::ConfirmTimeout;
use crate::{Backoff, Fault, Uptime};

/// How long a link may refuse every attempt at its refused messages before it is replaced. On
/// RabbitMQ 3.10, a channel that first meets a quorum queue while the queue's leader is down
/// refuses for as long as it lives.
const REFUSAL_TIME: Duration = Duration::from_secs(30);

/// The kind of a fault that the publisher has not named.
pub(super) const PUBLISHER_FAILED: &str = "cannot publish to the broker";

#[derive(Debug)]
pub(super) struct Link {
    state: State,
    retry: Retry,
    /// When a link last failed, and why. A confirm does not clear it.
    last_loss: Option<(Uptime, Fault)>,
    timeout: ConfirmTimeout,
    receiver: Receiver,
    /// Paces the attempts after a refusal.
    refusals: Retry,
    /// The first refusal on this link since a confirm last ended the refusals.
    refusing_since: Option<Uptime>,
    /// How many messages may be in flight. A refusal cuts it to one and each confirm adds one,
    /// because every attempt on a full queue is a duplicate in the queues that have room. Under
    /// keyed ordering it limits only the messages that have been refused.
    credit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Down,
    Connecting(Call),
    Up(Call),
}

impl Link {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            state: State::Down,
            retry: Retry::with_backoff(Backoff::for_reconnecting(seed)),
            last_loss: None,
            timeout: ConfirmTimeout::new(),
            receiver: Receiver::default(),
            refusals: Retry::new(4, 1000, !seed),
            refusing_since: None,
            credit: usize::MAX,
        }
    }

    pub(super) fn poll_connect(&mut self, calls: &mut Call, now: Uptime) -> Option<Call> {
        (self.state == State::Down && now >= self.retry.at()).then(|| {
            let call = calls.advance();
            self.state = State::Connecting(call);
            call
        })
    }

    pub(super) fn is_current(&self, call: Call) -> bool {
        self.state == State::Connecting(call) || self.state == State::Up(call)
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.state, State::Up(_))
    }

    pub(super) fn connected(&mut self, call: Call, receiver: Receiver) {
        self.state = State::Up(call);
        self.receiver = receiver;
        self.refusing_since = None;
    }

    pub(super) fn lost(&mut self, fault: Fault, now: Uptime) {
        self.state = State::Down;
        self.last_loss = Some((now, fault.clone()));
        self.retry.failed(fault, now);
    }

    /// Asks for a new link without a failure. The next lease needs one, since the same ids may still
    /// be in flight on this link.
    pub(super) fn abandon(&mut self) {
        self.state = State::Down;
    }

    pub(super) fn confirmed(&mut self, ends_refusals: bool) {
        self.retry.succeeded();
        self.timeout = ConfirmTimeout::new();
        if ends_refusals {
            self.refusals.succeeded();
            self.refusing_since = None;
            self.credit = self.credit.saturating_add(1);
        }
    }

    pub(super) fn refused(&mut self, why: Fault, now: Uptime) {
        self.credit = 1;
        if now >= self.refusals.at() {
            self.refusals.failed(why, now);
        }
    }

    /// Notes a refusal by the broker, and says whether the refusals have gone on for too long.
    pub(super) fn only_refuses(&mut self, now: Uptime) -> bool {
        now >= *self.refusing_since.get_or_insert(now) + REFUSAL_TIME
    }

    /// The fault to report, if the oldest message in flight has waited too long.
    pub(super) fn overdue(&mut self, sent_at: Uptime, now: Uptime) -> Option<Fault> {
        let seconds = self.timeout.expire(sent_at, now)?.as_secs();
        Some(
            Fault::transient(format!("the broker has not confirmed a message in {seconds} s"))
                .with_fix(
                    "check the broker for a memory or disk alarm; the feed reconnects and sends \
                     the message again",
                ),
        )
    }

    /// How many messages may be in flight now.
    pub(super) fn credit(&self, now: Uptime) -> usize {
        if self.is_up() && now >= self.refusals.at() { self.credit } else { 0 }
    }

    pub(super) fn receiver(&self) -> &Receiver {
        &self.receiver
    }

    pub(super) fn deadlines(&self, in_flight_since: Option<Uptime>) -> [Option<Uptime>; 3] {
        [
            Some(self.retry.at()),
            Some(self.refusals.at()),
            in_flight_since.map(|since| self.timeout.deadline(since)),
        ]
    }

    pub(super) fn fault(&self) -> Option<&Fault> {
        self.retry.fault()
    }

    /// The last refusal, unless a confirm has ended the refusals.
    pub(super) fn refusal(&self) -> Option<&Fault> {
        self.refusals.fault()
    }

    /// Why a link last failed, if one has since this time.
    pub(super) fn loss_since(&self, time: Uptime) -> Option<&Fault> {
        self.last_loss.as_ref().filter(|(at, _)| *at >= time).map(|(_, fault)| fault)
    }
}

pub(super) fn refusal() -> Fault {
    Fault::transient("the broker refuses messages")
        .with_fix(
            "look for a full reject-publish queue (one with x-overflow = reject-publish), and \
             drain it or raise its limit; nothing is lost meanwhile",
        )
        .with_summary("the broker refuses messages; look for a full reject-publish queue")
}
