//! The queue of changes, and its bindings.

use std::convert::Infallible;
use std::sync::Arc;

use amqprs::channel::{QueueDeclareArguments, QueueDeleteArguments, QueueUnbindArguments};
use dispatcher_amqp_link::Link;
use dispatcher_core::Fault;
use dispatcher_query::Change;
use futures_util::FutureExt;

use super::engine::SharedEngine;
use super::setup::Setup;
use super::{Handle, installation};
use crate::amqp::{self, Consumer};

const PREFETCH: u16 = 128;

pub(super) struct Changes {
    link: Arc<Link>,
    exchange: String,
    queue: String,
    marker: String,
}

impl Changes {
    pub(super) fn new(link: Link, setup: &Setup) -> Self {
        let topology = &setup.topology;
        let (exchange, queue) = (topology.changes_exchange.clone(), topology.changes_queue.clone());
        Self { link: Arc::new(link), exchange, queue, marker: installation::first_marker(topology) }
    }

    /// Makes the queue anew. That drops a backlog which the first runs cover, bindings that no
    /// query needs, and a frozen replica that would go on being handed changes.
    pub(super) async fn subscribe(&self) -> Result<Consumer, Fault> {
        let delete = QueueDeleteArguments::new(&self.queue);
        let declare = QueueDeclareArguments::durable_client_named(&self.queue);
        let made = self.link.call(format!("declare {:?}", self.queue), async move |channel| {
            channel.queue_delete(delete).await?;
            channel.queue_declare(declare).await
        });
        made.await?;
        Consumer::start(self.link.clone(), &self.queue, PREFETCH).await
    }

    /// Deleting the exchange drops the bindings, and tells no consumer. Without the marker, a new
    /// replica would take this broker for another.
    pub(super) async fn check_exchanges(&self) -> Result<(), Fault> {
        self.link.find_exchange(&self.exchange).await?;
        Ok(self.link.find_exchange(&self.marker).await?)
    }

    pub(super) async fn bind(&self, key: &str) -> Result<(), Fault> {
        Ok(amqp::bind(&self.link, &self.queue, &self.exchange, key).await?)
    }

    pub(super) async fn unbind(&self, key: &str) -> Result<(), Fault> {
        let arguments = QueueUnbindArguments::new(&self.queue, &self.exchange, key);
        let unbound = self.link.call(format!("unbind {key:?}"), async move |channel| {
            channel.queue_unbind(arguments).await
        });
        Ok(unbound.await?)
    }

    pub(super) async fn follow(
        mut changes: Consumer,
        engine: &SharedEngine,
        handle: &Handle,
    ) -> Result<Infallible, Fault> {
        loop {
            let mut next = Some(changes.next().await?);
            let mut last_tag = 0;
            // All that has arrived goes in before a run can start.
            while let Some(delivery) = next {
                handle.state().status.changes += 1;
                match Change::parse(&delivery.body) {
                    Ok(change) => engine.update(|engine, now| engine.changed(&change, now)),
                    Err(_) => handle.warn(
                        &Fault::transient("a message in the queue of changes is not a change")
                            .with_fix("let only feeds with publish = \"changes\" use its exchange"),
                    ),
                }
                last_tag = delivery.tag;
                next = changes.next().now_or_never().transpose()?;
            }
            changes.ack(last_tag).await;
        }
    }

    pub(super) async fn close(&self) {
        self.link.close().await;
    }
}
