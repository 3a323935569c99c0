//! Scans of an event store's commits and of an outbox's documents, each stream or key in order.
//!
//! Both MongoDB sources use these scans to replay. [`HistorySource`] offers one as a source of its
//! own, to publish old commits again:
//!
//! ```
//! use bson::DateTime;
//! use dispatcher_mongo_history::HistorySource;
//! use dispatcher_mongo_link::MongoLink;
//!
//! let link = MongoLink::from_uri("mongodb://localhost")?;
//! let source = HistorySource::new(&link, "shop", "tw_master_commits")
//!     .since(DateTime::parse_rfc3339_str("2026-01-01T00:00:00Z")?)
//!     .stream("order-17");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod advice;
mod backdated;
mod catalog;
mod collection;
mod commit;
mod commit_source;
mod cursor;
mod hints;
mod index;
mod later_writes;
mod layout;
mod live;
mod lookup;
mod no_match;
mod order;
mod outbox;
mod outbox_order;
mod scan;
mod scanner;
mod shape;
mod since_boundary;
mod source;
mod span;
mod stream_filter;
mod survey;

pub use commit_source::CommitSource;
pub use hints::{LACKS_INDEX, check_indexes};
pub use layout::collection_warnings;
pub use lookup::IdLookup;
pub use outbox::{MongoDeleter, OutboxSource};
pub use outbox_order::{OutboxConcerns, check_outbox};
pub use shape::{Shape, newest_document};
pub use source::HistorySource;
