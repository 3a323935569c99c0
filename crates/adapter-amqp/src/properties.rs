//! A message's AMQP properties.

use std::time::SystemTime;

use amqprs::{BasicProperties, FieldTable, FieldValue};
use dispatcher_amqp_link::{Error, set_header, short};
use dispatcher_core::{CorrelationId, HeaderValue, Message};
use uuid::Uuid;

/// The content type of a message that has no envelope.
const PLAIN_JSON: &str = "application/json";

/// Makes random UUIDs without a system call for each.
pub(crate) struct CorrelationIds {
    /// The generator has only 64 bits of state. These bits keep publishers apart.
    mask: u128,
    generator: fastrand::Rng,
}

impl CorrelationIds {
    pub(crate) fn new() -> Self {
        Self { mask: Uuid::new_v4().as_u128(), generator: fastrand::Rng::new() }
    }

    fn next(&mut self) -> Uuid {
        let bytes = (self.mask ^ self.generator.u128(..)).to_be_bytes();
        uuid::Builder::from_random_bytes(bytes).into_uuid()
    }
}

pub(crate) fn of(message: &Message, ids: &mut CorrelationIds) -> Result<BasicProperties, Error> {
    let mut headers = FieldTable::new();
    for (name, value) in &message.headers {
        set_header(&mut headers, name, field(value))?;
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut properties = BasicProperties::default();
    properties
        .with_content_type(short("content type", &message.content_type)?)
        .with_persistence(true)
        .with_message_id(short("message id", &message.id)?)
        .with_timestamp(now.as_secs())
        .with_headers(headers);
    if let Some(message_type) = &message.message_type {
        properties.with_message_type(short("message type", message_type)?);
    }
    match &message.correlation_id {
        CorrelationId::Text(id) => {
            properties.with_correlation_id(short("correlation id", id)?);
        }
        // An envelope's readers would take a random id for that of a conversation.
        CorrelationId::Automatic if message.content_type == PLAIN_JSON => {
            let mut text = Uuid::encode_buffer();
            properties.with_correlation_id(ids.next().hyphenated().encode_lower(&mut text));
        }
        _ => {}
    }
    Ok(properties)
}

fn field(value: &HeaderValue) -> FieldValue {
    match value {
        HeaderValue::Text(text) => text.as_str().into(),
        HeaderValue::Integer(number) => FieldValue::l(*number),
        HeaderValue::Float(number) if number.is_finite() => FieldValue::d(*number),
        HeaderValue::Bool(flag) => FieldValue::t(*flag),
        // Erlang has no NaN or infinity, and JSON makes them null too.
        _ => FieldValue::V,
    }
}
