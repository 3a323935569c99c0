//! The task that owns the publishing connection.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use dispatcher_amqp_link::{Confirm, ConfirmLink, Publication, header_frame_size};
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep},
};

use super::outbox::{Outbox, Parcel, Request};
use crate::{Binder, Connector, Error, ErrorKind, LinkError, LinkErrorKind, redial::Redial};

/// The window has this many shares, and a message takes one for each `SHARE` bytes or part of
/// that: 2,048 messages or 32 MiB. amqprs queues 8,192 frames, so a send never has to wait.
const SHARES: usize = 2048;
const SHARE: usize = 16 << 10;
/// How many destinations are remembered as declared.
const KNOWN_DESTINATIONS: usize = 4096;
/// How long a failed declare stands at least. A slow one stands longer, since all wait for it.
const DECLARE_PAUSE: Duration = Duration::from_secs(1);
/// How long after its first nack a connection is replaced. RabbitMQ 3.10 nacks for ever on a
/// channel that first met a quorum queue while that queue had no leader.
const RENEW_AFTER_NACK: Duration = Duration::from_secs(10);

type Wire = ConfirmLink<Arc<Request>>;

pub(crate) struct Courier {
    connector: Connector,
    name: String,
    binder: Binder,
    outbox: Arc<Outbox>,
    window: Arc<Semaphore>,
    wire: Option<Wire>,
    /// What a lost connection left unconfirmed. It goes first, in order.
    backlog: VecDeque<Arc<Request>>,
    /// When each destination was declared, or until when its failure stands.
    declared: HashMap<String, (Instant, Result<(), Error>)>,
    max_message_size: Option<usize>,
    acquitted: Arc<Notify>,
    first_nack: Arc<OnceLock<Instant>>,
}

impl Courier {
    pub(crate) async fn open(
        connector: Connector,
        name: String,
        binder: Binder,
        outbox: Arc<Outbox>,
    ) -> Result<Self, Error> {
        let (backlog, declared, acquitted, first_nack) = Default::default();
        let mut courier = Self {
            connector,
            name,
            binder,
            outbox,
            window: Arc::new(Semaphore::new(SHARES)),
            wire: None,
            backlog,
            declared,
            max_message_size: None,
            acquitted,
            first_nack,
        };
        courier.connect().await?;
        Ok(courier)
    }

    pub(crate) async fn run_until(mut self, stop: impl Future<Output = ()>) {
        tokio::select! {
            () = self.supervise() => {}
            () = stop => {}
        }
        self.outbox.close();
        if let Some(wire) = self.wire.take() {
            wire.link().close().await;
            drop(wire.into_unconfirmed());
        }
    }

    async fn connect(&mut self) -> Result<(), Error> {
        self.first_nack = Arc::default();
        let (acquitted, first_nack) = (self.acquitted.clone(), self.first_nack.clone());
        let report = move |request: Arc<Request>, confirm| {
            if confirm == Confirm::Refused {
                first_nack.get_or_init(Instant::now);
            }
            request.answer(answer(&request.parcel, confirm));
            if request.suspect.load(Relaxed) {
                acquitted.notify_one();
            }
        };
        self.wire = Some(ConfirmLink::open(&self.connector, &self.name, report).await?);
        self.declared.clear();
        self.outbox.set_outage(None);
        Ok(())
    }

    async fn supervise(&mut self) {
        let mut redial = Redial::new();
        loop {
            redial.connected();
            let Some(ending) = self.serve().await else { return };
            let unconfirmed = self.wire.take().map(Wire::into_unconfirmed).unwrap_or_default();
            let refused = matches!(ending.kind(), LinkErrorKind::Refused(_));
            // With a message to blame, connecting again at once cannot become a loop.
            let mut pause = !refused || unconfirmed.is_empty();
            self.max_message_size = ending.size_limit();
            if refused && self.max_message_size.is_none() {
                self.blame(&unconfirmed, &ending);
            }
            self.backlog = unconfirmed.into_iter().chain(self.backlog.drain(..)).collect();

            let mut error = Error::from(ending);
            if pause {
                redial.lost();
            }
            loop {
                tracing::warn!(%error, connection = self.name, "reconnecting");
                self.outbox.set_outage(Some(error));
                if std::mem::replace(&mut pause, true) {
                    redial.wait().await;
                }
                match self.connect().await {
                    Ok(()) => break,
                    Err(next) => error = next,
                }
            }
            tracing::info!(connection = self.name, "reconnected");
        }
    }

    /// Sends until the connection ends, and says why it did.
    async fn serve(&mut self) -> Option<LinkError> {
        let liveness = self.wire.as_ref()?.link().liveness().clone();
        // A broker that has just come back gets one more try with the order kept. After that, one
        // destination that cannot be declared must not hold up the others.
        let mut patient = true;
        while liveness.failure().is_none() {
            if self.backlog.is_empty()
                && self.first_nack.get().is_some_and(|at| at.elapsed() > RENEW_AFTER_NACK)
            {
                tokio::select! {
                    _settled = self.window.acquire_many(SHARES as u32) => {}
                    _ = liveness.ended() => break,
                }
                self.wire.as_ref()?.link().close().await;
                break;
            }
            let request = match self.backlog.pop_front() {
                Some(request) => request,
                None => tokio::select! {
                    biased;
                    request = self.outbox.next() => request,
                    _ = liveness.ended() => break,
                },
            };
            tokio::select! {
                biased;
                () = self.make_room(&request) => {}
                _ = liveness.ended() => {
                    self.backlog.push_front(request);
                    break;
                }
            }
            if !request.is_awaited() {
                continue;
            }
            match self.send(&request).await {
                Ok(()) => {}
                Err(error)
                    if liveness.failure().is_none() && !(patient && error.is_transient()) =>
                {
                    request.answer(Err(error));
                    continue;
                }
                Err(error) => {
                    patient = false;
                    self.backlog.push_front(request);
                    if liveness.failure().is_none() {
                        tracing::warn!(%error, connection = self.name, "publishing waits");
                        sleep(DECLARE_PAUSE).await;
                    }
                    continue;
                }
            }
            while request.suspect.load(Relaxed) && !self.wire.as_ref()?.is_settled() {
                tokio::select! {
                    () = self.acquitted.notified() => {}
                    ending = liveness.ended() => return Some(ending),
                }
            }
        }
        Some(liveness.ended().await)
    }

    async fn make_room(&self, request: &Request) {
        if request.shares.get().is_none() {
            let size = request.parcel.body.len() + header_frame_size(&request.parcel.properties);
            let shares = size.div_ceil(SHARE).min(SHARES) as u32;
            if let Ok(shares) = self.window.clone().acquire_many_owned(shares).await {
                let _ = request.shares.set(shares);
            }
        }
    }

    async fn send(&mut self, request: &Arc<Request>) -> Result<(), Error> {
        let Parcel { exchange, routing_key, mandatory, properties, body, .. } = &request.parcel;
        if let Some(limit) = self.max_message_size.filter(|limit| body.len() > *limit) {
            let cause =
                format!("the body is {} bytes long, and the broker allows {limit}", body.len());
            return Err(Error::new(ErrorKind::Invalid, cause)
                .with_fix("send less, or raise the broker's max_message_size"));
        }
        self.declare(request).await?;
        let (mandatory, properties, body) = (*mandatory, properties.clone(), body.clone());
        let publication = Publication { exchange, routing_key, mandatory, properties, body };
        let wire = self.wire.as_mut().ok_or_else(Error::closed)?;
        Ok(wire.publish(publication, request.clone()).await?)
    }

    async fn declare(&mut self, request: &Request) -> Result<(), Error> {
        let Parcel { exchange, routing_key, topology, has_queue, .. } = &request.parcel;
        // Each key of a retry exchange leads to a queue of its own, by a binding of its own.
        let destination = match has_queue {
            true => &format!("{exchange}\n{routing_key}"),
            false => exchange,
        };
        match self.declared.get(destination) {
            _ if topology.is_empty() => return Ok(()),
            Some((at, Ok(()))) if Some(*at) >= request.declared_after => return Ok(()),
            Some((at, Err(error))) if Instant::now() < *at => return Err(error.clone()),
            _ => {}
        }
        let started = Instant::now();
        let outcome = Box::pin(self.binder.restore(topology, exchange)).await;
        if self.declared.len() == KNOWN_DESTINATIONS {
            self.declared.clear();
        }
        let stands = match outcome {
            Ok(()) => Duration::ZERO,
            Err(_) => DECLARE_PAUSE.max(4 * started.elapsed()),
        };
        self.declared.insert(destination.clone(), (Instant::now() + stands, outcome.clone()));
        outcome
    }

    /// The broker closes the channel over one message without saying which. Those in flight become
    /// suspects and go again one at a time, so that only the culprit fails.
    fn blame(&self, unconfirmed: &[Arc<Request>], ending: &LinkError) {
        // The next connection declares again, which may be all that a missing exchange needs.
        let missing = ending.kind() == LinkErrorKind::Refused(404);
        match unconfirmed {
            [culprit] if culprit.suspect.load(Relaxed) || !missing => {
                let whole_exchange = missing || ending.message().contains("access to exchange");
                let alike = self.backlog.iter().filter(|other| {
                    whole_exchange && other.parcel.exchange == culprit.parcel.exchange
                });
                alike.chain([culprit]).for_each(|one| one.answer(Err(ending.clone().into())));
            }
            _ => unconfirmed.iter().for_each(|request| request.suspect.store(true, Relaxed)),
        }
    }
}

fn answer(parcel: &Parcel, confirm: Confirm) -> Result<(), Error> {
    let Parcel { exchange, routing_key, .. } = parcel;
    match confirm {
        Confirm::Taken => Ok(()),
        Confirm::Refused => {
            Err(Error::new(ErrorKind::Nacked, "the broker did not take the message")
                .with_fix("check for a full queue, and publish again"))
        }
        Confirm::Unroutable => {
            let cause = format!("no queue is bound to {exchange:?} for the key {routing_key:?}");
            Err(Error::new(ErrorKind::Unroutable, cause))
        }
    }
}
