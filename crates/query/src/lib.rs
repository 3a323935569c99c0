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
//!
//! A service checks each [`request`] against a [`Policy`], and drives the [`engine`].

mod budget;
mod change;
pub mod engine;
mod extended_json;
mod failure;
mod find;
mod matching;
mod policy;
mod query;
pub mod reply;
pub mod request;
mod rows;
mod view;

pub use budget::{QueryBudget, QueryCost};
pub use change::Change;
pub use failure::{Code, Failure};
pub use find::{Find, Namespace};
pub use policy::{Limits, Pattern, PatternError, Policy};
pub use query::{Mode, Query};
pub use rows::Rows;
pub use view::{Count, Step, View};
