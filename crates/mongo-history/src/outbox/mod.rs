//! An outbox: its live source, the scan of its stored documents, and their deletion.

mod deleter;
mod election;
mod query;
mod records;
mod scan;
mod source;

pub use deleter::MongoDeleter;
pub(crate) use scan::{OutboxScan, Selection};
pub use source::OutboxSource;
