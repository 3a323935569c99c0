//! One delivery, from its first attempt to its settlement.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    acks::Settlement,
    attempt::{self, Attempt},
    copy::{self, History, Marker},
    held::Position,
    pipeline::Verdict,
    prefetch::Reservation,
    progress::Pending,
    session::{Session, Stored},
};
use crate::{
    Error, EventKind, Failure, Message, Topology, lock,
    message::Received,
    publish::Outbound,
    route::{DUE, HELD},
    slot::Slot,
};

pub(super) struct Job {
    session: Arc<Session>,
    tag: u64,
    message: Message,
    undecodable: Option<Failure>,
    history: History,
    origin: Origin,
    /// Present while it has to be copied before the broker drops it.
    republish_token: Option<TaskTrackerToken>,
    /// Whether a process that has ended may have been handling it.
    may_have_run: bool,
    pending: Pending,
    _reservation: Option<Reservation>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Queue,
    /// From the route's queue, on its way back to its place in the held queue.
    Redriven(Position),
    Held(Position),
}

impl Job {
    pub(super) fn new(
        session: Arc<Session>,
        (tag, reservation): (u64, Option<Reservation>),
        received: Received,
        history: History,
        origin: Origin,
    ) -> Self {
        let (message, undecodable) =
            session.pipeline.decode(received, history.attempts.saturating_add(1));
        // A quorum queue counts each lost connection as a delivery of all prefetched messages. A
        // limit that the route itself sets is respected.
        let needs_republishing = origin == Origin::Queue
            && message.is_redelivered()
            && message.properties().is_near_delivery_limit()
            && session.topology.queue_argument("x-delivery-limit").is_none();
        let republish_token = needs_republishing.then(|| session.republishing.token());
        let (may_have_run, pending) = (message.is_redelivered(), session.progress.add());
        Self {
            session,
            tag,
            message,
            undecodable,
            history,
            origin,
            republish_token,
            may_have_run,
            pending,
            _reservation: reservation,
        }
    }

    /// For a copy of a message that the broker had redelivered.
    pub(super) fn may_have_run(self, may_have_run: bool) -> Self {
        Self { may_have_run, ..self }
    }

    /// Jobs with the same key here run one at a time. Held messages get a different key, so that
    /// new messages can be moved to the held queue while the held ones run.
    pub(super) fn serial_key(&self) -> Option<Arc<str>> {
        match self.origin {
            Origin::Queue => self.message.key.clone(),
            Origin::Redriven(_) => None,
            Origin::Held(position) => Some(format!("\0{}", position.key).into()),
        }
    }

    /// Whether it is only to be copied, and so need not wait for a slot.
    pub(super) fn is_to_be_copied(&self) -> bool {
        matches!(self.origin, Origin::Redriven(_)) || self.republish_token.is_some()
    }

    /// `None` means that the delivery is left unsettled, and will come again. `waiting` counts the
    /// jobs that wait behind it for its key.
    pub(super) async fn run(
        mut self,
        mut first_slot: Option<OwnedSemaphorePermit>,
        waiting: impl Fn() -> usize,
    ) -> Option<()> {
        let session = self.session.clone();
        if session.has_ended() {
            return None;
        }
        if let Some(position) = self.position_to_wait_at(self.republish_token.is_some()) {
            drop(first_slot);
            return Box::pin(self.hold(position)).await;
        }
        // A copy at the back of the queue would be overtaken by its own key.
        if self.republish_token.take().is_some()
            && self.message.key.is_none()
            && Box::pin(self.republish()).await
        {
            return self.settle(Settlement::Ack).await;
        }
        let mut first_attempt = None;
        loop {
            let slot = match first_slot.take() {
                Some(slot) => slot,
                None => session.slot().await?,
            };
            if session.topology.no_ack {
                return Box::pin(self.run_unacked(slot)).await;
            }
            let began = *first_attempt.get_or_insert_with(Instant::now);
            let verdict = match self.attempt(slot).await? {
                Attempt::Returned(verdict) => verdict,
                Attempt::TimedOut(failure) => self.after_timeout(failure, began.elapsed()),
                Attempt::Refused(failure, culprit) => {
                    return Box::pin(culprit.remove(self.fail(&failure))).await;
                }
            };
            let wait = match &verdict {
                Verdict::Done => {
                    self.finish();
                    return self.settle(Settlement::Ack).await;
                }
                _ if session.liveness.failure().is_some() => return None,
                // Back in the queue it would be overtaken by its own key.
                Verdict::Requeue if self.serial_key().is_some() => {
                    self.pending.note_retry(began.elapsed());
                    session.pipeline.stages.retry.wait(1)
                }
                Verdict::Requeue => return self.settle(Settlement::Requeue).await,
                Verdict::Retry(wait, failure) => {
                    self.report(EventKind::Retry, failure);
                    self.history.reason = Some(failure.to_string());
                    if session.topology.has_retry_queues
                        && Box::pin(self.send_to_retry_queue(*wait, failure)).await?
                            == Stored::Confirmed
                    {
                        return self.settle(Settlement::Ack).await;
                    }
                    self.pending.note_retry(began.elapsed());
                    self.history.attempts = self.message.attempt;
                    self.message.attempt += 1;
                    *wait
                }
                Verdict::Fail(failure) => {
                    return Box::pin(self.fail(failure)).await;
                }
            };
            session.until_ended(sleep(wait)).await?;
            // Its key would fill the prefetch, and stop the others.
            if let Some(position) =
                self.position_to_wait_at(4 * waiting() >= session.window.count.into())
            {
                return Box::pin(self.hold(position)).await;
            }
        }
    }

    /// The broker's own no-ack mode has no prefetch limit, so this acks first instead. The slot is
    /// held to the end, since nothing else bounds these jobs.
    async fn run_unacked(mut self, permit: OwnedSemaphorePermit) -> Option<()> {
        self.settle(Settlement::Ack).await?;
        let slot = Slot::new(permit, None);
        let attempt = match self.undecodable.take() {
            Some(failure) => Attempt::Returned(Verdict::Fail(failure)),
            None => attempt::within_limit(&self.session, &self.message, &slot).await?,
        };
        let failure = match attempt {
            Attempt::Returned(Verdict::Done) => {
                self.finish();
                return Some(());
            }
            Attempt::Returned(Verdict::Requeue) => {
                Failure::permanent("a no-ack route cannot requeue")
            }
            Attempt::Returned(Verdict::Retry(_, failure) | Verdict::Fail(failure))
            | Attempt::TimedOut(failure)
            | Attempt::Refused(failure, _) => failure,
        };
        self.report(failure.kind, &failure);
        self.send_to_failure_queue(&failure).await.map(|_| self.pending.note_finished())
    }

    async fn attempt(&mut self, slot: OwnedSemaphorePermit) -> Option<Attempt> {
        if let Some(failure) = self.undecodable.take().or_else(|| self.expiry()) {
            return Some(Attempt::Returned(Verdict::Fail(failure)));
        }
        attempt::run(&self.session, &mut self.message, slot, self.may_have_run).await
    }

    /// The failure of a retry that comes after the message's expiration.
    fn expiry(&mut self) -> Option<Failure> {
        self.history.expires_at.filter(|at| self.message.attempt > 1 && *at < SystemTime::now())?;
        self.message.attempt -= 1;
        let last = self.history.reason.as_deref().unwrap_or("a failure");
        let failure = Failure::permanent(format!("it expired before its retry, after: {last}"));
        Some(failure.reported_as(EventKind::UnhandledError))
    }

    /// Attempts in place are counted only in memory. If they outlasted the broker's consumer
    /// timeout, the count would start again with each delivery, for ever.
    fn after_timeout(&self, failure: Failure, held_for: Duration) -> Verdict {
        let Session { pipeline, topology, handler_timeout, .. } = &*self.session;
        let retry = pipeline.stages.retry;
        let fits = |wait: &Duration| {
            let until_next_timeout = (held_for + *wait).saturating_add(*handler_timeout);
            topology.has_retry_queues || retry.may_hold_for(until_next_timeout)
        };
        match retry.after(self.message.attempt).filter(fits) {
            Some(wait) => Verdict::Retry(wait, failure),
            None => Verdict::Fail(failure),
        }
    }

    fn report(&self, kind: EventKind, failure: &Failure) {
        match kind {
            EventKind::Retry => self.session.metrics.retried.increment(1),
            _ => self.session.metrics.failed.increment(1),
        }
        self.session.pipeline.report(&self.session.copier.queue, &self.message, kind, failure);
    }

    async fn settle(&self, settlement: Settlement) -> Option<()> {
        self.session.settle(self.tag, settlement).await
    }

    async fn fail(&self, failure: &Failure) -> Option<()> {
        self.report(failure.kind, failure);
        let settlement = self.send_to_failure_queue(failure).await?;
        self.pending.note_finished();
        self.settle(settlement).await
    }

    fn finish(&self) {
        self.session.metrics.handled.increment(1);
        self.pending.note_finished();
        if let Origin::Held(position) = self.origin {
            self.session.change_held(|held| held.finish(position));
        }
    }

    /// Its place in the held queue, unless it may run now. `starts_to_hold` moves a free key there.
    fn position_to_wait_at(&self, starts_to_hold: bool) -> Option<Position> {
        let mut held = self.session.topology.has_held_queue.then(|| lock(&self.session.held))?;
        match (self.origin, &self.message.key) {
            (Origin::Held(position), _) => (!held.is_first(position)).then_some(position),
            (Origin::Redriven(position), _) => Some(position),
            (Origin::Queue, Some(key)) if starts_to_hold || held.is_held(key) => {
                Some(held.next_position(key, SystemTime::now()))
            }
            (Origin::Queue, _) => None,
        }
    }

    async fn hold(mut self, position: Position) -> Option<()> {
        self.session.change_held(|held| held.hold(position));
        let history = History { position: Some(position), ..self.history.clone() };
        if self.session.store(self.copy(HELD, &history)).await? == Stored::Confirmed {
            self.session.change_held(|held| held.confirm(position));
            return self.settle(Settlement::Ack).await;
        }
        self.origin = Origin::Held(position);
        let failure = Failure::permanent("it must wait for its key, and is too large to be held");
        let settlement = self.send_to_failure_queue(&failure).await?;
        self.report(EventKind::UnhandledError, &failure);
        self.settle(settlement).await
    }

    /// Whether the queue has taken a copy, whose count of deliveries starts again. It is tried
    /// once, since a full queue takes nothing until its messages are handled.
    async fn republish(&self) -> bool {
        let Session { state, topology, copier, .. } = &*self.session;
        let Ok(outbound) = self.copy(DUE, &self.history) else { return false };
        let binding = Arc::new(topology.binding_to(&copier.queue, DUE));
        let republished = state.publish_copy(Outbound { topology: binding, ..outbound }).await;
        if let Err(error) = &republished {
            tracing::warn!(
                queue = copier.queue,
                %error,
                "a message is near the delivery limit and cannot be republished to reset its \
                 count; the broker may drop or dead-letter it after more redeliveries"
            );
        }
        republished.is_ok()
    }

    async fn send_to_retry_queue(&self, wait: Duration, failure: &Failure) -> Option<Stored> {
        let history =
            History { expires_at: self.history.expires_at, ..self.history_after(failure) };
        self.session.store(self.copy(&Topology::retry_key(wait), &history)).await
    }

    /// Copies the message to the failure queue, holds its key, and says how to settle it.
    async fn send_to_failure_queue(&self, failure: &Failure) -> Option<Settlement> {
        let session = &*self.session;
        let Some(exchange) = &session.topology.failed else { return Some(Settlement::Reject) };
        let now = SystemTime::now();
        let position = match (self.origin, &self.message.key) {
            (Origin::Held(position), _) => Some(position),
            (_, Some(key)) if session.topology.has_held_queue => {
                Some(lock(&session.held).next_position(key, now))
            }
            _ => None,
        };
        let history = History { position, ..self.history_after(failure) };

        let addressed = |mut copy: Outbound| {
            copy.message.exchange.clone_from(exchange);
            copy
        };
        let mut stored = session.store(self.copy("", &history).map(addressed)).await?;
        if stored == Stored::TooLarge {
            let copy = copy::without_history(&self.message.received.wire);
            let copy = copy.map(|it| session.outbound("", it, self.message.body().to_vec()));
            stored = session.store(copy.map(addressed)).await?;
        }
        if let Some(position) = position {
            session.change_held(|held| held.fail(position, now));
            session.store_marker(Marker::Failed(position, now)).await?;
            let (queue, id) = (&session.copier.queue, self.message.id());
            tracing::warn!(
                queue,
                id,
                "later messages with this ordering key are held until this failed \
                 message is redriven or purged with `FailedMessages`"
            );
        }
        // A worker's queue and a held queue dead-letter to the failure queue. Any other queue may
        // have a dead-letter exchange of its own, which gets the message too.
        match (stored, session.topology.is_worker || self.origin != Origin::Queue) {
            (Stored::Confirmed, true) => Some(Settlement::Ack),
            (Stored::Confirmed, false) => Some(Settlement::Reject),
            (Stored::TooLarge, _) => session.topology.is_worker.then_some(Settlement::Reject),
        }
    }

    fn history_after(&self, failure: &Failure) -> History {
        History {
            attempts: self.message.attempt,
            reason: Some(failure.to_string()),
            failed_at: Some(SystemTime::now()),
            ..History::default()
        }
    }

    fn copy(&self, key: &str, history: &History) -> Result<Outbound, Error> {
        let properties = self.session.copier.write(&self.message.received, history)?;
        Ok(self.session.outbound(key, properties, self.message.body().to_vec()))
    }
}
