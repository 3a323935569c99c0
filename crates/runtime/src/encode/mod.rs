//! Turns a source's documents into messages.
//!
//! ```
//! use bson::rawdoc;
//! use dispatcher_runtime::encode::{Commits, Encoder};
//!
//! let mut commits = Commits::new("shop", "commits").routing_key("{aggregateType}.{streamId}".parse()?);
//! let commit = rawdoc! { "id": "c1", "streamId": 42, "events": [{ "type": "order.paid" }] };
//!
//! let messages = commits.encode(&commit).messages?;
//! assert_eq!(messages[0].id, "c1");
//! assert_eq!(messages[0].routing_key, "order.42");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod body;
mod changes;
mod commits;
mod envelope;
mod events;
mod headers;
mod outbox;
mod poison;
mod template;

pub use dispatcher_core::Encoder;

pub use self::changes::Changes;
pub use self::commits::Commits;
pub use self::envelope::Envelope;
pub use self::events::Events;
pub use self::headers::{HeaderError, Headers};
pub use self::outbox::Outbox;
pub use self::template::{Template, TemplateError};
