//! A message that a test has received.

use std::time::Instant;

use amqprs::{BasicProperties, FieldTable, FieldValue};
use serde_json::{Value, json};

/// A message as a consumer sees it.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The exchange that it was published to.
    pub exchange: String,
    /// Its routing key.
    pub routing_key: String,
    /// Whether the broker has handed it out before.
    pub redelivered: bool,
    /// Its properties, the headers among them.
    pub properties: BasicProperties,
    /// Its body.
    pub body: Vec<u8>,
    /// When it arrived.
    pub at: Instant,
}

impl Delivery {
    /// The message id, or an empty string.
    pub fn id(&self) -> &str {
        self.properties.message_id().map_or("", String::as_str)
    }

    /// The body as text.
    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).expect("a UTF-8 body")
    }

    /// The body as JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("a JSON body")
    }

    /// The headers as a JSON object.
    pub fn headers(&self) -> Value {
        self.properties.headers().map_or_else(|| json!({}), table_to_json)
    }

    /// Its place in the stream that it was read from.
    pub fn stream_offset(&self) -> Option<i64> {
        self.headers()["x-stream-offset"].as_i64()
    }

    pub(super) fn new(
        exchange: &str,
        routing_key: &str,
        redelivered: bool,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Self {
        let (exchange, routing_key) = (exchange.to_owned(), routing_key.to_owned());
        Self { exchange, routing_key, redelivered, properties, body, at: Instant::now() }
    }
}

fn table_to_json(table: &FieldTable) -> Value {
    table.as_ref().iter().map(|(name, value)| (name.to_string(), to_json(value))).collect()
}

fn to_json(value: &FieldValue) -> Value {
    match value {
        FieldValue::t(flag) => json!(flag),
        FieldValue::b(number) => json!(number),
        FieldValue::B(number) => json!(number),
        FieldValue::s(number) => json!(number),
        FieldValue::u(number) => json!(number),
        FieldValue::I(number) => json!(number),
        FieldValue::i(number) => json!(number),
        FieldValue::l(number) => json!(number),
        FieldValue::f(number) => json!(number),
        FieldValue::d(number) => json!(number),
        FieldValue::T(seconds) => json!(seconds),
        FieldValue::S(text) => json!(text.as_ref()),
        FieldValue::A(array) => Vec::from(array.clone()).iter().map(to_json).collect(),
        FieldValue::F(table) => table_to_json(table),
        FieldValue::V => Value::Null,
        FieldValue::D(_) | FieldValue::x(_) => json!(value.to_string()),
    }
}
