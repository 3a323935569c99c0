//! The service: it keeps the registry, follows the changes, runs the queries and sends the replies.
//!
//! ```
//! use dispatcher_query_runtime::Connector;
//! use dispatcher_query_runtime::service::{MongoLink, Service};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let mongo = MongoLink::from_uri("mongodb://localhost/?replicaSet=rs0")?;
//! let broker = Connector::from_uri("amqp://localhost")?;
//! let service = Service::new(mongo, broker).allow("shop.*".parse()?);
//! let handle = service.handle();
//! let running = tokio::spawn(service.run());
//!
//! handle.stop();
//! running.await??;
//! # Ok(())
//! # }
//! ```

mod batch;
mod catalog;
mod changes;
mod check;
mod commands;
mod embedded;
mod engine;
mod entry;
mod feeds;
mod fenced;
mod handle;
mod installation;
mod leader;
mod lease;
mod lookups;
mod maintenance;
mod read;
mod registrar;
mod registry;
mod replies;
mod requests;
mod runs;
mod session;
mod setup;
mod subscriptions;

use std::sync::Arc;
use std::time::Duration;

use dispatcher_amqp_link::Connector;
pub use dispatcher_config::{Finding, Verdict};
pub use dispatcher_core::Phase;
use dispatcher_core::{Fault, Settings};
pub use dispatcher_mongo_link::MongoLink;
use dispatcher_query::Policy;
pub use dispatcher_query::{Limits, Pattern, PatternError};

pub use self::commands::Removal;
pub use self::handle::{Handle, Status};
pub use self::registry::{Registration, Registry, Statistics};
use self::setup::Setup;
use crate::Topology;

/// One instance. Any number can share a registry and a virtual host, and one of them is active.
/// A service that would share only one of the two with another is refused.
#[must_use = "a service does nothing until it is run"]
#[derive(Debug)]
pub struct Service(Setup);

impl Service {
    /// A service that allows no namespace yet. Pass a MongoDB link that has not been used yet, so
    /// that the service can set the size of its connection pool.
    pub fn new(mongo: impl Into<MongoLink>, broker: Connector) -> Self {
        let connections = runs::MAX_RUNS + lookups::MAX_LOOKUPS + 2 * feeds::MAX_DATABASES + 8;
        Self(Setup {
            mongo: mongo.into().pool_size(connections as u32),
            broker,
            topology: Topology::default(),
            registry: Registry::default(),
            policy: Policy {
                reserved: Registry::default().namespaces().into(),
                ..Policy::default()
            },
            has_own_feed: true,
            lease_ttl: Settings::default().lease_ttl,
            handle: Handle::new(),
        })
    }

    /// Lets clients query these namespaces too.
    pub fn allow(mut self, pattern: Pattern) -> Self {
        self.0.policy.allowed.push(pattern);
        self
    }

    /// Replaces the limits.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.0.policy.limits = limits;
        self
    }

    /// Uses other names for the exchanges and queues.
    pub fn topology(mut self, topology: Topology) -> Self {
        self.0.topology = topology;
        self
    }

    /// Stores the registered queries in another database or collection.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.0.policy.reserved = registry.namespaces().into();
        self.0.registry = registry;
        self
    }

    /// Opens no change stream, since another program publishes the changes. Every query then also
    /// runs once a minute, in case that program has stopped.
    pub fn external_feed(mut self) -> Self {
        self.0.has_own_feed = false;
        self
    }

    /// How long the other instances wait before they take over from an active one that has died.
    /// The default is 6 s, and the minimum is 100 ms.
    pub fn lease_ttl(mut self, ttl: Duration) -> Self {
        self.0.lease_ttl = ttl.clamp(Duration::from_millis(100), Duration::from_secs(24 * 3600));
        self
    }

    /// A handle to watch and stop the service.
    pub fn handle(&self) -> Handle {
        self.0.handle.clone()
    }

    /// Tests the servers, the privileges, the allowed namespaces, the registry and the exchanges.
    /// It changes nothing, so it may run beside an active instance. The checks that need a server
    /// which cannot be used are left out.
    pub async fn check(&self) -> Vec<Finding> {
        Box::pin(check::check(&self.0)).await
    }

    /// Serves on the current Tokio runtime until it is stopped.
    ///
    /// # Errors
    ///
    /// A fault that only an operator can fix. Outages are retried for ever.
    pub async fn run(self) -> Result<(), Fault> {
        let setup = Arc::new(self.0);
        let result = leader::serve(&setup).await;
        let phase = if result.is_ok() { Phase::Stopped } else { Phase::Halted };
        setup.handle.enter(phase, result.clone().err());
        result
    }
}
