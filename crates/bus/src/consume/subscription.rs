//! The handle of a running subscriber or consumer.

use std::{fmt, sync::Arc};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{options::ConsumeOptions, pipeline::Pipeline, status::Status, supervisor::Supervisor};
use crate::{Broker, Error, FailedMessages, Route};

/// A running [`Subscriber`](crate::Subscriber) or [`Consumer`](crate::Consumer). Dropping this does
/// not stop it.
#[derive(Clone)]
pub struct Subscription {
    broker: Broker,
    route: Route,
    stopping: CancellationToken,
    status: watch::Receiver<Status>,
    resumptions_seen: u64,
}

impl Subscription {
    /// The route, for a [`Binder`](crate::Binder).
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The route's failure queue.
    pub fn failed(&self) -> FailedMessages {
        self.broker.failed(&self.route)
    }

    /// Whether the subscription has no [outage](Self::outage).
    pub fn is_consuming(&self) -> bool {
        self.outage().is_none()
    }

    /// Whether this is an ordered subscription that waits for the queue's current consumer to stop.
    pub fn is_standby(&self) -> bool {
        self.status.borrow().is_standby
    }

    /// Why the subscription may be missing messages: a lost connection, a deleted queue or
    /// exchange, or a [stall](crate::ErrorKind::Stalled). Standing by is not an outage.
    pub fn outage(&self) -> Option<Error> {
        self.status.borrow().problem()
    }

    /// Waits until the subscription has recovered from an outage that no earlier call has reported.
    /// A listener can use this to ask for the messages that it missed. Returns `false` once the
    /// subscription has stopped.
    pub async fn resumed(&mut self) -> bool {
        let seen = self.resumptions_seen;
        let status = self.status.wait_for(|status| status.resumptions > seen).await;
        status.map(|status| self.resumptions_seen = status.resumptions).is_ok()
    }

    /// Stops taking messages and lets the running handlers finish. What was received and not
    /// started goes back to the queue. Calling it again is safe. Inside a handler, spawn the call
    /// instead of awaiting it, or the handler would wait for itself.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let _ = self.status.clone().wait_for(|_| false).await;
    }

    pub(super) async fn start(
        broker: &Broker,
        consuming: ConsumeOptions,
        pipeline: Arc<Pipeline>,
    ) -> Result<Self, Error> {
        let state = &broker.state;
        let route = state.route(&consuming.route, consuming.pattern.clone());
        let stopping = state.stopping.child_token();
        let status = Supervisor::start(state, &route, consuming, pipeline, &stopping).await?;
        Ok(Self { broker: broker.clone(), route, stopping, status, resumptions_seen: 0 })
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscription").field(&self.route).finish()
    }
}
