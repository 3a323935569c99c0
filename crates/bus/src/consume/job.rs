//! One delivery, from its turn to its settlement.

use std::sync::Arc;

use amqprs::BasicProperties;
use dispatcher_amqp_link::Liveness;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{
    acks::Settlement,
    copy,
    pipeline::{Pipeline, Verdict},
};
use crate::{
    Error, ErrorKind, Failure, Message, Topology, broker::Core, publish::Parcel, redial::Redial,
};

/// What the deliveries of one connection share. A tag can be settled only through its own session,
/// so a stale one never reaches a later connection.
pub(super) struct Session {
    pub(super) core: Arc<Core>,
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) slots: Arc<Semaphore>,
    pub(super) stopping: CancellationToken,
    pub(super) liveness: Liveness,
    pub(super) settlements: mpsc::Sender<(u64, Settlement)>,
    pub(super) queue: String,
    /// The part that the publishing connection may declare.
    pub(super) topology: Arc<Topology>,
    /// Whether retries wait in queues rather than in place.
    pub(super) parks: bool,
    pub(super) frame_max: usize,
}

pub(super) struct Job {
    pub(super) session: Arc<Session>,
    pub(super) tag: u64,
    pub(super) message: Message,
    pub(super) undecodable: Option<Failure>,
    pub(super) original: BasicProperties,
}

impl Session {
    /// Waits, unless the connection ends or the subscription stops first.
    pub(super) async fn unless_over<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let value = tokio::select! {
            biased;
            value = wait => value,
            _ = self.liveness.ended() => return None,
            () = self.stopping.cancelled() => return None,
        };
        (!self.is_over()).then_some(value)
    }

    pub(super) async fn slot(&self) -> Option<OwnedSemaphorePermit> {
        self.unless_over(self.slots.clone().acquire_owned()).await?.ok()
    }

    fn is_over(&self) -> bool {
        self.liveness.failure().is_some() || self.stopping.is_cancelled()
    }
}

impl Job {
    /// `None` means that the delivery is left unsettled, and will come again.
    pub(super) async fn run(mut self, mut slot: Option<OwnedSemaphorePermit>) -> Option<()> {
        let session = self.session.clone();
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
                Verdict::Done => return self.settle(Settlement::Ack).await,
                _ if session.liveness.failure().is_some() => return None,
                // Back in the queue it would be overtaken by its own key.
                Verdict::Requeue if self.message.key.is_some() => {
                    session.pipeline.stages.retry.wait(1)
                }
                Verdict::Requeue => return self.settle(Settlement::Requeue).await,
                Verdict::Retry(wait, failure) => {
                    self.report(&verdict);
                    let (exchange, key) = (session.topology.retry_exchange(), wait.as_millis());
                    if session.parks && self.copy(exchange, key.to_string(), failure).await? {
                        return self.settle(Settlement::Ack).await;
                    }
                    self.message.attempt += 1;
                    *wait
                }
                Verdict::Fail(failure) => {
                    self.report(&verdict);
                    let kept = self.keep(failure).await?;
                    return self
                        .settle(if kept { Settlement::Ack } else { Settlement::Reject })
                        .await;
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
            Verdict::Done => return Some(()),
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
        match self.undecodable.take() {
            Some(failure) => Verdict::Fail(failure),
            None => self.session.pipeline.attempt(&self.message).await,
        }
    }

    fn report(&self, verdict: &Verdict) {
        self.session.pipeline.report(&self.session.queue, &self.message, verdict);
    }

    async fn settle(&self, settlement: Settlement) -> Option<()> {
        self.session.settlements.send((self.tag, settlement)).await.ok()
    }

    /// Whether the failure queue has confirmed a copy. If not, a reject still takes the message
    /// there, without its reason, on a route that has one.
    async fn keep(&self, failure: &Failure) -> Option<bool> {
        match &self.session.topology.failed {
            Some(exchange) => self.copy(exchange.clone(), String::new(), failure).await,
            None => Some(false),
        }
    }

    /// Whether a copy was confirmed, or can never be. It outlasts any outage of the publishing
    /// connection, and ends with the consuming one.
    async fn copy(&self, exchange: String, key: String, failure: &Failure) -> Option<bool> {
        let Session { liveness, queue, topology, .. } = &*self.session;
        let copied = tokio::select! {
            // Boxed, so that this rare step does not swell every job.
            copied = Box::pin(self.send_copy(exchange, key, failure)) => copied,
            _ = liveness.ended(), if !topology.no_ack => return None,
        };
        match copied {
            Ok(()) => Some(true),
            Err(error) if error.kind() == ErrorKind::Invalid => {
                tracing::error!(queue, %error, "a message cannot be copied");
                Some(false)
            }
            Err(_) => None,
        }
    }

    async fn send_copy(&self, exchange: String, key: String, why: &Failure) -> Result<(), Error> {
        let Session { core, queue, topology, frame_max, .. } = &*self.session;
        let parcel = Parcel {
            exchange,
            routing_key: key,
            mandatory: true,
            properties: copy::failed(queue, &self.original, &self.message, why, *frame_max)?,
            body: self.message.body().to_vec(),
            topology: topology.clone(),
            has_queue: true,
        };
        let mut pace = Redial::new();
        loop {
            match core.outbox.send(parcel.clone()).await {
                // A reject would be no way out: the broker drops what has no failure queue to go to.
                Err(error) if !matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Closed) => {
                    tracing::warn!(queue, %error, "a message waits for its retry or failure queue");
                    pace.wait().await;
                }
                sent => return sent,
            }
        }
    }
}
