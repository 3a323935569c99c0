//! How a handler or a middleware says that a message is not done.

use std::{any::Any, error::Error, fmt, time::Duration};

use dispatcher_core::Fault;

use crate::{BoxError, redact};

/// Why a message was not handled, and what should become of it.
///
/// `?` turns any error into a retryable failure.
///
/// ```
/// use dispatcher_bus::Failure;
///
/// fn save(amount: &str) -> Result<(), Failure> {
///     let amount: u32 = amount.parse().map_err(Failure::permanent)?;
///     std::fs::write("amount", amount.to_string())?;
///     Ok(())
/// }
/// assert!(save("plenty").unwrap_err().is_permanent());
/// ```
pub struct Failure {
    pub(crate) action: Action,
    /// The event that reports it if it is final.
    pub(crate) kind: EventKind,
    error: BoxError,
    reason: Option<String>,
}

/// The kind of an [`Event`](crate::Event).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// An attempt failed, and another will follow.
    Retry,
    /// The handler failed for good, or the body cannot be decoded.
    UnhandledError,
    /// No handler takes the message's type.
    UnhandledEvent,
    /// A middleware failed for good.
    UnhandledMiddlewareError,
}

impl EventKind {
    /// The name in logs, which is also magicbus's, such as `unhandled-error`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::UnhandledError => "unhandled-error",
            Self::UnhandledEvent => "unhandled-event",
            Self::UnhandledMiddlewareError => "unhandled-middleware-error",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Retry,
    Fail,
    Requeue,
    Reject,
}

impl Failure {
    /// The message is tried again after a delay, as often as its [`Retry`](crate::Retry) allows.
    pub fn retryable(error: impl Into<BoxError>) -> Self {
        Self::new(Action::Retry, error.into())
    }

    /// The message goes to the failure queue with no further attempt.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self::new(Action::Fail, error.into())
    }

    /// Nacks the message, so that the broker delivers it again at once. It counts as no attempt.
    /// A message with an ordering key keeps its place instead, and runs after the first retry delay.
    pub fn requeue() -> Self {
        Self::new(Action::Requeue, "requeued".into())
    }

    /// The message goes to the failure queue. This is not treated as an error, so no failure is
    /// logged and no [`Event`](crate::Event) is sent.
    pub fn reject() -> Self {
        Self::new(Action::Reject, "rejected".into())
    }

    /// Sets the text for the log and the failure queue, for an error whose own text quotes the
    /// payload. [`Self::downcast_ref`] still finds the error.
    #[must_use]
    pub fn with_reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Whether the message gets no further attempt.
    pub fn is_permanent(&self) -> bool {
        matches!(self.action, Action::Fail | Action::Reject)
    }

    /// Whether the message gets another attempt, if its [`Retry`](crate::Retry) allows one.
    pub fn is_retryable(&self) -> bool {
        self.action == Action::Retry
    }

    /// The same failure, with no further attempt.
    #[must_use]
    pub fn into_permanent(self) -> Self {
        Self { action: Action::Fail, ..self }
    }

    /// For middleware: attributes this failure to the handler. If it is final, it is reported as
    /// [`EventKind::UnhandledError`] and not as a middleware error.
    #[must_use]
    pub fn blame_handler(self) -> Self {
        self.reported_as(EventKind::UnhandledError)
    }

    /// The error, or the first of its sources, that is an `E`.
    pub fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        self.chain().find_map(|error| error.downcast_ref())
    }

    /// Turns the failure into a standard error with the same text. A `Failure` cannot be one itself,
    /// because `?` converts every standard error into a `Failure`.
    ///
    /// The original error is the source, unless [`Self::with_reason`] has hidden its text.
    ///
    /// ```
    /// use dispatcher_bus::{BoxError, Failure, Message};
    ///
    /// fn total(message: &Message) -> Result<u64, BoxError> {
    ///     message.data().map_err(Failure::into_error)
    /// }
    ///
    /// let error = Failure::permanent(std::fmt::Error).into_error();
    /// assert!(error.source().is_some_and(|source| source.is::<std::fmt::Error>()));
    ///
    /// let error = Failure::permanent("card 4000").with_reason("a bad card").into_error();
    /// assert_eq!(Failure::from(error).to_string(), "a bad card");
    /// ```
    pub fn into_error(self) -> BoxError {
        let fault = Fault::transient(self.to_string());
        Box::new(if self.reason.is_some() { fault } else { fault.with_source(self.error) })
    }

    pub(crate) fn panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self::permanent(format!("panicked: {}", text.unwrap_or("with no message")))
    }

    pub(crate) fn timed_out(limit: Duration) -> Self {
        Self::retryable(format!("the handler did not finish in {limit:?}")).blame_handler()
    }

    pub(crate) fn reported_as(self, kind: EventKind) -> Self {
        Self { kind, ..self }
    }

    /// A failure's text, in at most `limit` bytes.
    pub(crate) fn cut(text: &str, limit: usize) -> String {
        if text.len() <= limit {
            return text.to_owned();
        }
        let mark = if limit >= '…'.len_utf8() { "…" } else { "" };
        [&text[..text.floor_char_boundary(limit - mark.len())], mark].concat()
    }

    /// A failure counts as the middleware's until a handler's wrapper says otherwise.
    fn new(action: Action, error: BoxError) -> Self {
        Self { action, kind: EventKind::UnhandledMiddlewareError, error, reason: None }
    }

    fn chain(&self) -> impl Iterator<Item = &(dyn Error + 'static)> {
        let first: &(dyn Error + 'static) = &*self.error;
        std::iter::successors(Some(first), |&error| error.source()).take(32)
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::retryable(error)
    }
}

/// The error, and each source that it does not quote. A JSON error is given without its value.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(reason) = &self.reason {
            return f.write_str(reason);
        }
        let mut text = self.error.to_string();
        // A fault has left out of its text whatever its source may quote of a document.
        let sources =
            self.chain().take_while(|error| !error.is::<Fault>()).filter_map(Error::source);
        for source in sources.map(ToString::to_string) {
            if !text.contains(&source) {
                text = format!("{text}: {source}");
            }
        }
        if let Some(error) = self.downcast_ref::<serde_json::Error>() {
            text = text.replace(&error.to_string(), &redact::describe(error));
        }
        f.write_str(&text)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.action)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_ends_at_a_fault_and_does_not_quote_its_source() {
        let fault = Fault::transient("cannot save").with_source("duplicate key: card 4000");
        assert_eq!(Failure::from(fault.clone()).to_string(), "cannot save");
        let wrapped = crate::Error::middleware(fault.into());
        assert!(!Failure::from(wrapped).to_string().contains("4000"));
    }

    #[test]
    fn a_reason_is_the_same_after_conversion_to_a_standard_error() {
        let failure = Failure::from(serde_json::from_str::<u8>("4000").unwrap_err());
        assert_eq!(Failure::from(failure.into_error()).to_string(), "invalid value, expected u8");
    }
}
