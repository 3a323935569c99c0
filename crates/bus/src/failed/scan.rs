//! One scan of a failure queue, which leaves what stays whole and in its order.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use amqprs::{
    BasicProperties,
    channel::{BasicAckArguments, BasicNackArguments},
};
use dispatcher_amqp_link::{self as amqp, Link};
use tokio::time::{Instant, sleep};

use crate::{
    Broker, Error, ErrorKind, Properties, Topology,
    consume::copy::{Copier, History, Marker},
    message::Received,
    publish::Outbound,
    route::{DUE, FAILED, purge},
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
    broker: &'a Broker,
    topology: &'a Topology,
    queue: &'a str,
    /// Whatever is taken on it and not acked goes back when it closes.
    link: Link,
    copier: Copier,
    /// How many of the messages that were there at the start are still to be fetched. `None` while
    /// that is in doubt: the broker gives 0 for a quorum queue that is slow or has no leader.
    pub(super) remaining: Option<u32>,
    /// The tags of those that stay.
    staying: Vec<u64>,
    republishing: Republishing,
}

pub(super) struct Fetched {
    pub(super) message: FailedMessage,
    tag: u64,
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
    pub(super) async fn start(broker: &'a Broker, topology: &'a Topology) -> Result<Self, Error> {
        let queue = topology.failed.as_deref().ok_or_else(|| {
            Error::config("the route has no failure queue").with_fix(
                "use a route whose queue is durable and neither exclusive \
                 nor auto-delete, such as Route::subscriber",
            )
        })?;
        // The broker can dead-letter a message that amqprs cannot read.
        let link = broker.state.connector.open_repairing(&format!("{queue} (reading)")).await?;
        let remaining = Some(link.find_queue(queue).await?).filter(|count| *count > 0);
        let copier = Copier::new(topology.consumed_queue()?, &link);
        let (staying, republishing) = (Vec::new(), Republishing::NotNeeded);
        Ok(Self { broker, topology, queue, link, copier, remaining, staying, republishing })
    }

    pub(super) async fn take(&mut self) -> Result<Option<Fetched>, Error> {
        if self.remaining == Some(0) {
            return Ok(None);
        }
        let Some(delivery) = self.link.get(self.queue).await? else { return Ok(None) };
        let tag = delivery.tag;
        self.remaining = Some(match self.remaining {
            Some(remaining) => remaining - 1,
            None => self.link.find_queue(self.queue).await?,
        });
        let (mut received, mut history) = self.copier.read(delivery);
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
        Ok(Some(Fetched { message, tag, received, history }))
    }

    /// A vhost's default queue type can make it a quorum queue, which only its deliveries show.
    pub(super) fn is_quorum(&self, fetched: &Fetched) -> bool {
        !self.topology.is_worker
            || self.topology.is_quorum()
            || fetched.message.properties.is_from_quorum_queue()
    }

    /// Moves a message to the route's queue. `false` if it is too large to copy, and stays.
    pub(super) async fn redrive(&mut self, fetched: Fetched) -> Result<bool, Error> {
        let tag = fetched.tag;
        let history = History { position: fetched.history.position, ..History::default() };
        // The operator has accepted the repaired properties.
        let received = Received { was_repaired: false, ..fetched.received };
        let fetched = Fetched { history, received, ..fetched };
        let moved = self.send(fetched, &self.copier.queue, DUE).await;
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
        for tags in self.staying.chunks(RETURNS_AT_ONCE) {
            let wanted = self.link.find_queue(self.queue).await?.saturating_add(tags.len() as u32);
            for &tag in tags {
                let nack = BasicNackArguments::new(tag, false, true);
                let action = "give back a failed message";
                self.link.call(action, async move |channel| channel.basic_nack(nack).await).await?;
            }
            if !self.reaches(wanted).await? {
                break;
            }
        }
        self.link.close().await;
        Ok(())
    }

    /// Drops every message, and tells an ordered route's subscription of that.
    pub(super) async fn purge(self) -> Result<u32, Error> {
        let time = SystemTime::now();
        let purged = purge(&self.link, self.queue).await?;
        match self.link.find_queue(&self.topology.held_queue()).await {
            // The route is not ordered.
            Err(error) if error.kind() == amqp::ErrorKind::Refused(404) => {}
            found => {
                found?;
                let marker = self.copier.write_marker(Marker::Purged(time))?;
                self.publish(&self.copier.queue, DUE, marker, Vec::new()).await?;
            }
        }
        self.finish().await.map(|()| purged)
    }

    async fn reaches(&self, count: u32) -> Result<bool, Error> {
        let started = Instant::now();
        while self.link.find_queue(self.queue).await? < count {
            if started.elapsed() > RETURN_TIME {
                return Ok(false);
            }
            sleep(Duration::from_millis(1)).await;
        }
        Ok(true)
    }

    async fn republish(&mut self, fetched: Fetched) -> Result<bool, Error> {
        let queue = self.queue;
        match self.send(fetched, queue, FAILED).await {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(error) => {
                tracing::error!(queue, %error, "a failed message cannot be republished");
                self.republishing = Republishing::Impossible;
            }
        }
        tracing::error!(
            queue,
            "a failed message keeps its delivery count, and each listing \
             adds to that count; if the queue has a delivery limit, redrive \
             the message before the broker drops it"
        );
        Ok(false)
    }

    /// Acks the message once `queue` has its copy. `false` if it is too large to copy.
    async fn send(&self, fetched: Fetched, queue: &str, key: &str) -> Result<bool, Error> {
        let copy = self.copier.write(&fetched.received, &fetched.history)?;
        match self.publish(queue, key, copy, fetched.message.body).await {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                tracing::error!(
                    queue = self.queue,
                    %error,
                    "a message cannot be copied, and stays in the failure queue"
                );
                return Ok(false);
            }
            published => published?,
        }
        let ack = BasicAckArguments::new(fetched.tag, false);
        self.link.call("ack", async move |channel| channel.basic_ack(ack).await).await?;
        Ok(true)
    }

    /// Publishes to one of the route's queues alone.
    async fn publish(
        &self,
        queue: &str,
        key: &str,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Result<(), Error> {
        let _running = self.broker.state.begin_call()?;
        let binding = Arc::new(self.topology.binding_to(queue, key));
        let exchange = self.topology.retry_exchange();
        let outbound = Outbound::for_route_queue(exchange, key, binding, properties, body);
        self.broker.state.publish_copy(outbound).await
    }
}
