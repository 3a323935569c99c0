//! Which exchanges and queues a route stands for.

mod admin_link;
mod auxiliary;
mod binding;
mod declare;
mod deletion_detector;
mod patterns;
mod topology;

use std::{fmt, sync::Arc};

pub(crate) use admin_link::AdminLink;
pub(crate) use auxiliary::{DUE, FAILED, HELD};
pub use binding::Binding;
pub(crate) use binding::{Bind, Target};
pub(crate) use declare::{answered_consumers, consumers, purge};
pub(crate) use deletion_detector::DeletionDetector;
pub use patterns::{ExistingPattern, ListenerPattern, PublisherPattern, WorkerPattern};
pub use topology::{Exchange, Queue, RoutePattern, Topology};

/// One end of a binding, which may belong to another application.
#[derive(Clone)]
#[must_use]
pub struct Route {
    app: String,
    name: String,
    pattern: Arc<dyn RoutePattern>,
}

impl Route {
    /// The exchange of an application's default publisher: `<domain>.<app>.publish`.
    pub fn publisher(domain: &str, app: &str) -> Self {
        Self::new(domain, app, "publish", Arc::new(PublisherPattern::new()))
    }

    /// The queue of an application's default subscriber: `<domain>.<app>.subscribe`.
    pub fn subscriber(domain: &str, app: &str) -> Self {
        Self::new(domain, app, "subscribe", Arc::new(WorkerPattern::new()))
    }

    /// The queue of an application's default consumer: `<domain>.<app>.receive`.
    pub fn consumer(domain: &str, app: &str) -> Self {
        Self::subscriber(domain, app).named("receive")
    }

    /// An exchange that exists already, such as dispatcherd's.
    pub fn exchange(name: impl Into<String>) -> Self {
        Self::of(ExistingPattern::exchange(name))
    }

    /// A queue that exists already.
    pub fn queue(name: impl Into<String>) -> Self {
        Self::of(ExistingPattern::queue(name))
    }

    /// Replaces the last part of the route's name.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Replaces the pattern. It must be the one that the route's owner uses.
    pub fn pattern(self, pattern: impl RoutePattern) -> Self {
        Self { pattern: Arc::new(pattern), ..self }
    }

    pub(crate) fn new(domain: &str, app: &str, name: &str, pattern: Arc<dyn RoutePattern>) -> Self {
        Self { app: format!("{domain}.{app}"), name: name.to_owned(), pattern }
    }

    /// For a pattern that brings its own names.
    pub(crate) fn of(pattern: impl RoutePattern) -> Self {
        Self::new("", "", "", Arc::new(pattern))
    }

    pub(crate) fn topology(&self) -> Topology {
        self.pattern.topology(&self.full_name())
    }

    pub(crate) fn full_name(&self) -> String {
        format!("{}.{}", self.app, self.name)
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Topology { publish_to, consume_from, .. } = self.topology();
        f.debug_struct("Route")
            .field("exchange", &publish_to)
            .field("queue", &consume_from)
            .finish()
    }
}
