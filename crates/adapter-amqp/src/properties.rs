//! A message's AMQP properties.

use std::time::SystemTime;

use amqprs::{BasicProperties, FieldTable, FieldValue};
use dispatcher_amqp_link::{CorrelationIds, Error, set_header, short};
use dispatcher_core::{HeaderValue, Message};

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
    if let Some(id) = ids.of(message) {
        properties.with_correlation_id(short("correlation id", id)?);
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
