//! Declares each destination before its first message on a connection.

use std::{borrow::Borrow, num::NonZeroUsize, sync::Arc, time::Duration};

use amqprs::BasicProperties;
use dispatcher_amqp_link::{Declare, Publication};
use lru::LruCache;
use tokio::time::{Instant, sleep};

use crate::{Binder, Error, Topology};

const CACHED_DESTINATIONS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// How long a failed declare is cached at least before it is tried again. A slow failure is cached
/// for longer, because every message waits while a declare runs.
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Declarer {
    binder: Binder,
    /// When each destination was declared, or until when its failure is cached.
    declared: LruCache<String, (Instant, Result<(), Error>)>,
    /// A broker that has just come back gets one more try, with the messages' order kept. After
    /// that, a destination that cannot be declared must not hold up the others.
    may_retry: bool,
}

/// A message that is ready to be sent.
#[derive(Clone)]
pub(crate) struct Outbound {
    pub(crate) message: Publication,
    /// Declared before the first message to this exchange on each connection.
    pub(crate) topology: Arc<Topology>,
    /// Whether `topology` holds the message's queue, so that a returned message can be sent again
    /// after another declare.
    pub(crate) has_queue: bool,
    /// A declare from before this time does not count.
    pub(crate) declared_after: Option<Instant>,
}

impl Outbound {
    /// A message for the one queue that `key` leads to from a route's retry exchange.
    pub(crate) fn for_route_queue(
        exchange: String,
        key: &str,
        topology: Arc<Topology>,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Self {
        let routing_key = key.to_owned();
        let message = Publication { exchange, routing_key, mandatory: true, properties, body };
        Self { message, topology, has_queue: true, declared_after: None }
    }
}

impl Borrow<Publication> for Outbound {
    fn borrow(&self) -> &Publication {
        &self.message
    }
}

impl Declarer {
    pub(crate) fn new(binder: Binder) -> Self {
        Self { binder, declared: LruCache::new(CACHED_DESTINATIONS), may_retry: true }
    }
}

impl Declare for Declarer {
    type Message = Outbound;
    type Error = Error;

    async fn declare(&mut self, outbound: &Outbound) -> Result<(), Error> {
        let Outbound { message, topology, has_queue, declared_after } = outbound;
        let Publication { exchange, routing_key, .. } = message;
        // Each key of a retry exchange leads to a queue of its own, by a binding of its own.
        let key = if *has_queue { &format!("{exchange}\n{routing_key}") } else { exchange };
        match self.declared.get(key) {
            _ if topology.is_empty() => return Ok(()),
            Some((at, Ok(()))) if Some(*at) >= *declared_after => return Ok(()),
            Some((until, Err(error))) if Instant::now() < *until => return Err(error.clone()),
            _ => {}
        }
        loop {
            let started = Instant::now();
            let outcome = Box::pin(self.binder.restore(topology, exchange)).await;
            let cached_for = match &outcome {
                Ok(()) => Duration::ZERO,
                Err(error) if error.is_transient() && std::mem::take(&mut self.may_retry) => {
                    tracing::warn!(%error, "publishing waits, because an exchange or queue \
                        cannot be declared; trying once more");
                    sleep(RETRY_DELAY).await;
                    continue;
                }
                Err(_) => RETRY_DELAY.max(4 * started.elapsed()),
            };
            self.declared.put(key.clone(), (Instant::now() + cached_for, outcome.clone()));
            return outcome;
        }
    }

    fn reset(&mut self) {
        self.declared.clear();
        self.may_retry = true;
    }
}
