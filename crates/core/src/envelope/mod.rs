//! The envelopes that dispatcherd and the bus both write.
//!
//! ```
//! use dispatcher_core::envelope::cloudevents::Head;
//!
//! let head = Head { id: "1", source: "/shop", event_type: "order.paid", ..Head::default() };
//! assert!(head.wrap(b"{}").ends_with(br#""data":{}}"#));
//! ```

pub mod cloudevents;
pub mod masstransit;
mod members;

/// The content type of a magicbus message, whose body is the payload alone.
pub const MAGICBUS_CONTENT_TYPE: &str = "application/prs.magicbus+json";
