//! The queue of changes, and the bindings and feeds that fill it.

use std::convert::Infallible;

use amqprs::channel::QueueDeclareArguments;
use dispatcher_core::Fault;
use dispatcher_query::{Change, Namespace};
use futures_util::FutureExt;

use super::feeds::Begin;
use super::installation;
use super::session::LeaderSession;
use crate::Topology;
use crate::amqp::{self, Consumer};

const PREFETCH: u16 = 128;

impl LeaderSession {
    /// Makes the queue anew. That drops a backlog which the first runs cover, bindings that no
    /// query needs, and a frozen instance that would go on being handed changes.
    pub(super) async fn subscribe(&self) -> Result<Consumer, Fault> {
        let queue = &self.setup.topology.changes_queue;
        amqp::delete_queue(&self.link, queue).await?;
        let arguments = QueueDeclareArguments::durable_client_named(queue);
        amqp::declare_queue(&self.link, &format!("declare {queue:?}"), arguments).await?;
        Consumer::start(self.link.clone(), queue, PREFETCH).await
    }

    /// Deleting the exchange drops the bindings, and tells no consumer. Without the marker, a new
    /// instance would take this broker for another.
    pub(super) async fn check_exchanges(&self) -> Result<(), Fault> {
        let Topology { changes_exchange, register_exchange, .. } = &self.setup.topology;
        self.link.find_exchange(changes_exchange).await?;
        Ok(self.link.find_exchange(&installation::marker(register_exchange)).await?)
    }

    /// Gets the changes of a namespace, for a query that the engine is about to be given.
    pub(super) async fn watch(&self, namespace: &Namespace, begin: Begin) -> Result<(), Fault> {
        let Topology { changes_queue: queue, changes_exchange: exchange, .. } =
            &self.setup.topology;
        let Namespace { database, collection } = namespace;
        // An external feed can declare a deleted exchange again before we have missed it.
        let may_be_unbound = !self.setup.has_own_feed;
        if may_be_unbound || !self.is_watched(database, None) {
            amqp::bind(&self.link, queue, exchange, database).await?;
            self.feeds.start(database, begin);
        }
        if may_be_unbound || !self.is_watched(database, Some(collection)) {
            amqp::bind(&self.link, queue, exchange, &namespace.to_string()).await?;
        }
        Ok(())
    }

    /// Undoes [`Self::watch`], as far as no query in the engine needs it.
    pub(super) async fn unwatch(&self, namespace: &Namespace) -> Result<(), Fault> {
        let Topology { changes_queue: queue, changes_exchange: exchange, .. } =
            &self.setup.topology;
        let Namespace { database, collection } = namespace;
        if !self.is_watched(database, Some(collection)) {
            amqp::unbind(&self.link, queue, exchange, &namespace.to_string()).await?;
        }
        if !self.is_watched(database, None) {
            self.feeds.stop(database);
            amqp::unbind(&self.link, queue, exchange, database).await?;
        }
        Ok(())
    }

    pub(super) fn is_watched(&self, database: &str, collection: Option<&str>) -> bool {
        self.engine.inspect(|engine, _| engine.watches(database, collection))
    }

    pub(super) async fn follow(&self, mut changes: Consumer) -> Result<Infallible, Fault> {
        loop {
            let mut next = Some(changes.next().await?);
            let mut last_tag = 0;
            // All that has arrived goes in before a run can start.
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
                next = changes.next().now_or_never().transpose()?;
            }
            changes.ack(last_tag).await;
        }
    }
}
