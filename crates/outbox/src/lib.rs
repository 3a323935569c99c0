//! Adds events to an outbox collection in the caller's MongoDB transaction, for dispatcherd to
//! publish. An event is published if and only if its transaction commits.
//!
//! ```no_run
//! use dispatcher_outbox::{Event, Outbox};
//! use mongodb::bson::doc;
//!
//! # async fn example() -> mongodb::error::Result<()> {
//! let client = mongodb::Client::with_uri_str("mongodb://localhost").await?;
//! let shop = client.database("shop");
//! let (orders, outbox) = (shop.collection("orders"), Outbox::new(&shop));
//!
//! let mut session = client.start_session().await?;
//! session
//!     .start_transaction()
//!     .and_run2(async |session| {
//!         let order = doc! { "_id": "order-7", "total": 30 };
//!         orders.insert_one(order.clone()).session(&mut *session).await?;
//!         outbox.emit(session, Event::new("order", "order-7", "order.placed", &order)).await?;
//!         Ok(())
//!     })
//!     .await?;
//! # Ok(())
//! # }
//! ```
//!
//! In a handler of `dispatcher-inbox`, pass `transaction.session()` to [`Outbox::emit`].
//!
//! The feature `opentelemetry`, off by default, stores the current span's trace with each event.

mod error;
mod event;
mod outbox;
mod payload;

pub use error::{Error, ErrorKind};
pub use event::Event;
/// The driver whose sessions [`Outbox::emit`] takes.
pub use mongodb;
pub use outbox::Outbox;
