//! Keeps verifying a followed name for as long as no collection is known to have it.

use std::time::{Duration, Instant};

use dispatcher_core::Fault;

use crate::{MongoLink, NamespaceKind};

/// Verifies a source's collection when the source opens, and again while it may be missing.
///
/// Neither a change stream nor the oplog filter tells a source that a view or a time series
/// collection has taken a name that was free.
#[derive(Debug)]
pub struct CollectionMonitor {
    link: MongoLink,
    database: String,
    collection: String,
    is_missing: bool,
    checks: Schedule,
    /// `None` if it logs nothing.
    warnings: Option<Schedule>,
}

/// Is due at once, and then after waits that double.
#[derive(Debug)]
struct Schedule {
    due: Instant,
    wait: Duration,
    longest_wait: Duration,
}

impl CollectionMonitor {
    /// It asks the server nothing yet.
    pub fn new(link: &MongoLink, database: &str, collection: &str) -> Self {
        Self {
            link: link.clone(),
            database: database.to_owned(),
            collection: collection.to_owned(),
            is_missing: false,
            checks: Schedule::of_checks(),
            warnings: Some(Schedule::new(Duration::from_secs(10), Duration::from_secs(900))),
        }
    }

    /// Stops the warnings about a missing collection.
    pub fn silence(&mut self) {
        self.warnings = None;
    }

    /// Whether the collection was missing when it was last verified.
    pub fn is_missing(&self) -> bool {
        self.is_missing
    }

    /// Fails as [`MongoLink::require_collection`] does, and now and then warns of a missing collection.
    pub async fn verify(&mut self) -> Result<(), Fault> {
        let Self { link, database, collection, .. } = self;
        let kind = link.require_collection(database, collection).await?;
        self.is_missing = kind == NamespaceKind::Missing;
        if self.is_missing
            && self.warnings.as_mut().is_some_and(Schedule::take_turn)
            && let Some(warning) = link.missing_collection(database, collection).await
        {
            tracing::warn!("{warning}");
        }
        Ok(())
    }

    /// Call this before each read. `exists` says that the source knows of a collection, and so will
    /// hear of its end; otherwise the name is verified again, at least every 30 s.
    pub async fn poll(&mut self, exists: bool) -> Result<(), Fault> {
        if exists {
            (self.is_missing, self.checks) = (false, Schedule::of_checks());
        } else if self.checks.take_turn() {
            self.verify().await?;
        }
        Ok(())
    }
}

impl Schedule {
    fn new(wait: Duration, longest_wait: Duration) -> Self {
        Self { due: Instant::now(), wait, longest_wait }
    }

    fn of_checks() -> Self {
        Self::new(Duration::from_secs(1), Duration::from_secs(30))
    }

    fn take_turn(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.due;
        if is_due {
            (self.due, self.wait) = (now + self.wait, self.longest_wait.min(2 * self.wait));
        }
        is_due
    }
}
