//! The callbacks for what the broker sends by itself: confirms, returns, and why a link ended.

use std::sync::{Arc, OnceLock};

use amqprs::{
    Ack, BasicProperties, Cancel, Close, CloseChannel, Nack, Return,
    callbacks::{ChannelCallback, ConnectionCallback},
    channel::Channel,
    connection::Connection,
    error::Error as DriverError,
};
use async_trait::async_trait;
use tokio::sync::SetOnce;

use crate::{Error, ErrorKind, connection_limit::Slot};

/// Tells whether a link has ended, and why. It does not keep the link open.
#[derive(Clone, Debug, Default)]
pub struct Liveness(Arc<SetOnce<Error>>);

impl Liveness {
    /// Why the link ended, if it has.
    pub fn failure(&self) -> Option<&Error> {
        self.0.get()
    }

    /// Waits for the link to end. It is cancel-safe.
    pub async fn ended(&self) -> Error {
        self.0.wait().await.clone()
    }

    /// Only the first reason is kept.
    pub(crate) fn end(&self, reason: Error) {
        let _ = self.0.set(reason);
    }
}

pub(crate) trait OnConfirm: Send + Sync {
    fn settled(&self, tag: u64, multiple: bool, taken: bool);
    fn returned(&self, exchange: &str, routing_key: &str, properties: &BasicProperties);
}

/// What a link shares with its two listeners.
#[derive(Default)]
pub(crate) struct LinkState {
    pub(crate) liveness: Liveness,
    pub(crate) on_confirm: OnceLock<Arc<dyn OnConfirm>>,
    /// What the broker said when it closed the channel or the connection.
    reason: OnceLock<Error>,
}

pub(crate) struct ConnectionListener {
    pub(crate) state: Arc<LinkState>,
    /// amqprs drops this callback with the socket, which can be long after the link was dropped.
    pub(crate) _slot: Slot,
}

#[async_trait]
impl ConnectionCallback for ConnectionListener {
    async fn close(&mut self, _: &Connection, close: Close) -> Result<(), DriverError> {
        let (code, text) = (close.reply_code(), close.reply_text());
        let _ = self.state.reason.set(match code {
            // A shutdown or an operator closed it, or the broker failed: no request was at fault.
            320 | 541 => {
                Error::new(ErrorKind::Lost, format!("the broker closed the connection: {text}"))
            }
            _ => Error::refused(code, text),
        });
        Ok(())
    }

    async fn blocked(&mut self, _: &Connection, _: String) {}

    async fn unblocked(&mut self, _: &Connection) {}

    async fn secret_updated(&mut self, _: &Connection) {}
}

pub(crate) struct ChannelListener(pub(crate) Arc<LinkState>);

#[async_trait]
impl ChannelCallback for ChannelListener {
    async fn close(&mut self, _: &Channel, close: CloseChannel) -> Result<(), DriverError> {
        let _ = self.0.reason.set(Error::refused(close.reply_code(), close.reply_text()));
        // After `Ok` amqprs replies, and panics if the socket has gone. The connection is
        // finished either way.
        Err(DriverError::ChannelUseError(String::new()))
    }

    /// The consumer's receiver closes too, but a busy consumer reads that only after its backlog.
    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Result<(), DriverError> {
        let cause = "the broker cancelled the consumer, as it does when the queue is deleted, \
                     or from RabbitMQ 4.3 on at a consumer timeout";
        self.0.liveness.end(Error::new(ErrorKind::Lost, cause));
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, active: bool) -> Result<bool, DriverError> {
        Ok(active)
    }

    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        if let Some(on_confirm) = self.0.on_confirm.get() {
            on_confirm.settled(ack.delivery_tag(), ack.mutiple(), true);
        }
    }

    async fn publish_nack(&mut self, _: &Channel, nack: Nack) {
        if let Some(on_confirm) = self.0.on_confirm.get() {
            on_confirm.settled(nack.delivery_tag(), nack.multiple(), false);
        }
    }

    async fn publish_return(
        &mut self,
        _: &Channel,
        returned: Return,
        properties: BasicProperties,
        _: Vec<u8>,
    ) {
        if let Some(on_confirm) = self.0.on_confirm.get() {
            on_confirm.returned(returned.exchange(), returned.routing_key(), &properties);
        }
    }
}

/// amqprs drops the callback however the channel or its connection ends, and after the last
/// confirm. It gives no other sign that covers every case.
impl Drop for ChannelListener {
    fn drop(&mut self) {
        self.0.liveness.end(self.0.reason.get().cloned().unwrap_or_else(lost));
    }
}

pub(crate) fn lost() -> Error {
    Error::new(ErrorKind::Lost, "the connection to the broker was lost")
}
