//! The queue through which an external feed's changes arrive.

use std::convert::Infallible;

use amqprs::channel::QueueDeclareArguments;
use dispatcher_core::Fault;
use dispatcher_query::Change;
use futures_util::FutureExt;
use tokio::task::yield_now;

use super::installation;
use super::session::LeaderSession;
use crate::Topology;
use crate::amqp::{self, Consumer};

const PREFETCH: u16 = 128;

impl LeaderSession {
    /// Deletes the queue, and for an external feed makes it anew. That drops a backlog which the first
    /// runs cover, bindings that no query needs, and a frozen instance that would go on being handed changes.
    pub(super) async fn subscribe(&self) -> Result<Option<Consumer>, Fault> {
        let queue = &self.setup.topology.changes_queue;
        amqp::delete_queue(&self.link, queue).await?;
        if self.setup.has_own_feed {
            return Ok(None);
        }
        let arguments = QueueDeclareArguments::durable_client_named(queue);
        amqp::declare_queue(&self.link, &format!("declare {queue:?}"), arguments).await?;
        Consumer::start(self.link.clone(), queue, PREFETCH).await.map(Some)
    }

    /// Deleting the exchange drops the bindings, and tells no consumer. Without the marker, a new
    /// instance would take this broker for another.
    pub(super) async fn check_exchanges(&self) -> Result<(), Fault> {
        let Topology { changes_exchange, register_exchange, .. } = &self.setup.topology;
        if !self.setup.has_own_feed {
            self.link.find_exchange(changes_exchange).await?;
        }
        Ok(self.link.find_exchange(&installation::marker(register_exchange)).await?)
    }

    /// Gives the engine the changes, if there is a queue, until the connection is lost.
    pub(super) async fn follow(&self, changes: Option<Consumer>) -> Result<Infallible, Fault> {
        let Some(mut changes) = changes else {
            return Err(self.link.liveness().ended().await.into());
        };
        loop {
            let mut next = Some(changes.next().await?);
            let mut last_tag = 0;
            while let Some(delivery) = next {
                self.setup.handle.state().status.changes += 1;
                match Change::parse(&delivery.body) {
                    Ok(change) => self.engine.update(|engine, now| engine.changed(&change, now)),
                    Err(_) => self.setup.handle.warn(
                        &Fault::transient("ignored a message that is not a change event").with_fix(
                            "let only dispatcherd feeds with publish = \"changes\" publish to \
                             topology.changes_exchange",
                        ),
                    ),
                }
                last_tag = delivery.tag;
                // A change can affect thousands of queries, and the lease must be renewed meanwhile.
                yield_now().await;
                next = changes.next().now_or_never().transpose()?;
            }
            changes.ack(last_tag).await;
        }
    }
}
