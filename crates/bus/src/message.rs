//! A message as handlers and middleware see it.

use std::{
    any::Any,
    borrow::Cow,
    collections::BTreeSet,
    fmt,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use amqprs::BasicProperties;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Failure, Properties, StreamPosition, redact, slot::Slot};

/// A received message. Cloning it is cheap.
#[derive(Clone)]
pub struct Message {
    pub(crate) received: Arc<Received>,
    /// JSON that replaces the received payload.
    pub(crate) data: Option<Arc<str>>,
    pub(crate) types: Arc<[String]>,
    pub(crate) key: Option<Arc<str>>,
    pub(crate) attempt: u32,
    pub(crate) event_index: Option<usize>,
    /// The only events to handle, in ascending order.
    pub(crate) only_events: Option<Arc<[usize]>>,
    pub(crate) values: Vec<Arc<dyn Any + Send + Sync>>,
    pub(crate) slot: Weak<Slot>,
}

#[derive(Default)]
pub(crate) struct Received {
    pub(crate) exchange: String,
    pub(crate) routing_key: String,
    pub(crate) redelivered: bool,
    pub(crate) properties: Properties,
    /// The properties as they arrived, with the exact types of their headers.
    pub(crate) wire: BasicProperties,
    pub(crate) body: Vec<u8>,
    /// The body as JSON, where the serializer had to change it.
    pub(crate) json: Option<String>,
    /// The payload, before any middleware has changed it.
    pub(crate) data: Payload,
    /// The sender that a copy's header names.
    pub(crate) claimed_sender: Option<String>,
    /// Whether some of its properties were not UTF-8, and have been changed.
    pub(crate) was_repaired: bool,
    pub(crate) position: Option<StreamPosition>,
    pub(crate) has_reached_handler: AtomicBool,
}

/// Where a payload's JSON is. Most are a part of the body, which a copy would double in memory.
pub(crate) enum Payload {
    Within(Range<usize>),
    Own(String),
}

impl Payload {
    pub(crate) fn new(data: Cow<'_, str>, json: &str) -> Self {
        match data.as_ptr().addr().checked_sub(json.as_ptr().addr()) {
            Some(start) if start + data.len() <= json.len() => {
                Self::Within(start..start + data.len())
            }
            _ => Self::Own(data.into_owned()),
        }
    }
}

impl Default for Payload {
    fn default() -> Self {
        Self::Within(0..0)
    }
}

impl Received {
    fn json(&self) -> &[u8] {
        self.json.as_ref().map_or(&self.body, String::as_bytes)
    }

    fn payload(&self) -> &[u8] {
        match &self.data {
            Payload::Within(range) => self.json().get(range.clone()).unwrap_or_default(),
            Payload::Own(json) => json.as_bytes(),
        }
    }

    pub(crate) fn sender(&self) -> Option<&str> {
        self.claimed_sender.as_deref().or(self.properties.user_id.as_deref())
    }
}

impl Message {
    /// The id to deduplicate on. A magicbus sender usually gives none.
    pub fn id(&self) -> Option<&str> {
        self.properties().message_id.as_deref()
    }

    /// The first of [`Self::types`].
    pub fn message_type(&self) -> Option<&str> {
        self.types.first().map(String::as_str)
    }

    /// The types that the envelope names.
    pub fn types(&self) -> &[String] {
        &self.types
    }

    /// The payload. One that is not a `T` is a permanent failure.
    pub fn data<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        parse("data", self.payload())
    }

    /// The payload as it arrived, whatever [`Self::set_data`] has made of it since.
    pub fn original_data<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        parse("data", self.received.payload())
    }

    /// The whole decoded body, such as the commit that an event came in.
    pub fn envelope<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        parse("envelope", self.received.json())
    }

    /// The bytes as they arrived.
    pub fn body(&self) -> &[u8] {
        &self.received.body
    }

    /// The AMQP properties, with any ids and headers that the envelope carries.
    pub fn properties(&self) -> &Properties {
        &self.received.properties
    }

    /// One of the headers.
    pub fn header(&self, name: &str) -> Option<&Value> {
        self.properties().headers.get(name)
    }

    /// The exchange that it was first published to.
    pub fn exchange(&self) -> &str {
        &self.received.exchange
    }

    /// The routing key that it was first published with.
    pub fn routing_key(&self) -> &str {
        &self.received.routing_key
    }

    /// The `user_id` that it was first published with, at any attempt. Any publisher can forge
    /// this, so authorize by [`Properties::user_id`], which is set only where it has been checked.
    pub fn claimed_sender(&self) -> Option<&str> {
        self.received.sender()
    }

    /// Whether a handler has been started for this delivery. If it is `false` after `next.run` has
    /// succeeded, no event of the commit had a handler, or later middleware acked the message.
    pub fn has_reached_handler(&self) -> bool {
        self.received.has_reached_handler.load(Relaxed)
    }

    /// Whether the broker has delivered this message before.
    pub fn is_redelivered(&self) -> bool {
        self.received.redelivered
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The key that it is ordered by.
    pub fn ordering_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Its offset, if it was read from a [`Stream`](crate::Stream).
    pub fn stream_offset(&self) -> Option<u64> {
        self.received.position.map(|position| position.offset)
    }

    /// Its offset and its digest, for middleware that
    /// [saves positions](crate::Middleware::saved_position).
    pub fn stream_position(&self) -> Option<StreamPosition> {
        self.received.position
    }

    /// The event's place in its commit, from 0, where the envelope holds several.
    pub fn event_index(&self) -> Option<usize> {
        self.event_index
    }

    /// Replaces the payload for the middleware and the handler that follow. A retry and the
    /// failure queue get the message as it arrived.
    pub fn set_data(&mut self, data: &(impl Serialize + ?Sized)) -> Result<(), Failure> {
        self.data = Some(serde_json::to_string(data).map_err(Failure::permanent)?.into());
        Ok(())
    }

    /// Makes the subscriber handle only the commit's events at these indexes, and skip the others.
    pub fn only_events(&mut self, indexes: impl IntoIterator<Item = usize>) {
        self.only_events = Some(BTreeSet::from_iter(indexes).into_iter().collect());
    }

    /// Hands a value, such as a transaction, to the middleware and the handler that follow.
    pub fn insert<T: Send + Sync + 'static>(&mut self, value: T) {
        self.values.retain(|held| !held.is::<T>());
        self.values.push(Arc::new(value));
    }

    /// The value of this type that a middleware has inserted.
    pub fn get<T: Send + Sync + 'static>(&self) -> Option<&T> {
        self.values.iter().find_map(|value| value.downcast_ref())
    }

    /// Gives the handler's concurrency slot to other messages until `wait` is done, and then waits
    /// for a slot again. The message keeps its ordering key and its place in the prefetch.
    ///
    /// `wait` counts against the [time limit](crate::Subscriber::handler_timeout), and the wait for
    /// a slot afterwards does not.
    ///
    /// Hold no lock that other handlers need across this call. If the call is cancelled, the
    /// handler goes on with no slot. In four cases this awaits `wait` and gives no slot away: on a
    /// no-ack route, offline, after the attempt has ended, and for a message that runs alone after
    /// a crash.
    ///
    /// ```
    /// # async fn example(message: dispatcher_bus::Message) {
    /// message.without_slot(tokio::time::sleep(std::time::Duration::from_secs(1))).await;
    /// # }
    /// ```
    pub async fn without_slot<T>(&self, wait: impl Future<Output = T>) -> T {
        Slot::release_during(&self.slot, wait).await
    }

    pub(crate) fn payload(&self) -> &[u8] {
        self.data.as_deref().map_or_else(|| self.received.payload(), str::as_bytes)
    }

    pub(crate) fn new(received: Received, types: Arc<[String]>, attempt: u32) -> Self {
        let (data, received) = (None, Arc::new(received));
        let (key, event_index, only_events, values, slot) = Default::default();
        Self { received, data, types, key, attempt, event_index, only_events, values, slot }
    }
}

fn parse<'a, T: Deserialize<'a>>(what: &str, json: &'a [u8]) -> Result<T, Failure> {
    redact::from_json(json).map_err(|cause| {
        Failure::permanent(format!("the {what} is not a {}: {cause}", std::any::type_name::<T>()))
    })
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("types", &self.types)
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
