//! The rules of continuous queries: what may be asked, when a query runs, and what is sent.
//!
//! Nothing here reads a clock or does I/O; `dispatcher-query-runtime` does that. A program with an
//! AMQP connection of its own needs only a [`Query`] to register and a [`View`] for the replies.
//!
//! ```
//! use bson::doc;
//! use dispatcher_query::{Query, Step, View};
//!
//! let query = Query::new("open-orders", "shop", "orders").filter(doc! { "status": "open" });
//! let request = query.to_json();
//!
//! let mut view = View::default();
//! let reply = br#"{"kind":"results","name":"open-orders","sequence":1,"documents":[{"_id":7}]}"#;
//! assert_eq!(view.apply(reply), Step::Changed);
//! assert_eq!(view.documents(), [doc! { "_id": 7 }]);
//! ```

mod change;
#[doc(hidden)]
pub mod engine;
mod failure;
mod fields;
mod find;
mod policy;
mod query;
#[doc(hidden)]
pub mod reply;
#[doc(hidden)]
pub mod request;
mod view;

pub use failure::{Code, Failure};
pub use policy::{Limits, Pattern, PatternError};
pub use query::{Mode, Query};
pub use view::{Step, View};
#[doc(hidden)]
pub use {
    change::Change,
    find::{Find, Namespace},
    policy::Policy,
};
