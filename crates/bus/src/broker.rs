//! An application's place on the bus, and its shutdown.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::timeout;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    Binder, Connector, Error, ErrorKind, FailedMessages, Publisher, Route, RoutePattern,
    consume::readers::Readers,
    publish::{Courier, Outbox, Parcel},
    route,
};

/// One application's place on the bus. Clones share it.
///
/// It keeps one connection for publishing and two for each subscription, so that a blocked
/// publisher holds up no ack, and it brings each back after a loss. It shuts down by itself when
/// it and all its publishers and subscriptions have been dropped.
#[derive(Clone)]
pub struct Broker {
    pub(crate) core: Arc<Core>,
    _last: Arc<DropGuard>,
}

/// The options of a [`Broker`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BrokerBuilder {
    connector: Connector,
    sender: Arc<Sender>,
    publish_timeout: Duration,
    drain_timeout: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Sender {
    pub(crate) domain: String,
    pub(crate) app: String,
}

/// What background tasks hold, which unlike a `Broker` does not keep the bus running.
pub(crate) struct Core {
    pub(crate) connector: Connector,
    pub(crate) sender: Arc<Sender>,
    publish_timeout: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) outbox: Arc<Outbox>,
    pub(crate) binder: Binder,
    pub(crate) readers: Readers,
    pub(crate) subscriptions: TaskTracker,
    publishes: TaskTracker,
    pub(crate) stopping: CancellationToken,
    stopped: CancellationToken,
}

impl Broker {
    /// Connects with the default options. `domain` and `app` start the names of the routes.
    pub async fn connect(uri: &str, domain: &str, app: &str) -> Result<Self, Error> {
        Self::builder(Connector::from_uri(uri)?, domain, app).connect().await
    }

    /// For a cluster, TLS, a URI in a file, or other time limits.
    pub fn builder(connector: Connector, domain: &str, app: &str) -> BrokerBuilder {
        BrokerBuilder {
            connector,
            sender: Arc::new(Sender { domain: domain.to_owned(), app: app.to_owned() }),
            publish_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(25),
        }
    }

    /// A publisher on the exchange `<domain>.<app>.publish`. For others, see
    /// [`Publisher::builder`].
    pub async fn publisher(&self) -> Result<Publisher, Error> {
        Publisher::builder().start(self).await
    }

    /// A binder whose bindings this broker restores along with its own exchanges and queues.
    pub fn binder(&self) -> &Binder {
        &self.core.binder
    }

    /// The failure queue of a route, which may be another application's.
    pub fn failed(&self, route: &Route) -> FailedMessages {
        FailedMessages::new(self.clone(), route.topology())
    }

    /// Drops the messages that wait in a route's queue, and says how many there were.
    pub async fn purge(&self, route: &Route) -> Result<u32, Error> {
        let mut link = self.core.binder.admin_link();
        let purged = route::purge(link.get().await?, route.topology().inbox()?).await?;
        link.close().await;
        Ok(purged)
    }

    /// Whether the publishing connection is up.
    pub fn is_connected(&self) -> bool {
        self.core.outbox.outage().is_none()
    }

    /// Stops taking messages, lets running handlers and publishes finish, and closes every
    /// connection. What was received and not started goes back to its queue. It can be repeated.
    /// A handler would wait for itself, so from one, spawn the call.
    pub async fn shutdown(&self) {
        self.core.stopping.cancel();
        self.core.stopped.cancelled().await;
    }
}

impl BrokerBuilder {
    /// How long a publish waits for its confirm, through any outage. The default is 30 s.
    pub fn publish_timeout(self, publish_timeout: Duration) -> Self {
        Self { publish_timeout, ..self }
    }

    /// How long a stop waits for handlers and publishes before it cancels them. The default is
    /// 25 s. A cancelled handler's message is delivered again.
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// Makes the first connection. Unlike later ones, it is tried once.
    pub async fn connect(self) -> Result<Broker, Error> {
        let Self { connector, sender, publish_timeout, drain_timeout } = self;
        if sender.domain.is_empty() || sender.app.is_empty() {
            return Err(Error::config("the domain and the app must not be empty"));
        }
        let name = format!("{}.{}", sender.domain, sender.app);
        let binder = Binder::named(connector.clone(), format!("{name} (declaring)"));
        let name = format!("{name} (publishing)");
        let outbox = Arc::new(Outbox::default());
        let courier =
            Courier::open(connector.clone(), name, binder.clone(), outbox.clone()).await?;
        let core = Arc::new(Core {
            connector,
            sender,
            publish_timeout,
            drain_timeout,
            outbox,
            binder,
            readers: Readers::default(),
            subscriptions: TaskTracker::new(),
            publishes: TaskTracker::new(),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        let broker =
            Broker { core: core.clone(), _last: Arc::new(core.stopping.clone().drop_guard()) };
        tokio::spawn(async move {
            let _stopped = core.stopped.clone().drop_guard();
            courier.run_until(core.drained()).await;
        });
        Ok(broker)
    }
}

impl Sender {
    pub(crate) fn offline() -> Arc<Self> {
        Arc::new(Self { domain: "test".to_owned(), app: "test".to_owned() })
    }
}

impl Core {
    /// Lets a call of the application begin. A shutdown waits until the token is dropped.
    pub(crate) fn admit(&self) -> Result<TaskTrackerToken, Error> {
        let token = self.publishes.token();
        if self.publishes.is_closed() { Err(Error::closed()) } else { Ok(token) }
    }

    /// Publishes within the time limit.
    pub(crate) async fn publish(&self, parcel: Parcel) -> Result<(), Error> {
        self.in_time(self.outbox.send(parcel)).await
    }

    /// Publishes a copy of a received message within the time limit.
    pub(crate) async fn publish_copy(&self, parcel: Parcel) -> Result<(), Error> {
        self.in_time(self.outbox.send_copy(parcel)).await
    }

    async fn in_time(&self, send: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        if let Ok(answer) = timeout(self.publish_timeout, send).await {
            return answer;
        }
        let late = format!("the broker did not confirm the message in {:?}", self.publish_timeout);
        Err(match self.outbox.outage() {
            Some(cause) => Error::new(ErrorKind::Timeout, format!("{late}: {cause}")),
            None => Error::new(ErrorKind::Timeout, late)
                .with_fix("check the broker for a memory or disk alarm"),
        })
    }

    pub(crate) fn route(&self, name: &str, pattern: Arc<dyn RoutePattern>) -> Route {
        Route::new(&self.sender.domain, &self.sender.app, name, pattern)
    }

    /// Handlers may publish until they end, so publishing stops second.
    async fn drained(&self) {
        self.stopping.cancelled().await;
        let started = tokio::time::Instant::now();
        self.subscriptions.close();
        self.subscriptions.wait().await;
        self.publishes.close();
        let left = self.drain_timeout.saturating_sub(started.elapsed());
        let _ = timeout(left, self.publishes.wait()).await;
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Core { sender, connector, .. } = &*self.core;
        write!(f, "Broker({}.{} at {connector})", sender.domain, sender.app)
    }
}
