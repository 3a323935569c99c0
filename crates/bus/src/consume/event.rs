//! What observers are told.

use crate::{EventKind, Failure, Message};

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
