//! Feeds from MongoDB to RabbitMQ, as one library. `dispatcherd` is a thin program over it.
//!
//! [`Feeds`] reads the daemon's config, runs its feeds, and has the operations behind its commands:
//!
//! ```no_run
//! # async fn example() -> Result<(), dispatcher::Fault> {
//! let feeds = dispatcher::Feeds::from_file("dispatcher.toml")?;
//! for finding in feeds.check().await? {
//!     println!("{:?} {}: {}", finding.result, finding.check, finding.detail);
//! }
//! feeds.start()?.run_until(dispatcher::stop_signal()?).await
//! # }
//! ```
//!
//! To join adapters yourself, see [`Dispatcher`]. The core, the runtime and the adapters are all
//! exported here, the adapters by the same Cargo features as `dispatcherd` has.

// A build without one of the default adapters leaves some of what they need unused.
#![cfg_attr(
    not(all(feature = "changestream", feature = "amqp", feature = "store-mongo")),
    allow(dead_code, unreachable_code, unused_imports, unused_mut, unused_variables)
)]

mod adapters;
mod backlog;
mod check;
mod checkpoint;
mod conflicts;
mod connections;
mod control;
mod discovery;
mod encoder;
#[cfg(feature = "amqp")]
mod failed;
mod feed;
mod feeds;
mod fleet;
mod index_wait;
mod keys;
mod lookup;
mod outbox_keys;
mod overview;
mod pattern;
mod proposal;
#[cfg(feature = "store-mongo")]
mod quarantine;
mod replay;
mod requests;
mod resend;
mod resolve;
mod selection;
mod snapshot;
mod status;
mod trace;

pub use adapters::{StoredCheckpoint, features};
pub use checkpoint::{Reset, describe};
#[cfg(feature = "amqp")]
pub use dispatcher_adapter_amqp::{AmqpPublisher, Connector, Tls};
#[cfg(feature = "changestream")]
pub use dispatcher_adapter_mongo_changestream::{
    ChangeOptions, ChangeStreamSource, FieldList, Filter, FullDocument, OnHistoryLost, Operation,
    Patterns,
};
#[cfg(feature = "oplog")]
pub use dispatcher_adapter_mongo_oplog::OplogSource;
#[cfg(feature = "stream")]
pub use dispatcher_adapter_rabbitmq_stream::StreamPublisher;
#[cfg(all(feature = "stream", not(feature = "amqp")))]
pub use dispatcher_adapter_rabbitmq_stream::{Connector, Tls};
#[cfg(feature = "stdout")]
pub use dispatcher_adapter_stdout::StdoutPublisher;
#[cfg(feature = "amqp")]
pub use dispatcher_bus::FailedMessage;
pub use dispatcher_config as config;
pub use dispatcher_core::*;
pub use dispatcher_mongo_history::{HistorySource, MongoDeleter};
pub use dispatcher_mongo_link::MongoLink;
pub use dispatcher_runtime::*;
#[cfg(feature = "store-file")]
pub use dispatcher_store_file::FileStore;
#[cfg(feature = "store-mongo")]
pub use dispatcher_store_mongo::{MongoStore, Quarantined};
#[cfg(feature = "amqp")]
pub use failed::{FailedRedrive, FailureQueue};
pub use feed::Feed;
pub use feeds::Feeds;
pub use fleet::{Fleet, Running};
pub use mongodb;
pub use overview::FeedOverview;
pub use proposal::Proposal;
#[cfg(feature = "store-mongo")]
pub use quarantine::{Redrive, RedriveResult};
pub use replay::{JobRun, PreviewedMessage, ReplayPreview, ReplayReport, ReplayRequest};
pub use status::FeedStatus;
pub use trace::{Passed, Trace, TracedRecord};
