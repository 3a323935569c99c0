//! Connects to RabbitMQ: URIs, TLS, timeouts, confirms and liveness.
//!
//! This is a support crate. Its users configure a [`Connector`] and hand it to a publisher or a
//! bus, both of which re-export it. Those crates make requests on a [`Link`], and publish through a
//! [`Publisher`], which reconnects by itself, or through a [`PublishLink`] or a bare
//! [`ConfirmLink`], which do not.
//!
//! ```
//! use std::time::Duration;
//! use dispatcher_amqp_link::Connector;
//!
//! let cluster = Connector::from_uris(["amqp://app:p%40ss@one/orders", "amqp://app:p%40ss@two/orders"])?
//!     .heartbeat(Duration::from_secs(5));
//! assert_eq!(cluster.to_string(), "amqp://app@one:5672/orders, amqp://app@two:5672/orders");
//! # Ok::<(), dispatcher_amqp_link::Error>(())
//! ```

#[cfg(feature = "config")]
mod config;
mod confirm;
mod connect_failure;
mod connection_limit;
mod connector;
mod correlation;
mod endpoint;
mod error;
mod file;
mod ledger;
mod limits;
mod link;
mod listener;
mod options;
mod permissions;
mod protocol;
mod publish_link;
mod publisher;
mod queue;
mod relay;
mod repair;
mod stream_node;
mod tls;
mod uris;
mod write_buffer;

pub use confirm::{ConfirmLink, Publication};
pub use connector::Connector;
pub use correlation::CorrelationIds;
pub use error::{Error, ErrorKind};
pub use ledger::Confirm;
pub use limits::{header_frame_size, set_header, short};
pub use link::Link;
pub use listener::Liveness;
pub use permissions::Permission;
pub use publish_link::PublishLink;
pub use publisher::{Confirmation, Declare, Publisher};
pub use queue::{Delivery, QueueCounts};
pub use relay::Stream as Socket;
pub use repair::ORIGINAL_PROPERTIES;
pub use stream_node::StreamNode;
pub use tls::Tls;
