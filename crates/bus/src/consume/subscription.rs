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

    /// Whether it has no [outage](Self::outage).
    pub fn is_consuming(&self) -> bool {
        self.outage().is_none()
    }

    /// Whether it is ordered, and waits for the queue's present consumer to end.
    pub fn is_standby(&self) -> bool {
        self.status.borrow().is_standby
    }

    /// Why it may be missing messages: a lost connection, a deleted queue or exchange, or a
    /// [stall](crate::ErrorKind::Stalled). A copy that stands by has no outage.
    pub fn outage(&self) -> Option<Error> {
        let status = self.status.borrow();
        status.outage.as_ref().or(status.stall.as_ref()).cloned()
    }

    /// Waits until it has come back from a loss that no earlier call has reported, as a listener
    /// would in order to ask for what it missed. It is `false` once the subscription has stopped.
    pub async fn resumed(&mut self) -> bool {
        let seen = self.resumptions_seen;
        let status = self.status.wait_for(|status| status.resumptions > seen).await;
        status.map(|status| self.resumptions_seen = status.resumptions).is_ok()
    }

    /// Stops taking messages and lets the running handlers finish. What was received and not
    /// started goes back to the queue. It can be repeated. A handler would wait for itself, so
    /// from one, spawn the call.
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
