//! What a broker shares with its background tasks.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    Binder, Connector, Error, ErrorKind, Route, RoutePattern,
    consume::readers::Readers,
    outgoing::Sender,
    publish::{Outbound, PublishConnection},
};

/// Unlike a `Broker`, this does not keep the bus running.
pub(crate) struct BrokerState {
    pub(crate) connector: Connector,
    pub(crate) sender: Arc<Sender>,
    pub(crate) publish_timeout: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) connection: PublishConnection,
    pub(crate) binder: Binder,
    pub(crate) readers: Readers,
    pub(crate) subscriptions: TaskTracker,
    pub(crate) publishes: TaskTracker,
    pub(crate) stopping: CancellationToken,
    pub(crate) stopped: CancellationToken,
}

impl BrokerState {
    /// Lets a call of the application begin. A shutdown waits until the token is dropped.
    pub(crate) fn begin_call(&self) -> Result<TaskTrackerToken, Error> {
        let token = self.publishes.token();
        if self.publishes.is_closed() { Err(Error::closed()) } else { Ok(token) }
    }

    /// Publishes within the time limit.
    pub(crate) async fn publish(&self, outbound: Outbound) -> Result<(), Error> {
        self.in_time(self.connection.send(outbound)).await
    }

    /// Publishes a copy of a received message within the time limit.
    pub(crate) async fn publish_copy(&self, outbound: Outbound) -> Result<(), Error> {
        self.in_time(self.connection.send_copy(outbound)).await
    }

    async fn in_time(&self, send: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        if let Ok(answer) = timeout(self.publish_timeout, send).await {
            return answer;
        }
        let late = format!("the broker did not confirm the message in {:?}", self.publish_timeout);
        Err(match self.connection.publisher.outage() {
            Some(cause) => Error::new(ErrorKind::Timeout, format!("{late}: {cause}")),
            None => Error::new(ErrorKind::Timeout, late)
                .with_fix("check the broker for a memory or disk alarm"),
        })
    }

    pub(crate) fn route(&self, name: &str, pattern: Arc<dyn RoutePattern>) -> Route {
        Route::new(&self.sender.domain, &self.sender.app, name, pattern)
    }

    /// Waits for a stop and carries it out. Handlers may publish until they end, so publishing
    /// stops second.
    pub(crate) async fn shut_down_when_asked(self: Arc<Self>) {
        let _stopped = self.stopped.clone().drop_guard();
        self.stopping.cancelled().await;
        let started = tokio::time::Instant::now();
        self.subscriptions.close();
        self.subscriptions.wait().await;
        self.publishes.close();
        let left = self.drain_timeout.saturating_sub(started.elapsed());
        let _ = timeout(left, self.publishes.wait()).await;
        self.connection.publisher.close().await;
    }
}
