//! The logic of reliable delivery, with no I/O, no clock and no random numbers.
//!
//! Each part can be used alone, with any runtime or with none:
//!
//! | To | Use |
//! |---|---|
//! | Read a stored commit | [`Commit`] |
//! | Find the position that is safe to save | [`Tracker`] |
//! | Keep a checkpoint that later releases can open | [`ResumeState`] |
//! | Let one of several instances work | [`LeaseKeeper`] |
//! | Share feeds evenly between instances | [`balance`] |
//! | Write BSON as JSON, or in an envelope | [`json`], [`envelope`] |
//! | Drive a whole feed from a loop of your own | [`machine`] |
//!
//! `examples/exporter.rs` exports commits to files with nothing but this crate.
//!
//! The four ports are [`Source`], [`Encoder`], [`Publisher`] and [`Store`]. The crate `dispatcher`
//! runs a feed from one of each, and takes a [`Deleter`] for an outbox that cleans itself. A store
//! can be this small:
//!
//! ```
//! use dispatcher_core::{Fault, ResumeState, Store};
//!
//! struct InMemory(Option<ResumeState>);
//!
//! impl Store for InMemory {
//!     async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
//!         Ok(self.0.clone())
//!     }
//!
//!     async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
//!         self.0 = Some(state.clone());
//!         Ok(())
//!     }
//! }
//! ```

mod backoff;
pub mod balance;
mod commit;
mod control;
mod document_id;
pub mod envelope;
mod fault;
mod halt;
mod history;
pub mod id;
pub mod json;
mod lease;
pub mod machine;
mod message;
mod outbox;
mod pointer;
mod ports;
mod position;
pub mod publishing;
pub mod raw;
mod recovery;
mod resume;
mod sequence;
mod settings;
mod snapshot;
mod status;
mod survey;
mod time;
mod tracker;

pub use backoff::Backoff;
pub use bson;
pub use bytes;
pub use commit::{Commit, CommitEvent, StreamId, StreamKey, token_floor, token_time};
pub use control::{Control, Report};
pub use document_id::DocumentId;
pub use fault::{Fault, FaultClass};
pub use halt::Halt;
pub use history::{CollectionId, History, LastCommit, Shard, StorageOrder};
pub use lease::{LeaseKeeper, LeaseRequest, Ownership};
pub use message::{CorrelationId, Header, HeaderValue, Message, Record, RecordRef};
pub use outbox::OutboxFields;
pub use pointer::{Pointer, PointerError};
pub use ports::{Deleter, Encoder, Entry, Outcome, Publisher, Source, Store, Tag};
pub use position::{Point, Position};
pub use recovery::Beginning;
pub use resume::{Progress, Replay, ResumeState, Scan, Version};
pub use sequence::{AppendLog, Numbered, Placement, Producer, Stamp};
pub use settings::{OnPoison, OnUnroutable, Ordering, RecordKind, Settings, Start};
pub use snapshot::{
    CollectionSnapshot, DatabaseSnapshot, SnapshotProgress, SnapshotRequest, Snapshots,
};
pub use status::{Event, Histogram, Phase, Status};
pub use survey::{Coverage, Gap, RECENT, Stored, Survey};
pub use time::{ClusterTime, Uptime};
pub use tracker::{RecordId, Tracker};
pub use uuid;
