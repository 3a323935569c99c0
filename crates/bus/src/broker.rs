//! An application's connections to the bus, and their shutdown.

use std::{fmt, sync::Arc, time::Duration};

use dispatcher_amqp_link::Publisher;
use dispatcher_core::publishing::Resend;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    Binder, Connector, Error, Route, consume::readers::Readers, outgoing::Sender,
    publish::Declarer, route, state::BrokerState,
};

/// One application's handle to the bus. Clones share it.
///
/// It keeps one connection for publishing and two for each subscription, so that a blocked
/// publisher holds up no ack, and it brings each back after a loss. It shuts down by itself when
/// it and all its publishers and subscriptions have been dropped.
#[derive(Clone)]
pub struct Broker {
    pub(crate) state: Arc<BrokerState>,
    _stop_on_drop: Arc<DropGuard>,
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

impl Broker {
    /// Connects with the default options. `domain` and `app` start the names of the routes.
    pub async fn connect(uri: &str, domain: &str, app: &str) -> Result<Self, Error> {
        Self::builder(Connector::from_uri(uri)?, domain, app).connect().await
    }

    /// Starts a builder. Use it for a cluster, TLS, a URI in a file, or other time limits.
    pub fn builder(connector: Connector, domain: &str, app: &str) -> BrokerBuilder {
        BrokerBuilder {
            connector,
            sender: Arc::new(Sender { domain: domain.to_owned(), app: app.to_owned() }),
            publish_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(25),
        }
    }

    /// A binder whose bindings this broker restores along with its own exchanges and queues.
    pub fn binder(&self) -> &Binder {
        &self.state.binder
    }

    /// Drops the messages that wait in a route's queue, and says how many there were.
    pub async fn purge(&self, route: &Route) -> Result<u32, Error> {
        let mut link = self.state.binder.admin_link();
        let purged = route::purge(link.get().await?, route.topology().consumed_queue()?).await?;
        link.close().await;
        Ok(purged)
    }

    /// Whether the publishing connection is up.
    pub fn is_connected(&self) -> bool {
        self.state.publisher.outage().is_none()
    }

    /// Stops taking messages, lets running handlers and publishes finish, and closes every
    /// connection. What was received and not started goes back to its queue. Calling it again is
    /// safe. Inside a handler, spawn the call instead of awaiting it, or the handler would wait for
    /// itself.
    pub async fn shutdown(&self) {
        self.state.stopping.cancel();
        self.state.stopped.cancelled().await;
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

    /// Makes the first connection. A failure here is returned; later connections are retried.
    pub async fn connect(self) -> Result<Broker, Error> {
        let Self { connector, sender, publish_timeout, drain_timeout } = self;
        if sender.domain.is_empty() || sender.app.is_empty() {
            return Err(Error::config("the domain and the app must not be empty").with_fix(
                "pass two names, such as \"shop\" and \"billing\"; \
                 exchange and queue names start with them",
            ));
        }
        let name = format!("{}.{}", sender.domain, sender.app);
        let binder = Binder::named(connector.clone(), format!("{name} (declaring)"));
        let name = format!("{name} (publishing)");
        let declarer = Declarer::new(binder.clone());
        let publisher = Publisher::open(&connector, &name, Resend::Always, declarer).await?;
        let state = Arc::new(BrokerState {
            connector,
            sender,
            publish_timeout,
            drain_timeout,
            publisher,
            refused_user_id: Default::default(),
            binder,
            readers: Readers::default(),
            handlers: Arc::default(),
            subscriptions: TaskTracker::new(),
            publishes: TaskTracker::new(),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        tokio::spawn(state.clone().shut_down_when_asked());
        Ok(Broker { _stop_on_drop: Arc::new(state.stopping.clone().drop_guard()), state })
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BrokerState { sender, connector, .. } = &*self.state;
        write!(f, "Broker({}.{} at {connector})", sender.domain, sender.app)
    }
}
