//! Finds the handler for a message, and calls it.

use std::{
    any::TypeId,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::Ordering::Relaxed,
};

use futures_util::{FutureExt, future::BoxFuture};
use serde::de::DeserializeOwned;

use crate::{BoxError, Contents, Envelope, Error, EventKind, Failure, Message, Types};

type Run = Box<dyn Fn(Message) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync>;

pub(super) struct Router {
    pub(super) handlers: Vec<Handler>,
    pub(super) envelope: Box<dyn Envelope>,
    /// Whether a handler gets each event of a payload that holds several, or the whole payload.
    pub(super) splits_events: bool,
}

pub(super) struct Handler {
    pub(super) types: Types,
    /// Each closure or function has a type of its own.
    code: TypeId,
    run: Run,
}

impl Router {
    pub(super) fn add<T, F, Fut>(&mut self, types: Types, handler: F)
    where
        T: DeserializeOwned + Send,
        F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let run: Run = Box::new(move |message| {
            message.received.has_reached_handler.store(true, Relaxed);
            let handler = handler.clone();
            Box::pin(async move {
                let handled = catch_panic(async { handler(message.data()?, message).await }).await;
                handled.map_err(|failure| failure.reported_as(EventKind::UnhandledError))
            })
        });
        self.handlers.push(Handler { types, code: TypeId::of::<F>(), run });
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if self.handlers.is_empty() {
            let cause = "the subscriber has no handler, so every message would fail";
            return Err(Error::config(cause).with_fix("add a handler with `Subscriber::on`"));
        }
        self.handlers.iter().try_for_each(|handler| handler.types.check())
    }

    /// Each handler's message types and code.
    pub(super) fn describe_handlers(&self) -> Vec<(String, TypeId)> {
        self.handlers.iter().map(|handler| (format!("{:?}", handler.types), handler.code)).collect()
    }

    pub(super) async fn dispatch(&self, message: Message) -> Result<(), Failure> {
        let Some(events) = self.events(&message)? else {
            let Some(handler) = self.find(&message.types) else {
                let cause = format!("no handler takes the types {:?}", message.types);
                return Err(Failure::permanent(cause).reported_as(EventKind::UnhandledEvent));
            };
            return (handler.run)(message.clone()).await;
        };
        // An event with no type cannot be told from one that a handler wants.
        let is_unreadable = |types: &[String]| types.is_empty() && self.find(types).is_none();
        if let Some(index) = events.iter().position(|event| is_unreadable(&event.types)) {
            let cause = format!("the event at index {index} has no `type` that can be read");
            return Err(Failure::permanent(cause).reported_as(EventKind::UnhandledEvent));
        }
        for (index, event) in events.into_iter().enumerate() {
            if message.only_events.as_ref().is_none_or(|only| only.binary_search(&index).is_ok())
                && let Some(handler) = self.find(&event.types)
            {
                let (data, types) = (Some(event.data.into()), event.types.into());
                let event = Message { data, types, event_index: Some(index), ..message.clone() };
                (handler.run)(event).await?;
            }
        }
        Ok(())
    }

    pub(super) fn events_without_handler(&self, message: &Message) -> Vec<usize> {
        // Events that cannot be read fail the message when it is dispatched.
        let events = self.events(message).ok().flatten().into_iter().flatten().enumerate();
        events.filter(|(_, it)| self.find(&it.types).is_none()).map(|it| it.0).collect()
    }

    fn events<'a>(&self, message: &'a Message) -> Result<Option<Vec<Contents<'a>>>, Failure> {
        if !self.splits_events {
            return Ok(None);
        }
        try_decode(|| self.envelope.events(str::from_utf8(message.payload())?))
    }

    fn find(&self, types: &[String]) -> Option<&Handler> {
        self.handlers.iter().find(|handler| handler.types.take(types, &*self.envelope))
    }
}

pub(super) async fn catch_panic(
    work: impl Future<Output = Result<(), Failure>>,
) -> Result<(), Failure> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| Err(Failure::panic(&*panic)))
}

/// Runs the application's decoding, whose errors and panics are the message's fault.
pub(super) fn try_decode<T>(decode: impl FnOnce() -> Result<T, BoxError>) -> Result<T, Failure> {
    let failure = match catch_unwind(AssertUnwindSafe(decode)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => {
            Failure::permanent(format!("the body cannot be decoded: {}", Failure::permanent(cause)))
        }
        Err(panic) => Failure::panic(&*panic),
    };
    Err(failure.reported_as(EventKind::UnhandledError))
}
