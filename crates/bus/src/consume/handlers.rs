//! Finds the handler for a message, and calls it.

use std::{
    any::TypeId,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::{FutureExt, future::BoxFuture};
use serde::de::DeserializeOwned;

use crate::{BoxError, Envelope, Error, EventKind, Failure, Message, Types};

type Run = Box<dyn Fn(Message) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync>;

pub(super) struct Router {
    handlers: Handlers,
    envelope: Arc<dyn Envelope>,
}

pub(super) enum Handlers {
    One(Handler),
    ByType(Vec<Entry>),
}

pub(super) struct Handler {
    /// Each closure or function has a type of its own.
    code: TypeId,
    run: Run,
}

pub(super) struct Entry {
    pub(super) types: Types,
    pub(super) handler: Handler,
}

pub(super) fn box_handler<T, F, Fut>(handler: F) -> Handler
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
    Handler { code: TypeId::of::<F>(), run }
}

impl Router {
    pub(super) fn new(handlers: Handlers, envelope: Arc<dyn Envelope>) -> Result<Self, Error> {
        if let Handlers::ByType(entries) = &handlers {
            if entries.is_empty() {
                return Err(Error::config(
                    "the subscriber has no handler, so every message would fail",
                )
                .with_fix("add one with `on`"));
            }
            entries.iter().try_for_each(|entry| entry.types.check())?;
        }
        Ok(Self { handlers, envelope })
    }

    /// Each handler's message types and code.
    pub(super) fn describe_handlers(&self) -> Vec<(String, TypeId)> {
        match &self.handlers {
            Handlers::One(handler) => vec![(String::new(), handler.code)],
            Handlers::ByType(entries) => {
                entries.iter().map(|it| (format!("{:?}", it.types), it.handler.code)).collect()
            }
        }
    }

    pub(super) async fn dispatch(&self, message: Message) -> Result<(), Failure> {
        let entries = match &self.handlers {
            Handlers::One(handler) => return (handler.run)(message).await,
            Handlers::ByType(entries) => entries,
        };
        let data = message.data.clone();
        let Some(events) = try_decode(|| self.envelope.events(&data))? else {
            let Some(entry) = self.find(entries, &message.types) else {
                let cause = format!("no handler takes the types {:?}", message.types);
                return Err(Failure::permanent(cause).reported_as(EventKind::UnhandledEvent));
            };
            return (entry.handler.run)(message).await;
        };
        // An event with no type cannot be told from one that a handler wants.
        let is_unreadable =
            |types: &[String]| types.is_empty() && self.find(entries, types).is_none();
        if let Some(index) = events.iter().position(|event| is_unreadable(&event.types)) {
            let cause = format!("the event at index {index} has no `type` that can be read");
            return Err(Failure::permanent(cause).reported_as(EventKind::UnhandledEvent));
        }
        for (index, event) in events.into_iter().enumerate() {
            if message.only_events.as_ref().is_none_or(|only| only.binary_search(&index).is_ok())
                && let Some(entry) = self.find(entries, &event.types)
            {
                let (data, types) = (event.data.into(), event.types.into());
                (entry.handler.run)(Message {
                    data,
                    types,
                    event_index: Some(index),
                    ..message.clone()
                })
                .await?;
            }
        }
        Ok(())
    }

    pub(super) fn events_without_handler(&self, message: &Message) -> Vec<usize> {
        let Handlers::ByType(entries) = &self.handlers else { return Vec::new() };
        // Events that cannot be read fail the message when it is dispatched.
        let events = try_decode(|| self.envelope.events(&message.data));
        let events = events.ok().flatten().into_iter().flatten().enumerate();
        events.filter(|(_, it)| self.find(entries, &it.types).is_none()).map(|it| it.0).collect()
    }

    fn find<'a>(&self, entries: &'a [Entry], types: &[String]) -> Option<&'a Entry> {
        entries.iter().find(|entry| entry.types.take(types, &*self.envelope))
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
