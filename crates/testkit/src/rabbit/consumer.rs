//! Collects a queue's messages, through broker restarts.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use amqprs::channel::{BasicAckArguments, BasicConsumeArguments, BasicQosArguments};
use amqprs::{BasicProperties, FieldTable, FieldValue};
use serde_json::{Value, json};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::Amqp;
use crate::background::BACKGROUND;
use crate::eventually;

/// Acknowledges and keeps every message of a queue, and reconnects until it is dropped.
#[derive(Debug)]
pub struct Consumer {
    received: Arc<Mutex<Vec<Delivery>>>,
    task: AbortHandle,
}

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

impl Consumer {
    /// Starts to consume `queue`, trying `uris` in turn.
    pub fn start(uris: Vec<String>, queue: &str) -> Self {
        Self::paced(uris, queue, Duration::ZERO)
    }

    /// Starts a slow consumer, which takes one message at a time and spends `pause` on it.
    pub fn paced(uris: Vec<String>, queue: &str, pause: Duration) -> Self {
        let received = Arc::new(Mutex::new(Vec::new()));
        let (queue, into) = (queue.to_owned(), received.clone());
        let task = BACKGROUND.spawn(async move {
            for index in (0..uris.len()).cycle() {
                collect(&uris[index], &queue, pause, &into).await;
                sleep(Duration::from_millis(200)).await;
            }
        });
        Self { received, task: task.abort_handle() }
    }

    /// How many messages have arrived.
    pub fn count(&self) -> usize {
        self.received.lock().unwrap().len()
    }

    /// The messages so far, in their order of arrival.
    pub fn received(&self) -> Vec<Delivery> {
        self.received.lock().unwrap().clone()
    }

    /// The message ids so far, in their order of arrival.
    pub fn ids(&self) -> Vec<String> {
        self.received.lock().unwrap().iter().map(|delivery| delivery.id().to_owned()).collect()
    }

    /// Waits until at least `count` messages have arrived, and returns all so far.
    pub async fn wait_for(&self, count: usize) -> Vec<Delivery> {
        eventually(&format!("{count} messages"), async || match self.count() {
            arrived if arrived < count => Err(format!("{arrived} arrived")),
            _ => Ok(self.received()),
        })
        .await
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.task.abort();
    }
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

/// Consumes until the connection fails.
async fn collect(
    uri: &str,
    queue: &str,
    pause: Duration,
    into: &Mutex<Vec<Delivery>>,
) -> Option<()> {
    let subscribe = async {
        let amqp = Amqp::try_connect(uri).await?;
        let prefetch = if pause.is_zero() { 500 } else { 1 };
        amqp.channel().basic_qos(BasicQosArguments::new(0, prefetch, false)).await?;
        let subscription = amqp.channel().basic_consume_rx(BasicConsumeArguments::new(queue, ""));
        subscription.await.map(|(_, messages)| (amqp, messages))
    };
    let (amqp, mut messages) = timeout(Duration::from_secs(20), subscribe).await.ok()?.ok()?;
    loop {
        let Ok(message) = timeout(Duration::from_millis(500), messages.recv()).await else {
            amqp.is_open().then_some(())?;
            continue;
        };
        let message = message?;
        let deliver = message.deliver?;
        into.lock().unwrap().push(Delivery::new(
            deliver.exchange(),
            deliver.routing_key(),
            deliver.redelivered(),
            message.basic_properties?,
            message.content.unwrap_or_default(),
        ));
        if !pause.is_zero() {
            sleep(pause).await;
        }
        amqp.channel()
            .basic_ack(BasicAckArguments::new(deliver.delivery_tag(), false))
            .await
            .ok()?;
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
