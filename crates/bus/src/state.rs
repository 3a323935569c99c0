//! What a broker shares with its background tasks.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use dispatcher_amqp_link::Publisher;
use tokio::{sync::RwLock, time::timeout};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    Binder, Connector, Error, Route, RoutePattern, consume::readers::Readers, outgoing::Sender,
    publish::Declarer,
};

/// Unlike a `Broker`, this does not keep the bus running.
pub(crate) struct BrokerState {
    pub(crate) connector: Connector,
    pub(crate) sender: Arc<Sender>,
    pub(crate) publish_timeout: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) publisher: Publisher<Declarer>,
    /// A login that the broker did not accept as the `user_id` of a copy.
    pub(crate) refused_user_id: Mutex<Option<String>>,
    pub(crate) binder: Binder,
    pub(crate) readers: Readers,
    /// Running handlers share it. One that may have ended the process before takes it whole.
    pub(crate) handlers: Arc<RwLock<()>>,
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
        self.publisher.close().await;
    }
}
