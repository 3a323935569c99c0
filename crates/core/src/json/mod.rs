//! Raw BSON straight to JSON, in one pass.
//!
//! ```
//! use dispatcher_core::bson::{DateTime, rawdoc};
//! use dispatcher_core::json::{JsonStyle, to_json};
//!
//! let document = rawdoc! { "total": 5.0, "at": DateTime::from_millis(1) };
//!
//! let node = to_json(&document, JsonStyle::Node)?;
//! assert_eq!(node, br#"{"total":5,"at":"1970-01-01T00:00:00.001Z"}"#);
//!
//! let extended = to_json(&document, JsonStyle::Extended)?;
//! assert_eq!(extended, br#"{"total":5.0,"at":{"$date":"1970-01-01T00:00:00.001Z"}}"#);
//! # Ok::<(), dispatcher_core::raw::Error>(())
//! ```

mod extended;
mod lost;
mod node;
pub(crate) mod output;
mod writer;

pub use self::extended::NumberLong;
pub use self::lost::{LostValues, lost_values};
pub use self::writer::{JsonStyle, to_body, to_json, write_extended, write_json};
