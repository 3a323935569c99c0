//! Which queues a subscription needs beside its route's.

use super::pipeline::Pipeline;
use crate::{Error, Route, Topology};

/// The route's topology, with the queues that the subscription adds.
pub(super) struct Plan {
    pub(super) topology: Topology,
    pub(super) queue: String,
    /// Without them a retry waits in place.
    pub(super) has_retry_queues: bool,
    /// With it, the subscription is also its queue's only consumer.
    pub(super) has_held_queue: bool,
}

impl Plan {
    pub(super) fn new(route: &Route, pipeline: &Pipeline) -> Result<Self, Error> {
        let mut topology = route.topology();
        let (queue, retry) = (topology.consumed_queue()?.to_owned(), pipeline.stages.retry);
        let is_ordered = pipeline.is_ordered();
        // Only a message in a failure queue of ours can be redriven to its place in the order.
        if is_ordered || !topology.is_dead_lettering() {
            topology = topology.with_failure_queue();
        }
        let has_retry_queues =
            topology.allows_retry_queues() && !is_ordered && retry.after(1).is_some();
        if has_retry_queues {
            topology = topology.with_retries(&retry.delays());
        } else if !topology.no_ack {
            retry.check_hold()?;
        }
        let has_held_queue = is_ordered && !topology.is_private();
        if has_held_queue {
            topology = topology.with_held_queue();
        }
        Ok(Self { topology, queue, has_retry_queues, has_held_queue })
    }
}
