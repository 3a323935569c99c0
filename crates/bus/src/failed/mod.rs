//! Listing and redriving a failure queue.

mod find;
mod scan;

pub use self::scan::FailedMessage;
use self::scan::Scan;
use crate::{Broker, Error, Route, Topology};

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

impl Broker {
    /// The failure queue of a route, which may be another application's.
    pub fn failed(&self, route: &Route) -> FailedMessages {
        FailedMessages { broker: self.clone(), topology: route.topology().with_failure_queue() }
    }

    /// The failure queue of a queue that is known only by name, whichever route it belongs to.
    /// `queue` is the name of the queue that a subscriber consumes, or of its failure queue.
    pub async fn find_failed(&self, queue: &str) -> Result<FailedMessages, Error> {
        Ok(self.failed(&find::route_of(self, queue).await?))
    }
}

impl FailedMessages {
    /// The failure queue's name. It is `None` for a route that has no failure queue.
    pub fn queue(&self) -> Option<&str> {
        self.topology.failed.as_deref()
    }

    /// The name of the queue to which a redrive moves the messages.
    pub fn redrive_queue(&self) -> Option<&str> {
        self.topology.consume_from.as_deref()
    }

    /// How many messages it holds. The broker gives 0 for a quorum queue that is slow to answer or
    /// has no leader; [`Self::list`] waits for such a queue.
    pub async fn count(&self) -> Result<u32, Error> {
        let scan = self.scan().await?;
        let count = scan.remaining.unwrap_or(0);
        scan.finish().await.map(|()| count)
    }

    /// The oldest messages, up to `limit`. They stay in the queue.
    ///
    /// A quorum queue counts a listing as a delivery, and may have a limit on those. So every
    /// eleventh listing replaces the messages with copies, which needs a subscriber's permissions.
    pub async fn list(&self, limit: u32) -> Result<Vec<FailedMessage>, Error> {
        let (mut scan, mut messages) = (self.scan().await?, Vec::new());
        // A quorum queue may put what is returned at the back, so only taking all keeps its order.
        let mut all = false;
        while all || messages.len() < limit as usize {
            let Some(fetched) = scan.take().await? else { break };
            all |= scan.is_quorum(&fetched);
            messages.extend((messages.len() < limit as usize).then(|| fetched.message.clone()));
            scan.leave(fetched).await?;
        }
        scan.finish().await?;
        Ok(messages)
    }

    /// Moves the messages that are in the failure queue now back to the route's queue, and to no
    /// other queue. Their count of attempts is reset. Returns how many were moved; an error loses
    /// no message. A message that is too large to copy is logged and stays. On an ordered route,
    /// the messages that were held behind a redriven message are handled after it.
    pub async fn redrive(&self) -> Result<u32, Error> {
        self.redrive_if(|_| true).await
    }

    /// As [`Self::redrive`], for the messages that `wanted` picks.
    pub async fn redrive_if(
        &self,
        mut wanted: impl FnMut(&FailedMessage) -> bool,
    ) -> Result<u32, Error> {
        let (mut scan, mut moved) = (self.scan().await?, 0);
        let mut outcome = Ok(());
        while let Some(fetched) = scan.take().await? {
            // After an error a quorum queue's order is kept, as in a listing, by taking the rest.
            if outcome.is_ok() && wanted(&fetched.message) {
                outcome = scan.redrive(fetched).await.map(|is_moved| moved += u32::from(is_moved));
            } else if outcome.is_ok() || scan.is_quorum(&fetched) {
                scan.leave(fetched).await?;
            } else {
                break;
            }
        }
        outcome.and(scan.finish().await).map(|()| moved)
    }

    /// Drops every message, and says how many there were. Messages that are held behind a failed
    /// message are released, even if another tool has already removed the failed message.
    pub async fn purge(&self) -> Result<u32, Error> {
        self.scan().await?.purge().await
    }

    async fn scan(&self) -> Result<Scan<'_>, Error> {
        Scan::start(&self.broker, &self.topology).await
    }
}
