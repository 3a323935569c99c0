//! Listing and redriving a failure queue.

use std::{sync::Arc, time::SystemTime};

use amqprs::{
    BasicProperties,
    channel::{BasicAckArguments, BasicGetArguments},
};
use dispatcher_amqp_link::Link;

use crate::{
    Broker, Error, ErrorKind, Properties, Topology,
    consume::copy,
    message::Received,
    publish::Parcel,
    route::{DUE, purge},
};

/// The failure queue of a worker route.
///
/// ```no_run
/// # async fn example(broker: dispatcher_bus::Broker) -> Result<(), dispatcher_bus::Error> {
/// let failed = broker.failed(&dispatcher_bus::Route::subscriber("shop", "billing"));
/// for message in failed.list(20).await? {
///     println!("after {} attempts: {}", message.attempts, message.reason);
/// }
/// let moved = failed.redrive_if(|message| message.reason.contains("timed out")).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct FailedMessages {
    broker: Broker,
    topology: Topology,
}

/// A message in a failure queue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FailedMessage {
    /// The last failure's text, or the broker's word for why it dead-lettered the message.
    pub reason: String,
    /// How many attempts are on record. A message that magicbus rejected has none.
    pub attempts: u32,
    /// When the last attempt on record failed.
    pub failed_at: Option<SystemTime>,
    /// The routing key that it was first published with.
    pub routing_key: String,
    /// Its AMQP properties.
    pub properties: Properties,
    /// Its body.
    pub body: Vec<u8>,
}

struct Taken {
    tag: u64,
    message: FailedMessage,
    /// Or why its headers allow no copy.
    redriven: Result<BasicProperties, Error>,
}

impl FailedMessages {
    /// How many messages it holds.
    pub async fn count(&self) -> Result<u32, Error> {
        let (link, count) = self.open().await?;
        link.close().await;
        Ok(count)
    }

    /// The oldest messages, up to `limit`. They stay in the queue.
    ///
    /// On a quorum queue a listing counts as a delivery, which is harmless only if the route was
    /// declared with [`WorkerPattern::quorum`](crate::WorkerPattern::quorum).
    pub async fn list(&self, limit: u32) -> Result<Vec<FailedMessage>, Error> {
        let (link, count) = self.open().await?;
        let mut messages = Vec::new();
        // A quorum queue puts what is returned at the back, so only taking all keeps its order.
        let mut all = self.topology.is_quorum();
        for index in 0..count {
            if index >= limit && !all {
                break;
            }
            let Some(Taken { message, .. }) = self.take(&link).await? else { break };
            if !all && message.properties.headers.contains_key("x-delivery-count") {
                all = true;
                tracing::warn!(
                    queue = self.queue()?,
                    "this is a quorum queue: unless its route is declared with `quorum()`, listing it 20 times drops its messages"
                );
            }
            messages.extend((index < limit).then_some(message));
        }
        link.close().await;
        Ok(messages)
    }

    /// Moves the messages that are there now back to the route's queue, and to no other, with all
    /// their attempts ahead of them. It says how many it moved. After an error none is lost.
    /// One that is too large to copy is logged and stays.
    pub async fn redrive(&self) -> Result<u32, Error> {
        self.redrive_if(|_| true).await
    }

    /// As [`Self::redrive`], for the messages that `wanted` picks.
    pub async fn redrive_if(
        &self,
        mut wanted: impl FnMut(&FailedMessage) -> bool,
    ) -> Result<u32, Error> {
        let (link, count) = self.open().await?;
        let topology = Arc::new(self.topology.way_back());
        let mut moved = 0;
        for _ in 0..count {
            let Some(Taken { tag, message, redriven }) = self.take(&link).await? else { break };
            if !wanted(&message) {
                continue;
            }
            let _running = self.broker.core.admit()?;
            let parcel = Parcel {
                exchange: self.topology.retry_exchange(),
                routing_key: DUE.to_owned(),
                mandatory: true,
                properties: redriven?,
                body: message.body,
                topology: topology.clone(),
                has_queue: true,
            };
            match self.broker.core.publish(parcel).await {
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    tracing::error!(queue = self.queue()?, %error, "a message cannot be redriven");
                    continue;
                }
                published => published?,
            }
            let ack = BasicAckArguments::new(tag, false);
            link.call("ack", async move |channel| channel.basic_ack(ack).await).await?;
            moved += 1;
        }
        link.close().await;
        Ok(moved)
    }

    /// Drops every message, and says how many there were.
    pub async fn purge(&self) -> Result<u32, Error> {
        let (link, _) = self.open().await?;
        let purged = purge(&link, self.queue()?).await?;
        link.close().await;
        Ok(purged)
    }

    pub(crate) fn new(broker: Broker, topology: Topology) -> Self {
        Self { broker, topology }
    }

    fn queue(&self) -> Result<&str, Error> {
        self.topology.failed.as_deref().ok_or_else(|| {
            Error::config("the route has no failure queue").with_fix("use a worker's route")
        })
    }

    /// Whatever is taken on this connection and not acked goes back when it closes.
    async fn open(&self) -> Result<(Link, u32), Error> {
        let queue = self.queue()?;
        let link = self.broker.core.binder.open().await?;
        let count = link.find_queue(queue).await?;
        Ok((link, count))
    }

    async fn take(&self, link: &Link) -> Result<Option<Taken>, Error> {
        let (get, inbox) = (BasicGetArguments::new(self.queue()?), self.topology.inbox()?);
        let got = link.call("read a failed message", async |channel| channel.basic_get(get).await);
        let Some((got, wire, body)) = got.await? else { return Ok(None) };
        let (received, history) =
            copy::read(inbox, (got.exchange(), got.routing_key()), &wire, body);
        let redriven = copy::redriven(inbox, &wire, &received);
        let Received { routing_key, properties, body, .. } = received;
        // Our copies have no `x-death`, so one that does was moved by the broker after them.
        let death = properties.headers.get("x-death").and_then(|all| all[0]["reason"].as_str());
        let reason = death.map(str::to_owned).or(history.reason).unwrap_or_default();
        let (attempts, failed_at) = (history.attempts, history.failed_at);
        let message = FailedMessage { reason, attempts, failed_at, routing_key, properties, body };
        Ok(Some(Taken { tag: got.delivery_tag(), message, redriven }))
    }
}
