//! A plain AMQP client that shares no code with the one under test.

use amqprs::callbacks::{DefaultChannelCallback, DefaultConnectionCallback};
use amqprs::channel::{
    BasicGetArguments, BasicPublishArguments, BasicQosArguments, Channel, ExchangeDeclareArguments,
    ExchangeDeleteArguments, QueueBindArguments, QueueDeclareArguments, QueueDeleteArguments,
};
use amqprs::connection::{Connection, OpenConnectionArguments};
use amqprs::error::Error;
use amqprs::{BasicProperties, FieldTable, FieldValue};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use url::Url;

use super::Delivery;
use crate::{eventually, in_time, unique};

/// One connection with one channel. Everything that it declares is durable.
pub struct Amqp {
    uri: String,
    channel: Channel,
    connection: Connection,
}

impl Amqp {
    /// Connects to an `amqp://` URI, trying until the broker lets it in.
    pub async fn connect(uri: &str) -> Self {
        eventually("a connection to RabbitMQ", async || Self::try_connect(uri).await).await
    }

    /// Converts a JSON object of strings, integers, booleans and objects into an AMQP table.
    pub fn table(object: &Value) -> FieldTable {
        let mut table = FieldTable::new();
        for (name, value) in object.as_object().expect("a JSON object") {
            let value = match value {
                Value::String(text) => text.as_str().into(),
                Value::Bool(flag) => (*flag).into(),
                Value::Object(_) => Self::table(value).into(),
                _ => FieldValue::l(value.as_i64().expect("an integer")),
            };
            table.insert(name.as_str().try_into().expect("a short name"), value);
        }
        table
    }

    /// The channel, for what the other methods do not cover.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// The broker's version.
    pub fn version(&self) -> String {
        self.connection.server_properties().version().to_owned()
    }

    /// Declares an exchange of the type `kind`.
    pub async fn declare_exchange(&self, name: &str, kind: &str) {
        let args = ExchangeDeclareArguments::new(name, kind).durable(true).finish();
        call("exchange.declare", self.channel.exchange_declare(args)).await;
    }

    /// Declares a classic queue.
    pub async fn declare_queue(&self, name: &str) {
        self.declare_queue_with(name, json!({})).await;
    }

    /// Declares a queue with arguments, such as `json!({"x-queue-type": "quorum"})`.
    pub async fn declare_queue_with(&self, name: &str, arguments: Value) {
        let mut args = QueueDeclareArguments::durable_client_named(name);
        args.arguments(Self::table(&arguments));
        call("queue.declare", self.channel.queue_declare(args)).await;
    }

    /// Binds a queue. On a headers or fanout exchange it gets every message.
    pub async fn bind(&self, queue: &str, exchange: &str, routing_key: &str) {
        let args = QueueBindArguments::new(queue, exchange, routing_key);
        call("queue.bind", self.channel.queue_bind(args)).await;
    }

    /// Declares an exchange, binds a new queue that gets everything, and returns the queue's name.
    /// On a direct exchange it gets the messages with an empty routing key.
    pub async fn tap(&self, exchange: &str, kind: &str) -> String {
        let queue = unique("tap");
        self.declare_exchange(exchange, kind).await;
        self.declare_queue(&queue).await;
        self.bind(&queue, exchange, if kind == "topic" { "#" } else { "" }).await;
        queue
    }

    /// Deletes a queue with its messages.
    pub async fn delete_queue(&self, name: &str) {
        call("queue.delete", self.channel.queue_delete(QueueDeleteArguments::new(name))).await;
    }

    /// Deletes an exchange.
    pub async fn delete_exchange(&self, name: &str) {
        let args = ExchangeDeleteArguments::new(name);
        call("exchange.delete", self.channel.exchange_delete(args)).await;
    }

    /// How many messages are ready in a queue, which must exist.
    pub async fn count(&self, queue: &str) -> u32 {
        self.inspect(queue).await.expect("a queue that exists").0
    }

    /// How many consumers a queue has, which must exist.
    pub async fn consumers(&self, queue: &str) -> u32 {
        self.inspect(queue).await.expect("a queue that exists").1
    }

    /// Whether a queue exists.
    pub async fn queue_exists(&self, name: &str) -> bool {
        // A refusal costs the connection.
        Self::connect(&self.uri).await.inspect(name).await.is_some()
    }

    /// Whether an exchange exists.
    pub async fn exchange_exists(&self, name: &str) -> bool {
        let probe = Self::connect(&self.uri).await;
        let args = ExchangeDeclareArguments::new(name, "direct").passive(true).finish();
        in_time("exchange.declare", probe.channel.exchange_declare(args)).await.is_ok()
    }

    /// Publishes a message, and returns once the broker has read it.
    pub async fn publish(
        &self,
        exchange: &str,
        routing_key: &str,
        properties: BasicProperties,
        body: impl Into<Vec<u8>>,
    ) {
        let args = BasicPublishArguments::new(exchange, routing_key);
        call("basic.publish", self.channel.basic_publish(properties, body.into(), args)).await;
        // A channel answers in order, so any round trip shows that the publish was handled.
        call("basic.qos", self.channel.basic_qos(BasicQosArguments::new(0, 0, false))).await;
    }

    /// Takes the next message of a queue, if it has one.
    pub async fn get(&self, queue: &str) -> Option<Delivery> {
        let args = BasicGetArguments::new(queue).no_ack(true).finish();
        let (got, properties, body) = call("basic.get", self.channel.basic_get(args)).await?;
        Some(Delivery::new(got.exchange(), got.routing_key(), got.redelivered(), properties, body))
    }

    /// Waits for the next message of a queue and takes it.
    pub async fn next(&self, queue: &str) -> Delivery {
        eventually(&format!("a message in {queue}"), async || self.get(queue).await).await
    }

    /// Takes every message that is ready in a queue.
    pub async fn drain(&self, queue: &str) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        while let Some(delivery) = self.get(queue).await {
            deliveries.push(delivery);
        }
        deliveries
    }

    pub(super) async fn try_connect(uri: &str) -> Result<Self, Error> {
        let url = Url::parse(uri).expect("an AMQP URI");
        let part = |text: &str, default: &str| match text {
            "" => default.to_owned(),
            text => percent_decode_str(text).decode_utf8_lossy().into_owned(),
        };
        let mut args = OpenConnectionArguments::new(
            url.host_str().expect("a host"),
            url.port().unwrap_or(5672),
            &part(url.username(), "guest"),
            &part(url.password().unwrap_or(""), "guest"),
        );
        args.virtual_host(&part(url.path().trim_start_matches('/'), "/"));
        let connection = Connection::open(&args).await?;
        connection.register_callback(DefaultConnectionCallback).await?;
        let channel = connection.open_channel(None).await?;
        channel.register_callback(DefaultChannelCallback).await?;
        Ok(Self { uri: uri.to_owned(), channel, connection })
    }

    pub(super) fn is_open(&self) -> bool {
        self.connection.is_open() && self.channel.is_open()
    }

    async fn inspect(&self, queue: &str) -> Option<(u32, u32)> {
        let args = QueueDeclareArguments::new(queue).passive(true).finish();
        let reply = in_time("queue.declare", self.channel.queue_declare(args)).await;
        reply.ok()?.map(|(_, messages, consumers)| (messages, consumers))
    }
}

async fn call<T>(method: &str, reply: impl Future<Output = Result<T, Error>>) -> T {
    in_time(method, reply).await.unwrap_or_else(|error| panic!("{method} failed: {error}"))
}
