//! The requests that listing, redriving and purging share.

use std::sync::Arc;

use amqprs::BasicProperties;
use dispatcher_amqp_link::Link;

use crate::{Broker, Error, Topology, consume::copy::Copier, publish::Outbound};

#[derive(Clone, Debug)]
pub(super) struct FailureQueue {
    pub(super) broker: Broker,
    pub(super) topology: Topology,
}

impl FailureQueue {
    pub(super) fn name(&self) -> Result<&str, Error> {
        self.topology.failed.as_deref().ok_or_else(|| {
            Error::config("the route has no failure queue")
                .with_fix("use a worker's route, or a durable queue")
        })
    }

    pub(super) fn copier(&self, link: &Link) -> Result<Copier, Error> {
        let (queue, login) =
            (self.topology.consumed_queue()?.to_owned(), link.user().map(str::to_owned));
        Ok(Copier { queue, login, frame_max: link.frame_max() })
    }

    /// Publishes to one of the route's queues alone.
    pub(super) async fn publish(
        &self,
        queue: &str,
        key: &str,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Result<(), Error> {
        let _running = self.broker.state.begin_call()?;
        let (exchange, binding) =
            (self.topology.retry_exchange(), self.topology.binding_to(queue, key));
        let outbound =
            Outbound::for_route_queue(exchange, key, Arc::new(binding), properties, body);
        self.broker.state.publish_copy(outbound).await
    }

    pub(super) async fn open(&self) -> Result<(Link, u32), Error> {
        let queue = self.name()?;
        // The broker can dead-letter a message that amqprs cannot read.
        let link =
            self.broker.state.connector.open_repairing(&format!("{queue} (reading)")).await?;
        let count = link.find_queue(queue).await?;
        Ok((link, count))
    }
}
