//! Receiving messages and handling them.

mod acks;
mod attach;
mod attempt;
pub(crate) mod copy;
mod crashes;
mod event;
mod handlers;
mod held;
mod held_reader;
mod job;
mod metrics;
mod middleware;
mod monitor;
mod options;
pub(crate) mod pipeline;
mod prefetch;
mod progress;
pub(crate) mod readers;
mod retry;
mod scheduler;
mod session;
mod status;
mod stream;
mod subscription;
mod supervisor;
mod types;

use std::fmt;

pub use event::Event;
pub use middleware::{Middleware, Next};
use options::{Options, receiving_methods};
pub use retry::Retry;
use serde::de::DeserializeOwned;
pub use stream::{Start, Stream, StreamSubscription};
pub use subscription::Subscription;
pub use types::Types;

use crate::{Failure, Message};

/// Handles a queue's messages by their type. The default queue is `<domain>.<app>.subscribe`.
///
/// ```no_run
/// use dispatcher_bus::{Failure, Message, Route, Subscriber, Types};
/// use serde_json::Value;
///
/// # #[derive(serde::Deserialize)] struct Order { total: i64 }
/// # async fn example(broker: dispatcher_bus::Broker) -> Result<(), dispatcher_bus::Error> {
/// let subscription = Subscriber::new()
///     .bind(Route::publisher("shop", "orders"), "order.#")
///     .on(["order.placed", "order.changed"], async |order: Order, _| {
///         if order.total < 0 {
///             return Err(Failure::permanent("the total is negative"));
///         }
///         Ok(())
///     })
///     .on(Types::regex(r"^order\."), async |_: Value, message: Message| {
///         println!("passing over {:?}", message.message_type());
///         Ok(())
///     })
///     .start(&broker)
///     .await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "it does nothing until it is started"]
pub struct Subscriber {
    options: Options,
}

/// Handles all of a queue's messages alike. The default queue is `<domain>.<app>.receive`.
#[must_use = "it does nothing until it is started"]
pub struct Consumer {
    options: Options,
}

impl Subscriber {
    /// A subscriber with no handlers yet.
    pub fn new() -> Self {
        Self { options: Options::new("subscribe") }
    }

    /// Adds a handler for a type, a list of types or a [pattern](Types). The first handler that
    /// matches a message runs; with none, the message goes to the failure queue.
    ///
    /// The handler is cloned for each message, so an `async move` closure can capture a client or
    /// an `Arc`. Data that is not a `T` is a permanent failure; `serde::de::IgnoredAny` takes any.
    pub fn on<T, F, Fut>(mut self, types: impl Into<Types>, handler: F) -> Self
    where
        T: DeserializeOwned + Send,
        F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.options.chain.router.add(types.into(), handler);
        self
    }

    receiving_methods!();
}

impl Consumer {
    /// The handler is as for [`Subscriber::on`], and finds the types in [`Message::types`].
    pub fn new<T, F, Fut>(handler: F) -> Self
    where
        T: DeserializeOwned + Send,
        F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let mut options = Options::new("receive");
        options.chain.router.splits_events = false;
        options.chain.router.add(Types::any(), handler);
        Self { options }
    }

    receiving_methods!();
}

impl Default for Subscriber {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types: Vec<_> = self.options.chain.router.handlers.iter().map(|it| &it.types).collect();
        f.debug_struct("Subscriber").field("types", &types).finish_non_exhaustive()
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").finish_non_exhaustive()
    }
}
