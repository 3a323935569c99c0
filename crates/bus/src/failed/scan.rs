//! One scan of a failure queue, which leaves what stays whole and in its order.

use std::time::{Duration, SystemTime};

use amqprs::{
    BasicProperties,
    channel::{BasicAckArguments, BasicNackArguments},
};
use dispatcher_amqp_link::{Delivery, Link};
use tokio::time::{Instant, sleep};

use super::queue::FailureQueue;
use crate::{
    Error, ErrorKind, Properties,
    consume::copy::{Copier, History},
    message::Received,
    route::{DUE, FAILED},
};

/// A quorum queue shuffles what a closed channel held, and any returns beyond 32 outstanding.
const RETURNS_AT_ONCE: usize = 16;
/// Returned messages may never show in the count: someone else can take or purge them.
const RETURN_TIME: Duration = Duration::from_secs(2);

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

pub(super) struct Scan<'a> {
    queue: &'a FailureQueue,
    /// Whatever is taken on it and not acked goes back when it closes.
    link: Link,
    copier: Copier,
    /// How many of the messages that were there at the start are still to be fetched. `None` while
    /// that is in doubt: the broker gives 0 for a quorum queue that is slow or has no leader.
    remaining: Option<u32>,
    /// The tags of those that stay.
    staying: Vec<u64>,
    republishing: Republishing,
}

pub(super) struct Fetched {
    pub(super) message: FailedMessage,
    tag: u64,
    original: BasicProperties,
    /// All but the body, which `message` has.
    received: Received,
    history: History,
}

enum Republishing {
    NotNeeded,
    Begun,
    Impossible,
}

impl<'a> Scan<'a> {
    pub(super) async fn start(queue: &'a FailureQueue) -> Result<Self, Error> {
        let (link, count) = queue.open().await?;
        let remaining = (count > 0).then_some(count);
        Ok(Self {
            queue,
            copier: queue.copier(&link)?,
            link,
            remaining,
            staying: Vec::new(),
            republishing: Republishing::NotNeeded,
        })
    }

    pub(super) async fn take(&mut self) -> Result<Option<Fetched>, Error> {
        if self.remaining == Some(0) {
            return Ok(None);
        }
        let queue = self.queue.name()?;
        let Some(delivery) = self.link.get(queue).await? else { return Ok(None) };
        let Delivery { tag, exchange, routing_key, properties: wire, body, .. } = delivery;
        self.remaining = Some(match self.remaining {
            Some(remaining) => remaining - 1,
            None => self.link.find_queue(queue).await?,
        });
        let (mut received, mut history) = self.copier.read((&exchange, &routing_key), &wire, body);
        // Our copies have no `x-death`, so one that does was moved by the broker after them.
        let death = received.properties.headers.get("x-death");
        let death = death.and_then(|all| all[0]["reason"].as_str());
        history.reason = death.map(str::to_owned).or(history.reason);
        let message = FailedMessage {
            reason: history.reason.clone().unwrap_or_default(),
            attempts: history.attempts,
            failed_at: history.failed_at,
            routing_key: received.routing_key.clone(),
            properties: received.properties.clone(),
            body: std::mem::take(&mut received.body),
        };
        Ok(Some(Fetched { message, tag, original: wire, received, history }))
    }

    /// A vhost's default queue type can make it a quorum queue, which only its deliveries show.
    pub(super) fn is_quorum(&self, fetched: &Fetched) -> bool {
        let topology = &self.queue.topology;
        !topology.is_worker
            || topology.is_quorum()
            || fetched.message.properties.deliveries().is_some()
    }

    /// Moves a message to the route's queue. `false` if it is too large to copy, and stays.
    pub(super) async fn redrive(&mut self, fetched: Fetched) -> Result<bool, Error> {
        let tag = fetched.tag;
        let history = History { position: fetched.history.position, ..History::default() };
        // The operator has accepted the repaired properties.
        let received = Received { was_repaired: false, ..fetched.received };
        let moved = self
            .send(
                Fetched { history, received, ..fetched },
                self.queue.topology.consumed_queue()?,
                DUE,
            )
            .await;
        self.staying.extend((!matches!(moved, Ok(true))).then_some(tag));
        moved
    }

    /// Leaves a message in the queue. A message near the delivery limit is republished, which
    /// resets its count, and so are the later ones, to keep their order.
    pub(super) async fn leave(&mut self, fetched: Fetched) -> Result<(), Error> {
        let is_due = match self.republishing {
            Republishing::NotNeeded => fetched.message.properties.is_near_delivery_limit(),
            Republishing::Begun => true,
            Republishing::Impossible => false,
        };
        let tag = fetched.tag;
        if is_due && self.republish(fetched).await? {
            self.republishing = Republishing::Begun;
        } else {
            self.staying.push(tag);
        }
        Ok(())
    }

    /// Gives back the messages that stay.
    pub(super) async fn finish(self) -> Result<(), Error> {
        let queue = self.queue.name()?;
        for tags in self.staying.chunks(RETURNS_AT_ONCE) {
            let wanted = self.link.find_queue(queue).await?.saturating_add(tags.len() as u32);
            for &tag in tags {
                let nack = BasicNackArguments::new(tag, false, true);
                let action = "give back a failed message";
                self.link.call(action, async move |channel| channel.basic_nack(nack).await).await?;
            }
            if !self.reaches(queue, wanted).await? {
                break;
            }
        }
        self.link.close().await;
        Ok(())
    }

    async fn reaches(&self, queue: &str, count: u32) -> Result<bool, Error> {
        let started = Instant::now();
        while self.link.find_queue(queue).await? < count {
            if started.elapsed() > RETURN_TIME {
                return Ok(false);
            }
            sleep(Duration::from_millis(1)).await;
        }
        Ok(true)
    }

    async fn republish(&mut self, fetched: Fetched) -> Result<bool, Error> {
        let queue = self.queue.name()?;
        match self.send(fetched, queue, FAILED).await {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(error) => {
                tracing::error!(queue, %error, "a failed message cannot be renewed");
                self.republishing = Republishing::Impossible;
            }
        }
        tracing::error!(queue, "if the queue has a delivery limit, more listings will drop it");
        Ok(false)
    }

    /// Acks the message once `queue` has its copy. `false` if it is too large to copy.
    async fn send(&self, fetched: Fetched, queue: &str, key: &str) -> Result<bool, Error> {
        let copy = self.copier.write(&fetched.original, &fetched.received, &fetched.history)?;
        match self.queue.publish(queue, key, copy, fetched.message.body).await {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                tracing::error!(queue = self.queue.name()?, %error, "a message cannot be copied");
                return Ok(false);
            }
            published => published?,
        }
        let ack = BasicAckArguments::new(fetched.tag, false);
        self.link.call("ack", async move |channel| channel.basic_ack(ack).await).await?;
        Ok(true)
    }
}
