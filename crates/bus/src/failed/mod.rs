//! Listing and redriving a failure queue.

mod pass;

use std::{sync::Arc, time::SystemTime};

use amqprs::BasicProperties;
use dispatcher_amqp_link::Link;

use self::pass::{Pass, Taken};
use crate::{
    Broker, Error, LinkErrorKind, Properties, Topology,
    consume::copy::{Copier, Marker},
    publish::Parcel,
    route::{DUE, purge},
};

/// The failure queue of a route.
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

impl FailedMessages {
    /// How many messages it holds. The broker gives 0 for a quorum queue that is slow to answer or
    /// has no leader; [`Self::list`] waits for such a queue.
    pub async fn count(&self) -> Result<u32, Error> {
        let (link, count) = self.open().await?;
        link.close().await;
        Ok(count)
    }

    /// The oldest messages, up to `limit`. They stay in the queue.
    ///
    /// A quorum queue counts a listing as a delivery, and may have a limit on those. So every
    /// eleventh listing replaces the messages with copies, which needs a subscriber's permissions.
    pub async fn list(&self, limit: u32) -> Result<Vec<FailedMessage>, Error> {
        let (mut pass, mut messages) = (Pass::start(self).await?, Vec::new());
        // A quorum queue may put what is returned at the back, so only taking all keeps its order.
        let mut all = false;
        while all || messages.len() < limit as usize {
            let Some(taken) = pass.take().await? else { break };
            all |= self.is_quorum(&taken);
            messages.extend((messages.len() < limit as usize).then(|| taken.message.clone()));
            pass.leave(taken).await?;
        }
        pass.finish().await?;
        Ok(messages)
    }

    /// Moves the messages that are there now back to the route's queue, and to no other, with all
    /// their attempts ahead of them. It says how many it moved. After an error none is lost.
    /// One that is too large to copy is logged and stays. The messages that wait behind an ordered
    /// one follow it by themselves.
    pub async fn redrive(&self) -> Result<u32, Error> {
        self.redrive_if(|_| true).await
    }

    /// As [`Self::redrive`], for the messages that `wanted` picks.
    pub async fn redrive_if(
        &self,
        mut wanted: impl FnMut(&FailedMessage) -> bool,
    ) -> Result<u32, Error> {
        let (mut pass, mut moved) = (Pass::start(self).await?, 0);
        let mut outcome = Ok(());
        while let Some(taken) = pass.take().await? {
            // After an error a quorum queue's order is kept, as in a listing, by taking the rest.
            if outcome.is_ok() && wanted(&taken.message) {
                outcome = pass.redrive(taken).await.map(|is_moved| moved += u32::from(is_moved));
            } else if outcome.is_ok() || self.is_quorum(&taken) {
                pass.leave(taken).await?;
            } else {
                break;
            }
        }
        outcome.and(pass.finish().await).map(|()| moved)
    }

    /// Drops every message, and says how many there were. The ordering keys that wait for a failed
    /// message go on without it, also if another tool has removed that message.
    pub async fn purge(&self) -> Result<u32, Error> {
        let (link, _) = self.open().await?;
        let time = SystemTime::now();
        let purged = purge(&link, self.queue()?).await?;
        match link.find_queue(&self.topology.held_queue()).await {
            // The route is not ordered.
            Err(error) if error.kind() == LinkErrorKind::Refused(404) => {}
            found => {
                found?;
                let marker = self.copier(&link)?.write_marker(Marker::Purged(time))?;
                self.publish(self.topology.inbox()?, DUE, marker, Vec::new()).await?;
            }
        }
        link.close().await;
        Ok(purged)
    }

    pub(crate) fn new(broker: Broker, topology: Topology) -> Self {
        Self { broker, topology: topology.with_failure_queue() }
    }

    fn queue(&self) -> Result<&str, Error> {
        self.topology.failed.as_deref().ok_or_else(|| {
            Error::config("the route has no failure queue")
                .with_fix("use a worker's route, or a durable queue")
        })
    }

    /// A vhost's default queue type can make it one, which only its deliveries show.
    fn is_quorum(&self, taken: &Taken) -> bool {
        let Topology { is_worker, .. } = self.topology;
        !is_worker || self.topology.is_quorum() || taken.message.properties.deliveries().is_some()
    }

    fn copier(&self, link: &Link) -> Result<Copier, Error> {
        let (queue, login) = (self.topology.inbox()?.to_owned(), link.user().map(str::to_owned));
        Ok(Copier { queue, login, frame_max: link.frame_max() })
    }

    /// Publishes to one of the route's queues alone.
    async fn publish(
        &self,
        queue: &str,
        key: &str,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Result<(), Error> {
        let _running = self.broker.core.admit()?;
        let (exchange, binding) =
            (self.topology.retry_exchange(), self.topology.binding_to(queue, key));
        let parcel = Parcel::for_route_queue(exchange, key, Arc::new(binding), properties, body);
        self.broker.core.publish_copy(parcel).await
    }

    async fn open(&self) -> Result<(Link, u32), Error> {
        let queue = self.queue()?;
        // The broker can dead-letter a message that amqprs cannot read.
        let link = self.broker.core.connector.open_repairing(&format!("{queue} (reading)")).await?;
        let count = link.find_queue(queue).await?;
        Ok((link, count))
    }
}
