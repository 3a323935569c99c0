//! Watching and reloading a running instance from outside.

use std::fmt;
use std::sync::Arc;

use dispatcher_config::Config;
use dispatcher_core::{Fault, Status};

use super::shared::Shared;

/// Watches and reloads the feeds of a [`Running`](crate::Running), from any task.
#[derive(Clone)]
pub struct Fleet(pub(super) Arc<Shared>);

impl Fleet {
    /// Each feed's name and status, sorted by name. A feed that another instance runs is on standby.
    pub fn statuses(&self) -> Vec<(String, Status)> {
        self.0.slots().statuses()
    }

    /// Whether it has yet to learn from the central state which feeds there are.
    pub fn is_starting(&self) -> bool {
        self.0.slots().is_starting
    }

    /// What keeps this instance from doing its work, whatever single feeds do. Each is a fixed text
    /// that is safe to show without authentication.
    pub async fn problems(&self) -> Vec<&'static str> {
        self.0.problems().await
    }

    /// Starts the new feeds of `config`, stops the removed ones, and restarts the changed and the
    /// halted ones. It returns the keys that differ from those at the start and need a restart.
    ///
    /// Call it within a Tokio runtime.
    ///
    /// # Errors
    ///
    /// The config is wrong, and nothing has changed.
    pub fn reload(&self, config: &Config) -> Result<Vec<String>, Fault> {
        let (feeds, ignored) = self.0.config().reloaded(config)?;
        feeds.validate_publishers()?;
        // With central state, the next round makes the feeds.
        if feeds.context.state.is_none() {
            self.0.set_feeds(&feeds.feeds, true);
            self.0.watch_writes(&feeds.feeds, None);
        }
        self.0.set_config(feeds);
        Ok(ignored)
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").finish_non_exhaustive()
    }
}
