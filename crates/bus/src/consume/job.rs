//! One delivery, from its turn to its settlement.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use amqprs::BasicProperties;
use tokio::{sync::OwnedSemaphorePermit, time::sleep};

use super::{
    acks::Settlement,
    copy::{self, History, Marker},
    held::Position,
    pipeline::Verdict,
    session::Session,
};
use crate::{
    Error, EventKind, Failure, Message, lock,
    message::Received,
    publish::Parcel,
    route::{DUE, HELD},
};

pub(super) struct Job {
    session: Arc<Session>,
    tag: u64,
    message: Message,
    undecodable: Option<Failure>,
    original: BasicProperties,
    history: History,
    /// Its place, if it came from the held queue.
    position: Option<Position>,
}

impl Job {
    pub(super) fn new(
        session: Arc<Session>,
        tag: u64,
        original: BasicProperties,
        (received, history): (Received, History),
        position: Option<Position>,
    ) -> Self {
        let (message, undecodable) =
            session.pipeline.decode(received, history.attempts.saturating_add(1));
        Self { session, tag, message, undecodable, original, history, position }
    }

    pub(super) fn key(&self) -> Option<Arc<str>> {
        self.message.key.clone()
    }

    /// Whether the broker may soon drop it, for no failure of its own. A quorum queue counts each
    /// lost connection against all prefetched messages. A limit that the route sets is meant.
    pub(super) fn needs_renewal(&self) -> bool {
        self.message.is_redelivered()
            && self.message.properties().is_near_delivery_limit()
            && self.position.is_none()
            && self.session.topology.queue_argument("x-delivery-limit").is_none()
    }

    /// `None` means that the delivery is left unsettled, and will come again.
    pub(super) async fn run(mut self, mut slot: Option<OwnedSemaphorePermit>) -> Option<()> {
        let session = self.session.clone();
        if session.is_over() {
            return None;
        }
        if let Some(position) = self.position_to_wait_at() {
            drop(slot);
            return Box::pin(self.hold(position)).await;
        }
        // A copy at the back of the queue would be overtaken by its own key.
        if self.needs_renewal() && self.message.key.is_none() && Box::pin(self.renew()).await {
            return self.settle(Settlement::Ack).await;
        }
        loop {
            let held = match slot.take() {
                Some(held) => held,
                None => session.slot().await?,
            };
            if session.topology.no_ack {
                return Box::pin(self.run_unacked(held)).await;
            }
            let verdict = self.attempt().await;
            drop(held);
            let wait = match &verdict {
                Verdict::Done => {
                    self.finish();
                    return self.settle(Settlement::Ack).await;
                }
                _ if session.liveness.failure().is_some() => return None,
                // Back in the queue it would be overtaken by its own key.
                Verdict::Requeue if self.message.key.is_some() || self.position.is_some() => {
                    session.pipeline.stages.retry.wait(1)
                }
                Verdict::Requeue => return self.settle(Settlement::Requeue).await,
                Verdict::Retry(wait, failure) => {
                    self.report(&verdict);
                    if session.parks && Box::pin(self.park(*wait, failure)).await? {
                        return self.settle(Settlement::Ack).await;
                    }
                    self.message.attempt += 1;
                    *wait
                }
                Verdict::Fail(failure) => {
                    self.report(&verdict);
                    let settlement = Box::pin(self.keep(failure)).await?;
                    return self.settle(settlement).await;
                }
            };
            session.unless_over(sleep(wait)).await?;
        }
    }

    /// The broker's own no-ack mode has no prefetch limit, so this acks first instead. The slot is
    /// held to the end, since nothing else bounds these jobs.
    async fn run_unacked(mut self, _slot: OwnedSemaphorePermit) -> Option<()> {
        self.settle(Settlement::Ack).await?;
        let failure = match self.attempt().await {
            Verdict::Done => {
                self.finish();
                return Some(());
            }
            Verdict::Requeue => Failure::permanent("a no-ack route cannot requeue"),
            Verdict::Retry(_, failure) | Verdict::Fail(failure) => failure,
        };
        let verdict = Verdict::Fail(failure);
        self.report(&verdict);
        if let Verdict::Fail(failure) = &verdict {
            self.keep(failure).await?;
        }
        Some(())
    }

    async fn attempt(&mut self) -> Verdict {
        if let Some(failure) = self.undecodable.take() {
            return Verdict::Fail(failure);
        }
        if self.message.attempt > 1
            && self.history.expires_at.is_some_and(|at| at < SystemTime::now())
        {
            self.message.attempt -= 1;
            let last = self.history.reason.as_deref().unwrap_or("a failure");
            let failure = Failure::permanent(format!("it expired before its retry, after: {last}"));
            return Verdict::Fail(failure.reported_as(EventKind::UnhandledError));
        }
        let verdict = self.session.pipeline.attempt(&self.message).await;
        if let Verdict::Retry(_, failure) = &verdict {
            self.history.reason = Some(failure.to_string());
        }
        verdict
    }

    fn report(&self, verdict: &Verdict) {
        self.session.pipeline.report(&self.session.copier.queue, &self.message, verdict);
    }

    async fn settle(&self, settlement: Settlement) -> Option<()> {
        self.session.settle(self.tag, settlement).await
    }

    fn finish(&self) {
        if let Some(position) = self.position {
            self.session.change_held(|held| held.finish(position));
        }
    }

    /// Its place in the held queue, unless it may run now.
    fn position_to_wait_at(&self) -> Option<Position> {
        if !self.session.holds {
            return None;
        }
        let mut held = lock(&self.session.held);
        match (self.position, self.history.position, &self.message.key) {
            (Some(position), ..) => (!held.is_first(position)).then_some(position),
            (None, Some(redriven), _) if held.is_failed(redriven) => Some(redriven),
            (None, _, Some(key)) if held.is_held(key) || self.needs_renewal() => {
                Some(held.next_position(key, SystemTime::now()))
            }
            _ => None,
        }
    }

    async fn hold(mut self, position: Position) -> Option<()> {
        self.session.change_held(|held| held.hold(position));
        let history = History { position: Some(position), ..self.history.clone() };
        if self.session.store(self.copy(HELD, &history)).await? {
            return self.settle(Settlement::Ack).await;
        }
        self.position = Some(position);
        let failure = Failure::permanent("it must wait for its key, and is too large to be held");
        let settlement = self.keep(&failure).await?;
        self.report(&Verdict::Fail(failure.reported_as(EventKind::UnhandledError)));
        self.settle(settlement).await
    }

    /// Whether the queue has taken a copy, whose count of deliveries starts again. It is tried
    /// once, since a full queue takes nothing until its messages are handled.
    async fn renew(&self) -> bool {
        let Session { core, topology, copier, .. } = &*self.session;
        let Ok(parcel) = self.copy(DUE, &self.history) else { return false };
        let way_back = Arc::new(topology.way_to(&copier.queue, DUE));
        let renewed = core.publish_copy(Parcel { topology: way_back, ..parcel }).await;
        if let Err(error) = &renewed {
            tracing::warn!(queue = copier.queue, %error, "a message is near the delivery limit");
        }
        renewed.is_ok()
    }

    /// Whether a retry queue has confirmed a copy.
    async fn park(&self, wait: Duration, failure: &Failure) -> Option<bool> {
        let history =
            History { expires_at: self.history.expires_at, ..self.history_after(failure) };
        self.session.store(self.copy(&self.session.topology.retry_key(wait), &history)).await
    }

    /// Copies the message to the failure queue, holds its key, and says how to settle it.
    async fn keep(&self, failure: &Failure) -> Option<Settlement> {
        let session = &*self.session;
        let Some(exchange) = &session.topology.failed else { return Some(Settlement::Reject) };
        let now = SystemTime::now();
        let key = self.message.key.as_ref().filter(|_| session.holds);
        let position = self.position.or_else(|| Some(lock(&session.held).next_position(key?, now)));
        let history = History { position, ..self.history_after(failure) };

        let addressed = |copy: Parcel| Parcel { exchange: exchange.clone(), ..copy };
        let mut is_kept = session.store(self.copy("", &history).map(addressed)).await?;
        if !is_kept {
            let copy = copy::without_history(&self.original);
            let copy = copy.map(|it| session.parcel("", it, self.message.body().to_vec()));
            is_kept = session.store(copy.map(addressed)).await?;
        }
        if let Some(position) = position {
            session.change_held(|held| held.fail(position, now));
            session.store_marker(Marker::Failed(position, now)).await?;
            let (queue, id) = (&session.copier.queue, self.message.id());
            tracing::warn!(queue, id, "this key's later messages wait until this one is redriven");
        }
        match (is_kept, session.topology.is_worker, self.position) {
            (true, true, _) | (true, _, Some(_)) => Some(Settlement::Ack),
            // A worker's queue dead-letters to its failure queue. Any other queue may have a
            // dead-letter exchange of its own, which gets the message too.
            (true, false, None) | (false, true, None) => Some(Settlement::Reject),
            (false, ..) => None,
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

    fn copy(&self, key: &str, history: &History) -> Result<Parcel, Error> {
        let properties =
            self.session.copier.write(&self.original, &self.message.received, history)?;
        Ok(self.session.parcel(key, properties, self.message.body().to_vec()))
    }
}
