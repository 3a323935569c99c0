//! Publishes a dispatcher's messages to RabbitMQ, with pipelined confirms.
//!
//! ```
//! use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
//!
//! let broker = Connector::from_uri("amqp://dispatcher:secret@localhost/events")?;
//! let publisher = AmqpPublisher::new(broker, "tw.commits.exchange").exchange_type("fanout");
//! # Ok::<(), dispatcher_core::Fault>(())
//! ```
//!
//! The feature `tls`, on by default, adds `amqps://`.

mod attachment;
mod check;
mod config;
mod exchange_type;
mod fault;
mod pool;
mod properties;
mod publisher;
mod session;
mod stalled;
mod target;

pub use config::AmqpConfig;
pub use dispatcher_amqp_link::{Connector, Tls};
pub use publisher::AmqpPublisher;
pub use target::{Probe, TargetState};
