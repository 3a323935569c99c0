//! One pass through a failure queue, which leaves what stays whole and in its order.

use std::{sync::Arc, time::Duration};

use amqprs::{
    BasicProperties,
    channel::{BasicAckArguments, BasicGetArguments, BasicNackArguments},
};
use dispatcher_amqp_link::Link;
use tokio::time::{Instant, sleep};

use super::{FailedMessage, FailedMessages};
use crate::{
    Error, ErrorKind,
    consume::copy,
    message::Received,
    publish::Parcel,
    route::{DUE, FAILED},
};

/// A quorum queue counts each look at a message as a delivery, and by default drops it at the
/// twentieth. One that has had this many is replaced by a copy, whose count starts again.
const WORN: u64 = 10;
/// A quorum queue shuffles what a closed channel held, and any returns beyond 32 outstanding.
const RETURNS_AT_ONCE: usize = 16;
/// Returned messages may never show in the count: someone else can take or purge them.
const RETURN_TIME: Duration = Duration::from_secs(2);

pub(super) struct Pass<'a> {
    of: &'a FailedMessages,
    /// Whatever is taken on it and not acked goes back when it closes.
    link: Link,
    /// How many of the messages that were there at the start are still to be taken. `None` while
    /// that is in doubt: the broker gives 0 for a quorum queue that is slow or has no leader.
    untaken: Option<u32>,
    /// The tags of those that stay.
    staying: Vec<u64>,
    renewal: Renewal,
}

pub(super) struct Taken {
    pub(super) message: FailedMessage,
    tag: u64,
    /// The properties for a copy, or why its headers allow none.
    copy: Result<BasicProperties, Error>,
}

enum Renewal {
    NotNeeded,
    Begun,
    Impossible,
}

impl<'a> Pass<'a> {
    pub(super) async fn start(of: &'a FailedMessages) -> Result<Self, Error> {
        let (link, count) = of.open().await?;
        let untaken = (count > 0).then_some(count);
        Ok(Self { of, link, untaken, staying: Vec::new(), renewal: Renewal::NotNeeded })
    }

    pub(super) async fn take(&mut self) -> Result<Option<Taken>, Error> {
        if self.untaken == Some(0) {
            return Ok(None);
        }
        let (queue, inbox) = (self.of.queue()?, self.of.topology.inbox()?);
        let get = BasicGetArguments::new(queue);
        let got =
            self.link.call("read a failed message", async |channel| channel.basic_get(get).await);
        let Some((got, wire, body)) = got.await? else { return Ok(None) };
        self.untaken = Some(match self.untaken {
            Some(untaken) => untaken - 1,
            None => self.link.find_queue(queue).await?,
        });
        let (received, history) =
            copy::read(inbox, (got.exchange(), got.routing_key()), &wire, body);
        let copy = copy::redriven(inbox, &wire, &received);
        let Received { routing_key, properties, body, .. } = received;
        // Our copies have no `x-death`, so one that does was moved by the broker after them.
        let death = properties.headers.get("x-death").and_then(|all| all[0]["reason"].as_str());
        let reason = death.map(str::to_owned).or(history.reason).unwrap_or_default();
        let (attempts, failed_at) = (history.attempts, history.failed_at);
        let message = FailedMessage { reason, attempts, failed_at, routing_key, properties, body };
        Ok(Some(Taken { message, tag: got.delivery_tag(), copy }))
    }

    /// Moves a message to the route's queue. `false` if it is too large to copy, and stays.
    pub(super) async fn redrive(&mut self, taken: Taken) -> Result<bool, Error> {
        let tag = taken.tag;
        let moved = self.send(taken, self.of.topology.inbox()?, DUE).await;
        self.staying.extend((!matches!(moved, Ok(true))).then_some(tag));
        moved
    }

    /// Leaves a message in the queue. Those behind a worn one are renewed too, to keep their order.
    pub(super) async fn leave(&mut self, taken: Taken) -> Result<(), Error> {
        let is_due = match self.renewal {
            Renewal::NotNeeded => taken.deliveries() >= Some(WORN),
            Renewal::Begun => true,
            Renewal::Impossible => false,
        };
        let tag = taken.tag;
        if is_due && self.renew(taken).await? {
            self.renewal = Renewal::Begun;
        } else {
            self.staying.push(tag);
        }
        Ok(())
    }

    /// Gives back the messages that stay.
    pub(super) async fn finish(self) -> Result<(), Error> {
        let queue = self.of.queue()?;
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

    async fn renew(&mut self, taken: Taken) -> Result<bool, Error> {
        let (queue, copy) = (self.of.queue()?, taken.copy);
        let copy = copy.and_then(|bare| copy::renewed(bare, &taken.message));
        match self.send(Taken { copy, ..taken }, queue, FAILED).await {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(error) => {
                tracing::error!(queue, %error, "a failed message cannot be renewed");
                self.renewal = Renewal::Impossible;
            }
        }
        tracing::error!(queue, "if the queue has a delivery limit, more listings will drop it");
        Ok(false)
    }

    /// Acks the message once `queue` has its copy. `false` if it is too large to copy.
    async fn send(&self, taken: Taken, queue: &str, key: &str) -> Result<bool, Error> {
        let FailedMessages { broker, topology } = self.of;
        let _running = broker.core.admit()?;
        let parcel = Parcel {
            exchange: topology.retry_exchange(),
            routing_key: key.to_owned(),
            mandatory: true,
            properties: taken.copy?,
            body: taken.message.body,
            topology: Arc::new(topology.way_to(queue, key)),
            has_queue: true,
        };
        match broker.core.publish(parcel).await {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                tracing::error!(queue = self.of.queue()?, %error, "a message cannot be copied");
                return Ok(false);
            }
            published => published?,
        }
        let ack = BasicAckArguments::new(taken.tag, false);
        self.link.call("ack", async move |channel| channel.basic_ack(ack).await).await?;
        Ok(true)
    }
}

impl Taken {
    /// How many earlier deliveries a quorum queue has counted.
    pub(super) fn deliveries(&self) -> Option<u64> {
        self.message.properties.headers.get("x-delivery-count")?.as_u64()
    }
}
