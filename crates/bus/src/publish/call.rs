//! One publish, from its options to its confirm.

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::Value;
use uuid::{Builder, Uuid};

use crate::{
    BoxError, Envelope, Error, Properties, Publisher, Serializer, broker::Sender,
    properties::since_epoch,
};

/// A message on its way out, as an [`Envelope`](crate::Envelope) and middleware see it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outgoing {
    /// The payload, and after the envelope the whole body.
    pub json: String,
    /// The AMQP properties.
    pub properties: Properties,
    /// The message's type, unless the call has set another key.
    pub routing_key: String,
    /// Whether matching no queue is an error.
    pub mandatory: bool,
    /// A durable fanout exchange that takes the message in place of the route's exchange.
    pub(crate) fanout: Option<String>,
    sender: Arc<Sender>,
}

impl Outgoing {
    /// Reads [`Self::json`].
    pub fn data<'a, T: Deserialize<'a>>(&'a self) -> Result<T, BoxError> {
        Ok(serde_json::from_str(&self.json)?)
    }

    /// The sender's domain.
    pub fn domain(&self) -> &str {
        &self.sender.domain
    }

    /// The sender's app.
    pub fn app(&self) -> &str {
        &self.sender.app
    }

    pub(crate) fn new(sender: Arc<Sender>, json: String) -> Self {
        let (properties, routing_key) = Default::default();
        Self { json, properties, routing_key, mandatory: true, fanout: None, sender }
    }

    /// Fills in what the caller has left out, and applies the envelope.
    pub(crate) fn seal(
        &mut self,
        envelope: &dyn Envelope,
        serializer: &dyn Serializer,
    ) -> Result<(), Error> {
        let properties = &mut self.properties;
        properties.message_type.take_if(|name| name.is_empty());
        properties.message_id.take_if(|id| id.is_empty());
        let now = SystemTime::now();
        properties.message_id.get_or_insert_with(|| new_id(now));
        properties.timestamp.get_or_insert(now);
        envelope.wrap(self).map_err(Error::invalid)?;
        if serializer.suffix() != "json"
            && let Some(content_type) = &mut self.properties.content_type
            && let Some(stem) = content_type.strip_suffix("json")
        {
            *content_type = [stem, serializer.suffix()].concat();
        }
        Ok(())
    }
}

/// A publish. Set its options, then await it: `Ok` means that the broker has confirmed it.
///
/// If the connection is lost first, the message is sent again with the same id. After a timeout,
/// or if this is dropped midway, it may or may not arrive.
#[must_use = "nothing is sent until this is awaited"]
pub struct Publishing {
    draft: Option<(Publisher, Result<Outgoing, Error>)>,
    has_key: bool,
    running: Option<BoxFuture<'static, Result<(), Error>>>,
}

impl Publishing {
    /// The type that subscribers match on.
    pub fn message_type(self, name: impl Into<String>) -> Self {
        self.properties(|properties| properties.message_type = Some(name.into()))
    }

    /// Routes by this in place of the type.
    pub fn routing_key(mut self, key: impl Into<String>) -> Self {
        self.has_key = true;
        self.change(|message| message.routing_key = key.into())
    }

    /// Lets the broker drop the message if no queue gets it. That is the default for an event.
    pub fn allow_unroutable(self) -> Self {
        self.change(|message| message.mandatory = false)
    }

    /// Makes it an error if no queue gets the message. That is the default for a command.
    pub fn mandatory(self) -> Self {
        self.change(|message| message.mandatory = true)
    }

    /// The id that consumers deduplicate on, in place of a new UUID.
    pub fn message_id(self, id: impl Into<String>) -> Self {
        self.properties(|properties| properties.message_id = Some(id.into()))
    }

    /// Ties a reply to its request.
    pub fn correlation_id(self, id: impl Into<String>) -> Self {
        self.properties(|properties| properties.correlation_id = Some(id.into()))
    }

    /// Where a reply should go.
    pub fn reply_to(self, address: impl Into<String>) -> Self {
        self.properties(|properties| properties.reply_to = Some(address.into()))
    }

    /// Vouches for the sender. The broker refuses any name but the connection's own login.
    pub fn user_id(self, user: impl Into<String>) -> Self {
        self.properties(|properties| properties.user_id = Some(user.into()))
    }

    /// How long the message may wait in a queue.
    pub fn expiration(self, limit: Duration) -> Self {
        self.properties(|properties| properties.expiration = Some(limit))
    }

    /// Sets a header.
    pub fn header(self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.properties(|properties| drop(properties.headers.insert(name.into(), value.into())))
    }

    /// Sets any other property.
    pub fn properties(self, change: impl FnOnce(&mut Properties)) -> Self {
        self.change(|message| change(&mut message.properties))
    }

    pub(super) fn new(publisher: Publisher, message: Result<Outgoing, Error>) -> Self {
        Self { draft: Some((publisher, message)), has_key: false, running: None }
    }

    fn change(mut self, change: impl FnOnce(&mut Outgoing)) -> Self {
        if let Some((_, Ok(message))) = &mut self.draft {
            change(message);
        }
        self
    }
}

impl Future for Publishing {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some((publisher, message)) = self.draft.take() {
            let mut message = message?;
            if !self.has_key {
                message.routing_key = message.properties.message_type.clone().unwrap_or_default();
            }
            self.running = Some(Box::pin(publisher.deliver(message)));
        }
        self.running.as_mut().map_or(Poll::Pending, |running| running.as_mut().poll(context))
    }
}

impl fmt::Debug for Publishing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publishing").finish_non_exhaustive()
    }
}

/// A UUIDv7 whose random part is drawn once and then counts, which saves a system call a message.
fn new_id(now: SystemTime) -> String {
    static START: LazyLock<u128> = LazyLock::new(|| Uuid::new_v4().as_u128());
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let [_, _, _, _, _, _, tail @ ..] =
        START.wrapping_add(COUNT.fetch_add(1, Relaxed).into()).to_be_bytes();
    let id = Builder::from_unix_timestamp_millis(since_epoch(now).as_millis() as u64, &tail);
    id.into_uuid().hyphenated().encode_lower(&mut Uuid::encode_buffer()).to_owned()
}
