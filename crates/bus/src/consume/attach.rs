//! Opens a subscription's consuming connection.

use amqprs::{FieldValue, channel::BasicConsumeArguments};
use dispatcher_amqp_link::{self as amqp, Delivery, Link, set_header};

use super::{
    options::ConsumeOptions,
    pipeline::Pipeline,
    prefetch::{Receiver, Reservation, Window},
};
use crate::{
    Error, Route, Topology,
    route::{answered_consumers, consumers},
};

/// The messages of the route's queue, and its due retries. The prefetch bounds each.
pub(super) struct Deliveries {
    pub(super) messages: Receiver,
    pub(super) retries: Option<Receiver>,
}

impl Deliveries {
    /// Takes from both at random, so that neither starves. It is cancel-safe.
    pub(super) async fn next(&mut self) -> Option<(Delivery, Reservation)> {
        tokio::select! {
            message = self.messages.recv() => message,
            Some(retry) = async { self.retries.as_mut()?.recv().await } => Some(retry),
        }
    }
}

/// The route's topology, with the queues that the subscription adds.
pub(super) fn topology(route: &Route, pipeline: &Pipeline) -> Result<Topology, Error> {
    let (mut topology, retry) = (route.topology(), pipeline.stages.retry);
    let is_ordered = pipeline.is_ordered();
    // Only a message in a failure queue of ours can be redriven to its place in the order.
    if is_ordered || !topology.is_dead_lettering() {
        topology = topology.with_failure_queue();
    }
    if topology.allows_retry_queues() && !is_ordered && retry.after(1).is_some() {
        topology = topology.with_retries(&retry.delays());
    } else if !topology.no_ack {
        retry.check_hold()?;
    }
    Ok(if is_ordered && !topology.is_private() { topology.with_held_queue() } else { topology })
}

/// Whether the route's queues have a consumer. A dead connection counts until the broker notices,
/// and until then the broker keeps its messages back and would hand out the ones behind them.
pub(super) async fn has_consumer(link: &Link, topology: &Topology) -> Result<bool, Error> {
    Ok(consumers(link, topology.consumed_queue()?).await? > 0
        || consumers(link, &topology.held_queue()).await? > 0)
}

/// Whether this connection is now the only one that may consume. If not, it must be closed.
///
/// The broker's own single-active-consumer mode cannot be added to a queue that exists, and quorum
/// queues ignore an exclusive consumer.
pub(super) async fn take_lock(link: &Link, topology: &Topology) -> Result<bool, Error> {
    if !topology.declare_lock_queue(link).await? {
        return Ok(false);
    }
    // The lock can be free before a quorum queue has taken its last owner's messages back, and a
    // slow queue serves a new consumer before it does that. So the queue itself must answer.
    for queue in [topology.consumed_queue()?, &topology.held_queue()] {
        if answered_consumers(link, queue).await? > 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(super) async fn consume(
    link: &Link,
    queue: &str,
    consuming: &ConsumeOptions,
    window: &Window,
) -> Result<Receiver, amqp::Error> {
    let mut consume = BasicConsumeArguments::new(queue, "");
    consume.exclusive = consuming.exclusive;
    // Sent even where it is the default, because a stream refuses it. Nothing else tells a stream
    // from a queue before messages have been skipped.
    set_header(&mut consume.arguments, "x-priority", FieldValue::I(consuming.priority))?;
    Ok(window.meter(link.consume(consume, window.count).await?))
}

/// Names the fix for a stream.
pub(super) fn explain(error: amqp::Error, queue: &str) -> Error {
    if error.kind() == amqp::ErrorKind::Refused(406)
        && error.message().contains("rabbit_stream_queue")
    {
        return Error::config(format!("{queue:?} is a stream, and `start` consumes only queues"))
            .with_fix("read it with `start_stream`");
    }
    error.into()
}
