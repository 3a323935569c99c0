//! A [`Publisher`](dispatcher_core::Publisher) that writes each message as one line of JSON.
//!
//! A message counts as confirmed once its line is flushed. What the reader of a pipe does with it
//! after that is beyond the feed's guarantee.
//!
//! ```
//! use dispatcher_adapter_stdout::StdoutPublisher;
//! use dispatcher_core::{Message, Outcome, Publisher, Tag};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), dispatcher_core::Fault> {
//! let mut publisher = StdoutPublisher::new().feed("acme");
//! publisher.connect().await?;
//! publisher.publish(Tag(1), &Message::new("c1", b"{}".to_vec())).await?;
//! assert_eq!(publisher.outcomes().await?, [(Tag(1), Outcome::Confirmed)]);
//! # Ok(())
//! # }
//! ```

mod config;
mod publisher;

pub use config::StdoutConfig;
pub use publisher::StdoutPublisher;
