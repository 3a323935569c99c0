//! The steps on a link that the client and the service both take.
//!
//! They use links rather than the bus, which would hide a lost connection. Both must know of one,
//! since replies or changes were then missed.

use std::sync::Arc;

use amqprs::BasicProperties;
use amqprs::channel::{
    BasicAckArguments, BasicConsumeArguments, BasicQosArguments, ConsumerMessage,
    QueueBindArguments,
};
use dispatcher_amqp_link::{Error, Link, Publication};
use dispatcher_core::Fault;
use tokio::sync::mpsc::UnboundedReceiver;

/// A subscription to one queue.
pub(crate) struct Consumer {
    link: Arc<Link>,
    /// The prefetch count bounds it.
    deliveries: UnboundedReceiver<ConsumerMessage>,
}

pub(crate) struct Delivery {
    pub(crate) tag: u64,
    #[cfg(feature = "service")]
    pub(crate) exchange: String,
    pub(crate) properties: BasicProperties,
    pub(crate) body: Vec<u8>,
}

impl Consumer {
    pub(crate) async fn start(link: Arc<Link>, queue: &str, prefetch: u16) -> Result<Self, Fault> {
        let arguments = BasicConsumeArguments::new(queue, "");
        let started = link.call(format!("consume from {queue:?}"), async move |channel| {
            channel.basic_qos(BasicQosArguments::new(0, prefetch, false)).await?;
            channel.basic_consume_rx(arguments).await
        });
        let (_, deliveries) = started.await.map_err(fault)?;
        Ok(Self { link, deliveries })
    }

    /// It is cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Delivery, Fault> {
        let message = tokio::select! {
            biased;
            error = self.link.liveness().ended() => return Err(fault(error)),
            message = self.deliveries.recv() => message,
        };
        let message = message.ok_or_else(|| {
            Fault::transient("the broker ended the subscription, or the connection was lost")
        })?;
        Ok(Delivery {
            tag: message.deliver.as_ref().map_or(0, |deliver| deliver.delivery_tag()),
            #[cfg(feature = "service")]
            exchange: message.deliver.map(|deliver| deliver.exchange().clone()).unwrap_or_default(),
            properties: message.basic_properties.unwrap_or_default(),
            body: message.content.unwrap_or_default(),
        })
    }

    /// Acknowledges everything up to `tag`. A failure shows at the next delivery.
    pub(crate) async fn ack(&self, tag: u64) {
        let _ = self.link.channel().basic_ack(BasicAckArguments::new(tag, true)).await;
    }
}

pub(crate) async fn bind(link: &Link, queue: &str, exchange: &str, key: &str) -> Result<(), Fault> {
    let arguments = QueueBindArguments::new(queue, exchange, key);
    let action = format!("bind {queue:?} to {exchange:?}");
    link.call(action, async move |channel| channel.queue_bind(arguments).await).await.map_err(fault)
}

#[cfg(feature = "service")]
pub(crate) async fn declare_exchange(link: &Link, name: &str, kind: &str) -> Result<(), Fault> {
    let exchange =
        amqprs::channel::ExchangeDeclareArguments::new(name, kind).durable(true).finish();
    link.declare_exchange(exchange).await.map_err(fault)
}

/// A persistent JSON message.
pub(crate) fn json<'a>(exchange: &'a str, routing_key: &'a str, body: Vec<u8>) -> Publication<'a> {
    let properties = BasicProperties::default()
        .with_content_type("application/json")
        .with_persistence(true)
        .finish();
    Publication { exchange, routing_key, mandatory: false, properties, body }
}

/// Whatever is wrong with the broker can be mended while we wait.
pub(crate) fn fault(error: Error) -> Fault {
    let fault = Fault::transient(error.message());
    match error.fix() {
        Some(fix) => fault.with_fix(fix),
        None => fault,
    }
}
