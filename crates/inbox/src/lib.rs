//! A durable MongoDB message store, and exactly-once effects for consumers.
//!
//! [`Receipts`] applies a broker's deliveries once each, however often they arrive.
//! [`MessageStore`] is a work queue with fenced claims, and [`Checkpoints`] holds each consumer's
//! position. All three need a replica set.
//!
//! ```no_run
//! use dispatcher_inbox::Receipts;
//! use mongodb::bson::{Document, doc};
//!
//! # async fn example(message_id: &str) -> Result<(), Box<dyn std::error::Error>> {
//! let client = mongodb::Client::with_uri_str("mongodb://localhost").await?;
//! let receipts = Receipts::new(client, "shop", "receipts");
//!
//! // The write and a receipt for the message are stored together, or not at all.
//! receipts
//!     .once("totals", message_id, async |mut transaction| {
//!         let totals = transaction.collection::<Document>("totals");
//!         let add = totals.update_one(doc! { "_id": "orders" }, doc! { "$inc": { "count": 1 } });
//!         add.upsert(true).session(transaction.session()).await?;
//!         Ok(())
//!     })
//!     .await?;
//! # Ok(())
//! # }
//! ```
//!
//! An effect can run several times, so it must not publish a message itself. To send one, pass
//! `transaction.session()` to `Outbox::emit` of the crate `dispatcher-outbox`.
//!
//! The feature `bus`, on by default, adds `Receipts::middleware` for `dispatcher-bus`. The feature
//! `opentelemetry`, off by default, continues a message's trace in its effect.

mod access;
mod attempts;
mod catalog;
mod checkpoints;
mod collection;
mod error;
mod fingerprint;
mod id;
mod indexes;
mod layout;
mod limits;
#[cfg(feature = "bus")]
mod middleware;
#[cfg(feature = "bus")]
mod offsets;
mod receipt;
mod receipts;
#[cfg(feature = "bus")]
mod refusal;
mod session;
mod sharding;
mod store;
mod throttle;
mod transaction;

pub use checkpoints::{Checkpoint, Checkpoints};
pub use collection::{NeedsSession, TransactionCollection};
pub use dispatcher_core::Fault;
pub use dispatcher_mongo_link::MongoLink;
pub use error::{EffectError, Error, ErrorKind};
pub use id::SequenceId;
pub use limits::{MAX_BATCH, MAX_NAME_BYTES, MAX_PAYLOAD_BYTES};
#[cfg(feature = "bus")]
pub use middleware::Once;
/// The driver whose sessions and collections an effect works with.
pub use mongodb;
pub use receipts::{Outcome, Receipts};
pub use store::{Appended, Claim, MessageStore, Stats, StoredMessage};
pub use transaction::Transaction;

/// The version of the messages and checkpoints that this crate writes.
const FORMAT: i32 = 1;
