//! Indexed scans of a tapeworm collection's stored commits, each stream in order.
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
mod no_match;
mod order;
mod scan;
mod scanner;
mod source;
mod span;
mod stream_filter;
mod survey;

pub use commit_source::CommitSource;
pub use hints::check_indexes;
pub use layout::collection_warnings;
pub use source::HistorySource;
