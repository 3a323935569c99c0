//! Raw BSON straight to JSON, and the bodies of the MassTransit and CloudEvents envelopes.
//!
//! ```
//! use bson::{DateTime, rawdoc};
//! use dispatcher_encoding::{JsonStyle, to_json};
//!
//! let document = rawdoc! { "total": 5.0, "at": DateTime::from_millis(1) };
//!
//! let node = to_json(&document, JsonStyle::Node)?;
//! assert_eq!(node, br#"{"total":5,"at":"1970-01-01T00:00:00.001Z"}"#);
//!
//! let extended = to_json(&document, JsonStyle::Extended)?;
//! assert_eq!(extended, br#"{"total":5.0,"at":{"$date":"1970-01-01T00:00:00.001Z"}}"#);
//! # Ok::<(), dispatcher_encoding::Error>(())
//! ```

#[doc(hidden)]
pub mod envelope;
mod json;
#[doc(hidden)]
pub mod raw;

pub use json::{JsonStyle, MAX_DEPTH, to_json};
#[doc(hidden)]
pub use json::{LostValues, NumberLong, lost_values, to_body, write_extended, write_json};

/// Why a document has no JSON form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It has more than [`MAX_DEPTH`] levels.
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    /// The bytes break the BSON grammar in the way that the text says.
    #[error("it is not valid BSON: {0}")]
    Malformed(&'static str),
}
