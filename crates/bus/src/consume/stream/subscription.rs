//! The handle of a subscriber or consumer that reads a stream.

use std::{fmt, sync::Arc};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{options::Stream, reader::Reader};
use crate::{
    Broker, Error,
    consume::{options::ConsumeOptions, pipeline::Pipeline, status::Status},
};

/// A [`Subscriber`](crate::Subscriber) or [`Consumer`](crate::Consumer) that is reading a
/// [`Stream`]. Dropping this does not stop it.
#[derive(Clone)]
pub struct StreamSubscription {
    _broker: Broker,
    stream: String,
    stopping: CancellationToken,
    status: watch::Receiver<Status>,
}

impl StreamSubscription {
    /// Whether the subscription has no [outage](Self::outage).
    pub fn is_consuming(&self) -> bool {
        self.outage().is_none()
    }

    /// Why the subscription is not advancing: a lost connection, a
    /// [lost position](crate::ErrorKind::PositionLost), or a message that keeps failing or has
    /// failed for good, which is a [stall](crate::ErrorKind::Stalled).
    pub fn outage(&self) -> Option<Error> {
        self.status.borrow().problem()
    }

    /// Stops taking messages and lets the running handler finish. Calling it again is safe. Inside
    /// a handler, spawn the call instead of awaiting it, or the handler would wait for itself.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let _ = self.status.clone().wait_for(|_| false).await;
    }

    pub(in crate::consume) async fn start(
        broker: &Broker,
        stream: Stream,
        consuming: ConsumeOptions,
        pipeline: Arc<Pipeline>,
    ) -> Result<Self, Error> {
        consuming.check()?;
        if stream.name.is_empty() {
            return Err(Error::config("the stream's name must not be empty"));
        }
        if !consuming.binds.is_empty() {
            return Err(Error::config("`bind` cannot select the messages of a stream")
                .with_fix("remove `bind`; a subscription reads every message of its stream"));
        }
        let (state, name) = (&broker.state, stream.name.clone());
        let stopping = state.stopping.child_token();
        let status = Reader::start(state, stream, &consuming, pipeline, &stopping).await?;
        Ok(Self { _broker: broker.clone(), stream: name, stopping, status })
    }
}

impl fmt::Debug for StreamSubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamSubscription").field(&self.stream).finish()
    }
}
