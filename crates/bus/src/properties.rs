//! A message's AMQP properties, in plain Rust types.

use std::time::{Duration, SystemTime};

use amqprs::{BasicProperties, FieldTable, FieldValue};
use dispatcher_amqp_link::{set_header, short};
use serde_json::{Map, Value};

use crate::Error;

/// A message's AMQP properties. An empty string on the wire, as magicbus sends, reads as `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Properties {
    /// A publisher makes a UUID unless it is given an id.
    pub message_id: Option<String>,
    /// The `type` property.
    pub message_type: Option<String>,
    /// The body's media type.
    pub content_type: Option<String>,
    /// The body's encoding, such as `gzip`.
    pub content_encoding: Option<String>,
    /// Ties a reply to its request.
    pub correlation_id: Option<String>,
    /// Where a reply should go.
    pub reply_to: Option<String>,
    /// The sender's login, which the broker has checked. A retried or redriven message keeps it if
    /// the copy was made under the login that now reads it; see
    /// [`Message::claimed_sender`](crate::Message::claimed_sender).
    pub user_id: Option<String>,
    /// The sending application.
    pub app_id: Option<String>,
    /// When it was sent, in whole seconds.
    pub timestamp: Option<SystemTime>,
    /// How long it may wait in a queue. A retry that comes later than that is not handled.
    pub expiration: Option<Duration>,
    /// Its place in a priority queue.
    pub priority: Option<u8>,
    /// Whether the broker may lose it in a restart.
    pub transient: bool,
    /// The application's headers.
    pub headers: Map<String, Value>,
}

impl Properties {
    pub(crate) fn read(wire: &BasicProperties) -> Self {
        let text = |text: Option<&String>| text.filter(|text| !text.is_empty()).cloned();
        let time = |seconds| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds));
        Self {
            message_id: text(wire.message_id()),
            message_type: text(wire.message_type()),
            content_type: text(wire.content_type()),
            content_encoding: text(wire.content_encoding()),
            correlation_id: text(wire.correlation_id()),
            reply_to: text(wire.reply_to()),
            user_id: text(wire.user_id()),
            app_id: text(wire.app_id()),
            timestamp: wire.timestamp().and_then(time),
            expiration: wire.expiration().and_then(|ms| ms.parse().ok()).map(Duration::from_millis),
            priority: wire.priority(),
            transient: wire.delivery_mode() != Some(2),
            headers: wire.headers().map(object).unwrap_or_default(),
        }
    }

    pub(crate) fn write(&self) -> Result<BasicProperties, Error> {
        type Set = for<'a> fn(&'a mut BasicProperties, &str) -> &'a mut BasicProperties;
        let texts: [(_, _, Set); 8] = [
            ("message id", &self.message_id, BasicProperties::with_message_id),
            ("message type", &self.message_type, BasicProperties::with_message_type),
            ("content type", &self.content_type, BasicProperties::with_content_type),
            ("content encoding", &self.content_encoding, BasicProperties::with_content_encoding),
            ("correlation id", &self.correlation_id, BasicProperties::with_correlation_id),
            ("reply address", &self.reply_to, BasicProperties::with_reply_to),
            ("user id", &self.user_id, BasicProperties::with_user_id),
            ("app id", &self.app_id, BasicProperties::with_app_id),
        ];
        let mut wire = BasicProperties::default();
        for (what, text, set) in texts {
            if let Some(text) = text {
                set(&mut wire, short(what, text)?);
            }
        }
        wire.with_persistence(!self.transient);
        if let Some(time) = self.timestamp {
            wire.with_timestamp(since_epoch(time).as_secs());
        }
        if let Some(expiration) = self.expiration {
            wire.with_expiration(&expiration.as_millis().to_string());
        }
        if let Some(priority) = self.priority {
            wire.with_priority(priority);
        }
        if !self.headers.is_empty() {
            wire.with_headers(table(&self.headers)?);
        }
        Ok(wire)
    }

    /// Whether it has a quorum queue's count of deliveries. From RabbitMQ 4.3 on, a nack adds only
    /// to the second.
    pub(crate) fn is_from_quorum_queue(&self) -> bool {
        ["x-delivery-count", "x-acquired-count"].iter().any(|name| self.headers.contains_key(*name))
    }

    /// By default a quorum queue drops or dead-letters a message after 20 deliveries.
    pub(crate) fn is_near_delivery_limit(&self) -> bool {
        self.headers.get("x-delivery-count").and_then(Value::as_u64) >= Some(10)
    }

    pub(crate) fn text_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.as_str()
    }
}

/// The same properties, with the headers in their exact types.
pub(crate) fn without_user_id(wire: &BasicProperties) -> Result<BasicProperties, Error> {
    let mut changed =
        Properties { user_id: None, headers: Map::new(), ..Properties::read(wire) }.write()?;
    changed.with_headers(wire.headers().cloned().unwrap_or_default());
    Ok(changed)
}

pub(crate) fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

pub(crate) fn table(object: &Map<String, Value>) -> Result<FieldTable, Error> {
    let mut table = FieldTable::new();
    for (name, value) in object {
        set_header(&mut table, name, field(value)?)?;
    }
    Ok(table)
}

fn field(value: &Value) -> Result<FieldValue, Error> {
    Ok(match value {
        Value::Null => FieldValue::V,
        Value::Bool(flag) => FieldValue::t(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => FieldValue::l(whole),
            None => number.as_f64().map_or(FieldValue::V, FieldValue::d),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => {
            let items = items.iter().map(field).collect::<Result<Vec<_>, _>>()?;
            FieldValue::A(items.try_into().map_err(Error::invalid)?)
        }
        Value::Object(object) => FieldValue::F(table(object)?),
    })
}

fn object(table: &FieldTable) -> Map<String, Value> {
    table.as_ref().iter().map(|(name, field)| (name.as_ref().clone(), value(field))).collect()
}

fn value(field: &FieldValue) -> Value {
    match field {
        FieldValue::V => Value::Null,
        FieldValue::t(flag) => (*flag).into(),
        FieldValue::b(number) => (*number).into(),
        FieldValue::B(number) => (*number).into(),
        FieldValue::s(number) => (*number).into(),
        FieldValue::u(number) => (*number).into(),
        FieldValue::I(number) => (*number).into(),
        FieldValue::i(number) => (*number).into(),
        FieldValue::l(number) => (*number).into(),
        FieldValue::f(number) => (*number).into(),
        FieldValue::d(number) => (*number).into(),
        FieldValue::T(seconds) => (*seconds).into(),
        FieldValue::D(decimal) => decimal.to_string().into(),
        FieldValue::S(text) => text.as_ref().as_str().into(),
        FieldValue::x(bytes) => Vec::from(bytes.clone()).into(),
        FieldValue::A(items) => Vec::from(items.clone()).iter().map(value).collect(),
        FieldValue::F(table) => object(table).into(),
    }
}
