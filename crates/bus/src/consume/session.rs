//! What the deliveries of one connection share.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use amqprs::BasicProperties;
use dispatcher_amqp_link::Liveness;
use dispatcher_io::Reconnect;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    acks::Settlement,
    copy::{Copier, Marker},
    crashes::CrashCounter,
    held::HeldKeys,
    metrics::Metrics,
    pipeline::Pipeline,
    prefetch::Window,
    progress::Progress,
};
use crate::{Error, ErrorKind, Topology, lock, publish::Outbound, route::HELD, state::BrokerState};

/// A tag can be settled only through its own session, so a stale one never reaches a later
/// connection.
pub(super) struct Session {
    pub(super) state: Arc<BrokerState>,
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) slots: Arc<Semaphore>,
    pub(super) handler_timeout: Duration,
    pub(super) crashes: Option<Arc<CrashCounter>>,
    pub(super) progress: Arc<Progress>,
    pub(super) metrics: Metrics,
    /// Cancelled by a stop, or when the prefetch has to change. Running handlers then have the
    /// drain timeout to finish.
    pub(super) stopping: CancellationToken,
    pub(super) liveness: Liveness,
    pub(super) settlements: mpsc::Sender<(u64, Settlement)>,
    pub(super) copier: Copier,
    /// The part that the publishing connection may declare.
    pub(super) topology: Arc<Topology>,
    pub(super) held: Mutex<HeldKeys>,
    pub(super) held_changed: Notify,
    /// Set once `held` is complete, and messages can be handled.
    pub(super) loaded: OnceLock<()>,
    pub(super) window: Window,
    /// The deliveries near the broker's delivery limit that have yet to be copied.
    pub(super) republishing: TaskTracker,
}

/// What became of a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stored {
    Confirmed,
    TooLarge,
}

impl Session {
    /// Waits, unless the connection ends or the subscription stops first.
    pub(super) async fn until_ended<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let value = tokio::select! {
            biased;
            value = wait => value,
            _ = self.liveness.ended() => return None,
            () = self.stopping.cancelled() => return None,
        };
        (!self.has_ended()).then_some(value)
    }

    pub(super) async fn slot(&self) -> Option<OwnedSemaphorePermit> {
        self.until_ended(self.slots.clone().acquire_owned()).await?.ok()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.liveness.failure().is_some() || self.stopping.is_cancelled()
    }

    pub(super) async fn settle(&self, tag: u64, settlement: Settlement) -> Option<()> {
        self.settlements.send((tag, settlement)).await.ok()
    }

    pub(super) fn check_loaded(&self) -> Result<(), Error> {
        self.loaded.get().copied().ok_or_else(|| {
            let cause =
                format!("the subscription is still reading {:?}", self.topology.held_queue());
            Error::new(ErrorKind::Timeout, cause).with_fix(
                "if this lasts, check for a broker alarm, or a policy that limits that queue",
            )
        })
    }

    pub(super) fn change_held<T>(&self, change: impl FnOnce(&mut HeldKeys) -> T) -> T {
        let outcome = change(&mut lock(&self.held));
        self.held_changed.notify_one();
        outcome
    }

    /// A message for the queue that `key` leads to from the route's retry exchange.
    pub(super) fn outbound(
        &self,
        key: &str,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Outbound {
        let exchange = self.topology.retry_exchange();
        Outbound::for_route_queue(exchange, key, self.topology.clone(), properties, body)
    }

    pub(super) async fn store_marker(&self, marker: Marker) -> Option<()> {
        let outbound =
            self.copier.write_marker(marker).map(|it| self.outbound(HELD, it, Vec::new()));
        (self.store(outbound).await? == Stored::Confirmed).then_some(())
    }

    /// Publishes a copy through any outage of the publishing connection. `None` means that the
    /// consuming connection ended first.
    pub(super) async fn store(&self, outbound: Result<Outbound, Error>) -> Option<Stored> {
        let stored = tokio::select! {
            // Boxed, so that this rare step does not enlarge every job.
            stored = Box::pin(async { self.send_until_taken(Arc::new(outbound?)).await }) => stored,
            _ = self.liveness.ended(), if !self.topology.no_ack => return None,
        };
        match stored {
            Ok(()) => Some(Stored::Confirmed),
            Err(error) if error.kind() == ErrorKind::Invalid => {
                tracing::error!(
                    queue = self.copier.queue,
                    %error,
                    "a message cannot be copied to a retry, held or failure queue"
                );
                Some(Stored::TooLarge)
            }
            Err(_) => None,
        }
    }

    async fn send_until_taken(&self, outbound: Arc<Outbound>) -> Result<(), Error> {
        let mut reconnect = Reconnect::default();
        loop {
            match self.state.send_copy(outbound.clone()).await {
                // A reject would be no way out: the broker drops what has no failure queue to go to.
                Err(error) if !matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Closed) => {
                    let (queue, fix) = (&self.copier.queue, error.fix());
                    tracing::warn!(
                        queue,
                        %error,
                        fix,
                        "a message waits until it can be copied to a retry, held or failure \
                         queue"
                    );
                    reconnect.wait().await;
                }
                sent => return sent,
            }
        }
    }
}
