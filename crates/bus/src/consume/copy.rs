//! The headers of a message in a retry or failure queue, in format 1.

use std::time::{Duration, SystemTime};

use amqprs::{BasicProperties, FieldTable, FieldValue};
use dispatcher_amqp_link::{header_frame_size, set_header};
use serde_json::Value;

use crate::{
    Error, FailedMessage, Failure, Message, Properties, message::Received, properties::since_epoch,
};

const FORMAT: &str = "bus-format";
/// The queue that the other headers are about. An application may pass them on to another.
const QUEUE: &str = "bus-queue";
const ATTEMPTS: &str = "bus-attempts";
const REASON: &str = "bus-reason";
const FAILED_AT: &str = "bus-failed-at";
const EXCHANGE: &str = "bus-exchange";
const ROUTING_KEY: &str = "bus-routing-key";
const USER_ID: &str = "bus-user-id";

const REASON_BYTES: usize = 4096;
/// Left free in the frame for what the broker adds when it dead-letters.
const HEADROOM: usize = 2048;

/// What earlier attempts have written on a message.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) attempts: u32,
    pub(crate) reason: Option<String>,
    pub(crate) failed_at: Option<SystemTime>,
}

/// Reads a delivery from `queue` or its failure queue, with its first exchange and key put back.
pub(crate) fn read(
    queue: &str,
    (exchange, routing_key): (&str, &str),
    wire: &BasicProperties,
    body: Vec<u8>,
) -> (Received, History) {
    let properties = Properties::read(wire);
    let ours = properties.text_header(QUEUE) == Some(queue);
    let header = |name| properties.headers.get(name).filter(|_| ours);
    let text = |name| header(name).and_then(Value::as_str);
    let number = |name| header(name).and_then(Value::as_u64);
    let history = History {
        attempts: number(ATTEMPTS).map_or(0, |count| count.try_into().unwrap_or(u32::MAX)),
        reason: text(REASON).map(str::to_owned),
        failed_at: number(FAILED_AT)
            .and_then(|millis| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))),
    };
    let exchange = text(EXCHANGE).unwrap_or(exchange).to_owned();
    let routing_key = text(ROUTING_KEY).unwrap_or(routing_key).to_owned();
    (Received { exchange, routing_key, properties, body, ..Received::default() }, history)
}

/// The properties of the copy that follows a failed attempt.
pub(super) fn failed(
    queue: &str,
    original: &BasicProperties,
    message: &Message,
    failure: &Failure,
    frame_max: usize,
) -> Result<BasicProperties, Error> {
    let (mut properties, mut headers) = fresh(queue, original, &message.received)?;
    set_attempts(&mut headers, message.attempt, Some(SystemTime::now()))?;
    properties.with_headers(headers.clone());
    let room = frame_max.saturating_sub(header_frame_size(&properties) + HEADROOM);
    set_header(&mut headers, REASON, failure.reason(room.min(REASON_BYTES)).into())?;
    properties.with_headers(headers);
    Ok(properties)
}

/// The properties of a copy that starts again from its first attempt.
pub(crate) fn redriven(
    queue: &str,
    original: &BasicProperties,
    received: &Received,
) -> Result<BasicProperties, Error> {
    let (mut properties, headers) = fresh(queue, original, received)?;
    properties.with_headers(headers);
    Ok(properties)
}

/// Gives the properties of a [`redriven`] copy their history back, for one that stays failed.
pub(crate) fn renewed(
    mut properties: BasicProperties,
    message: &FailedMessage,
) -> Result<BasicProperties, Error> {
    let mut headers = properties.headers().cloned().unwrap_or_default();
    set_attempts(&mut headers, message.attempts, message.failed_at)?;
    set_header(&mut headers, REASON, message.reason.as_str().into())?;
    properties.with_headers(headers);
    Ok(properties)
}

fn set_attempts(
    headers: &mut FieldTable,
    count: u32,
    last: Option<SystemTime>,
) -> Result<(), Error> {
    set_header(headers, ATTEMPTS, FieldValue::l(count.into()))?;
    if let Some(last) = last {
        let millis = i64::try_from(since_epoch(last).as_millis()).unwrap_or(i64::MAX);
        set_header(headers, FAILED_AT, FieldValue::l(millis))?;
    }
    Ok(())
}

fn fresh(
    queue: &str,
    original: &BasicProperties,
    received: &Received,
) -> Result<(BasicProperties, FieldTable), Error> {
    let mut kept = Properties::read(original);
    // The broker would refuse another user's id, and an expiry would empty the failure queue.
    let user = kept.user_id.take();
    (kept.expiration, kept.transient) = (None, false);
    // Copied below as they are, since JSON does not keep their exact types.
    kept.headers.clear();

    let mut headers = FieldTable::new();
    for (name, value) in original.headers().map(FieldTable::as_ref).into_iter().flatten() {
        if !is_spent(name.as_ref()) {
            headers.insert(name.clone(), value.clone());
        }
    }
    set_header(&mut headers, FORMAT, FieldValue::l(1))?;
    set_header(&mut headers, QUEUE, queue.into())?;
    set_header(&mut headers, EXCHANGE, received.exchange.as_str().into())?;
    set_header(&mut headers, ROUTING_KEY, received.routing_key.as_str().into())?;
    if let Some(user) = user {
        set_header(&mut headers, USER_ID, user.into())?;
    }
    Ok((kept.write()?, headers))
}

/// An old `x-death` would make the broker drop the copy as a cycle, and `CC` would route it.
fn is_spent(header: &str) -> bool {
    [ATTEMPTS, REASON, FAILED_AT, "CC", "x-death", "x-delivery-count", "x-acquired-count"]
        .contains(&header)
        || ["x-first-death-", "x-last-death-"].iter().any(|start| header.starts_with(start))
}
