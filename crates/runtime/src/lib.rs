//! Runs a feed: reads a [`Source`](dispatcher_core::Source), publishes each document at least once
//! and in stream order, and keeps its place in a [`Store`](dispatcher_core::Store).
//!
//! ```
//! use dispatcher_core::{Event, Fault, Publisher, Source, Store};
//! use dispatcher_runtime::Dispatcher;
//! use dispatcher_runtime::encode::Commits;
//!
//! async fn run(source: impl Source, publisher: impl Publisher, store: impl Store) -> Result<(), Fault> {
//!     let dispatcher = Dispatcher::new(source, publisher, store, Commits::new("shop", "commits"));
//!     let mut events = dispatcher.handle().events();
//!     tokio::spawn(async move {
//!         while let Some(event) = events.next().await {
//!             if let Ok(Event::Dispatched(commit)) = event {
//!                 println!("dispatched {}", commit.id);
//!             }
//!         }
//!     });
//!     dispatcher.run().await
//! }
//! ```

mod budget;
mod dispatcher;
pub mod encode;
mod handle;
mod key_wait;
mod log;
mod workers;

pub use budget::Budget;
pub use dispatcher::Dispatcher;
pub use dispatcher_io::stop_signal;
pub use handle::{EventStream, Handle, Missed};
