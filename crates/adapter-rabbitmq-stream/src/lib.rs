//! Publishes a dispatcher's messages to a RabbitMQ stream or super stream: in source order, in
//! batches, and without duplicates after a crash.
//!
//! ```
//! use dispatcher_adapter_rabbitmq_stream::{Connector, StreamPublisher};
//!
//! let broker = Connector::from_stream_uris(["rabbitmq-stream://dispatcher:secret@localhost/events"])?;
//! let publisher = StreamPublisher::new(broker, "shop.commits").max_bytes(20_000_000_000);
//! # Ok::<(), dispatcher_core::Fault>(())
//! ```
//!
//! Requests are encoded by `rabbitmq-stream-protocol`, the codec of RabbitMQ's Rust
//! client. That client's connection is not used, because its TLS cannot trust the system's
//! certificate authorities, and a dropped client keeps its socket open.
//!
//! The feature `tls`, on by default, adds `rabbitmq-stream+tls://`.

mod check;
mod config;
mod connection;
mod destination;
mod fault;
mod frame;
mod leaders;
mod ledger;
mod login;
mod message;
mod publisher;
mod read_back;
mod session;

pub use config::StreamConfig;
pub use dispatcher_amqp_link::{Connector, Tls};
pub use publisher::StreamPublisher;
