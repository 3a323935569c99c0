//! Decodes a body, runs the middleware and the handler, and decides what follows. It does no I/O.

use std::{
    borrow::Cow,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use super::{
    handlers::{catch_panic, try_decode},
    middleware::Chain,
};
use crate::{
    BoxError, Envelope, Error, Event, EventKind, Failure, Message, Next, Retry, Serializer,
    failure::Action,
    message::{Payload, Received},
};

/// How much of a failure's text, or of a sender's name for something, goes into one log line.
const LOGGED_BYTES: usize = 1024;

type Observer = Box<dyn Fn(&Event<'_>) + Send + Sync>;
type KeyOf = Box<dyn Fn(&Message) -> Option<String> + Send + Sync>;

pub(crate) struct Pipeline {
    pub(crate) stages: Stages,
    pub(super) chain: Arc<Chain>,
}

pub(crate) struct Stages {
    pub(crate) serializer: Box<dyn Serializer>,
    pub(super) order: Order,
    pub(super) retry: Retry,
    pub(super) observers: Vec<Observer>,
}

pub(super) enum Order {
    OfEnvelope,
    By(KeyOf),
    None,
}

/// What to do with a message after an attempt.
pub(crate) enum Verdict {
    Done,
    Requeue,
    Retry(Duration, Failure),
    Fail(Failure),
}

impl Pipeline {
    pub(super) fn new(stages: Stages, chain: Chain) -> Result<Arc<Self>, Error> {
        chain.router.check()?;
        Ok(Arc::new(Self { stages, chain: Arc::new(chain) }))
    }

    pub(crate) fn envelope(&self) -> &dyn Envelope {
        &*self.chain.router.envelope
    }

    pub(super) fn is_ordered(&self) -> bool {
        match self.stages.order {
            Order::OfEnvelope => self.envelope().is_ordered(),
            Order::By(_) => true,
            Order::None => false,
        }
    }

    /// The message, and why it cannot be handled if it is undecodable.
    pub(crate) fn decode(
        &self,
        mut received: Received,
        attempt: u32,
    ) -> (Message, Option<Failure>) {
        let (opened, mut failure) = match try_decode(|| self.open(&mut received)) {
            Ok(opened) => (opened, None),
            Err(failure) => ((Payload::Own("null".into()), Arc::default(), None), Some(failure)),
        };
        let (data, types, key) = opened;
        received.data = data;
        let mut message = Message::new(received, types, attempt);
        let key = match &self.stages.order {
            Order::By(key_of) if failure.is_none() => {
                try_decode(|| Ok(key_of(&message))).map_err(|it| failure = Some(it)).ok().flatten()
            }
            _ => key.filter(|_| self.is_ordered()),
        };
        message.key = key.map(Arc::from);
        if message.received.was_repaired {
            let cause = "its routing key, a header or another property is not UTF-8, or its \
                         headers are nested too deep";
            failure = Some(Failure::permanent(cause).reported_as(EventKind::UnhandledError));
        }
        (message, failure)
    }

    /// Runs the middleware and the handler once.
    #[cfg_attr(not(feature = "opentelemetry"), expect(unused_variables))]
    pub(crate) async fn attempt(&self, queue: &str, message: &Message) -> Verdict {
        let next = Next { chain: self.chain.clone(), index: 0 };
        let attempt = catch_panic(next.run(message.clone()));
        #[cfg(feature = "opentelemetry")]
        let attempt = crate::trace::in_consumer_span(queue, message, attempt);
        attempt.await.map_or_else(|failure| self.judge(message, failure), |()| Verdict::Done)
    }

    /// What follows a failed attempt.
    pub(super) fn judge(&self, message: &Message, failure: Failure) -> Verdict {
        match (failure.action, self.stages.retry.after(message.attempt)) {
            (Action::Requeue, _) => Verdict::Requeue,
            (Action::Retry, Some(wait)) => Verdict::Retry(wait, failure),
            _ => Verdict::Fail(failure),
        }
    }

    /// Tells the log and the observers of a retry or a final failure.
    pub(crate) fn report(&self, queue: &str, message: &Message, kind: EventKind, error: &Failure) {
        if error.action == Action::Reject {
            return;
        }
        let (id, message_type) = (message.id().map(cut), message.message_type().map(cut));
        let (event, attempt, reason) =
            (kind.name(), message.attempt, Failure::cut(&error.to_string(), LOGGED_BYTES));
        if kind == EventKind::Retry {
            tracing::warn!(
                event,
                queue,
                id,
                message_type,
                attempt,
                reason,
                "a message is retried after a failed attempt"
            );
        } else {
            tracing::error!(
                event,
                queue,
                id,
                message_type,
                attempt,
                reason,
                "a message failed and will not be retried"
            );
        }
        for observer in &self.stages.observers {
            // The panic hook has printed it, and the message must still be settled.
            let _ = catch_unwind(AssertUnwindSafe(|| observer(&Event { kind, message, error })));
        }
    }

    /// Logs something else that happens to a message.
    pub(super) fn warn(&self, queue: &str, message: &Message, text: &str) {
        let (id, message_type) = (message.id().map(cut), message.message_type().map(cut));
        tracing::warn!(queue, id, message_type, attempt = message.attempt, "{text}");
    }

    fn open(&self, received: &mut Received) -> Result<Opened, BoxError> {
        let json = self.stages.serializer.deserialize(&received.body)?;
        let contents = self.envelope().open(&json, &mut received.properties)?;
        let opened =
            (Payload::new(contents.data, &json), contents.types.into(), contents.ordering_key);
        received.json = match json {
            Cow::Borrowed(json) if std::ptr::eq(json.as_bytes(), &*received.body) => None,
            changed => Some(changed.into_owned()),
        };
        Ok(opened)
    }
}

/// The data, the types and the envelope's ordering key.
type Opened = (Payload, Arc<[String]>, Option<String>);

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(LOGGED_BYTES)]
}
