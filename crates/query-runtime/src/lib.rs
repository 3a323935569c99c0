//! Continuous queries over RabbitMQ: a [`Client`], and the service that `queryd` runs.
//!
//! ```
//! use bson::doc;
//! use dispatcher_query_runtime::{Client, Connector, Query};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new(Connector::from_uri("amqp://localhost")?);
//! let query = Query::new("open-orders", "shop", "orders").filter(doc! { "status": "open" });
//! let mut results = client.watch(query);
//! while let Some(result) = results.next().await {
//!     match result {
//!         Ok(orders) => println!("{} open orders", orders.len()),
//!         Err(error) => eprintln!("{error}"),
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A program that only watches can leave out the default feature `service`, and with it the
//! MongoDB driver. The feature `tls` adds `amqps://`.

mod amqp;
mod client;
mod login;
#[cfg(feature = "service")]
pub mod service;
mod topology;

pub use client::{Client, Error, Watch};
pub use dispatcher_amqp_link::{Connector, Tls};
pub use dispatcher_core::Fault;
pub use dispatcher_query::{Code, Count, Failure, Mode, Query};
pub use topology::Topology;
