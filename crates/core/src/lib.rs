//! The delivery rules as a pure state machine, and the ports that adapters implement.
//!
//! Nothing here reads a clock, draws a random number or does I/O. To run a feed, hand a
//! [`Source`], a [`Publisher`] and a [`Store`] to `dispatcher-runtime`. A store can be this small:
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
mod fault;
mod history;
#[doc(hidden)]
pub mod machine;
mod message;
mod ports;
mod position;
mod recovery;
mod resume;
mod settings;
mod status;

pub use backoff::Backoff;
pub use bson;
pub use fault::{Fault, FaultClass};
pub use history::{CollectionId, DocumentId, History, LastCommit, Shard};
pub use message::{HeaderValue, Message, Record, RecordRef};
pub use ports::{Entry, Outcome, Ownership, Publisher, Source, Store, Tag};
pub use position::{ClusterTime, Point, Position, token_floor, token_time};
pub use recovery::{Beginning, Coverage, Gap, RECENT, Stored, Survey};
pub use resume::{Progress, Replay, ResumeState, Scan, ScanCursor, Version};
pub use settings::{OnPoison, OnUnroutable, Ordering, Settings, Start};
pub use status::{Event, Histogram, Phase, Status};
pub use uuid;
