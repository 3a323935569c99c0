//! Steps around a handler.

use std::{fmt, sync::Arc};

use futures_util::future::BoxFuture;

use super::handlers::Router;
use crate::{Failure, Message};

/// A step between decoding and the handler, run for each attempt. An async closure can be used as
/// middleware.
///
/// | To | Return |
/// |---|---|
/// | Go on | `next.run(message).await` |
/// | Ack, with no handler | `Ok(())` |
/// | Fail, as a handler would | `Err(error.into())` or `Err(Failure::permanent(error))` |
/// | Nack | `Err(Failure::requeue())` |
/// | Reject | `Err(Failure::reject())` |
///
/// ```
/// use dispatcher_bus::{Failure, Message, Next, Subscriber};
///
/// struct Tenant(String);
///
/// let subscriber = Subscriber::new().middleware(async |mut message: Message, next: Next| {
///     let tenant = message.header("tenant").and_then(|name| name.as_str());
///     let tenant = Tenant(tenant.ok_or_else(Failure::reject)?.to_owned());
///     message.insert(tenant);
///     next.run(message).await
/// });
/// ```
pub trait Middleware: Send + Sync + 'static {
    /// Decides what becomes of one message.
    fn handle(
        &self,
        message: Message,
        next: Next,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<F, Fut> Middleware for F
where
    F: FnOnce(Message, Next) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    fn handle(
        &self,
        message: Message,
        next: Next,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        self.clone()(message, next)
    }
}

/// The rest of the middleware, and then the handler.
#[derive(Clone)]
pub struct Next {
    pub(super) chain: Arc<Chain>,
    pub(super) index: usize,
}

impl Next {
    /// Runs the remaining middleware and the handler. It may be called again, for example when a
    /// transaction has to start over.
    pub async fn run(&self, message: Message) -> Result<(), Failure> {
        let Some(middleware) = self.chain.middleware.get(self.index) else {
            return self.chain.router.dispatch(message).await;
        };
        let next = Self { chain: self.chain.clone(), index: self.index + 1 };
        middleware.boxed(message, next).await
    }

    /// The indexes of a commit's events that have no handler, in ascending order.
    pub fn events_without_handler(&self, message: &Message) -> Vec<usize> {
        self.chain.router.events_without_handler(message)
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}

pub(super) struct Chain {
    pub(super) middleware: Vec<Box<dyn AnyMiddleware>>,
    pub(super) router: Router,
}

pub(super) trait AnyMiddleware: Send + Sync {
    fn boxed(&self, message: Message, next: Next) -> BoxFuture<'_, Result<(), Failure>>;
}

impl<M: Middleware> AnyMiddleware for M {
    fn boxed(&self, message: Message, next: Next) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(self.handle(message, next))
    }
}
