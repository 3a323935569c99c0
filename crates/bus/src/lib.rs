//! A message bus on RabbitMQ that shares exchanges and queues with the Node package magicbus.
//!
//! ```no_run
//! use dispatcher_bus::{Broker, Route, Subscriber};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! struct OrderPlaced {
//!     order: u64,
//! }
//!
//! # async fn example() -> Result<(), dispatcher_bus::Error> {
//! let broker = Broker::connect("amqp://localhost", "shop", "orders").await?;
//!
//! Subscriber::new()
//!     .bind(Route::publisher("shop", "orders"), "order.*")
//!     .on("order.placed", async |placed: OrderPlaced, _| {
//!         println!("order {} was placed", placed.order);
//!         Ok(())
//!     })
//!     .start(&broker)
//!     .await?;
//!
//! let publisher = broker.publisher().await?;
//! publisher.publish("order.placed", &OrderPlaced { order: 7 }).await?;
//!
//! broker.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! A publish resolves when the broker has confirmed it. A message is acked when its handler
//! succeeds; after a [`Failure`] it is [retried](Retry), and in the end it waits in the
//! [failure queue](FailedMessages). Connections, topology and consumers come back by themselves
//! after any loss, so delivery is at least once.
//!
//! | To | Use |
//! |---|---|
//! | Publish events or send commands | [`Publisher`] |
//! | Handle messages by type | [`Subscriber`] |
//! | Handle all of a queue | [`Consumer`] |
//! | Handle one key's messages in order | [`Subscriber::order_by`] |
//! | Read a RabbitMQ stream | [`Stream`] |
//! | Read dispatcherd's commits | [`Tapeworm`] |
//! | Talk to other frameworks | [`MassTransit`], [`CloudEvents`], [`Envelope`] |
//! | Choose exchanges and queues | [`RoutePattern`], [`Binder`] |
//! | Stop cleanly at SIGTERM | [`stop_signal`] |
//! | Answer a health probe | [`Subscription::outage`] |
//! | Test handlers with no broker | [`testing`] |
//!
//! The feature `tls`, on by default, adds `amqps://`. The feature `opentelemetry`, off by default,
//! carries the current trace from a publisher to the handlers of its message. Each subscription
//! reports its counts and its handlers' time through the crate [`metrics`].

mod binder;
mod broker;
mod consume;
mod envelope;
mod error;
mod failed;
mod failure;
mod message;
mod outgoing;
mod position;
mod properties;
mod publish;
mod redact;
mod route;
mod serializer;
mod signal;
mod slot;
mod state;
pub mod testing;
#[cfg(feature = "opentelemetry")]
mod trace;

pub use binder::Binder;
pub use broker::{Broker, BrokerBuilder};
pub use consume::{
    Consumer, Event, Middleware, Next, Retry, Start, Stream, StreamSubscription, Subscriber,
    Subscription, Types,
};
pub use dispatcher_amqp_link::{Connector, Tls};
pub use envelope::{CloudEvents, Contents, Envelope, Magicbus, MassTransit, Tapeworm};
pub use error::{BoxError, Error, ErrorKind};
pub use failed::{FailedMessage, FailedMessages};
pub use failure::{EventKind, Failure};
pub use message::Message;
pub use outgoing::Outgoing;
pub use position::{SavedPosition, StreamPosition};
pub use properties::Properties;
pub use publish::{Publisher, PublisherBuilder, Publishing};
pub use route::{
    Binding, Exchange, ExistingPattern, ListenerPattern, PublisherPattern, Queue, Route,
    RoutePattern, Topology, WorkerPattern,
};
pub use serializer::{Json, Raw, Serializer};
pub use signal::stop_signal;

/// No lock here guards a state that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
