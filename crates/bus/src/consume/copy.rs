//! The headers of a message in a retry, held or failure queue, in format 2.

use std::time::{Duration, SystemTime};

use amqprs::{BasicProperties, FieldTable, FieldValue};
use dispatcher_amqp_link::{Delivery, Link, ORIGINAL_PROPERTIES, header_frame_size, set_header};
use serde_json::Value;

use super::held::Position;
use crate::{Error, Failure, Properties, message::Received, properties::since_epoch};

const FORMAT: &str = "bus-format";
/// The queue that the other headers are about. An application may pass them on to another.
const QUEUE: &str = "bus-queue";
const ATTEMPTS: &str = "bus-attempts";
const REASON: &str = "bus-reason";
const FAILED_AT: &str = "bus-failed-at";
const EXPIRES_AT: &str = "bus-expires-at";
const EXCHANGE: &str = "bus-exchange";
const ROUTING_KEY: &str = "bus-routing-key";
const USER_ID: &str = "bus-user-id";
const KEY: &str = "bus-key";
const SEQUENCE: &str = "bus-sequence";
/// Marks a [`Marker`].
const MARKER: &str = "bus-marker";

const REASON_BYTES: usize = 4096;
/// Left free in the frame for what the broker adds when it dead-letters.
const HEADROOM: usize = 2048;
/// The smallest `frame_max` that AMQP allows, which is magicbus's default.
const SMALLEST_FRAME: usize = 4096;
/// A reason may take this much of the headroom, since a cut of all of it would hide the cause.
const SHORT_REASON_BYTES: usize = 200;

/// What earlier attempts have written on a message.
#[derive(Clone, Default)]
pub(crate) struct History {
    pub(crate) attempts: u32,
    pub(crate) reason: Option<String>,
    pub(crate) failed_at: Option<SystemTime>,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) position: Option<Position>,
}

/// A message with no body, which the bus sends to its own subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    /// In the held queue: the message at this position went to the failure queue at this time.
    Failed(Position, SystemTime),
    /// In the held queue: the subscription that sent this position has read all that was before.
    End(Position),
    /// In the route's queue: the failure queue was purged at this time.
    Purged(SystemTime),
}

/// Reads and writes the copies of one route.
pub(crate) struct Copier {
    pub(crate) queue: String,
    /// The broker checks a copy's `user_id`, so one with our own login is known to be ours.
    login: Option<String>,
    frame_max: usize,
}

impl Copier {
    pub(crate) fn new(queue: &str, link: &Link) -> Self {
        let (queue, login) = (queue.to_owned(), link.user().map(str::to_owned));
        Self { queue, login, frame_max: link.frame_max() }
    }

    /// Reads a delivery, with its first exchange, key and sender put back.
    pub(crate) fn read(&self, delivery: Delivery) -> (Received, History) {
        let Delivery { exchange, routing_key, redelivered, properties: wire, body, .. } = delivery;
        let mut properties = Properties::read(&wire);
        let is_copy = properties.text_header(QUEUE) == Some(&self.queue);
        let text = |name| properties.text_header(name).filter(|_| is_copy);
        let mut history = if is_copy { History::read(&properties) } else { History::default() };
        // The broker does not say how long it has held a message, so its time counts from now.
        if let Some(expiration) = properties.expiration {
            history.expires_at = SystemTime::now().checked_add(expiration);
        }
        let is_own_exchange =
            exchange.strip_prefix(&self.queue).is_some_and(|it| it.starts_with('.'));
        let exchange = text(EXCHANGE).map_or(exchange, str::to_owned);
        let routing_key = text(ROUTING_KEY).map_or(routing_key, str::to_owned);
        let was_repaired = properties.headers.contains_key(ORIGINAL_PROPERTIES);
        let claimed_sender = text(USER_ID).map(str::to_owned);
        if claimed_sender.is_some() {
            let is_ours =
                is_own_exchange && self.login.is_some() && properties.user_id == self.login;
            properties.user_id = claimed_sender.clone().filter(|_| is_ours);
        }
        let received =
            Received { exchange, routing_key, properties, wire, body, ..Received::default() };
        (Received { redelivered, claimed_sender, was_repaired, ..received }, history)
    }

    /// The properties of a copy with this history.
    pub(crate) fn write(
        &self,
        received: &Received,
        history: &History,
    ) -> Result<BasicProperties, Error> {
        let (mut properties, mut headers) = plain(&received.wire, received.was_repaired);
        if received.properties.user_id.is_some() {
            properties.user_id.clone_from(&self.login);
        }
        // The held queue must keep its order.
        properties.priority.take_if(|_| history.position.is_some());
        let mut properties = properties.write()?;

        self.stamp(&mut headers, history)?;
        set_header(&mut headers, EXCHANGE, received.exchange.as_str().into())?;
        set_header(&mut headers, ROUTING_KEY, received.routing_key.as_str().into())?;
        if let Some(sender) = received.sender() {
            set_header(&mut headers, USER_ID, sender.into())?;
        }
        if let Some(reason) = &history.reason {
            set_header(&mut headers, REASON, "".into())?;
            let room =
                self.room_for_reason(header_frame_size(properties.with_headers(headers.clone())));
            set_header(&mut headers, REASON, Failure::cut(reason, room).into())?;
        }
        properties.with_headers(headers);
        Ok(properties)
    }

    pub(crate) fn write_marker(&self, marker: Marker) -> Result<BasicProperties, Error> {
        let (name, position, failed_at) = match marker {
            Marker::Failed(position, time) => ("failed", Some(position), Some(time)),
            Marker::End(position) => ("end", Some(position), None),
            Marker::Purged(time) => ("purged", None, Some(time)),
        };
        let mut headers = FieldTable::new();
        self.stamp(&mut headers, &History { position, failed_at, ..History::default() })?;
        set_header(&mut headers, MARKER, name.into())?;
        Ok(BasicProperties::default().with_persistence(true).with_headers(headers).finish())
    }

    /// A reason must not make a message unreadable for a peer with the smallest frames.
    fn room_for_reason(&self, used: usize) -> usize {
        match SMALLEST_FRAME.checked_sub(used) {
            Some(free) => free.saturating_sub(HEADROOM).max(free.min(SHORT_REASON_BYTES)),
            None => self.frame_max.saturating_sub(used + HEADROOM).min(REASON_BYTES),
        }
    }

    fn stamp(&self, headers: &mut FieldTable, history: &History) -> Result<(), Error> {
        let millis = |time| u64::try_from(since_epoch(time).as_millis()).unwrap_or(u64::MAX);
        for (name, number) in [
            (FORMAT, Some(2)),
            (ATTEMPTS, Some(history.attempts.into()).filter(|&count| count > 0)),
            (FAILED_AT, history.failed_at.map(millis)),
            (EXPIRES_AT, history.expires_at.map(millis)),
            (SEQUENCE, history.position.map(|position| position.sequence)),
        ] {
            if let Some(number) = number {
                set_header(headers, name, FieldValue::l(number.try_into().unwrap_or(i64::MAX)))?;
            }
        }
        if let Some(position) = history.position {
            set_header(headers, KEY, position.key.to_string().into())?;
        }
        Ok(set_header(headers, QUEUE, self.queue.as_str().into())?)
    }
}

impl History {
    fn read(properties: &Properties) -> Self {
        let number = |name| properties.headers.get(name).and_then(Value::as_u64);
        let time = |name| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(number(name)?));
        let key = properties.text_header(KEY).and_then(|key| key.parse().ok());
        Self {
            attempts: number(ATTEMPTS).map_or(0, |count| count.try_into().unwrap_or(u32::MAX)),
            reason: properties.text_header(REASON).map(str::to_owned),
            failed_at: time(FAILED_AT),
            expires_at: time(EXPIRES_AT),
            position: key.zip(number(SEQUENCE)).map(|(key, sequence)| Position { key, sequence }),
        }
    }
}

impl Marker {
    /// No copy has the header, so no sender's message can pass for a marker in the held queue.
    pub(super) fn read(properties: &Properties, history: &History) -> Option<Self> {
        match properties.text_header(MARKER)? {
            "failed" => Some(Self::Failed(history.position?, history.failed_at?)),
            "end" => Some(Self::End(history.position?)),
            "purged" => Some(Self::Purged(history.failed_at?)),
            _ => None,
        }
    }
}

/// The properties of a copy whose own headers leave no room for ours.
pub(super) fn without_history(original: &BasicProperties) -> Result<BasicProperties, Error> {
    let (properties, headers) = plain(original, false);
    Ok(properties.write()?.with_headers(headers).finish())
}

/// What every copy keeps. The headers stay apart, since JSON does not keep their exact types.
fn plain(original: &BasicProperties, is_repaired: bool) -> (Properties, FieldTable) {
    let mut kept = Properties::read(original);
    // The broker would refuse another user's id, and an expiry would empty the failure queue.
    (kept.user_id, kept.expiration, kept.transient) = (None, None, false);
    kept.headers.clear();
    let mut headers = FieldTable::new();
    for (name, value) in original.headers().map(FieldTable::as_ref).into_iter().flatten() {
        if !is_left_out(name.as_ref()) && (is_repaired || name.as_ref() != ORIGINAL_PROPERTIES) {
            headers.insert(name.clone(), value.clone());
        }
    }
    (kept, headers)
}

/// An old `x-death` would make the broker drop the copy as a cycle, and `CC` would route it.
fn is_left_out(header: &str) -> bool {
    [ATTEMPTS, REASON, FAILED_AT, EXPIRES_AT, USER_ID, KEY, SEQUENCE, MARKER].contains(&header)
        || ["CC", "x-death", "x-delivery-count", "x-acquired-count"].contains(&header)
        || ["x-first-death-", "x-last-death-"].iter().any(|start| header.starts_with(start))
}
