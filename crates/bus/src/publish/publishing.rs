//! One publish, from its options to its confirm.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::Value;

use crate::{Error, Outgoing, Properties, Publisher};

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

impl Publisher {
    /// Publishes an event. Its name is its type and its routing key. For no data, pass `&()`.
    pub fn publish(&self, event: &str, data: &(impl Serialize + ?Sized)) -> Publishing {
        self.send(data).message_type(event).allow_unroutable()
    }

    /// Sends a command, with no type until it is given one by [`Publishing::message_type`].
    /// If no queue takes it, the call fails with [`Unroutable`](crate::ErrorKind::Unroutable).
    pub fn send(&self, message: &(impl Serialize + ?Sized)) -> Publishing {
        let json = serde_json::to_string(message).map_err(Error::invalid);
        let message = json.map(|json| self.outgoing(json));
        Publishing { draft: Some((self.clone(), message)), has_key: false, running: None }
    }
}

impl Publishing {
    /// The type that subscribers match on.
    pub fn message_type(self, name: impl Into<String>) -> Self {
        self.properties(|properties| properties.message_type = Some(name.into()))
    }

    /// Sets the routing key, which is the message's type by default.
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

    /// Sets the `user_id` property. The broker refuses any name but the connection's own login.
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
