//! How a middleware that knows more than the handler changes what a failure means.

use crate::{EventKind, Failure, failure::Action};

impl Failure {
    /// Whether the message gets another attempt, if its [`Retry`](crate::Retry) allows one.
    pub fn is_retryable(&self) -> bool {
        self.action == Action::Retry
    }

    /// The same failure, with no further attempt.
    #[must_use]
    pub fn into_permanent(mut self) -> Self {
        self.action = Action::Fail;
        self
    }

    /// Reports a failure that a middleware has found as the handler's own, and so as
    /// [`EventKind::UnhandledError`] if it is final.
    #[must_use]
    pub fn blame_handler(self) -> Self {
        self.reported_as(EventKind::UnhandledError)
    }
}
