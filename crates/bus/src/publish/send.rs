//! Sends on the connection that all of a broker's publishes share.

use std::sync::Arc;

use dispatcher_amqp_link::{Confirm, Publication};
use tokio::time::{Instant, timeout};

use super::Outbound;
use crate::{Error, ErrorKind, lock, properties::without_user_id, state::BrokerState};

impl BrokerState {
    /// Publishes within the time limit.
    pub(crate) async fn publish(&self, outbound: Outbound) -> Result<(), Error> {
        self.in_time(self.send(Arc::new(outbound))).await
    }

    /// Publishes a copy of a received message within the time limit.
    pub(crate) async fn publish_copy(&self, outbound: Outbound) -> Result<(), Error> {
        self.in_time(self.send_copy(Arc::new(outbound))).await
    }

    async fn in_time(&self, send: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        if let Ok(answer) = timeout(self.publish_timeout, send).await {
            return answer;
        }
        let late = format!("the broker did not confirm the message in {:?}", self.publish_timeout);
        Err(match self.publisher.outage() {
            Some(cause) => Error::new(ErrorKind::Timeout, format!("{late}: {cause}")).with_fix(
                cause.fix().unwrap_or("check that the broker is running and can be reached"),
            ),
            None => Error::new(ErrorKind::Timeout, late)
                .with_fix("check the broker for a memory or disk alarm"),
        })
    }

    /// Waits for the broker's answer, through any number of connections.
    async fn send(&self, outbound: Arc<Outbound>) -> Result<(), Error> {
        let mut confirm = self.publisher.publish(outbound.clone()).await?;
        if confirm == Confirm::Unroutable && outbound.has_queue {
            let mut again = outbound.clone();
            Arc::make_mut(&mut again).declared_after = Some(Instant::now());
            confirm = self.publisher.publish(again).await?;
        }
        match confirm {
            Confirm::Taken => Ok(()),
            Confirm::Refused => {
                Err(Error::new(ErrorKind::Nacked, "the broker did not take the message")
                    .with_fix("check for a full queue, and publish again"))
            }
            Confirm::Unroutable => {
                let Publication { exchange, routing_key, .. } = &outbound.message;
                let cause =
                    format!("no queue is bound to {exchange:?} for the key {routing_key:?}");
                Err(Error::new(ErrorKind::Unroutable, cause).with_fix(
                    "bind a queue for that key first, or call \
                     `allow_unroutable` to let the broker drop the message",
                ))
            }
        }
    }

    /// Sends a copy, without its `user_id` if the broker knows this connection by another name, as
    /// it does after a change of login or with a token.
    pub(crate) async fn send_copy(&self, mut copy: Arc<Outbound>) -> Result<(), Error> {
        let Some(user_id) = copy.message.properties.user_id() else { return self.send(copy).await };
        if lock(&self.refused_user_id).as_ref() != Some(user_id) {
            match self.send(copy.clone()).await {
                Err(error) if error.to_string().contains("PRECONDITION_FAILED - user_id") => {
                    *lock(&self.refused_user_id) = Some(user_id.clone());
                }
                answer => return answer,
            }
        }
        Arc::make_mut(&mut copy).message.properties = without_user_id(&copy.message.properties)?;
        self.send(copy).await
    }
}
