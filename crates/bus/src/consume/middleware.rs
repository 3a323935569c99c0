//! Steps around a handler.

use std::{fmt, sync::Arc};

use futures_util::future::BoxFuture;

use super::handlers::Router;
use crate::{BoxError, Error, Failure, Message, SavedPosition};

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

    /// For middleware that saves each [`Message::stream_position`], as the inbox's does: the last
    /// one that it saved for `stream`. A subscription asks before each connection, which includes
    /// the one that follows a [`Failure::requeue`], and continues after that message.
    fn saved_position(
        &self,
        stream: &str,
    ) -> impl Future<Output = Result<SavedPosition, BoxError>> + Send {
        let _ = stream;
        async { Ok(SavedPosition::Unsupported) }
    }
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

impl Chain {
    pub(super) async fn saved_position(&self, stream: &str) -> Result<SavedPosition, Error> {
        let mut found = SavedPosition::Unsupported;
        for middleware in &self.middleware {
            let saved = middleware.boxed_position(stream).await;
            match saved.map_err(|error| Error::position_not_loaded(stream, error))? {
                SavedPosition::Unsupported => {}
                saved if found == SavedPosition::Unsupported => found = saved,
                _ => {
                    return Err(Error::config("two middlewares save a position in the stream")
                        .with_fix("give each a subscriber of its own"));
                }
            }
        }
        Ok(found)
    }
}

pub(super) trait AnyMiddleware: Send + Sync {
    fn boxed(&self, message: Message, next: Next) -> BoxFuture<'_, Result<(), Failure>>;
    fn boxed_position<'a>(
        &'a self,
        stream: &'a str,
    ) -> BoxFuture<'a, Result<SavedPosition, BoxError>>;
}

impl<M: Middleware> AnyMiddleware for M {
    fn boxed(&self, message: Message, next: Next) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(self.handle(message, next))
    }

    fn boxed_position<'a>(
        &'a self,
        stream: &'a str,
    ) -> BoxFuture<'a, Result<SavedPosition, BoxError>> {
        Box::pin(self.saved_position(stream))
    }
}
