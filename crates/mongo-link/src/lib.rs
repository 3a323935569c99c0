//! Connecting to MongoDB: URIs, secrets and error classes.
//!
//! A [`MongoLink`] is what the sources and the store are built from. Its clones share one
//! connection pool.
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

mod bell;
#[cfg(feature = "config")]
mod config;
mod cursor;
mod deployment;
mod error;
mod link;
mod majority;
mod oplog;
mod patience;
mod plan;
mod privileges;
mod uri;

#[doc(hidden)]
pub use cursor::{Batch, Cursor};
#[doc(hidden)]
pub use deployment::Deployment;
pub use error::LinkError;
pub use link::MongoLink;
#[doc(hidden)]
pub use plan::Plan;
pub use privileges::{Privilege, Privileges};
