//! From a body to a verdict, with no broker in sight.

use std::{
    any::TypeId,
    borrow::Cow,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use serde::de::DeserializeOwned;

use super::middleware::AnyMiddleware;
use crate::{
    BoxError, Envelope, Error, Event, EventKind, Failure, Message, Next, Retry, Serializer, Types,
    failure::Action, message::Received,
};

/// How much of a failure's text, or of a sender's name for something, goes into one log line.
const LOGGED_BYTES: usize = 1024;

type Run = Box<dyn Fn(Message) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync>;
type Observer = Box<dyn Fn(&Event<'_>) + Send + Sync>;
type KeyOf = Box<dyn Fn(&Message) -> Option<String> + Send + Sync>;

pub(crate) struct Pipeline {
    pub(crate) stages: Stages,
    handlers: Handlers,
}

pub(crate) struct Stages {
    pub(crate) envelope: Box<dyn Envelope>,
    pub(crate) serializer: Box<dyn Serializer>,
    pub(super) middleware: Vec<Box<dyn AnyMiddleware>>,
    pub(super) order: Order,
    pub(super) retry: Retry,
    pub(super) observers: Vec<Observer>,
}

pub(super) enum Order {
    OfEnvelope,
    By(KeyOf),
    None,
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

/// What to do with a message after an attempt.
pub(crate) enum Verdict {
    Done,
    Requeue,
    Retry(Duration, Failure),
    Fail(Failure),
}

pub(super) fn erase<T, F, Fut>(handler: F) -> Handler
where
    T: DeserializeOwned + Send,
    F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let run: Run = Box::new(move |message| {
        message.received.has_reached_handler.store(true, Relaxed);
        let handler = handler.clone();
        Box::pin(async move {
            let handled = guarded(async { handler(message.data()?, message).await }).await;
            handled.map_err(|failure| failure.reported_as(EventKind::UnhandledError))
        })
    });
    Handler { code: TypeId::of::<F>(), run }
}

impl Pipeline {
    pub(super) fn new(stages: Stages, handlers: Handlers) -> Result<Arc<Self>, Error> {
        if let Handlers::ByType(entries) = &handlers {
            if entries.is_empty() {
                return Err(Error::config(
                    "the subscriber has no handler, so every message would fail",
                )
                .with_fix("add one with `on`"));
            }
            entries.iter().try_for_each(|entry| entry.types.check())?;
        }
        Ok(Arc::new(Self { stages, handlers }))
    }

    pub(super) fn is_ordered(&self) -> bool {
        match self.stages.order {
            Order::OfEnvelope => self.stages.envelope.is_ordered(),
            Order::By(_) => true,
            Order::None => false,
        }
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

    /// The message, and why it cannot be handled if it is undecodable.
    pub(crate) fn decode(
        &self,
        mut received: Received,
        attempt: u32,
    ) -> (Message, Option<Failure>) {
        let (opened, mut failure) = match attempt_to(|| self.open(&mut received)) {
            Ok(opened) => (opened, None),
            Err(failure) => (("null".into(), Arc::default(), None), Some(failure)),
        };
        let (data, types, key) = opened;
        received.data = Arc::clone(&data);
        let (received, values) = (Arc::new(received), Vec::new());
        let mut message = Message {
            received,
            data,
            types,
            key: None,
            attempt,
            event_index: None,
            only_events: None,
            values,
        };
        let key = match &self.stages.order {
            Order::By(key_of) if failure.is_none() => {
                attempt_to(|| Ok(key_of(&message))).map_err(|it| failure = Some(it)).ok().flatten()
            }
            _ => key.filter(|_| self.is_ordered()),
        };
        message.key = key.map(Arc::from);
        if message.received.was_repaired {
            let cause = "its routing key, a header or another property is not UTF-8";
            failure = Some(Failure::permanent(cause).reported_as(EventKind::UnhandledError));
        }
        (message, failure)
    }

    /// Runs the middleware and the handler once.
    pub(crate) async fn attempt(self: &Arc<Self>, message: &Message) -> Verdict {
        let next = Next { pipeline: self.clone(), index: 0 };
        let Err(failure) = guarded(next.run(message.clone())).await else { return Verdict::Done };
        match (failure.action, self.stages.retry.after(message.attempt)) {
            (Action::Requeue, _) => Verdict::Requeue,
            (Action::Retry, Some(wait)) => Verdict::Retry(wait, failure),
            _ => Verdict::Fail(failure),
        }
    }

    /// Tells the log and the observers of a retry or a final failure.
    pub(crate) fn report(&self, queue: &str, message: &Message, verdict: &Verdict) {
        let (kind, error) = match verdict {
            Verdict::Retry(_, error) => (EventKind::Retry, error),
            Verdict::Fail(error) if error.action != Action::Reject => (error.kind, error),
            _ => return,
        };
        let cut = |text: &str| text[..text.floor_char_boundary(LOGGED_BYTES)].to_owned();
        let (id, message_type) = (message.id().map(cut), message.message_type().map(cut));
        let (event, attempt, reason) =
            (kind.name(), message.attempt, Failure::cut(&error.to_string(), LOGGED_BYTES));
        if kind == EventKind::Retry {
            tracing::warn!(event, queue, id, message_type, attempt, reason, "a message is retried");
        } else {
            tracing::error!(event, queue, id, message_type, attempt, reason, "a message failed");
        }
        for observer in &self.stages.observers {
            // The panic hook has printed it, and the message must still be settled.
            let _ = catch_unwind(AssertUnwindSafe(|| observer(&Event { kind, message, error })));
        }
    }

    pub(super) async fn dispatch(&self, message: Message) -> Result<(), Failure> {
        let entries = match &self.handlers {
            Handlers::One(handler) => return (handler.run)(message).await,
            Handlers::ByType(entries) => entries,
        };
        let data = message.data.clone();
        let Some(events) = attempt_to(|| self.stages.envelope.events(&data))? else {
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
        let events = attempt_to(|| self.stages.envelope.events(&message.data));
        let events = events.ok().flatten().into_iter().flatten().enumerate();
        events.filter(|(_, it)| self.find(entries, &it.types).is_none()).map(|it| it.0).collect()
    }

    fn find<'a>(&self, entries: &'a [Entry], types: &[String]) -> Option<&'a Entry> {
        entries.iter().find(|entry| entry.types.take(types, &*self.stages.envelope))
    }

    fn open(&self, received: &mut Received) -> Result<Opened, BoxError> {
        let json = self.stages.serializer.deserialize(&received.body)?;
        let contents = self.stages.envelope.open(&json, &mut received.properties)?;
        let opened = (contents.data.into(), contents.types.into(), contents.ordering_key);
        received.json = match json {
            Cow::Borrowed(json) if std::ptr::eq(json.as_bytes(), &*received.body) => None,
            changed => Some(changed.into_owned()),
        };
        Ok(opened)
    }
}

/// The data, the types and the envelope's ordering key.
type Opened = (Arc<str>, Arc<[String]>, Option<String>);

async fn guarded(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| Err(Failure::panic(&*panic)))
}

/// Runs the application's decoding, whose errors and panics are the message's fault.
fn attempt_to<T>(decode: impl FnOnce() -> Result<T, BoxError>) -> Result<T, Failure> {
    let failure = match catch_unwind(AssertUnwindSafe(decode)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => {
            Failure::permanent(format!("the body cannot be decoded: {}", Failure::permanent(cause)))
        }
        Err(panic) => Failure::panic(&*panic),
    };
    Err(failure.reported_as(EventKind::UnhandledError))
}
