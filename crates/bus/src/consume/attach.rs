//! Opens a subscription's consuming connection.

use amqprs::{
    FieldValue,
    channel::{BasicConsumeArguments, BasicGetArguments, BasicQosArguments, ConsumerMessage},
};
use dispatcher_amqp_link::{Link, set_header};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{options::Intake, session::Delivery};
use crate::{Error, LinkError, LinkErrorKind, Topology, route::consumers};

/// The messages of the route's queue, and its due retries. The prefetch bounds each.
pub(super) struct Deliveries {
    messages: UnboundedReceiver<ConsumerMessage>,
    pub(super) retries: Option<UnboundedReceiver<ConsumerMessage>>,
}

impl Deliveries {
    pub(super) fn new(messages: UnboundedReceiver<ConsumerMessage>) -> Self {
        Self { messages, retries: None }
    }

    /// Takes from both at random, so that neither starves. It is cancel-safe.
    pub(super) async fn next(&mut self) -> Option<Delivery> {
        Delivery::new(tokio::select! {
            message = self.messages.recv() => message?,
            Some(retry) = async { self.retries.as_mut()?.recv().await } => retry,
        })
    }
}

/// Whether the route's queues have a consumer. A dead connection counts until the broker notices,
/// and until then the broker keeps its messages back and would hand out the ones behind them.
pub(super) async fn has_consumer(link: &Link, topology: &Topology) -> Result<bool, Error> {
    Ok(consumers(link, topology.inbox()?).await? > 0
        || consumers(link, &topology.held_queue()).await? > 0)
}

/// Whether this connection is now the only one that may consume. If not, it must be closed.
///
/// The broker's own single-active-consumer mode cannot be added to a queue that exists, and quorum
/// queues ignore an exclusive consumer.
pub(super) async fn take_lock(link: &Link, topology: &Topology) -> Result<bool, Error> {
    Ok(topology.lock_queue().declare_unless_locked(link).await?
        && !has_consumer(link, topology).await?)
}

/// Takes a queue's first message. Unlike a count, this waits for a quorum queue that is slow.
pub(super) async fn first_message(link: &Link, queue: &str) -> Result<Option<Delivery>, LinkError> {
    let get = BasicGetArguments::new(queue);
    let got = link.call(format!("read {queue:?}"), async |channel| channel.basic_get(get).await);
    Ok(got.await?.map(|(got, properties, body)| Delivery {
        tag: got.delivery_tag(),
        exchange: got.exchange().clone(),
        routing_key: got.routing_key().clone(),
        redelivered: got.redelivered(),
        properties,
        body,
    }))
}

/// The prefetch bounds the receiver.
pub(super) async fn consume(
    link: &Link,
    queue: &str,
    intake: &Intake,
) -> Result<UnboundedReceiver<ConsumerMessage>, LinkError> {
    let qos = BasicQosArguments::new(0, intake.prefetch, false);
    let mut consume = BasicConsumeArguments::new(queue, "");
    consume.exclusive = intake.exclusive;
    // Sent even where it is the default, because a stream refuses it. Nothing else tells a stream
    // from a queue before messages have been skipped.
    set_header(&mut consume.arguments, "x-priority", FieldValue::I(intake.priority))?;
    let consuming = link.call(format!("consume from {queue:?}"), async move |channel| {
        channel.basic_qos(qos).await?;
        channel.basic_consume_rx(consume).await
    });
    Ok(consuming.await?.1)
}

/// Names the fix for a stream.
pub(super) fn explain(error: LinkError, queue: &str) -> Error {
    if error.kind() == LinkErrorKind::Refused(406)
        && error.message().contains("rabbit_stream_queue")
    {
        return Error::config(format!(
            "{queue:?} is a stream, in which the bus cannot keep its place"
        ))
        .with_fix("bind a classic or quorum queue to the same exchange, and consume that");
    }
    error.into()
}
