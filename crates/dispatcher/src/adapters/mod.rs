//! The adapters that a feed's config chooses, among those that were compiled in.

mod features;
mod publisher;
mod source;
mod state;
mod store;
mod stored;

pub(crate) use features::{KEYS_OF_CHANGES, KEYS_OF_EVERY_BUILD};
pub use publisher::features;
pub(crate) use publisher::{AnyPublisherConfig, PublisherCheck, PublisherName};
pub(crate) use source::{AnySource, AnySourceConfig, Records, WatchMode};
pub(crate) use state::{CentralState, RESERVED_DATABASES, StateKeys};
pub(crate) use store::{AnyStore, AnyStoreConfig, Command};
pub use stored::StoredCheckpoint;
