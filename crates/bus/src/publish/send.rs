//! The connection that all of a broker's publishes share.

use std::sync::{Arc, Mutex};

use amqprs::BasicProperties;
use dispatcher_amqp_link::{self as amqp, Confirm, Publication};
use dispatcher_core::publishing::Resend;
use tokio::time::Instant;

use super::declarer::{Declarer, Destination};
use crate::{Binder, Connector, Error, ErrorKind, Topology, lock, properties::without_user_id};

pub(crate) struct PublishConnection {
    pub(crate) publisher: amqp::Publisher<Declarer>,
    /// A login that the broker did not accept as the `user_id` of a copy.
    refused_user_id: Mutex<Option<String>>,
}

/// A message that is ready to be sent.
#[derive(Clone)]
pub(crate) struct Outbound {
    pub(crate) message: Publication,
    /// Declared before the first message to this exchange on each connection.
    pub(crate) topology: Arc<Topology>,
    /// Whether `topology` holds the message's queue, so that declaring it again cures a return.
    pub(crate) has_queue: bool,
}

impl Outbound {
    /// A message for the one queue that `key` leads to from a route's retry exchange.
    pub(crate) fn for_route_queue(
        exchange: String,
        key: &str,
        topology: Arc<Topology>,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Self {
        let routing_key = key.to_owned();
        let message = Publication { exchange, routing_key, mandatory: true, properties, body };
        Self { message, topology, has_queue: true }
    }
}

impl PublishConnection {
    pub(crate) async fn open(
        connector: &Connector,
        name: &str,
        binder: Binder,
    ) -> Result<Self, Error> {
        let publisher =
            amqp::Publisher::open(connector, name, Resend::Always, Declarer::new(binder));
        Ok(Self { publisher: publisher.await?, refused_user_id: Mutex::default() })
    }

    /// Waits for the broker's answer, through any number of connections.
    pub(crate) async fn send(&self, outbound: Outbound) -> Result<(), Error> {
        let repairable = outbound.has_queue.then(|| Box::new(outbound.clone()));
        match (self.submit(outbound, None).await, repairable) {
            (Err(error), Some(outbound)) if error.kind() == ErrorKind::Unroutable => {
                self.submit(*outbound, Some(Instant::now())).await
            }
            (answer, _) => answer,
        }
    }

    /// Sends a copy, without its `user_id` if the broker knows this connection by another name, as
    /// it does after a change of login or with a token.
    pub(crate) async fn send_copy(&self, mut copy: Outbound) -> Result<(), Error> {
        let Some(user_id) = copy.message.properties.user_id() else { return self.send(copy).await };
        if lock(&self.refused_user_id).as_ref() != Some(user_id) {
            match self.send(copy.clone()).await {
                Err(error) if error.to_string().contains("PRECONDITION_FAILED - user_id") => {
                    *lock(&self.refused_user_id) = Some(user_id.clone());
                }
                answer => return answer,
            }
        }
        copy.message.properties = without_user_id(&copy.message.properties)?;
        self.send(copy).await
    }

    fn submit(
        &self,
        Outbound { message, topology, has_queue }: Outbound,
        declared_after: Option<Instant>,
    ) -> impl Future<Output = Result<(), Error>> {
        let address =
            message.mandatory.then(|| (message.exchange.clone(), message.routing_key.clone()));
        let confirmation =
            self.publisher.publish(message, Destination { topology, has_queue, declared_after });
        async move {
            match confirmation.await? {
                Confirm::Taken => Ok(()),
                Confirm::Refused => {
                    Err(Error::new(ErrorKind::Nacked, "the broker did not take the message")
                        .with_fix("check for a full queue, and publish again"))
                }
                Confirm::Unroutable => {
                    let (exchange, key) = address.unwrap_or_default();
                    let cause = format!("no queue is bound to {exchange:?} for the key {key:?}");
                    Err(Error::new(ErrorKind::Unroutable, cause))
                }
            }
        }
    }
}
