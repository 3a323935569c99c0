//! The work that the engine gives out, and the answers that it takes back.

use std::sync::Arc;
use std::time::Duration;

use bson::Timestamp;

use crate::reply::Row;
use crate::{Failure, Find};

/// How many sequence numbers are set aside in the registry at a time.
pub const SEQUENCE_BLOCK: i64 = 1000;

/// A query to run once. [`Engine::finished`](super::Engine::finished) answers it.
#[derive(Debug)]
pub struct Run {
    /// What to read.
    pub find: Arc<Find>,
    /// The read must see everything up to this time or, without one, up to the present.
    pub after: Option<Timestamp>,
    /// How long the last run of this query took.
    pub last_took: Duration,
    pub(super) group: GroupId,
}

/// How a [`Run`] ended.
#[derive(Debug)]
pub enum Outcome {
    /// The whole result.
    Rows(Vec<Row>),
    /// The read had no snapshot, so an update of any indexed field may have hidden a document.
    RowsWithoutSnapshot(Vec<Row>),
    /// The query failed, and will fail until the data changes.
    Failed(Failure),
    /// It failed for a reason that may pass without a write.
    FailedTemporarily(Failure),
    /// The server was unavailable, which says nothing about the query.
    Interrupted,
}

/// Work for one query's clients.
#[derive(Debug)]
pub enum Outgoing {
    /// Publish this under the ticket's routing key, and answer with `Engine::settled`.
    Reply {
        /// Names the reply.
        ticket: Ticket,
        /// The reply as JSON.
        body: Vec<u8>,
    },
    /// Store that these numbers may have been used, and answer with `Engine::reserved`.
    Reserve {
        /// The routing key of the query.
        key: Arc<str>,
        /// The highest reserved sequence number.
        up_to: i64,
    },
}

/// Names one reply.
#[derive(Debug)]
pub struct Ticket {
    /// The routing key to publish it with.
    pub key: Arc<str>,
    pub(super) number: u64,
}

/// A query's sequence numbers.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// No reply so far has had a higher sequence number than this.
    pub last: i64,
    /// The highest sequence number that the registry has reserved for replies.
    pub reserved: i64,
}

pub(super) type GroupId = u64;
pub(super) type Answer = Arc<Result<Vec<Row>, Failure>>;

/// `first`, doubled for each failure after the first, up to `longest`.
pub(super) fn backoff(first: Duration, longest: Duration, failures: u32) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(longest)
}
