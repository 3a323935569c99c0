//! Why a query has no results.

use serde::{Deserialize, Serialize};

/// A message may quote a request, which can be of any size.
const MAX_MESSAGE_BYTES: usize = 600;

/// The content of an `error` reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Failure {
    /// The kind of failure, for programs.
    pub code: Code,
    /// The cause and the remedy, for people.
    pub message: String,
    /// On the wire, so that a client understands the codes of later releases.
    refused: bool,
}

/// The `code` of an `error` reply, where it is spelt in `snake_case`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request is not JSON, or a field is missing, unknown or malformed.
    InvalidRequest,
    /// The request is longer than the limit.
    RequestTooLarge,
    /// The request is nested deeper than the limit.
    RequestTooDeep,
    /// The namespace may not be queried.
    NamespaceNotAllowed,
    /// The query runs JavaScript, or its result could change without a write.
    OperatorNotAllowed,
    /// The namespace is a view or a time series.
    NotACollection,
    /// No more queries can be registered.
    TooManyQueries,
    /// The name belongs to another user's query.
    NotOwner,
    /// Different queries were asked for under one name, with no reply key.
    NameConflict,
    /// MongoDB could not run the query.
    QueryFailed,
    /// The query ran for longer than the limit.
    QueryTimedOut,
    /// The result is larger than the limit.
    ResultTooLarge,
    /// With this result, all results together would be larger than their limit.
    MemoryLimitReached,
    /// The database's changes cannot be read.
    FeedFailed,
    /// A code of a later release.
    #[serde(other)]
    Unknown,
}

impl Failure {
    /// Whether the request was turned down. After any other error the query is still served, and
    /// sends results once it works.
    pub fn is_refusal(&self) -> bool {
        self.refused
    }

    /// A failure whose message is cut to 600 bytes. The code decides whether it is a refusal.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        use Code::*;
        let has_run = matches!(
            code,
            QueryFailed | QueryTimedOut | ResultTooLarge | MemoryLimitReached | FeedFailed
        );
        Self { code, message, refused: !has_run && code != Unknown }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidRequest, message)
    }
}
