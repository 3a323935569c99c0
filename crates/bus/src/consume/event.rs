//! What observers are told.

use crate::{Failure, Message};

/// A retry, or a message that has failed for good. Each is reported once, and also logged.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// What happened.
    pub kind: EventKind,
    /// The message, with its data, types and attempt. An undecodable one has null data.
    pub message: &'a Message,
    /// Why it happened.
    pub error: &'a Failure,
}

/// The kind of an [`Event`].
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
