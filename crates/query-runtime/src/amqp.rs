//! The steps on a link that the client and the service both take.
//!
//! They use links rather than the bus, which would hide a lost connection. Both must know of one,
//! since replies or changes were then missed.

use std::sync::Arc;

use amqprs::BasicProperties;
use amqprs::channel::{
    BasicAckArguments, BasicConsumeArguments, ConsumerMessage, QueueBindArguments,
    QueueDeclareArguments,
};
use dispatcher_amqp_link::{Delivery, Error, Link, Publication};
use dispatcher_core::Fault;
use tokio::sync::mpsc::UnboundedReceiver;

/// A subscription to one queue.
pub(crate) struct Consumer {
    link: Arc<Link>,
    /// The prefetch count bounds it.
    deliveries: UnboundedReceiver<ConsumerMessage>,
}

impl Consumer {
    pub(crate) async fn start(link: Arc<Link>, queue: &str, prefetch: u16) -> Result<Self, Fault> {
        let deliveries = link.consume(BasicConsumeArguments::new(queue, ""), prefetch).await?;
        Ok(Self { link, deliveries })
    }

    /// It is cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Delivery, Fault> {
        let message = tokio::select! {
            biased;
            error = self.link.liveness().ended() => return Err(error.into()),
            message = self.deliveries.recv() => message,
        };
        message.and_then(Delivery::new).ok_or_else(|| {
            Fault::transient("the broker ended the subscription, or the connection was lost")
        })
    }

    /// Acknowledges everything up to `tag`. A failure shows at the next delivery.
    pub(crate) async fn ack(&self, tag: u64) {
        let _ = self.link.channel().basic_ack(BasicAckArguments::new(tag, true)).await;
    }
}

pub(crate) async fn bind(link: &Link, queue: &str, exchange: &str, key: &str) -> Result<(), Error> {
    let arguments = QueueBindArguments::new(queue, exchange, key);
    let action = format!("bind {queue:?} to {exchange:?}");
    link.call(action, async move |channel| channel.queue_bind(arguments).await).await
}

/// Gives the queue's name, which the broker may have chosen.
pub(crate) async fn declare_queue(
    link: &Link,
    action: &str,
    queue: QueueDeclareArguments,
) -> Result<String, Error> {
    let declared = link.call(action, async move |channel| channel.queue_declare(queue).await);
    Ok(declared.await?.unwrap_or_default().0)
}

#[cfg(feature = "service")]
pub(crate) async fn unbind(
    link: &Link,
    queue: &str,
    exchange: &str,
    key: &str,
) -> Result<(), Error> {
    let arguments = amqprs::channel::QueueUnbindArguments::new(queue, exchange, key);
    let action = format!("unbind {queue:?} from {exchange:?}");
    link.call(action, async move |channel| channel.queue_unbind(arguments).await).await
}

#[cfg(feature = "service")]
pub(crate) async fn delete_queue(link: &Link, queue: &str) -> Result<(), Error> {
    let arguments = amqprs::channel::QueueDeleteArguments::new(queue);
    let action = format!("delete {queue:?}");
    link.call(action, async move |channel| channel.queue_delete(arguments).await).await.map(drop)
}

#[cfg(feature = "service")]
pub(crate) async fn declare_exchange(link: &Link, name: &str, kind: &str) -> Result<(), Error> {
    let exchange =
        amqprs::channel::ExchangeDeclareArguments::new(name, kind).durable(true).finish();
    link.declare_exchange(exchange).await
}

/// A persistent JSON message.
pub(crate) fn json(
    exchange: &str,
    routing_key: &str,
    body: Vec<u8>,
    correlation_id: Option<&str>,
) -> Publication {
    let mut properties = BasicProperties::default();
    properties.with_content_type("application/json").with_persistence(true);
    if let Some(id) = correlation_id {
        properties.with_correlation_id(id);
    }
    let (exchange, routing_key) = (exchange.to_owned(), routing_key.to_owned());
    Publication { exchange, routing_key, mandatory: false, properties, body }
}
