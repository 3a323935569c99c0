//! Connecting to MongoDB: URIs, secrets and error classes.
//!
//! A [`MongoLink`] is what the sources and the store are built from. Its clones share one
//! connection pool. The other items are the parts that the MongoDB adapters share.
//!
//! ```
//! use dispatcher_mongo_link::MongoLink;
//!
//! # fn main() -> Result<(), dispatcher_core::Fault> {
//! let link = MongoLink::from_uri("mongodb://app:secret@localhost/?replicaSet=rs0")?;
//! assert!(!format!("{link:?}").contains("secret"));
//! # Ok(())
//! # }
//! ```

mod activity;
mod batch;
mod blocking;
mod busy;
mod cause;
#[cfg(feature = "config")]
mod check;
mod cleanup;
pub mod codes;
mod command;
#[cfg(feature = "config")]
mod config;
mod cursor;
mod deployment;
mod error;
mod follow;
mod last_event;
mod link;
mod majority;
mod managed;
mod monitor;
mod namespace;
mod notifier;
mod number;
mod oplog;
mod permanent;
mod plan;
mod privileges;
mod product;
mod receiving;
mod timeout;
mod tls;
mod uri;
mod uri_options;
mod uri_rules;
mod write_index;
mod write_reply;
mod write_watcher;

pub use batch::Batch;
pub use command::first_batch;
pub use cursor::Cursor;
pub use deployment::Deployment;
pub use error::{LinkError, error_code};
pub use last_event::LastEvent;
pub use link::{MongoLink, durable_database};
pub use monitor::CollectionMonitor;
pub use namespace::NamespaceKind;
pub use number::whole_number;
pub use oplog::oplog_operations;
pub use plan::Plan;
pub use privileges::{Privilege, Privileges};
pub use write_index::{Scope, Writes};
pub use write_reply::check_write_errors;
pub use write_watcher::WriteWatcher;
