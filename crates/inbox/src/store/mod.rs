//! A work queue in one collection.

mod admin;
mod append;
mod complete;
mod fetch;
mod handle;
mod message;
mod schema;
mod settle;
#[cfg(feature = "opentelemetry")]
mod trace;
mod wait;
mod watcher;

pub use self::admin::Stats;
pub use self::append::Appended;
pub use self::handle::MessageStore;
pub use self::message::{Claim, StoredMessage};
