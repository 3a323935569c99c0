//! The work that the engine gives out, and the answers that it takes back.

use std::sync::Arc;
use std::time::Duration;

use bson::{Document, Timestamp};

use crate::matching::QueryId;
use crate::{Code, Failure, Find, Namespace, Rows};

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
    /// The number of rows in the last result and the bytes of their JSON, or zeros.
    pub last_size: (usize, usize),
    pub(super) group: GroupId,
    /// The number of the last change before it.
    pub(super) last_change: u64,
}

/// A read that decides which queries run.
#[derive(Debug)]
pub enum Lookup {
    /// [`Engine::collation_found`](super::Engine::collation_found) answers it.
    Collation(CollationLookup),
    /// [`Engine::documents_found`](super::Engine::documents_found) answers it.
    Documents(DocumentLookup),
}

/// Asks whether a collection exists with no default collation.
#[derive(Debug)]
pub struct CollationLookup {
    /// The collection.
    pub namespace: Namespace,
    pub(super) number: u64,
}

/// Asks for documents that have changed.
#[derive(Debug)]
pub struct DocumentLookup {
    /// The collection to read.
    pub namespace: Namespace,
    /// The filter of a `find`.
    pub filter: Document,
    /// Its projection.
    pub projection: Document,
    /// The read must see everything up to this time, and only what a majority has.
    pub after: Option<Timestamp>,
    pub(super) number: u64,
}

/// What a query has cost. Identical queries have the same figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The runs that have ended.
    pub runs: u64,
    /// When the last of them ended, and how long it took.
    pub last_run: Option<(Duration, Duration)>,
    /// The number of rows in the result and the bytes of their JSON, unless there is no result.
    pub size: Option<(usize, usize)>,
    /// Why it has no result, if it has failed.
    pub error: Option<Code>,
    /// Whether the values in a changed document can rule a run out.
    pub is_by_value: bool,
}

/// How a [`Run`] ended.
#[derive(Debug)]
pub enum Outcome {
    /// The whole result.
    Rows(Rows),
    /// The read had no snapshot, so an update of any indexed field may have hidden a document.
    RowsWithoutSnapshot(Rows),
    /// The query failed, and will fail until the data changes.
    Failed(Failure),
    /// It failed for a reason that may pass without a write.
    FailedTemporarily(Failure),
    /// The server was unavailable, which says nothing about the query. Its clients are told only if
    /// that lasts.
    Interrupted(Failure),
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

pub(super) type GroupId = QueryId;
pub(super) type Answer = Arc<Result<Rows, Failure>>;

/// `first`, doubled for each failure after the first, up to `longest`.
pub(super) fn backoff(first: Duration, longest: Duration, failures: u32) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(longest)
}
