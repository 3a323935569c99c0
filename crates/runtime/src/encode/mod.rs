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
mod events;
mod names;
mod poison;
mod template;

use bson::RawDocument;
pub use dispatcher_core::HeaderValue;
use dispatcher_core::Record;
pub use dispatcher_encoding::JsonStyle;

pub use self::changes::Changes;
pub use self::commits::Commits;
pub use self::events::{Envelope, Events};
pub use self::template::{Template, TemplateError};

/// Makes the messages for one document.
pub trait Encoder: Send + 'static {
    /// The same document always gives the same ids. One that can never be published gives a
    /// record whose `messages` is the reason.
    fn encode(&mut self, document: &RawDocument) -> Record;
}

impl<E: Encoder + ?Sized> Encoder for Box<E> {
    fn encode(&mut self, document: &RawDocument) -> Record {
        (**self).encode(document)
    }
}
